//! Finds the keyword behind a failure of the grammar compiler, whose errors do not say where they arose.

use serde_json::Value;

use super::keywords::list;
use super::references::MAX_VISITS;
use super::schema::{Schema, subschemas};

/// The keywords that the compiler enforces only in some schemas, those that say least first.
const FALLIBLE: [&str; 15] = [
    "multipleOf",
    "exclusiveMinimum",
    "exclusiveMaximum",
    "minimum",
    "maximum",
    "minLength",
    "maxLength",
    "minProperties",
    "maxProperties",
    "pattern",
    "format",
    "patternProperties",
    "oneOf",
    "allOf",
    "$ref",
];

pub(super) struct Fault {
    /// A JSON pointer to the smallest part of the schema that fails.
    pub pointer: String,
    /// The keyword to do without, unless the schema is strict or no value can fit it.
    pub dispensable: Option<&'static str>,
    pub message: String,
}

/// Compiles ever smaller parts of `schema`, while there is time. `None` if the schema compiles.
pub(super) fn diagnose(
    schema: &Schema,
    compile: impl Fn(Value) -> Result<(), String>,
    in_time: impl Fn() -> bool,
) -> Option<Fault> {
    let mut reason = compile(schema.json.clone()).err().filter(|_| in_time())?;
    // Only a part that every value needs can make the whole unsatisfiable.
    let is_unsatisfiable = |reason: &str| reason.contains("Unsatisfiable");
    let nothing_fits = is_unsatisfiable(&reason);
    // `false` is a valid way to forbid a property, so it is never the fault.
    let failure = |part: &Value| {
        (part.is_object() && in_time())
            .then(|| compile(schema.part(part)).err())
            .flatten()
            .filter(|reason| in_time() && (nothing_fits || !is_unsatisfiable(reason)))
    };

    // Definitions are numbered as they are met, so the last that fails is the deepest.
    let (mut pointer, mut part) = (String::new(), &schema.json);
    let mut inner: Vec<_> =
        schema.definitions().rev().map(|(number, part)| (format!("/$defs/{number}"), part)).collect();
    loop {
        inner.extend(subschemas(part).into_iter().map(|(step, inner)| (format!("{pointer}/{step}"), inner)));
        // A reference fails with the definition that it leads to.
        inner.retain(|(_, part)| {
            part.get("$ref").is_none() || part.as_object().is_some_and(|all| all.len() > 1)
        });
        match inner.drain(..).find_map(|(pointer, part)| Some((pointer, part, failure(part)?))) {
            Some(deeper) => (pointer, part, reason) = deeper,
            None => break,
        }
    }

    let keywords = part.as_object().into_iter().flat_map(|keywords| keywords.keys()).map(String::as_str);
    let at_fault: Vec<&str> = keywords
        .filter(|keyword| {
            let mut without = part.clone();
            without.as_object_mut().map(|keywords| keywords.shift_remove(*keyword));
            !["type", "$defs"].contains(keyword) && failure(&without).is_none() && in_time()
        })
        .collect();
    let is_suspect =
        |keyword: &&str| part.get(keyword).is_some() && (at_fault.is_empty() || at_fault.contains(keyword));
    let dispensable = FALLIBLE.into_iter().find(is_suspect).filter(|_| !schema.is_strict && !nothing_fits);

    if reason.starts_with("oneOf") && list(&part["oneOf"]).len() > MAX_VISITS {
        reason = format!("more than {MAX_VISITS} branches cannot be told apart; use `anyOf` or `enum`");
    } else if reason.starts_with("oneOf") {
        reason =
            "a value could fit more than one branch; use `anyOf`, or give each branch a different `const`"
                .into();
    }
    let subject =
        if at_fault.is_empty() { "the schema".into() } else { format!("`{}`", at_fault.join("` with `")) };
    let message = format!("{subject} at {}: cannot be enforced: {reason}", schema.place(&pointer));
    Some(Fault { pointer, dispensable, message })
}
