//! A token's logprob with its bytes and its top logprobs, as OpenAI's chat and Ollama both spell it.

use std::sync::Arc;

use serde::Serialize;
use tengen_output::Vocabulary;
use utoipa::ToSchema;

use crate::lazy::Lazy;
use crate::pipeline::TokenList;

#[derive(Serialize, ToSchema)]
pub struct TokenLogprob {
    #[serde(flatten)]
    chosen: Logprob,
    top_logprobs: Vec<Logprob>,
}

#[derive(Serialize, ToSchema)]
struct Logprob {
    token: String,
    logprob: f32,
    /// May be part of a character.
    #[schema(value_type = Vec<u32>)]
    bytes: Vec<u8>,
}

pub fn list(tokens: Arc<TokenList>, vocabulary: &Arc<Vocabulary>) -> Lazy<'static, TokenLogprob> {
    let vocabulary = Arc::clone(vocabulary);
    Lazy::new((0..tokens.len()).map(move |index| {
        let entry = |id, logprob| Logprob {
            token: vocabulary.text(id),
            logprob: finite(logprob),
            bytes: vocabulary.bytes(id).to_vec(),
        };
        let token = tokens.get(index);
        let top_logprobs = token.top.iter().map(|top| entry(top.id, top.logprob)).collect();
        TokenLogprob { chosen: entry(token.id, token.logprob), top_logprobs }
    }))
}

/// JSON has no infinity, and OpenAI writes this for "very unlikely".
pub fn finite(logprob: f32) -> f32 {
    logprob.max(-9999.0)
}
