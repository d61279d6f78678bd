//! An answer as a response and its items.

use std::sync::Arc;

use serde::Serialize;
use serde_json::{Map, Value};
use tengen_output::Vocabulary;
use utoipa::ToSchema;

use super::sealed::seal;
use super::tools::{Callables, custom_input};
use crate::blocks::{Block, BlockKind, Blocks};
use crate::error::{Error, Kind};
use crate::lazy::Lazy;
use crate::logprobs::{self, TokenLogprob};
use crate::pipeline::{Finish, Run, Usage};

/// It also repeats the request's settings.
#[derive(Serialize, ToSchema)]
pub struct ResponseObject<'a> {
    id: String,
    object: &'static str,
    created_at: i64,
    completed_at: Option<i64>,
    status: Status,
    error: Option<ResponseError>,
    #[schema(inline)]
    incomplete_details: Option<IncompleteDetails>,
    model: &'a str,
    output: Vec<OutputItem<'a>>,
    usage: Option<ResponseUsage>,
    /// Always false.
    store: bool,
    background: bool,
    previous_response_id: Option<&'a str>,
    #[serde(flatten)]
    #[schema(ignore)]
    echo: &'a Map<String, Value>,
}

#[derive(Clone, Copy, PartialEq, Serialize, ToSchema)]
#[serde(rename_all = "snake_case")]
#[schema(as = ResponseStatus)]
pub enum Status {
    InProgress,
    Completed,
    Incomplete,
    Failed,
}

#[derive(Serialize, ToSchema)]
pub struct ResponseError {
    code: &'static str,
    message: String,
}

#[derive(Serialize, ToSchema)]
struct IncompleteDetails {
    reason: &'static str,
}

#[derive(Serialize, ToSchema)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum OutputItem<'a> {
    Reasoning {
        id: String,
        status: Status,
        /// Always empty.
        summary: Vec<OutputPart<'a>>,
        content: Vec<OutputPart<'a>>,
        #[serde(skip_serializing_if = "Option::is_none")]
        encrypted_content: Option<String>,
    },
    Message {
        id: String,
        status: Status,
        role: &'static str,
        content: Vec<OutputPart<'a>>,
    },
    FunctionCall {
        #[serde(flatten)]
        call: CallItem<'a>,
        arguments: &'a str,
    },
    CustomToolCall {
        #[serde(flatten)]
        call: CallItem<'a>,
        input: String,
    },
}

#[derive(Serialize, ToSchema)]
pub struct CallItem<'a> {
    id: String,
    status: Status,
    call_id: &'a str,
    #[serde(skip_serializing_if = "Option::is_none")]
    namespace: Option<&'a str>,
    name: &'a str,
}

#[derive(Serialize, ToSchema)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum OutputPart<'a> {
    ReasoningText {
        text: &'a str,
    },
    OutputText {
        text: &'a str,
        /// Always empty.
        annotations: Vec<Value>,
        #[schema(value_type = Vec<TokenLogprob>)]
        logprobs: Lazy<'static, TokenLogprob>,
    },
}

#[derive(Serialize, ToSchema)]
struct ResponseUsage {
    input_tokens: usize,
    #[schema(inline)]
    input_tokens_details: InputTokens,
    output_tokens: usize,
    #[schema(inline)]
    output_tokens_details: OutputTokens,
    total_tokens: usize,
}

#[derive(Serialize, ToSchema)]
struct InputTokens {
    /// The part of `input_tokens` that came from the prefix cache.
    cached_tokens: usize,
    /// Always 0.
    cache_write_tokens: usize,
}

#[derive(Serialize, ToSchema)]
struct OutputTokens {
    reasoning_tokens: usize,
}

impl From<Usage> for ResponseUsage {
    fn from(usage: Usage) -> Self {
        Self {
            input_tokens: usage.prompt_tokens,
            input_tokens_details: InputTokens { cached_tokens: usage.cached_tokens, cache_write_tokens: 0 },
            output_tokens: usage.generated_tokens,
            output_tokens_details: OutputTokens { reasoning_tokens: usage.reasoning_tokens },
            total_tokens: usage.prompt_tokens + usage.generated_tokens,
        }
    }
}

impl From<&Error> for ResponseError {
    fn from(error: &Error) -> Self {
        let code = if error.kind == Kind::Overloaded { "rate_limit_exceeded" } else { "server_error" };
        Self { code, message: error.to_string() }
    }
}

