//! Reads derived types from JSON, with errors that give the path and say what belongs there.
//!
//! Null counts as absent, fields are read in the order that they are declared, and a type's advice is its
//! `expecting`. An error's text starts with its path, which is how the path gets through `try_from` and
//! the buffer of a tagged enum.

use std::borrow::BorrowMut;
use std::fmt::Display;

use serde::de::value::{MapDeserializer, SeqDeserializer};
use serde::de::{DeserializeOwned, Deserializer, Error as _, Expected, IntoDeserializer, Visitor};
use serde::{Deserialize, forward_to_deserialize_any};
use serde_json::{Error, Result, Value};

/// A struct takes its fields out of `json`, and leaves nulls in their places.
pub fn read<T: DeserializeOwned>(json: impl BorrowMut<Value>) -> Result<T> {
    serde_path_to_error::deserialize(Reader::new(json)).map_err(|error| {
        let path: String = error.path().iter().map(|step| format!(".{step}").replace(".[", "[")).collect();
        Error::custom(format_args!("{path}{}", error.inner()))
    })
}

/// For `deserialize_with`, inside a tagged enum.
pub fn nested<'de, D: Deserializer<'de>, T: DeserializeOwned>(buffer: D) -> std::result::Result<T, D::Error> {
    read(Value::deserialize(buffer)?).map_err(D::Error::custom)
}

/// `path` leads on from the value being read, and is empty for that value itself.
pub fn invalid(path: &str, reason: impl Display) -> Error {
    Error::custom(format_args!("{path}: {reason}"))
}

pub fn mismatch(path: &str, json: &Value, expected: impl Display) -> Error {
    let found = match json {
        Value::Null => return invalid(path, format_args!("is missing; expected {expected}")),
        Value::Bool(_) => "a boolean".into(),
        Value::Number(_) => "a number".into(),
        Value::String(text) => format!("the string {}", quoted(text)),
        Value::Array(_) => "a list".into(),
        Value::Object(_) => "an object".into(),
    };
    invalid(path, format_args!("expected {expected}, found {found}"))
}

/// Quotes the start of a client's text, which may be of any length.
pub fn quoted(text: &str) -> String {
    text.char_indices()
        .nth(40)
        .map_or_else(|| format!("{text:?}"), |(end, _)| format!("{:?}...", &text[..end]))
}

struct Reader<J> {
    json: J,
    /// A newtype's advice, which wins over that of what it wraps.
    expected: Option<String>,
}

impl<J: BorrowMut<Value>> Reader<J> {
    fn new(json: J) -> Self {
        Self { json, expected: None }
    }

    fn mismatch(&self, visitor: &dyn Expected) -> Error {
        mismatch("", self.json.borrow(), self.expected.clone().unwrap_or_else(|| visitor.to_string()))
    }
}

impl<'de, J: BorrowMut<Value>> Deserializer<'de> for Reader<J> {
    type Error = Error;

    fn deserialize_any<V: Visitor<'de>>(mut self, visitor: V) -> Result<V::Value> {
        self.json.borrow_mut().take().deserialize_any(visitor)
    }

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        if self.json.borrow().is_null() { visitor.visit_none() } else { visitor.visit_some(self) }
    }

    fn deserialize_newtype_struct<V: Visitor<'de>>(self, _: &str, visitor: V) -> Result<V::Value> {
        let expected = Some((&visitor as &dyn Expected).to_string());
        visitor.visit_newtype_struct(Self { expected, ..self })
    }

    fn deserialize_string<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        if self.json.borrow().is_string() {
            self.deserialize_any(visitor)
        } else {
            Err(self.mismatch(&visitor))
        }
    }

    fn deserialize_seq<V: Visitor<'de>>(mut self, visitor: V) -> Result<V::Value> {
        let Value::Array(items) = self.json.borrow_mut() else { return Err(self.mismatch(&visitor)) };
        visitor.visit_seq(SeqDeserializer::new(items.drain(..).map(Reader::new)))
    }

    fn deserialize_struct<V: Visitor<'de>>(mut self, _: &str, keys: &[&str], visitor: V) -> Result<V::Value> {
        let Value::Object(fields) = self.json.borrow_mut() else { return Err(self.mismatch(&visitor)) };
        let mut take = |key| Reader::new(fields.get_mut(key).map_or(Value::Null, Value::take));
        visitor.visit_map(MapDeserializer::new(keys.iter().map(|&key| (key, take(key)))))
    }

    /// A keyword, in any letter case.
    fn deserialize_enum<V: Visitor<'de>>(self, _: &str, words: &[&str], visitor: V) -> Result<V::Value> {
        let given = self.json.borrow().as_str().unwrap_or_default();
        let word = words.iter().find(|word| word.eq_ignore_ascii_case(given));
        let word = word.ok_or_else(|| self.mismatch(&visitor))?;
        visitor.visit_enum((*word).into_deserializer())
    }

    forward_to_deserialize_any! {
        bool i8 i16 i32 i64 u8 u16 u32 u64 f32 f64 char str bytes byte_buf unit unit_struct tuple tuple_struct
        map identifier ignored_any
    }
}

impl IntoDeserializer<'_, Error> for Reader<Value> {
    type Deserializer = Self;

    fn into_deserializer(self) -> Self {
        self
    }
}
