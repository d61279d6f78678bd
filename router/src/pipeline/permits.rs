//! Bounds the open requests, without letting one caller take every place.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

type Counts = HashMap<Arc<str>, usize>;

pub struct Permits {
    limit: usize,
    /// Callers with nothing open have no entry.
    open: Mutex<Counts>,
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
        let (total, own) = (open.values().sum::<usize>(), open.get(&caller).copied().unwrap_or(0));
        let below_share = own == 0 || own < self.limit / open.len();
        (total < self.limit || (below_share && total / 2 < self.limit)).then(|| {
            open.insert(Arc::clone(&caller), own + 1);
            Permit { permits: Arc::clone(self), caller }
        })
    }

    fn open(&self) -> MutexGuard<'_, Counts> {
        self.open.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        let mut open = self.permits.open();
        if let Some(others @ 1..) = open.remove(&self.caller).map(|count| count - 1) {
            open.insert(Arc::clone(&self.caller), others);
        }
    }
}
