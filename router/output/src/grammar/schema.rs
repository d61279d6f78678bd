//! A JSON Schema as it is enforced.

use std::collections::HashSet;

use serde_json::{Map, Value, json};
use tengen_prompt::excerpt;

use super::Kinds;
use super::analysis::can_end;
use super::references::{DEFINITIONS, pointer_step};
use super::rewriter::{Leniency, Rewritten, rewrite};

const MAX_BYTES: usize = 1 << 20;
/// The most bytes in all parts of a schema that are compiled alone, each with its own copy of the definitions.
pub(super) const MAX_COPIED_BYTES: usize = 4 << 20;

#[derive(Clone, Debug)]
pub(crate) struct Schema {
    /// Holds only keywords that constrain. Each reference is `#/$defs/N`.
    pub json: Value,
    /// Where the request has each definition.
    places: Vec<String>,
    pub is_strict: bool,
    /// Each keyword that is left out, and its place.
    pub unenforced: Vec<(String, String)>,
}

impl Schema {
    pub fn new(schema: &Value, leniency: Leniency) -> Result<Self, String> {
        let bytes = schema.to_string().len();
        if bytes > MAX_BYTES {
            return Err(format!("the schema takes {bytes} bytes; the limit is {MAX_BYTES}"));
        }
        let Rewritten { json, places, unenforced } = rewrite(schema, leniency)?;
        let schema = Self { json, places, is_strict: leniency == Leniency::Strict, unenforced };
        schema.refuse_endless().map(|()| schema)
    }

    pub fn any_object() -> Self {
        Self { json: json!({"type": "object"}), places: Vec::new(), is_strict: true, unenforced: Vec::new() }
    }

    /// The schema of a function's arguments, which are an object.
    pub fn arguments(parameters: &Value, leniency: Leniency) -> Result<Self, String> {
        let none = json!({"properties": {}});
        let is_blank = parameters.as_object().is_none_or(Map::is_empty);
        let mut schema = Self::new(if is_blank { &none } else { parameters }, leniency)?;
        // A call's own notation needs the properties at the top.
        let only_refers = |(keyword, _): (&String, _)| ["$ref", "$defs", "type"].contains(&keyword.as_str());
        if let Some((_, Value::Object(target))) = schema.definition(&schema.json)
            && schema.json.as_object().into_iter().flatten().all(only_refers)
        {
            let mut root = target.clone();
            root.insert("$defs".into(), schema.json["$defs"].take());
            schema.json = root.into();
        }
        let kinds = Kinds::of(&schema.json, &schema.json);
        let Some(keywords) = schema.json.as_object_mut().filter(|_| kinds.overlaps(Kinds::OBJECT)) else {
            return Err("`type` at #: must be \"object\", since arguments have names".into());
        };
        if kinds != Kinds::OBJECT {
            keywords.insert("type".into(), "object".into());
        }
        // An empty list of properties is how a function says that it takes nothing.
        let is_idle = |(keyword, value): (&String, &Value)| match keyword.as_str() {
            "properties" => *value == json!({}),
            _ => keyword == "type" || *value == json!([]),
        };
        if keywords.contains_key("properties") && keywords.iter().all(is_idle) {
            keywords.insert("additionalProperties".into(), false.into());
        }
        Ok(schema)
    }

    /// The schema of a whole call as JSON, with this one for its `parameters`.
    pub fn in_call(&self, name: &str) -> Self {
        let mut parameters = self.json.clone();
        let definitions = parameters.as_object_mut().and_then(|keywords| keywords.shift_remove("$defs"));
        let json = json!({
            "type": "object",
            "properties": {"name": {"const": name}, "parameters": parameters},
            "required": ["name", "parameters"],
            "additionalProperties": false,
            "$defs": definitions.unwrap_or(json!({})),
        });
        Self { json, places: self.places.clone(), ..Self::any_object() }
    }

