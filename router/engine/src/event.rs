//! What the engine reports about a choice.

use std::time::Duration;

use tengen_proto::Token;

#[derive(Clone, Debug, PartialEq)]
pub enum Event {
    /// The logprobs of all prompt tokens but the first. Comes before any token, if asked for.
    Scores(Vec<Token>),
    /// The next token. The last has a `finish`, and an end-of-sequence token is delivered too.
    Token { token: Token, finish: Option<Finish> },
}

/// Why a choice ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Finish {
    Eos,
    Length,
}

/// Why a choice was cut short. Nothing follows it.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum Failure {
    /// This choice alone failed: in its constraint, one of its images or its logits.
    #[error("{0}")]
    Request(String),
    /// The engine has failed, with this first cause.
    #[error("{0}")]
    Engine(String),
}

/// What a choice has cost, up to the last event that was read.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Timings {
    /// From `submit` to the job's first step.
    pub queue: Duration,
    /// From there to the first token.
    pub prefill: Duration,
    /// From the first token to the latest.
    pub decode: Duration,
    /// Prompt tokens that another job had computed.
    pub cached_tokens: usize,
}
