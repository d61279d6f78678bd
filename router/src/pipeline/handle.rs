//! The handle of one open HTTP request, from its arrival until its last token.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use bytes::Bytes;
use serde_json::Value;
use tokio::sync::OwnedSemaphorePermit;

use super::{Finish, Pipeline, Usage, report};
use crate::error::{Error, Kind, Result};
use crate::json;
use crate::server::{Generated, RequestRecord};

/// A body up to this size is parsed on the async thread, which is quicker than waking a worker.
const INLINE_BODY_BYTES: usize = 16 << 10;
/// A body with no more JSON values than this never waits for room to be parsed in.
const FREE_VALUES: usize = 1 << 13;

/// Whether a route generates, and so counts in the request metrics.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Purpose {
    Generate,
    Inspect,
}

/// The permit is free again when the last clone is gone, CPU work that outlives its client included.
#[derive(Clone)]
pub struct RequestHandle(Arc<Shared>);

struct Shared {
    pipeline: Arc<Pipeline>,
    purpose: Purpose,
    record: RequestRecord,
    arrival: Instant,
    body_bytes: usize,
    outcome: Mutex<Outcome>,
    /// Held while the parsed body is around.
    parsed: Mutex<Option<OwnedSemaphorePermit>>,
    _permit: OwnedSemaphorePermit,
}

#[derive(Default)]
struct Outcome {
    responded: bool,
    cut_short: bool,
    failure: Option<Kind>,
}

impl RequestHandle {
    /// Never waits: with no permit free, the answer is 429.
    pub fn open(
        pipeline: Arc<Pipeline>,
        purpose: Purpose,
        record: RequestRecord,
        body_bytes: usize,
    ) -> Result<Self> {
        if purpose == Purpose::Generate {
            report::arrived();
        }
        let Ok(_permit) = Arc::clone(&pipeline.permits).try_acquire_owned() else {
            if purpose == Purpose::Generate {
                report::failed(Some(Kind::Overloaded));
            }
            let open = pipeline.options.max_concurrent_requests;
            let reason = format_args!("Model is overloaded: {open} requests are open; try again shortly");
            return Err(Error::new(Kind::Overloaded, reason));
        };
        let (arrival, outcome, parsed) = (Instant::now(), Mutex::default(), Mutex::default());
        let open = Shared { pipeline, purpose, record, arrival, body_bytes, outcome, parsed, _permit };
        Ok(Self(Arc::new(open)))
    }

    pub fn pipeline(&self) -> &Pipeline {
        &self.0.pipeline
    }

    pub fn arrival(&self) -> Instant {
        self.0.arrival
    }

    pub fn elapsed(&self) -> Duration {
        self.0.arrival.elapsed()
    }

    /// JSON can grow fifty times when it is parsed, so bodies with many values take turns.
    pub async fn parse(&self, body: Bytes) -> Result<Value> {
        let text = body.clone();
        let values = self.read(move |_| json::count_values(&text)).await?;
        if values > FREE_VALUES {
            let room = Arc::clone(&self.pipeline().parsed_values).acquire_many_owned(values as u32).await;
            *lock(&self.0.parsed) = room.ok();
        }
        self.read(move |_| json::parse(&body)).await
    }

    /// Gives back the permits for the parsed body, which has been tokenized and dropped.
    pub(super) fn prepared(&self) {
        lock(&self.0.parsed).take();
    }

    /// Does work that takes time in proportion to the body.
    pub async fn read<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Pipeline) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        if self.0.body_bytes <= INLINE_BODY_BYTES { work(self.pipeline()) } else { self.work(work).await }
    }

    /// Does work that may take long however small the body.
    pub async fn work<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Pipeline) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let handle = self.clone();
        self.pipeline().workers.run(self.0.body_bytes, move || work(handle.pipeline())).await
    }

    pub fn responded(&self) {
        lock(&self.0.outcome).responded = true;
    }

    pub fn failed(&self, kind: Kind) {
        lock(&self.0.outcome).failure.get_or_insert(kind);
    }

    /// Records the end of a run. `finish` is `None` if it was cancelled or failed.
    pub(super) fn ended(&self, usage: Usage, finish: Option<Finish>) {
        let mut outcome = lock(&self.0.outcome);
        outcome.cut_short |= finish.is_none();
        if finish.is_some() {
            report::finished(&usage, self.elapsed());
        }
        self.0.record.generated(Generated {
            prompt_tokens: usage.prompt_tokens,
            cached_tokens: usage.cached_tokens,
            generated_tokens: usage.generated_tokens,
            finish_reason: match finish {
                Some(Finish::Eos) => "eos_token",
                Some(Finish::StopString) => "stop_sequence",
                Some(Finish::ToolCalls) => "tool_calls",
                Some(Finish::Length) => "length",
                None if outcome.failure.is_some() => "error",
                None => "cancelled",
            },
        });
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Drop for Shared {
    fn drop(&mut self) {
        match *lock(&self.outcome) {
            _ if self.purpose == Purpose::Inspect => {}
            Outcome { responded: true, cut_short: false, failure: None } => report::succeeded(),
            Outcome { failure, .. } => report::failed(failure),
        }
    }
}
