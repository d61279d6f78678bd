//! OpenAI's errors, framing and way of sending a key.

use serde::Serialize;
use serde_json::json;
use utoipa::ToSchema;

use crate::dialect::{BEARER, Dialect, Framing, SERVER_SENT_EVENTS};
use crate::error::Kind;

pub const DIALECT: Dialect = Dialect {
    status: Kind::status,
    error_body: |error| {
        let (kind, code) = match error.kind {
            Kind::TooLong => ("invalid_request_error", Some("context_length_exceeded")),
            Kind::Unauthorized => ("invalid_request_error", Some("invalid_api_key")),
            Kind::UnknownModel => ("invalid_request_error", Some("model_not_found")),
            Kind::Overloaded => ("rate_limit_error", Some("rate_limit_exceeded")),
            Kind::Unavailable | Kind::Generation | Kind::Internal => ("server_error", None),
            _ => ("invalid_request_error", None),
        };
        let detail = ErrorDetail { message: error.to_string(), kind, param: error.field.clone(), code };
        json!(OpenAiError { error: detail, error_type: error.kind.error_type() })
    },
    error_schema: "OpenAiError",
    framing: Framing { end: "data: [DONE]\n\n", ..SERVER_SENT_EVENTS },
    key: BEARER,
    request_id: None,
};

/// OpenAI's error, with TGI's `error_type` beside it so that both SDKs raise the right exception.
#[derive(Serialize, ToSchema)]
pub struct OpenAiError {
    error: ErrorDetail,
    error_type: &'static str,
}

#[derive(Serialize, ToSchema)]
struct ErrorDetail {
    message: String,
    #[serde(rename = "type")]
    kind: &'static str,
    /// The request field at fault.
    param: Option<String>,
    code: Option<&'static str>,
}
