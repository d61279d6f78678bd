//! Embeddings and reranking: against sentence-transformers, on every route, and beside a chat model.

mod beside;
mod references;
mod routes;

use std::path::PathBuf;

use serde::Deserialize;
use serde_json::{Value, json};
use tengen_integration_tests::{Client, Launch, fixture};

const EMBEDDINGS: &str = "/v1/embeddings";
const RERANK: &str = "/v1/rerank";

fn tiny(name: &str) -> PathBuf {
    fixture("retrieval").join(name)
}

/// A chat model, with these two beside it.
fn all_three(embedder: &str, reranker: &str) -> Launch {
    Launch::model(fixture("tiny-llama"))
        .env("EMBEDDING_MODEL", tiny(embedder))
        .env("RERANK_MODEL", tiny(reranker))
}

fn numbers(list: &Value) -> Vec<f32> {
    Vec::deserialize(list).unwrap()
}

#[track_caller]
fn embed(server: &Client, body: Value) -> Vec<Vec<f32>> {
    let answer = server.post(EMBEDDINGS, &body).ok();
    answer["data"].as_array().unwrap().iter().map(|entry| numbers(&entry["embedding"])).collect()
}

/// In the order of the documents.
#[track_caller]
fn scores(server: &Client, query: &Value, documents: &Value) -> Vec<f32> {
    let answer = server.post(RERANK, &json!({"query": query, "documents": documents, "truncate": true})).ok();
    let mut results = answer["results"].as_array().unwrap().clone();
    results.sort_by_key(|result| result["index"].as_u64());
    results.iter().map(|result| result["relevance_score"].as_f64().unwrap() as f32).collect()
}

#[track_caller]
fn distance(ours: &[f32], theirs: &[f32]) -> f32 {
    assert_eq!(ours.len(), theirs.len());
    ours.iter().zip(theirs).map(|(ours, theirs)| (ours - theirs).abs()).fold(0.0, f32::max)
}
