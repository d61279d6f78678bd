//! The grammar of values in Python's notation, in Gemma's, or in JSON with optional properties in any order. A part
//! of a schema that this cannot express is left to the compiler's own JSON, which is read too.

use std::collections::HashMap;

use serde_json::{Map, Value};
use tengen_prompt::formats::{GEMMA_QUOTE, Notation};

use super::analysis::{combined_with, required};
use super::exponents::scientific;
use super::keywords::{children, list};
use super::lark::{Lark, MAX_UNORDERED, Member, WHITESPACE, literal};
use super::schema::{MAX_COPIED_BYTES, subschemas};
use super::strings::{bare_string, length};
use super::{Kinds, Schema};

/// Past these sizes of a schema and of the grammar, JSON is all the compiler's own, which compiles quicker.
const MAX_SUBSCHEMAS: usize = 1_000;
const MAX_RULES: usize = 8_000;
/// A key in JSON that the schema does not name. With `\u`, it could spell one that the schema does.
const JSON_KEY: &str = r#"/"([^"\\\x00-\x1F]|\\["\\bfnrt])*"/"#;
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
    let root = keywords(&schema.json).filter(is_plain)?;
    Writer::new(lark, notation, schema).write(|writer| writer.object(&root, true))
}

pub(super) fn json(lark: &mut Lark, schema: &Schema) -> String {
    json_part(lark, schema, &schema.json)
}

/// The compiler's own JSON has properties in the order listed, so a model that writes an optional one late could
/// never write those before it. It also has no exponents in numbers with bounds.
pub(super) fn json_part(lark: &mut Lark, schema: &Schema, part: &Value) -> String {
    let whole = schema.part(part);
    let mut all: Vec<&Value> = children(&whole["$defs"]).chain([&whole]).collect();
    let mut visited = 0;
    while let Some(next) = all.get(visited).filter(|_| all.len() <= MAX_SUBSCHEMAS) {
        all.extend(subschemas(next).into_iter().map(|(_, inner)| inner));
        visited += 1;
    }
    let has_choice = |object: &&Value| {
        let listed = children(&object["properties"]).count();
        listed > required(object).count() && (listed > 1 || object["additionalProperties"] != false)
    };
    let is_needed = visited == all.len()
        && lark.size() < MAX_RULES
        && all.iter().any(|part| has_choice(part) || scientific(part).is_some());
    let own =
        is_needed.then(|| Writer::new(lark, Notation::Json, schema).write(|writer| Some(writer.value(part))));
    own.flatten().unwrap_or_else(|| lark.json(whole))
}

/// A terminal for a key without quotes that is none of the schema's `properties`.
pub(super) fn other_key(schema: &Value) -> String {
    let names = schema["properties"].as_object().into_iter().flat_map(Map::keys);
    let taken: String = names.map(|name| format!(" & ~{}", literal(name))).collect();
    format!("(/{IN_KEY}( ?{IN_KEY}){{0,63}}/{taken})")
}

struct Writer<'a> {
    lark: &'a mut Lark,
    schema: &'a Schema,
    notation: Notation,
    /// What may stand between two tokens, and between two members.
    space: String,
    comma: String,
    /// The rule of each subschema, by its text. This shares equal ones, and ends recursion.
    rules: HashMap<String, String>,
    /// Rules that have a name and no body yet.
    pending: Vec<(String, Value)>,
    /// The bytes of the parts that are written as JSON.
    copied: usize,
}

