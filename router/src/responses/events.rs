//! A response as a stream of events.

use std::sync::Arc;

use serde::Serialize;
use tengen_proto::Token;
use utoipa::ToSchema;

use super::reply::{Filling, OutputItem, OutputPart, ResponseError, ResponseHeader, ResponseObject};
use super::tools::custom_input;
use crate::blocks::{BlockKind, Blocks, Change};
use crate::error::Error;
use crate::lazy::Lazy;
use crate::logprobs::{self, TokenLogprob};
use crate::pipeline::{Finish, Run, Update};
use crate::streaming::{Encoder, Frames};

#[derive(Serialize, ToSchema)]
pub struct ResponseEvent<'a> {
    #[serde(flatten)]
    #[schema(inline)]
    event: Event<'a>,
    /// In the events of an item.
    #[serde(skip_serializing_if = "Option::is_none")]
    output_index: Option<usize>,
    /// In those of its content.
    #[serde(skip_serializing_if = "Option::is_none")]
    item_id: Option<&'a str>,
    /// In those of its text or reasoning. Always 0.
    #[serde(skip_serializing_if = "Option::is_none")]
    content_index: Option<usize>,
    sequence_number: usize,
}

#[derive(Serialize, ToSchema)]
#[serde(tag = "type")]
enum Event<'a> {
    #[serde(rename = "response.created")]
    Created { response: Box<ResponseObject<'a>> },
    #[serde(rename = "response.in_progress")]
    InProgress { response: Box<ResponseObject<'a>> },
    #[serde(rename = "response.output_item.added")]
    ItemAdded { item: OutputItem<'a> },
    #[serde(rename = "response.content_part.added")]
    PartAdded { part: OutputPart<'a> },
    #[serde(rename = "response.reasoning_text.delta")]
    ReasoningDelta { delta: &'a str },
    #[serde(rename = "response.reasoning_text.done")]
    ReasoningDone { text: &'a str },
    #[serde(rename = "response.output_text.delta")]
    TextDelta {
        delta: &'a str,
        #[schema(value_type = Vec<TokenLogprob>)]
        logprobs: Lazy<'static, TokenLogprob>,
    },
    #[serde(rename = "response.output_text.done")]
    TextDone {
        text: &'a str,
        /// Always empty. The deltas and the last event have them.
        logprobs: Vec<TokenLogprob>,
    },
    #[serde(rename = "response.content_part.done")]
    PartDone { part: OutputPart<'a> },
    #[serde(rename = "response.function_call_arguments.delta")]
    ArgumentsDelta { delta: &'a str },
    #[serde(rename = "response.function_call_arguments.done")]
    ArgumentsDone { name: &'a str, arguments: &'a str },
    #[serde(rename = "response.custom_tool_call_input.delta")]
    InputDelta { delta: &'a str },
    #[serde(rename = "response.custom_tool_call_input.done")]
    InputDone { input: &'a str },
    #[serde(rename = "response.output_item.done")]
    ItemDone { item: OutputItem<'a> },
    #[serde(rename = "response.completed")]
    Completed { response: Box<ResponseObject<'a>> },
    #[serde(rename = "response.incomplete")]
    Incomplete { response: Box<ResponseObject<'a>> },
    #[serde(rename = "error")]
    Error(ResponseError),
    #[serde(rename = "response.failed")]
    Failed { response: Box<ResponseObject<'a>> },
}

/// Numbers the events, and says in each which item it belongs to.
#[derive(Default)]
struct Numbering {
    sent: usize,
    /// The index and the id of the item that is open.
    item: Option<(usize, String)>,
}

impl Numbering {
    fn send(&mut self, event: Event, out: &mut Frames) {
        use Event::*;
        let in_part = matches!(
            event,
            PartAdded { .. }
                | PartDone { .. }
                | ReasoningDelta { .. }
                | ReasoningDone { .. }
                | TextDelta { .. }
                | TextDone { .. }
        );
        let is_inside = !matches!(event, ItemAdded { .. } | ItemDone { .. });
        out.send_named(&ResponseEvent {
            event,
            output_index: self.item.as_ref().map(|(index, _)| *index),
            item_id: self.item.as_ref().filter(|_| is_inside).map(|(_, id)| id.as_str()),
            content_index: in_part.then_some(0),
            sequence_number: self.sent,
        });
        self.sent += 1;
    }
}

pub struct ResponseEncoder {
    header: ResponseHeader,
    blocks: Blocks,
    numbering: Numbering,
}

impl ResponseEncoder {
    pub fn new(header: ResponseHeader, blocks: Blocks) -> Self {
        Self { header, blocks, numbering: Numbering::default() }
    }

    fn open(&mut self, index: usize, out: &mut Frames) {
        let block = &self.blocks.list[index];
        self.numbering.item = Some((index, self.header.item_id(index, block)));
        self.numbering.send(Event::ItemAdded { item: self.header.item(index, block, Filling::Empty) }, out);
        if !matches!(block.kind, BlockKind::Call { .. }) {
            self.numbering
                .send(Event::PartAdded { part: OutputPart::new(&block.kind, "", Lazy::default()) }, out);
        }
    }

    fn grow(&mut self, index: usize, delta: &str, tokens: &[Token], run: &Run, out: &mut Frames) {
        let block = &self.blocks.list[index];
        let event = match block.kind {
            BlockKind::Reasoning => Event::ReasoningDelta { delta },
            BlockKind::Text if tokens.is_empty() => Event::TextDelta { delta, logprobs: Lazy::default() },
            BlockKind::Text => Event::TextDelta {
                delta,
                logprobs: logprobs::list(Arc::new(tokens.into()), run.vocabulary()),
            },
            // Its input is known only when the arguments around it are whole.
            BlockKind::Call { .. } if self.header.is_custom(block) => return,
            BlockKind::Call { .. } => Event::ArgumentsDelta { delta },
        };
        self.numbering.send(event, out);
    }

    fn close(&mut self, index: usize, out: &mut Frames) {
        let block = &self.blocks.list[index];
        let (text, mut send) = (&*block.text, |event: Event| self.numbering.send(event, out));
        match &block.kind {
            BlockKind::Call { .. } if self.header.is_custom(block) => {
                let input = &custom_input(text);
                send(Event::InputDelta { delta: input });
                send(Event::InputDone { input });
            }
            BlockKind::Call { name, .. } => {
                let name = self.header.callables.called(name).map_or(name, |tool| &tool.name);
                send(Event::ArgumentsDone { name, arguments: text });
            }
            kind => {
                send(match kind {
                    BlockKind::Reasoning => Event::ReasoningDone { text },
                    _ => Event::TextDone { text, logprobs: Vec::new() },
                });
                send(Event::PartDone { part: OutputPart::new(kind, text, Lazy::default()) });
            }
        }
        send(Event::ItemDone { item: self.header.item(index, block, Filling::Text) });
        self.numbering.item = None;
    }
}

impl Encoder for ResponseEncoder {
    fn start(&mut self, run: &Run, out: &mut Frames) {
        let response = || Box::new(self.header.response(&self.blocks, None, run));
        self.numbering.send(Event::Created { response: response() }, out);
        self.numbering.send(Event::InProgress { response: response() }, out);
    }

    fn encode(&mut self, update: Update, run: &Run, out: &mut Frames) {
        for change in self.blocks.add(update) {
            match change {
                Change::Opened(index) => self.open(index, out),
                Change::Grew(index, delta, tokens) => self.grow(index, &delta, &tokens, run, out),
                Change::Closed(index) => self.close(index, out),
            }
        }
        if let Some(finish) = self.blocks.finish {
            let response = Box::new(self.header.response(&self.blocks, None, run));
            let last = if finish == Finish::Length {
                Event::Incomplete { response }
            } else {
                Event::Completed { response }
            };
            self.numbering.send(last, out);
        }
    }

    fn fail(&mut self, error: &Error, run: &Run, out: &mut Frames) {
        self.numbering.item = None;
        self.numbering.send(Event::Error(error.into()), out);
        let response = Box::new(self.header.response(&self.blocks, Some(error), run));
        self.numbering.send(Event::Failed { response }, out);
    }
}
