//! Splits the block of reasoning that opens a reply from the answer after it.

use tengen_prompt::formats::ReasoningFormat;

use crate::event::{Event, Sink};
use crate::held::Held;

/// Where the prompt leaves the model.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Thinking {
    /// The reply may open a block.
    Possible,
    /// The prompt has opened one.
    Open,
    /// The answer has begun, and tags in it are text.
    Over,
}

impl Thinking {
    /// `turn` is what the prompt has of the assistant's turn: the end of the template's generation
    /// prompt if the turn is new, or else the message to continue.
    pub fn after(turn: &str, new_turn: bool, tags: &ReasoningFormat) -> Self {
        let turn = turn.trim();
        let open = if new_turn {
            turn.ends_with(tags.open)
        } else {
            turn.starts_with(tags.open) && !turn.contains(tags.close)
        };
        if open {
            Self::Open
        } else if turn.is_empty() || (new_turn && !turn.ends_with(tags.close)) {
            Self::Possible
        } else {
            Self::Over
        }
    }
}

#[derive(Clone)]
pub(crate) struct Splitter {
    tags: &'static ReasoningFormat,
    thinking: Thinking,
    held: Held,
    /// Whitespace after a tag is layout, and belongs to neither part.
    after_tag: bool,
}

impl Splitter {
    pub fn new(tags: &'static ReasoningFormat, thinking: Thinking, new_turn: bool) -> Self {
        Self { tags, thinking, held: Held::default(), after_tag: thinking == Thinking::Open && new_turn }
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
                Thinking::Possible => self.look_for_block(c, &mut answer),
                Thinking::Open => self.think(c, sink),
                Thinking::Over => answer.push(c),
            }
        }
        answer
    }

    pub fn finish(&mut self, sink: &mut Sink) -> String {
        if self.thinking == Thinking::Open {
            sink.push(Event::Reasoning(self.held.take()));
        }
        self.held.take()
    }

    fn look_for_block(&mut self, c: char, answer: &mut String) {
        self.held.push(c);
        match self.held.trimmed() {
            tag if tag == self.tags.open => self.pass_tag(Thinking::Open),
            start if self.tags.open.starts_with(start) => {}
            _ => {
                answer.push_str(&self.held.take());
                self.thinking = Thinking::Over;
            }
        }
    }

    fn think(&mut self, c: char, sink: &mut Sink) {
        self.held.push(c);
        if self.held.as_str().ends_with(self.tags.close) {
            self.pass_tag(Thinking::Over);
        } else {
            sink.push(Event::Reasoning(self.held.release(&[self.tags.close])));
        }
    }

    fn pass_tag(&mut self, thinking: Thinking) {
        *self = Self { tags: self.tags, thinking, held: Held::default(), after_tag: true };
    }
}