impl<'a> Writer<'a> {
    fn new(lark: &'a mut Lark, notation: Notation, schema: &'a Schema) -> Self {
        // JSON is cut into the compiler's own lexemes, since the two may be alternatives.
        let space = if notation == Notation::Json { format!("/{WHITESPACE}/?") } else { String::new() };
        let comma =
            if notation == Notation::Json { format!(r#"{space} "," {space}"#) } else { "/, ?/".into() };
        Self { lark, schema, notation, space, comma, rules: HashMap::new(), pending: Vec::new(), copied: 0 }
    }

    fn write(mut self, start: impl FnOnce(&mut Self) -> Option<String>) -> Option<String> {
        let start = start(&mut self);
        while let Some((rule, part)) = self.pending.pop() {
            let body = self.native(&part).unwrap_or_else(|| self.json(&part));
            self.lark.fill(&rule, &body);
        }
        start.filter(|_| self.copied <= MAX_COPIED_BYTES)
    }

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
        let is_leaf = || !Kinds::of(schema, &self.schema.json).overlaps(Kinds::CONTAINERS);
        if self.notation == Notation::Json
            && (is_leaf() || (subschemas(&own).is_empty() && own["$ref"].is_null()))
            && combined_with(schema, &self.schema.json).all(|part| scientific(part).is_none())
        {
            return None;
        }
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
        } else if self.notation == Notation::Json {
            return None;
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
            "array" => self.array(schema),
            "object" => self.object(schema, false),
            "number" => Some(
                [as_json(&NUMERIC)].into_iter().chain(scientific(schema)).collect::<Vec<_>>().join(" | "),
            ),
            _ if self.notation == Notation::Json => Some(as_json(&[&STRING[..], &NUMERIC].concat())),
            "null" => Some(self.constant(&Value::Null)),
            "boolean" => Some([true, false].map(|flag| self.constant(&flag.into())).join(" | ")),
            "string" if self.notation == Notation::Python => {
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
        let python = self.notation == Notation::Python;
        match value {
            Value::Null => r#"("null" | "None")"#.into(),
            Value::Bool(true) if python => r#"("True" | "true")"#.into(),
            Value::Bool(false) if python => r#"("False" | "false")"#.into(),
            Value::String(text) => self.quoted(text, ""),
            other => literal(&other.to_string()),
        }
    }

    /// The ways to write a string, with `after` in the same lexeme.
    fn quoted(&self, text: &str, after: &str) -> String {
        let json = literal(&format!("{}{after}", Value::from(text)));
        if self.notation == Notation::Python && !text.contains(['\'', '\\', '\n']) {
            format!("({} | {json})", literal(&format!("'{text}'{after}")))
        } else if self.notation == Notation::Gemma && !text.contains(GEMMA_QUOTE) {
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
                format!("({} {item}){{{},{most}}}", self.comma, least.saturating_sub(1))
            }
        };
        Some(format!(r#""[" ({0} {item} {more}){1} {0} "]""#, self.space, if least == 0 { "?" } else { "" }))
    }

    /// `outermost` is for the arguments themselves, which Python writes as `(name=value)`.
    fn object(&mut self, schema: &Value, outermost: bool) -> Option<String> {
        let properties = schema["properties"].as_object().into_iter().flatten();
        let listed: Vec<(&String, &Value)> = properties.filter(|(_, value)| **value != false).collect();
        let others = schema.get("additionalProperties").unwrap_or(&Value::Bool(true));
        let as_call = self.notation == Notation::Python && outermost;
        let is_bare = |name: &str| {
            (1..256).contains(&name.len())
                && name.trim() == name
                && !name.contains(|c| NOT_IN_KEYS.contains(c))
        };
        let expressible = listed.len() <= MAX_UNORDERED
            && required(schema).all(|name| listed.iter().any(|(listed, _)| *listed == name))
            && (!as_call || listed.iter().all(|(name, _)| is_bare(name)))
            && (*others == false || outermost || self.notation != Notation::Python);
        if !expressible {
            return None;
        }

        let colon = if as_call { "=" } else { ":" };
        let json_key = |key: &str, space: &str| format!(r#"{key} {space} ":" {space}"#);
        let mut members = Vec::new();
        for (name, value) in listed {
            let key = match self.notation {
                Notation::Json => json_key(&self.quoted(name, ""), &self.space),
                _ if as_call || (self.notation == Notation::Gemma && is_bare(name)) => {
                    literal(&format!("{name}{colon}"))
                }
                _ => format!(r#"{} " "?"#, self.quoted(name, colon)),
            };
            let grammar = format!("{key} {}", self.value(value));
            let required = required(schema).any(|required| required == name);
            members.push((name.to_lowercase(), Member { grammar, required }));
        }
        let extra = (*others != false).then(|| {
            let key = if self.notation == Notation::Json {
                let names = schema["properties"].as_object().into_iter().flat_map(Map::keys);
                let taken: String = names.map(|name| format!(" & ~{}", self.quoted(name, ""))).collect();
                json_key(&self.lark.terminal(&format!("{JSON_KEY}{taken}")), &self.space)
            } else {
                self.lark.terminal(&format!("{} {}", other_key(schema), literal(colon)))
            };
            format!("{key} {}", self.value(others))
        });
        let mut orders = vec![members.clone()];
        // Gemma's template sorts properties, in tools and in calls, so the model knows that order best.
        if self.notation == Notation::Gemma && !members.is_sorted_by_key(|(name, _)| name) {
            members.sort_by(|a, b| a.0.cmp(&b.0));
            orders.push(members);
        }
        let sequence = |order: Vec<(String, Member)>| {
            let members: Vec<_> = order.into_iter().map(|(_, member)| member).collect();
            self.lark.members(&members, extra.as_deref(), &self.comma)
        };
        let orders: Vec<String> = orders.into_iter().filter_map(sequence).collect();
        let [open, close] = if as_call { ["(", ")"] } else { ["{", "}"] }.map(literal);
        let (space, optional) = (&self.space, if required(schema).next().is_some() { "" } else { "?" });
        let inside = if orders.is_empty() {
            String::new()
        } else {
            format!("({space} ({})){optional}", orders.join(" | "))
        };
        Some(format!("{open} {inside} {space} {close}"))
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
