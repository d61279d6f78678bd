//! What differs between families of clients, apart from their bodies. Each family's module fills one in, and
//! the server and the streams follow it without knowing whose it is.

use axum::Json;
use axum::http::{HeaderMap, HeaderValue, StatusCode, header};
use axum::response::{IntoResponse, Response};
use serde_json::Value;

use crate::error::{Error, Kind};

pub struct Dialect {
    pub status: fn(Kind) -> StatusCode,
    pub error_body: fn(&Error) -> Value,
    /// The name of that body in the OpenAPI document.
    pub error_schema: &'static str,
    pub framing: Framing,
    pub key: KeyScheme,
    /// A header that repeats `x-request-id`.
    pub request_id: Option<&'static str>,
}

/// The dialects of one server.
#[derive(Clone, Copy)]
pub struct Dialects {
    pub of_path: fn(&str) -> &'static Dialect,
    /// The answer to `GET /`.
    pub greeting: &'static str,
}

/// How a stream's events are written.
pub struct Framing {
    pub content_type: &'static str,
    /// The text before and after each event.
    pub around: [&'static str; 2],
    /// What is sent during a silence. Without it, the headers wait for the first token, so that a failure
    /// before then still gets a status of its own.
    pub keep_alive: Option<&'static str>,
    pub end: &'static str,
}

pub const SERVER_SENT_EVENTS: Framing = Framing {
    content_type: "text/event-stream",
    around: ["data: ", "\n\n"],
    keep_alive: Some(": keep-alive\n\n"),
    end: "",
};

pub type KeyPlace = fn(&HeaderMap) -> Option<&[u8]>;

/// How a client sends its API key.
pub struct KeyScheme {
    /// Where it may be. A client may fill a place that it does not use with a dummy.
    pub places: &'static [KeyPlace],
    /// For a client that sent none.
    pub advice: &'static str,
    /// The value of `WWW-Authenticate`.
    pub challenge: &'static str,
}

pub const BEARER: KeyScheme = KeyScheme {
    places: &[bearer_token],
    advice: "send the API key as `Authorization: Bearer KEY`",
    challenge: "Bearer",
};

pub fn bearer_token(headers: &HeaderMap) -> Option<&[u8]> {
    let (scheme, token) = headers.get(header::AUTHORIZATION)?.as_bytes().split_at_checked(7)?;
    scheme.eq_ignore_ascii_case(b"Bearer ").then(|| token.trim_ascii())
}

impl Dialect {
    pub fn refuse(&self, error: &Error) -> Response {
        let mut response = ((self.status)(error.kind), Json((self.error_body)(error))).into_response();
        let hint = match error.kind {
            Kind::Overloaded | Kind::Unavailable => Some((header::RETRY_AFTER, "1")),
            Kind::Unauthorized => Some((header::WWW_AUTHENTICATE, self.key.challenge)),
            _ => None,
        };
        response.headers_mut().extend(hint.map(|(name, value)| (name, HeaderValue::from_static(value))));
        response
    }
}
