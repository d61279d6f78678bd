//! Rewrites a request's JSON Schema into one that the grammar compiler takes, or says which keyword stands in the
//! way. Every value of the rewritten schema is valid under the original, but for the keywords listed as unenforced.

use std::collections::HashMap;

use indexmap::IndexSet;
use serde_json::{Map, Value, json};
use tengen_prompt::excerpt;

use super::analysis::{Exclusion, Named, exclusion, named_properties, required, requires};
use super::keywords::{Checked, MAX_MEMBERS, list};
use super::kinds::allows_anything;
use super::references::{DEFINITIONS, pointer_step, resolve, target};
use super::{Kinds, keywords, patterns};

/// The most subschemas in one schema, and the most `$ref` targets among them.
const MAX_SUBSCHEMAS: usize = 10_000;
const MAX_DEFINITIONS: usize = 1_000;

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

/// What becomes of a keyword that cannot be enforced.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Leniency {
    /// The schema is refused.
    #[default]
    Strict,
    /// It is left out.
    Keywords,
    /// So is a reference that leads nowhere. A client passes on its tools' schemas, and cannot mend them.
    References,
}

#[derive(Clone, Debug)]
pub(super) struct Rewritten {
    /// Holds only keywords that constrain. Each reference is `#/$defs/N`.
    pub json: Value,
    /// Where the request has each definition.
    pub places: Vec<String>,
    /// Each keyword that was left out, and its place.
    pub unenforced: Vec<(String, String)>,
}

