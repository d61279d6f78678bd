//! Checks the keywords of a JSON Schema that hold no schemas themselves.

use serde_json::{Map, Number, Value};
use tengen_prompt::excerpt;

use super::Kinds;

/// Keywords that constrain a value in a way that a grammar cannot.
const UNSUPPORTED: [&str; 12] = [
    "not",
    "if",
    "contains",
    "uniqueItems",
    "propertyNames",
    "dependencies",
    "dependentRequired",
    "dependentSchemas",
    "unevaluatedItems",
    "unevaluatedProperties",
    "$dynamicRef",
    "$recursiveRef",
];

const FORMATS: [&str; 10] =
    ["date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri"];

/// The most properties in one object, and items in one tuple or constant. Compile time is quadratic in them.
pub(super) const MAX_MEMBERS: usize = 1_000;
/// No reply is long enough to tell a larger count from this one.
const MAX_COUNT: u64 = 1 << 24;

/// Numbers are compiled as doubles, which hold every whole number up to this.
const MAX_EXACT: u64 = 1 << 53;

/// The compiler takes bounds that fit 64 bits. Wider ones, which schemas often have, are clamped.
const MAX_BOUND: f64 = 9.2e18;

/// Gives the keyword's value as the grammar compiler should see it, nothing if the keyword
/// constrains nothing, or the reason to refuse it. `kinds` are those of the schema that it is in.
pub(super) fn check(keyword: &str, value: &Value, kinds: Kinds) -> Result<Option<Value>, String> {
    let expect = |valid: bool, what: &str| match valid {
        true => Ok(Some(value.clone())),
        false => Err(format!("must be {what}, not {}", excerpt(&value.to_string(), 60))),
    };
    match keyword {
        "type" => {
            let types = value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice);
            let valid = !types.is_empty() && types.iter().all(|name| Kinds::named(name).is_some());
            expect(valid, "object, array, string, number, integer, boolean, null or a list of these")
        }
        "const" | "enum" if !is_exact(value) => Err(format!("holds a whole number beyond ±{MAX_EXACT}")),
        "const" | "required" if is_wide(value) => Err(too_wide()),
        "enum" if list(value).iter().any(is_wide) => Err(too_wide()),
        "const" => Ok(Some(value.clone())),
        "enum" => expect(!list(value).is_empty(), "a list of one or more values"),
        "required" => expect(value.is_array() && children(value).all(Value::is_string), "a list of names"),
        "pattern" => expect(value.as_str().is_some_and(|p| !ends_in_escape(p)), "a regular expression"),
        "minimum" | "exclusiveMinimum" if value.as_f64().is_some_and(|bound| bound < -MAX_BOUND) => {
            Ok(Some((-MAX_BOUND).into()))
        }
        "maximum" | "exclusiveMaximum" if value.as_f64() > Some(MAX_BOUND) => Ok(Some(MAX_BOUND.into())),
        "minimum" | "maximum" => expect(value.is_number(), "a number"),
        "exclusiveMinimum" | "exclusiveMaximum" => {
            expect(value.is_number() || value.is_boolean(), "a number")
        }
        "multipleOf" => expect(value.as_f64().is_some_and(|number| number > 0.0), "a number above 0"),
        "minLength" | "minItems" | "minProperties" | "maxLength" | "maxItems" | "maxProperties" => {
            let count = value.as_f64().filter(|count| *count >= 0.0 && count.fract() == 0.0);
            match count.map(|count| count as u64) {
                Some(count) if count > MAX_COUNT && keyword.starts_with("min") => {
                    expect(false, &format!("at most {MAX_COUNT}"))
                }
                Some(count) => Ok(Some(count.min(MAX_COUNT).into())),
                None => expect(false, "a whole number, 0 or more"),
            }
        }
        "format" if !kinds.overlaps(Kinds::STRING) => Ok(None),
        "format" => format(value.as_str().unwrap_or_default()),
        _ if UNSUPPORTED.contains(&keyword) && !is_vacuous(keyword, value) => {
            Err("cannot be enforced while generating; remove it, and check it in the reply".into())
        }
        _ => Ok(None),
    }
}

/// Whether a regular expression ends in a lone backslash, which the compiler would overlook.
pub(super) fn ends_in_escape(pattern: &str) -> bool {
    pattern.bytes().rev().take_while(|byte| *byte == b'\\').count() % 2 == 1
}

fn format(name: &str) -> Result<Option<Value>, String> {
    // A format with no grammar is narrowed to a subset that has one, so the reply stays valid.
    let known = match name {
        "url" | "iri" | "uri-reference" | "iri-reference" => "uri",
        "idn-email" => "email",
        "idn-hostname" => "hostname",
        "password" | "binary" | "path" | "file-path" | "directory-path" => return Ok(None),
        _ if FORMATS.contains(&name) => name,
        _ => return Err(format!("is {:?}; these are enforced: {}", excerpt(name, 60), FORMATS.join(", "))),
    };
    Ok(Some(known.into()))
}

/// Whether an unsupported keyword is set so that every value passes it.
fn is_vacuous(keyword: &str, value: &Value) -> bool {
    let anything = *value == true || value.as_object().is_some_and(|keywords| keywords.is_empty());
    match keyword {
        "uniqueItems" => *value == false,
        "propertyNames" => anything || *value == serde_json::json!({"type": "string"}),
        "not" | "if" | "contains" => false,
        _ => anything,
    }
}

pub(super) fn too_wide() -> String {
    format!("has more than {MAX_MEMBERS} members")
}

fn is_wide(value: &Value) -> bool {
    children(value).count() > MAX_MEMBERS || children(value).any(is_wide)
}

fn is_exact(value: &Value) -> bool {
    let whole = value.as_number().and_then(Number::as_i128);
    whole.is_none_or(|whole| whole.unsigned_abs() <= MAX_EXACT.into()) && children(value).all(is_exact)
}

/// The items of an array. Any other value has none.
pub(super) fn list(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

/// The items of an array, or the values of an object.
pub(super) fn children(value: &Value) -> impl Iterator<Item = &Value> {
    list(value).iter().chain(value.as_object().into_iter().flat_map(Map::values))
}
