//! The grammar of tool calls, spelled as each model's template spells them.

use serde_json::{Value, json};
use tengen_prompt::CallPlan;
use tengen_prompt::formats::{
    ARGS, CALL_ID, CallBody, CallFormat, FUNCTION, FUNCTION_END, PARAMETER, PARAMETER_END, VALUE_ENDS,
};

use super::analysis::required;
use super::lark::{ANYTHING, Lark, literal};
use super::references::resolve;
use super::{Kinds, Schema};

/// The calls that follow the first one's opener.
pub(super) fn calls(lark: &mut Lark, plan: &CallPlan, schemas: &[Schema]) -> String {
    let (format, functions) = (plan.format, plan.functions.iter().zip(schemas));
    let options: Vec<_> =
        functions.map(|(function, schema)| call(lark, format, &function.name, schema)).collect();
    let call = lark.rule(&options.join(" | "));
    let [before, after] =
        format.list.map(|[start, end]| [format!("/{start}/"), literal(end)]).unwrap_or_default();
    let more = if plan.several { format!("({} {call})*", literal(format.separator)) } else { String::new() };
    lark.rule(&format!("{before} {call} {more} {after}"))
}

fn call(lark: &mut Lark, format: &CallFormat, name: &str, schema: &Schema) -> String {
    let [before, after] = format.around;
    let tagged = (format.body == CallBody::Tagged).then(|| tagged_parameters(lark, schema)).flatten();
    let (head, tail) = match format.body {
        _ if tagged.is_some() => {
            (literal(&format!("{before}{FUNCTION}{name}>\n")), format!("{FUNCTION_END}{after}"))
        }
        CallBody::Json | CallBody::Tagged => (
            literal(&format!("{before}{{\"name\": {}, \"arguments\": ", Value::from(name))),
            format!("}}{after}"),
        ),
        CallBody::Named => {
            let id = format!("({} /[a-zA-Z0-9]{{9}}/)?", literal(CALL_ID));
            (lark.terminal(&format!("{} {id} {}", literal(name), literal(ARGS))), String::new())
        }
        // With no marker before it, a call must be cut into the same lexemes as an answer in JSON.
        CallBody::BareJson => return lark.json(whole_call(name, schema)),
    };
    let arguments = tagged.unwrap_or_else(|| lark.json(schema.json.clone()));
    format!("{head} {arguments} {}", literal(&tail))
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
fn tagged_parameters(lark: &mut Lark, schema: &Schema) -> Option<String> {
    /// Each parameter is compiled with its own copy of the definitions that it uses.
    const MAX_COPIED_BYTES: usize = 4 << 20;
    let keywords = schema.json.as_object()?;
    let properties: Vec<_> = schema.json["properties"].as_object().into_iter().flatten().collect();
    let known = ["type", "properties", "required", "additionalProperties", "$defs"];
    let expressible = keywords.keys().all(|keyword| known.contains(&keyword.as_str()))
        && schema.json["additionalProperties"] == false
        && required(&schema.json).all(|name| schema.json["properties"].get(name).is_some())
        && properties.iter().all(|(name, value)| {
            **value != false && name.len() < 256 && name.trim() == *name && !name.contains(['>', '\n'])
        })
        && properties.len() * schema.json["$defs"].to_string().len() <= MAX_COPIED_BYTES;

    let parameter = |(name, value): (&String, &Value)| {
        let end = literal(&format!("\n{PARAMETER_END}\n"));
        let value = match plain_text(value, &schema.json) {
            Some(text) => lark.terminal(&format!("({text}) {end}")),
            None => format!("{} {end}", lark.json(schema.part(value))),
        };
        let optional = if required(&schema.json).any(|required| required == name) { "" } else { "?" };
        format!("({} {value}){optional}", literal(&format!("{PARAMETER}{name}>\n")))
    };
    expressible.then(|| properties.into_iter().map(parameter).collect::<Vec<_>>().join(" "))
}

/// A terminal for the strings of a rewritten schema as Qwen3-Coder writes them, without quotes.
/// `None` if the schema allows more than strings and null, or asks more of a string than its length.
pub(crate) fn plain_text(schema: &Value, root: &Value) -> Option<String> {
    let nullable = match Kinds::of(schema, root) {
        Kinds::STRING => false,
        kinds if kinds == Kinds::STRING.or(Kinds::NULL) => true,
        _ => return None,
    };
    let keywords = unwrapped(schema, root).as_object()?;
    let has_only = |allowed: &[&str]| keywords.keys().all(|keyword| allowed.contains(&keyword.as_str()));
    let listed = keywords.get("const").map(std::slice::from_ref);
    if let Some(values) = listed.or(keywords.get("enum").and_then(Value::as_array).map(Vec::as_slice)) {
        let texts: Vec<&str> =
            values.iter().filter_map(Value::as_str).chain(nullable.then_some("null")).collect();
        let plain = has_only(&["type", if listed.is_some() { "const" } else { "enum" }])
            && texts.iter().all(|text| !text.is_empty() && !VALUE_ENDS.iter().any(|end| text.contains(end)));
        return plain.then(|| texts.into_iter().map(literal).collect::<Vec<_>>().join(" | "));
    }
    let bound = |keyword| keywords.get(keyword).map(Value::to_string);
    let (least, most) = (bound("minLength").unwrap_or("0".into()), bound("maxLength").unwrap_or_default());
    let ends = VALUE_ENDS.map(literal).join(" | ");
    has_only(&["type", "minLength", "maxLength"])
        .then(|| format!("/(?s:.{{{least},{most}}})/ & ~({ANYTHING} ({ends}) {ANYTHING})"))
}

/// Looks through references, and through the `anyOf` that makes a schema nullable.
fn unwrapped<'a>(schema: &'a Value, root: &'a Value) -> &'a Value {
    let inner = |schema: &&'a Value| {
        let (keyword, value) = schema.as_object().filter(|keywords| keywords.len() == 1)?.iter().next()?;
        match (keyword.as_str(), value.as_array().map(Vec::as_slice)) {
            ("$ref", _) => resolve(value.as_str()?, root),
            ("anyOf", Some([text, null])) if null["type"] == "null" => Some(text),
            _ => None,
        }
    };
    std::iter::successors(Some(schema), inner).take(8).last().unwrap_or(schema)
}
