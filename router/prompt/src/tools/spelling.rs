//! Writes calls in a model's own markup, for a template that does not.

use serde_json::{Value, json};
use tengen_jinja::{Origin, Text};

use crate::ToolCall;
use crate::formats::{CallBody, CallFormat, Notation};

/// Only the markup has the template's origin, so no name or argument can become a special token.
pub(crate) fn spell_calls(format: &CallFormat, calls: &[(&ToolCall, Origin)]) -> Text {
    let mut text = Text::from_template(format.openers[0]);
    if format.list.is_some_and(|[start, _]| !start.is_empty()) {
        text.push_template("[");
    }
    for (index, (call, origin)) in calls.iter().enumerate() {
        if index > 0 {
            text.push_template(format.separator);
        }
        text.push_template(format.around[0]);
        if format.body == CallBody::Named {
            text.push_from(&call.name, *origin);
            text.push_template(format.after_name);
            text.push_from(&arguments(call, format.notation), *origin);
        } else {
            text.push_from(&spaced(&json!({"name": call.name, "arguments": call.arguments})), *origin);
        }
        text.push_template(format.around[1]);
    }
    text.push_template(format.list.map_or("", |[_, end]| end));
    text
}

fn arguments(call: &ToolCall, notation: Notation) -> String {
    if notation != Notation::Python {
        return spaced(&json!(call.arguments));
    }
    let arguments = call.arguments.iter().map(|(name, value)| format!("{name}={}", python(value)));
    format!("({})", arguments.collect::<Vec<_>>().join(", "))
}

/// System text that lists the tools, and shows a call in `format`.
pub(crate) fn spell_tools(format: &CallFormat, tools: &[Value]) -> Text {
    let mut text = Text::from("## Tools\nYou can call these tools:\n");
    for function in tools.iter().map(|tool| &tool["function"]) {
        let field = |name| function[name].as_str().unwrap_or_default();
        let parameters = function.get("parameters").filter(|schema| !schema.is_null());
        let parameters = parameters.map_or("{}".into(), spaced);
        let (name, description) = (field("name"), field("description"));
        let entry = format!("\n### {name}\nDescription: {description}\n\nParameters: {parameters}\n");
        text.push_from(&entry, Origin::CLIENT);
    }
    let arguments = [("parameter".into(), "value".into())].into_iter().collect();
    let sample = ToolCall { id: None, name: "tool_name".into(), arguments };
    text.push_template("\nIf none is needed, answer in plain text. Write calls in exactly this form:\n");
    text.push(&spell_calls(format, &[(&sample, Origin::Template)]));
    text
}

/// JSON with a space after each colon and comma, as models saw it in training.
pub(super) fn spaced(value: &Value) -> String {
    nested(value, Value::to_string)
}

fn python(value: &Value) -> String {
    nested(value, |scalar| match scalar {
        Value::Null => "None".into(),
        Value::Bool(true) => "True".into(),
        Value::Bool(false) => "False".into(),
        other => other.to_string(),
    })
}

fn nested(value: &Value, scalar: fn(&Value) -> String) -> String {
    match value {
        Value::Array(items) => {
            format!("[{}]", items.iter().map(|item| nested(item, scalar)).collect::<Vec<_>>().join(", "))
        }
        Value::Object(fields) => {
            let field =
                |(key, value): (&String, &Value)| format!("{}: {}", json!(key), nested(value, scalar));
            format!("{{{}}}", fields.iter().map(field).collect::<Vec<_>>().join(", "))
        }
        other => scalar(other),
    }
}
