//! Turns the engine's tokens for one choice into updates: text, calls, and the reason that it ends.

use std::collections::VecDeque;
use std::pin::Pin;
use std::sync::{Arc, OnceLock};
use std::task::{Context, Poll, ready};
use std::time::Instant;

use futures_util::{Stream, StreamExt};
use metrics::Histogram;
use tengen_engine::{self as engine, Failure, Generation, Timings};
use tengen_output::{Event, Parser, Stop, Vocabulary};
use tengen_proto::Token;

use super::update::{End, Finish, Update};
use super::{RequestHandle, TokenList, report};
use crate::error::{Error, Kind, Result};

pub(super) struct ChoiceUpdate {
    pub update: Update,
    pub timings: Timings,
    /// Whether it took a token, and whether that was one of reasoning.
    pub generated: bool,
    pub reasoning: bool,
    /// It has the first token, or ends a choice without any.
    pub is_first: bool,
}

pub(super) struct ChoiceStream {
    choice: usize,
    seed: u64,
    /// `None` once the choice has ended, which frees its slot in the engine.
    generation: Option<Generation>,
    parser: Parser,
    vocabulary: Arc<Vocabulary>,
    /// The prompt's logprobs, which the first of its choices to be read fills in.
    scores: Arc<OnceLock<Arc<TokenList>>>,
    /// A stop string that stands for the end-of-sequence token.
    turn_end: Option<String>,
    withheld: VecDeque<Token>,
    generated: usize,
    called: bool,
    reasoning: bool,
    /// When the last token came, or else the request.
    latest: Instant,
    gaps: Histogram,
}

impl ChoiceStream {
    pub fn new(
        handle: &RequestHandle,
        choice: usize,
        seed: u64,
        generation: Generation,
        parser: Parser,
        scores: &Arc<OnceLock<Arc<TokenList>>>,
    ) -> Self {
        Self {
            choice,
            seed,
            generation: Some(generation),
            parser,
            vocabulary: Arc::clone(handle.pipeline().vocabulary()),
            scores: Arc::clone(scores),
            turn_end: handle.pipeline().model.turn_end_text.clone(),
            withheld: VecDeque::new(),
            generated: 0,
            called: false,
            reasoning: false,
            latest: handle.arrival(),
            gaps: report::token_gaps(),
        }
    }

    fn take_token(&mut self, token: Token, ended: Option<engine::Finish>) -> Update {
        let previous = std::mem::replace(&mut self.latest, Instant::now());
        match self.generated {
            0 => report::first_token(self.latest - previous),
            _ => self.gaps.record(self.latest - previous),
        }
        self.generated += 1;

        let mut update = Update::default();
        let mut eos = None;
        if ended == Some(engine::Finish::Eos) {
            eos = Some(token);
        } else {
            self.parser.push(token.id, &mut update.events);
            self.withheld.push_back(token);
        }
        if ended.is_some() && !matches!(update.events.last(), Some(Event::Stopped(_))) {
            self.parser.finish(&mut update.events);
        }

        let mut stop = None;
        for event in &update.events {
            match event {
                Event::Stopped(Stop::String(_)) => stop = Some(Finish::StopString),
                Event::Stopped(Stop::Call) => stop = Some(Finish::ToolCalls),
                Event::CallOpened { .. } => self.called = true,
                Event::Text(_) | Event::Reasoning(_) | Event::Arguments { .. } => {}
            }
            self.reasoning = matches!(event, Event::Reasoning(_));
        }
        let finish = stop.or(ended.map(|ended| match ended {
            engine::Finish::Eos => Finish::Eos,
            engine::Finish::Length => Finish::Length,
        }));
        update.tokens = self.release(finish);
        let ends_turn = |event: &mut Event| matches!(event, Event::Stopped(Stop::String(text)) if self.turn_end.as_ref() == Some(text));
        let finish = update.events.pop_if(ends_turn).map_or(finish, |_| Some(Finish::Eos));
        // `ToolCalls` tells the client to run them, so they must all be whole.
        let with_calls = |finish| match (finish, self.parser.has_broken_call()) {
            (Finish::ToolCalls, true) => Finish::Eos,
            (Finish::Eos | Finish::StopString, false) if self.called => Finish::ToolCalls,
            _ => finish,
        };
        update.end = finish.map(with_calls).map(|finish| self.end(finish, eos));
        update
    }

    /// The tokens whose text is settled. At a stop string, one that began before it still counts.
    fn release(&mut self, finish: Option<Finish>) -> Vec<Token> {
        let mut unsettled = match finish {
            None | Some(Finish::StopString) => self.parser.withheld(),
            Some(_) => 0,
        };
        let mut count = self.withheld.len();
        for token in self.withheld.iter().rev() {
            let length = self.vocabulary.bytes(token.id).len();
            if unsettled == 0 || (finish.is_some() && length > unsettled) {
                break;
            }
            unsettled = unsettled.saturating_sub(length);
            count -= 1;
        }
        self.withheld.drain(..count).collect()
    }

    fn end(&mut self, finish: Finish, eos: Option<Token>) -> End {
        self.generation = None;
        End { finish, eos, generated: self.generated, seed: self.seed }
    }
}

impl Stream for ChoiceStream {
    type Item = Result<ChoiceUpdate>;

    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        let has_scores = self.scores.get().is_some();
        let Some(generation) = &mut self.generation else { return Poll::Ready(None) };
        if has_scores {
            generation.skip_scores();
        }
        let event = ready!(generation.poll_next_unpin(context));
        let (timings, before) = (generation.timings(), self.generated);
        let mut update = match event {
            Some(Ok(engine::Event::Token { token, finish })) => self.take_token(token, finish),
            Some(Ok(engine::Event::Scores(scores))) => {
                self.scores.get_or_init(|| Arc::new(scores[..].into()));
                Update { has_scores: true, ..Update::default() }
            }
            // No token was asked for.
            None => Update { end: Some(self.end(Finish::Length, None)), ..Update::default() },
            Some(Err(failure)) => {
                self.generation = None;
                let (Failure::Request(cause) | Failure::Engine(cause)) = failure;
                return Poll::Ready(Some(Err(Error::new(Kind::Generation, cause))));
            }
        };
        update.choice = self.choice;
        let generated = self.generated > before;
        let reasoning = generated && self.reasoning;
        let is_first = before == 0 && (generated || update.end.is_some());
        Poll::Ready(Some(Ok(ChoiceUpdate { update, timings, generated, reasoning, is_first })))
    }
}