pub(super) fn rewrite(schema: &Value, leniency: Leniency) -> Result<Rewritten, String> {
    let mut rewriter = Rewriter { root: schema, leniency, path: vec!["#".into()], ..Rewriter::default() };
    let mut json = rewriter.schema(schema, Scope::Alone)?;
    let mut definitions = Map::new();
    while let Some((place, target, scope)) = rewriter.targets.get(definitions.len()).cloned() {
        rewriter.path = vec![place];
        definitions.insert(definitions.len().to_string(), rewriter.schema(target, scope)?);
    }
    if !definitions.is_empty() {
        json["$defs"] = definitions.into();
    }
    let places = rewriter.targets.into_iter().map(|(place, ..)| place).collect();
    Ok(Rewritten { json, places, unenforced: rewriter.unenforced })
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
    leniency: Leniency,
    unenforced: Vec<(String, String)>,
    path: Vec<String>,
    /// What references lead to: its place, the schema, and its scope.
    targets: Vec<(String, &'a Value, Scope)>,
    references: HashMap<(&'a str, Scope), String>,
    count: usize,
}

impl<'a> Rewriter<'a> {
    fn schema(&mut self, schema: &'a Value, scope: Scope) -> Result<Value, String> {
        self.count += 1;
        self.check_count()?;
        let keywords = match schema {
            Value::Bool(_) => return Ok(schema.clone()),
            // zod's way to write `undefined` and `never`.
            _ if allows_anything(&schema["not"]) => return Ok(false.into()),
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
        let named = narrows.then(|| named_properties(schema, self.root)).flatten();
        let parts = match &named {
            _ if !narrows => scope,
            Some(named) if named.distinct => Scope::Part,
            _ => Scope::Shared,
        };
        let single = narrows && combined == 0 && !has(&"patternProperties");
        let inner = if single { Scope::Alone } else { Scope::Shared };
        let properties = if parts == Scope::Part { Scope::Alone } else { inner };

        let keys = keywords::listed_names(target(&schema["propertyNames"], self.root));
        let keys = keys.filter(|_| !has(&"patternProperties"));

        let mut rewritten = Map::new();
        for (name, value) in keywords {
            let name = name.as_str();
            let (name, value) = match name {
                _ if value.is_null() && name != "const" => continue,
                "$ref" => match self.reference(value, parts)? {
                    Some(reference) => (name, reference),
                    None => continue,
                },
                "propertyNames" | "additionalProperties" if keys.is_some() => continue,
                "oneOf" if !has(&"anyOf") => self.one_of(value, parts)?,
                "oneOf" => (name, self.list(name, value, Scope::Shared)?.into()),
                "allOf" => (name, self.all_of(value, parts)?.into()),
                "anyOf" => (name, self.list(name, value, parts)?.into()),
                // OpenAPI's way to allow null.
                "type" if schema["nullable"] == true && Kinds::named(value).is_some() => {
                    (name, json!([value, "null"]))
                }
                // zod gives the exact form as a pattern, often without the time zone that the format demands.
                "format"
                    if self.leniency != Leniency::Strict
                        && has(&"pattern")
                        && (value == "time" || value == "date-time") =>
                {
                    self.leave_out(name);
                    continue;
                }
                "prefixItems" | "items" if *value == json!([]) => (name, value.clone()),
                "prefixItems" => (name, self.list(name, value, inner)?.into()),
                "items" if value.is_array() => (name, self.list(name, value, inner)?.into()),
                "properties" | "patternProperties" => (name, self.map(name, value, properties)?),
                "additionalItems" if !schema["items"].is_array() => continue,
                "items" | "additionalItems" | "additionalProperties" => {
                    (name, self.subschema(name.into(), value, inner)?)
                }
                _ => match keywords::check(name, value, kinds).map_err(|reason| self.fault(name, &reason))? {
                    Checked::Enforced(value) => (name, value),
                    Checked::Idle => continue,
                    Checked::Unenforceable(reason) if self.leniency == Leniency::Strict => {
                        return Err(self.fault(name, &reason));
                    }
                    Checked::Unenforceable(_) | Checked::Annotation => {
                        self.leave_out(name);
                        continue;
                    }
                },
            };
            rewritten.insert(name.to_owned(), value);
        }
        if let Some(keys) = keys {
            self.allow_only(keys, schema, inner, &mut rewritten)?;
        }
        self.name_matched_properties(schema, &mut rewritten)?;
        if let Some(pattern) =
            rewritten.get("format").and_then(|format| patterns::of_format(format.as_str()?))
        {
            match rewritten.contains_key("pattern") {
                true => also(&mut rewritten, json!({"pattern": pattern})),
                false => _ = rewritten.insert("pattern".into(), pattern.into()),
            }
        }
        if narrows {
            self.narrow(named, kinds, &mut rewritten);
        }
        Ok(rewritten.into())
    }

    /// Turns the `keys` that `propertyNames` lists into the object's only properties.
    fn allow_only(
        &mut self,
        keys: Vec<String>,
        schema: &'a Value,
        scope: Scope,
        rewritten: &mut Map<String, Value>,
    ) -> Result<(), String> {
        let others = match &schema["additionalProperties"] {
            Value::Null => true.into(),
            Value::Bool(allowed) => (*allowed).into(),
            others => json!({"$ref": self.define(self.place("additionalProperties"), others, scope)?}),
        };
        let mut listed = rewritten.shift_remove("properties").unwrap_or_default();
        self.count += keys.len();
        let property = |key: String| {
            let schema = listed.get_mut(&key).map_or_else(|| others.clone(), Value::take);
            (key, schema)
        };
        rewritten
            .insert("properties".into(), IndexSet::<_>::from_iter(keys).into_iter().map(property).collect());
        rewritten.insert("additionalProperties".into(), false.into());
        Ok(())
    }

    /// Lists the properties of each pattern that matches only a few. Once `properties` has taken them all, the
    /// compiler would still offer one more, and find no name for it.
    fn name_matched_properties(
        &mut self,
        schema: &'a Value,
        rewritten: &mut Map<String, Value>,
    ) -> Result<(), String> {
        let Some(sent) = schema["patternProperties"].as_object() else { return Ok(()) };
        for (pattern, values) in sent {
            let Some(names) = patterns::matched_names(pattern) else { continue };
            let place = self.place(&pointer_step("patternProperties", &excerpt(pattern, 60)));
            let values = json!({"$ref": self.define(place, values, Scope::Shared)?});
            self.count += names.len();
            self.check_count()?;
            rewritten["patternProperties"].as_object_mut().map(|patterns| patterns.shift_remove(pattern));
            let properties = rewritten.entry("properties").or_insert(json!({}));
            for name in names {
                properties[&name] = match properties[&name].take() {
                    Value::Null => values.clone(),
                    own => json!({"allOf": [own, values]}),
                };
            }
        }
        rewritten.retain(|keyword, value| keyword != "patternProperties" || !allows_anything(value));
        Ok(())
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

    fn reference(&mut self, reference: &'a Value, scope: Scope) -> Result<Option<Value>, String> {
        let text = reference.as_str().unwrap_or("?");
        let place = excerpt(text, 200);
        let Some(target) = resolve(text, self.root) else {
            if self.leniency != Leniency::References {
                let reason = format!("{place:?} is not in this schema, and no other is fetched");
                return Err(self.fault("$ref", &reason));
            }
            self.leave_out("$ref");
            return Ok(None);
        };
        if !self.references.contains_key(&(text, scope)) {
            let defined = self.define(place, target, scope)?;
            self.references.insert((text, scope), defined);
        }
        Ok(self.references.get(&(text, scope)).cloned().map(Value::from))
    }

    /// Makes `target` a definition, and gives the reference to it.
    fn define(&mut self, place: String, target: &'a Value, scope: Scope) -> Result<String, String> {
        if self.targets.len() == MAX_DEFINITIONS {
            let reason = format!("the schema refers to more than {MAX_DEFINITIONS} definitions");
            return Err(self.fault("$ref", &reason));
        }
        self.targets.push((place, target, scope));
        Ok(format!("{DEFINITIONS}{}", self.targets.len() - 1))
    }

    /// Generators write an intersection as closed objects, so that each forbids what the other requires.
    fn all_of(&mut self, value: &'a Value, scope: Scope) -> Result<Vec<Value>, String> {
        let mut parts = self.list("allOf", value, scope)?;
        let needed: Vec<_> = list(value).iter().flat_map(required).take(MAX_MEMBERS).collect();
        for (index, part) in parts.iter_mut().enumerate().filter(|_| self.leniency != Leniency::Strict) {
            if part["additionalProperties"] == false
                && part["patternProperties"].is_null()
                && needed.iter().any(|name| part["properties"].get(name).is_none())
            {
                part.as_object_mut().map(|keywords| keywords.shift_remove("additionalProperties"));
                self.unenforced
                    .push(("additionalProperties".into(), format!("{}/allOf/{index}", self.path.join("/"))));
            }
        }
        Ok(parts)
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
            Ok((name.clone(), self.subschema(pointer_step(keyword, &excerpt(name, 60)), schema, scope)?))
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

    fn check_count(&self) -> Result<(), String> {
        match self.count <= MAX_SUBSCHEMAS {
            true => Ok(()),
            false => Err(format!("the schema has more than {MAX_SUBSCHEMAS} subschemas")),
        }
    }

    fn place(&self, step: &str) -> String {
        format!("{}/{step}", self.path.join("/"))
    }

    fn leave_out(&mut self, keyword: &str) {
        self.unenforced.push((keyword.into(), self.path.join("/")));
    }

    fn fault(&self, keyword: &str, reason: &str) -> String {
        format!("`{keyword}` at {}: {reason}", self.path.join("/"))
    }
}

/// Adds a schema that the value must fit as well.
fn also(keywords: &mut Map<String, Value>, schema: Value) {
    if let Value::Array(parts) = keywords.entry("allOf").or_insert(json!([])) {
        parts.push(schema);
    }
}
