//! Turns one choice's tokens into events: text first, then stop strings, reasoning and calls.

use crate::Detokenizer;
use crate::calls::CallReader;
use crate::event::{Event, Sink, Stop};
use crate::reasoning::Splitter;
use crate::stops::Stops;

/// The events depend only on the text, and never on how it is cut into tokens.
#[derive(Clone)]
pub struct Parser {
    pub(crate) detokenizer: Detokenizer,
    /// Special tokens that the later stages read as text.
    pub(crate) markers: Vec<u32>,
    pub(crate) stops: Stops,
    pub(crate) reasoning: Splitter,
    pub(crate) calls: Option<CallReader>,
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
        if vocabulary.is_special(id) && !self.markers.contains(&id) {
            if let Some(stop) = self.stops.equal_to(vocabulary.bytes(id)) {
                self.end(Some(stop), &mut sink);
            }
            return;
        }
        let mut text = String::new();
        self.detokenizer.push_spelled(id, &mut text);
        let (settled, stop) = self.stops.push(&text);
        self.read(&settled, &mut sink);
        if stop.is_some() {
            self.close(stop, &mut sink);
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
        self.calls.as_ref().is_some_and(|calls| calls.broke_off)
    }

    fn end(&mut self, stop: Option<String>, sink: &mut Sink) {
        let mut text = String::new();
        self.detokenizer.finish(&mut text);
        let (settled, met) = self.stops.push(&text);
        let settled = settled + &self.stops.finish();
        self.read(&settled, sink);
        self.close(met.or(stop), sink);
    }

    fn read(&mut self, text: &str, sink: &mut Sink) {
        let answer = self.reasoning.push(text, sink);
        self.answer(answer, sink);
    }

    fn answer(&mut self, text: String, sink: &mut Sink) {
        let Some(calls) = &mut self.calls else { return sink.push(Event::Text(text)) };
        if !self.over && calls.push(&text, sink).is_break() {
            self.over = true;
            sink.push(Event::Stopped(Stop::Call));
        }
    }

    fn close(&mut self, stop: Option<String>, sink: &mut Sink) {
        let answer = self.reasoning.finish(sink);
        self.answer(answer, sink);
        if std::mem::replace(&mut self.over, true) {
            return;
        }
        if let Some(calls) = &mut self.calls {
            calls.finish(sink);
        }
        if let Some(stop) = stop {
            sink.push(Event::Stopped(Stop::String(stop)));
        }
    }
}
