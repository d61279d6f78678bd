//! The body of `/v1/chat/completions`: OpenAI's fields and TGI's together.

use serde::Deserialize;
use serde_json::{Map, Value, json};
use tengen_prompt::{
    ChatMessage, Chunk, Content, Conversation, ToolChoice, ToolSettings, messages_from_json,
};
use tengen_proto::Logprobs;
use utoipa::ToSchema;

use super::chat_reply::ReplyOptions;
use super::sampling::{Delivery, SamplingFields, refuse_foreign_fields};
use super::tools::{self, ChosenTools, Tool};
use crate::error::{Error, Result};
use crate::json;
use crate::numbers::Integer;
use crate::options::RequestOptions;
use crate::pipeline::{Chat, ReasoningEffort, Settings, Thinking};

#[derive(Deserialize, ToSchema)]
#[schema(example = json!({"messages": [{"role": "user", "content": "Hello!"}], "max_tokens": 32}))]
pub struct ChatRequest {
    #[schema(value_type = Vec<ChatMessage>, min_items = 1, inline)]
    messages: Value,
    #[schema(value_type = Option<Vec<Tool>>, inline)]
    tools: Option<Vec<Value>>,
    #[schema(value_type = Option<ChosenTools>, inline)]
    tool_choice: Option<Value>,
    /// With false, the answer ends after one call.
    parallel_tool_calls: Option<bool>,
    /// Added to the last message when tools are offered.
    tool_prompt: Option<String>,
    /// The deprecated form of `tools`.
    functions: Option<Vec<Value>>,
    /// The deprecated form of `tool_choice`.
    function_call: Option<Value>,
    /// The model's own log-softmax, before temperature and penalties.
    logprobs: Option<bool>,
    top_logprobs: Option<Integer>,
    /// Reaches the template under this name, and as `enable_thinking` (false for `none`).
    reasoning_effort: Option<ReasoningEffort>,
    /// `{"effort": …}` or `{"enabled": …}`. A model that cannot think ignores it, and the next two.
    #[schema(value_type = Option<Object>)]
    reasoning: Option<Value>,
    /// `{"type": "enabled"}` or `{"type": "disabled"}`.
    #[schema(value_type = Option<Object>)]
    thinking: Option<Value>,
    enable_thinking: Option<bool>,
    /// Extra variables for the template.
    #[schema(value_type = Option<Object>)]
    chat_template_kwargs: Option<Map<String, Value>>,
    add_generation_prompt: Option<bool>,
    /// By default, a last message from the assistant is continued.
    continue_final_message: Option<bool>,
    /// Drop the oldest turns of a prompt that is too long. `x-dropped-messages` says how many.
    truncate: Option<bool>,
    /// Only `["text"]`.
    modalities: Option<Vec<String>>,
    #[schema(ignore)]
    audio: Option<Value>,
    #[schema(ignore)]
    web_search_options: Option<Value>,
    #[schema(ignore)]
    moderation: Option<Value>,
    #[serde(flatten)]
    sampling: SamplingFields,
}

pub struct ParsedChat {
    pub chat: Box<Chat>,
    pub settings: Settings,
    pub wanted: ReplyOptions,
    pub delivery: Delivery,
}

pub fn parse(body: Value, limits: &RequestOptions) -> Result<ParsedChat> {
    refuse_foreign_fields(&body)?;
    let fields: ChatRequest = json::read_with::<_, SamplingFields>(body)?;
    let unsupported = [
        ("modalities", fields.modalities.iter().flatten().any(|kind| kind != "text")),
        ("audio", fields.audio.is_some()),
        ("web_search_options", fields.web_search_options.is_some()),
        ("moderation", fields.moderation.is_some()),
    ];
    if let Some((field, _)) = unsupported.into_iter().find(|(_, asked)| *asked) {
        return Err(Error::invalid(field, "is not supported; this server only generates text"));
    }

    let (mut settings, delivery) = fields.sampling.check(1, limits)?;
    let logprobs = fields.logprobs.unwrap_or(false);
    if logprobs {
        settings.set_logprobs(Logprobs::Model, "top_logprobs", fields.top_logprobs, limits)?;
    } else if fields.top_logprobs.is_some_and(|top| top != Integer(0)) {
        return Err(Error::invalid("top_logprobs", r#"needs "logprobs": true"#));
    }

    let mut conversation = Conversation {
        tools: fields.tools.into_iter().flatten().map(tools::definition).collect(),
        kwargs: fields.chat_template_kwargs.unwrap_or_default(),
        add_generation_prompt: fields.add_generation_prompt,
        continue_final_message: fields.continue_final_message,
        ..Conversation::new(messages_from_json(fields.messages)?)
    };
    Thinking { enabled: None, effort: fields.reasoning_effort }.apply(&mut conversation.kwargs);
    let [reasoning, switch] = [fields.reasoning, fields.thinking].map(Option::unwrap_or_default);
    let switched = switch["type"].as_str().map(|kind| kind != "disabled").or(switch.as_bool());
    let thinking = Thinking {
        enabled: fields.enable_thinking.or(reasoning["enabled"].as_bool()).or(switched),
        effort: json::read(&reasoning["effort"]).map_err(|error| error.at("reasoning.effort"))?,
    };

    let deprecated = fields.functions.unwrap_or_default();
    let functions = conversation.tools.is_empty() && !deprecated.is_empty();
    let as_tool = |function| json!({"type": "function", "function": function});
    conversation.tools.extend(deprecated.into_iter().map(as_tool));
    let choice = match (fields.tool_choice, fields.function_call) {
        (Some(choice), _) => tools::choice(choice).map_err(|error| error.at("tool_choice"))?,
        (None, Some(choice)) => tools::choice(choice).map_err(|error| error.at("function_call"))?,
        (None, None) => ToolChoice::Auto,
    };
    let offered = !conversation.tools.is_empty() && !matches!(choice, ToolChoice::None);
    if let Some(prompt) = fields.tool_prompt.filter(|prompt| offered && !prompt.is_empty())
        && let Some(last) = conversation.messages.last_mut()
    {
        let addition = format!("\n---\n{prompt}");
        match &mut last.content {
            Content::Text(text) => *text += &addition,
            Content::Chunks(chunks) => chunks.push(Chunk::Text(addition)),
        }
    }

    let tools = ToolSettings { choice, parallel: !functions && fields.parallel_tool_calls.unwrap_or(true) };
    let chat =
        Chat { conversation, tools, thinking, truncate: fields.truncate.unwrap_or(false), ..Chat::default() };
    Ok(ParsedChat { chat: Box::new(chat), settings, wanted: ReplyOptions { logprobs, functions }, delivery })
}
