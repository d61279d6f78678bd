//! A bound on one kind of memory, which holds across all open requests.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use metrics::{Gauge, gauge};

use crate::error::{Error, Kind, Result};
use crate::memory;

/// The last quarter of a budget is kept for shares up to this part of it, so that large ones shut nobody out.
const SMALL_PART: usize = 256;
/// When a share this large ends, its memory goes back to the system.
const TRIM_BYTES: usize = 8 << 20;

pub struct Budget {
    bytes: usize,
    used: AtomicUsize,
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
        Arc::new(Self { bytes: mebibytes << 20, used: 0.into(), gauge, what: "answers", advice })
    }

    pub fn for_grammars() -> Arc<Self> {
        let gauge = gauge!(description: "Bytes charged for grammars in use", "tengen_grammar_memory_bytes");
        let advice = "use a simpler schema or regex, or ask for fewer answers";
        Arc::new(Self { bytes: 256 << 20, used: 0.into(), gauge, what: "grammars", advice })
    }

    pub fn share(self: &Arc<Self>) -> Share {
        Share { budget: Arc::clone(self), bytes: 0.into() }
    }
}

/// What one request holds of a budget, until it is dropped.
pub struct Share {
    budget: Arc<Budget>,
    bytes: AtomicUsize,
}

impl Share {
    /// Never waits. More than half the budget is the request's fault, and anything less that does not fit is a 429.
    pub fn grow(&self, more: usize) -> Result<()> {
        let Budget { bytes: total, used, gauge, what, advice } = &*self.budget;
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
        let ceiling = if own <= total / SMALL_PART { *total } else { total / 4 * 3 };
        let add = |used: usize| Some(used + more).filter(|&used| used <= ceiling);
        if used.try_update(Ordering::Relaxed, Ordering::Relaxed, add).is_err() {
            let total = mebibytes(*total);
            let reason = format_args!(
                "open requests have taken the {total} MiB for {what}; try again shortly, or {advice}"
            );
            return Err(Error::new(Kind::Overloaded, reason));
        }
        self.bytes.fetch_add(more, Ordering::Relaxed);
        gauge.increment(more as f64);
        Ok(())
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        let bytes = *self.bytes.get_mut();
        self.budget.used.fetch_sub(bytes, Ordering::Relaxed);
        self.budget.gauge.decrement(bytes as f64);
        if bytes >= TRIM_BYTES {
            memory::trim_soon();
        }
    }
}
