//! The stages that sort a reply's text into reasoning, text and calls.

use std::ops::ControlFlow;

use crate::calls::CallReader;
use crate::channels::ChannelReader;
use crate::event::{Event, Sink};
use crate::reasoning::{Misplaced, Splitter};

#[derive(Clone)]
pub(crate) enum Stages {
    /// A block of reasoning, and then an answer that may hold calls.
    Blocks(Box<Splitter>, Option<Box<CallReader>>),
    Channels(Box<ChannelReader>),
}

impl Stages {
    /// Breaks when the only call allowed is complete.
    pub fn push(&mut self, text: &str, sink: &mut Sink) -> ControlFlow<()> {
        match self {
            Self::Blocks(reasoning, calls) => answer(reasoning.push(text, sink), calls, sink),
            Self::Channels(reader) => reader.push(text, sink),
        }
    }

    pub fn finish(&mut self, sink: &mut Sink) -> ControlFlow<()> {
        match self {
            Self::Blocks(reasoning, calls) => {
                answer(reasoning.finish(sink), calls, sink)?;
                calls.iter_mut().try_for_each(|calls| calls.finish(sink))?;
            }
            Self::Channels(reader) => reader.finish(sink),
        }
        ControlFlow::Continue(())
    }

    /// Inside a call, a marker of reasoning is part of a string.
    pub fn misplaced(&mut self, token: &[u8]) -> Option<Misplaced> {
        match self {
            Self::Blocks(reasoning, calls) if !calls.as_ref().is_some_and(|calls| calls.in_call()) => {
                reasoning.misplaced(token)
            }
            _ => None,
        }
    }

    pub fn reopen(&mut self) {
        if let Self::Blocks(reasoning, _) = self {
            reasoning.reopen();
        }
    }

    pub fn broke_off(&self) -> bool {
        match self {
            Self::Blocks(_, calls) => calls.as_ref().is_some_and(|calls| calls.broke_off),
            Self::Channels(reader) => reader.broke_off,
        }
    }
}

fn answer(text: String, calls: &mut Option<Box<CallReader>>, sink: &mut Sink) -> ControlFlow<()> {
    match calls {
        Some(calls) => return calls.push(&text, sink),
        None => sink.push(Event::Text(text)),
    }
    ControlFlow::Continue(())
}
