//! A bound on one kind of memory, which holds across all open requests.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use metrics::{Gauge, gauge};

use super::tally::Tally;
use crate::error::{Error, Kind, Result};
use crate::memory;

/// So that nobody is shut out, the last quarter is kept for shares up to this part of a budget.
const SMALL_SHARE: usize = 256;
/// It is also open to callers who hold up to this part, and its second half only to them.
const SMALL_CALLER: usize = 16;
/// When a share this large ends, its memory goes back to the system.
const TRIM_BYTES: usize = 8 << 20;

pub struct Budget {
    bytes: usize,
    usage: Mutex<Tally>,
    gauge: Gauge,
    /// For errors: what takes the memory, and how to need less.
    what: &'static str,
    advice: &'static str,
}

impl Budget {
    pub fn for_answers(mebibytes: usize) -> Arc<Self> {
        let gauge =
            gauge!(description: "Bytes charged for answers and logprobs", "tengen_answer_memory_bytes");
        let advice = "ask for fewer answers, tokens or logprobs, or raise --max-answer-memory";
        Arc::new(Self { bytes: mebibytes << 20, usage: Mutex::default(), gauge, what: "answers", advice })
    }

    pub fn for_grammars() -> Arc<Self> {
        let gauge = gauge!(description: "Bytes charged for grammars in use", "tengen_grammar_memory_bytes");
        let advice = "use a simpler schema or regex, or ask for fewer answers";
        Arc::new(Self { bytes: 384 << 20, usage: Mutex::default(), gauge, what: "grammars", advice })
    }

    pub fn share(self: &Arc<Self>, caller: &Arc<str>) -> Share {
        Share { budget: Arc::clone(self), caller: Arc::clone(caller), bytes: 0.into() }
    }

    fn usage(&self) -> MutexGuard<'_, Tally> {
        self.usage.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// What one request holds of a budget, until it is dropped.
pub struct Share {
    budget: Arc<Budget>,
    caller: Arc<str>,
    bytes: AtomicUsize,
}

impl Share {
    /// Never waits. More than half the budget is the request's fault, and anything less that does not fit is a 429.
    pub fn grow(&self, more: usize) -> Result<()> {
        let Budget { bytes: total, gauge, what, advice, .. } = &*self.budget;
        if more == 0 {
            return Ok(());
        }
        let own = self.bytes.load(Ordering::Relaxed).saturating_add(more);
        let mebibytes = |bytes: usize| (bytes as f64 / f64::from(1 << 20) * 10.0).ceil() / 10.0;
        if own > total / 2 {
            let (own, most) = (mebibytes(own), mebibytes(total / 2));
            let reason =
                format_args!("the {what} of this request need {own} MiB, and the limit is {most}; {advice}");
            return Err(Error::new(Kind::Invalid, reason));
        }
        let mut usage = self.budget.usage();
        let callers = usage.of(&self.caller) + more;
        let eighths = match (callers <= total / SMALL_CALLER, own <= total / SMALL_SHARE) {
            (true, _) => 8,
            (false, true) => 7,
            (false, false) => 6,
        };
        if usage.total() + more > total / 8 * eighths {
            let total = mebibytes(*total);
            let reason = format_args!(
                "open requests have taken the {total} MiB for {what}; try again shortly, or {advice}"
            );
            return Err(Error::new(Kind::Overloaded, reason));
        }
        usage.add(&self.caller, more);
        self.bytes.fetch_add(more, Ordering::Relaxed);
        gauge.increment(more as f64);
        Ok(())
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        let bytes = *self.bytes.get_mut();
        if bytes == 0 {
            return;
        }
        self.budget.usage().remove(&self.caller, bytes);
        self.budget.gauge.decrement(bytes as f64);
        if bytes >= TRIM_BYTES {
            memory::trim_and_drop(());
        }
    }
}
