//! A token's logprob with its bytes and its top logprobs, as OpenAI's chat and Ollama both spell it.

use serde::Serialize;
use tengen_output::Vocabulary;
use tengen_proto::Token;
use utoipa::ToSchema;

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

pub fn list<'a>(tokens: impl IntoIterator<Item = &'a Token>, vocabulary: &Vocabulary) -> Vec<TokenLogprob> {
    let entry = |id, logprob| Logprob {
        token: vocabulary.text(id),
        logprob: finite(logprob),
        bytes: vocabulary.bytes(id).to_vec(),
    };
    let with_top = |token: &Token| TokenLogprob {
        chosen: entry(token.id, token.logprob),
        top_logprobs: token.top.iter().map(|top| entry(top.id, top.logprob)).collect(),
    };
    tokens.into_iter().map(with_top).collect()
}

/// JSON has no infinity, and OpenAI writes this for "very unlikely".
pub fn finite(logprob: f32) -> f32 {
    logprob.max(-9999.0)
}
