//! Reads a reply in gpt-oss's Harmony format, where each message's header makes it reasoning, text or a call.
//! Whatever fits none of these stays text, as it was written.

mod header;

use std::ops::ControlFlow;
use std::sync::Arc;

use header::{Channel, MAX_HEADER, STARTS};
use tengen_prompt::formats::harmony::{CALL, CHANNEL, END, MESSAGE, RETURN, START};

use crate::calls::{CallRules, JsonCall, PartialCall, Progress};
use crate::event::{Event, Sink};
use crate::held::partial_marker;
use crate::thinking::Thinking;

const ENDS: [&str; 3] = [END, CALL, RETURN];
/// A model may also start a header without ending the message before it.
const BREAKS: [&str; 5] = [END, CALL, RETURN, START, CHANNEL];

/// How much of the reply a grammar holds.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Enforced {
    Nothing,
    /// The headers and the calls.
    Messages,
    /// The answer's format too.
    Answer,
}

#[derive(Clone)]
enum State {
    /// With the marker that ended the message before, which is text too if no header follows.
    Header(&'static str),
    Body,
    Call(JsonCall),
}

/// Takes a character at a time, so how the text is cut cannot matter.
#[derive(Clone)]
pub(crate) struct ChannelReader {
    rules: Option<Arc<CallRules>>,
    enforced: Enforced,
    state: State,
    /// That of the latest message.
    channel: Channel,
    /// Text not yet sent in any form.
    held: String,
    partial: PartialCall,
    calls: usize,
    /// The latest message is a call, so whitespace and its ending are layout.
    after_call: bool,
    /// The header being read began inside a message, which may only be mentioning a marker.
    interrupts: bool,
    /// The latest message has given no text yet.
    fresh: bool,
    has_reasoning: bool,
    has_text: bool,
    /// A call was announced, and its arguments never became whole.
    pub broke_off: bool,
}

impl ChannelReader {
    pub fn new(rules: Option<Arc<CallRules>>, thinking: Thinking, enforced: Enforced) -> Self {
        Self {
            rules,
            enforced,
            state: if thinking == Thinking::Possible { State::Header("") } else { State::Body },
            channel: if thinking == Thinking::Open { Channel::Reasoning } else { Channel::Answer },
            held: String::new(),
            partial: PartialCall::default(),
            calls: 0,
            after_call: false,
            interrupts: false,
            fresh: false,
            has_reasoning: false,
            has_text: false,
            broke_off: false,
        }
    }

    /// Breaks when the only call allowed is complete.
    pub fn push(&mut self, text: &str, sink: &mut Sink) -> ControlFlow<()> {
        for c in text.chars() {
            self.step(c, sink);
            if self.calls > 0 && self.rules.as_ref().is_some_and(|rules| !rules.parallel) {
                return ControlFlow::Break(());
            }
        }
        ControlFlow::Continue(())
    }

    pub fn finish(&mut self, sink: &mut Sink) {
        match self.state {
            State::Call(_) => self.abandon_call(sink),
            State::Header(_) if header::is_only_markup(&self.held) => {}
            State::Header(ended) => self.abandon_header(ended, 0, sink),
            State::Body => self.flush(sink),
        }
    }

    fn step(&mut self, c: char, sink: &mut Sink) {
        match &mut self.state {
            State::Header(ended) => {
                let ended = *ended;
                self.header(c, ended, sink);
            }
            State::Body => self.body(c, sink),
            State::Call(call) => match call.push(c, &mut self.partial) {
                Progress::Broken => {
                    self.abandon_call(sink);
                    self.body(c, sink);
                }
                progress => self.advance_call(c, progress, sink),
            },
        }
    }

