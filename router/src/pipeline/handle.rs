//! The handle of one open HTTP request, from its arrival until its last token.

use std::future::pending;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::{Duration, Instant};

use bytes::Bytes;
use serde_json::Value;
use tengen_engine::Call;
use tengen_lanes::Lane;
use tokio::time::timeout;

use super::budget::Share;
use super::permits::Permit;
use super::workspace::{Room, excess_bytes};
use super::{CacheSalt, Finish, Pipeline, Served, Usage, report};
use crate::error::{Error, Kind, Result};
use crate::json;
use crate::server::{BodyShare, Generated, RequestRecord};

/// A body up to this size is parsed on the async thread, which is quicker than waking a worker.
const INLINE_BODY_BYTES: usize = 16 << 10;

/// Everybody, on a server without keys.
const ANONYMOUS: &str = "anonymous";

/// Whether a route generates, and so counts in the request metrics.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Purpose {
    Generate,
    Inspect,
    /// For a reranker too.
    Embed,
}

/// The permit is free again when the last clone is gone, CPU work that outlives its client included.
pub struct RequestHandle<M = Pipeline> {
    model: Arc<M>,
    shared: Arc<Shared>,
}

impl<M> Clone for RequestHandle<M> {
    fn clone(&self) -> Self {
        Self { model: Arc::clone(&self.model), shared: Arc::clone(&self.shared) }
    }
}

struct Shared {
    purpose: Purpose,
    record: RequestRecord,
    arrival: Instant,
    body_bytes: usize,
    body_values: AtomicUsize,
    call: OnceLock<Call>,
    answer_memory: Share,
    outcome: Mutex<Outcome>,
    body_memory: Mutex<Option<BodyMemory>>,
    /// Why its grammar was stopped in mid-reply, if that was for want of memory.
    exhaustion: Arc<OnceLock<(Kind, String)>>,
    permit: Permit,
}

/// What a body holds of the server's memory, until its prompts are tokens and the last clone is gone.
pub type BodyMemory = Arc<(Arc<BodyShare>, Room)>;

#[derive(Default)]
struct Outcome {
    responded: bool,
    cut_short: bool,
    failure: Option<Kind>,
}

impl<M: Served> RequestHandle<M> {
    /// Never waits: with no permit free, the answer is 429.
    pub fn open(model: Arc<M>, purpose: Purpose, record: RequestRecord, body_bytes: usize) -> Result<Self> {
        let intake = model.intake();
        if purpose == Purpose::Generate {
            report::arrived();
        }
        let Some(permit) = intake.permits.try_take(record.caller().unwrap_or_else(|| ANONYMOUS.into()))
        else {
            if purpose == Purpose::Generate {
                report::failed(Some(Kind::Overloaded));
            }
            let open = intake.options.max_concurrent_requests;
            let reason = format_args!("Model is overloaded: {open} requests are open; try again shortly");
            return Err(Error::new(Kind::Overloaded, reason));
        };
        let shared = Arc::new(Shared {
            purpose,
            record,
            arrival: Instant::now(),
            body_bytes,
            body_values: 0.into(),
            call: OnceLock::new(),
            answer_memory: intake.answer_budget.share(&permit.caller),
            outcome: Mutex::default(),
            body_memory: Mutex::default(),
            exhaustion: Arc::default(),
            permit,
        });
        Ok(Self { model, shared })
    }

    pub fn model(&self) -> &M {
        &self.model
    }

    pub(super) fn caller(&self) -> &Arc<str> {
        &self.shared.permit.caller
    }

    /// All that one HTTP request queues is one call, with the first priority that it names.
    pub fn call(&self, priority: i64) -> Call {
        self.shared.call.get_or_init(|| Call::new(self.caller(), priority)).clone()
    }

    /// Requests share cached work only if this is the same for them.
    pub(super) fn salt(&self, given: Option<CacheSalt>) -> [u8; 32] {
        let salt = given.map_or([0; 32], |CacheSalt(salt)| salt);
        match self.model().intake().options.isolate_callers {
            true => blake3::keyed_hash(&salt, self.caller().as_bytes()).into(),
            false => salt,
        }
    }

    /// Takes memory for the reply from the budget, until the last clone is gone.
    pub fn charge(&self, bytes: usize) -> Result<()> {
        self.shared.answer_memory.grow(bytes)
    }

