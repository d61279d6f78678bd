//! The bodies of `/api/chat` and `/api/generate`. Both become the same conversation.

use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};
use tengen_output::Format;
use tengen_prompt::{Conversation, LayoutPolicy, Message, Role};
use tengen_proto::Logprobs;
use utoipa::ToSchema;

use super::message::{self, OllamaMessage};
use super::options::Options;
use super::reply::{ReplyOptions, Route};
use crate::error::{Error, Result};
use crate::numbers::Integer;
use crate::pipeline::{AnswerFormat, CacheSalt, Chat, Input, Pipeline, Raw, Settings};
use crate::{format, json};

#[derive(Deserialize, ToSchema)]
#[schema(example = json!({"model": "any", "messages": [{"role": "user", "content": "Hello!"}], "options": {"num_predict": 32}}))]
pub struct OllamaChatRequest {
    /// With none, nothing is generated: the model is always loaded.
    messages: Option<Vec<OllamaMessage>>,
    /// Functions, as OpenAI spells them.
    #[schema(value_type = Option<Vec<Object>>)]
    tools: Option<Vec<Value>>,
    #[serde(flatten)]
    common: OllamaFields,
}

#[derive(Deserialize, ToSchema)]
#[schema(example = json!({"model": "any", "prompt": "Hello!", "options": {"num_predict": 32}}))]
pub struct OllamaGenerateRequest {
    /// One user turn.
    prompt: Option<String>,
    /// Base64.
    images: Option<Vec<String>>,
    system: Option<String>,
    /// A Go template. Needs `--allow-request-templates`.
    template: Option<String>,
    /// The text after the gap. Needs a template that reads it.
    suffix: Option<String>,
    /// Use the prompt as it is, with no template.
    raw: Option<bool>,
    /// From an earlier answer, to go on from there.
    context: Option<Vec<u32>>,
    #[serde(flatten)]
    common: OllamaFields,
}

#[derive(Deserialize, ToSchema)]
struct OllamaFields {
    /// An adapter's name chooses it. Any other reaches the model, unless the server has `--strict-model-names`.
    model: Option<String>,
    /// One of the server's LoRA adapters.
    adapter_id: Option<String>,
    /// True by default.
    stream: Option<bool>,
    /// `"json"` for any object, or a JSON Schema.
    format: Option<Value>,
    options: Option<Options>,
    /// True, false, `"low"`, `"medium"`, `"high"` or `"max"`. By default, true if the model can think.
    think: Option<Value>,
    /// Changes nothing: the model stays loaded.
    keep_alive: Option<Value>,
    /// Whether the oldest turns go if the prompt is too long. True by default.
    truncate: Option<bool>,
    logprobs: Option<bool>,
    top_logprobs: Option<Integer>,
    /// The same as in `options`, and wins over it.
    priority: Option<Integer>,
    /// Likewise.
    cache_salt: Option<CacheSalt>,
    /// Answer with the rendered prompt, and generate nothing.
    #[serde(rename = "_debug_render_only")]
    render_only: Option<bool>,
}

/// What a request comes to.
pub enum Task {
    /// It only asks to load or unload the model, and gets this `done_reason`.
    Nothing(&'static str),
    Render(Input, Settings),
    Generate(Input, Settings),
}

/// Field names match in any letter case.
fn read<T: DeserializeOwned>(mut body: Value) -> Result<T> {
    json::fold_keys(&mut body);
    for message in items(&mut body, "messages") {
        json::fold_keys(message);
        items(message, "tool_calls").for_each(fold_function);
    }
    items(&mut body, "tools").for_each(fold_function);
    body.get_mut("options").into_iter().for_each(Options::normalize);
    json::read_with::<_, OllamaFields>(body)
}

fn items<'a>(object: &'a mut Value, key: &str) -> impl Iterator<Item = &'a mut Value> {
    object.get_mut(key).and_then(Value::as_array_mut).into_iter().flatten()
}

/// A tool or a call. The names inside its schema or its arguments are the client's own.
fn fold_function(tool: &mut Value) {
    json::fold_keys(tool);
    tool.get_mut("function").into_iter().for_each(json::fold_keys);
}

pub fn parse_chat(body: Value, pipeline: &Pipeline) -> Result<(Task, ReplyOptions)> {
    let OllamaChatRequest { messages, tools, common } = read(body)?;
    let messages = messages.into_iter().flatten().enumerate().map(|(index, message)| message.check(index));
    let messages: Vec<_> = messages.collect::<Result<_, _>>()?;
    let conversation = Conversation { tools: tools.unwrap_or_default(), ..Conversation::new(messages) };
    let input = (!conversation.messages.is_empty()).then(|| common.chat(conversation, Vec::new(), pipeline));
    common.task(input.transpose()?, Route::Chat, pipeline)
}