    fn header(&mut self, c: char, ended: &str, sink: &mut Sink) {
        self.held.push(c);
        let header = self.held.trim_start();
        let plausible =
            STARTS.iter().chain(&ENDS).any(|start| start.starts_with(header) || header.starts_with(start));
        if !plausible || self.held.len() > MAX_HEADER {
            self.held.pop();
            self.abandon_header(ended, partial_marker(&self.held, &BREAKS), sink);
            self.body(c, sink);
        } else if let Some(end) = ENDS.into_iter().find(|end| header.ends_with(end)) {
            self.held.truncate(self.held.len() - end.len());
            if !header::is_only_markup(&self.held) {
                self.abandon_header(ended, 0, sink);
            }
            (self.state, self.held, self.interrupts) = (State::Header(""), String::new(), false);
        } else if header.ends_with(MESSAGE) {
            let function = header::function(header, self.rules.as_deref());
            let call = function.map(|function| function.map(PartialCall::named));
            self.start_body(header::channel(header).unwrap_or(Channel::Answer));
            match call {
                Ok(Some(call)) => {
                    (self.state, self.partial) = (State::Call(JsonCall::bare_arguments()), call)
                }
                Ok(None) => self.held.clear(),
                Err(()) => self.flush(sink),
            }
        }
    }

    /// Sends what seemed a header as text, but for its last `kept` bytes. Unless it names a channel and
    /// `interrupts` nothing, the message before it goes on, and the marker that `ended` that one was text.
    fn abandon_header(&mut self, ended: &str, kept: usize, sink: &mut Sink) {
        let mut text: String = self.held.drain(..self.held.len() - kept).collect();
        match header::channel(&text).filter(|_| !self.interrupts) {
            Some(channel) => self.start_body(channel),
            None => text.insert_str(0, ended),
        }
        self.state = State::Body;
        self.emit(text, sink);
    }

    fn start_body(&mut self, channel: Channel) {
        (self.state, self.channel, self.fresh, self.after_call) = (State::Body, channel, true, false);
    }

    fn body(&mut self, c: char, sink: &mut Sink) {
        if self.after_call && self.held.is_empty() && c.is_whitespace() {
            return;
        }
        // Under a grammar, only the markers count at which it moves on.
        let breaks = match (self.enforced, self.channel) {
            (Enforced::Answer, Channel::Answer) => &[][..],
            (Enforced::Messages, Channel::Answer) => &[END, RETURN],
            (Enforced::Messages | Enforced::Answer, _) if !self.after_call => &[END],
            _ => &BREAKS,
        };
        self.held.push(c);
        match breaks.iter().find(|marker| **marker == self.held) {
            Some(end) if ENDS.contains(end) => {
                self.held.clear();
                self.interrupts = false;
                self.state = State::Header(if self.after_call { "" } else { end });
            }
            Some(_) => (self.state, self.interrupts) = (State::Header(""), !self.after_call),
            None => {
                let settled = self.held.len() - partial_marker(&self.held, breaks);
                let text = self.held.drain(..settled).collect();
                self.emit(text, sink);
            }
        }
    }

    fn advance_call(&mut self, c: char, progress: Progress, sink: &mut Sink) {
        self.held.push(c);
        if self.partial.send(&mut self.calls, self.enforced != Enforced::Nothing, sink) {
            self.held.clear();
        }
        if progress == Progress::Ended {
            (self.state, self.after_call) = (State::Body, true);
        }
    }

    /// What has not been sent as a call goes on as text.
    fn abandon_call(&mut self, sink: &mut Sink) {
        if std::mem::take(&mut self.partial).opened {
            self.calls += 1;
            self.broke_off = true;
        }
        self.state = State::Body;
        self.flush(sink);
    }

    fn flush(&mut self, sink: &mut Sink) {
        let text = std::mem::take(&mut self.held);
        self.emit(text, sink);
    }

    fn emit(&mut self, mut text: String, sink: &mut Sink) {
        let is_reasoning = self.channel == Channel::Reasoning;
        // What is left of a forced reply is the markup of a call that the token limit cut off.
        if text.is_empty() || (!is_reasoning && self.rules.as_ref().is_some_and(|rules| rules.forced)) {
            return;
        }
        let has_some = if is_reasoning { &mut self.has_reasoning } else { &mut self.has_text };
        if std::mem::replace(has_some, true) & std::mem::take(&mut self.fresh) {
            text.insert(0, '\n');
        }
        self.after_call = false;
        sink.push(if is_reasoning { Event::Reasoning(text) } else { Event::Text(text) });
    }
}
