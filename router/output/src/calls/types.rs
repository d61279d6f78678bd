//! Gives the untyped values of tagged calls the types that their schema asks for.

use serde_json::Value;
use tengen_prompt::formats::Tags;

use crate::grammar::{Kinds, plain_text};

/// How one parameter's value is written between its tags.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum ValueEncoding {
    /// A string, without quotes or escapes.
    Text,
    /// JSON if it reads as one of these kinds, and otherwise a string without quotes.
    Guess(Kinds),
    /// JSON, strings included, because a grammar made it so.
    Json,
}

impl ValueEncoding {
    /// `root` is the whole schema of the parameters, which `schema` may refer into.
    pub fn of(schema: &Value, root: &Value) -> Self {
        match Kinds::of(schema, root) {
            Kinds::STRING => Self::Text,
            kinds => Self::Guess(kinds),
        }
    }

    /// The encoding that a grammar for a rewritten `schema` enforces.
    pub fn enforced(schema: &Value, root: &Value, tags: &Tags) -> Self {
        if plain_text(schema, root, tags.value_ends).is_some() { Self::of(schema, root) } else { Self::Json }
    }

    pub fn may_be_json(self) -> bool {
        match self {
            Self::Text => false,
            Self::Guess(kinds) => kinds.overlaps(Kinds::ARRAY.or(Kinds::OBJECT)),
            Self::Json => true,
        }
    }

    pub fn to_json(self, text: &str) -> String {
        // The template prints past calls with Python's words, and so the model does too.
        let json = match text.trim() {
            "True" => "true",
            "False" => "false",
            "None" => "null",
            other => other,
        };
        let typed = serde_json::from_str(json).is_ok_and(|value: Value| match self {
            Self::Guess(kinds) if kinds.overlaps(Kinds::STRING) => {
                !value.is_string() && kinds.overlaps(Kinds::of_value(&value))
            }
            _ => true,
        });
        if typed { json.to_owned() } else { Value::from(text).to_string() }
    }
}
