//! What every dialect turns its request into: inputs, and one set of generation settings.

use std::fmt::Display;

use serde::Deserialize;
use tengen_output::Format;
use tengen_prompt::{Content, Conversation, ToolSettings};
use tengen_proto::{Logprobs, Sampling};
use utoipa::ToSchema;

use super::Thinking;
use crate::error::{Error, Kind, Result};
use crate::numbers::{Integer, Probability, Temperature};
use crate::options::RequestOptions;

pub const MAX_MESSAGES: usize = 32_768;
pub const MAX_TOOLS: usize = 512;
/// For a schema in a string, and for all tools together.
pub const MAX_SCHEMA_BYTES: usize = 1 << 20;
const MAX_STOP_BYTES: usize = 1024;
const MAX_SALT_BYTES: usize = 1024;
/// A prompt need leave no more room than this, however long an answer is asked for.
const MOST_RESERVED_TOKENS: usize = 1024;
/// Below this, logits overflow when divided, and sampling is greedy in all but name.
const GREEDY_TEMPERATURE: f32 = 1e-5;

pub struct Request {
    /// Each gets `settings.choices` answers.
    pub inputs: Vec<Input>,
    pub settings: Settings,
}

pub enum Input {
    Chat(Box<Chat>),
    Raw(Raw),
    Tokens { field: String, tokens: Vec<u32> },
}

#[derive(Default)]
pub struct Chat {
    pub conversation: Conversation,
    pub tools: ToolSettings,
    /// Whether the oldest turns go if the prompt is too long.
    pub truncate: bool,
    /// The tokens of an earlier exchange, which come before the conversation.
    pub context: Vec<u32>,
    pub thinking: Thinking,
    /// A system message in mid-conversation is never moved to the front.
    pub keeps_system_in_place: bool,
}

/// A prompt that no template touches.
#[derive(Default)]
pub struct Raw {
    pub field: String,
    pub content: Content,
    /// Whether `![](URL)` is an image, on a vision model.
    pub shorthand: bool,
    /// Keep only this many of the last tokens.
    pub keep_last: Option<usize>,
}

/// What the answer must look like.
pub struct AnswerFormat {
    /// Where the request has it.
    pub field: &'static str,
    pub format: Format,
    /// A keyword that cannot be enforced is refused.
    pub strict: bool,
}

/// How long an answer may be.
#[derive(Clone, Copy, Default)]
pub enum Length {
    /// To the end of the context.
    #[default]
    Open,
    /// This many tokens, or fewer if the context ends first.
    UpTo(usize),
    /// The same, but refused if the context has nothing like that room.
    Reserved { field: &'static str, tokens: usize },
}

impl Length {
    /// The room that truncation leaves for the answer, in a context of `total` tokens.
    pub fn reserve(self, total: usize) -> usize {
        let tokens = match self {
            Self::Open => total / 4,
            Self::UpTo(tokens) => tokens.min(total / 4),
            Self::Reserved { tokens, .. } => tokens,
        };
        tokens.min(MOST_RESERVED_TOKENS)
    }