    pub fn arrival(&self) -> Instant {
        self.shared.arrival
    }

    pub fn elapsed(&self) -> Duration {
        self.shared.arrival.elapsed()
    }

    /// A large body waits for room to be worked on.
    pub async fn parse(&self, body: Bytes, share: Arc<BodyShare>) -> Result<Value> {
        let text = body.clone();
        let plain = self.read(move |_| json::count_values(&text)).await?;
        let mut values = plain;
        loop {
            let room = self.model().intake().workspace.room_for(body.len(), values).await;
            *lock(&self.shared.body_memory) = Some(Arc::new((Arc::clone(&share), room)));
            self.shared.body_values.store(values, Ordering::Relaxed);
            let text = body.clone();
            let parse = move |_: &M| {
                let parsed = json::parse(&text)?;
                let all = json::count_embedded_values(&parsed, plain)?;
                Ok((all, (excess_bytes(all - values) == 0).then_some(parsed)))
            };
            match self.read(parse).await? {
                (_, Some(parsed)) => return Ok(parsed),
                // Waiting for more room while holding some could deadlock.
                (all, None) => values = all,
            }
            self.prepared();
        }
    }

    /// For a body that holds several requests.
    pub fn body_memory(&self) -> Option<BodyMemory> {
        lock(&self.shared.body_memory).clone()
    }

    /// Gives back the memory of the body, which has been tokenized and dropped.
    pub fn prepared(&self) {
        lock(&self.shared.body_memory).take();
    }

    pub(super) fn body_values(&self) -> usize {
        self.shared.body_values.load(Ordering::Relaxed)
    }

    pub(super) fn exhaustion(&self) -> &Arc<OnceLock<(Kind, String)>> {
        &self.shared.exhaustion
    }

    /// Does work that takes time in proportion to the body.
    pub async fn read<T: Send + 'static>(
        &self,
        work: impl FnOnce(&M) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        if self.shared.body_bytes <= INLINE_BODY_BYTES { work(self.model()) } else { self.work(work).await }
    }

    /// Does work that may take long however small the body.
    pub async fn work<T: Send + 'static>(
        &self,
        work: impl FnOnce(&M) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let handle = self.clone();
        self.lane().run(self.caller(), move || work(handle.model())).await?
    }

    pub(super) fn lane(&self) -> &Lane {
        self.model().intake().workers.for_body(self.shared.body_bytes, self.body_values())
    }

    pub fn responded(&self) {
        lock(&self.shared.outcome).responded = true;
    }

    pub fn failed(&self, kind: Kind) {
        lock(&self.shared.outcome).failure.get_or_insert(kind);
    }

    /// Records the tokens of texts that were embedded or scored.
    pub fn embedded(&self, prompt_tokens: usize) {
        report::used(self.caller(), &Usage { prompt_tokens, ..Usage::default() });
        self.shared.record.generated(Generated {
            prompt_tokens,
            finish_reason: "embedded",
            ..Generated::default()
        });
    }

    /// With `--queue-timeout`, gives a 429 if no step has done work for `call` by then. Otherwise it never ends.
    pub async fn overdue(&self, call: &Call) -> Error {
        let Some(limit) = self.model().intake().options.queue_timeout else { return pending().await };
        if timeout(limit, call.started()).await.is_ok() {
            return pending().await;
        }
        self.failed(Kind::Overloaded);
        let seconds = limit.as_secs_f64();
        Error::new(
            Kind::Overloaded,
            format!("Model is overloaded: no step came in {seconds} s (--queue-timeout)"),
        )
    }

    /// Records the end of a run. `finish` is `None` if it was cancelled or failed.
    pub(super) fn ended(&self, usage: Usage, finish: Option<Finish>) {
        let mut outcome = lock(&self.shared.outcome);
        outcome.cut_short |= finish.is_none();
        if finish.is_some() {
            report::finished(&usage, self.elapsed());
        }
        report::used(&self.shared.permit.caller, &usage);
        self.shared.record.generated(Generated {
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

impl RequestHandle {
    pub fn pipeline(&self) -> &Pipeline {
        self.model()
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Drop for Shared {
    fn drop(&mut self) {
        match *lock(&self.outcome) {
            _ if self.purpose != Purpose::Generate => {}
            Outcome { responded: true, cut_short: false, failure: None } => report::succeeded(),
            Outcome { failure, .. } => report::failed(failure),
        }
    }
}
