//! An answer in Anthropic's shapes: whole, or event by event.

use serde::Serialize;
use serde_json::value::{RawValue, to_raw_value};
use serde_json::{Value, json};
use tengen_prompt::{arguments_from_text, replace_lone_surrogates};
use utoipa::ToSchema;

use super::dialect::AnthropicError;
use crate::blocks::{Block, BlockKind, Blocks, Change};
use crate::error::Error;
use crate::pipeline::{Finish, Length, Run, Update, Usage};
use crate::streaming::{Encoder, Frames};

/// Clients send back only thinking that has one. It is never checked.
const SIGNATURE: &str = "dGVuZ2Vu";

#[derive(Serialize, ToSchema)]
#[schema(as = AnthropicReply)]
pub struct Message<'a> {
    id: &'a str,
    #[serde(rename = "type")]
    kind: &'static str,
    role: &'static str,
    model: &'a str,
    content: Vec<ReplyBlock<'a>>,
    #[serde(flatten)]
    #[schema(inline)]
    ending: Ending<'a>,
    usage: MessageUsage,
}

#[derive(Serialize, ToSchema)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum ReplyBlock<'a> {
    Thinking {
        thinking: &'a str,
        signature: &'a str,
    },
    Text {
        text: &'a str,
    },
    ToolUse {
        id: &'a str,
        name: &'a str,
        /// Closed where it ends, if the length limit cut it off. The text of one that is malformed is in `arguments`.
        #[schema(value_type = Object)]
        input: Box<RawValue>,
    },
}

#[derive(Serialize, ToSchema)]
pub struct Ending<'a> {
    stop_reason: Option<StopReason>,
    stop_sequence: Option<&'a str>,
}

#[derive(Clone, Copy, Serialize, ToSchema)]
#[serde(rename_all = "snake_case")]
enum StopReason {
    EndTurn,
    StopSequence,
    ToolUse,
    MaxTokens,
    ModelContextWindowExceeded,
}

#[derive(Serialize, ToSchema)]
pub struct MessageUsage {
    /// Without those that came from the prefix cache.
    input_tokens: usize,
    cache_read_input_tokens: usize,
    /// Always 0.
    cache_creation_input_tokens: usize,
    output_tokens: usize,
    #[schema(inline)]
    output_tokens_details: ThinkingTokens,
}

#[derive(Serialize, ToSchema)]
struct ThinkingTokens {
    thinking_tokens: usize,
}

