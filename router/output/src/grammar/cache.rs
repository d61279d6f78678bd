//! Keeps compiled grammars and refusals, within a bound on their bytes. The least recently used go first.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use indexmap::IndexMap;

use super::{Matcher, Refusal};

const MAX_BYTES: usize = 64 << 20;
/// What any entry counts for, which also bounds their number.
const MIN_ENTRY_BYTES: usize = 64 << 10;

type Entries = IndexMap<blake3::Hash, Arc<Result<Matcher, Refusal>>>;

#[derive(Default)]
pub(super) struct Cache(Mutex<Entries>);

impl Cache {
    /// Each call gets a fresh lexer, so that its masks neither wait for another call's nor depend on them.
    pub fn get(&self, key: &blake3::Hash) -> Option<Result<Matcher, Refusal>> {
        let outcome = {
            let mut entries = self.entries();
            let outcome = entries.shift_remove(key)?;
            entries.insert(*key, Arc::clone(&outcome));
            outcome
        };
        Some(detached(&outcome))
    }

    pub fn insert(&self, key: blake3::Hash, outcome: &Result<Matcher, Refusal>) {
        let size = |outcome: &Arc<Result<Matcher, Refusal>>| {
            outcome.iter().map(Matcher::shared_bytes).fold(MIN_ENTRY_BYTES, usize::max)
        };
        let outcome = Arc::new(detached(outcome));
        let mut entries = self.entries();
        entries.insert(key, outcome);
        let mut bytes: usize = entries.values().map(size).sum();
        while bytes > MAX_BYTES
            && let Some((_, oldest)) = entries.shift_remove_index(0)
        {
            bytes -= size(&oldest);
        }
    }

    fn entries(&self) -> MutexGuard<'_, Entries> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

fn detached(outcome: &Result<Matcher, Refusal>) -> Result<Matcher, Refusal> {
    outcome.as_ref().map(Matcher::detached).map_err(Clone::clone)
}
