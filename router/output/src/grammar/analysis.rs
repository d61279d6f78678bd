//! Facts about a schema that take a look at several of its parts at once.

use std::collections::HashSet;

use serde_json::{Map, Value};

use super::Kinds;
use super::keywords::{MAX_MEMBERS, list};
use super::references::{MAX_VISITS, resolve, target};

pub(super) fn required(schema: &Value) -> impl Iterator<Item = &str> {
    list(&schema["required"]).iter().filter_map(Value::as_str)
}

/// The properties that a schema and those it is combined with name.
pub(super) struct Named<'a> {
    pub names: Vec<&'a str>,
    /// No property has a schema in two places.
    pub distinct: bool,
}

/// A schema and those that `$ref`, `allOf`, `anyOf` and `oneOf` apply to the same value, up to `MAX_VISITS`.
pub(crate) fn combined_with<'a>(schema: &'a Value, root: &'a Value) -> impl Iterator<Item = &'a Value> {
    let mut pending = vec![schema];
    let next = move || {
        let schema = pending.pop()?;
        let combined = ["allOf", "anyOf", "oneOf"].iter().flat_map(|keyword| list(&schema[keyword]));
        pending.extend(combined.rev().take(MAX_VISITS));
        pending.extend(schema["$ref"].as_str().and_then(|reference| resolve(reference, root)));
        Some(schema)
    };
    std::iter::from_fn(next).take(MAX_VISITS)
}

/// `None` if any of the schemas constrains other properties, or if they describe none.
pub(super) fn named_properties<'a>(schema: &'a Value, root: &'a Value) -> Option<Named<'a>> {
    const OPEN: [&str; 9] = [
        "additionalProperties",
        "patternProperties",
        "propertyNames",
        "minProperties",
        "const",
        "enum",
        "if",
        "dependencies",
        "dependentSchemas",
    ];
    let (mut names, mut described, mut distinct) = (Vec::new(), HashSet::new(), true);
    for (visits, schema) in (1..).zip(combined_with(schema, root)) {
        let properties = schema["properties"].as_object().into_iter().flat_map(Map::keys).map(String::as_str);
        let own = properties.inspect(|name| distinct &= described.insert(*name)).chain(required(schema));
        names.extend(own.take(4 * MAX_MEMBERS));
        if visits == MAX_VISITS
            || names.len() >= 4 * MAX_MEMBERS
            || schema.get("unevaluatedProperties").is_some_and(|others| *others != false)
            || schema["$ref"].as_str().is_some_and(|reference| resolve(reference, root).is_none())
            || OPEN.iter().any(|keyword| !schema[keyword].is_null())
        {
            return None;
        }
    }
    (!described.is_empty()).then_some(Named { names, distinct })
}

/// Why no value that is generated for one branch of a `oneOf` can fit another.
pub(super) enum Exclusion<'a> {
    /// By their kinds, constants or required properties.
    Inherent,
    /// By the constant in this property, once it is required.
    Tag(&'a str),
}

/// `closed` says that the branches will get no properties but those they name.
pub(super) fn exclusion<'a>(branches: &'a [Value], root: &'a Value, closed: bool) -> Option<Exclusion<'a>> {
    if branches.len() > MAX_VISITS {
        return None;
    }
    let summaries: Vec<Branch> = branches.iter().map(|branch| Branch::of(branch, root, closed)).collect();
    let objects = || summaries.iter().filter(|branch| branch.kinds.overlaps(Kinds::OBJECT));
    let tags = objects().next().and_then(|branch| branch.schema["properties"].as_object());
    let tag = tags.into_iter().flat_map(Map::keys).take(MAX_VISITS).find(|tag| {
        let mut seen = HashSet::new();
        objects().all(|branch| {
            constants(target(&branch.schema["properties"][tag], root))
                .is_some_and(|constants| constants.into_iter().all(|constant| seen.insert(constant)))
        })
    });

    let apart = |tagged: bool| {
        let excludes_others = |(index, branch): (usize, &Branch)| {
            summaries.iter().enumerate().all(|(at, other)| at == index || branch.excludes(other, tagged))
        };
        summaries.iter().enumerate().all(excludes_others)
    };
    if apart(false) {
        Some(Exclusion::Inherent)
    } else {
        tag.filter(|_| apart(true)).map(|tag| Exclusion::Tag(tag))
    }
}

struct Branch<'a> {
    schema: &'a Value,
    kinds: Kinds,
    constants: Option<HashSet<String>>,
    /// All the properties that a generated value can have, if they are known.
    properties: Option<HashSet<&'a str>>,
}

impl<'a> Branch<'a> {
    fn of(branch: &'a Value, root: &'a Value, closed: bool) -> Self {
        let schema = target(branch, root);
        let plain = ["allOf", "anyOf", "oneOf"].iter().all(|keyword| schema[keyword].is_null());
        let properties = named_properties(branch, root)
            .filter(|_| closed && plain)
            .map(|named| HashSet::from_iter(named.names));
        Self { schema, kinds: Kinds::of(branch, root), constants: constants(schema), properties }
    }

    fn excludes(&self, other: &Self, tagged: bool) -> bool {
        let lacks = |name| self.properties.as_ref().is_some_and(|names| !names.contains(name));
        !self.kinds.overlaps(other.kinds)
            || self.constants.as_ref().zip(other.constants.as_ref()).is_some_and(|(a, b)| a.is_disjoint(b))
            || (self.kinds == Kinds::OBJECT && (tagged || required(other.schema).any(lacks)))
    }
}

/// The values that a schema lists, if they are all of a kind whose equality is that of their text.
fn constants(schema: &Value) -> Option<HashSet<String>> {
    let values =
        schema.get("const").map(std::slice::from_ref).or(schema["enum"].as_array().map(Vec::as_slice))?;
    let plain = |value: &Value| !(value.is_f64() || value.is_array() || value.is_object());
    (values.len() <= MAX_VISITS && values.iter().all(plain))
        .then(|| values.iter().map(Value::to_string).collect())
}

/// Whether every value of a branch of a `oneOf` has the property.
pub(super) fn requires(branch: &Value, name: &str, root: &Value) -> bool {
    required(branch).chain(required(target(branch, root))).any(|required| required == name)
}

/// Whether a rewritten schema has a finite value. `ending` are the references that are known to have one.
pub(super) fn can_end(schema: &Value, ending: &HashSet<String>) -> bool {
    let ends = |schema| can_end(schema, ending);
    let options = |keyword| schema.get(keyword).is_none_or(|options| list(options).iter().any(ends));
    schema["$ref"].as_str().is_none_or(|reference| ending.contains(reference))
        && list(&schema["allOf"]).iter().all(ends)
        && options("anyOf")
        && options("oneOf")
        && match schema["type"].as_str() {
            Some("object") => required(schema).all(|name| schema["properties"].get(name).is_none_or(ends)),
            Some("array") => {
                schema["minItems"].as_u64().unwrap_or(0) == 0 || schema.get("items").is_none_or(ends)
            }
            _ => true,
        }
}
