//! TGI's errors, framing and way of sending a key.

use axum::http::StatusCode;
use serde::Serialize;
use serde_json::json;
use utoipa::ToSchema;

use crate::dialect::{BEARER, Dialect, SERVER_SENT_EVENTS};
use crate::error::Kind;

pub const DIALECT: Dialect = Dialect {
    status: |kind| match kind.status() {
        StatusCode::BAD_REQUEST => StatusCode::UNPROCESSABLE_ENTITY,
        usual => usual,
    },
    error_body: |error| {
        let prefix = match error.kind {
            Kind::Invalid | Kind::TooLong => "Input validation error: ",
            Kind::Template => "Template error: ",
            Kind::Generation => "Request failed during generation: ",
            _ => "",
        };
        json!(TgiError { error: format!("{prefix}{error}"), error_type: error.kind.error_type() })
    },
    error_schema: "TgiError",
    framing: SERVER_SENT_EVENTS,
    key: BEARER,
    request_id: None,
};

#[derive(Serialize, ToSchema)]
pub struct TgiError {
    error: String,
    error_type: &'static str,
}