#[derive(Serialize, ToSchema)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum MessageEvent<'a> {
    MessageStart { message: Message<'a> },
    ContentBlockStart { index: usize, content_block: ReplyBlock<'a> },
    ContentBlockDelta { index: usize, delta: BlockDelta<'a> },
    ContentBlockStop { index: usize },
    MessageDelta { delta: Ending<'a>, usage: MessageUsage },
    MessageStop,
}

#[derive(Serialize, ToSchema)]
#[serde(tag = "type")]
pub enum BlockDelta<'a> {
    #[serde(rename = "thinking_delta")]
    Thinking { thinking: &'a str },
    #[serde(rename = "signature_delta")]
    Signature { signature: &'a str },
    #[serde(rename = "text_delta")]
    Text { text: &'a str },
    #[serde(rename = "input_json_delta")]
    Input { partial_json: &'a str },
}

impl From<Usage> for MessageUsage {
    fn from(usage: Usage) -> Self {
        Self {
            input_tokens: usage.prompt_tokens.saturating_sub(usage.cached_tokens),
            cache_read_input_tokens: usage.cached_tokens,
            cache_creation_input_tokens: 0,
            output_tokens: usage.generated_tokens,
            output_tokens_details: ThinkingTokens { thinking_tokens: usage.reasoning_tokens },
        }
    }
}

impl<'a> ReplyBlock<'a> {
    fn new(kind: &'a BlockKind, text: &'a str, signature: &'a str, is_at_limit: bool) -> Self {
        match kind {
            BlockKind::Reasoning => Self::Thinking { thinking: text, signature },
            BlockKind::Text => Self::Text { text },
            BlockKind::Call { id, name } => Self::ToolUse { id, name, input: input(text, is_at_limit) },
        }
    }
}

/// Whole arguments keep their own spelling, and so all the digits of a number.
fn input(arguments: &str, is_at_limit: bool) -> Box<RawValue> {
    serde_json::from_slice(&replace_lone_surrogates(arguments.as_bytes())).unwrap_or_else(|_| {
        // Without a stop reason to warn it, an agent would run a call that looks whole.
        let input: Value =
            if is_at_limit { arguments_from_text(arguments).into() } else { json!({"arguments": arguments}) };
        to_raw_value(&input).unwrap_or_default()
    })
}

/// What a message says besides the answer.
pub struct MessageHeader {
    id: String,
    model: String,
    length: Length,
}

impl MessageHeader {
    pub fn new(model: String, length: Length) -> Self {
        Self { id: format!("msg_{:032x}", rand::random::<u128>()), model, length }
    }

    pub fn message<'a>(&'a self, blocks: &'a Blocks, run: &Run) -> Message<'a> {
        let block = |(count, block): (usize, &'a Block)| {
            let is_at_limit = count == blocks.list.len() && blocks.finish == Some(Finish::Length);
            ReplyBlock::new(&block.kind, &block.text, SIGNATURE, is_at_limit)
        };
        Message {
            id: &self.id,
            kind: "message",
            role: "assistant",
            model: &self.model,
            content: (1..).zip(&blocks.list).map(block).collect(),
            ending: self.ending(blocks, run),
            usage: run.usage.into(),
        }
    }

    fn ending<'a>(&self, blocks: &'a Blocks, run: &Run) -> Ending<'a> {
        let stop_reason = blocks.finish.map(|finish| match (finish, self.length) {
            (Finish::Eos, _) => StopReason::EndTurn,
            (Finish::StopString, _) => StopReason::StopSequence,
            (Finish::ToolCalls, _) => StopReason::ToolUse,
            (Finish::Length, Length::UpTo(most)) if run.usage.generated_tokens >= most => {
                StopReason::MaxTokens
            }
            (Finish::Length, _) => StopReason::ModelContextWindowExceeded,
        });
        let stop_sequence =
            blocks.stop_string.as_deref().filter(|_| blocks.finish == Some(Finish::StopString));
        Ending { stop_reason, stop_sequence }
    }
}

pub struct MessageEncoder {
    header: MessageHeader,
    blocks: Blocks,
    has_started: bool,
}

impl MessageEncoder {
    pub fn new(header: MessageHeader) -> Self {
        Self { header, blocks: Blocks::default(), has_started: false }
    }
}

impl Encoder for MessageEncoder {
    fn encode(&mut self, update: Update, run: &Run, out: &mut Frames) {
        let mut send = |event: MessageEvent| out.send_named(&event);
        // It waits for the first token, when the use of the cache is known.
        if !std::mem::replace(&mut self.has_started, true) {
            send(MessageEvent::MessageStart { message: self.header.message(&self.blocks, run) });
        }
        for change in self.blocks.add(update) {
            let kind = |index: usize| &self.blocks.list[index].kind;
            match change {
                Change::Opened(index) => {
                    send(MessageEvent::ContentBlockStart {
                        index,
                        content_block: ReplyBlock::new(kind(index), "", "", true),
                    });
                }
                Change::Grew(index, more, _) => {
                    let delta = match kind(index) {
                        BlockKind::Reasoning => BlockDelta::Thinking { thinking: &more },
                        BlockKind::Text => BlockDelta::Text { text: &more },
                        BlockKind::Call { .. } => BlockDelta::Input { partial_json: &more },
                    };
                    send(MessageEvent::ContentBlockDelta { index, delta });
                }
                Change::Closed(index) => {
                    if *kind(index) == BlockKind::Reasoning {
                        send(MessageEvent::ContentBlockDelta {
                            index,
                            delta: BlockDelta::Signature { signature: SIGNATURE },
                        });
                    }
                    send(MessageEvent::ContentBlockStop { index });
                }
            }
        }
        if self.blocks.finish.is_some() {
            send(MessageEvent::MessageDelta {
                delta: self.header.ending(&self.blocks, run),
                usage: run.usage.into(),
            });
            send(MessageEvent::MessageStop);
        }
    }

    fn fail(&mut self, error: &Error, _: &Run, out: &mut Frames) {
        out.send_named(&AnthropicError::from(error));
    }
}
