//! Ollama's two routes for embeddings.

use axum::response::Response;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use utoipa::ToSchema;

use crate::error::Result;
use crate::json::{self, Strings};
use crate::numbers::Integer;
use crate::pipeline::RequestHandle;
use crate::respond;
use crate::retrieval::{EmbedRequest, Embeddings, Fit, Inputs, Retriever};

#[derive(Deserialize, ToSchema)]
#[schema(example = json!({"model": "any", "input": ["The cat sat on the mat."]}))]
struct OllamaEmbedRequest {
    /// Without it, the answer has no vectors.
    input: Option<Strings>,
    /// Keep only so many of each vector's first values.
    dimensions: Option<Integer>,
    #[serde(flatten)]
    common: OllamaEmbedFields,
}

#[derive(Deserialize, ToSchema)]
#[schema(example = json!({"model": "any", "prompt": "The cat sat on the mat."}))]
struct OllamaEmbeddingRequest {
    prompt: Option<String>,
    #[serde(flatten)]
    common: OllamaEmbedFields,
}

#[derive(Deserialize, ToSchema)]
struct OllamaEmbedFields {
    /// Any name reaches the embedding model, unless the server has `--strict-model-names`. It is echoed.
    model: Option<String>,
    /// Whether a text that is too long is cut. True by default.
    truncate: Option<bool>,
    options: Option<OllamaEmbedOptions>,
    /// One of the model's prompts, such as `query`, to put before each text.
    prompt_name: Option<String>,
    /// Orders the caller's own requests: lower goes first. 0 by default.
    priority: Option<Integer>,
}

#[derive(Deserialize, ToSchema)]
struct OllamaEmbedOptions {
    /// Lowers the limit on a text's tokens.
    num_ctx: Option<Integer>,
}

#[derive(Serialize, ToSchema)]
struct OllamaEmbedResponse {
    model: String,
    /// Each has the length 1.
    embeddings: Vec<Vec<f32>>,
    /// In nanoseconds.
    total_duration: u64,
    load_duration: u64,
    prompt_eval_count: usize,
}

#[derive(Serialize, ToSchema)]
struct OllamaEmbeddingResponse {
    embedding: Vec<f32>,
}

/// Turn texts into vectors of length 1
#[utoipa::path(
    post, path = "/api/embed", tag = "Ollama", operation_id = "ollama_embed", request_body = OllamaEmbedRequest,
    responses((status = 200, description = "A vector for each text", body = OllamaEmbedResponse)),
)]
pub async fn embed(handle: RequestHandle<Retriever>, body: Value) -> Result<Response> {
    let OllamaEmbedRequest { input, dimensions, common } = handle.read(|_| read(body)).await?;
    let model = handle.model().echo(common.model.as_deref())?;
    let input = match input {
        Some(Strings::One(text)) if !text.is_empty() => Some(text.into()),
        Some(Strings::Many(texts)) if !texts.is_empty() => Some(texts.into()),
        _ => None,
    };
    // Go's clients send 0 for a number that is not set.
    let dimensions = dimensions.filter(|count| *count != Integer(0));
    let answer = common.run(&handle, ("input", input), dimensions, Some(true)).await?;
    let (items, total_duration) = (answer.values(), handle.elapsed().as_nanos() as u64);
    let Embeddings { vectors: embeddings, tokens: prompt_eval_count } = answer;
    respond::document(
        handle,
        items,
        OllamaEmbedResponse { model, embeddings, total_duration, load_duration: 0, prompt_eval_count },
    )
    .await
}

/// Turn one text into a vector
#[utoipa::path(
    post, path = "/api/embeddings", tag = "Ollama", operation_id = "ollama_embeddings", request_body = OllamaEmbeddingRequest,
    responses((status = 200, description = "The vector", body = OllamaEmbeddingResponse)),
)]
pub async fn embeddings(handle: RequestHandle<Retriever>, body: Value) -> Result<Response> {
    let OllamaEmbeddingRequest { prompt, common } = handle.read(|_| read(body)).await?;
    handle.model().echo(common.model.as_deref())?;
    let prompt = prompt.filter(|text| !text.is_empty()).map(Value::from);
    let answer = common.run(&handle, ("prompt", prompt), None, None).await?;
    Ok(respond::json(OllamaEmbeddingResponse { embedding: answer.vectors.concat() }))
}

fn read<T: DeserializeOwned>(mut body: Value) -> Result<T> {
    json::fold_keys(&mut body);
    json::read_with::<T, OllamaEmbedFields>(body)
}

impl OllamaEmbedFields {
    /// A request with no text only asks to load the model.
    async fn run(
        self,
        handle: &RequestHandle<Retriever>,
        (field, input): (&'static str, Option<Value>),
        dimensions: Option<Integer>,
        normalize: Option<bool>,
    ) -> Result<Embeddings> {
        let Some(input) = input else { return Ok(Embeddings { vectors: Vec::new(), tokens: 0 }) };
        let Self { truncate, options, prompt_name, priority, .. } = self;
        let fit = handle.model().fit(truncate.unwrap_or(true));
        let context = options.and_then(|options| options.num_ctx?.within(1, fit.limit).ok());
        let (inputs, fit) = (Inputs::read(field, input)?, Fit { limit: context.unwrap_or(fit.limit), ..fit });
        handle.embed(EmbedRequest { inputs, fit, prompt_name, dimensions, normalize, priority }).await
    }
}
