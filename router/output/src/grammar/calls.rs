//! The grammar of tool calls, spelled as each model's template spells them.

use serde_json::{Value, json};
use tengen_prompt::CallPlan;
use tengen_prompt::formats::{ARGS, CALL_ID, CallBody, CallFormat, Notation, Tags};

use super::analysis::required;
use super::lark::{Lark, literal};
use super::schema::MAX_COPIED_BYTES;
use super::strings::plain_text;
use super::{Schema, literals};

/// Some of GLM's models put one between tags, and some do not.
const LINE_BREAK: &str = r#""\n"?"#;

/// The calls that follow the first one's opener.
pub(super) fn calls(lark: &mut Lark, plan: &CallPlan, schemas: &[Schema]) -> String {
    let (format, functions) = (plan.format, plan.functions.iter().zip(schemas));
    let options: Vec<_> =
        functions.map(|(function, schema)| call(lark, format, &function.name, schema)).collect();
    let call = lark.rule(&options.join(" | "));
    let [start, end] = format.list.unwrap_or_default();
    let start = if start.is_empty() { String::new() } else { format!("/{start}/") };
    let gap = if format.body == CallBody::Tagged && !format.tags.padded { LINE_BREAK } else { "" };
    let separator = literal(format.separator);
    let more = if plan.several { format!("({gap} {separator} {call})*") } else { String::new() };
    lark.rule(&format!("{start} {call} {more} {}", literal(end)))
}

fn call(lark: &mut Lark, format: &CallFormat, name: &str, schema: &Schema) -> String {
    let [before, after] = format.around;
    let own = match format.body {
        // With no marker before it, a call must be cut into the same lexemes as an answer in JSON.
        CallBody::BareJson => return lark.json(whole_call(name, schema)),
        CallBody::Tagged => tagged(lark, format, name, schema),
        CallBody::Named => named(lark, format, name, schema),
        CallBody::Json => None,
    };
    own.unwrap_or_else(|| {
        let head = literal(&format!("{before}{{\"name\": {}, \"arguments\": ", Value::from(name)));
        format!("{head} {} {}", lark.json(schema.json.clone()), literal(&format!("}}{after}")))
    })
}

/// `None` if Python's keywords cannot express the schema. The call is then written as JSON, which is read too.
fn named(lark: &mut Lark, format: &CallFormat, name: &str, schema: &Schema) -> Option<String> {
    let [before, after] = format.around;
    let arguments = match format.notation {
        Notation::Json => None,
        Notation::Python => Some(literals::arguments(lark, format.notation, schema)?),
        notation => literals::arguments(lark, notation, schema),
    };
    let arguments = arguments.unwrap_or_else(|| lark.json(schema.json.clone()));
    let head = if format.reads_named {
        let id = format!("({} /[a-zA-Z0-9]{{9}}/)?", literal(CALL_ID));
        lark.terminal(&format!("{} {id} {}", literal(name), literal(ARGS)))
    } else {
        literal(&format!("{before}{name}{}", format.after_name))
    };
    Some(format!("{head} {arguments} {}", literal(after)))
}

fn tagged(lark: &mut Lark, format: &CallFormat, name: &str, schema: &Schema) -> Option<String> {
    let (parameters, [before, after]) = (tagged_parameters(lark, format.tags, schema)?, format.around);
    let end = format.tags.end;
    Some(match format.tags.name {
        Some([open, close]) => {
            let (head, tail) = (format!("{before}{open}{name}{close}\n"), format!("{end}{after}"));
            format!("{} {parameters} {}", literal(&head), literal(&tail))
        }
        None => format!("{} {LINE_BREAK} {parameters} {}", literal(name), literal(end)),
    })
}

fn whole_call(name: &str, schema: &Schema) -> Value {
    let mut parameters = schema.json.clone();
    let definitions = parameters.as_object_mut().and_then(|keywords| keywords.shift_remove("$defs"));
    json!({
        "type": "object",
        "properties": {"name": {"const": name}, "parameters": parameters},
        "required": ["name", "parameters"],
        "additionalProperties": false,
        "$defs": definitions.unwrap_or(json!({})),
    })
}

/// `None` if tags cannot express the schema. The call is then written as JSON, which is read too.
fn tagged_parameters(lark: &mut Lark, tags: &Tags, schema: &Schema) -> Option<String> {
    let keywords = schema.json.as_object()?;
    let properties: Vec<_> = schema.json["properties"].as_object().into_iter().flatten().collect();
    let known = ["type", "properties", "required", "additionalProperties", "$defs"];
    let expressible = keywords.keys().all(|keyword| known.contains(&keyword.as_str()))
        && schema.json["additionalProperties"] == false
        && required(&schema.json).all(|name| schema.json["properties"].get(name).is_some())
        && properties.iter().all(|(name, value)| {
            let ends_early = name.contains(tags.key[1]) || name.contains('\n');
            **value != false && name.len() < 256 && name.trim() == *name && !ends_early
        })
        && properties.len() * schema.json["$defs"].to_string().len() <= MAX_COPIED_BYTES;

    let parameter = |(name, value): (&String, &Value)| {
        let Tags { key: [open, close], value: [start, end], padded, .. } = *tags;
        let (key, end, gap) = match padded {
            true => (literal(&format!("{open}{name}{close}\n")), literal(&format!("\n{end}\n")), ""),
            false => {
                let key = literal(&format!("{open}{name}{close}"));
                (format!("{key} {LINE_BREAK} {}", literal(start)), literal(end), LINE_BREAK)
            }
        };
        let value = match plain_text(value, &schema.json, tags.value_ends) {
            Some(text) => lark.terminal(&format!("({text}) {end}")),
            None => format!("{} {end}", lark.json(schema.part(value))),
        };
        let optional = if required(&schema.json).any(|required| required == name) { "" } else { "?" };
        format!("({key} {value} {gap}){optional}")
    };
    expressible.then(|| properties.into_iter().map(parameter).collect::<Vec<_>>().join(" "))
}
