//! Finds tool calls in a reply's text. Whatever turns out not to be a call stays text.

mod json;
mod scanner;
mod tagged;
mod types;

use std::collections::HashMap;
use std::ops::ControlFlow;
use std::sync::Arc;

use json::JsonCall;
use tagged::TaggedCall;
use tengen_prompt::formats::{ARGS, CALL_ID, CallBody, CallFormat, FUNCTION, TOOL_CALL_END};
pub(crate) use types::ValueEncoding;

use crate::event::{Event, Sink};
use crate::grammar::Kinds;
use crate::held::Held;

/// `CallOpened` cannot be taken back. So without a grammar, a call is held until it is whole, or until
/// its arguments are this many bytes and worth streaming.
const UNCHECKED_BYTES: usize = 1024;

/// The most bytes that Mistral's `name[CALL_ID]id[ARGS]` takes.
const MAX_HEADER: usize = 256;

/// No key, name or id of a call is this long. Anything longer is text, and must not be held back.
const MAX_LABEL: usize = 1024;

/// What a reply may call, and how.
pub(crate) struct CallRules {
    pub format: &'static CallFormat,
    /// Each function by name, and for tagged calls, how its parameters are written.
    pub functions: HashMap<String, HashMap<String, ValueEncoding>>,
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
    /// A grammar takes over only after the usual opener, so under one no other counts.
    fn openers(&self) -> &'static [&'static str] {
        let openers = self.format.openers;
        if self.enforced { &openers[..1] } else { openers }
    }

    fn encoding(&self, function: &str, parameter: &str) -> ValueEncoding {
        let known = self.functions.get(function).and_then(|parameters| parameters.get(parameter));
        known.copied().unwrap_or(ValueEncoding::Guess(Kinds::ANY))
    }
}

/// The call being read.
#[derive(Clone, Default)]
struct PartialCall {
    name: Option<String>,
    /// JSON that has not been sent.
    arguments: String,
    /// The arguments are complete.
    has_arguments: bool,
    opened: bool,
    /// All of it has been sent, and only its closing is still to read.
    sent: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum Progress {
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
            if self.calls > 0 && !self.rules.parallel {
                return ControlFlow::Break(());
            }
        }
        ControlFlow::Continue(())
    }

    pub fn finish(&mut self, sink: &mut Sink) {
        if self.partial.opened {
            self.abandon(None, sink);
        }
        let closing = matches!(self.state, State::Between) && TOOL_CALL_END.starts_with(self.held.trimmed());
        // What is left of a forced reply is the markup of a call that the token limit cut off.
        if !closing && !self.rules.forced {
            let rest = self.held.take();
            self.emit_text(rest, sink);
        }
    }

    fn step(&mut self, c: char, sink: &mut Sink) {
        let progress = match &mut self.state {
            State::Text => return self.text(c, sink),
            State::Between => return self.between(c, sink),
            State::Header(_) => self.header(c),
            State::Json(call) => call.push(c, &mut self.partial),
            State::Tagged(call) => call.push(c, &mut self.partial, &self.rules),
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
            (self.state, self.held, self.partial) = (State::Between, Held::default(), PartialCall::default());
        }
    }

    fn text(&mut self, c: char, sink: &mut Sink) {
        self.held.push(c);
        if self.has_text && !self.rules.after_text {
            let text = self.held.take();
            self.emit_text(text, sink);
        } else if !self.open(self.rules.unmarked && !self.has_text) {
            self.release(sink);
        }
    }

    fn between(&mut self, c: char, sink: &mut Sink) {
        self.held.push(c);
        if self.open(true) {
            return;
        }
        let mut markers = self.rules.openers().iter().chain(&[TOOL_CALL_END]);
        match self.held.trimmed() {
            "," | ";" | "]" | "}" | TOOL_CALL_END => self.held = Held::default(),
            start if markers.any(|marker| marker.starts_with(start)) => {}
            _ => self.release(sink),
        }
    }

    /// Starts on a call if what is held opens one.
    fn open(&mut self, unmarked: bool) -> bool {
        self.state = match self.held.trimmed() {
            "{" if unmarked => State::Json(JsonCall::default()),
            opener if !self.rules.openers().contains(&opener) => return false,
            FUNCTION => State::Tagged(TaggedCall::default()),
            _ => State::Header(String::new()),
        };
        true
    }

    fn header(&mut self, c: char) -> Progress {
        let State::Header(header) = &mut self.state else { return Progress::Broken };
        let format = self.rules.format;
        match (header.as_str(), c) {
            ("" | "[", _) if c.is_whitespace() => {}
            ("" | "[", '{') => self.state = State::Json(JsonCall::default()),
            ("", '[') => header.push(c),
            (head, '{') if format.reads_named => {
                let head = head.trim_end();
                let head = head.strip_suffix(ARGS).unwrap_or(head);
                let (name, id) = head.split_once(CALL_ID).unwrap_or((head, ""));
                if !id.chars().all(char::is_alphanumeric) {
                    return Progress::Broken;
                }
                self.partial.name = Some(name.trim_end().to_owned());
                let mut call = JsonCall::bare_arguments();
                call.push(c, &mut self.partial);
                self.state = State::Json(call);
            }
            _ => {
                header.push(c);
                let plausible = match format.body {
                    CallBody::Tagged => FUNCTION.starts_with(header.as_str()),
                    _ => format.reads_named && header.len() <= MAX_HEADER,
                };
                if !plausible {
                    return Progress::Broken;
                } else if header == FUNCTION && format.body == CallBody::Tagged {
                    self.state = State::Tagged(TaggedCall::default());
                }
            }
        }
        Progress::More
    }

    /// Sends as much of the call as can be trusted.
    fn send(&mut self, sink: &mut Sink) {
        let partial = &mut self.partial;
        let Some(name) = partial.name.as_ref().filter(|_| !partial.sent) else { return };
        let threshold = if self.rules.enforced { 0 } else { UNCHECKED_BYTES };
        if !partial.opened && (partial.has_arguments || partial.arguments.len() > threshold) {
            partial.opened = true;
            sink.push(Event::CallOpened { index: self.calls, id: fresh_id(), name: name.clone() });
        }
        if partial.opened {
            self.held = Held::default();
            let fragment = std::mem::take(&mut partial.arguments);
            sink.push(Event::Arguments { index: self.calls, fragment });
            partial.sent = partial.has_arguments;
            self.calls += usize::from(partial.sent);
        }
    }

    /// Gives up on the call being read, at the character `c` or at the end of the reply. What has not
    /// been sent as a call goes on as text.
    fn abandon(&mut self, c: Option<char>, sink: &mut Sink) {
        let partial = std::mem::take(&mut self.partial);
        let state = std::mem::replace(&mut self.state, State::Between);
        if !partial.opened {
            c.into_iter().for_each(|c| self.held.push(c));
            return self.release(sink);
        }
        let mut rest = self.held.take();
        if !partial.sent {
            if let State::Tagged(call) = &state {
                rest.push_str(&call.text);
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

/// `call_` and eight letters or digits, the form that Ollama's clients know, and OpenAI's accept.
fn fresh_id() -> String {
    let characters = std::iter::repeat_with(|| char::from_digit(rand::random_range(0..36), 36));
    "call_".chars().chain(characters.flatten().take(8)).collect()
}
