//! Says which tokens are control tokens, and whose text may contain them.

use std::collections::HashMap;

use tengen_jinja::{Origin, Span};

use super::Encoder;

pub(crate) struct Controls {
    tokens: HashMap<u32, Control>,
}

struct Control {
    spelling: String,
    /// The model writes tokens such as `<think>` itself, so its own turns may hold them.
    open_to_assistant: bool,
}

impl Controls {
    /// The tokens marked special, the image token, and the added tokens that occur in `written`, the template's text.
    pub fn new(encoder: &Encoder, written: &str, image_token: Option<u32>) -> Self {
        let added = encoder.tokenizer().get_added_vocabulary().get_added_tokens_decoder();
        let mut tokens = HashMap::new();
        for (&id, token) in added {
            let special = token.special || image_token == Some(id);
            // Gemma and others have added tokens for runs of spaces and newlines, which are plain text.
            let is_blank = || token.content.chars().all(|c| c.is_whitespace() || c == '▁');
            if special || (!is_blank() && written.contains(&token.content)) {
                tokens.insert(id, Control { spelling: token.content.clone(), open_to_assistant: !special });
            }
        }
        Self { tokens }
    }

    /// Whether text from these spans may become this token.
    pub(super) fn allow(&self, id: u32, spans: &[Span]) -> bool {
        self.tokens.get(&id).is_none_or(|control| {
            spans.iter().all(|span| match span.origin {
                Origin::Template | Origin::Placeholder(_) => true,
                Origin::Trusted(_) => control.open_to_assistant,
                Origin::Client(_) => false,
            })
        })
    }

    pub(super) fn spelling(&self, id: u32) -> Option<&str> {
        self.tokens.get(&id).map(|control| control.spelling.as_str())
    }
}