    /// Stops enforcing a keyword of the subschema at `pointer`.
    pub fn leave_out(&mut self, pointer: &str, keyword: &str) {
        let place = self.place(pointer);
        let Some(Value::Object(keywords)) = self.json.pointer_mut(pointer) else { return };
        match (keyword, keywords.shift_remove(keyword)) {
            ("oneOf", Some(branches)) => _ = keywords.entry("anyOf").or_insert(branches),
            // It would now apply to the properties that the patterns matched.
            ("patternProperties", _) => _ = keywords.shift_remove("additionalProperties"),
            _ => {}
        }
        self.unenforced.push((keyword.into(), place));
    }

    /// Where the request has the subschema at `pointer`.
    pub fn place(&self, pointer: &str) -> String {
        let steps: Vec<String> = pointer.split('/').skip(1).map(|step| excerpt(step, 60)).collect();
        let definition = |number: &String| self.places.get(number.parse::<usize>().ok()?);
        let (start, steps) = match &steps[..] {
            [first, number, rest @ ..] if first == "$defs" => {
                (definition(number).map_or("#", String::as_str), rest)
            }
            all => ("#", all),
        };
        steps.iter().fold(start.into(), |place, step| format!("{place}/{step}"))
    }

    /// One of this schema's subschemas, with the definitions that it needs to stand alone.
    pub fn part(&self, part: &Value) -> Value {
        let mut part = if part.is_object() { part.clone() } else { json!({"allOf": [part]}) };
        let (mut needed, mut pending) = (Map::new(), vec![&part]);
        while let Some(schema) = pending.pop() {
            pending.extend(subschemas(schema).into_iter().map(|(_, subschema)| subschema));
            if let Some((number, definition)) = self.definition(schema)
                && !needed.contains_key(number)
            {
                needed.insert(number.to_owned(), definition.clone());
                pending.push(definition);
            }
        }
        part["$defs"] = needed.into();
        part
    }

    /// Each definition, with its number.
    pub fn definitions(&self) -> impl DoubleEndedIterator<Item = (usize, &Value)> {
        (0..self.places.len()).map(|number| (number, &self.json["$defs"][number.to_string()]))
    }

    /// The number of the definition that `schema` refers to, and that definition.
    pub fn definition<'a>(&'a self, schema: &'a Value) -> Option<(&'a str, &'a Value)> {
        let number = schema["$ref"].as_str()?.strip_prefix(DEFINITIONS)?;
        Some((number, &self.json["$defs"][number]))
    }

    fn refuse_endless(&self) -> Result<(), String> {
        let mut ending = HashSet::new();
        let mut left: Vec<_> = self.definitions().rev().collect();
        while let Some(&(first, _)) = left.first() {
            let before = left.len();
            left.retain(|(number, schema)| {
                !(can_end(schema, &ending) && ending.insert(format!("{DEFINITIONS}{number}")))
            });
            if left.len() == before {
                let place = &self.places[first];
                return Err(format!(
                    "`$ref` to {place}: every value would have to contain another, without end"
                ));
            }
        }
        Ok(())
    }
}

/// The schemas right inside a rewritten one, each with its path from there.
pub(super) fn subschemas(schema: &Value) -> Vec<(String, &Value)> {
    let mut found = Vec::new();
    for (keyword, value) in schema.as_object().into_iter().flatten() {
        match (keyword.as_str(), value) {
            ("properties" | "patternProperties", Value::Object(map)) => {
                found.extend(map.iter().map(|(name, inner)| (pointer_step(keyword, name), inner)));
            }
            ("allOf" | "anyOf" | "oneOf" | "prefixItems" | "items", Value::Array(list)) => {
                found.extend(list.iter().enumerate().map(|(at, inner)| (format!("{keyword}/{at}"), inner)));
            }
            ("items" | "additionalItems" | "additionalProperties", _) => found.push((keyword.clone(), value)),
            _ => {}
        }
    }
    found
}
