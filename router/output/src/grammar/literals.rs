//! The grammar of arguments in Python's notation or in Gemma's. A part of a schema that the notation cannot
//! express is written as JSON, which is read too.

use std::collections::HashMap;

use serde_json::{Map, Value};
use tengen_prompt::formats::{GEMMA_QUOTE, Notation};

use super::Schema;
use super::analysis::required;
use super::keywords::list;
use super::lark::{Lark, literal};
use super::schema::MAX_COPIED_BYTES;
use super::strings::{bare_string, length};

/// An object with more properties is written as JSON.
const MAX_PROPERTIES: usize = 256;
const COMMA: &str = "/, ?/";
/// The characters that a key without quotes cannot have.
pub(crate) const NOT_IN_KEYS: &str = "\n,:=(){}[]<>\"'";
/// A character of a key that the schema does not name.
const IN_KEY: &str = r#"[^\s\x00-\x1F,:=(){}\[\]<>"']"#;
const TYPES: [&str; 6] = ["string", "number", "boolean", "null", "array", "object"];
const NUMERIC: [&str; 5] = ["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"];
const STRING: [&str; 4] = ["minLength", "maxLength", "pattern", "format"];
const OTHER: [&str; 7] =
    ["type", "items", "minItems", "maxItems", "properties", "required", "additionalProperties"];

/// The arguments with their brackets, or `None` if only JSON can express them.
pub(super) fn arguments(lark: &mut Lark, notation: Notation, schema: &Schema) -> Option<String> {
    let mut writer = Writer {
        lark,
        schema,
        python: notation == Notation::Python,
        rules: HashMap::new(),
        pending: Vec::new(),
        copied: 0,
    };
    let root = keywords(&schema.json).filter(is_plain)?;
    let arguments = writer.object(&root, true)?;
    while let Some((rule, part)) = writer.pending.pop() {
        let body = writer.native(&part).unwrap_or_else(|| writer.json(&part));
        writer.lark.fill(&rule, &body);
    }
    (writer.copied <= MAX_COPIED_BYTES).then_some(arguments)
}

struct Writer<'a> {
    lark: &'a mut Lark,
    schema: &'a Schema,
    python: bool,
    /// The rule of each subschema, by its text. This shares equal ones, and ends recursion.
    rules: HashMap<String, String>,
    /// Rules that have a name and no body yet.
    pending: Vec<(String, Value)>,
    /// The bytes of the parts that are written as JSON.
    copied: usize,
}

