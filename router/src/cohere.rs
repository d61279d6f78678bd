//! Cohere's routes for reranking, whose bodies Jina, vLLM and llama.cpp take too.

use std::sync::Arc;

use axum::response::Response;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use utoipa::ToSchema;

use crate::error::{Error, Result};
use crate::numbers::Integer;
use crate::pipeline::{RequestHandle, count};
use crate::retrieval::{Ranking, RerankRequest, Retriever, score};
use crate::{json, respond};

#[derive(Deserialize, ToSchema)]
#[schema(example = json!({"query": "Where is the cat?", "documents": ["It rains.", "The cat sat on the mat."]}))]
struct CohereRerankRequest {
    /// Any name reaches the reranker, unless the server has `--strict-model-names`. It is echoed.
    model: Option<String>,
    query: String,
    /// Strings, or objects with a `text`.
    documents: Vec<Value>,
    /// Give only so many of the best.
    top_n: Option<Integer>,
    return_documents: Option<bool>,
    /// Cut a query and a document that are too long together, in place of refusing them.
    truncate: Option<bool>,
    /// Cut each document to so many tokens. It implies `truncate`.
    max_tokens_per_doc: Option<Integer>,
    /// Only `["text"]` is accepted.
    rank_fields: Option<Vec<String>>,
    /// Only 1 is accepted, which implies `truncate`.
    max_chunks_per_doc: Option<Integer>,
    /// Orders the caller's own requests: lower goes first. 0 by default.
    priority: Option<Integer>,
}

#[derive(Serialize, ToSchema)]
struct RerankResponse {
    id: String,
    model: String,
    /// Best first.
    results: Vec<RerankResult>,
    usage: RerankUsage,
}

#[derive(Serialize, ToSchema)]
struct RerankResult {
    index: usize,
    /// From 0 to 1.
    relevance_score: f64,
    #[serde(skip_serializing_if = "Option::is_none")]
    document: Option<RankedDocument>,
}

#[derive(Serialize, ToSchema)]
struct RankedDocument {
    text: String,
}

#[derive(Serialize, ToSchema)]
struct RerankUsage {
    total_tokens: usize,
}

/// Rank documents for a query
#[utoipa::path(
    post, path = "/v1/rerank", tag = "Cohere", operation_id = "cohere_rerank", request_body = CohereRerankRequest,
    responses((status = 200, description = "The documents, best first", body = RerankResponse)),
)]
pub async fn rerank(handle: RequestHandle<Retriever>, body: Value) -> Result<Response> {
    let fields: CohereRerankRequest = handle.read(|_| json::read(body)).await?;
    let model = handle.model().echo(fields.model.as_deref())?;
    if fields.rank_fields.is_some_and(|names| names != ["text"]) {
        return Err(Error::invalid("rank_fields", "only `text` is ranked; join the fields into one string"));
    }
    let most = count("top_n", fields.top_n, 1, usize::MAX)?.unwrap_or(usize::MAX);
    let document_tokens = count("max_tokens_per_doc", fields.max_tokens_per_doc, 1, usize::MAX)?;
    let chunks = count("max_chunks_per_doc", fields.max_chunks_per_doc, 1, 1)?;
    let fit = handle.model().fit(fields.truncate.unwrap_or(document_tokens.or(chunks).is_some()));
    let documents: Arc<[String]> =
        fields.documents.into_iter().enumerate().map(text_of).collect::<Result<_>>()?;
    let (kept, bytes) = handle.keep(&documents, fields.return_documents)?;
    let request = RerankRequest {
        query: fields.query,
        field: "documents",
        documents,
        document_tokens,
        fit,
        priority: fields.priority,
    };
    let Ranking { order, tokens } = handle.rerank(request).await?;
    let result = |(index, logit): (usize, f32)| RerankResult {
        index,
        relevance_score: score(logit),
        document: kept.as_ref().map(|texts| RankedDocument { text: texts[index].clone() }),
    };
    let (id, results) = (
        format!("rerank-{:032x}", rand::random::<u128>()),
        order.into_iter().take(most).map(result).collect(),
    );
    respond::document(
        handle,
        bytes,
        RerankResponse { id, model, results, usage: RerankUsage { total_tokens: tokens } },
    )
    .await
}

/// Rank documents for a query, as at `/v1/rerank`
#[utoipa::path(
    post, path = "/v2/rerank", tag = "Cohere", operation_id = "cohere_rerank_v2", request_body = CohereRerankRequest,
    responses((status = 200, description = "The documents, best first", body = RerankResponse)),
)]
pub async fn rerank_v2(handle: RequestHandle<Retriever>, body: Value) -> Result<Response> {
    rerank(handle, body).await
}

fn text_of((index, mut document): (usize, Value)) -> Result<String> {
    match document.get_mut("text").map(Value::take).unwrap_or(document) {
        Value::String(text) => Ok(text),
        _ => Err(Error::invalid(
            format_args!("documents[{index}]"),
            "expected a string, or an object with a `text`",
        )),
    }
}
