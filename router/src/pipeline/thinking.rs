//! A request's wish for more or less thinking. Agents send one whatever the model, so one that cannot think ignores it.

use serde::Deserialize;
use serde_json::{Map, Value, json};
use utoipa::ToSchema;

#[derive(Clone, Copy, Default)]
pub struct Thinking {
    pub enabled: Option<bool>,
    pub effort: Option<ReasoningEffort>,
}

#[derive(Clone, Copy, PartialEq, Deserialize, serde::Serialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum ReasoningEffort {
    None,
    Minimal,
    Low,
    Medium,
    High,
    Xhigh,
    Max,
}

impl Thinking {
    /// Sets the template's variables, unless the request has.
    pub fn apply(self, kwargs: &mut Map<String, Value>) {
        let by_effort = self.effort.map(|effort| effort != ReasoningEffort::None);
        if let Some(enabled) = self.enabled.or(by_effort) {
            kwargs.entry("enable_thinking").or_insert(enabled.into());
            if Some(enabled) == by_effort {
                kwargs.entry("reasoning_effort").or_insert(json!(self.effort));
            }
        }
    }
}
