//! Works out how much memory the answers to a prompt may take, before any is generated.

use tengen_proto::LogitBias;

use super::{Answer, Length, Settings, TokenList};

/// A choice's parser, channel and place in the scheduler.
const CHOICE_BYTES: usize = 8 << 10;
/// The engine pauses a choice with this many unread tokens, and keeps them as it got them.
const UNREAD_TOKENS: usize = 256;
const LOOSE_TOKEN_BYTES: usize = 128;
const LOOSE_LOGPROB_BYTES: usize = 16;
/// A logprob as JSON, in the one event that holds all those of a prompt.
const WRITTEN_LOGPROB_BYTES: usize = 48;
/// An answer without a limit of its own is charged for this many tokens at first, and for more as they come.
const EXPECTED_TOKENS: usize = 1024;

pub struct Footprint {
    /// The tokens that each answer has room for.
    pub tokens: usize,
    /// The room of all answers, if they are collected.
    pub collected_bytes: usize,
    pub total_bytes: usize,
}

impl Footprint {
    pub fn new(prompt_tokens: usize, max_tokens: usize, settings: &Settings) -> Self {
        let limited = match settings.length {
            Length::UpTo(tokens) | Length::Reserved { tokens, .. } => tokens <= max_tokens,
            _ => false,
        };
        let tokens =
            if limited || settings.ignore_eos { max_tokens } else { max_tokens.min(EXPECTED_TOKENS) };
        let top = settings.sampling.top_logprobs as usize;
        let loose = LOOSE_TOKEN_BYTES + top * LOOSE_LOGPROB_BYTES;
        let (collected, unread, written) = match settings.streamed {
            true => (0, tokens.min(UNREAD_TOKENS) * loose, (1 + top) * WRITTEN_LOGPROB_BYTES),
            false => (tokens * Answer::bytes_per_token(top), 0, 0),
        };
        let kept = if settings.kept { tokens * (Answer::bytes_per_token(top) + written) } else { 0 };
        let sequence = (prompt_tokens + tokens) * size_of::<u32>();
        let biases = settings.sampling.logit_bias.len() * size_of::<LogitBias>();
        let choice = CHOICE_BYTES + sequence + biases + collected + unread + kept;
        let score = if settings.score_prompt { loose + TokenList::bytes_per_token(top) + written } else { 0 };
        let prompt = prompt_tokens * (2 * size_of::<u32>() + score);
        let [collected_bytes, choices] =
            [collected, choice].map(|bytes| bytes.saturating_mul(settings.choices));
        Self { tokens, collected_bytes, total_bytes: choices.saturating_add(prompt) }
    }
}
