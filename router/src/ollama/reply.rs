//! An answer in Ollama's shape. The unstreamed one is the last line, with all the pieces in it.

use std::mem;
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use serde::Serialize;
use tengen_output::{Call, Event};
use tengen_prompt::Prompt;
use utoipa::ToSchema;

use super::message::{OllamaFunction, OllamaToolCall};
use crate::lazy::Lazy;
use crate::logprobs::{self, TokenLogprob};
use crate::pipeline::{Answer, End, Finish, Run, TokenList, Update};
use crate::streaming::{Encoder, Frames};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Route {
    Chat,
    Generate { context: bool },
}

/// What the request wants in its reply.
pub struct ReplyOptions {
    pub route: Route,
    pub model: String,
    pub stream: bool,
    pub logprobs: bool,
}

#[derive(Default, Serialize, ToSchema)]
pub struct OllamaResponse<'a> {
    model: &'a str,
    created_at: String,
    /// On `/api/chat`.
    #[serde(skip_serializing_if = "Option::is_none")]
    message: Option<OllamaReply>,
    /// On `/api/generate`.
    #[serde(skip_serializing_if = "Option::is_none")]
    response: Option<String>,
    #[serde(skip_serializing_if = "String::is_empty")]
    thinking: String,
    done: bool,
    /// `stop`, `length`, `load` or `unload`.
    #[serde(skip_serializing_if = "Option::is_none")]
    done_reason: Option<&'static str>,
    /// The tokens of the prompt and the answer, on `/api/generate` unless `raw`.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    context: Vec<u32>,
    #[serde(flatten)]
    totals: Totals,
    #[serde(skip_serializing_if = "Lazy::is_empty")]
    #[schema(value_type = Vec<TokenLogprob>)]
    logprobs: Lazy<'static, TokenLogprob>,
    #[serde(rename = "_debug_info", skip_serializing_if = "Option::is_none")]
    debug_info: Option<DebugInfo>,
}

#[derive(Default, Serialize, ToSchema)]
struct OllamaReply {
    role: &'static str,
    content: String,
    #[serde(skip_serializing_if = "String::is_empty")]
    thinking: String,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    tool_calls: Vec<OllamaToolCall>,
}

/// On the last line only. Durations are in nanoseconds.
#[derive(Default, Serialize, ToSchema)]
struct Totals {
    #[serde(skip_serializing_if = "is_zero")]
    total_duration: u64,
    /// From arrival until the model took the request up.
    #[serde(skip_serializing_if = "is_zero")]
    load_duration: u64,
    #[serde(skip_serializing_if = "is_zero")]
    prompt_eval_count: u64,
    #[serde(skip_serializing_if = "is_zero")]
    prompt_eval_duration: u64,
    #[serde(skip_serializing_if = "is_zero")]
    eval_count: u64,
    #[serde(skip_serializing_if = "is_zero")]
    eval_duration: u64,
}

#[derive(Serialize, ToSchema)]
struct DebugInfo {
    rendered_template: String,
    #[serde(skip_serializing_if = "is_zero")]
    image_count: u64,
}

fn is_zero(number: &u64) -> bool {
    *number == 0
}

impl ReplyOptions {
    fn line(&self, reply: OllamaReply) -> OllamaResponse<'_> {
        let created_at = Timestamp::now().to_string();
        let line = OllamaResponse { model: &self.model, created_at, ..Default::default() };
        match self.route {
            Route::Chat => {
                OllamaResponse { message: Some(OllamaReply { role: "assistant", ..reply }), ..line }
            }
            Route::Generate { .. } => {
                OllamaResponse { response: Some(reply.content), thinking: reply.thinking, ..line }
            }
        }
    }

    pub fn nothing(&self, reason: &'static str) -> OllamaResponse<'_> {
        OllamaResponse { done: true, done_reason: Some(reason), ..self.line(OllamaReply::default()) }
    }

    pub fn rendered(&self, prompt: Prompt) -> OllamaResponse<'_> {
        let info = DebugInfo { rendered_template: prompt.text, image_count: prompt.images.len() as u64 };
        OllamaResponse { done: true, debug_info: Some(info), ..self.line(OllamaReply::default()) }
    }
}

