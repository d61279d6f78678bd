//! Which handler answers which path, and what all that take a body have in common.

use std::sync::Arc;

use axum::body::Bytes;
use axum::extract::DefaultBodyLimit;
use axum::http::{Method, Uri};
use axum::response::Response;
use axum::routing::{MethodRouter, get, post};
use axum::{Extension, Router};
use serde_json::Value;
use tengen_model::Task;

use crate::catalog::Catalog;
use crate::dialects::dialect_of;
use crate::error::{Error, Kind, Result};
use crate::models::Models;
use crate::pipeline::Purpose::{Embed, Generate, Inspect};
use crate::pipeline::{Purpose, RequestHandle, Served};
use crate::server::{BodyShare, CHAT_EXAMPLE, RequestRecord};
use crate::{anthropic, cohere, ollama, openai, openapi, responses, tei, tgi};

pub fn routes(models: &Models) -> Router {
    let lacks = |what: &str| Error::new(Kind::Invalid, format_args!("this server has no {what}"));
    let retriever = |task, what| models.retriever(task).ok_or_else(|| lacks(what));
    let chat = &models.chat.clone().ok_or_else(|| {
        lacks("model that generates text; give one as --model-id, and this one as --embedding-model or --rerank-model")
    });
    let embedder = &retriever(Task::Embed, "embedding model; start it with --embedding-model ID");
    let reranker = &retriever(Task::Rerank, "reranker; start it with --rerank-model ID");
    // As in TEI, the routes that name no task take that of the model.
    let by_task = |generate| match models.catalog.first().task {
        Task::Generate => generate,
        Task::Embed => with_body(embedder, Embed, tei::embed),
        Task::Rerank => with_body(reranker, Embed, tei::rerank),
    };
    Router::new()
        .route("/v1/chat/completions", with_body(chat, Generate, openai::chat))
        .route("/v1/completions", with_body(chat, Generate, openai::completions))
        .route("/v1/responses", with_body(chat, Generate, responses::create))
        .route("/v1/messages", with_body(chat, Generate, anthropic::messages))
        .route("/v1/messages/count_tokens", with_body(chat, Inspect, anthropic::count_tokens))
        .route("/v1/embeddings", with_body(embedder, Embed, openai::embeddings::embeddings))
        .route("/api/embed", with_body(embedder, Embed, ollama::embed::embed))
        .route("/api/embeddings", with_body(embedder, Embed, ollama::embed::embeddings))
        .route("/embed", with_body(embedder, Embed, tei::embed))
        .route("/rerank", with_body(reranker, Embed, tei::rerank))
        .route("/v1/rerank", with_body(reranker, Embed, cohere::rerank))
        .route("/v2/rerank", with_body(reranker, Embed, cohere::rerank_v2))
        .route("/v1/models", get(openai::models))
        .route("/v1/models/{*model}", get(openai::model))
        .route("/", by_task(with_body(chat, Generate, tgi::root)))
        .route("/generate", with_body(chat, Generate, tgi::generate))
        .route("/generate_stream", with_body(chat, Generate, tgi::generate_stream))
        .route("/invocations", by_task(with_body(chat, Generate, tgi::cloud::invocations)))
        .route("/vertex", with_body(chat, Generate, tgi::cloud::vertex))
        .route("/tokenize", with_body(chat, Inspect, tgi::inspect::tokenize))
        .route("/chat_tokenize", with_body(chat, Inspect, tgi::inspect::chat_tokenize))
        .route("/info", get(tgi::inspect::info))
        .route("/api/chat", with_body(chat, Generate, ollama::chat))
        .route("/api/generate", with_body(chat, Generate, ollama::generate))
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
        .with_state(Arc::clone(&models.catalog))
}

/// A path and a body for the log to suggest.
pub fn example(task: Task) -> [&'static str; 2] {
    match task {
        Task::Generate => CHAT_EXAMPLE,
        Task::Embed => ["/v1/embeddings", r#"{"input":"Hello!"}"#],
        Task::Rerank => {
            ["/v1/rerank", r#"{"query":"Where is the cat?","documents":["It rains.","The cat is here."]}"#]
        }
    }
}

/// Takes a permit, parses the JSON, and spells any error in the path's dialect. `model` may be the refusal for its lack.
fn with_body<M: Served, F>(
    model: &Result<Arc<M>>,
    purpose: Purpose,
    handler: fn(RequestHandle<M>, Value) -> F,
) -> MethodRouter<Arc<Catalog>>
where
    F: Future<Output = Result<Response>> + Send + 'static,
{
    let model = model.clone();
    post(
        move |Extension::<RequestRecord>(record),
              Extension::<Arc<BodyShare>>(share),
              uri: Uri,
              body: Bytes| async move {
            let answer = async {
                let handle = RequestHandle::open(model?, purpose, record, body.len())?;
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
        "/chat/completions" | "/completions" | "/responses" | "/embeddings" | "/models" => {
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
