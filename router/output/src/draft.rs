//! Follows calls that a model writes inside its reasoning. They are only a draft if the reasoning goes on or is
//! closed. If they end the reply, the model forgot to close it.

use std::sync::Arc;

use crate::calls::{CallReader, CallRules};
use crate::event::{Event, Sink};

#[derive(Clone)]
pub(crate) struct Draft {
    rules: Arc<CallRules>,
    /// Present while the reasoning ends in what may be calls.
    reader: Option<CallReader>,
}

impl Draft {
    pub fn new(rules: Arc<CallRules>) -> Self {
        Self { rules, reader: None }
    }

    pub fn opener(&self) -> &'static str {
        self.rules.format.openers[0]
    }

    /// `held` is the reasoning that has not been sent, which ends in `c`. Says whether all of it must wait.
    pub fn push(&mut self, c: char, held: &str) -> bool {
        self.read(c.encode_utf8(&mut [0; 4]));
        let goes_on = self.reader.is_some();
        if !goes_on && held.ends_with(self.opener()) {
            self.reader = Some(CallReader::new(self.rules.clone()));
            self.read(self.opener());
        }
        goes_on
    }

    /// Ends the draft, and says whether it is whole calls and nothing else.
    pub fn finish(&mut self) -> bool {
        self.reader
            .take()
            .is_some_and(|mut reader| !gives_text(|sink| _ = reader.finish(sink)) && !reader.broke_off)
    }

    fn read(&mut self, text: &str) {
        self.reader.take_if(|reader| gives_text(|sink| _ = reader.push(text, sink)));
    }
}

fn gives_text(step: impl FnOnce(&mut Sink)) -> bool {
    let mut events = Vec::new();
    step(&mut Sink::new(&mut events));
    events.iter().any(|event| matches!(event, Event::Text(_)))
}
