//! Puts off the signals that end a process, for work that must not be left half done.

use std::sync::atomic::{AtomicI32, Ordering};
use std::{mem, ptr};

use libc::{SIGHUP, SIGINT, SIGQUIT, SIGTERM, c_int};

static RECEIVED: AtomicI32 = AtomicI32::new(0);

extern "C" fn remember(signal: c_int) {
    RECEIVED.store(signal, Ordering::SeqCst);
}

/// A signal that comes during `work` takes effect after it. A mask would cover only the calling thread.
pub(crate) fn deferred<T>(work: impl FnOnce() -> T) -> T {
    // SAFETY: a `sigaction` of zeros is valid, and has an empty mask.
    let mut deferring: libc::sigaction = unsafe { mem::zeroed() };
    (deferring.sa_sigaction, deferring.sa_flags) = (remember as *const () as usize, libc::SA_RESTART);
    let earlier = [SIGHUP, SIGINT, SIGQUIT, SIGTERM].map(|signal| {
        let mut earlier = deferring;
        // SAFETY: both pointers outlive the call, and the handler only stores to an atomic.
        unsafe { libc::sigaction(signal, &deferring, &mut earlier) };
        (signal, earlier)
    });
    let outcome = work();
    for (signal, earlier) in earlier {
        // SAFETY: it puts back the action that the same call gave.
        unsafe { libc::sigaction(signal, &earlier, ptr::null_mut()) };
    }
    if let signal @ 1.. = RECEIVED.swap(0, Ordering::SeqCst) {
        // SAFETY: `raise` touches no memory.
        unsafe { libc::raise(signal) };
    }
    outcome
}
