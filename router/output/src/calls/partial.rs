//! The call being read, and when its parts may be sent.

use crate::event::{Event, Sink};

/// `CallOpened` cannot be taken back. So without a grammar, a call is held until it is whole, or until
/// its arguments are this many bytes and worth streaming.
const UNCHECKED_BYTES: usize = 1024;

#[derive(Clone, Default)]
pub(crate) struct PartialCall {
    pub(super) name: Option<String>,
    /// JSON that has not been sent.
    pub(super) arguments: String,
    /// The arguments are complete.
    pub(super) has_arguments: bool,
    pub opened: bool,
    /// All of it has been sent, and only its closing is still to read.
    pub(super) sent: bool,
}

impl PartialCall {
    pub fn named(name: &str) -> Self {
        Self { name: Some(name.to_owned()), ..Self::default() }
    }

    /// Whether nothing of the arguments has been read.
    pub(super) fn is_unstarted(&self) -> bool {
        self.arguments.is_empty() && !self.opened
    }

    /// Sends as much as can be trusted, and says whether it did. `calls` counts those that are complete.
    pub fn send(&mut self, calls: &mut usize, enforced: bool, sink: &mut Sink) -> bool {
        let Some(name) = self.name.as_ref().filter(|_| !self.sent) else { return false };
        let threshold = if enforced { 0 } else { UNCHECKED_BYTES };
        if !self.opened && (self.has_arguments || self.arguments.len() > threshold) {
            self.opened = true;
            sink.push(Event::CallOpened { index: *calls, id: fresh_id(), name: name.clone() });
        }
        if self.opened {
            sink.push(Event::Arguments { index: *calls, fragment: std::mem::take(&mut self.arguments) });
            self.sent = self.has_arguments;
            *calls += usize::from(self.sent);
        }
        self.opened
    }
}

/// `call_` and eight letters or digits, the form that Ollama's clients know, and OpenAI's accept.
fn fresh_id() -> String {
    let characters = std::iter::repeat_with(|| char::from_digit(rand::random_range(0..36), 36));
    "call_".chars().chain(characters.flatten().take(8)).collect()
}
