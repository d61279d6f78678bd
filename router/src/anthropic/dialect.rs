//! Anthropic's errors, framing and ways of sending a key.

use axum::http::StatusCode;
use serde::Serialize;
use serde_json::json;
use utoipa::ToSchema;

use crate::dialect::{BEARER, Dialect, KeyScheme, SERVER_SENT_EVENTS, bearer_token};
use crate::error::{Error, Kind};

pub const DIALECT: Dialect = Dialect {
    status: |kind| if kind == Kind::Generation { StatusCode::INTERNAL_SERVER_ERROR } else { kind.status() },
    error_body: |error| json!(AnthropicError::from(error)),
    error_schema: "AnthropicError",
    framing: SERVER_SENT_EVENTS,
    key: KeyScheme {
        places: &[|headers| Some(headers.get("x-api-key")?.as_bytes()), bearer_token],
        advice: "send the API key as `Authorization: Bearer KEY` or `x-api-key: KEY`",
        ..BEARER
    },
    request_id: Some("request-id"),
};

#[derive(Serialize, ToSchema)]
pub struct AnthropicError {
    /// Always `error`.
    #[serde(rename = "type")]
    kind: &'static str,
    #[schema(inline)]
    error: AnthropicErrorDetail,
}

#[derive(Serialize, ToSchema)]
struct AnthropicErrorDetail {
    #[serde(rename = "type")]
    kind: &'static str,
    message: String,
}

impl From<&Error> for AnthropicError {
    fn from(error: &Error) -> Self {
        let kind = match error.kind {
            Kind::Invalid | Kind::TooLong | Kind::Template | Kind::WrongMethod => "invalid_request_error",
            Kind::Unauthorized => "authentication_error",
            Kind::Forbidden => "permission_error",
            Kind::NotFound | Kind::UnknownModel => "not_found_error",
            Kind::Timeout => "timeout_error",
            Kind::TooLarge => "request_too_large",
            Kind::Overloaded => "rate_limit_error",
            Kind::Unavailable => "overloaded_error",
            Kind::Generation | Kind::Internal => "api_error",
        };
        // Agents look for these words and numbers, and then shorten their history.
        let too_long = |(tokens, limit)| format!("prompt is too long: {tokens} tokens > {limit} maximum");
        let message = error.excess.map_or_else(|| error.to_string(), too_long);
        Self { kind: "error", error: AnthropicErrorDetail { kind, message } }
    }
}
