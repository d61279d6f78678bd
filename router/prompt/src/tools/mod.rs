//! Gets a conversation ready for its template, and settles what the reply may call.

pub(crate) mod defaults;
mod functions;
mod ids;
mod polyfill;
mod probe;
mod spelling;

pub use functions::Function;
pub use probe::ProbedTemplate;
pub(crate) use probe::{OFFERED, RESULT, ToolProbes, ToolSupport, sample_chat};
pub(crate) use spelling::{spell_calls, spell_tools};

use crate::formats::{CallFormat, REASONING_FORMATS, ReasoningFormat};
use crate::{Conversation, Result, Role};

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum ToolChoice {
    /// The tools are not offered.
    None,
    #[default]
    Auto,
    /// One call or more.
    Required,
    /// One call to this function.
    Named(String),
    /// All the tools are offered, and only these can be called.
    Allowed { names: Vec<String>, required: bool },
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ToolSettings {
    pub choice: ToolChoice,
    /// A reply may hold several calls.
    pub parallel: bool,
}

impl Default for ToolSettings {
    fn default() -> Self {
        Self { choice: ToolChoice::Auto, parallel: true }
    }
}

/// What reading a chat's reply needs to know of the request.
#[derive(Clone, Debug)]
pub struct ChatPlan {
    pub calls: Option<CallPlan>,
    /// The text of the assistant's message that the reply continues.
    pub continued: Option<String>,
    pub reasoning: &'static ReasoningFormat,
    /// Whether the template knows the tags of `reasoning`.
    pub thinks: bool,
}

#[derive(Clone, Debug)]
pub struct CallPlan {
    pub format: &'static CallFormat,
    /// The functions that may be called.
    pub functions: Vec<Function>,
    pub required: bool,
    pub several: bool,
    /// The request asks for a guarantee about calls, which takes a grammar.
    pub guaranteed: bool,
}

/// [`Renderer::plan_chat`](crate::Renderer::plan_chat) for a template that the caller runs, which is probed each time.
pub fn plan_chat(
    chat: &mut Conversation,
    tools: &ToolSettings,
    template: ProbedTemplate,
) -> Result<ChatPlan> {
    // The caller's template gets strings, so markup must be written into them here.
    let support = |chat: &Conversation| ToolSupport { spells: false, ..ToolSupport::probe(chat, &template) };
    plan(chat, tools, ReasoningFormat::recognise(template.source), support)
}

pub(crate) fn plan(
    conversation: &mut Conversation,
    settings: &ToolSettings,
    reasoning: Option<&'static ReasoningFormat>,
    support: impl FnOnce(&Conversation) -> ToolSupport,
) -> Result<ChatPlan> {
    let functions = functions::callable(&conversation.tools, &settings.choice)?;
    if functions.is_empty() {
        conversation.tools.clear();
    }
    let continues = conversation.continues();
    let mut plan = ChatPlan {
        calls: None,
        continued: conversation.messages.last().filter(|_| continues).map(|last| last.content.text()),
        reasoning: reasoning.unwrap_or(&REASONING_FORMATS[0]),
        thinks: reasoning.is_some(),
    };
    let has_history = conversation.messages.iter().any(|m| m.role == Role::Tool || !m.tool_calls.is_empty());
    if functions.is_empty() && !has_history {
        return Ok(plan);
    }

    let support = support(conversation);
    ids::assign(&mut conversation.messages, support.short_ids);
    if !support.shows_calls && !support.spells_calls() {
        // Written as text, a last message with calls would look like one to continue.
        conversation.continue_final_message = Some(continues);
        let format = (!functions.is_empty()).then_some(support.format);
        polyfill::history_as_text(&mut conversation.messages, format, support.shows_results);
    } else if support.shows_calls && !support.shows_parallel_calls {
        polyfill::one_call_a_turn(&mut conversation.messages);
    }
    if functions.is_empty() {
        return Ok(plan);
    }

    if !support.shows_tools && !support.spells {
        polyfill::describe_tools(conversation, support.format);
    }
    let required = !matches!(settings.choice, ToolChoice::Auto | ToolChoice::Allowed { required: false, .. });
    plan.calls = Some(CallPlan {
        format: support.format,
        required,
        several: settings.parallel && !matches!(settings.choice, ToolChoice::Named(_)),
        guaranteed: settings.choice != ToolChoice::Auto || functions.iter().any(|function| function.strict),
        functions,
    });
    Ok(plan)
}
