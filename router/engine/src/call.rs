//! Whom jobs are run for.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};

use tokio::sync::SetOnce;

use crate::scheduler::{CallId, CallerId, Owner};

/// The default `CallId` is 0, and belongs to the jobs that name no call.
static NEXT_ID: AtomicU64 = AtomicU64::new(1);

/// The jobs of one client's request. The engine is shared between callers, and a caller's share between its
/// calls. The jobs of one call run oldest first. Clones are the same call.
#[derive(Clone, Default)]
pub struct Call {
    pub(crate) caller: Arc<str>,
    pub(crate) owner: Owner,
    pub(crate) salt: [u8; 32],
    pub(crate) preamble: usize,
    pub(crate) adapter: u32,
    pub(crate) started: Arc<SetOnce<()>>,
    /// How many it has asked for.
    pub(crate) generations: Arc<AtomicUsize>,
}

impl Call {
    /// Among the calls of one caller, a lower `priority` goes first.
    pub fn new(caller: &str, priority: i64) -> Self {
        let mut hasher = DefaultHasher::new();
        caller.hash(&mut hasher);
        let call = CallId(NEXT_ID.fetch_add(1, Ordering::Relaxed));
        let owner = Owner { caller: CallerId(hasher.finish()), call, priority };
        Self { caller: caller.into(), owner, ..Self::default() }
    }

    /// Jobs share cached blocks and images only with those of the same salt.
    pub fn with_cache_salt(self, salt: [u8; 32]) -> Self {
        Self { salt, ..self }
    }

    /// Says that other prompts are likely to begin with the first `tokens` of its own, as with a system prompt.
    pub fn with_preamble(self, tokens: usize) -> Self {
        Self { preamble: tokens, ..self }
    }

    /// Runs its jobs with one of the shards' adapters, counted from 1. They share nothing cached with other adapters.
    pub fn with_adapter(self, adapter: u32) -> Self {
        Self { adapter, ..self }
    }

    /// Waits until a step does work for one of its jobs.
    pub async fn started(&self) {
        self.started.wait().await;
    }
}
