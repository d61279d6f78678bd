//! The one stream of updates that a queued request produces, whatever its dialect.

use std::sync::Arc;

use futures_util::StreamExt;
use futures_util::stream::SelectAll;
use tengen_output::Vocabulary;

use super::RequestHandle;
use super::choice::ChoiceStream;
use super::update::{Answer, Finish, Update, Usage};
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
}

/// A request in the engine. Dropping it cancels what is left.
pub struct Run {
    pub handle: RequestHandle,
    pub prompts: Vec<Queued>,
    pub usage: Usage,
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
        Self { handle, prompts, usage, choices, open: choices, finish: None, streams }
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
                self.handle.failed(error.kind);
                self.streams.clear();
                return Some(Err(error));
            }
        };
        let per_prompt = self.choices_per_prompt();
        let usage = &mut self.usage;
        usage.generated_tokens += usize::from(step.generated);
        usage.reasoning_tokens += usize::from(step.reasoning);
        if let Some(end) = &step.update.end {
            if step.update.choice % per_prompt == 0 {
                usage.cached_tokens += step.timings.cached_tokens;
            }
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
        let mut choices: Vec<Vec<Update>> = (0..self.choices).map(|_| Vec::new()).collect();
        while let Some(update) = self.next().await.transpose()? {
            choices[update.choice].push(update);
        }
        let answer = |updates: Vec<Update>| Some(Answer { end: updates.last()?.end.clone()?, updates });
        let answers: Option<_> = choices.into_iter().map(answer).collect();
        answers.ok_or_else(|| Error::new(Kind::Internal, "a choice ended without a reason"))
    }
}

impl Drop for Run {
    fn drop(&mut self) {
        self.handle.ended(self.usage, self.finish.filter(|_| self.is_finished()));
    }
}