    /// The most tokens that may follow a prompt.
    pub fn after(self, prompt: usize, total: usize) -> Result<usize> {
        let room = total.saturating_sub(prompt);
        match self {
            Self::Open => Ok(room),
            Self::Reserved { field, tokens } if self.reserve(total) > room => {
                let reason = format_args!(
                    "asks for {tokens} tokens after a prompt of {prompt}, and the context holds {total}; \
                     ask for at most {room}, or leave it out"
                );
                Err(Error::new(Kind::TooLong, reason).at(field))
            }
            Self::UpTo(tokens) | Self::Reserved { tokens, .. } => Ok(tokens.min(room)),
        }
    }
}

#[derive(Default)]
pub struct Settings {
    pub sampling: Sampling,
    /// Drawn at random if absent.
    pub seed: Option<u64>,
    pub choices: usize,
    pub length: Length,
    /// A context smaller than the server's, with the field that set it.
    pub context_limit: Option<(&'static str, usize)>,
    pub stops: Vec<String>,
    /// Whether the stop string stays in the text.
    pub keep_stop: bool,
    pub ignore_eos: bool,
    pub score_prompt: bool,
    /// More tokens that end an answer.
    pub stop_ids: Vec<u32>,
    /// Nothing but a finished format ends an answer before it has this many tokens.
    pub min_tokens: usize,
    pub show_special_tokens: bool,
    pub format: Option<AnswerFormat>,
    /// Among the calls of one caller, lower goes first.
    pub priority: i64,
    pub cache_salt: Option<CacheSalt>,
    /// From 1. With 0, the base model answers.
    pub adapter: u32,
    pub streamed: bool,
    /// A streamed answer is also kept, and may be written again whole.
    pub kept: bool,
    /// Text of the request that its reply repeats.
    pub echoed_bytes: usize,
}

impl Settings {
    /// A `top_p` of 1 is off and one of 0 is greedy, and likewise for `typical_p`.
    pub fn set_randomness(
        &mut self,
        Temperature(temperature): Temperature,
        top_p: Option<Probability>,
        typical_p: Option<Probability>,
    ) {
        let greedy = temperature < GREEDY_TEMPERATURE || top_p == Some(Probability(0.0));
        let mass =
            |p: Option<Probability>| p.filter(|p| p.0 < 1.0).map_or(0.0, |p| p.0.max(f32::MIN_POSITIVE));
        self.sampling.temperature = if greedy { 0.0 } else { temperature };
        self.sampling.top_p = mass(top_p);
        self.sampling.typical_p = mass(typical_p);
    }

    /// Each that is given replaces what was set before.
    pub fn set_sharing(&mut self, priority: Option<Integer>, cache_salt: Option<CacheSalt>) {
        self.priority = priority.map_or(self.priority, Integer::as_priority);
        self.cache_salt = cache_salt.or(self.cache_salt);
    }

    pub fn is_greedy(&self) -> bool {
        self.sampling.temperature == 0.0
    }

    /// An empty string would end every answer before it began, and is left out.
    pub fn set_stops(&mut self, mut stops: Vec<String>, limits: &RequestOptions) -> Result<()> {
        at_most("stop", stops.len(), limits.max_stop_sequences, "stop strings")?;
        for (index, stop) in stops.iter().enumerate() {
            at_most(format_args!("stop[{index}]"), stop.len(), MAX_STOP_BYTES, "bytes")?;
        }
        stops.retain(|stop| !stop.is_empty());
        self.stops = stops;
        Ok(())
    }

    /// Asks for each token's logprob, and for the `top` likeliest beside it.
    pub fn set_logprobs(
        &mut self,
        kind: Logprobs,
        field: &str,
        top: Option<Integer>,
        limits: &RequestOptions,
    ) -> Result<()> {
        self.sampling.set_logprobs(kind);
        self.sampling.top_logprobs =
            count(field, top, 0, limits.max_top_n_tokens as usize)?.unwrap_or(0) as u32;
        Ok(())
    }
}

// The hash of a client's salt. A doc comment would show in the API document, on every such field.
#[derive(Clone, Copy, Deserialize, ToSchema)]
#[serde(try_from = "String")]
#[schema(value_type = String)]
pub struct CacheSalt(pub(super) [u8; 32]);

impl TryFrom<String> for CacheSalt {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        match text.len() {
            1..=MAX_SALT_BYTES => Ok(Self(blake3::derive_key("tengen cache_salt", text.as_bytes()))),
            bytes => Err(format!("must be 1 to {MAX_SALT_BYTES} bytes long, got {bytes}")),
        }
    }
}

/// Checks a field that counts something.
pub fn count(field: &str, value: Option<Integer>, min: usize, max: usize) -> Result<Option<usize>> {
    value.map(|value| value.within(min, max)).transpose().map_err(|reason| Error::invalid(field, reason))
}

/// Checks the size of a field.
pub fn at_most(field: impl Display, size: usize, max: usize, unit: &str) -> Result<()> {
    if size > max {
        return Err(Error::invalid(field, format_args!("has {size} {unit}, and the limit is {max}")));
    }
    Ok(())
}
