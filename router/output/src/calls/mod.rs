//! Finds tool calls in a reply's text. Whatever turns out not to be a call stays text.

mod bare_quotes;
mod header;
mod json;
mod literal;
mod partial;
mod quoted;
mod scanner;
mod tagged;
mod tagged_value;
mod types;

use std::collections::HashMap;
use std::ops::ControlFlow;
use std::sync::Arc;

pub(crate) use json::JsonCall;
use literal::LiteralCall;
pub(crate) use partial::PartialCall;
use tagged::TaggedCall;
use tengen_prompt::formats::{CallFormat, FUNCTION, Notation};
pub(crate) use types::Parameters;
use types::ValueEncoding;

use crate::event::{Event, Sink};
use crate::held::Held;

/// No key, name or id of a call is this long. Anything longer is text, and must not be held back.
const MAX_LABEL: usize = 1024;

/// What a reply may call, and how.
pub(crate) struct CallRules {
    pub format: &'static CallFormat,
    /// Each function by name, and for tagged calls, how its parameters are written.
    pub functions: HashMap<String, Parameters>,
    /// A grammar guarantees that calls are well formed.
    pub enforced: bool,
    /// It also allows nothing but calls.
    pub forced: bool,
    /// A reply that opens with a call's JSON is a call, though it has no marker.
    pub unmarked: bool,
    /// Text may come before a call.
    pub after_text: bool,
    pub parallel: bool,
}

impl CallRules {
    /// Under a grammar, only those count at which it takes over.
    fn openers(&self) -> &'static [&'static str] {
        if self.enforced { self.format.outer_openers() } else { self.format.openers }
    }

    fn encoding(&self, function: &str, parameter: &str) -> ValueEncoding {
        self.functions.get(function).map_or(ValueEncoding::of(None), |known| known.encoding(parameter))
    }
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Progress {
    More,
    Ended,
    /// The character does not fit, and was not taken.
    Broken,
}

#[derive(Clone)]
enum State {
    Text,
    /// After an opener, with what has come since.
    Header(String),
    Json(JsonCall),
    Tagged(TaggedCall),
    Literal(LiteralCall),
    /// After a call, where another may follow.
    Between,
}

/// Takes a character at a time, so how the text is cut cannot matter.
#[derive(Clone)]
pub(crate) struct CallReader {
    rules: Arc<CallRules>,
    state: State,
    /// Text not yet sent in any form. It is the reply's text if the call it seems to start fails.
    held: Held,
    partial: PartialCall,
    calls: usize,
    has_text: bool,
    /// A call was announced, and its arguments never became whole.
    pub broke_off: bool,
}

impl CallReader {
    pub fn new(rules: Arc<CallRules>) -> Self {
        let (held, partial) = Default::default();
        Self { rules, state: State::Text, held, partial, calls: 0, has_text: false, broke_off: false }
    }

    /// Breaks when the only call allowed is complete.
    pub fn push(&mut self, text: &str, sink: &mut Sink) -> ControlFlow<()> {
        for c in text.chars() {
            self.step(c, sink);
            self.flow()?;
        }
        ControlFlow::Continue(())
    }

    fn flow(&self) -> ControlFlow<()> {
        if self.calls > 0 && !self.rules.parallel {
            ControlFlow::Break(())
        } else {
            ControlFlow::Continue(())
        }
    }

    pub fn in_call(&self) -> bool {
        !matches!(self.state, State::Text | State::Between)
    }

    /// Breaks if that completes the only call allowed.
    pub fn finish(&mut self, sink: &mut Sink) -> ControlFlow<()> {
        while let State::Tagged(call) = &mut self.state
            && call.settle_value(true, &mut self.partial, &self.rules)
        {
            self.send(sink);
            self.flow()?;
        }
        if self.partial.opened {
            self.abandon(None, sink);
        }
        let (closers, rest) = (self.rules.format.closers, self.held.trimmed().trim_end());
        let closing = matches!(self.state, State::Between)
            && (rest == "," || closers.iter().any(|closer| closer.starts_with(rest)));
        // What is left of a forced reply is the markup of a call that the token limit cut off.
        if !closing && !self.rules.forced {
            let rest = self.held.take();
            self.emit_text(rest, sink);
        }
        ControlFlow::Continue(())
    }

