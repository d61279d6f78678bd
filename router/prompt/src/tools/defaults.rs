//! Rewrites tool definitions for a template that fails on them as they were sent.

use serde_json::{Value, json};

/// The same tools with each omitted description and list of parameters empty, if any was omitted.
pub(crate) fn completed(tools: &[Value]) -> Option<Vec<Value>> {
    let mut completed = tools.to_vec();
    for function in completed.iter_mut().filter_map(|tool| tool.get_mut("function")) {
        fill(function, "description", json!(""));
        let properties = fill(function, "parameters", json!({"type": "object"}))
            .and_then(|parameters| fill(parameters, "properties", json!({})))
            .and_then(Value::as_object_mut);
        for property in properties.into_iter().flat_map(|properties| properties.values_mut()) {
            fill(property, "description", json!(""));
        }
    }
    (completed != tools).then_some(completed)
}

/// The same tools, completed, with each parameter's schema moved into its description but for a plain type, if any
/// has more. Templates that translate schemas fail on a list of types, or on a default that is no string.
pub(crate) fn flattened(tools: &[Value]) -> Option<Vec<Value>> {
    let completed = completed(tools).unwrap_or_else(|| tools.into());
    let mut flattened = completed.clone();
    let lists = flattened.iter_mut().filter_map(|tool| tool.pointer_mut("/function/parameters/properties"));
    for property in lists.filter_map(Value::as_object_mut).flat_map(|list| list.values_mut()) {
        let is_plain = |(keyword, value): (&String, &Value)| match value {
            Value::Array(values) => keyword == "enum" && values.iter().all(Value::is_string),
            _ => value.is_string(),
        };
        if property.as_object().is_some_and(|keywords| keywords.iter().all(is_plain)) {
            continue;
        }
        let own = property.as_object_mut().and_then(|keywords| keywords.shift_remove("description"));
        let own = own.as_ref().and_then(Value::as_str).unwrap_or_default();
        let description = format!("{own} JSON Schema: {property}");
        let kind = property["type"].as_str().or(property["type"][0].as_str().filter(|kind| *kind != "null"));
        let fields =
            kind.map(|kind| ("type", kind)).into_iter().chain([("description", description.trim_start())]);
        *property = fields.collect();
    }
    (flattened != completed).then_some(flattened)
}

/// Gives an object's field, which becomes `empty` if it is absent or null.
fn fill<'a>(object: &'a mut Value, name: &str, empty: Value) -> Option<&'a mut Value> {
    let field = object.as_object_mut()?.entry(name).or_insert(Value::Null);
    if field.is_null() {
        *field = empty;
    }
    Some(field)
}
