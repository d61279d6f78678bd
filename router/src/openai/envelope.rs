//! What every OpenAI answer and chunk is wrapped in.

use std::iter;

use serde::Serialize;
use utoipa::ToSchema;

use super::sampling::Delivery;
use crate::lazy::Lazy;
use crate::pipeline::{self, Finish, Run};
use crate::streaming::Frames;

const FINGERPRINT: &str = concat!("tengen-", env!("CARGO_PKG_VERSION"));

#[derive(Serialize, ToSchema)]
pub struct Envelope<'a, Choice> {
    id: &'a str,
    object: &'static str,
    /// Unix seconds.
    created: i64,
    model: &'a str,
    system_fingerprint: &'static str,
    #[schema(value_type = Vec<Choice>)]
    choices: Lazy<'a, Choice>,
    /// In a stream, only with `include_usage`, and null until the last chunk.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(value_type = Option<Usage>)]
    usage: Option<Option<Usage>>,
}

#[derive(Serialize, ToSchema)]
pub struct Usage {
    prompt_tokens: usize,
    completion_tokens: usize,
    total_tokens: usize,
    prompt_tokens_details: PromptTokensDetails,
    completion_tokens_details: CompletionTokensDetails,
}

#[derive(Serialize, ToSchema)]
struct PromptTokensDetails {
    /// The part of `prompt_tokens` that came from the prefix cache.
    cached_tokens: usize,
}

#[derive(Serialize, ToSchema)]
struct CompletionTokensDetails {
    reasoning_tokens: usize,
}

impl From<pipeline::Usage> for Usage {
    fn from(usage: pipeline::Usage) -> Self {
        Self {
            prompt_tokens: usage.prompt_tokens,
            completion_tokens: usage.generated_tokens,
            total_tokens: usage.prompt_tokens + usage.generated_tokens,
            prompt_tokens_details: PromptTokensDetails { cached_tokens: usage.cached_tokens },
            completion_tokens_details: CompletionTokensDetails { reasoning_tokens: usage.reasoning_tokens },
        }
    }
}

/// The fields that all chunks of one answer share.
pub struct ChunkHeader {
    id: String,
    object: &'static str,
    created: i64,
    model: String,
    include_usage: bool,
}

impl ChunkHeader {
    pub fn new(id_prefix: &str, object: &'static str, delivery: Delivery) -> Self {
        Self {
            id: format!("{id_prefix}-{:032x}", rand::random::<u128>()),
            object,
            created: jiff::Timestamp::now().as_second(),
            model: delivery.model,
            include_usage: delivery.include_usage,
        }
    }

    pub fn whole<'a, Choice>(
        &'a self,
        choices: impl Iterator<Item = Choice> + 'a,
        run: &Run,
    ) -> Envelope<'a, Choice> {
        self.wrap(Lazy::new(choices), Some(Some(run.usage.into())))
    }

    pub fn send(&self, choice: impl Serialize, out: &mut Frames) {
        out.send(&self.wrap(Lazy::new(iter::once(choice)), self.include_usage.then_some(None)));
    }

    /// Sends the chunk with the usage, if it is wanted and due.
    pub fn send_usage(&self, run: &Run, out: &mut Frames) {
        if self.include_usage && run.is_finished() {
            out.send(&self.whole(iter::empty::<()>(), run));
        }
    }

    fn wrap<'a, Choice>(
        &'a self,
        choices: Lazy<'a, Choice>,
        usage: Option<Option<Usage>>,
    ) -> Envelope<'a, Choice> {
        let Self { id, object, created, model, .. } = self;
        Envelope { id, object, created: *created, model, system_fingerprint: FINGERPRINT, choices, usage }
    }
}

#[derive(Clone, Copy, Serialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum FinishReason {
    Stop,
    Length,
    ToolCalls,
    FunctionCall,
}

impl From<Finish> for FinishReason {
    fn from(finish: Finish) -> Self {
        match finish {
            Finish::Eos | Finish::StopString => Self::Stop,
            Finish::ToolCalls => Self::ToolCalls,
            Finish::Length => Self::Length,
        }
    }
}