    fn step(&mut self, c: char, sink: &mut Sink) {
        let progress = match &mut self.state {
            State::Text => return self.text(c, sink),
            State::Between => return self.between(c, sink),
            State::Header(_) => self.header(c),
            State::Json(call) => call.push(c, &mut self.partial),
            State::Tagged(call) => call.push(c, &mut self.partial, &self.rules),
            State::Literal(call) => call.push(c, &mut self.partial),
        };
        let known = self.partial.name.as_ref().map(|name| self.rules.functions.contains_key(name));
        if progress == Progress::Broken
            || known == Some(false)
            || (progress == Progress::Ended && known.is_none())
        {
            return self.abandon(Some(c), sink);
        }
        self.held.push(c);
        self.send(sink);
        if progress == Progress::Ended {
            (self.held, self.partial) = Default::default();
            if let State::Literal(call) = std::mem::replace(&mut self.state, State::Between) {
                // It may have looked past its own end.
                call.pending().chars().for_each(|c| self.step(c, sink));
            }
        }
    }

    /// Sends what can be trusted of the call, and reads again what it read too far.
    fn send(&mut self, sink: &mut Sink) {
        if self.partial.send(&mut self.calls, self.rules.enforced, sink) {
            self.held = Held::default();
        }
        if let State::Tagged(call) = &mut self.state {
            let overread = std::mem::take(&mut call.overread);
            self.held.unpush(&overread);
            let _ = self.push(&overread, sink);
        }
    }

    fn text(&mut self, c: char, sink: &mut Sink) {
        self.held.push(c);
        if self.has_text && !self.rules.after_text {
            let text = self.held.take();
            self.emit_text(text, sink);
        } else if !self.open(self.rules.unmarked && !self.has_text, self.rules.openers()) {
            self.release(sink);
        }
    }

    fn between(&mut self, c: char, sink: &mut Sink) {
        self.held.push(c);
        let CallFormat { openers, closers, notation, .. } = *self.rules.format;
        // Python's calls have only a comma between them.
        if let Some(rest) = self.held.trimmed().strip_prefix(',').filter(|_| notation == Notation::Python) {
            if c == ']' {
                self.held = Held::default();
            } else if !(rest.is_empty() || c.is_whitespace()) {
                self.state = State::Header(String::new());
                if self.header(c) == Progress::Broken {
                    self.release(sink);
                }
            }
            return;
        }
        if self.open(true, openers) {
            return;
        }
        match self.held.trimmed() {
            "," | ";" | "]" | "}" => self.held = Held::default(),
            closer if closers.contains(&closer) => self.held = Held::default(),
            start if openers.iter().chain(closers).any(|marker| marker.starts_with(start)) => {}
            _ => self.release(sink),
        }
    }

    /// Starts on a call if what is held opens one.
    fn open(&mut self, unmarked: bool, openers: &[&str]) -> bool {
        self.state = match self.held.trimmed() {
            "{" if unmarked => State::Json(JsonCall::default()),
            opener if !openers.contains(&opener) => return false,
            FUNCTION => State::Tagged(TaggedCall::new(self.rules.format.tags)),
            _ => State::Header(String::new()),
        };
        true
    }

    fn header(&mut self, c: char) -> Progress {
        let State::Header(header) = &mut self.state else { return Progress::Broken };
        let Some(next) = header::read(std::mem::take(header), c, &mut self.partial, &self.rules) else {
            return Progress::Broken;
        };
        self.state = next;
        Progress::More
    }

    /// Gives up on the call being read, at the character `c` or at the end of the reply. What has not
    /// been sent as a call goes on as text.
    fn abandon(&mut self, c: Option<char>, sink: &mut Sink) {
        let mut partial = std::mem::take(&mut self.partial);
        let state = std::mem::replace(&mut self.state, State::Between);
        if !partial.opened {
            c.into_iter().for_each(|c| self.held.push(c));
            self.release(sink);
            // The call may have ended at the opener of another.
            self.open(false, self.rules.openers());
            return;
        }
        let mut rest = self.held.take();
        if !partial.sent {
            partial.send(&mut self.calls, self.rules.enforced, sink);
            match &state {
                // A forced reply has no text, even where the token limit cuts a value off.
                _ if self.rules.forced => {}
                State::Tagged(call) => rest.push_str(call.pending()),
                State::Literal(call) => rest.push_str(call.pending()),
                _ => {}
            }
            self.calls += 1;
            self.broke_off = true;
            self.state = State::Text;
        }
        rest.chars().chain(c).for_each(|c| self.step(c, sink));
    }

    fn release(&mut self, sink: &mut Sink) {
        self.state = State::Text;
        let text = self.held.release(self.rules.openers());
        self.emit_text(text, sink);
    }

    fn emit_text(&mut self, mut text: String, sink: &mut Sink) {
        if self.calls > 0 && !self.has_text {
            text = text.trim_start().to_owned();
        }
        self.has_text |= !text.is_empty();
        sink.push(Event::Text(text));
    }
}
