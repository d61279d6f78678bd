//! The routes of Hugging Face's Text Embeddings Inference (TEI), whose errors are TGI's.

use std::sync::Arc;

use axum::response::Response;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use tokenizers::TruncationDirection;
use utoipa::ToSchema;

use crate::error::{Error, Result};
use crate::numbers::Integer;
use crate::pipeline::RequestHandle;
use crate::retrieval::{EmbedRequest, Fit, Inputs, RerankRequest, Retriever, score};
use crate::{cohere, json, respond};

#[derive(Deserialize, ToSchema)]
#[schema(example = json!({"inputs": ["The cat sat on the mat."]}))]
struct TeiEmbedRequest {
    /// A text, a list of token ids, or a list of either.
    inputs: Value,
    /// Whether each vector gets the length 1. True by default.
    normalize: Option<bool>,
    /// Keep only so many of each vector's first values.
    dimensions: Option<Integer>,
    /// One of the model's prompts, such as `query`, to put before each text.
    prompt_name: Option<String>,
    #[serde(flatten)]
    common: TeiFields,
}

#[derive(Deserialize, ToSchema)]
#[schema(example = json!({"query": "Where is the cat?", "texts": ["It rains.", "The cat sat on the mat."]}))]
struct TeiRerankRequest {
    query: String,
    texts: Vec<String>,
    /// Give logits in place of scores from 0 to 1.
    raw_scores: Option<bool>,
    return_text: Option<bool>,
    #[serde(flatten)]
    common: TeiFields,
}

#[derive(Deserialize, ToSchema)]
struct TeiFields {
    /// Cut a text that is too long, in place of refusing it.
    truncate: Option<bool>,
    /// Which end goes.
    truncation_direction: Option<Side>,
    /// Orders the caller's own requests: lower goes first. 0 by default.
    priority: Option<Integer>,
}

#[derive(Clone, Copy, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
enum Side {
    #[serde(alias = "Left")]
    Left,
    #[serde(alias = "Right")]
    Right,
}

#[derive(Serialize, ToSchema)]
struct Rank {
    index: usize,
    #[serde(skip_serializing_if = "Option::is_none")]
    text: Option<String>,
    score: f64,
}

impl TeiFields {
    fn fit(&self, model: &Retriever) -> Fit {
        let fit = model.fit(self.truncate == Some(true));
        let direction = |own| match self.truncation_direction {
            Some(Side::Left) => TruncationDirection::Left,
            Some(Side::Right) => TruncationDirection::Right,
            None => own,
        };
        Fit { truncation: fit.truncation.map(direction), ..fit }
    }
}

/// Turn texts into vectors
#[utoipa::path(
    post, path = "/embed", tag = "TEI", request_body = TeiEmbedRequest,
    responses((status = 200, description = "A vector for each text", body = Vec<Vec<f32>>)),
)]
pub async fn embed(handle: RequestHandle<Retriever>, body: Value) -> Result<Response> {
    let parse = |model: &Retriever| {
        let TeiEmbedRequest { inputs, normalize, dimensions, prompt_name, common } =
            json::read_with::<_, TeiFields>(body)?;
        let (inputs, normalize) = (Inputs::read("inputs", inputs)?, normalize.or(Some(true)));
        Ok(EmbedRequest {
            inputs,
            fit: common.fit(model),
            prompt_name,
            dimensions,
            normalize,
            priority: common.priority,
        })
    };
    let embeddings = handle.embed(handle.read(parse).await?).await?;
    respond::document(handle, embeddings.values(), embeddings.vectors).await
}

/// Rank `texts` for a query; a body with `documents` is answered as at `/v1/rerank`
#[utoipa::path(
    post, path = "/rerank", tag = "TEI", request_body = TeiRerankRequest,
    responses((status = 200, description = "The texts, best first", body = Vec<Rank>)),
)]
pub async fn rerank(handle: RequestHandle<Retriever>, body: Value) -> Result<Response> {
    match ["texts", "documents"].map(|field| body[field].is_null()) {
        [true, false] => return cohere::rerank(handle, body).await,
        [false, false] => return Err(Error::invalid("documents", "cannot be sent together with `texts`")),
        [_, true] => {}
    }
    let TeiRerankRequest { query, texts, raw_scores, return_text, common } =
        handle.read(|_| json::read_with::<_, TeiFields>(body)).await?;
    let documents = Arc::<[String]>::from(texts);
    let (kept, bytes) = handle.keep(&documents, return_text)?;
    let (fit, priority) = (common.fit(handle.model()), common.priority);
    let ranking = handle
        .rerank(RerankRequest { query, field: "texts", documents, document_tokens: None, fit, priority })
        .await?;
    let rank = |(index, logit): (usize, f32)| Rank {
        index,
        text: kept.as_ref().map(|texts| texts[index].clone()),
        score: if raw_scores == Some(true) { logit.into() } else { score(logit) },
    };
    let ranks = Vec::from_iter(ranking.order.into_iter().map(rank));
    respond::document(handle, bytes, ranks).await
}
