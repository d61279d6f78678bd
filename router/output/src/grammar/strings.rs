//! The grammar of strings that a call writes without JSON's quotes and escapes.

use serde_json::Value;
use tengen_prompt::formats::Tags;

use super::Kinds;
use super::lark::{ANYTHING, any_of};
use super::references::resolve;

/// A terminal for the values of a rewritten schema as they stand between tags.
/// `None` if the schema allows more than strings and null, or asks what only JSON's grammar can enforce.
pub(crate) fn plain_text(schema: &Value, root: &Value, tags: &Tags) -> Option<String> {
    let nullable = match Kinds::of(schema, root) {
        Kinds::STRING => false,
        kinds if kinds == Kinds::STRING.or(Kinds::NULL) => true,
        _ => return None,
    };
    let schema = unwrapped(schema, root);
    let keywords = schema.as_object()?;
    let has_only = |allowed: &[&str]| keywords.keys().all(|keyword| allowed.contains(&keyword.as_str()));
    let listed = keywords.get("const").map(std::slice::from_ref);
    if let Some(values) = listed.or(keywords.get("enum").and_then(Value::as_array).map(Vec::as_slice)) {
        let texts: Vec<&str> =
            values.iter().filter_map(Value::as_str).chain(nullable.then_some("null")).collect();
        let plain = has_only(&["type", if listed.is_some() { "const" } else { "enum" }])
            && texts.iter().all(|text| !text.is_empty() && !text.contains(tags.value[1]));
        return plain.then(|| any_of(&texts));
    }
    let text = strings(schema).filter(|_| has_only(&["type", "minLength", "maxLength", "pattern"]))?;
    Some(if nullable { format!(r#"({text}) | "null""#) } else { text })
}

/// Whether a schema that has a [`plain_text`] takes any text.
pub(super) fn is_free_text(schema: &Value, root: &Value) -> bool {
    unwrapped(schema, root)
        .as_object()
        .is_some_and(|keywords| keywords.keys().all(|keyword| keyword == "type"))
}

/// A terminal for the strings that fit a schema's length or its pattern, and contain none of `ends`.
pub(super) fn bare_string(schema: &Value, ends: &[&str]) -> Option<String> {
    Some(without(&strings(schema)?, ends))
}

/// The texts of `terminal` that contain none of `parts`.
pub(super) fn without(terminal: &str, parts: &[&str]) -> String {
    format!("({terminal}) & ~({ANYTHING} {} {ANYTHING})", any_of(parts))
}

fn strings(schema: &Value) -> Option<String> {
    let text = match (length(schema), schema["pattern"].as_str()) {
        (Some(length), _) => format!("(?s:.{length})"),
        // A pattern may match anywhere, and a terminal matches the whole.
        (None, Some(pattern)) if pattern.starts_with('^') && pattern.ends_with('$') => {
            let alone =
                ["minLength", "maxLength", "format"].iter().all(|keyword| schema.get(keyword).is_none());
            alone.then(|| llguidance::regex_to_lark(pattern, "dw"))?
        }
        _ => return None,
    };
    Some(format!("/{text}/"))
}

/// A repetition such as `{1,8}`, unless the schema asks more of a string than its length.
pub(super) fn length(schema: &Value) -> Option<String> {
    let bound = |keyword| schema.get(keyword).map(Value::to_string);
    let (least, most) = (bound("minLength").unwrap_or("0".into()), bound("maxLength").unwrap_or_default());
    (schema.get("pattern").is_none() && schema.get("format").is_none()).then(|| format!("{{{least},{most}}}"))
}

/// Looks through references, and through the `anyOf` that makes a schema nullable or optional.
fn unwrapped<'a>(schema: &'a Value, root: &'a Value) -> &'a Value {
    let inner = |schema: &&'a Value| {
        let (keyword, value) = schema.as_object().filter(|keywords| keywords.len() == 1)?.iter().next()?;
        match (keyword.as_str(), value.as_array().map(Vec::as_slice)) {
            ("$ref", _) => resolve(value.as_str()?, root),
            ("anyOf", Some([text, null])) if null["type"] == "null" => Some(text),
            ("anyOf", Some([Value::Bool(false), text])) => Some(text),
            _ => None,
        }
    };
    std::iter::successors(Some(schema), inner).take(8).last().unwrap_or(schema)
}