pub fn parse_generate(body: Value, pipeline: &Pipeline) -> Result<(Task, ReplyOptions)> {
    let fields: OllamaGenerateRequest = read(body)?;
    let [prompt, system, template, suffix] = [fields.prompt, fields.system, fields.template, fields.suffix]
        .map(|text| text.filter(|text| !text.is_empty()));
    let (raw, context) = (fields.raw.unwrap_or(false), fields.context.unwrap_or_default());
    if raw && (system.is_some() || template.is_some() || suffix.is_some() || !context.is_empty()) {
        return Err(Error::invalid("raw", "raw mode does not support template, system, suffix, or context"));
    }
    if template.is_some() && !pipeline.options.allow_request_templates {
        return Err(Error::invalid("template", "is refused unless the server has --allow-request-templates"));
    }
    if suffix.is_some() && template.is_none() && !pipeline.renderer().capabilities().insert {
        return Err(fields.common.lacks("suffix", "insert", pipeline));
    }

    let empty = prompt.is_none() && suffix.is_none() && fields.images.as_ref().is_none_or(Vec::is_empty);
    let content = message::content(prompt.unwrap_or_default(), fields.images, "images");
    let input = if empty {
        None
    } else if raw {
        Some(Input::Raw(Raw { field: "prompt".into(), content, ..Raw::default() }))
    } else {
        let system = system.map(|text| Message { path: "system".into(), ..Message::new(Role::System, text) });
        let user = Message { content, path: "prompt".into(), ..Message::default() };
        let messages = system.into_iter().chain([user]).collect();
        let conversation = Conversation { go_template: template, suffix, ..Conversation::new(messages) };
        Some(fields.common.chat(conversation, context, pipeline)?)
    };
    fields.common.task(input, Route::Generate { context: !raw }, pipeline)
}

impl OllamaFields {
    fn model(&self, pipeline: &Pipeline) -> Result<String> {
        pipeline.options.names.echo(self.model.as_deref())
    }

    fn lacks(&self, field: &str, capability: &str, pipeline: &Pipeline) -> Error {
        let lacking = |model| Error::invalid(field, format_args!("{model:?} does not support {capability}"));
        self.model(pipeline).map_or_else(|error| error, lacking)
    }

    fn chat(&self, conversation: Conversation, context: Vec<u32>, pipeline: &Pipeline) -> Result<Input> {
        let kwargs = self.thinking(conversation.go_template.is_some(), pipeline)?;
        Ok(Input::Chat(Box::new(Chat {
            conversation: Conversation { kwargs, ..conversation }.with_layout(LayoutPolicy::Merged),
            truncate: self.truncate.unwrap_or(true),
            context,
            ..Chat::default()
        })))
    }

    /// The template variables that `think` stands for.
    fn thinking(&self, own_template: bool, pipeline: &Pipeline) -> Result<Map<String, Value>> {
        let able = pipeline.renderer().capabilities().thinking;
        let mut variables = Map::new();
        let wanted = match &self.think {
            None if able => true,
            None => return Ok(variables),
            Some(Value::Bool(wanted)) => *wanted,
            Some(Value::String(level)) if ["low", "medium", "high", "max"].contains(&level.as_str()) => {
                variables.insert("reasoning_effort".into(), level.as_str().into());
                true
            }
            Some(_) => {
                let reason = r#"expected true, false, "low", "medium", "high" or "max""#;
                return Err(Error::invalid("think", reason));
            }
        };
        if wanted && !able && !own_template {
            return Err(self.lacks("think", "thinking", pipeline));
        }
        // Model families differ on the name.
        variables.extend(["enable_thinking", "thinking"].map(|name| (name.into(), wanted.into())));
        Ok(variables)
    }

    fn task(self, input: Option<Input>, route: Route, pipeline: &Pipeline) -> Result<(Task, ReplyOptions)> {
        let logprobs = self.logprobs.unwrap_or(false);
        let stream = self.stream.unwrap_or(true);
        let wanted = ReplyOptions { route, model: self.model(pipeline)?, stream, logprobs };
        let mut settings =
            self.options.unwrap_or_default().check(&pipeline.options).map_err(|error| error.at("options"))?;
        settings.streamed = stream;
        settings.adapter =
            pipeline.options.names.adapter(self.model.as_deref(), self.adapter_id.as_deref())?;
        settings.set_sharing(self.priority, self.cache_salt);
        let kind = if logprobs { Logprobs::Model } else { Logprobs::None };
        settings.set_logprobs(kind, "top_logprobs", self.top_logprobs, &pipeline.options)?;
        if !logprobs {
            settings.sampling.top_logprobs = 0;
        }
        let format = match self.format {
            None => None,
            Some(Value::String(word)) if word.is_empty() => None,
            Some(Value::String(word)) if word == "json" => Some(Format::JsonObject),
            Some(schema) => {
                let unknown = |_| Error::invalid("format", r#"expected "json" or a JSON Schema object"#);
                Some(format::schema(schema).map_err(unknown)?)
            }
        };
        settings.format = format.map(|format| AnswerFormat { field: "format", format, strict: false });
        let task = match input {
            None if self.keep_alive.is_some_and(is_zero) => Task::Nothing("unload"),
            None => Task::Nothing("load"),
            Some(input) if self.render_only == Some(true) => Task::Render(input, settings),
            Some(input) => Task::Generate(input, settings),
        };
        Ok((task, wanted))
    }
}

/// A duration in seconds, or in Go's notation such as `"0s"`.
fn is_zero(duration: Value) -> bool {
    match duration {
        Value::String(text) => text.trim_end_matches(char::is_alphabetic).parse() == Ok(0.0),
        number => number.as_f64() == Some(0.0),
    }
}
