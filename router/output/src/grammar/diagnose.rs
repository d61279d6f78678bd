//! Finds the keyword behind a failure of the grammar compiler, whose errors do not say where they arose.

use serde_json::Value;

use super::keywords::list;
use super::references::MAX_VISITS;
use super::schema::{Schema, subschemas};

/// Compiles ever smaller parts of `schema`, while there is time. `None` if the schema compiles.
pub(super) fn diagnose(
    schema: &Schema,
    compile: impl Fn(Value) -> Result<(), String>,
    in_time: impl Fn() -> bool,
) -> Option<String> {
    let mut reason = compile(schema.json.clone()).err().filter(|_| in_time())?;
    // `false` is a valid way to forbid a property, so it is never the fault.
    let failure = |part: &Value| {
        (part.is_object() && in_time())
            .then(|| compile(schema.part(part)).err())
            .flatten()
            .filter(|_| in_time())
    };

    // Definitions are numbered as they are met, so the last that fails is the deepest.
    let (mut place, mut part) = ("#".to_owned(), &schema.json);
    let mut inner: Vec<_> = schema.definitions().rev().map(|(place, part)| (place.clone(), part)).collect();
    loop {
        inner.extend(subschemas(part).into_iter().map(|(step, inner)| (format!("{place}/{step}"), inner)));
        match inner.drain(..).find_map(|(place, part)| Some((place, part, failure(part)?))) {
            Some(deeper) => (place, part, reason) = deeper,
            None => break,
        }
    }

    let keywords = part.as_object().into_iter().flat_map(|keywords| keywords.keys());
    let at_fault: Vec<String> = keywords
        .filter(|keyword| {
            let mut without = part.clone();
            without.as_object_mut().map(|keywords| keywords.shift_remove(*keyword));
            !["type", "$defs"].contains(&keyword.as_str()) && failure(&without).is_none() && in_time()
        })
        .map(|keyword| format!("`{keyword}`"))
        .collect();
    if reason.starts_with("oneOf") && list(&part["oneOf"]).len() > MAX_VISITS {
        reason = format!("more than {MAX_VISITS} branches cannot be told apart; use `anyOf` or `enum`");
    } else if reason.starts_with("oneOf") {
        reason =
            "a value could fit more than one branch; use `anyOf`, or give each branch a different `const`"
                .into();
    }
    let subject = if at_fault.is_empty() { "the schema".into() } else { at_fault.join(" with ") };
    Some(format!("{subject} at {place}: cannot be enforced: {reason}"))
}
