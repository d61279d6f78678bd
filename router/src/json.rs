//! Reads request bodies as JSON, with errors that name the field at fault.

use std::marker::PhantomData;
use std::{fmt, mem};

use serde::de::{self, Deserialize, DeserializeOwned, Deserializer};
use serde_json::Value;
use tengen_prompt::replace_lone_surrogates;
use utoipa::ToSchema;

use crate::error::{Error, Kind, Result};

const MAX_NESTING: usize = 100;
/// A parsed value takes hundreds of bytes however short its text, so a body's size alone bounds too little.
const MAX_VALUES: usize = 1 << 20;
/// A string under one of these keys may hold JSON, which is parsed in its turn.
const KEYS_OF_JSON: [&str; 4] = ["arguments", "format", "schema", "value"];
/// Stands around the path in the text of an error from [`nested`].
const NESTED: char = '\0';

/// Parses a body, whatever its `Content-Type`, to a JSON object. The server calls [`count_values`] first.
pub fn parse(body: &[u8]) -> Result<Value> {
    let body = body.strip_prefix("\u{feff}".as_bytes()).unwrap_or(body);
    let reason = match serde_json::from_slice(&replace_lone_surrogates(body)) {
        Ok(object @ Value::Object(_)) => return Ok(object),
        Ok(_) => "the body must be a JSON object".into(),
        Err(_) if body.trim_ascii().is_empty() => "the request has no body; send a JSON object".into(),
        Err(error) => match str::from_utf8(body) {
            Ok(_) => format!("the body is not valid JSON: {error}"),
            Err(error) => {
                format!("the body is not UTF-8 at byte {}; encode it as UTF-8", error.valid_up_to())
            }
        },
    };
    Err(Error::new(Kind::Invalid, reason))
}

/// Measures a document before any of it is built.
pub fn count_values(text: &[u8]) -> Result<usize> {
    let (mut depth, mut values, mut in_string) = (0_usize, 0, false);
    let mut bytes = text.iter();
    while let Some(byte) = bytes.next() {
        match (in_string, byte) {
            (_, b'"') => in_string = !in_string,
            (true, b'\\') => _ = bytes.next(),
            (false, b'[' | b'{') => (depth, values) = (depth + 1, values + 1),
            (false, b']' | b'}') => depth = depth.saturating_sub(1),
            (false, b',') => values += 1,
            _ => continue,
        }
        if depth > MAX_NESTING {
            let reason = format_args!("the JSON is nested more than {MAX_NESTING} levels deep");
            return Err(Error::invalid("", reason));
        }
        check_values(values)?;
    }
    Ok(values)
}

/// Adds to `values` those of the JSON that the strings of a parsed body hold.
pub fn count_embedded_values(parsed: &Value, values: usize) -> Result<usize> {
    let is_json = |key: &str| KEYS_OF_JSON.iter().any(|known| key.eq_ignore_ascii_case(known));
    match parsed {
        Value::Array(items) => {
            items.iter().try_fold(values, |values, item| count_embedded_values(item, values))
        }
        Value::Object(fields) => fields.iter().try_fold(values, |values, (key, field)| match field {
            Value::String(text) if is_json(key) && text.trim_start().starts_with(['{', '[']) => {
                check_values(values + count_values(text.as_bytes())?)
            }
            _ => count_embedded_values(field, values),
        }),
        _ => Ok(values),
    }
}

fn check_values(values: usize) -> Result<usize> {
    match values <= MAX_VALUES {
        true => Ok(values),
        false => Err(Error::invalid("", format_args!("the JSON holds more than {MAX_VALUES} values"))),
    }
}

/// Reads a wire type from a `Value` or a `&Value`.
pub fn read<'de, T: Deserialize<'de>>(value: impl Deserializer<'de, Error = serde_json::Error>) -> Result<T> {
    serde_path_to_error::deserialize(value).map_err(|error| {
        let path = error.path().to_string();
        let message = error.into_inner().to_string();
        let inner = message.strip_prefix(NESTED).and_then(|inner| inner.split_once(NESTED));
        let error = match (inner, message.strip_prefix("missing field ")) {
            (Some((field, reason)), _) => Error::invalid(field, reason),
            (_, Some(field)) => Error::invalid(field.trim_matches('`'), "is missing"),
            _ => Error::new(Kind::Invalid, in_json_terms(&message)),
        };
        error.at(path.trim_start_matches('.'))
    })
}

