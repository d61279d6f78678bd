//! Keeps the constraints, and knows which of their masks are ready. No step waits long for one.

mod worker;

use std::collections::HashMap;
use std::mem;
use std::sync::{Arc, Mutex};

use tengen_proto::{Mask, Sample};
use tokio::sync::mpsc::{self, UnboundedReceiver, UnboundedSender, WeakUnboundedSender};

use self::worker::{Computed, Lanes, SharedConstraint, Wanted};
use crate::Constraint;
use crate::scheduler::{CallId, SequenceId};

enum Progress {
    /// Holds the token that was sampled under the last mask.
    Idle(Option<u32>),
    Computing,
    Ready(Result<Vec<u8>, String>),
}

struct Entry {
    constraint: Arc<SharedConstraint>,
    worker: UnboundedSender<Wanted>,
    progress: Progress,
}

/// The masks of one step. A row without its mask gets a stand-in, and its sample must be thrown away.
#[derive(Default)]
pub struct Taken {
    pub sample: Sample,
    pub errors: HashMap<SequenceId, String>,
    pub late: Vec<SequenceId>,
}

pub struct Masks {
    entries: HashMap<SequenceId, Entry>,
    workers: HashMap<CallId, WeakUnboundedSender<Wanted>>,
    lanes: Arc<Lanes>,
    results: UnboundedSender<Vec<Computed>>,
    computed: UnboundedReceiver<Vec<Computed>>,
}

impl Masks {
    pub fn new() -> Self {
        let (results, computed) = mpsc::unbounded_channel();
        Self {
            entries: HashMap::new(),
            workers: HashMap::new(),
            lanes: Arc::new(Lanes::new()),
            results,
            computed,
        }
    }

    pub fn insert(
        &mut self,
        id: SequenceId,
        call: CallId,
        caller: &Arc<str>,
        constraint: Box<dyn Constraint>,
    ) {
        let worker = self.workers.get(&call).and_then(WeakUnboundedSender::upgrade).unwrap_or_else(|| {
            let (worker, wanted) = mpsc::unbounded_channel();
            tokio::spawn(worker::serve(wanted, self.results.clone(), self.lanes.clone(), caller.clone()));
            self.workers.retain(|_, other| other.strong_count() > 0);
            self.workers.insert(call, worker.downgrade());
            worker
        });
        let constraint = Arc::new(Mutex::new(constraint));
        self.entries.insert(id, Entry { constraint, worker, progress: Progress::Idle(None) });
    }

    pub fn remove(&mut self, id: SequenceId) {
        self.entries.remove(&id);
    }

    pub fn sampled(&mut self, id: SequenceId, token: u32) {
        if let Some(entry) = self.entries.get_mut(&id) {
            entry.progress = Progress::Idle(Some(token));
        }
    }

    /// Starts on a sequence's next mask, unless that has been done.
    pub fn request(&mut self, id: SequenceId) {
        let Some(entry) = self.entries.get_mut(&id) else { return };
        if let Progress::Idle(last_token) = entry.progress {
            entry.progress = Progress::Computing;
            // A worker lives as long as its senders.
            let _ =
                entry.worker.send(Wanted { id, constraint: Arc::downgrade(&entry.constraint), last_token });
        }
    }

    pub fn is_computing(&self, id: SequenceId) -> bool {
        self.entries.get(&id).is_some_and(|entry| matches!(entry.progress, Progress::Computing))
    }

    /// Waits for more masks, and says whose they are. Nothing is lost if the future is dropped.
    pub async fn next_ready(&mut self) -> Vec<SequenceId> {
        let computed = self.computed.recv().await.unwrap_or_default();
        self.store(computed)
    }

    /// Says whose masks have become ready, without waiting.
    pub fn newly_ready(&mut self) -> Vec<SequenceId> {
        let computed = std::iter::from_fn(|| self.computed.try_recv().ok()).flatten().collect();
        self.store(computed)
    }

    fn store(&mut self, computed: Vec<Computed>) -> Vec<SequenceId> {
        let store = |(id, mask)| {
            self.entries.get_mut(&id)?.progress = Progress::Ready(mask);
            Some(id)
        };
        computed.into_iter().filter_map(store).collect()
    }

    pub fn take(&mut self, ids: &[SequenceId]) -> Taken {
        let mut taken = Taken::default();
        for &id in ids {
            let mut allowed = vec![u8::MAX];
            let ready =
                self.entries.get_mut(&id).filter(|entry| matches!(entry.progress, Progress::Ready(_)));
            match ready.map(|entry| mem::replace(&mut entry.progress, Progress::Idle(None))) {
                Some(Progress::Ready(Ok(mask))) => allowed = mask,
                Some(Progress::Ready(Err(error))) => _ = taken.errors.insert(id, error),
                _ => taken.late.push(id),
            }
            taken.sample.masks.push(Mask { allowed: allowed.into() });
        }
        taken
    }
}