impl Writer<'_> {
    fn value(&mut self, schema: &Value) -> String {
        let rule = self.rules.entry(schema.to_string()).or_insert_with(|| {
            let rule = self.lark.reserve();
            self.pending.push((rule.clone(), schema.clone()));
            rule
        });
        rule.clone()
    }

    fn json(&mut self, part: &Value) -> String {
        if self.copied > MAX_COPIED_BYTES {
            // The grammar will not be used, and only has to be well formed.
            return literal("null");
        }
        let part = self.schema.part(part);
        self.copied += part.to_string().len();
        self.lark.json(part)
    }

    fn native(&mut self, schema: &Value) -> Option<String> {
        let own = keywords(schema)?;
        let alone = |keyword: &str| {
            own.as_object()?.get(keyword).filter(|_| own.as_object().map(Map::len) == Some(1))
        };
        let options = if alone("$ref").is_some() {
            vec![self.value(self.schema.definition(schema)?.1)]
        } else if let Some(branches) =
            alone("anyOf").or(alone("allOf").filter(|parts| list(parts).len() == 1))
        {
            list(branches)
                .iter()
                .filter(|branch| **branch != false)
                .map(|branch| self.value(branch))
                .collect()
        } else if is_plain(&own) {
            let listed = type_names(&own);
            let types = if listed.is_empty() { TYPES.into() } else { listed };
            let typed = |name: &str| {
                self.typed(name, &own).unwrap_or_else(|| {
                    let mut part = own.clone();
                    part["type"] = name.into();
                    self.json(&part)
                })
            };
            types.into_iter().map(typed).collect()
        } else {
            constants(&own)?.iter().map(|value| self.constant(value)).collect()
        };
        (!options.is_empty()).then(|| options.join(" | "))
    }

    fn typed(&mut self, name: &str, schema: &Value) -> Option<String> {
        let mut as_json = |kept: &[&str]| {
            let kept = kept.iter().filter_map(|keyword| Some((*keyword, schema.get(keyword)?.clone())));
            self.lark.json(kept.chain([("type", name.into())]).collect())
        };
        match name {
            "null" => Some(self.constant(&Value::Null)),
            "boolean" => Some([true, false].map(|flag| self.constant(&flag.into())).join(" | ")),
            "array" => self.array(schema),
            "object" => self.object(schema, false),
            "string" if self.python => {
                let json = as_json(&STRING);
                // Without a backslash, what stands between the quotes is the string.
                let inside = match length(schema) {
                    Some(length) => Some(format!(r#"/([^'\\\x00-\x1F]|\\['"\\nrt]){length}/"#)),
                    None => bare_string(schema, &["'", "\\", "\n"]),
                };
                let quoted = inside.map(|inside| self.lark.terminal(&format!(r#""'" ({inside}) "'""#)));
                Some(quoted.into_iter().chain([json]).collect::<Vec<_>>().join(" | "))
            }
            "string" => Some(match bare_string(schema, &[GEMMA_QUOTE]) {
                Some(text) => self.lark.terminal(&format!("{0} ({text}) {0}", literal(GEMMA_QUOTE))),
                None => as_json(&STRING),
            }),
            _ => Some(as_json(&NUMERIC)),
        }
    }

    fn constant(&self, value: &Value) -> String {
        match value {
            Value::Null => r#"("null" | "None")"#.into(),
            Value::Bool(true) if self.python => r#"("True" | "true")"#.into(),
            Value::Bool(false) if self.python => r#"("False" | "false")"#.into(),
            Value::String(text) => self.quoted(text, ""),
            other => literal(&other.to_string()),
        }
    }

    /// The ways to write a string, with `after` in the same lexeme.
    fn quoted(&self, text: &str, after: &str) -> String {
        let json = literal(&format!("{}{after}", Value::from(text)));
        if self.python && !text.contains(['\'', '\\', '\n']) {
            format!("({} | {json})", literal(&format!("'{text}'{after}")))
        } else if !self.python && !text.contains(GEMMA_QUOTE) {
            literal(&format!("{GEMMA_QUOTE}{text}{GEMMA_QUOTE}{after}"))
        } else {
            json
        }
    }

    fn array(&mut self, schema: &Value) -> Option<String> {
        let items = schema.get("items").unwrap_or(&Value::Bool(true));
        let (least, most) = (schema["minItems"].as_u64().unwrap_or(0), schema["maxItems"].as_u64());
        if items.is_array() || *items == false || most.is_some_and(|most| most < least.max(1)) {
            return None;
        }
        let item = self.value(items);
        let more = match most {
            Some(1) => String::new(),
            _ => {
                let most = most.map(|most| (most - 1).to_string()).unwrap_or_default();
                format!("({COMMA} {item}){{{},{most}}}", least.saturating_sub(1))
            }
        };
        Some(format!(r#""[" ({item} {more}){} "]""#, if least == 0 { "?" } else { "" }))
    }

    /// `outermost` is for the arguments themselves, which Python writes as `(name=value)`.
    fn object(&mut self, schema: &Value, outermost: bool) -> Option<String> {
        let properties = schema["properties"].as_object().into_iter().flatten();
        let listed: Vec<(&String, &Value)> = properties.filter(|(_, value)| **value != false).collect();
        let others = schema.get("additionalProperties").unwrap_or(&Value::Bool(true));
        let as_call = self.python && outermost;
        let is_bare = |name: &str| {
            (1..256).contains(&name.len())
                && name.trim() == name
                && !name.contains(|c| NOT_IN_KEYS.contains(c))
        };
        let expressible = listed.len() <= MAX_PROPERTIES
            && required(schema).all(|name| listed.iter().any(|(listed, _)| *listed == name))
            && (!as_call || listed.iter().all(|(name, _)| is_bare(name)))
            && (*others == false || outermost || !self.python);
        if !expressible {
            return None;
        }

        let colon = if as_call { "=" } else { ":" };
        let mut members = Vec::new();
        for (name, value) in listed {
            let key = match as_call || (!self.python && is_bare(name)) {
                true => literal(&format!("{name}{colon}")),
                false => format!(r#"{} " "?"#, self.quoted(name, colon)),
            };
            let member = format!("{key} {}", self.value(value));
            members.push((name.to_lowercase(), member, required(schema).any(|required| required == name)));
        }
        let extra = (*others != false).then(|| {
            let names = schema["properties"].as_object().into_iter().flat_map(Map::keys);
            let taken: String = names.map(|name| format!(" & ~{}", literal(name))).collect();
            let key =
                self.lark.terminal(&format!("(/{IN_KEY}( ?{IN_KEY}){{0,63}}/{taken}) {}", literal(colon)));
            format!("{key} {}", self.value(others))
        });
        let mut orders = vec![self.sequence(&members, extra.as_deref())];
        // Gemma's template sorts properties, in tools and in calls, so the model knows that order best.
        if !self.python && !members.is_sorted_by_key(|(name, ..)| name) {
            members.sort();
            orders.push(self.sequence(&members, extra.as_deref()));
        }
        let [open, close] = if as_call { ["(", ")"] } else { ["{", "}"] }.map(literal);
        let optional = if members.iter().any(|(.., required)| *required) { "" } else { "?" };
        let orders: Vec<String> = orders.into_iter().flatten().collect();
        let inside =
            if orders.is_empty() { String::new() } else { format!("({}){optional}", orders.join(" | ")) };
        Some(format!("{open} {inside} {close}"))
    }

    /// One member or more, in this order and with commas between them, and then any number of `extra`.
    fn sequence(&mut self, members: &[(String, String, bool)], extra: Option<&str>) -> Option<String> {
        // The grammar of all members so far, given that at least one was written.
        let (mut some, mut may_be_first) = (None::<String>, true);
        for (_, member, required) in members {
            let after =
                some.map(|some| format!("{some} ({COMMA} {member}){}", if *required { "" } else { "?" }));
            let options: Vec<_> = after.into_iter().chain(may_be_first.then(|| member.clone())).collect();
            some = Some(self.lark.rule(&options.join(" | ")));
            may_be_first &= !required;
        }
        let Some(extra) = extra else { return some };
        let first: Vec<_> = some.into_iter().chain(may_be_first.then(|| extra.to_owned())).collect();
        Some(format!("({}) ({COMMA} {extra})*", first.join(" | ")))
    }
}

/// A schema's keywords, without its definitions. `None` if it allows nothing.
fn keywords(schema: &Value) -> Option<Value> {
    let own = schema.as_object().into_iter().flatten().filter(|(keyword, _)| *keyword != "$defs");
    (*schema != false).then(|| own.map(|(keyword, value)| (keyword.clone(), value.clone())).collect())
}

/// Whether each keyword says something of one type alone.
fn is_plain(schema: &Value) -> bool {
    let mut keywords = schema.as_object().into_iter().flat_map(Map::keys);
    keywords
        .all(|keyword| [&OTHER[..], &STRING, &NUMERIC].iter().any(|known| known.contains(&keyword.as_str())))
}

fn type_names(schema: &Value) -> Vec<&str> {
    list(&schema["type"]).iter().chain([&schema["type"]]).filter_map(Value::as_str).collect()
}

/// The values of a schema that only lists scalars, and perhaps their type.
fn constants(schema: &Value) -> Option<Vec<Value>> {
    let values = schema.get("const").map_or(list(&schema["enum"]), std::slice::from_ref);
    let types = type_names(schema);
    let fits = |value: &&Value| {
        let names: &[&str] = match value {
            Value::Null => &["null"],
            Value::Bool(_) => &["boolean"],
            Value::String(_) => &["string"],
            Value::Number(number) if number.is_f64() => &["number"],
            _ => &["number", "integer"],
        };
        types.is_empty() || names.iter().any(|name| types.contains(name))
    };
    let only_lists = schema.as_object()?.len() == 1 + usize::from(!types.is_empty());
    let scalars = values.iter().all(|value| !value.is_array() && !value.is_object());
    (only_lists && scalars).then(|| values.iter().filter(fits).cloned().collect())
}
