//! A chat's answer in OpenAI's shapes: whole, or chunk by chunk.

use std::sync::Arc;

use serde::Serialize;
use tengen_output::Event;
use utoipa::ToSchema;

use super::envelope::{ChunkHeader, FinishReason};
use crate::lazy::Lazy;
use crate::logprobs::{self, TokenLogprob};
use crate::pipeline::{Answer, Finish, Run, TokenList, Update};
use crate::streaming::{Encoder, Frames};

/// What the request wants in its reply.
#[derive(Clone, Copy)]
pub struct ReplyOptions {
    pub logprobs: bool,
    /// Tools came as the deprecated `functions`, so a call goes back as `function_call`.
    pub functions: bool,
}

impl ReplyOptions {
    fn reason(self, finish: Finish) -> FinishReason {
        if self.functions && finish == Finish::ToolCalls { FinishReason::FunctionCall } else { finish.into() }
    }
}

#[derive(Serialize, ToSchema)]
pub struct ChatChoice {
    index: usize,
    message: AssistantMessage,
    logprobs: Option<ChatLogprobs>,
    finish_reason: FinishReason,
}

#[derive(Serialize, ToSchema)]
struct AssistantMessage {
    role: &'static str,
    /// Null when there are only calls.
    content: Option<String>,
    #[serde(skip_serializing_if = "String::is_empty")]
    reasoning_content: String,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    tool_calls: Vec<ToolCall>,
    #[serde(skip_serializing_if = "Option::is_none")]
    function_call: Option<FunctionCall>,
}

/// In a stream, all but `index` and more of the arguments come once, when the call opens.
#[derive(Serialize, ToSchema)]
struct ToolCall {
    #[serde(skip_serializing_if = "Option::is_none")]
    index: Option<usize>,
    #[serde(skip_serializing_if = "Option::is_none")]
    id: Option<String>,
    #[serde(rename = "type", skip_serializing_if = "Option::is_none")]
    kind: Option<&'static str>,
    function: FunctionCall,
}

#[derive(Serialize, ToSchema)]
struct FunctionCall {
    #[serde(skip_serializing_if = "Option::is_none")]
    name: Option<String>,
    /// JSON, as a string.
    arguments: String,
}

#[derive(Serialize, ToSchema)]
struct ChatLogprobs {
    #[schema(value_type = Vec<TokenLogprob>)]
    content: Lazy<'static, TokenLogprob>,
}

impl ChatLogprobs {
    fn new(tokens: Arc<TokenList>, run: &Run) -> Self {
        Self { content: logprobs::list(tokens, run.vocabulary()) }
    }
}

impl ChatChoice {
    pub fn new(index: usize, answer: Answer, wanted: ReplyOptions, run: &Run) -> Self {
        let reply = answer.reply;
        let content = Some(reply.text).filter(|text| !text.is_empty() || reply.calls.is_empty());
        let calls = reply.calls.into_iter().map(|call| ToolCall {
            index: None,
            id: Some(call.id),
            kind: Some("function"),
            function: FunctionCall { name: Some(call.name), arguments: call.arguments },
        });
        let mut tool_calls: Vec<_> = calls.collect();
        let function_call = tool_calls.pop_if(|_| wanted.functions).map(|call| call.function);
        let reasoning_content = reply.reasoning;
        let message =
            AssistantMessage { role: "assistant", content, reasoning_content, tool_calls, function_call };
        let logprobs = wanted.logprobs.then(|| ChatLogprobs::new(answer.tokens, run));
        Self { index, message, logprobs, finish_reason: wanted.reason(answer.end.finish) }
    }
}

#[derive(Serialize, ToSchema)]
pub struct ChatChunkChoice {
    index: usize,
    delta: Delta,
    logprobs: Option<ChatLogprobs>,
    finish_reason: Option<FinishReason>,
}

#[derive(Default, Serialize, ToSchema)]
struct Delta {
    #[serde(skip_serializing_if = "Option::is_none")]
    role: Option<&'static str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    content: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    reasoning_content: Option<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    tool_calls: Vec<ToolCall>,
    #[serde(skip_serializing_if = "Option::is_none")]
    function_call: Option<FunctionCall>,
}

impl Delta {
    fn text(text: String) -> Self {
        Self { content: Some(text), ..Self::default() }
    }

    fn of(event: Event, wanted: ReplyOptions) -> Option<Self> {
        let (index, id, function) = match event {
            Event::Text(text) => return Some(Self::text(text)),
            Event::Reasoning(text) => return Some(Self { reasoning_content: Some(text), ..Self::default() }),
            Event::Stopped(_) => return None,
            Event::CallOpened { index, id, name } => {
                (index, Some(id), FunctionCall { name: Some(name), arguments: String::new() })
            }
            Event::Arguments { index, fragment } => {
                (index, None, FunctionCall { name: None, arguments: fragment })
            }
        };
        if wanted.functions {
            return Some(Self { function_call: Some(function), ..Self::default() });
        }
        let call = ToolCall { index: Some(index), kind: id.is_some().then_some("function"), id, function };
        Some(Self { tool_calls: vec![call], ..Self::default() })
    }
}

pub struct ChatEncoder {
    header: ChunkHeader,
    wanted: ReplyOptions,
    /// For each choice, whether its role has been sent.
    begun: Vec<bool>,
}

impl ChatEncoder {
    pub fn new(header: ChunkHeader, wanted: ReplyOptions, run: &Run) -> Self {
        Self { header, wanted, begun: vec![false; run.choices()] }
    }
}

impl Encoder for ChatEncoder {
    fn encode(&mut self, update: Update, run: &Run, out: &mut Frames) {
        let index = update.choice;
        let mut send = |delta, logprobs, finish_reason| {
            self.header.send(ChatChunkChoice { index, delta, logprobs, finish_reason }, out);
        };
        // The role waits for the first token, so that no client mistakes it for one.
        if !std::mem::replace(&mut self.begun[index], true) {
            send(Delta { role: Some("assistant"), ..Delta::text(String::new()) }, None, None);
        }
        let scored = self.wanted.logprobs && !update.tokens.is_empty();
        let mut logprobs = scored.then(|| ChatLogprobs::new(Arc::new(update.tokens[..].into()), run));
        for delta in update.events.into_iter().filter_map(|event| Delta::of(event, self.wanted)) {
            send(delta, logprobs.take(), None);
        }
        if logprobs.is_some() {
            send(Delta::text(String::new()), logprobs, None);
        }
        if let Some(end) = update.end {
            send(Delta::default(), None, Some(self.wanted.reason(end.finish)));
        }
        self.header.send_usage(run, out);
    }
}