/// For `deserialize_with` on a variant of a tagged enum, inside which serde loses the path.
pub fn nested<'de, D: Deserializer<'de>, T: DeserializeOwned>(buffer: D) -> Result<T, D::Error> {
    read(Value::deserialize(buffer)?).map_err(|error| {
        let field = error.field.as_deref().unwrap_or_default();
        de::Error::custom(format_args!("{NESTED}{field}{NESTED}{}", error.reason()))
    })
}

/// Reads a type that flattens `Shared`. Serde loses the paths of flattened fields, so those are first
/// read on their own, for their errors.
pub fn read_with<T: DeserializeOwned, Shared: DeserializeOwned>(body: Value) -> Result<T> {
    read::<Shared>(&body)?;
    read(body)
}

/// Rewords serde's messages, which speak of Rust's types.
fn in_json_terms(message: &str) -> String {
    let Some((got, expected)) = message.rsplit_once(", expected ") else { return message.into() };
    let expected = match expected {
        "f64" => "a number",
        "u32" => "a token id",
        "a sequence" => "a list",
        "a boolean" => "true or false",
        "a map" => "an object",
        "string or map" => "a string",
        _ if expected.starts_with("struct ") || expected.starts_with("internally tagged") => "an object",
        _ => expected,
    };
    let got = match got.strip_prefix("invalid type: ").or_else(|| got.strip_prefix("invalid value: ")) {
        Some("sequence") => "a list",
        Some("map") => "an object",
        Some(got) => got,
        None if got.starts_with("invalid length") => "a list",
        None => got.strip_prefix("unknown variant ").unwrap_or(got),
    };
    format!("expected {expected}, got {got}")
}

/// Lower-cases an object's keys, for a dialect whose field names match in any case.
pub fn fold_keys(value: &mut Value) {
    if let Value::Object(fields) = value
        && fields.keys().any(|key| key.contains(|c: char| c.is_ascii_uppercase()))
    {
        *fields =
            mem::take(fields).into_iter().map(|(key, value)| (key.to_ascii_lowercase(), value)).collect();
    }
}

/// One string, or a list of them.
#[derive(Debug, serde::Deserialize, ToSchema)]
#[serde(untagged, from = "TextOrList<String>")]
pub enum Strings {
    One(String),
    Many(Vec<String>),
}

impl From<TextOrList<String>> for Strings {
    fn from(sent: TextOrList<String>) -> Self {
        match sent {
            TextOrList::Text(string) => Self::One(string),
            TextOrList::List(strings) => Self::Many(strings),
        }
    }
}

impl From<Strings> for Vec<String> {
    fn from(strings: Strings) -> Self {
        match strings {
            Strings::One(string) => vec![string],
            Strings::Many(strings) => strings,
        }
    }
}

#[derive(serde::Serialize, ToSchema)]
#[serde(untagged)]
pub enum TextOrList<T> {
    Text(String),
    List(Vec<T>),
}

/// An untagged enum would not say which item is at fault.
impl<'de, T: Deserialize<'de>> Deserialize<'de> for TextOrList<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct Visitor<T>(PhantomData<T>);
        impl<'de, T: Deserialize<'de>> de::Visitor<'de> for Visitor<T> {
            type Value = TextOrList<T>;

            fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
                f.write_str("a string or a list")
            }

            fn visit_str<E>(self, string: &str) -> Result<Self::Value, E> {
                Ok(TextOrList::Text(string.into()))
            }

            fn visit_seq<A: de::SeqAccess<'de>>(self, list: A) -> Result<Self::Value, A::Error> {
                Vec::deserialize(de::value::SeqAccessDeserializer::new(list)).map(TextOrList::List)
            }
        }
        deserializer.deserialize_any(Visitor(PhantomData))
    }
}
