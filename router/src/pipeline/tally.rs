//! How much of something each caller holds.

use std::collections::HashMap;
use std::sync::Arc;

#[derive(Default)]
pub struct Tally {
    total: usize,
    /// Callers who hold nothing have no entry.
    callers: HashMap<Arc<str>, usize>,
}

impl Tally {
    pub fn total(&self) -> usize {
        self.total
    }

    pub fn holders(&self) -> usize {
        self.callers.len()
    }

    pub fn of(&self, caller: &str) -> usize {
        self.callers.get(caller).copied().unwrap_or(0)
    }

    pub fn add(&mut self, caller: &Arc<str>, amount: usize) {
        self.total += amount;
        *self.callers.entry(Arc::clone(caller)).or_default() += amount;
    }

    /// `amount` must have been added for this caller.
    pub fn remove(&mut self, caller: &Arc<str>, amount: usize) {
        self.total -= amount;
        if let Some(rest @ 1..) = self.callers.remove(caller).map(|held| held - amount) {
            self.callers.insert(Arc::clone(caller), rest);
        }
    }
}
