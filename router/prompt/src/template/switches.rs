//! Gives a request's wish for more or less thinking the name and the value that its template knows.

use serde_json::{Map, Value};

use super::Template;

/// The values of `reasoning_effort`, from least to most.
pub(super) const EFFORTS: [&str; 7] = ["none", "minimal", "low", "medium", "high", "xhigh", "max"];

impl Template {
    /// Every dialect says with `enable_thinking` whether the request wants thinking at all.
    pub fn translate_switches(&self, kwargs: &mut Map<String, Value>) {
        let Some(wanted) = kwargs.get("enable_thinking").and_then(Value::as_bool) else { return };
        let known = &self.capabilities.efforts;
        if !self.reads("enable_thinking") {
            if self.reads("thinking") {
                kwargs.entry("thinking").or_insert(wanted.into());
            }
            // A template that has `none` may default to it. Any other thinks unless told otherwise.
            if !known.is_empty() && (!wanted || known.contains(&"none")) {
                kwargs.entry("reasoning_effort").or_insert(if wanted { "medium" } else { "none" }.into());
            }
        }
        if let Some(effort) = kwargs.get_mut("reasoning_effort")
            && let Some(nearest) = effort.as_str().and_then(|effort| nearest(effort, known))
        {
            *effort = nearest.into();
        }
    }
}

/// Some thinking never becomes none.
fn nearest(effort: &str, known: &[&'static str]) -> Option<&'static str> {
    let rank = |effort: &str| EFFORTS.iter().position(|other| *other == effort);
    let wanted = rank(effort)?;
    let distance = |effort: &&str| rank(effort).map(|rank| (rank == 0 && wanted > 0, rank.abs_diff(wanted)));
    known.iter().copied().rev().min_by_key(distance)
}
