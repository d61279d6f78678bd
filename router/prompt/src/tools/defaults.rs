//! Fills in the parts of a tool definition that OpenAI lets a client omit and some templates require.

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

/// Gives an object's field, which becomes `empty` if it is absent or null.
fn fill<'a>(object: &'a mut Value, name: &str, empty: Value) -> Option<&'a mut Value> {
    let field = object.as_object_mut()?.entry(name).or_insert(Value::Null);
    if field.is_null() {
        *field = empty;
    }
    Some(field)
}
