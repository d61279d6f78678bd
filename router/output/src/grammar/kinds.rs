//! Which of JSON's six kinds of value a schema may accept.

use serde_json::{Map, Value};

use super::references::{MAX_VISITS, resolve};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Kinds(u8);

impl Kinds {
    pub const NONE: Self = Self(0);
    pub const NULL: Self = Self(1);
    const BOOLEAN: Self = Self(2);
    const NUMBER: Self = Self(4);
    pub const STRING: Self = Self(8);
    pub const ARRAY: Self = Self(16);
    pub const OBJECT: Self = Self(32);
    pub const CONTAINERS: Self = Self(Self::ARRAY.0 | Self::OBJECT.0);
    pub const ANY: Self = Self(63);

    /// Errs towards too many kinds, and takes any schema, valid or not.
    pub fn of(schema: &Value, root: &Value) -> Self {
        Self::visit(schema, root, &mut { MAX_VISITS })
    }

    pub fn of_value(value: &Value) -> Self {
        match value {
            Value::Null => Self::NULL,
            Value::Bool(_) => Self::BOOLEAN,
            Value::Number(_) => Self::NUMBER,
            Value::String(_) => Self::STRING,
            Value::Array(_) => Self::ARRAY,
            Value::Object(_) => Self::OBJECT,
        }
    }

    pub fn named(name: &Value) -> Option<Self> {
        Some(match name.as_str()? {
            "null" => Self::NULL,
            "boolean" => Self::BOOLEAN,
            "integer" | "number" => Self::NUMBER,
            "string" => Self::STRING,
            "array" => Self::ARRAY,
            "object" => Self::OBJECT,
            _ => return None,
        })
    }

    pub fn or(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }

    pub fn overlaps(self, other: Self) -> bool {
        self.and(other) != Self::NONE
    }

    fn and(self, other: Self) -> Self {
        Self(self.0 & other.0)
    }

    fn visit(schema: &Value, root: &Value, visits: &mut usize) -> Self {
        let Some(left) = visits.checked_sub(1) else { return Self::ANY };
        *visits = left;
        if *schema == false || allows_anything(&schema["not"]) {
            return Self::NONE;
        }
        let nullable = if schema["nullable"] == true { Self::NULL } else { Self::NONE };
        let short = |keyword| schema[keyword].as_array().filter(|list| list.len() <= MAX_VISITS);
        let named = |name| Self::named(name).unwrap_or(Self::ANY);
        let mut visit = |schema| Self::visit(schema, root, visits);
        let limits = [
            Self::named(&schema["type"]).map(|kind| kind.or(nullable)),
            short("type").and_then(|names| names.iter().map(named).reduce(Self::or)),
            schema.get("const").map(Self::of_value),
            short("enum").and_then(|values| values.iter().map(Self::of_value).reduce(Self::or)),
            short("anyOf").and_then(|list| list.iter().map(&mut visit).reduce(Self::or)),
            short("oneOf").and_then(|list| list.iter().map(&mut visit).reduce(Self::or)),
            short("allOf").and_then(|list| list.iter().map(&mut visit).reduce(Self::and)),
            schema["$ref"].as_str().and_then(|reference| resolve(reference, root)).map(&mut visit),
        ];
        limits.into_iter().flatten().fold(Self::ANY, Self::and)
    }
}

/// Whether every value fits a schema, as far as one look can tell.
pub(super) fn allows_anything(schema: &Value) -> bool {
    *schema == true || schema.as_object().is_some_and(Map::is_empty)
}