impl<'a> OutputPart<'a> {
    pub fn new(kind: &BlockKind, text: &'a str, logprobs: Lazy<'static, TokenLogprob>) -> Self {
        match kind {
            BlockKind::Reasoning => Self::ReasoningText { text },
            _ => Self::OutputText { text, annotations: Vec::new(), logprobs },
        }
    }
}

/// How much of its block an item shows.
pub enum Filling<'a> {
    Empty,
    Text,
    WithLogprobs(&'a Arc<Vocabulary>),
}

/// What a response says besides the answer.
pub struct ResponseHeader {
    pub id: u128,
    pub created_at: i64,
    pub model: String,
    pub echo: Map<String, Value>,
    pub callables: Callables,
    pub wants_logprobs: bool,
    pub seals_reasoning: bool,
}

impl ResponseHeader {
    pub fn response<'a>(
        &'a self,
        blocks: &'a Blocks,
        error: Option<&Error>,
        run: &Run,
    ) -> ResponseObject<'a> {
        let status = match blocks.finish {
            _ if error.is_some() => Status::Failed,
            None => Status::InProgress,
            Some(Finish::Length) => Status::Incomplete,
            Some(_) => Status::Completed,
        };
        let item = |(index, block)| self.item(index, block, Filling::WithLogprobs(run.vocabulary()));
        ResponseObject {
            id: format!("resp_{:032x}", self.id),
            object: "response",
            created_at: self.created_at,
            completed_at: (status == Status::Completed).then(|| jiff::Timestamp::now().as_second()),
            status,
            error: error.map(Into::into),
            incomplete_details: (status == Status::Incomplete)
                .then_some(IncompleteDetails { reason: "max_output_tokens" }),
            model: &self.model,
            output: blocks.list.iter().enumerate().map(item).collect(),
            usage: (status != Status::InProgress).then(|| run.usage.into()),
            store: false,
            background: false,
            previous_response_id: None,
            echo: &self.echo,
        }
    }

    pub fn is_custom(&self, block: &Block) -> bool {
        matches!(&block.kind, BlockKind::Call { name, .. } if self.callables.called(name).is_some_and(|tool| tool.is_custom))
    }

    pub fn item_id(&self, index: usize, block: &Block) -> String {
        let prefix = match block.kind {
            BlockKind::Reasoning => "rs",
            BlockKind::Text => "msg",
            BlockKind::Call { .. } if self.is_custom(block) => "ctc",
            BlockKind::Call { .. } => "fc",
        };
        format!("{prefix}_{:032x}{index:02x}", self.id)
    }

    pub fn item<'a>(&'a self, index: usize, block: &'a Block, filling: Filling) -> OutputItem<'a> {
        let logprobs = match filling {
            Filling::Empty => None,
            Filling::Text => Some(Lazy::default()),
            Filling::WithLogprobs(vocabulary) => Some(logprobs::list(Arc::clone(&block.tokens), vocabulary)),
        };
        let (id, is_filled) = (self.item_id(index, block), logprobs.is_some());
        let (status, text) = match (is_filled, block.is_whole) {
            (false, _) => (Status::InProgress, ""),
            (true, false) => (Status::Incomplete, &*block.text),
            (true, true) => (Status::Completed, &*block.text),
        };
        let content = Vec::from_iter(logprobs.map(|logprobs| OutputPart::new(&block.kind, text, logprobs)));
        match &block.kind {
            BlockKind::Reasoning => {
                let encrypted_content = (is_filled && self.seals_reasoning).then(|| seal(text));
                OutputItem::Reasoning { id, status, summary: Vec::new(), content, encrypted_content }
            }
            BlockKind::Text => OutputItem::Message { id, status, role: "assistant", content },
            BlockKind::Call { id: call_id, name } => {
                let tool = self.callables.called(name);
                let (namespace, name) =
                    tool.map_or((None, name), |tool| (tool.namespace.as_deref(), &tool.name));
                let call = CallItem { id, status, call_id, namespace, name };
                match self.is_custom(block) {
                    true => OutputItem::CustomToolCall { call, input: custom_input(text) },
                    false => OutputItem::FunctionCall { call, arguments: text },
                }
            }
        }
    }
}
