//! The Responses API's items as messages. The reasoning, text and calls of one answer become one message again, so
//! that it renders as the model wrote it.

use serde::Deserialize;
use serde_json::{Map, Value};
use tengen_prompt::{Chunk, Content, Detail, Image, Message, Role, ToolCall, arguments_from_text, excerpt};
use utoipa::ToSchema;

use super::sealed::unseal;
use super::tools::{CUSTOM_INPUT, Callables};
use crate::error::{Error, Result};
use crate::json::{self, TextOrList, nested};

pub const NO_HISTORY: &str =
    "this server keeps no history; send all the items of the conversation in `input`";
/// Items that only OpenAI's servers can read or act on, beside the calls of their hosted tools.
const UNREADABLE: [&str; 6] =
    ["compaction", "configuration_update", "current_time_reminder", "mcp_", "program", "reasoning_deadline"];

#[derive(Deserialize, ToSchema)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum InputItem {
    /// Its `type` may be left out.
    Message(#[serde(deserialize_with = "nested")] MessageItem),
    Reasoning(#[serde(deserialize_with = "nested")] ReasoningItem),
    FunctionCall(#[serde(deserialize_with = "nested")] FunctionCallItem),
    CustomToolCall(#[serde(deserialize_with = "nested")] CustomCallItem),
    FunctionCallOutput(#[serde(deserialize_with = "nested")] CallOutputItem),
    CustomToolCallOutput(#[serde(deserialize_with = "nested")] CallOutputItem),
}

#[derive(Deserialize, ToSchema)]
pub struct MessageItem {
    /// `user`, `assistant`, `system` or `developer`.
    #[schema(example = "user")]
    role: String,
    #[schema(inline)]
    content: TextOrList<InputPart>,
}

#[derive(Deserialize, ToSchema)]
pub struct ReasoningItem {
    content: Option<Vec<TextPart>>,
    encrypted_content: Option<String>,
    /// Read if there is nothing else.
    summary: Option<Vec<TextPart>>,
}

#[derive(Deserialize, ToSchema)]
pub struct FunctionCallItem {
    call_id: Option<String>,
    namespace: Option<String>,
    name: String,
    arguments: String,
}

#[derive(Deserialize, ToSchema)]
pub struct CustomCallItem {
    call_id: Option<String>,
    namespace: Option<String>,
    name: String,
    input: String,
}

#[derive(Deserialize, ToSchema)]
pub struct CallOutputItem {
    call_id: Option<String>,
    #[schema(inline)]
    output: TextOrList<InputPart>,
}

#[derive(Deserialize, ToSchema)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum InputPart {
    #[serde(alias = "text")]
    InputText(#[serde(deserialize_with = "nested")] TextPart),
    OutputText(#[serde(deserialize_with = "nested")] TextPart),
    Refusal {
        refusal: String,
    },
    InputImage(#[serde(deserialize_with = "nested")] ImagePart),
    /// Refused.
    InputFile {},
}

#[derive(Deserialize, ToSchema)]
pub struct TextPart {
    text: String,
}

#[derive(Deserialize, ToSchema)]
pub struct ImagePart {
    /// An http or https address, or a data URL.
    image_url: Option<String>,
    #[schema(inline)]
    detail: Option<PartDetail>,
}

#[derive(Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
enum PartDetail {
    Auto,
    Low,
    #[serde(alias = "original")]
    High,
}

pub struct History<'a> {
    pub messages: Vec<Message>,
    /// Items that the model cannot be shown.
    pub omitted: usize,
    tools: &'a Callables,
    /// The latest item is a message, so the next one is another turn.
    after_message: bool,
}

impl<'a> History<'a> {
    pub fn new(messages: Vec<Message>, tools: &'a Callables) -> Self {
        Self { messages, omitted: 0, tools, after_message: false }
    }

    pub fn add(&mut self, mut item: Value, path: String) -> Result<()> {
        let Value::Object(fields) = &mut item else {
            return Err(Error::invalid(
                path,
                r#"expected an item such as {"role": "user", "content": "Hi"}"#,
            ));
        };
        let implied =
            if fields.len() == 1 && fields.contains_key("id") { "item_reference" } else { "message" };
        let kind = fields.get("type").and_then(Value::as_str).unwrap_or(implied).to_owned();
        let is_ours = ["function_call", "custom_tool_call"].iter().any(|ours| kind.starts_with(ours));
        match kind.as_str() {
            "item_reference" => Err(Error::invalid(path, NO_HISTORY)),
            // The request has taken its tools.
            "additional_tools" => Ok(()),
            _ if !is_ours && (kind.ends_with("_call") || kind.ends_with("_output")) => {
                self.add_hosted(&kind, std::mem::take(fields), path);
                Ok(())
            }
            _ if UNREADABLE.iter().any(|start| kind.starts_with(start)) => {
                self.omitted += 1;
                Ok(())
            }
            _ => {
                fields.insert("type".into(), kind.into());
                self.add_typed(json::read(item).map_err(|error| error.at(&path))?, path)
            }
        }
    }

    fn add_typed(&mut self, item: InputItem, path: String) -> Result<()> {
        let after_message = std::mem::replace(&mut self.after_message, matches!(item, InputItem::Message(_)));
        match item {
            InputItem::Message(MessageItem { role, content }) => {
                let Some(role) = Role::parse(&role).filter(|role| *role != Role::Tool) else {
                    let reason = format_args!(
                        "expected one of user, assistant, system, developer, got {:?}",
                        excerpt(&role, 40)
                    );
                    return Err(Error::invalid("role", reason).at(path));
                };
                let content = read_content(content, role, &format!("{path}.content"))?;
                match (self.open_turn().filter(|_| role == Role::Assistant && !after_message), content) {
                    (Some(Message { content: Content::Text(text), .. }), Content::Text(more)) => {
                        text.push_str(&more)
                    }
                    (_, content) => self.messages.push(Message { role, content, path, ..Message::default() }),
                }
            }
            InputItem::Reasoning(reasoning) => {
                if let Some(text) = reasoning.text() {
                    self.edit_turn(path, |turn| turn.reasoning.get_or_insert_default().push_str(&text));
                }
            }
            InputItem::FunctionCall(FunctionCallItem { call_id, namespace, name, arguments }) => {
                let name = self.tools.offered_name(namespace.as_deref(), &name);
                self.add_call(
                    ToolCall { id: call_id, name, arguments: arguments_from_text(&arguments) },
                    path,
                );
            }
            InputItem::CustomToolCall(CustomCallItem { call_id, namespace, name, input }) => {
                let name = self.tools.offered_name(namespace.as_deref(), &name);
                let arguments = Map::from_iter([(CUSTOM_INPUT.into(), input.into())]);
                self.add_call(ToolCall { id: call_id, name, arguments }, path);
            }
            InputItem::FunctionCallOutput(result) | InputItem::CustomToolCallOutput(result) => {
                let content = read_content(result.output, Role::Tool, &format!("{path}.output"))?;
                self.add_result(result.call_id, content, path);
            }
        }
        Ok(())
    }

    /// A call or a result of one of OpenAI's own tools. Those that a client ran, such as its shell, have a `call_id`.
    fn add_hosted(&mut self, kind: &str, mut fields: Map<String, Value>, path: String) {
        let id = fields.get("call_id").and_then(Value::as_str).map(String::from);
        fields.retain(|key, _| !["type", "id", "call_id"].contains(&key.as_str()));
        match kind.strip_suffix("_call") {
            _ if id.is_none() || kind.starts_with("computer") => return self.omitted += 1,
            Some(name) => self.add_call(ToolCall { id, name: name.into(), arguments: fields }, path),
            None => self.add_result(id, Content::Text(Value::from(fields).to_string()), path),
        }
        self.after_message = false;
    }

    fn add_call(&mut self, call: ToolCall, path: String) {
        self.edit_turn(path, |turn| turn.tool_calls.push(call));
    }

    fn add_result(&mut self, tool_call_id: Option<String>, content: Content, path: String) {
        self.messages.push(Message { role: Role::Tool, content, tool_call_id, path, ..Message::default() });
    }

    fn open_turn(&mut self) -> Option<&mut Message> {
        self.messages.last_mut().filter(|last| last.role == Role::Assistant)
    }

    /// Edits the assistant's turn that is open, or a new one.
    fn edit_turn(&mut self, path: String, edit: impl FnOnce(&mut Message)) {
        match self.open_turn() {
            Some(turn) => edit(turn),
            None => {
                edit(self.messages.push_mut(Message { role: Role::Assistant, path, ..Message::default() }))
            }
        }
    }
}

impl ReasoningItem {
    fn text(self) -> Option<String> {
        let joined = |parts: Option<Vec<TextPart>>| {
            let texts: Vec<_> = parts?.into_iter().map(|part| part.text).collect();
            Some(texts.join("\n\n")).filter(|text| !text.is_empty())
        };
        joined(self.content).or_else(|| unseal(&self.encrypted_content?)).or_else(|| joined(self.summary))
    }
}

fn read_content(content: TextOrList<InputPart>, role: Role, path: &str) -> Result<Content> {
    let chunk = |(index, part)| match part {
        InputPart::InputText(TextPart { text })
        | InputPart::OutputText(TextPart { text })
        | InputPart::Refusal { refusal: text } => Ok(Chunk::Text(text)),
        InputPart::InputImage(ImagePart { image_url: Some(source), detail }) => {
            let detail = match detail {
                None | Some(PartDetail::Auto) => Detail::Auto,
                Some(PartDetail::Low) => Detail::Low,
                Some(PartDetail::High) => Detail::High,
            };
            Ok(Chunk::Image(Image { source, detail, path: format!("{path}[{index}]") }))
        }
        InputPart::InputImage(_) => Err(Error::invalid(
            format_args!("{path}[{index}].image_url"),
            "is missing; this server stores no files",
        )),
        InputPart::InputFile {} => {
            Err(Error::invalid(format_args!("{path}[{index}]"), "file input is not supported; send its text"))
        }
    };
    match content {
        TextOrList::Text(text) => Ok(Content::Text(text)),
        TextOrList::List(parts) => {
            Ok(Content::of_chunks(parts.into_iter().enumerate().map(chunk).collect::<Result<_>>()?, role))
        }
    }
}