/// Gathers updates until they are taken as a line.
pub struct Lines {
    wanted: ReplyOptions,
    reply: OllamaReply,
    /// Ollama sends each call whole, so it waits here for its arguments.
    open_call: Option<(usize, Call)>,
    unsent: TokenList,
    generated: Vec<u32>,
}

impl Lines {
    pub fn new(wanted: ReplyOptions) -> Self {
        let (reply, open_call, unsent, generated) = Default::default();
        Self { wanted, reply, open_call, unsent, generated }
    }

    pub fn whole(&mut self, answer: Answer, run: &Run) -> OllamaResponse<'_> {
        let Answer { reply, tokens, end, .. } = answer;
        (self.reply.content, self.reply.thinking) = (reply.text, reply.reasoning);
        for call in reply.calls.into_iter().enumerate() {
            self.open_call = Some(call);
            self.close_call();
        }
        self.generated = tokens.iter().map(|token| token.id).collect();
        let logprobs =
            logprobs::list(if self.wanted.logprobs { tokens } else { Arc::default() }, run.vocabulary());
        OllamaResponse { logprobs, ..self.last(&end, run) }
    }

    fn add(&mut self, update: Update) {
        for event in update.events {
            match event {
                Event::Text(text) => self.reply.content += &text,
                Event::Reasoning(text) => self.reply.thinking += &text,
                Event::CallOpened { index, id, name } => {
                    self.close_call();
                    self.open_call = Some((index, Call { id, name, arguments: String::new() }));
                }
                Event::Arguments { fragment, .. } => {
                    self.open_call.iter_mut().for_each(|(_, call)| call.arguments += &fragment);
                }
                Event::Stopped(_) => {}
            }
        }
        if update.end.is_some() {
            self.close_call();
        }
        self.generated.extend(update.tokens.iter().map(|token| token.id));
        if self.wanted.logprobs {
            update.tokens.iter().for_each(|token| self.unsent.push(token));
        }
    }

    /// Arguments that broke off are no object, and go back as text so that nothing is lost.
    fn close_call(&mut self) {
        let Some((index, Call { id, name, arguments })) = self.open_call.take() else { return };
        match serde_json::from_str(&arguments) {
            Ok(arguments) => {
                let function = OllamaFunction { index: Some(index), name, arguments: Some(arguments) };
                self.reply.tool_calls.push(OllamaToolCall { id: Some(id), function });
            }
            Err(_) => self.reply.content += &format!(r#"{{"name": {name:?}, "arguments": {arguments}"#),
        }
    }

    fn take(&mut self, run: &Run) -> OllamaResponse<'_> {
        let logprobs = logprobs::list(Arc::new(mem::take(&mut self.unsent)), run.vocabulary());
        OllamaResponse { logprobs, ..self.wanted.line(mem::take(&mut self.reply)) }
    }

    fn last(&mut self, end: &End, run: &Run) -> OllamaResponse<'_> {
        let mut context = Vec::new();
        if self.wanted.route == (Route::Generate { context: true }) {
            context.extend(run.prompts.iter().flat_map(|prompt| &prompt.tokens));
            context.extend(self.generated.iter().chain(end.eos.as_ref().map(|token| &token.id)));
        }
        // Clients divide by these, so none is ever zero.
        let nanos = |duration: Duration| (duration.as_nanos() as u64).max(1);
        let usage = &run.usage;
        let totals = Totals {
            total_duration: nanos(run.handle.elapsed()),
            load_duration: nanos(usage.validation + usage.queue),
            prompt_eval_count: usage.prompt_tokens as u64,
            prompt_eval_duration: nanos(usage.prefill),
            eval_count: usage.generated_tokens as u64,
            eval_duration: nanos(usage.decode),
        };
        let done_reason = Some(if end.finish == Finish::Length { "length" } else { "stop" });
        OllamaResponse { done: true, done_reason, context, totals, ..self.take(run) }
    }
}

impl Encoder for Lines {
    fn encode(&mut self, update: Update, run: &Run, out: &mut Frames) {
        let end = update.end.clone();
        self.add(update);
        let OllamaReply { content, thinking, tool_calls, .. } = &self.reply;
        if !(content.is_empty() && thinking.is_empty() && tool_calls.is_empty()) {
            out.send(&self.take(run));
        }
        if let Some(end) = end {
            out.send(&self.last(&end, run));
        }
    }
}
