//! Bounds the time, memory and stack of one template run.
//!
//! A run stays on one thread, and its values give their memory back when dropped, so the budget is thread-local.

use std::cell::Cell;

use crate::Error;

const BASE_STEPS: usize = 2_000_000;
const MAX_STEPS: usize = 100_000_000;
const BASE_BYTES: usize = 64 << 20;
/// Half the stack of a spawned thread.
const STACK_BYTES: usize = 1 << 20;
/// Copying or comparing this many bytes takes about as long as evaluating one expression.
pub const BYTES_PER_STEP: usize = 64;

thread_local! {
    static STEPS_LEFT: Cell<usize> = const { Cell::new(0) };
    static HELD_BYTES: Cell<usize> = const { Cell::new(0) };
    static MAX_HELD_BYTES: Cell<usize> = const { Cell::new(0) };
    static STACK_BASE: Cell<usize> = const { Cell::new(0) };
}

/// Starts a run. Until `limit` is called, what is held counts as the run's input.
pub fn open() {
    STEPS_LEFT.set(usize::MAX);
    HELD_BYTES.set(0);
    MAX_HELD_BYTES.set(usize::MAX);
    STACK_BASE.set(stack_position());
}

/// Sets the limits from the size of the input. Published templates loop over every character, and look
/// ahead from each of the `items` to the rest.
pub fn limit(items: usize) {
    let input = HELD_BYTES.get();
    let look_ahead = items.saturating_mul(items).saturating_mul(20);
    STEPS_LEFT.set((BASE_STEPS + 32 * input).saturating_add(look_ahead).min(MAX_STEPS));
    MAX_HELD_BYTES.set(BASE_BYTES + 8 * input + (32 * input).min(4 * BASE_BYTES));
}

pub fn spend(steps: usize) -> Result<(), Error> {
    STEPS_LEFT.set(STEPS_LEFT.get().saturating_sub(steps));
    let reason = if STEPS_LEFT.get() == 0 {
        "it runs for too long"
    } else if HELD_BYTES.get() > MAX_HELD_BYTES.get() {
        "it takes too much memory"
    } else if STACK_BASE.get().abs_diff(stack_position()) > STACK_BYTES {
        "it recurses too deeply"
    } else {
        return Ok(());
    };
    Err(Error::Runaway(reason.into()))
}

/// Checks that a value being built may reach this size.
pub fn check_fits(bytes: usize) -> Result<(), Error> {
    if HELD_BYTES.get().saturating_add(bytes) > MAX_HELD_BYTES.get() {
        return Err(Error::Runaway("it takes too much memory".into()));
    }
    spend(1)
}

/// Records memory that was filled. Going over the limit fails the next `spend`.
pub fn hold(bytes: usize) {
    HELD_BYTES.set(HELD_BYTES.get().saturating_add(bytes));
    STEPS_LEFT.set(STEPS_LEFT.get().saturating_sub(bytes / BYTES_PER_STEP));
}

pub fn release(bytes: usize) {
    HELD_BYTES.set(HELD_BYTES.get().saturating_sub(bytes));
}

/// A number that changes during a run, and is the same each time the run is repeated.
pub(crate) fn steps_left() -> usize {
    STEPS_LEFT.get()
}

fn stack_position() -> usize {
    let marker = 0u8;
    std::ptr::from_ref(std::hint::black_box(&marker)).addr()
}
