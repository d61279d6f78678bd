//! The body of `/v1/responses`.

use serde::Deserialize;
use serde_json::{Map, Value, json};
use tengen_output::Format;
use tengen_prompt::{Conversation, Message, Role, ToolSettings};
use tengen_proto::Logprobs;
use utoipa::ToSchema;

use super::items::{History, InputItem, NO_HISTORY};
use super::reply::ResponseHeader;
use super::tools::{ResponseTool, ToolList};
use crate::error::{Error, Result};
use crate::json::{self, TextOrList};
use crate::numbers::Integer;
use crate::offer::Offer;
use crate::openai::sampling::{SamplingFields, refuse_foreign_fields};
use crate::options::RequestOptions;
use crate::pipeline::{AnswerFormat, Chat, Length, ReasoningEffort, Settings, Thinking, count};

/// How many events of a stream repeat the settings.
const MAX_ECHOES: usize = 3;

/// `input` is one user message, or the whole conversation as items.
#[derive(Deserialize, ToSchema)]
#[schema(example = json!({"input": "Hello!", "max_output_tokens": 32}))]
pub struct ResponsesRequest {
    #[schema(value_type = TextOrList<InputItem>, inline)]
    input: TextOrList<Value>,
    /// A system message before the input.
    instructions: Option<String>,
    #[schema(value_type = Option<Vec<ResponseTool>>)]
    tools: Option<Vec<Value>>,
    /// `auto`, `none`, `required`, `{"type": "function", "name": …}`, or `allowed_tools`.
    tool_choice: Option<Value>,
    parallel_tool_calls: Option<bool>,
    /// The answer also ends when the context is full.
    max_output_tokens: Option<Integer>,
    #[schema(inline)]
    text: Option<TextConfig>,
    #[schema(inline)]
    reasoning: Option<ReasoningConfig>,
    /// `reasoning.encrypted_content` and `message.output_text.logprobs` are known.
    include: Option<Vec<String>>,
    top_logprobs: Option<Integer>,
    #[schema(inline)]
    truncation: Option<Truncation>,
    /// True starts a new turn after a last message from the assistant, which is otherwise continued.
    add_generation_prompt: Option<bool>,
    /// Extra variables for the template.
    #[schema(value_type = Option<Object>)]
    chat_template_kwargs: Option<Map<String, Value>>,
    #[serde(flatten)]
    sampling: SamplingFields,
}

#[derive(Deserialize, ToSchema)]
struct TextConfig {
    #[schema(inline)]
    format: Option<TextFormat>,
}

#[derive(Deserialize, ToSchema)]
#[serde(tag = "type", rename_all = "snake_case")]
enum TextFormat {
    Text,
    JsonObject,
    JsonSchema {
        #[schema(value_type = Object)]
        schema: Value,
        /// Refuse a keyword that cannot be enforced. Otherwise `x-unenforced-keywords` names it.
        strict: Option<bool>,
    },
}

/// A model that cannot think ignores it.
#[derive(Deserialize, ToSchema)]
struct ReasoningConfig {
    effort: Option<ReasoningEffort>,
}

#[derive(Deserialize, ToSchema, PartialEq)]
#[serde(rename_all = "snake_case")]
enum Truncation {
    /// Drop the oldest turns of a prompt that is too long.
    Auto,
    Disabled,
}

pub struct ParsedResponses {
    pub chat: Box<Chat>,
    pub settings: Settings,
    pub header: ResponseHeader,
    pub offer: Offer,
    pub unenforced: Vec<String>,
    pub omitted_items: usize,
}

