//! The grammar of tool calls, spelled as each model's template spells them.

use serde_json::Value;
use tengen_prompt::CallPlan;
use tengen_prompt::formats::{ARGS, CALL_ID, CallBody, CallFormat, Notation, Tags};

use super::analysis::required;
use super::lark::{ANYTHING, Lark, MAX_UNORDERED, Member, any_of, literal};
use super::schema::MAX_COPIED_BYTES;
use super::strings::{is_free_text, plain_text, without};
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
        CallBody::BareJson => return literals::json(lark, &schema.in_call(name)),
        CallBody::Tagged => tagged(lark, format, name, schema),
        CallBody::Named => named(lark, format, name, schema),
        CallBody::Json => None,
    };
    own.unwrap_or_else(|| {
        let head = literal(&format!("{before}{{\"name\": {}, \"arguments\": ", Value::from(name)));
        format!("{head} {} {}", literals::json(lark, schema), literal(&format!("}}{after}")))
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
    let arguments = arguments.unwrap_or_else(|| literals::json(lark, schema));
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

/// `None` if tags cannot express the schema. The call is then written as JSON, which is read too.
fn tagged_parameters(lark: &mut Lark, tags: &Tags, schema: &Schema) -> Option<String> {
    let keywords = schema.json.as_object()?;
    let properties: Vec<_> = schema.json["properties"].as_object().into_iter().flatten().collect();
    let allowed = |name: &str| schema.json["properties"].get(name).is_some_and(|value| *value != false);
    let known = ["type", "properties", "required", "additionalProperties", "$defs"];
    let takes_others = schema.json["additionalProperties"] != false;
    let expressible = keywords.keys().all(|keyword| known.contains(&keyword.as_str()))
        && !schema.json["additionalProperties"].is_object()
        && properties.len() <= MAX_UNORDERED
        && required(&schema.json).all(allowed)
        && properties.iter().all(|(name, _)| {
            let ends_early = name.contains(tags.key[1]) || name.contains('\n');
            name.len() < 256 && name.trim() == *name && !ends_early
        })
        && properties.len() * schema.json["$defs"].to_string().len() <= MAX_COPIED_BYTES;
    if !expressible {
        return None;
    }

    let Tags { key: [open, close], value: [start, end], padded, .. } = *tags;
    let (close, start, end, ends) = match padded {
        true => {
            (format!("{close}\n"), String::new(), literal(&format!("\n{end}\n")), vec![format!("\n{end}\n<")])
        }
        false => (
            close.into(),
            format!("{LINE_BREAK} {}", literal(start)),
            format!("{} {LINE_BREAK}", literal(end)),
            vec![format!("{end}<"), format!("{end}\n<")],
        ),
    };
    // A text's lexeme ends at the first closing tag that has another tag after it, since the lexer cannot look further.
    // If that tag does not go on with the call, a text without bounds goes on in another lexeme.
    let ends: Vec<&str> = ends.iter().map(String::as_str).collect();
    let text_value = |lark: &mut Lark, text: &str| lark.terminal(&without(&format!("({text}) {end}"), &ends));
    let free_text = {
        let closing = format!("{}\n", tags.value[1]);
        let elsewhere = any_of(&[open, tags.end, &format!("{closing}<")]);
        let closed = without(&format!("{ANYTHING} {end} | {}", literal(&closing)), &ends);
        let more = lark.terminal(&format!(r#"({closed}) & ("<" {ANYTHING}) & ~({elsewhere} {ANYTHING})"#));
        format!("{} {more}*", text_value(lark, ANYTHING))
    };
    let parameter = |(name, value): &(&String, &Value)| {
        let value = match plain_text(value, &schema.json, tags) {
            Some(_) if is_free_text(value, &schema.json) => free_text.clone(),
            Some(text) => text_value(lark, &text),
            None => format!("{} {end}", literals::json_part(lark, schema, value)),
        };
        let grammar = format!("{} {start} {value}", literal(&format!("{open}{name}{close}")));
        Member { grammar, required: required(&schema.json).any(|required| required == *name) }
    };
    let members: Vec<_> = properties.iter().filter(|(_, value)| **value != false).map(parameter).collect();
    let extra = takes_others.then(|| {
        let key = format!("{} {} {}", literal(open), literals::other_key(&schema.json), literal(&close));
        format!("{} {start} {free_text}", lark.terminal(&key))
    });
    let optional = if members.iter().any(|member| member.required) { "" } else { "?" };
    Some(
        lark.members(&members, extra.as_deref(), "")
            .map(|some| format!("({some}){optional}"))
            .unwrap_or_default(),
    )
}
