//! Which handler answers which path, and what all that take a body have in common.

use std::sync::Arc;

use axum::body::Bytes;
use axum::extract::{DefaultBodyLimit, State};
use axum::http::{Method, Uri};
use axum::response::Response;
use axum::routing::{MethodRouter, get, post};
use axum::{Extension, Router};
use serde_json::Value;

use crate::dialects::dialect_of;
use crate::error::{Error, Kind, Result};
use crate::pipeline::Purpose::{Generate, Inspect};
use crate::pipeline::{Pipeline, Purpose, RequestHandle};
use crate::server::{BodyShare, RequestRecord};
use crate::{anthropic, ollama, openai, openapi, responses, tgi};

pub fn routes(pipeline: Pipeline) -> Router {
    Router::new()
        .route("/v1/chat/completions", with_body(Generate, openai::chat))
        .route("/v1/completions", with_body(Generate, openai::completions))
        .route("/v1/responses", with_body(Generate, responses::create))
        .route("/v1/messages", with_body(Generate, anthropic::messages))
        .route("/v1/messages/count_tokens", with_body(Inspect, anthropic::count_tokens))
        .route("/v1/models", get(openai::models))
        .route("/v1/models/{*model}", get(openai::model))
        .route("/", with_body(Generate, tgi::root))
        .route("/generate", with_body(Generate, tgi::generate))
        .route("/generate_stream", with_body(Generate, tgi::generate_stream))
        .route("/invocations", with_body(Generate, tgi::cloud::invocations))
        .route("/vertex", with_body(Generate, tgi::cloud::vertex))
        .route("/tokenize", with_body(Inspect, tgi::inspect::tokenize))
        .route("/chat_tokenize", with_body(Inspect, tgi::inspect::chat_tokenize))
        .route("/info", get(tgi::inspect::info))
        .route("/api/chat", with_body(Generate, ollama::chat))
        .route("/api/generate", with_body(Generate, ollama::generate))
        .route("/api/tags", get(ollama::catalog::tags))
        .route("/api/ps", get(ollama::catalog::loaded))
        .route("/api/show", post(ollama::catalog::show))
        .route("/api/version", get(ollama::catalog::version))
        .route("/api-doc/openapi.json", get(openapi::document))
        .route("/docs", get(openapi::page))
        .route("/docs/", get(openapi::page))
        .method_not_allowed_fallback(wrong_method)
        .fallback(unknown_path)
        // The server has already bounded the body.
        .layer(DefaultBodyLimit::disable())
        .with_state(Arc::new(pipeline))
}

/// Takes a permit, parses the JSON, and spells any error in the path's dialect.
fn with_body<F>(purpose: Purpose, handler: fn(RequestHandle, Value) -> F) -> MethodRouter<Arc<Pipeline>>
where
    F: Future<Output = Result<Response>> + Send + 'static,
{
    post(
        move |State(pipeline),
              Extension::<RequestRecord>(record),
              Extension::<Arc<BodyShare>>(share),
              uri: Uri,
              body: Bytes| async move {
            let answer = async {
                let handle = RequestHandle::open(pipeline, purpose, record, body.len())?;
                let handled = async { handler(handle.clone(), handle.parse(body, share).await?).await };
                handled.await.inspect(|_| handle.responded()).inspect_err(|error| handle.failed(error.kind))
            };
            answer.await.unwrap_or_else(|error| dialect_of(uri.path()).refuse(&error))
        },
    )
}

async fn wrong_method(method: Method, uri: Uri) -> Response {
    let right = match method {
        Method::GET => "POST",
        Method::POST => "GET",
        _ => "GET or POST",
    };
    let reason = format!("{} does not take {method}; use {right}", uri.path());
    dialect_of(uri.path()).refuse(&Error::new(Kind::WrongMethod, reason))
}

async fn unknown_path(uri: Uri) -> Response {
    let path = uri.path();
    let hint = match path {
        "/chat/completions" | "/completions" | "/responses" | "/models" => {
            "end the client's base URL with /v1"
        }
        "/v1/v1/messages" | "/v1/v1/messages/count_tokens" => "take /v1 off the client's base URL",
        _ if path.starts_with("/v1/responses/") || path.starts_with("/v1/conversations") => {
            responses::NO_HISTORY
        }
        _ => "/docs lists those that there are",
    };
    dialect_of(path).refuse(&Error::new(Kind::NotFound, format_args!("there is no route {path}; {hint}")))
}
