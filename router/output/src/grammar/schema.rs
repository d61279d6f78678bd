//! Rewrites a request's JSON Schema into one that the grammar compiler enforces in full, or says
//! which keyword stands in the way. Every value of the rewritten schema is valid under the original.

use std::collections::{HashMap, HashSet};

use serde_json::{Map, Value, json};
use tengen_prompt::excerpt;

use super::analysis::{Exclusion, Named, can_end, exclusion, named_properties, requires};
use super::keywords::{MAX_MEMBERS, list};
use super::references::resolve;
use super::{Kinds, keywords};

/// The most subschemas in one schema, and the most `$ref` targets among them.
const MAX_SUBSCHEMAS: usize = 10_000;
const MAX_DEFINITIONS: usize = 1_000;
const MAX_BYTES: usize = 1 << 20;
/// The most bytes in all parts of a schema that are compiled alone, each with its own copy of the definitions.
pub(super) const MAX_COPIED_BYTES: usize = 4 << 20;

const DEFINITIONS: &str = "#/$defs/";
const COMBINATORS: [&str; 4] = ["allOf", "anyOf", "oneOf", "$ref"];
/// Keywords that reach into objects and arrays.
const STRUCTURAL: [&str; 8] = [
    "properties",
    "patternProperties",
    "additionalProperties",
    "required",
    "minProperties",
    "items",
    "prefixItems",
    "enum",
];

/// Holds only keywords that constrain. Each reference is `#/$defs/N`.
#[derive(Clone, Debug)]
pub(crate) struct Schema {
    pub json: Value,
    /// Where the request has each definition.
    places: Vec<String>,
}

impl Schema {
    pub fn new(schema: &Value) -> Result<Self, String> {
        Self::rewrite(schema, false)
    }

    fn rewrite(schema: &Value, closes_bare_objects: bool) -> Result<Self, String> {
        let bytes = schema.to_string().len();
        if bytes > MAX_BYTES {
            return Err(format!("the schema takes {bytes} bytes; the limit is {MAX_BYTES}"));
        }
        let path = vec!["#".into()];
        let mut rewriter = Rewriter { root: schema, closes_bare_objects, path, ..Rewriter::default() };
        let mut json = rewriter.schema(schema, Scope::Alone)?;
        let mut definitions = Map::new();
        while let Some((place, target, scope)) = rewriter.targets.get(definitions.len()).cloned() {
            rewriter.path = vec![place];
            definitions.insert(definitions.len().to_string(), rewriter.schema(target, scope)?);
        }
        let places: Vec<String> = rewriter.targets.into_iter().map(|(place, ..)| place).collect();
        refuse_endless(&definitions, &places)?;
        if !definitions.is_empty() {
            json["$defs"] = definitions.into();
        }
        Ok(Self { json, places })
    }

    /// The schema of a function's arguments, which are an object with no properties but those it names.
    pub fn arguments(parameters: &Value) -> Result<Self, String> {
        let none = json!({});
        let parameters = if parameters.is_null() || *parameters == true { &none } else { parameters };
        let mut schema = Self::rewrite(parameters, true)?;
        let kinds = Kinds::of(&schema.json, &schema.json);
        let Some(keywords) = schema.json.as_object_mut().filter(|_| kinds.overlaps(Kinds::OBJECT)) else {
            return Err("`type` at #: must be \"object\", since arguments have names".into());
        };
        if kinds != Kinds::OBJECT {
            keywords.insert("type".into(), "object".into());
        }
        let empty = |value: &Value| *value == none || *value == json!([]);
        if keywords
            .iter()
            .all(|(keyword, value)| keyword == "type" || (keyword != "additionalProperties" && empty(value)))
        {
            keywords.insert("additionalProperties".into(), false.into());
        }
        Ok(schema)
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

    /// Each definition, with its place in the request's schema.
    pub fn definitions(&self) -> impl DoubleEndedIterator<Item = (&String, &Value)> {
        self.places.iter().enumerate().map(|(number, place)| (place, &self.json["$defs"][number.to_string()]))
    }

    /// The number of the definition that `schema` refers to, and that definition.
    pub fn definition<'a>(&'a self, schema: &'a Value) -> Option<(&'a str, &'a Value)> {
        let number = schema["$ref"].as_str()?.strip_prefix(DEFINITIONS)?;
        Some((number, &self.json["$defs"][number]))
    }
}

