//! Structured output as OpenAI and TGI spell it. Both spellings are taken on the routes of either.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::Value;
use tengen_output::Format;
use utoipa::ToSchema;

use crate::error::{Error, Result};
use crate::pipeline::{AnswerFormat, MAX_SCHEMA_BYTES, at_most};

/// What the answer must look like.
#[derive(Deserialize, ToSchema)]
pub struct ResponseFormat {
    #[serde(rename = "type")]
    kind: FormatType,
    /// OpenAI's spelling of a schema.
    json_schema: Option<NamedSchema>,
    /// TGI's spelling: a schema, a string that holds one, or a regular expression. Wins if present.
    value: Option<Value>,
    /// llama.cpp's spelling of a schema.
    schema: Option<Value>,
    /// The same as in `json_schema`.
    #[schema(value_type = Option<bool>)]
    strict: Option<Value>,
    /// Only read to catch a schema that was put here.
    #[schema(ignore)]
    properties: Option<Value>,
}

#[derive(Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
enum FormatType {
    Text,
    Json,
    JsonObject,
    JsonSchema,
    Regex,
}

#[derive(Deserialize, ToSchema)]
struct NamedSchema {
    /// A JSON Schema. It is enforced with or without `strict`.
    schema: Option<Value>,
    /// Refuse a keyword that cannot be enforced. Otherwise `x-unenforced-keywords` names it.
    #[schema(value_type = Option<bool>)]
    strict: Option<Value>,
    /// Only read to catch a schema that was put one level too high.
    #[serde(flatten)]
    #[schema(ignore)]
    others: BTreeMap<String, Value>,
}

impl NamedSchema {
    fn has_stray_keys(&self) -> bool {
        let known = |key: &str| ["name", "description"].contains(&key);
        self.others.iter().any(|(key, value)| !known(key) && !value.is_null())
    }
}

impl ResponseFormat {
    /// `field` is where it was sent.
    pub fn check(self, field: &'static str) -> Result<Option<AnswerFormat>> {
        let named = self.json_schema.as_ref().and_then(|named| named.strict.as_ref());
        let inside =
            self.value.as_ref().filter(|value| value.get("schema").is_some()).map(|value| &value["strict"]);
        let strict = [self.strict.as_ref(), named, inside].contains(&Some(&Value::Bool(true)));
        let format = match (self.kind, self.value.or(self.schema), self.json_schema) {
            (_, None, None) if self.properties.is_some() => {
                Err(Error::invalid("properties", r#"a schema belongs in "json_schema": {"schema": …}"#))
            }
            (FormatType::Text, None, None) => return Ok(None),
            (FormatType::Text, ..) => {
                Err(Error::invalid("type", r#"is "text", which takes no schema; use "json_schema""#))
            }
            (FormatType::Regex, Some(Value::String(pattern)), _) => Ok(Format::Regex(pattern)),
            (FormatType::Regex, ..) => {
                Err(Error::invalid("value", "expected a regular expression, as a string"))
            }
            (FormatType::JsonSchema, Some(Value::Object(mut named)), _) if named.contains_key("schema") => {
                schema(named["schema"].take()).map_err(|error| error.at("value.schema"))
            }
            (_, Some(value), _) => schema(value).map_err(|error| error.at("value")),
            (_, None, Some(NamedSchema { schema: Some(value), .. })) => {
                schema(value).map_err(|error| error.at("json_schema.schema"))
            }
            (_, None, Some(named)) if named.has_stray_keys() => {
                Err(Error::invalid("json_schema", r#"expected {"name": …, "schema": …} around the schema"#))
            }
            (FormatType::JsonSchema, None, None) => {
                Err(Error::invalid("json_schema", r#"is missing; send {"name": …, "schema": …}"#))
            }
            (_, None, _) => Ok(Format::JsonObject),
        };
        format.map(|format| Some(AnswerFormat { field, format, strict })).map_err(|error| error.at(field))
    }
}

/// A JSON Schema, or a string that holds one.
pub fn schema(value: Value) -> Result<Format> {
    match value {
        Value::Object(_) | Value::Bool(_) => Ok(Format::Schema(value)),
        Value::String(text) => {
            at_most("", text.len(), MAX_SCHEMA_BYTES, "bytes")?;
            match serde_json::from_str(&text) {
                Ok(object @ Value::Object(_)) => Ok(Format::Schema(object)),
                Ok(_) => Err(Error::invalid("", "expected a JSON Schema object")),
                Err(error) => Err(Error::invalid("", format_args!("the schema is not valid JSON: {error}"))),
            }
        }
        _ => Err(Error::invalid("", "expected a JSON Schema object")),
    }
}
