//! Checks the keywords of a JSON Schema that hold no schemas themselves.

use serde_json::{Map, Number, Value};
use tengen_prompt::excerpt;

use super::kinds::{Kinds, allows_anything};
use super::patterns;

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

pub(super) enum Checked {
    /// The value as the grammar compiler should see it.
    Enforced(Value),
    /// It constrains nothing.
    Idle,
    /// It constrains nothing that a validator must check, though its author may have hoped so.
    Annotation,
    /// With the reason.
    Unenforceable(String),
}

/// An error says why the keyword is malformed. `kinds` are those of the schema that it is in.
pub(super) fn check(keyword: &str, value: &Value, kinds: Kinds) -> Result<Checked, String> {
    use Checked::*;
    let expect = |valid: bool, what: &str| match valid {
        true => Ok(Enforced(value.clone())),
        false => Err(format!("must be {what}, not {}", excerpt(&value.to_string(), 60))),
    };
    match keyword {
        "type" => {
            let types = value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice);
            let valid = !types.is_empty() && types.iter().all(|name| Kinds::named(name).is_some());
            expect(valid, "object, array, string, number, integer, boolean, null or a list of these")
        }
        "const" | "enum" if !is_exact(value) => {
            Ok(Unenforceable(format!("holds a whole number beyond ±{MAX_EXACT}")))
        }
        "const" | "required" if is_wide(value) => Err(too_wide()),
        "enum" if list(value).iter().any(is_wide) => Err(too_wide()),
        "const" => Ok(Enforced(value.clone())),
        "enum" => expect(!list(value).is_empty(), "a list of one or more values"),
        "required" if value.is_boolean() => {
            Ok(Unenforceable("must be a list of names, beside `properties`".into()))
        }
        "required" => expect(value.is_array() && children(value).all(Value::is_string), "a list of names"),
        "pattern" => {
            match value.as_str().filter(|pattern| !patterns::ends_in_escape(pattern)).map(patterns::fault) {
                Some(Some((reason, true))) => Err(format!("cannot be enforced: {reason}")),
                Some(Some((reason, false))) => Ok(Unenforceable(format!("cannot be enforced: {reason}"))),
                parsed => expect(parsed.is_some(), "a regular expression"),
            }
        }
        "minimum" | "exclusiveMinimum" if value.as_f64().is_some_and(|bound| bound < -MAX_BOUND) => {
            Ok(Enforced((-MAX_BOUND).into()))
        }
        "maximum" | "exclusiveMaximum" if value.as_f64() > Some(MAX_BOUND) => Ok(Enforced(MAX_BOUND.into())),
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
                Some(count) => Ok(Enforced(count.min(MAX_COUNT).into())),
                None => expect(false, "a whole number, 0 or more"),
            }
        }
        "format" if !kinds.overlaps(Kinds::STRING) => Ok(Idle),
        "format" if value == "url" => Ok(Enforced("uri".into())),
        "format" if FORMATS.iter().any(|known| value == known) => Ok(Enforced(value.clone())),
        "format" => Ok(Annotation),
        _ if UNSUPPORTED.contains(&keyword) && !is_vacuous(keyword, value) => Ok(Unenforceable(
            "cannot be enforced while generating; remove it, and check it in the reply".into(),
        )),
        _ => Ok(Idle),
    }
}

/// The keys that a schema of `propertyNames` lists. pydantic lists numbers for keys that are their digits.
pub(super) fn listed_names(schema: &Value) -> Option<Vec<String>> {
    let values = schema.get("const").map_or(list(&schema["enum"]), std::slice::from_ref);
    let only_lists =
        ["pattern", "minLength", "maxLength"].iter().all(|keyword| schema.get(keyword).is_none());
    let name = |value: &Value| value.as_str().map_or_else(|| value.to_string(), String::from);
    (only_lists && (1..=MAX_MEMBERS).contains(&values.len())).then(|| values.iter().map(name).collect())
}

/// Whether an unsupported keyword is set so that every value passes it.
fn is_vacuous(keyword: &str, value: &Value) -> bool {
    let anything = allows_anything(value);
    match keyword {
        "uniqueItems" | "not" => *value == false,
        "propertyNames" => anything || *value == serde_json::json!({"type": "string"}),
        "if" | "contains" => false,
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
