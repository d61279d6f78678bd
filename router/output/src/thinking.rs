//! Whether a reply begins before, inside or after its block of reasoning.

use tengen_prompt::formats::ReasoningFormat;
use tengen_prompt::formats::harmony::MESSAGE;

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
        if tags.channels {
            // A continued message is the answer. Otherwise the prompt ends in a header, or just after one.
            match new_turn {
                true if open => Self::Open,
                true if !turn.ends_with(MESSAGE) => Self::Possible,
                _ => Self::Over,
            }
        } else if open {
            Self::Open
        } else if turn.is_empty() || (new_turn && !turn.ends_with(tags.close)) {
            Self::Possible
        } else {
            Self::Over
        }
    }
}
