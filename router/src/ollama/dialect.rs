//! Ollama's errors, framing and way of sending a key.

use axum::http::StatusCode;
use serde::Serialize;
use serde_json::json;
use utoipa::ToSchema;

use crate::dialect::{BEARER, Dialect, Framing};
use crate::error::Kind;

/// Some clients look for these words at `/`.
pub const GREETING: &str = "Ollama is running";

pub const DIALECT: Dialect = Dialect {
    status: |kind| if kind == Kind::Generation { StatusCode::INTERNAL_SERVER_ERROR } else { kind.status() },
    error_body: |error| json!(OllamaError { error: error.to_string() }),
    error_schema: "OllamaError",
    framing: Framing { content_type: "application/x-ndjson", around: ["", "\n"], keep_alive: None, end: "" },
    key: BEARER,
    request_id: None,
};

#[derive(Serialize, ToSchema)]
pub struct OllamaError {
    error: String,
}
