//! The texts of a request for embeddings, in the forms that OpenAI and TEI share.

use serde_json::Value;

use super::check_count;
use crate::error::{Error, Result};
use crate::json;

pub enum Input {
    Text(String),
    Tokens(Vec<u32>),
}

pub struct Inputs {
    field: &'static str,
    is_list: bool,
    pub items: Vec<Input>,
}

impl Inputs {
    /// Takes a text, a list of token ids, or a list of either.
    pub fn read(field: &'static str, sent: Value) -> Result<Self> {
        let (is_list, sent) = match sent {
            Value::Array(items) if !items.first().is_some_and(Value::is_number) => (true, items),
            Value::Null => return Err(Error::invalid(field, "is missing")),
            one => (false, vec![one]),
        };
        check_count(field, sent.len())?;
        let mut inputs = Self { field, is_list, items: Vec::new() };
        for (index, item) in sent.into_iter().enumerate() {
            let item = match item {
                Value::String(text) => Ok(Input::Text(text)),
                ids @ Value::Array(_) => json::read(ids).map(Input::Tokens),
                _ => Err(Error::invalid("", "expected a string or a list of token ids")),
            };
            inputs.items.push(item.map_err(|error| error.at(inputs.path(index)))?);
        }
        Ok(inputs)
    }

    pub fn path(&self, index: usize) -> String {
        if self.is_list { format!("{}[{index}]", self.field) } else { self.field.into() }
    }
}
