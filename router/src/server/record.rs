//! Gives each request an id, and one log line and one span when its response has ended.

use std::pin::Pin;
use std::sync::{Arc, Mutex, OnceLock, PoisonError};
use std::task::{Context, Poll, ready};
use std::time::Instant;

use axum::body::{Body, Bytes, HttpBody};
use axum::extract::Request;
use axum::http::{HeaderName, HeaderValue};
use axum::response::Response;
use hyper::body::{Frame, SizeHint};
use opentelemetry::KeyValue;
use opentelemetry::trace::{Span as _, Status};
use opentelemetry_sdk::trace::Span;
use tokio_util::task::task_tracker::TaskTrackerToken;

use super::traces::Traces;

const REQUEST_ID: HeaderName = HeaderName::from_static("x-request-id");
const MAX_LOGGED_CHARS: usize = 128;
const MAX_METHOD_CHARS: usize = 32;
/// The status that nginx made customary for a client that left before any response.
const CLIENT_LEFT: u16 = 499;

/// What one sequence used.
#[derive(Clone, Copy, Debug, Default)]
pub struct Generated {
    pub prompt_tokens: usize,
    pub cached_tokens: usize,
    pub generated_tokens: usize,
    pub finish_reason: &'static str,
}

/// A request extension, through which a handler adds to the request's log line and span.
#[derive(Clone, Default)]
pub struct RequestRecord {
    id: Arc<str>,
    caller: Arc<OnceLock<Arc<str>>>,
    generated: Arc<Mutex<Option<Generated>>>,
}

impl RequestRecord {
    /// The name of the request's API key.
    pub(crate) fn caller(&self) -> Option<Arc<str>> {
        self.caller.get().cloned()
    }

    pub(super) fn set_caller(&self, caller: Arc<str>) {
        self.caller.get_or_init(|| caller);
    }

    /// Adds a sequence that has ended.
    pub fn generated(&self, sequence: Generated) {
        let mut total = self.generated.lock().unwrap_or_else(PoisonError::into_inner);
        let total = total.get_or_insert_default();
        total.prompt_tokens += sequence.prompt_tokens;
        total.cached_tokens += sequence.cached_tokens;
        total.generated_tokens += sequence.generated_tokens;
        total.finish_reason = sequence.finish_reason;
    }
}

/// A request from its arrival to the last byte of its response. Dropping it writes the record.
pub struct OpenRequest {
    record: RequestRecord,
    method: String,
    path: String,
    arrived: Instant,
    status: u16,
    whole: bool,
    span: Option<Span>,
    _holds_up_the_drain: TaskTrackerToken,
}

impl OpenRequest {
    pub fn new(request: &mut Request, token: TaskTrackerToken, traces: Option<&Traces>) -> Self {
        let is_plain = |id: &&str| {
            (1..=MAX_LOGGED_CHARS).contains(&id.len())
                && id.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.:=/+".contains(&byte))
        };
        let given = request.headers().get(REQUEST_ID).and_then(|id| id.to_str().ok()).filter(is_plain);
        let id = given.map_or_else(|| format!("{:032x}", rand::random::<u128>()).into(), Arc::from);
        let record = RequestRecord { id, ..RequestRecord::default() };
        request.extensions_mut().insert(record.clone());

        let method: String = request.method().as_str().chars().take(MAX_METHOD_CHARS).collect();
        let path: String = request.uri().path().chars().take(MAX_LOGGED_CHARS).collect();
        let span = traces.map(|traces| traces.start(format!("{method} {path}"), request.headers()));
        let (arrived, status) = (Instant::now(), CLIENT_LEFT);
        Self { record, method, path, arrived, status, whole: false, span, _holds_up_the_drain: token }
    }

    pub fn end_with(mut self, mut response: Response, id_alias: Option<&'static str>) -> Response {
        if let Ok(id) = HeaderValue::from_str(&self.record.id) {
            response.headers_mut().extend(id_alias.map(|name| (HeaderName::from_static(name), id.clone())));
            response.headers_mut().insert(REQUEST_ID, id);
        }
        self.status = response.status().as_u16();
        self.whole = response.body().size_hint().exact().is_some();
        response.map(|body| Body::new(Recorded { body, request: self }))
    }
}

impl Drop for OpenRequest {
    fn drop(&mut self) {
        let generated = *self.record.generated.lock().unwrap_or_else(PoisonError::into_inner);
        let trace = self.span.as_ref().map(|span| span.span_context().trace_id().to_string());
        tracing::info!(
            request_id = %self.record.id,
            caller = self.record.caller().as_deref(),
            status = self.status,
            duration_ms = self.arrived.elapsed().as_millis() as u64,
            prompt_tokens = generated.map(|total| total.prompt_tokens),
            cached_tokens = generated.map(|total| total.cached_tokens),
            generated_tokens = generated.map(|total| total.generated_tokens),
            finish_reason = generated.map(|total| tracing::field::display(total.finish_reason)),
            abandoned = (!self.whole).then_some(true),
            trace_id = trace.as_deref().map(tracing::field::display),
            "{} {}",
            self.method,
            self.path,
        );

        let Some(span) = &mut self.span else { return };
        span.set_attributes([
            KeyValue::new("http.request.method", self.method.clone()),
            KeyValue::new("url.path", self.path.clone()),
            KeyValue::new("http.response.status_code", i64::from(self.status)),
            KeyValue::new("tengen.request_id", Arc::clone(&self.record.id)),
        ]);
        span.set_attributes(self.record.caller().map(|caller| KeyValue::new("tengen.caller", caller)));
        if let Some(total) = generated {
            span.set_attributes([
                KeyValue::new("gen_ai.usage.input_tokens", total.prompt_tokens as i64),
                KeyValue::new("gen_ai.usage.output_tokens", total.generated_tokens as i64),
                KeyValue::new("tengen.cached_tokens", total.cached_tokens as i64),
                KeyValue::new("tengen.finish_reason", total.finish_reason),
            ]);
        }
        if self.status >= 500 {
            span.set_status(Status::error(""));
        }
        span.end();
    }
}

/// The body is dropped first, so that a sequence that it cancels is in the record.
struct Recorded {
    body: Body,
    request: OpenRequest,
}

impl HttpBody for Recorded {
    type Data = Bytes;
    type Error = axum::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context,
    ) -> Poll<Option<Result<Frame<Bytes>, Self::Error>>> {
        let frame = ready!(Pin::new(&mut self.body).poll_frame(cx));
        self.request.whole |= frame.is_none() || self.body.is_end_stream();
        Poll::Ready(frame)
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}
