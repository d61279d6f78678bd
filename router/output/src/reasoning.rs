//! Splits the block of reasoning that opens a reply from the answer after it.

use std::sync::Arc;

use tengen_prompt::formats::ReasoningFormat;

use crate::calls::CallRules;
use crate::draft::Draft;
use crate::event::{Event, Sink};
use crate::held::Held;
use crate::thinking::Thinking;
use crate::wrapper::Wrapper;

/// Gemma also opens a thought in mid-answer, and closes one that is not open.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Misplaced {
    Opens,
    ClosesNothing,
}

#[derive(Clone)]
pub(crate) struct Splitter {
    tags: &'static ReasoningFormat,
    thinking: Thinking,
    held: Held,
    /// Whitespace after a tag is layout, and belongs to neither part.
    after_tag: bool,
    /// A block has interrupted the answer, so the whitespace after it is the answer's.
    reopened: bool,
    /// The marker that opens a block even without the label after it, or in mid-answer.
    lone_marker: Option<&'static str>,
    draft: Option<Draft>,
    wrapper: Option<Wrapper>,
}

impl Splitter {
    pub fn new(tags: &'static ReasoningFormat, thinking: Thinking, new_turn: bool) -> Self {
        let after_tag = thinking == Thinking::Open && new_turn;
        let (held, reopened, lone_marker, draft, wrapper) = Default::default();
        Self { tags, thinking, held, after_tag, reopened, lone_marker, draft, wrapper }
    }

    /// For a reply without a grammar. Under one, the text must be split exactly where the grammar splits it.
    pub fn forgive_slips(&mut self, new_turn: bool, calls: Option<Arc<CallRules>>) {
        // The line break comes even where the prompt has closed the block.
        self.after_tag |= new_turn && self.tags.on_new_line;
        self.lone_marker = self.tags.markers.first().copied().filter(|_| self.tags.repeats);
        self.draft = calls.map(Draft::new);
    }

    /// Sends reasoning to `sink`, and gives back what is answer.
    pub fn push(&mut self, text: &str, sink: &mut Sink) -> String {
        let mut answer = String::new();
        for c in text.chars() {
            if self.after_tag && c.is_whitespace() {
                continue;
            }
            self.after_tag = false;
            match self.thinking {
                Thinking::Possible => self.look_for_block(c, &mut answer, sink),
                Thinking::Open => self.think(c, sink),
                Thinking::Over => match &mut self.wrapper {
                    Some(wrapper) => wrapper.push(c, &mut answer),
                    None => answer.push(c),
                },
            }
        }
        answer
    }

    /// What a special token means, where no block is open and it is one of Gemma's markers.
    pub fn misplaced(&mut self, token: &[u8]) -> Option<Misplaced> {
        let marker = self.lone_marker.filter(|_| self.thinking != Thinking::Open)?;
        if token == marker.as_bytes() {
            Some(Misplaced::Opens)
        } else {
            (token == self.tags.close.as_bytes() && self.held.trimmed().is_empty())
                .then_some(Misplaced::ClosesNothing)
        }
    }

    /// Lets a block open next, wherever the reply stands.
    pub fn reopen(&mut self) {
        if self.thinking == Thinking::Over {
            (self.thinking, self.reopened) = (Thinking::Possible, true);
        } else if self.lone_marker == Some(self.held.trimmed()) {
            self.held = Held::default();
        }
    }

    pub fn finish(&mut self, sink: &mut Sink) -> String {
        if self.thinking == Thinking::Open && !self.draft.as_mut().is_some_and(Draft::finish) {
            sink.push(Event::Reasoning(self.held.take()));
        } else if self.lone_marker.is_some_and(|marker| self.held.trimmed().starts_with(marker)) {
            // The reply was cut off in the label of a block.
            self.held = Held::default();
        }
        self.wrapper.as_mut().map_or_else(|| self.held.take(), Wrapper::finish)
    }

    fn look_for_block(&mut self, c: char, answer: &mut String, sink: &mut Sink) {
        self.held.push(c);
        let start = self.held.trimmed();
        if self.tags.open.starts_with(start) {
            if start == self.tags.open {
                self.pass_tag(Thinking::Open);
            }
        } else if let Some(thought) = self.lone_marker.and_then(|marker| start.strip_prefix(marker)) {
            let thought = thought.to_owned();
            self.pass_tag(Thinking::Open);
            answer.push_str(&self.push(&thought, sink));
        } else {
            answer.push_str(&self.held.take());
            self.thinking = Thinking::Over;
        }
    }

    fn think(&mut self, c: char, sink: &mut Sink) {
        self.held.push(c);
        let close = self.tags.close;
        if let Some(drafted) = self.held.as_str().strip_suffix(close) {
            sink.push(Event::Reasoning(drafted.trim_end().to_owned()));
            self.draft.iter_mut().for_each(|draft| _ = draft.finish());
            self.pass_tag(if self.tags.repeats { Thinking::Possible } else { Thinking::Over });
            self.after_tag = !self.reopened;
            self.wrapper = self.tags.answer.map(Wrapper::new);
        } else if !self.draft.as_mut().is_some_and(|draft| draft.push(c, self.held.as_str())) {
            let opener = self.draft.as_ref().map_or(close, Draft::opener);
            sink.push(Event::Reasoning(self.held.release(&[close, opener])));
        }
    }

    fn pass_tag(&mut self, thinking: Thinking) {
        (self.thinking, self.held, self.after_tag) = (thinking, Held::default(), true);
    }
}
