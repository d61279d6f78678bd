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

struct Budget {
    steps_left: Cell<usize>,
    held: Cell<usize>,
    may_hold: Cell<usize>,
    stack_base: Cell<usize>,
}

thread_local! {
    static BUDGET: Budget = const {
        Budget { steps_left: Cell::new(0), held: Cell::new(0), may_hold: Cell::new(0), stack_base: Cell::new(0) }
    };
}

/// Starts a run. Until `limit` is called, what is held counts as the run's input.
pub fn open() {
    BUDGET.with(|budget| {
        budget.steps_left.set(usize::MAX);
        budget.held.set(0);
        budget.may_hold.set(usize::MAX);
        budget.stack_base.set(stack_position());
    });
}

/// Sets the limits from the size of the input. Published templates loop over every character, and look
/// ahead from each of the `items` to the rest.
pub fn limit(items: usize) {
    BUDGET.with(|budget| {
        let input = budget.held.get();
        let look_ahead = items.saturating_mul(items).saturating_mul(20);
        budget.steps_left.set((BASE_STEPS + 32 * input).saturating_add(look_ahead).min(MAX_STEPS));
        budget.may_hold.set(BASE_BYTES + 8 * input + (32 * input).min(4 * BASE_BYTES));
    });
}

pub fn spend(steps: usize) -> Result<(), Error> {
    BUDGET.with(|budget| {
        budget.steps_left.set(budget.steps_left.get().saturating_sub(steps));
        let reason = if budget.steps_left.get() == 0 {
            "it runs for too long"
        } else if budget.held.get() > budget.may_hold.get() {
            "it takes too much memory"
        } else if budget.stack_base.get().abs_diff(stack_position()) > STACK_BYTES {
            "it recurses too deeply"
        } else {
            return Ok(());
        };
        Err(Error::Runaway(reason.into()))
    })
}

/// Checks that a value being built may reach this size.
pub fn afford(bytes: usize) -> Result<(), Error> {
    if BUDGET.with(|budget| budget.held.get().saturating_add(bytes) > budget.may_hold.get()) {
        return Err(Error::Runaway("it takes too much memory".into()));
    }
    spend(1)
}

/// Records memory that was filled. Going over the limit fails the next `spend`.
pub fn hold(bytes: usize) {
    BUDGET.with(|budget| {
        budget.held.set(budget.held.get().saturating_add(bytes));
        budget.steps_left.set(budget.steps_left.get().saturating_sub(bytes / BYTES_PER_STEP));
    });
}

pub fn release(bytes: usize) {
    BUDGET.with(|budget| budget.held.set(budget.held.get().saturating_sub(bytes)));
}

/// A number that changes during a run, and is the same each time the run is repeated.
pub fn steps_left() -> usize {
    BUDGET.with(|budget| budget.steps_left.get())
}

fn stack_position() -> usize {
    let marker = 0u8;
    std::ptr::from_ref(std::hint::black_box(&marker)).addr()
}
