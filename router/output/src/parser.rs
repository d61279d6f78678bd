//! Turns one choice's tokens into events: text first, then reasoning and calls, and stop strings in the answer.

use std::ops::ControlFlow;

use crate::Detokenizer;
use crate::event::{Event, Sink, Stop};
use crate::reasoning::Misplaced;
use crate::stages::Stages;
use crate::stops::Stops;

/// The events depend only on the text and its special tokens, and never on how the rest is cut.
#[derive(Clone)]
pub struct Parser {
    pub(crate) detokenizer: Detokenizer,
    /// Special tokens that the later stages read as text.
    pub(crate) markers: Vec<u32>,
    pub(crate) shows_special_tokens: bool,
    /// Those that spell markup, which the answer never has. They are looked for in all that the model writes.
    pub(crate) markup_stops: Stops,
    pub(crate) answer_stops: Stops,
    /// How many more tokens come before a stop string counts.
    pub(crate) unstoppable: usize,
    pub(crate) stages: Stages,
    pub(crate) over: bool,
}

impl Parser {
    /// Appends the events that this token settles. After [`Event::Stopped`] there are no more.
    pub fn push(&mut self, id: u32, events: &mut Vec<Event>) {
        if !self.over {
            self.take(id, &mut Sink::new(events));
            self.unstoppable = self.unstoppable.saturating_sub(1);
        }
    }

    /// Appends the events for all that was held back. Call it when the model has finished.
    pub fn finish(&mut self, events: &mut Vec<Event>) {
        if !self.over {
            self.end(None, &mut Sink::new(events));
        }
    }

    /// How many bytes at the end of the decoded text may be the start of a stop string, or once one
    /// is met, how many it cut off.
    pub fn withheld(&self) -> usize {
        self.markup_stops.withheld() + self.answer_stops.withheld()
    }

    /// Whether a call was opened whose arguments are no whole object, and never will be.
    pub fn has_broken_call(&self) -> bool {
        self.stages.broke_off()
    }

    fn take(&mut self, id: u32, sink: &mut Sink) {
        let (is_special, bytes) =
            (self.detokenizer.vocabulary.is_special(id), self.detokenizer.vocabulary.bytes(id));
        let misplaced = is_special.then(|| self.stages.misplaced(bytes)).flatten();
        let is_marker = self.markers.contains(&id) && misplaced != Some(Misplaced::ClosesNothing);
        if is_special && self.unstoppable == 0 {
            let stop = self.markup_stops.equal_to(bytes).or_else(|| self.answer_stops.equal_to(bytes));
            if stop.is_some() {
                return self.end(stop, sink);
            }
        }
        if is_special && !is_marker && !self.shows_special_tokens {
            return;
        }
        let mut text = String::new();
        self.detokenizer.push_spelled(id, &mut text);
        if misplaced == Some(Misplaced::Opens) {
            self.reopen(&text, sink);
        } else if self.unstoppable > 0 {
            self.read(&text, sink);
        } else {
            let (settled, stop) = self.markup_stops.push(&text);
            self.read(&settled, sink);
            if stop.is_some() {
                self.close(stop, sink);
            }
        }
    }

    fn end(&mut self, stop: Option<String>, sink: &mut Sink) {
        let mut text = String::new();
        self.detokenizer.finish(&mut text);
        let text = self.markup_stops.finish() + &text;
        self.read(&text, sink);
        self.close(stop, sink);
    }

    /// `text` ends in the marker, after a character that it may have cut short.
    fn reopen(&mut self, text: &str, sink: &mut Sink) {
        let marker = text.trim_start_matches(char::REPLACEMENT_CHARACTER);
        let before = self.markup_stops.finish() + &text[..text.len() - marker.len()];
        self.read(&before, sink);
        self.stages.reopen();
        self.read(marker, sink);
    }

    fn read(&mut self, text: &str, sink: &mut Sink) {
        self.advance(|stages, sorted| stages.push(text, sorted), sink);
    }

    fn close(&mut self, stop: Option<String>, sink: &mut Sink) {
        self.advance(Stages::finish, sink);
        if !self.over {
            self.stop(stop.map(Stop::String), sink);
        }
    }

    /// Runs a step of the stages, and passes on its events up to the first stop.
    fn advance(&mut self, step: impl FnOnce(&mut Stages, &mut Sink) -> ControlFlow<()>, sink: &mut Sink) {
        if self.over {
            return;
        }
        let mut events = Vec::new();
        let flow = step(&mut self.stages, &mut Sink::new(&mut events));
        for event in events {
            match event {
                Event::Text(text) if self.unstoppable == 0 => {
                    let (settled, stop) = self.answer_stops.push(&text);
                    sink.push(Event::Text(settled));
                    if let Some(stop) = stop {
                        return self.stop(Some(Stop::String(stop)), sink);
                    }
                }
                other => {
                    sink.push(Event::Text(self.answer_stops.finish()));
                    sink.push(other);
                }
            }
        }
        if flow.is_break() {
            self.stop(Some(Stop::Call), sink);
        }
    }

    fn stop(&mut self, cause: Option<Stop>, sink: &mut Sink) {
        self.over = true;
        sink.push(Event::Text(self.answer_stops.finish()));
        cause.into_iter().for_each(|cause| sink.push(Event::Stopped(cause)));
    }
}