pub fn parse(body: Value, limits: &RequestOptions) -> Result<ParsedResponses> {
    refuse_foreign_fields(&body)?;
    refuse_stored(&body)?;
    let echo = echo(&body);
    let fields: ResponsesRequest = json::read_with::<_, SamplingFields>(body)?;
    let (mut settings, delivery) = fields.sampling.check_single(1, limits)?;
    if let Some(tokens) =
        count("max_output_tokens", fields.max_output_tokens, settings.min_tokens.max(1), usize::MAX)?
    {
        settings.length = Length::UpTo(tokens);
    }
    settings.format =
        fields.text.and_then(|text| text.format).map_or(Ok(None), TextFormat::check)?.or(settings.format);
    settings.echoed_bytes = MAX_ECHOES * echo.values().map(|value| value.to_string().len()).sum::<usize>();
    let includes = |name: &str| fields.include.iter().flatten().any(|included| included == name);
    let wants_logprobs =
        includes("message.output_text.logprobs") || fields.top_logprobs.is_some_and(|top| top != Integer(0));
    if wants_logprobs {
        settings.set_logprobs(Logprobs::Model, "top_logprobs", fields.top_logprobs, limits)?;
    }

    let items = match fields.input {
        TextOrList::Text(text) => vec![("input".into(), json!({"role": "user", "content": text}))],
        TextOrList::List(items) => (0..).map(|index| format!("input[{index}]")).zip(items).collect(),
    };
    let mut tools = ToolList::default();
    tools.extend(&fields.tools.unwrap_or_default(), "tools", None)?;
    for (path, item) in items.iter().filter(|(_, item)| item["type"] == "additional_tools") {
        tools.skips_repeats = true;
        tools.extend(item["tools"].as_array().map_or(&[], Vec::as_slice), &format!("{path}.tools"), None)?;
    }
    let (mut offer, callables, unenforced) = tools.finish();

    let instructions = fields.instructions.filter(|text| !text.is_empty());
    let system =
        instructions.map(|text| Message { path: "instructions".into(), ..Message::new(Role::System, text) });
    let mut history = History::new(Vec::from_iter(system), &callables);
    items.into_iter().try_for_each(|(path, item)| history.add(item, path))?;
    let History { messages, omitted: omitted_items, .. } = history;
    let chat = Box::new(Chat {
        conversation: Conversation {
            tools: std::mem::take(&mut offer.functions),
            kwargs: fields.chat_template_kwargs.unwrap_or_default(),
            add_generation_prompt: fields.add_generation_prompt,
            ..Conversation::new(messages)
        },
        tools: ToolSettings {
            choice: callables.choice(&fields.tool_choice.unwrap_or_default())?,
            parallel: fields.parallel_tool_calls.unwrap_or(true),
        },
        thinking: Thinking { enabled: None, effort: fields.reasoning.and_then(|reasoning| reasoning.effort) },
        truncate: fields.truncation == Some(Truncation::Auto),
        ..Chat::default()
    });
    let header = ResponseHeader {
        id: rand::random(),
        created_at: jiff::Timestamp::now().as_second(),
        model: delivery.model,
        echo,
        callables,
        wants_logprobs,
        seals_reasoning: includes("reasoning.encrypted_content"),
    };
    Ok(ParsedResponses { chat, settings, header, offer, unenforced, omitted_items })
}

fn refuse_stored(body: &Value) -> Result<()> {
    let is_set = |field: &&str| !body[field].is_null() && body[field] != false;
    match ["previous_response_id", "conversation", "background", "prompt"].into_iter().find(is_set) {
        Some(field) => Err(Error::invalid(field, NO_HISTORY)),
        None => Ok(()),
    }
}

/// The settings that a response repeats.
fn echo(body: &Value) -> Map<String, Value> {
    let defaults = [
        ("instructions", Value::Null),
        ("max_output_tokens", Value::Null),
        ("metadata", json!({})),
        ("parallel_tool_calls", json!(true)),
        ("reasoning", json!({"effort": null, "summary": null})),
        ("temperature", json!(1.0)),
        ("text", json!({"format": {"type": "text"}})),
        ("tool_choice", json!("auto")),
        ("tools", json!([])),
        ("top_logprobs", json!(0)),
        ("top_p", json!(1.0)),
        ("truncation", json!("disabled")),
    ];
    let sent = |field: &str| body.get(field).filter(|value| !value.is_null()).cloned();
    defaults.into_iter().map(|(field, default)| (field.into(), sent(field).unwrap_or(default))).collect()
}

impl TextFormat {
    fn check(self) -> Result<Option<AnswerFormat>> {
        Ok(match self {
            Self::Text => None,
            Self::JsonObject => {
                Some(AnswerFormat { field: "text.format", format: Format::JsonObject, strict: false })
            }
            Self::JsonSchema { schema, strict } => {
                let field = "text.format.schema";
                let format = crate::format::schema(schema).map_err(|error| error.at(field))?;
                Some(AnswerFormat { field, format, strict: strict == Some(true) })
            }
        })
    }
}
