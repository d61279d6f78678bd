//! Messages as JSON, in the form that chat completions and transformers' templates share. The types are
//! both the parser and the OpenAPI schema.

mod arguments;
mod content;
mod reader;
mod surrogates;

use serde::Deserialize;
use serde::de::{Deserializer, Error as _};
use serde_json::{Map, Value, json};
use utoipa::ToSchema;
use utoipa::openapi::{ObjectBuilder, Type, schema::SchemaType};

pub use self::arguments::arguments_from_text;
use self::content::MessageContent;
use self::reader::{invalid, mismatch, quoted, read};
pub use self::surrogates::replace_lone_surrogates;
use crate::{Chunk, Content, Error, Message, Role, ToolCall};

const ROLES: [&str; 5] = ["system", "developer", "user", "assistant", "tool"];

/// Other fields reach the chat template as they are.
#[derive(Deserialize, ToSchema)]
#[serde(expecting = r#"a message such as {"role": "user", "content": "Hi"}"#)]
pub struct ChatMessage {
    #[serde(deserialize_with = "role")]
    #[schema(schema_with = roles)]
    role: Role,
    #[schema(inline)]
    content: Option<MessageContent>,
    /// Added to the content.
    refusal: Option<String>,
    tool_calls: Option<MessageToolCalls>,
    /// The deprecated form of `tool_calls`.
    function_call: Option<MessageFunction>,
    name: Option<String>,
    tool_call_id: Option<String>,
    #[schema(value_type = Option<String>)]
    reasoning_content: Option<Value>,
    #[schema(ignore)]
    thinking: Option<Value>,
    #[schema(ignore)]
    reasoning: Option<Value>,
    #[schema(ignore)]
    audio: Option<Value>,
    #[schema(ignore)]
    images: Option<Value>,
}

#[derive(Deserialize, ToSchema)]
#[serde(expecting = "a list of tool calls")]
struct MessageToolCalls(Vec<MessageToolCall>);

#[derive(Deserialize, ToSchema)]
#[serde(expecting = "a tool call with id and function")]
struct MessageToolCall {
    #[serde(rename = "type", default, deserialize_with = "function_type")]
    #[schema(schema_with = function_tag)]
    _type: (),
    id: Option<String>,
    function: MessageFunction,
}

#[derive(Deserialize, ToSchema)]
#[serde(expecting = "an object with name and arguments")]
struct MessageFunction {
    name: FunctionName,
    #[serde(default, deserialize_with = "arguments")]
    #[schema(schema_with = object_or_string)]
    arguments: Map<String, Value>,
}

#[derive(Deserialize, ToSchema)]
#[serde(expecting = "the function's name")]
struct FunctionName(String);

/// Reads a request's `messages`. An error names the field and says what belongs there.
pub fn messages_from_json(messages: Value) -> Result<Vec<Message>, Error> {
    let read_message = |(index, json)| {
        let path = format!("messages[{index}]");
        message(json, &path).map_err(|error| located(&path, error))
    };
    match messages {
        Value::Array(list) if list.is_empty() => {
            Err(Error::invalid("messages", "is empty; send at least one message"))
        }
        Value::Array(list) => list.into_iter().enumerate().map(read_message).collect(),
        other => Err(located("messages", mismatch("", &other, "a list of messages"))),
    }
}

fn located(path: &str, error: serde_json::Error) -> Error {
    let text = error.to_string();
    let (within, reason) = text.split_once(": ").unwrap_or(("", &text));
    Error::invalid(format_args!("{path}{within}"), reason)
}

