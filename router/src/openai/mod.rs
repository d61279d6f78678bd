//! OpenAI's routes.

mod chat_reply;
pub mod chat_request;
mod completion_reply;
mod completion_request;
pub mod dialect;
pub mod embeddings;
mod envelope;
pub mod sampling;
pub mod tools;

use std::sync::Arc;

use axum::Json;
use axum::extract::rejection::PathRejection;
use axum::extract::{Path, State};
use axum::response::Response;
use serde::Serialize;
use serde_json::Value;
use utoipa::ToSchema;

use self::chat_reply::{ChatChoice, ChatChunkChoice, ChatEncoder};
use self::chat_request::{ChatRequest, ParsedChat};
use self::completion_reply::{CompletionChoice, CompletionEncoder};
use self::completion_request::CompletionRequest;
use self::dialect::DIALECT;
use self::envelope::{ChunkHeader, Envelope};
use crate::catalog::{Catalog, Listing};
use crate::error::Result;
use crate::pipeline::{Input, Request, RequestHandle};
use crate::{respond, streaming};

/// Answer a conversation
#[utoipa::path(
    post, path = "/v1/chat/completions", tag = "OpenAI", request_body = ChatRequest,
    responses((status = 200, description = "The answer, or with `stream` its chunks and then `[DONE]`", content(
        (Envelope<ChatChoice> = "application/json"),
        (Envelope<ChatChunkChoice> = "text/event-stream"),
    ))),
)]
pub async fn chat(handle: RequestHandle, body: Value) -> Result<Response> {
    let ParsedChat { chat, settings, wanted, delivery } =
        handle.read(|pipeline| chat_request::parse(body, &pipeline.options)).await?;
    let request = Request { inputs: vec![Input::Chat(chat)], settings };
    let run = handle.start(request).await?;
    if delivery.stream {
        let header = ChunkHeader::new("chatcmpl", "chat.completion.chunk", delivery);
        let encoder = ChatEncoder::new(header, wanted, &run);
        return streaming::respond(&DIALECT, run, encoder).await;
    }
    let header = ChunkHeader::new("chatcmpl", "chat.completion", delivery);
    respond::collected(run, move |answers, run, out| {
        let choices = (0..).zip(answers).map(|(index, answer)| ChatChoice::new(index, answer, wanted, run));
        out.json(header.whole(choices, run));
    })
    .await
}

/// Continue raw prompts
#[utoipa::path(
    post, path = "/v1/completions", tag = "OpenAI", request_body = CompletionRequest,
    responses((status = 200, description = "The answer, or with `stream` its chunks and then `[DONE]`", content(
        (Envelope<CompletionChoice> = "application/json"),
        (Envelope<CompletionChoice> = "text/event-stream"),
    ))),
)]
pub async fn completions(handle: RequestHandle, body: Value) -> Result<Response> {
    let (request, wanted, delivery) =
        handle.read(|pipeline| completion_request::parse(body, &pipeline.options)).await?;
    let run = handle.start(request).await?;
    let stream = delivery.stream;
    let header = ChunkHeader::new("cmpl", "text_completion", delivery);
    if stream {
        let encoder = CompletionEncoder::new(header, wanted, &run);
        return streaming::respond(&DIALECT, run, encoder).await;
    }
    respond::collected(run, move |answers, run, out| {
        out.json(header.whole(completion_reply::choices(answers, &wanted, run), run));
    })
    .await
}

#[derive(Serialize, ToSchema)]
pub struct ModelList {
    object: &'static str,
    data: Vec<Model>,
}

#[derive(Serialize, ToSchema)]
pub struct Model {
    id: String,
    object: &'static str,
    created: i64,
    owned_by: String,
    /// Tokens of prompt and output together.
    max_model_len: usize,
    /// Of a LoRA adapter, the model that it changes.
    #[serde(skip_serializing_if = "Option::is_none")]
    parent: Option<String>,
}

/// List the models and adapters, under each of their names
#[utoipa::path(get, path = "/v1/models", tag = "OpenAI", responses((status = 200, description = "The list", body = ModelList)))]
pub async fn models(State(catalog): State<Arc<Catalog>>) -> Json<ModelList> {
    let data = catalog.listings.iter().map(describe).collect();
    Json(ModelList { object: "list", data })
}

/// Describe a model
#[utoipa::path(
    get, path = "/v1/models/{model}", tag = "OpenAI", params(("model" = String, Path)),
    responses((status = 200, description = "The model served", body = Model)),
)]
pub async fn model(
    State(catalog): State<Arc<Catalog>>,
    name: Result<Path<String>, PathRejection>,
) -> Response {
    let name = name.map_or_else(|_| char::REPLACEMENT_CHARACTER.into(), |Path(name)| name);
    match catalog.find(&name) {
        Ok(listing) => respond::json(describe(listing)),
        Err(error) => DIALECT.refuse(&error),
    }
}

fn describe(Listing { name, parent, facts }: &Listing) -> Model {
    Model {
        id: name.clone(),
        object: "model",
        created: facts.model.modified.as_second(),
        owned_by: facts.model.id.clone(),
        max_model_len: facts.max_total_tokens,
        parent: parent.clone(),
    }
}
