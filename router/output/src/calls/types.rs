//! Gives the untyped values of tagged calls the types that their schema asks for.

use std::collections::HashMap;

use serde_json::Value;
use tengen_prompt::formats::Tags;

use crate::grammar::{Kinds, combined_with, plain_text};

/// How the values of one function's parameters are written.
#[derive(Default)]
pub(crate) struct Parameters {
    named: HashMap<String, ValueEncoding>,
    /// What `additionalProperties` and `patternProperties` allow, if they have a type.
    others: Option<Kinds>,
}

impl Parameters {
    /// `root` is their schema as it was sent. A parameter may be described in several of its parts.
    pub fn of(root: &Value) -> Self {
        let mut parameters = Self::default();
        let mut named = HashMap::new();
        let add = |known: &mut Option<Kinds>, schema| {
            let kinds =
                Some(Kinds::of(schema, root)).filter(|kinds| ![Kinds::ANY, Kinds::NONE].contains(kinds));
            *known = known.iter().copied().chain(kinds).reduce(Kinds::or);
        };
        for part in combined_with(root, root) {
            add(&mut parameters.others, &part["additionalProperties"]);
            for (_, schema) in part["patternProperties"].as_object().into_iter().flatten() {
                add(&mut parameters.others, schema);
            }
            for (name, schema) in part["properties"].as_object().into_iter().flatten() {
                add(named.entry(name).or_default(), schema);
            }
        }
        parameters
            .named
            .extend(named.into_iter().map(|(name, kinds)| (name.clone(), ValueEncoding::of(kinds))));
        parameters
    }

    /// The encodings that a grammar for the rewritten schema `root` enforces.
    pub fn enforced(root: &Value, tags: &Tags) -> Self {
        let parameter = |(name, schema): (&String, &Value)| match plain_text(schema, root, tags) {
            Some(_) => (name.clone(), ValueEncoding::of(Some(Kinds::of(schema, root)))),
            None => (name.clone(), ValueEncoding::Json),
        };
        Self {
            named: root["properties"].as_object().into_iter().flatten().map(parameter).collect(),
            others: None,
        }
    }

    pub fn names(&self) -> impl Iterator<Item = String> {
        self.named.keys().cloned()
    }

    pub fn encoding(&self, name: &str) -> ValueEncoding {
        self.named.get(name).copied().unwrap_or(ValueEncoding::of(self.others))
    }
}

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
    pub fn of(kinds: Option<Kinds>) -> Self {
        match kinds.unwrap_or(Kinds::ANY) {
            Kinds::STRING => Self::Text,
            kinds => Self::Guess(kinds),
        }
    }

    /// Whether the value may be an array or an object, and so hold quoted strings.
    pub fn may_nest(self) -> bool {
        matches!(self, Self::Guess(kinds) if kinds.overlaps(Kinds::CONTAINERS))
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
