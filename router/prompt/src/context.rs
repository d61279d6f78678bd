//! What a template reads besides the messages.

use jiff::civil::DateTime;
use serde_json::{Map, Value};

use crate::Conversation;

#[derive(Clone, Copy)]
pub(crate) struct Context<'a> {
    pub conversation: &'a Conversation,
    pub named_tokens: &'a Map<String, Value>,
    /// Stands for an image in content that is a string.
    pub image_marker: &'a str,
    pub now: DateTime,
}

impl Context<'_> {
    pub fn adds_generation_prompt(&self) -> bool {
        !self.conversation.continues() && self.conversation.add_generation_prompt != Some(false)
    }
}
