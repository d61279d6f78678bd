//! Estimates the work of compiling a schema. Some small schemas would keep the compiler busy for hours,
//! and are refused at once, with advice.

use std::collections::HashMap;

use serde_json::Value;

use super::keywords::children;
use super::schema::{Schema, subschemas};

/// The most nodes that a request's schemas may expand to.
pub(super) const MAX_COST: f64 = 100_000.0;

/// Each pair of an object's `patternProperties` is checked for overlap.
const PATTERN_PAIR_COST: f64 = 20.0;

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
        Self {
            nodes: self.nodes * other.branches + other.nodes * self.branches,
            branches: self.branches * other.branches,
            members: self.members + other.members,
            patterns: self.patterns + other.patterns,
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

pub(super) fn cost(schema: &Schema) -> f64 {
    let mut estimator = Estimator { schema, expanded: HashMap::new() };
    let parts = schema.definitions().map(|(_, definition)| definition).chain([&schema.json]);
    parts.map(|part| estimator.size(part, false).nodes).sum()
}

struct Estimator<'a> {
    schema: &'a Schema,
    expanded: HashMap<&'a str, Size>,
}

impl<'a> Estimator<'a> {
    /// A reference is copied out wherever it is `merged` with another schema.
    fn size(&mut self, schema: &'a Value, merged: bool) -> Size {
        let count = |keyword| children(&schema[keyword]).count() as f64;
        let combines =
            ["$ref", "allOf", "anyOf", "oneOf"].iter().any(|keyword| schema.get(keyword).is_some());
        let keywords = children(schema).count() - usize::from(schema.get("$defs").is_some());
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
                    let all = alternatives.get(keyword).map_or(inner, |others| others.or(inner));
                    alternatives.insert(keyword.into(), all);
                }
                _ => size.nodes += inner.nodes * size.branches,
            }
        }
        let definition = self.schema.definition(schema).filter(|_| merged);
        let target = definition.map(|(number, target)| self.expand(number, target));
        size = alternatives.into_values().chain(target).fold(size, Size::merge);
        size.nodes +=
            size.members.powi(2) / 100.0 + size.patterns * (size.patterns + size.members) * PATTERN_PAIR_COST;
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

fn nodes(value: &Value) -> f64 {
    1.0 + children(value).map(nodes).sum::<f64>()
}
