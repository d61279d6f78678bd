//! Estimates the work of compiling a schema. The compiler cannot be interrupted, and some small
//! schemas would keep it busy for hours, so they are refused beforehand.

use std::collections::HashMap;

use serde_json::Value;

use super::schema::{Schema, subschemas};

/// The most nodes that a request's schemas may expand to.
pub(super) const MAX_WEIGHT: f64 = 100_000.0;

/// Each pair of an object's `patternProperties` is checked for overlap.
const PATTERN_PAIR_WEIGHT: f64 = 20.0;

#[derive(Clone, Copy)]
struct Size {
    nodes: f64,
    branches: f64,
    members: f64,
    patterns: f64,
}

const LEAF: Size = Size { nodes: 1.0, branches: 1.0, members: 0.0, patterns: 0.0 };

impl Size {
    /// Two schemas of one value are merged branch by branch.
    fn merge(self, other: Self) -> Self {
        let (members, patterns) = (self.members + other.members, self.patterns + other.patterns);
        Self {
            nodes: self.nodes * other.branches + other.nodes * self.branches,
            branches: self.branches * other.branches,
            members,
            patterns,
        }
    }

    fn or(self, other: Self) -> Self {
        Self {
            nodes: self.nodes + other.nodes,
            branches: self.branches + other.branches,
            members: self.members.max(other.members),
            patterns: self.patterns.max(other.patterns),
        }
    }
}

pub(super) fn weigh(schema: &Schema) -> f64 {
    let mut scale = Scale { schema, expanded: HashMap::new() };
    let parts = schema.definitions().map(|(_, definition)| definition).chain([&schema.json]);
    parts.map(|part| scale.size(part, false).nodes).sum()
}

struct Scale<'a> {
    schema: &'a Schema,
    expanded: HashMap<&'a str, Size>,
}

impl<'a> Scale<'a> {
    /// A reference is copied out wherever it is `merged` with another schema.
    fn size(&mut self, schema: &'a Value, merged: bool) -> Size {
        let count = |keyword| members(&schema[keyword]) as f64;
        let combines =
            ["$ref", "allOf", "anyOf", "oneOf"].iter().any(|keyword| schema.get(keyword).is_some());
        let keywords = members(schema) - usize::from(schema.get("$defs").is_some());
        let merged = merged || (combines && keywords > 1) || count("allOf") > 1.0;

        let mut size = Size {
            nodes: nodes(&schema["const"]) + nodes(&schema["enum"]),
            branches: count("enum").max(1.0),
            members: count("properties").max(count("required")) + count("prefixItems"),
            patterns: count("patternProperties"),
        };
        let mut alternatives: HashMap<String, Size> = HashMap::new();
        for (step, inner) in subschemas(schema) {
            let inner = self.size(inner, merged);
            match step.split_once('/') {
                Some(("allOf", _)) => size = size.merge(inner),
                Some((keyword @ ("anyOf" | "oneOf"), _)) => {
                    alternatives
                        .entry(keyword.into())
                        .and_modify(|all| *all = all.or(inner))
                        .or_insert(inner);
                }
                _ => size.nodes += inner.nodes * size.branches,
            }
        }
        let target = self
            .schema
            .definition(schema)
            .filter(|_| merged)
            .map(|(number, target)| self.expand(number, target));
        size = alternatives.into_values().chain(target).fold(size, Size::merge);
        size.nodes += size.members.powi(2) / 100.0
            + size.patterns * (size.patterns + size.members) * PATTERN_PAIR_WEIGHT;
        size
    }

    fn expand(&mut self, number: &'a str, definition: &'a Value) -> Size {
        if let Some(size) = self.expanded.get(number) {
            return *size;
        }
        self.expanded.insert(number, LEAF);
        let size = self.size(definition, true);
        self.expanded.insert(number, size);
        size
    }
}

fn members(value: &Value) -> usize {
    value.as_array().map(Vec::len).or(value.as_object().map(|fields| fields.len())).unwrap_or(0)
}

fn nodes(value: &Value) -> f64 {
    1.0 + match value {
        Value::Array(items) => items.iter().map(nodes).sum(),
        Value::Object(fields) => fields.values().map(nodes).sum(),
        _ => 0.0,
    }
}
