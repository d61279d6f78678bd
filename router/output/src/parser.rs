//! Turns one choice's tokens into events: text first, then stop strings, reasoning and calls.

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
    pub(crate) stops: Stops,
    pub(crate) stages: Stages,
    pub(crate) over: bool,
}

impl Parser {
    /// Appends the events that this token settles. After [`Event::Stopped`] there are no more.
    pub fn push(&mut self, id: u32, events: &mut Vec<Event>) {
        if self.over {
            return;
        }
        let mut sink = Sink::new(events);
        let vocabulary = &self.detokenizer.vocabulary;
        let is_special = vocabulary.is_special(id);
        let misplaced = is_special.then(|| self.stages.misplaced(vocabulary.bytes(id))).flatten();
        let is_marker = self.markers.contains(&id) && misplaced != Some(Misplaced::ClosesNothing);
        let in_channels = matches!(self.stages, Stages::Channels(_));
        if is_special && (!is_marker || in_channels || misplaced.is_some()) {
            if let Some(stop) = self.stops.equal_to(vocabulary.bytes(id)) {
                return self.end(Some(stop), &mut sink);
            } else if !is_marker {
                return;
            }
        }
        let mut text = String::new();
        self.detokenizer.push_spelled(id, &mut text);
        if misplaced.is_some() {
            self.reopen(&text, &mut sink);
        } else if !in_channels {
            self.look_for_stops(&text, &mut sink);
        } else if is_special {
            let text = self.stops.finish() + &text;
            self.read(&text, &mut sink);
        } else {
            self.pass_headers(&text, &mut sink);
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
        self.stops.withheld()
    }

    /// Whether a call was opened whose arguments are no whole object, and never will be.
    pub fn has_broken_call(&self) -> bool {
        self.stages.broke_off()
    }

    fn end(&mut self, stop: Option<String>, sink: &mut Sink) {
        let mut text = String::new();
        self.detokenizer.finish(&mut text);
        let (settled, met) = self.stops.push(&text);
        let settled = settled + &self.stops.finish();
        self.read(&settled, sink);
        self.close(met.or(stop), sink);
    }

    fn look_for_stops(&mut self, text: &str, sink: &mut Sink) {
        let (settled, stop) = self.stops.push(text);
        self.read(&settled, sink);
        if stop.is_some() {
            self.close(stop, sink);
        }
    }

    /// `text` ends in the marker, after a character that it may have cut short.
    fn reopen(&mut self, text: &str, sink: &mut Sink) {
        let marker = text.trim_start_matches(char::REPLACEMENT_CHARACTER);
        let before = self.stops.finish() + &text[..text.len() - marker.len()];
        self.read(&before, sink);
        if !self.over {
            self.stages.reopen();
            self.read(marker, sink);
        }
    }

    /// Every reply in channels has words such as `assistant` and `final` in its headers, which stop nothing.
    fn pass_headers(&mut self, text: &str, sink: &mut Sink) {
        for (at, character) in text.match_indices(|_| true) {
            match &self.stages {
                _ if self.over => return self.stops.cut_off(text.len() - at),
                Stages::Channels(reader) if reader.in_header() && self.stops.withheld() == 0 => {
                    self.read(character, sink);
                }
                _ => self.look_for_stops(character, sink),
            }
        }
    }

    fn read(&mut self, text: &str, sink: &mut Sink) {
        if self.stages.push(text, sink).is_break() {
            self.over = true;
            sink.push(Event::Stopped(Stop::Call));
        }
    }

    fn close(&mut self, stop: Option<String>, sink: &mut Sink) {
        if std::mem::replace(&mut self.over, true) {
            return;
        }
        match (self.stages.finish(sink), stop) {
            (ControlFlow::Break(()), _) => sink.push(Event::Stopped(Stop::Call)),
            (_, Some(stop)) => sink.push(Event::Stopped(Stop::String(stop))),
            (_, None) => {}
        }
    }
}
