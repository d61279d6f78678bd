//! OpenAI's route for embeddings.

use axum::response::Response;
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use serde::{Deserialize, Serialize, Serializer};
use serde_json::Value;
use utoipa::ToSchema;

use crate::error::Result;
use crate::numbers::Integer;
use crate::pipeline::{RequestHandle, count};
use crate::retrieval::{EmbedRequest, Fit, Inputs, Retriever};
use crate::{json, respond};

#[derive(Deserialize, ToSchema)]
#[schema(example = json!({"input": ["The cat sat on the mat."]}))]
struct EmbeddingRequest {
    /// Any name reaches the embedding model, unless the server has `--strict-model-names`. It is echoed.
    model: Option<String>,
    /// A text, a list of token ids, or a list of either.
    input: Value,
    encoding_format: Option<EncodingFormat>,
    /// Keep only so many of each vector's first values.
    dimensions: Option<Integer>,
    /// Cut a text that is too long, in place of refusing it.
    truncate: Option<bool>,
    /// vLLM's form of that: cut to so many tokens, or with -1 to the model's limit.
    truncate_prompt_tokens: Option<Integer>,
    /// One of the model's prompts, such as `query`, to put before each text.
    prompt_name: Option<String>,
    /// Orders the caller's own requests: lower goes first. 0 by default.
    priority: Option<Integer>,
}

#[derive(Clone, Copy, PartialEq, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
enum EncodingFormat {
    Float,
    Base64,
}

#[derive(Serialize, ToSchema)]
struct EmbeddingList {
    object: &'static str,
    data: Vec<Embedding>,
    model: String,
    usage: EmbeddingUsage,
}

#[derive(Serialize, ToSchema)]
struct Embedding {
    object: &'static str,
    index: usize,
    embedding: Vector,
}

#[derive(Serialize, ToSchema)]
#[serde(untagged)]
enum Vector {
    Floats(Vec<f32>),
    /// Little-endian floats of 32 bits, in base64.
    #[serde(serialize_with = "in_base64")]
    #[schema(value_type = String)]
    Base64(Vec<f32>),
}

#[derive(Serialize, ToSchema)]
struct EmbeddingUsage {
    prompt_tokens: usize,
    total_tokens: usize,
}

fn in_base64<S: Serializer>(values: &[f32], serializer: S) -> Result<S::Ok, S::Error> {
    serializer
        .serialize_str(&STANDARD.encode(Vec::from_iter(values.iter().flat_map(|value| value.to_le_bytes()))))
}

/// Turn texts into vectors
#[utoipa::path(
    post, path = "/v1/embeddings", tag = "OpenAI", request_body = EmbeddingRequest,
    responses((status = 200, description = "A vector for each text", body = EmbeddingList)),
)]
pub async fn embeddings(handle: RequestHandle<Retriever>, body: Value) -> Result<Response> {
    let (request, format, model) = handle.read(|model| parse(body, model)).await?;
    let embeddings = handle.embed(request).await?;
    let (items, tokens) = (embeddings.values(), embeddings.tokens);
    let vector = if format == Some(EncodingFormat::Base64) { Vector::Base64 } else { Vector::Floats };
    let entry = |(index, values)| Embedding { object: "embedding", index, embedding: vector(values) };
    let data = embeddings.vectors.into_iter().enumerate().map(entry).collect();
    let usage = EmbeddingUsage { prompt_tokens: tokens, total_tokens: tokens };
    respond::document(handle, items, EmbeddingList { object: "list", data, model, usage }).await
}

fn parse(body: Value, model: &Retriever) -> Result<(EmbedRequest, Option<EncodingFormat>, String)> {
    let fields: EmbeddingRequest = json::read(body)?;
    let EmbeddingRequest { dimensions, prompt_name, priority, truncate_prompt_tokens: cut, .. } = fields;
    let fit = model.fit(fields.truncate == Some(true) || cut.is_some());
    let limit = count("truncate_prompt_tokens", cut.filter(|tokens| *tokens != Integer(-1)), 1, fit.limit)?;
    let (inputs, fit) =
        (Inputs::read("input", fields.input)?, Fit { limit: limit.unwrap_or(fit.limit), ..fit });
    let request = EmbedRequest { inputs, fit, prompt_name, dimensions, normalize: None, priority };
    Ok((request, fields.encoding_format, model.echo(fields.model.as_deref())?))
}