/// The schemas right inside a rewritten one, each with its path from there.
pub(super) fn subschemas(schema: &Value) -> Vec<(String, &Value)> {
    let mut found = Vec::new();
    for (keyword, value) in schema.as_object().into_iter().flatten() {
        match (keyword.as_str(), value) {
            ("properties" | "patternProperties", Value::Object(map)) => {
                found.extend(map.iter().map(|(name, inner)| (property_step(keyword, name), inner)));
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

fn property_step(keyword: &str, name: &str) -> String {
    format!("{keyword}/{}", excerpt(name, 60))
}

fn refuse_endless(definitions: &Map<String, Value>, places: &[String]) -> Result<(), String> {
    let mut ending = HashSet::new();
    let mut left: Vec<_> = definitions.iter().zip(places).rev().collect();
    while let Some(&(_, place)) = left.first() {
        let before = left.len();
        left.retain(|((number, schema), _)| {
            !(can_end(schema, &ending) && ending.insert(format!("{DEFINITIONS}{number}")))
        });
        if left.len() == before {
            return Err(format!("`$ref` to {place}: every value would have to contain another, without end"));
        }
    }
    Ok(())
}

/// Which other schemas apply to the same value as this one.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Scope {
    /// None, so it can be narrowed to what it describes: its type, and no properties but its own.
    Alone,
    /// Others do, but none of them describes this one's properties.
    Part,
    Shared,
}

#[derive(Default)]
struct Rewriter<'a> {
    root: &'a Value,
    /// An object that describes no properties gets none, as in a function's arguments.
    closes_bare_objects: bool,
    path: Vec<String>,
    /// What references lead to: its place, the schema, and its scope.
    targets: Vec<(String, &'a Value, Scope)>,
    numbers: HashMap<(&'a str, Scope), usize>,
    count: usize,
}

impl<'a> Rewriter<'a> {
    fn schema(&mut self, schema: &'a Value, scope: Scope) -> Result<Value, String> {
        self.count += 1;
        if self.count > MAX_SUBSCHEMAS {
            return Err(format!("the schema has more than {MAX_SUBSCHEMAS} subschemas"));
        }
        let keywords = match schema {
            Value::Bool(_) => return Ok(schema.clone()),
            Value::Object(keywords) => keywords,
            _ => {
                let found = excerpt(&schema.to_string(), 60);
                return Err(format!("{} must be a schema, not {found}", self.path.join("/")));
            }
        };
        let has = |keyword: &&str| !schema[keyword].is_null();
        let combined =
            COMBINATORS.into_iter().filter(has).count() + list(&schema["allOf"]).len().saturating_sub(1);
        let only_combines = combined == 1 && !STRUCTURAL.iter().any(has);
        let narrows = scope == Scope::Alone && !only_combines;
        let kinds = Kinds::of(schema, self.root);
        let bare = self.closes_bare_objects && kinds != Kinds::ANY && kinds.overlaps(Kinds::OBJECT);
        let named = narrows.then(|| named_properties(schema, self.root, bare)).flatten();
        let parts = match &named {
            _ if !narrows => scope,
            Some(named) if named.distinct => Scope::Part,
            _ => Scope::Shared,
        };
        let single = narrows && combined == 0 && !has(&"patternProperties");
        let inner = if single { Scope::Alone } else { Scope::Shared };
        let properties = if parts == Scope::Part { Scope::Alone } else { inner };

        let mut rewritten = Map::new();
        for (name, value) in keywords {
            let name = name.as_str();
            let (name, value) = match name {
                _ if value.is_null() && name != "const" => continue,
                "$ref" => (name, self.reference(value, parts)?),
                "oneOf" if !has(&"anyOf") => self.one_of(value, parts)?,
                "oneOf" => (name, self.list(name, value, Scope::Shared)?.into()),
                "allOf" | "anyOf" => (name, self.list(name, value, parts)?.into()),
                "prefixItems" => (name, self.list(name, value, inner)?.into()),
                "items" if value.is_array() => (name, self.list(name, value, inner)?.into()),
                "properties" | "patternProperties" => (name, self.map(name, value, properties)?),
                "additionalItems" if !schema["items"].is_array() => continue,
                "items" | "additionalItems" | "additionalProperties" => {
                    (name, self.subschema(name.into(), value, inner)?)
                }
                _ => match keywords::check(name, value, kinds).map_err(|reason| self.fault(name, &reason))? {
                    Some(value) => (name, value),
                    None => continue,
                },
            };
            rewritten.insert(name.to_owned(), value);
        }
        if narrows {
            self.narrow(named, kinds, &mut rewritten);
        }
        Ok(rewritten.into())
    }

    /// Closes an object to other properties. Otherwise a small model invents more and never finishes.
    fn narrow(&mut self, named: Option<Named>, kinds: Kinds, rewritten: &mut Map<String, Value>) {
        let implied = [("properties", "object"), ("items", "array"), ("prefixItems", "array")];
        let implied = implied.iter().find(|(keyword, _)| rewritten.contains_key(*keyword));
        if let Some((_, kind)) = implied.filter(|_| kinds == Kinds::ANY) {
            rewritten.insert("type".into(), (*kind).into());
        }
        if let Some(Named { names, .. }) = named {
            let properties = rewritten.entry("properties").or_insert(json!({}));
            for name in names {
                if properties.get(name).is_none() {
                    properties[name] = true.into();
                    self.count += 1;
                }
            }
            rewritten.insert("additionalProperties".into(), false.into());
        }
    }

    fn reference(&mut self, reference: &'a Value, scope: Scope) -> Result<Value, String> {
        let text = reference.as_str().unwrap_or("?");
        let place = excerpt(text, 200);
        let Some(target) = resolve(text, self.root) else {
            let reason = format!("{place:?} is not in this schema, and no other is fetched");
            return Err(self.fault("$ref", &reason));
        };
        let number = *self.numbers.entry((text, scope)).or_insert(self.targets.len());
        if number >= MAX_DEFINITIONS {
            let reason = format!("the schema refers to more than {MAX_DEFINITIONS} definitions");
            return Err(self.fault("$ref", &reason));
        } else if number == self.targets.len() {
            self.targets.push((place, target, scope));
        }
        Ok(format!("{DEFINITIONS}{number}").into())
    }

    /// A grammar can offer alternatives, but cannot keep a value from fitting two of them. So `oneOf`
    /// becomes `anyOf` where that cannot happen. The compiler tries to prove the rest.
    fn one_of(&mut self, value: &'a Value, scope: Scope) -> Result<(&'static str, Value), String> {
        let branches = list(value);
        let exclusion = exclusion(branches, self.root, scope == Scope::Alone);
        let mut list = self.list("oneOf", value, if exclusion.is_some() { scope } else { Scope::Shared })?;
        if let Some(Exclusion::Tag(tag)) = exclusion {
            for (rewritten, branch) in list.iter_mut().zip(branches) {
                if !requires(branch, tag, self.root) && Kinds::of(branch, self.root).overlaps(Kinds::OBJECT) {
                    *rewritten = json!({"allOf": [rewritten.take(), {"required": [tag]}]});
                }
            }
        }
        Ok((if exclusion.is_some() { "anyOf" } else { "oneOf" }, list.into()))
    }

    fn list(&mut self, keyword: &str, value: &'a Value, scope: Scope) -> Result<Vec<Value>, String> {
        if list(value).is_empty() {
            return Err(self.fault(keyword, "must be a list of one or more schemas"));
        }
        let rewrite = |(index, schema)| self.subschema(format!("{keyword}/{index}"), schema, scope);
        list(value).iter().enumerate().map(rewrite).collect()
    }

    fn map(&mut self, keyword: &str, value: &'a Value, scope: Scope) -> Result<Value, String> {
        let map = value.as_object().ok_or_else(|| self.fault(keyword, "must be an object of schemas"))?;
        if map.len() > MAX_MEMBERS {
            return Err(self.fault(keyword, &keywords::too_wide()));
        }
        let rewrite = |(name, schema): (&String, &'a Value)| {
            Ok((name.clone(), self.subschema(property_step(keyword, name), schema, scope)?))
        };
        map.iter().map(rewrite).collect()
    }

    /// Rewrites the schema that lies one `step` further down the path.
    fn subschema(&mut self, step: String, schema: &'a Value, scope: Scope) -> Result<Value, String> {
        self.path.push(step);
        let rewritten = self.schema(schema, scope);
        self.path.pop();
        rewritten
    }

    fn fault(&self, keyword: &str, reason: &str) -> String {
        format!("`{keyword}` at {}: {reason}", self.path.join("/"))
    }
}
