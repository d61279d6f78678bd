//! Builds the values of a Go template, with Ollama's field names.

use std::sync::Arc;

use gotmpl::Value;
use serde_json::{Value as Json, json};
use tengen_jinja::{Origin, Text, budget};

use super::marks;
use crate::ToolCall;
use crate::context::Context;
use crate::turns::Turn;

/// A struct keeps its JSON under this key, which no field expression can name.
const AS_JSON: &str = "";

pub(super) fn root(slots: &[(&str, &Text)], turns: &[Turn], context: Context) -> Value {
    let kwargs = &context.conversation.kwargs;
    let think = kwargs.get("enable_thinking").and_then(Json::as_bool);
    let level = kwargs.get("reasoning_effort").and_then(Json::as_str);
    let slot =
        |name| slots.iter().find(|slot| slot.0 == name).map_or_else(|| client(""), |slot| string(slot.1));
    map([
        ("System", slot("system")),
        ("Prompt", slot("prompt")),
        ("Response", slot("response")),
        ("Suffix", slot("suffix")),
        ("Messages", list(turns.iter().map(|turn| message(turn, context.image_marker)))),
        ("Tools", list(context.conversation.tools.iter().map(tool))),
        ("Think", Value::Bool(think.unwrap_or(level.is_some()))),
        ("ThinkLevel", client(level.unwrap_or_default())),
        ("IsThinkSet", Value::Bool(think.is_some() || level.is_some())),
    ])
}

fn message(turn: &Turn, image_marker: &str) -> Value {
    map([
        ("Role", string(&turn.role.as_str().into())),
        ("Content", string(&turn.flattened(image_marker))),
        ("Thinking", turn.reasoning.as_ref().map_or_else(|| client(""), string)),
        ("Images", list(turn.images().map(|image| Value::Int(image.into())))),
        ("ToolCalls", list(turn.calls.iter().map(|(call, origin)| tool_call(call, *origin)))),
        ("ToolName", client(turn.name.unwrap_or_default())),
        ("ToolCallID", client(turn.tool_call_id.unwrap_or_default())),
    ])
}

fn tool_call(call: &ToolCall, origin: Origin) -> Value {
    let json = json!({"name": call.name, "arguments": call.arguments});
    let fields =
        [("Name", from_json(&json["name"], origin)), ("Arguments", from_json(&json["arguments"], origin))];
    let function = structure(&json, origin, fields);
    let id = client(call.id.as_deref().unwrap_or_default());
    structure(&json!({"function": json}), origin, [("ID", id), ("Function", function)])
}

fn tool(tool: &Json) -> Value {
    let function = &tool["function"];
    let text = |json: &Json| client(json.as_str().unwrap_or_default());
    let fields = [
        ("Name", text(&function["name"])),
        ("Description", text(&function["description"])),
        ("Parameters", schema(&function["parameters"])),
    ];
    let fields = [("Type", text(&tool["type"])), ("Function", structure(function, Origin::CLIENT, fields))];
    structure(tool, Origin::CLIENT, fields)
}

fn schema(json: &Json) -> Value {
    let field = |name: &str| from_json(&json[name], Origin::CLIENT);
    let text = |name: &str| if json[name].is_null() { client("") } else { field(name) };
    let items = |name: &str| if json[name].is_null() { list([]) } else { field(name) };
    let properties = json["properties"].as_object().into_iter().flatten();
    let properties = properties.map(|(name, property)| (key(name, Origin::CLIENT), schema(property)));
    let fields = [
        ("Type", text("type")),
        ("Description", text("description")),
        ("Enum", items("enum")),
        ("Required", items("required")),
        ("Items", field("items")),
        ("AnyOf", list(json["anyOf"].as_array().into_iter().flatten().map(schema))),
        ("Properties", Value::Map(Arc::new(properties.collect()))),
    ];
    structure(json, Origin::CLIENT, fields)
}

fn from_json(json: &Json, origin: Origin) -> Value {
    match json {
        Json::Null => Value::Nil,
        Json::Bool(flag) => Value::Bool(*flag),
        Json::Number(number) => {
            number.as_i64().map_or(Value::Float(number.as_f64().unwrap_or_default()), Value::Int)
        }
        Json::String(text) => string(&Text::new(text, origin)),
        Json::Array(items) => list(items.iter().map(|item| from_json(item, origin))),
        Json::Object(entries) => {
            let entries = entries.iter().map(|(name, value)| (key(name, origin), from_json(value, origin)));
            Value::Map(Arc::new(entries.collect()))
        }
    }
}

/// A plain word cannot be a control token, so it gets no origin tag. It can then be looked up, and sorts as in Go.
fn key(name: &str, origin: Origin) -> Arc<str> {
    let plain = !name.is_empty() && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_');
    if plain { name.into() } else { marks::encode(&Text::new(name, origin)).into() }
}

pub(super) fn string(text: &Text) -> Value {
    budget::hold(text.size() + size_of::<Value>());
    Value::String(marks::encode(text).into())
}

fn client(text: &str) -> Value {
    string(&Text::new(text, Origin::CLIENT))
}

fn list(items: impl IntoIterator<Item = Value>) -> Value {
    Value::List(items.into_iter().collect())
}

fn map<'a>(fields: impl IntoIterator<Item = (&'a str, Value)>) -> Value {
    Value::Map(Arc::new(fields.into_iter().map(|(name, value)| (name.into(), value)).collect()))
}

/// A Go struct, which has these fields and prints as `json`.
fn structure<const N: usize>(json: &Json, origin: Origin, fields: [(&str, Value); N]) -> Value {
    let printed = string(&Text::new(&escape_html(&json.to_string()), origin));
    map(fields.into_iter().chain([(AS_JSON, printed)]))
}

/// Go's JSON: compact, with sorted keys.
pub(super) fn write_json(value: &Value, out: &mut Text) {
    let quote = |encoded: &str, out: &mut Text| {
        out.push_template("\"");
        out.push(&marks::decode(encoded).map_runs(|run| {
            let quoted = Json::from(run).to_string();
            escape_html(&quoted[1..quoted.len() - 1])
        }));
        out.push_template("\"");
    };
    match value {
        Value::String(text) => quote(text, out),
        Value::List(items) => {
            out.push_template("[");
            for (index, item) in items.iter().enumerate() {
                out.push_template(if index > 0 { "," } else { "" });
                write_json(item, out);
            }
            out.push_template("]");
        }
        Value::Map(fields) => match fields.get(AS_JSON) {
            Some(Value::String(printed)) => out.push(&marks::decode(printed)),
            _ => {
                out.push_template("{");
                for (index, (name, value)) in fields.iter().enumerate() {
                    out.push_template(if index > 0 { "," } else { "" });
                    quote(name, out);
                    out.push_template(":");
                    write_json(value, out);
                }
                out.push_template("}");
            }
        },
        Value::Nil | Value::Function(_) => out.push_template("null"),
        scalar => out.push_template(&scalar.to_string()),
    }
}

fn escape_html(json: &str) -> String {
    let mut escaped = String::with_capacity(json.len());
    for c in json.chars() {
        match c {
            '<' | '>' | '&' | '\u{2028}' | '\u{2029}' => escaped.push_str(&format!("\\u{:04x}", c as u32)),
            _ => escaped.push(c),
        }
    }
    escaped
}
