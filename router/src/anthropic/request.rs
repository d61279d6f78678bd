//! The body of `/v1/messages`.

use serde::Deserialize;
use serde_json::{Map, Value};
use tengen_prompt::{Conversation, ToolChoice, ToolSettings};
use utoipa::ToSchema;

use super::content::{AnthropicMessage, TextBlock, system_message};
use crate::error::{Error, Result};
use crate::json::{self, TextOrList};
use crate::offer::{Offer, cannot_force};
use crate::openai::sampling::{Delivery, SamplingFields, refuse_foreign_fields};
use crate::openai::tools::FunctionDefinition;
use crate::options::RequestOptions;
use crate::pipeline::{AnswerFormat, Chat, Purpose, ReasoningEffort, Settings, Thinking};

#[derive(Deserialize, ToSchema)]
#[schema(example = json!({"messages": [{"role": "user", "content": "Hello!"}], "max_tokens": 32}))]
pub struct MessagesRequest {
    /// A last message from the assistant is continued.
    #[schema(min_items = 1)]
    messages: Vec<AnthropicMessage>,
    /// A block that starts with `x-anthropic-billing-header:` is dropped.
    #[schema(inline)]
    system: Option<TextOrList<TextBlock>>,
    tools: Option<Vec<AnthropicTool>>,
    tool_choice: Option<AnthropicToolChoice>,
    stop_sequences: Option<Vec<String>>,
    #[schema(inline)]
    thinking: Option<ThinkingConfig>,
    #[schema(inline)]
    output_config: Option<OutputConfig>,
    /// The older place of `output_config.format`.
    output_format: Option<OutputFormat>,
    /// Extra variables for the template.
    #[schema(value_type = Option<Object>)]
    chat_template_kwargs: Option<Map<String, Value>>,
    #[serde(flatten)]
    sampling: SamplingFields,
}

#[derive(Deserialize, ToSchema)]
struct AnthropicTool {
    /// A tool of any type but `custom` is left out, and named in `x-omitted-tools`.
    #[serde(rename = "type")]
    kind: Option<String>,
    name: Option<String>,
    description: Option<String>,
    #[schema(value_type = Option<Object>)]
    input_schema: Option<Value>,
    strict: Option<bool>,
}

#[derive(Deserialize, ToSchema)]
struct AnthropicToolChoice {
    #[serde(flatten)]
    #[schema(inline)]
    mode: ChoiceMode,
    disable_parallel_tool_use: Option<bool>,
}

#[derive(Deserialize, ToSchema)]
#[serde(tag = "type", rename_all = "snake_case")]
enum ChoiceMode {
    Auto,
    Any,
    None,
    Tool { name: String },
}

/// A model that cannot think ignores it. `budget_tokens` is not enforced.
#[derive(Deserialize, ToSchema)]
#[serde(tag = "type", rename_all = "snake_case")]
enum ThinkingConfig {
    Enabled,
    Adaptive,
    BetweenTools,
    Disabled,
}

#[derive(Default, Deserialize, ToSchema)]
struct OutputConfig {
    effort: Option<ReasoningEffort>,
    format: Option<OutputFormat>,
}

#[derive(Deserialize, ToSchema)]
#[serde(tag = "type", rename_all = "snake_case")]
enum OutputFormat {
    JsonSchema {
        #[schema(value_type = Object)]
        schema: Value,
    },
}

pub struct ParsedMessages {
    pub chat: Box<Chat>,
    pub settings: Settings,
    pub delivery: Delivery,
    pub tools: Offer,
    pub omitted_blocks: usize,
}

pub fn parse(body: Value, purpose: Purpose, limits: &RequestOptions) -> Result<ParsedMessages> {
    refuse_foreign_fields(&body)?;
    if purpose == Purpose::Generate && body["max_tokens"].is_null() {
        return Err(Error::invalid("max_tokens", "is missing; say how long the answer may be"));
    }
    let fields: MessagesRequest = json::read_with::<_, SamplingFields>(body)?;
    let (mut settings, delivery) = fields.sampling.check_single(0, limits)?;
    if let Some(stops) = fields.stop_sequences {
        settings.set_stops(stops, limits).map_err(|error| error.renamed("stop", "stop_sequences"))?;
    }
    let OutputConfig { effort, format } = fields.output_config.unwrap_or_default();
    let formats = [("output_config.format.schema", format), ("output_format.schema", fields.output_format)];
    if let Some((field, Some(OutputFormat::JsonSchema { schema }))) =
        formats.into_iter().find(|(_, sent)| sent.is_some())
    {
        let format = crate::format::schema(schema).map_err(|error| error.at(field))?;
        settings.format = Some(AnswerFormat { field, format, strict: false });
    }

    if fields.messages.is_empty() {
        return Err(Error::invalid("messages", "is empty; send at least one message"));
    }
    let mut messages = Vec::from_iter(fields.system.and_then(system_message));
    let mut omitted_blocks = 0;
    for (index, message) in fields.messages.into_iter().enumerate() {
        omitted_blocks += message.append_to(&mut messages, format!("messages[{index}]"))?;
    }
    let mut tools = offer(fields.tools.unwrap_or_default())?;
    let chat = Chat {
        tools: fields.tool_choice.map_or(Ok(ToolSettings::default()), |choice| choice.check(&tools))?,
        conversation: Conversation {
            tools: std::mem::take(&mut tools.functions),
            kwargs: fields.chat_template_kwargs.unwrap_or_default(),
            ..Conversation::new(messages)
        },
        thinking: Thinking {
            enabled: fields.thinking.map(|config| !matches!(config, ThinkingConfig::Disabled)),
            effort,
        },
        keeps_system_in_place: true,
        ..Chat::default()
    };
    Ok(ParsedMessages { chat: Box::new(chat), settings, delivery, tools, omitted_blocks })
}

fn offer(tools: Vec<AnthropicTool>) -> Result<Offer> {
    let mut offer = Offer::default();
    for (index, AnthropicTool { kind, name, description, input_schema, strict }) in
        tools.into_iter().enumerate()
    {
        let path = format!("tools[{index}]");
        match (kind.as_deref(), name, input_schema) {
            (Some("function"), ..) => {
                return Err(Error::invalid(
                    path,
                    r#"is in OpenAI's form; expected {"name": …, "input_schema": …}"#,
                ));
            }
            (Some(kind), name, _) if kind != "custom" => offer.omit(name.as_deref().unwrap_or(kind)),
            (_, None, _) => return Err(Error::invalid("name", "is missing").at(path)),
            (_, _, None) => return Err(Error::invalid("input_schema", "is missing").at(path)),
            (_, Some(name), parameters) => {
                let function = FunctionDefinition { name, description, parameters, strict };
                offer.add(function.into_tool(), path, "input_schema");
            }
        }
    }
    Ok(offer)
}

impl AnthropicToolChoice {
    fn check(self, tools: &Offer) -> Result<ToolSettings> {
        let choice = match self.mode {
            ChoiceMode::Auto => ToolChoice::Auto,
            ChoiceMode::None => ToolChoice::None,
            ChoiceMode::Any => ToolChoice::Required,
            ChoiceMode::Tool { name } if tools.omitted.contains(&name) => return Err(cannot_force(&name)),
            ChoiceMode::Tool { name } => ToolChoice::Named(name),
        };
        Ok(ToolSettings { choice, parallel: self.disable_parallel_tool_use != Some(true) })
    }
}