fn message(mut json: Value, path: &str) -> serde_json::Result<Message> {
    let lacks_content = json.get("content").is_none();
    json.get_mut("tool_calls").and_then(Value::as_array_mut).into_iter().flatten().for_each(as_function_call);
    let sent: ChatMessage = read(&mut json)?;
    let mut extra = json.as_object_mut().map(std::mem::take).unwrap_or_default();
    let has_unknown_fields = extra.values().any(|value| !value.is_null());
    let (mut content, thought) = sent.content.map(|content| content.into_content(path)).unwrap_or_default();
    if sent.role != Role::Assistant && thought.is_some() {
        return Err(invalid(".content", "only an assistant message can have a thinking chunk"));
    }
    match &mut content {
        Content::Text(text) => text.extend(sent.refusal),
        Content::Chunks(chunks) => chunks.extend(sent.refusal.map(Chunk::Text)),
    }
    let mut reasoning = thought;
    let values = [sent.reasoning_content, sent.thinking, sent.reasoning];
    for (key, value) in ["reasoning_content", "thinking", "reasoning"].into_iter().zip(values) {
        match value {
            Some(Value::String(text)) => reasoning = reasoning.or(Some(text)),
            // Some clients keep a structure of their own under these names, which is left to the template.
            other => extra.extend(other.map(|value| (key.into(), value))),
        }
    }
    let listed = sent.tool_calls.into_iter().flat_map(|calls| calls.0).map(|call| (call.id, call.function));
    let calls = listed.chain(sent.function_call.map(|function| (None, function)));
    let tool_calls: Vec<_> = calls
        .map(|(id, MessageFunction { name, arguments })| ToolCall { id, name: name.0, arguments })
        .collect();
    if sent.role != Role::Assistant && !tool_calls.is_empty() {
        return Err(invalid(".tool_calls", "only an assistant message can call tools"));
    }
    for (key, value, instead) in [
        (".audio", sent.audio, "its transcript as text"),
        (".images", sent.images, "image_url chunks in content"),
    ] {
        if value.is_some_and(|value| value != Value::Array(Vec::new())) {
            return Err(invalid(key, format_args!("is not supported; send {instead}")));
        }
    }
    let is_empty = content == Content::default() && reasoning.is_none() && tool_calls.is_empty();
    if lacks_content && is_empty && (sent.role != Role::Assistant || has_unknown_fields) {
        return Err(mismatch(".content", &Value::Null, "a string or a list of chunks"));
    }
    let (role, name, tool_call_id) = (sent.role, sent.name, sent.tool_call_id.filter(|id| !id.is_empty()));
    Ok(Message { role, content, name, reasoning, tool_calls, tool_call_id, extra, path: path.into() })
}

/// A custom tool takes free text, which templates know only as a function's one argument.
fn as_function_call(call: &mut Value) {
    if call["type"] == "custom" && call["custom"].is_object() {
        let function =
            json!({"name": call["custom"]["name"], "arguments": {"input": call["custom"]["input"].take()}});
        *call = json!({"id": call["id"], "function": function});
    }
}

fn role<'de, D: Deserializer<'de>>(field: D) -> Result<Role, D::Error> {
    let (json, expected) = (Value::deserialize(field)?, || format!("one of {}", ROLES.join(", ")));
    let name = json.as_str().ok_or_else(|| D::Error::custom(mismatch("", &json, expected())))?;
    let unknown = || invalid("", format_args!("unknown role {}; expected {}", quoted(name), expected()));
    Role::parse(name).ok_or_else(|| D::Error::custom(unknown()))
}

/// The schema of a keyword.
pub fn one_of(words: &[&str]) -> ObjectBuilder {
    ObjectBuilder::new().schema_type(Type::String).enum_values(Some(words.iter().copied()))
}

pub fn function_tag() -> ObjectBuilder {
    one_of(&["function"])
}

fn roles() -> ObjectBuilder {
    one_of(&ROLES)
}

fn object_or_string() -> ObjectBuilder {
    let types = SchemaType::from_iter([Type::String, Type::Object]);
    ObjectBuilder::new().schema_type(types).description(Some("A JSON object, or a string of one."))
}

fn function_type<'de, D: Deserializer<'de>>(field: D) -> Result<(), D::Error> {
    let other = Option::<Value>::deserialize(field)?.filter(|json| json != "function");
    other.map_or(Ok(()), |json| Err(D::Error::custom(mismatch("", &json, r#""function""#))))
}

fn arguments<'de, D: Deserializer<'de>>(field: D) -> Result<Map<String, Value>, D::Error> {
    match Value::deserialize(field)? {
        Value::Object(arguments) => Ok(arguments),
        Value::String(text) => Ok(arguments_from_text(&text)),
        Value::Null => Ok(Map::new()),
        other => Err(D::Error::custom(mismatch("", &other, "a JSON object, or a string that holds one"))),
    }
}
