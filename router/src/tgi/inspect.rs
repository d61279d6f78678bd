//! The routes that show what the server would do, and generate nothing.

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use axum::http::HeaderMap;
use axum::response::Response;
use serde::Serialize;
use serde_json::Value;
use tengen_model::Task;
use tengen_output::Vocabulary;
use tengen_prompt::Prompt;
use utoipa::ToSchema;

use super::request::GenerateRequest;
use crate::catalog::Catalog;
use crate::error::Result;
use crate::lazy::Lazy;
use crate::openai::chat_request::{self, ChatRequest};
use crate::pipeline::{Input, RequestHandle, Settings};
use crate::respond::{self, Writer};
use crate::{headers, json};

#[derive(Serialize, ToSchema)]
struct PromptToken {
    id: u32,
    text: String,
    /// Byte offsets in the text. Both are 0 for a token that the tokenizer added.
    start: usize,
    stop: usize,
}

#[derive(Serialize, ToSchema)]
struct ChatTokens<'a> {
    #[schema(value_type = Vec<PromptToken>)]
    tokenize_response: Lazy<'a, PromptToken>,
    templated_text: &'a str,
}

fn tokens<'a>(prompt: &'a Prompt, vocabulary: &'a Vocabulary) -> Lazy<'a, PromptToken> {
    let spans = prompt.tokens.iter().zip(&prompt.offsets);
    let tokens = spans.map(|(&id, span)| PromptToken {
        id,
        text: prompt.text.get(span.clone()).map_or_else(|| vocabulary.text(id), String::from),
        start: span.start,
        stop: span.end,
    });
    Lazy::new(tokens)
}

async fn send(
    handle: RequestHandle,
    prompt: Prompt,
    write: fn(&Prompt, &Vocabulary, &mut Writer),
) -> Result<Response> {
    handle.charge(prompt.text.len() + size_of_val(&prompt.tokens[..]) + size_of_val(&prompt.offsets[..]))?;
    let mut losses = HeaderMap::new();
    headers::set_losses(&mut losses, prompt.dropped, prompt.omitted);
    respond::written(losses, prompt.tokens.len(), move |out| {
        write(&prompt, handle.pipeline().vocabulary(), out)
    })
    .await
}

/// Tokenize a raw prompt
#[utoipa::path(
    post, path = "/tokenize", tag = "TGI", request_body = GenerateRequest,
    responses((status = 200, description = "The tokens that `/generate` would run", body = Vec<PromptToken>)),
)]
pub async fn tokenize(handle: RequestHandle, body: Value) -> Result<Response> {
    let raw = handle.read(|_| json::read(body).map(GenerateRequest::into_raw)).await?;
    let prompt = handle.inspect(Input::Raw(raw), Settings::default()).await?;
    send(handle, prompt, |prompt, vocabulary, out| out.json(tokens(prompt, vocabulary))).await
}

/// Render and tokenize a chat
#[utoipa::path(
    post, path = "/chat_tokenize", tag = "TGI", request_body = ChatRequest,
    responses((status = 200, description = "The prompt that the chat would run", body = ChatTokens)),
)]
pub async fn chat_tokenize(handle: RequestHandle, body: Value) -> Result<Response> {
    let parsed = handle.read(|pipeline| chat_request::parse(body, &pipeline.options)).await?;
    let prompt = handle.inspect(Input::Chat(parsed.chat), parsed.settings).await?;
    send(handle, prompt, |prompt, vocabulary, out| {
        out.json(ChatTokens { tokenize_response: tokens(prompt, vocabulary), templated_text: &prompt.text });
    })
    .await
}

#[derive(Serialize, ToSchema)]
pub struct Info {
    model_id: String,
    model_sha: Option<String>,
    model_pipeline_tag: &'static str,
    model_dtype: String,
    model_device_type: String,
    num_shard: u32,
    max_concurrent_requests: usize,
    max_best_of: usize,
    max_stop_sequences: usize,
    max_top_n_tokens: u32,
    max_input_tokens: usize,
    max_total_tokens: usize,
    /// Tokens that the KV cache holds.
    max_batch_total_tokens: usize,
    validation_workers: usize,
    max_client_batch_size: usize,
    router: &'static str,
    version: &'static str,
    sha: Option<&'static str>,
    docker_label: Option<&'static str>,
}

/// The model and the limits
#[utoipa::path(get, path = "/info", tag = "TGI", responses((status = 200, description = "The facts", body = Info)))]
pub async fn info(State(catalog): State<Arc<Catalog>>) -> Json<Info> {
    let facts = catalog.first();
    let (options, shard) = (&catalog.options, &facts.shard);
    Json(Info {
        model_id: facts.model.id.clone(),
        model_sha: facts.model.sha.clone(),
        model_pipeline_tag: match facts.task {
            Task::Generate if facts.sees => "image-text-to-text",
            Task::Generate => "text-generation",
            Task::Embed => "feature-extraction",
            Task::Rerank => "text-ranking",
        },
        model_dtype: shard.dtype.clone(),
        model_device_type: shard.device.clone(),
        num_shard: shard.world_size,
        max_concurrent_requests: options.max_concurrent_requests.get(),
        max_best_of: options.max_best_of.get(),
        max_stop_sequences: options.max_stop_sequences,
        max_top_n_tokens: options.max_top_n_tokens,
        max_input_tokens: facts.max_input_tokens,
        max_total_tokens: facts.max_total_tokens,
        max_batch_total_tokens: facts.kv_tokens,
        validation_workers: options.validation_workers.get(),
        max_client_batch_size: options.max_client_batch_size.get(),
        router: "tengen",
        version: env!("CARGO_PKG_VERSION"),
        sha: None,
        docker_label: None,
    })
}
