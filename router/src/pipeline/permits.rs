//! Bounds the open requests, without letting one caller take every place.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use super::tally::Tally;

pub struct Permits {
    limit: usize,
    open: Mutex<Tally>,
}

pub struct Permit {
    permits: Arc<Permits>,
    pub caller: Arc<str>,
}

impl Permits {
    pub fn new(limit: usize) -> Arc<Self> {
        Arc::new(Self { limit, open: Mutex::default() })
    }

    /// An open request cannot be taken back. So past the limit, and up to twice as many, a caller that has
    /// less than an equal part of it still gets in.
    pub fn try_take(self: &Arc<Self>, caller: Arc<str>) -> Option<Permit> {
        let mut open = self.open();
        let (total, own) = (open.total(), open.of(&caller));
        let below_share = own == 0 || own < self.limit / open.holders();
        (total < self.limit || (below_share && total / 2 < self.limit)).then(|| {
            open.add(&caller, 1);
            Permit { permits: Arc::clone(self), caller }
        })
    }

    fn open(&self) -> MutexGuard<'_, Tally> {
        self.open.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        self.permits.open().remove(&self.caller, 1);
    }
}
