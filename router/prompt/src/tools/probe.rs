//! Finds out what a template does with tools, by giving it some.

use std::collections::HashMap;
use std::sync::{Mutex, PoisonError};

use serde_json::json;

use crate::formats::{CallBody, CallFormat, GENERIC, HERMES};
use crate::{Conversation, Message, Role, ToolCall};

const MAX_KEPT_PROBES: usize = 256;
pub(crate) const OFFERED: &str = "probe_offered";
const CALLED: [&str; 2] = ["probe_first", "probe_second"];
pub(crate) const RESULT: &str = "probe_result";

/// A chat template, as far as a probe needs it.
pub struct ProbedTemplate<'a> {
    pub source: &'a str,
    /// Renders a conversation as it is, or gives `None` if the template refuses it.
    pub render: &'a dyn Fn(&Conversation) -> Option<String>,
    /// A template that has any notion of tools gets them as sent, even if it loses or refuses some.
    pub exact: bool,
}

#[derive(Clone, Copy)]
pub(crate) struct ToolSupport {
    pub format: &'static CallFormat,
    /// False if `format` only stands in for one that is not in the tables.
    pub recognised: bool,
    /// What the template leaves out is written in the format's markup on the way to it, with control tokens.
    pub spells: bool,
    pub shows_tools: bool,
    pub shows_calls: bool,
    pub shows_parallel_calls: bool,
    /// It writes out messages whose role is `tool`, in a way that the model knows.
    pub shows_results: bool,
    /// Call ids must be nine letters or digits.
    pub short_ids: bool,
}

impl ToolSupport {
    pub fn probe(conversation: &Conversation, template: &ProbedTemplate) -> Self {
        let render =
            |calls: usize, id_prefix: &str| (template.render)(&sample_chat(conversation, calls, id_prefix));
        let shows = |text: &Option<String>, word: &str| text.as_ref().is_some_and(|text| text.contains(word));
        let one_call = render(1, "probe000");
        let as_sent = template.exact && template.source.to_lowercase().contains("tool");
        let offers = shows(&render(0, ""), OFFERED);

        let rendered = one_call.as_deref().and_then(|text| CallFormat::recognise(text, CALLED[0]));
        let found = rendered.or_else(|| CallFormat::recognise(template.source, CALLED[0]));
        let spells = found.is_some_and(|format| format.spelled);
        // A model that is taught the generic format in the system text must see past calls in the same one.
        let native = offers || spells || conversation.tools.is_empty();
        let unknown = if offers { &HERMES } else { &GENERIC };
        let format = found.filter(|_| native).unwrap_or(unknown);
        let shows_calls = native && shows(&one_call, CALLED[0]) && shows(&one_call, RESULT);
        // Some templates put a syntax of their own between familiar tags.
        let as_json = matches!(format.body, CallBody::Json | CallBody::BareJson);
        let foreign = shows_calls && as_json && !shows(&one_call, &format!("\"{}\"", CALLED[0]));
        Self {
            format,
            recognised: native && found.is_some() && !foreign,
            spells,
            shows_tools: as_sent || offers,
            shows_calls: as_sent || shows_calls,
            shows_parallel_calls: as_sent || shows(&render(2, "probe000"), CALLED[1]),
            shows_results: (offers || spells) && shows(&one_call, RESULT),
            short_ids: format.short_ids || (shows_calls && render(1, "call_probe_long_").is_none()),
        }
    }

    pub fn spells_calls(&self) -> bool {
        self.spells && !self.shows_calls && self.shows_results
    }
}

/// What the probes have found. They run at load, and once more for each new set of template variables,
/// since a variable can switch a template's tools on or off.
#[derive(Default)]
pub(crate) struct ToolProbes(Mutex<HashMap<blake3::Hash, ToolSupport>>);

impl ToolProbes {
    /// `sent_tools` says whether the request had tools, even if they are no longer in the conversation.
    pub fn get(&self, chat: &Conversation, sent_tools: bool, template: &ProbedTemplate) -> ToolSupport {
        let Conversation { tools, kwargs, go_template, .. } = chat;
        let mut key = blake3::Hasher::new();
        // Neither JSON values nor a hasher can fail.
        let _ = serde_json::to_writer(&mut key, &(sent_tools, tools.is_empty(), kwargs, go_template));
        let key = key.finalize();
        let known = || self.0.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(support) = known().get(&key) {
            return *support;
        }
        let support = ToolSupport::probe(chat, template);
        let mut known = known();
        if known.len() < MAX_KEPT_PROBES {
            known.insert(key, support);
        }
        support
    }
}

/// A question, and that many calls with their results. It has tools if the real conversation has,
/// since a model may keep another template for that case.
pub(crate) fn sample_chat(real: &Conversation, calls: usize, id_prefix: &str) -> Conversation {
    let tool = json!({"type": "function", "function": {
        "name": OFFERED,
        "description": "Looks a city up.",
        "parameters": {
            "type": "object",
            "properties": {"city": {"type": "string", "description": "Its name."}},
            "required": ["city"],
        },
    }});
    let call = |(index, name): (usize, &&str)| ToolCall {
        id: Some(format!("{id_prefix}{index}")),
        name: (*name).into(),
        arguments: [("city".into(), "Oslo".into())].into_iter().collect(),
    };
    let tool_calls: Vec<ToolCall> = CALLED.iter().take(calls).enumerate().map(call).collect();
    let result =
        |call: &ToolCall| Message { tool_call_id: call.id.clone(), ..Message::new(Role::Tool, RESULT) };
    let results: Vec<Message> = tool_calls.iter().map(result).collect();
    let turn = (calls > 0).then(|| Message { tool_calls, ..Message::new(Role::Assistant, "") });
    Conversation {
        messages: [Message::new(Role::User, "Where is it?")].into_iter().chain(turn).chain(results).collect(),
        tools: Vec::from_iter((!real.tools.is_empty()).then_some(tool)),
        kwargs: real.kwargs.clone(),
        go_template: real.go_template.clone(),
        ..Conversation::default()
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use super::*;

    #[test]
    fn a_template_is_probed_once_for_each_set_of_variables() {
        let renders = Cell::new(0);
        let render = |conversation: &Conversation| {
            renders.set(renders.get() + 1);
            conversation.kwargs.contains_key("with_tools").then(|| format!("{conversation:?}"))
        };
        let (probes, template) =
            (ToolProbes::default(), ProbedTemplate { source: "", render: &render, exact: false });
        let plain = Conversation { tools: vec![json!({})], ..Conversation::default() };
        let switched = Conversation {
            kwargs: [("with_tools".into(), true.into())].into_iter().collect(),
            ..plain.clone()
        };
        let shown =
            || [&plain, &switched].map(|conversation| probes.get(conversation, true, &template).shows_tools);
        assert_eq!(shown(), [false, true]);
        assert!(renders.take() > 0);
        assert_eq!((shown(), renders.get()), ([false, true], 0));
    }
}
