//! The one stream of updates that a queued request produces, whatever its dialect.

use std::sync::{Arc, OnceLock};

use futures_util::StreamExt;
use futures_util::stream::SelectAll;
use tengen_output::Vocabulary;

use super::answer::{Answer, Collector};
use super::choice::ChoiceStream;
use super::footprint::Footprint;
use super::update::{Finish, Update, Usage};
use super::{RequestHandle, TokenList};
use crate::error::{Error, Kind, Result};

/// A prompt as it was queued.
pub struct Queued {
    pub tokens: Vec<u32>,
    /// Unicode characters of its text.
    pub characters: usize,
    /// Messages that truncation dropped.
    pub dropped: usize,
    /// Texts and calls that the template left out.
    pub omitted: usize,
    pub(super) footprint: Footprint,
    pub(super) scores: Arc<OnceLock<Arc<TokenList>>>,
}

impl Queued {
    /// The logprobs of all its tokens but the first, if they were asked for and a choice has had an update.
    pub fn scores(&self) -> Arc<TokenList> {
        self.scores.get().cloned().unwrap_or_default()
    }
}

/// A request in the engine. Dropping it cancels what is left.
pub struct Run {
    pub handle: RequestHandle,
    pub prompts: Vec<Queued>,
    pub usage: Usage,
    /// The keywords of its schemas that the answer is not held to, each with its place.
    pub unenforced: Vec<String>,
    /// The tools that its dialect left out.
    pub omitted_tools: Vec<String>,
    choices: usize,
    open: usize,
    /// Why the latest choice ended.
    finish: Option<Finish>,
    streams: SelectAll<ChoiceStream>,
}

impl Run {
    pub(super) fn new(handle: RequestHandle, prompts: Vec<Queued>, streams: Vec<ChoiceStream>) -> Self {
        let prompt_tokens = prompts.iter().map(|prompt| prompt.tokens.len()).sum();
        let usage = Usage { prompt_tokens, ..Usage::default() };
        let (choices, streams) = (streams.len(), streams.into_iter().collect());
        let (unenforced, omitted_tools) = Default::default();
        Self {
            handle,
            prompts,
            usage,
            unenforced,
            omitted_tools,
            choices,
            open: choices,
            finish: None,
            streams,
        }
    }

    pub fn vocabulary(&self) -> &Arc<Vocabulary> {
        self.handle.pipeline().vocabulary()
    }

    /// How many choices there are, over all prompts.
    pub fn choices(&self) -> usize {
        self.choices
    }

    pub fn choices_per_prompt(&self) -> usize {
        self.choices / self.prompts.len()
    }

    pub fn is_finished(&self) -> bool {
        self.open == 0
    }

    /// `None` once every choice has ended. Nothing is lost if the future is dropped.
    pub async fn next(&mut self) -> Option<Result<Update>> {
        let step = match self.streams.next().await? {
            Ok(step) => step,
            Err(error) => {
                let error =
                    self.handle.exhaustion().get().map_or(error, |(kind, cause)| Error::new(*kind, cause));
                self.handle.failed(error.kind);
                self.streams.clear();
                return Some(Err(error));
            }
        };
        let per_prompt = self.choices_per_prompt();
        let usage = &mut self.usage;
        usage.generated_tokens += usize::from(step.generated);
        usage.reasoning_tokens += usize::from(step.reasoning);
        if step.is_first && step.update.choice % per_prompt == 0 {
            usage.cached_tokens += step.timings.cached_tokens;
        }
        if let Some(end) = &step.update.end {
            usage.queue = usage.queue.max(step.timings.queue);
            usage.prefill = usage.prefill.max(step.timings.prefill);
            usage.decode = usage.decode.max(step.timings.decode);
            self.open -= 1;
            self.finish = Some(end.finish);
        }
        Some(Ok(step.update))
    }

    /// Waits for every choice, and gives them in order.
    pub async fn collect(&mut self) -> Result<Vec<Answer>> {
        let mut choices: Vec<_> = (0..self.choices).map(|_| Collector::default()).collect();
        let mut room: usize = self.prompts.iter().map(|prompt| prompt.footprint.collected_bytes).sum();
        while let Some(update) = self.next().await.transpose()? {
            let expected = self.prompts[update.choice / self.choices_per_prompt()].footprint.tokens;
            let bytes = choices[update.choice].add(update, expected);
            self.handle
                .charge(bytes.saturating_sub(room))
                .inspect_err(|error| self.handle.failed(error.kind))?;
            room = room.saturating_sub(bytes);
        }
        let answers: Option<_> = choices.into_iter().map(Collector::finish).collect();
        answers.ok_or_else(|| Error::new(Kind::Internal, "a choice ended without a reason"))
    }
}

impl Drop for Run {
    fn drop(&mut self) {
        self.handle.ended(self.usage, self.finish.filter(|_| self.is_finished()));
    }
}
