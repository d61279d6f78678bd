//! The handle of one open HTTP request, from its arrival until its last token.

use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::{Duration, Instant};

use bytes::Bytes;
use serde_json::Value;
use tengen_engine::Call;
use tengen_lanes::Lane;
use tokio::sync::OwnedSemaphorePermit;

use super::budget::Share;
use super::permits::Permit;
use super::{CacheSalt, Finish, Pipeline, Usage, report};
use crate::error::{Error, Kind, Result};
use crate::json;
use crate::server::{Generated, RequestRecord};

/// A body up to this size is parsed on the async thread, which is quicker than waking a worker.
const INLINE_BODY_BYTES: usize = 16 << 10;
/// A body with no more JSON values than this never waits for room to be parsed in.
const FREE_VALUES: usize = 1 << 13;

/// Everybody, on a server without keys.
const ANONYMOUS: &str = "anonymous";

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
    body_values: OnceLock<usize>,
    call: OnceLock<Call>,
    answer_memory: Share,
    outcome: Mutex<Outcome>,
    /// Held while the parsed body is around.
    parsed: Mutex<Option<OwnedSemaphorePermit>>,
    permit: Permit,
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
        let Some(permit) = pipeline.permits.try_take(record.caller().unwrap_or_else(|| ANONYMOUS.into()))
        else {
            if purpose == Purpose::Generate {
                report::failed(Some(Kind::Overloaded));
            }
            let open = pipeline.options.max_concurrent_requests;
            let reason = format_args!("Model is overloaded: {open} requests are open; try again shortly");
            return Err(Error::new(Kind::Overloaded, reason));
        };
        Ok(Self(Arc::new(Shared {
            purpose,
            record,
            arrival: Instant::now(),
            body_bytes,
            body_values: OnceLock::new(),
            call: OnceLock::new(),
            answer_memory: pipeline.answer_budget.share(),
            outcome: Mutex::default(),
            parsed: Mutex::default(),
            permit,
            pipeline,
        })))
    }

    pub fn pipeline(&self) -> &Pipeline {
        &self.0.pipeline
    }

    pub(super) fn caller(&self) -> &str {
        &self.0.permit.caller
    }

    /// All that one HTTP request queues is one call, with the first priority that it names.
    pub(super) fn call(&self, priority: i64) -> Call {
        self.0.call.get_or_init(|| Call::new(self.caller(), priority)).clone()
    }

    /// Requests share cached work only if this is the same for them.
    pub(super) fn salt(&self, given: Option<CacheSalt>) -> [u8; 32] {
        let salt = given.map_or([0; 32], |CacheSalt(salt)| salt);
        match self.pipeline().options.isolate_callers {
            true => blake3::keyed_hash(&salt, self.caller().as_bytes()).into(),
            false => salt,
        }
    }

    /// Takes memory for the reply from the budget, until the last clone is gone.
    pub fn charge(&self, bytes: usize) -> Result<()> {
        self.0.answer_memory.grow(bytes)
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
        self.0.body_values.get_or_init(|| values);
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
        self.lane().run(self.caller(), move || work(handle.pipeline())).await?
    }

    pub(super) fn lane(&self) -> &Lane {
        self.pipeline().workers.for_body(self.0.body_bytes, self.0.body_values.get().copied().unwrap_or(0))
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
        report::used(&self.0.permit.caller, &usage);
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
