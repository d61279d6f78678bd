//! Ollama's messages, which keep their pictures beside their text.

use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use tengen_prompt::{Content, Image, Message, Role, ToolCall};
use utoipa::ToSchema;

use crate::error::{Error, Result};

#[derive(Deserialize, ToSchema)]
pub struct OllamaMessage {
    /// `system`, `user`, `assistant` or `tool`.
    role: String,
    content: Option<String>,
    /// Base64. Each takes the next `[img]` in the text; the others go in front of it.
    images: Option<Vec<String>>,
    thinking: Option<String>,
    tool_calls: Option<Vec<OllamaToolCall>>,
    tool_name: Option<String>,
    tool_call_id: Option<String>,
    /// Only read to catch content under a wrong name. Ollama's clients leave out content that is empty.
    #[schema(ignore)]
    contents: Option<IgnoredAny>,
    #[schema(ignore)]
    text: Option<IgnoredAny>,
    #[schema(ignore)]
    parts: Option<IgnoredAny>,
}

#[derive(Deserialize, Serialize, ToSchema)]
pub struct OllamaToolCall {
    pub id: Option<String>,
    pub function: OllamaFunction,
}

#[derive(Deserialize, Serialize, ToSchema)]
pub struct OllamaFunction {
    pub index: Option<usize>,
    pub name: String,
    #[schema(value_type = Option<Object>)]
    pub arguments: Option<Map<String, Value>>,
}

impl OllamaMessage {
    pub fn check(self, index: usize) -> Result<Message> {
        let path = format!("messages[{index}]");
        let role = Role::parse(&self.role).ok_or_else(|| {
            Error::invalid(format_args!("{path}.role"), "expected one of system, user, assistant, tool")
        })?;
        if self.content.is_none() && self.contents.or(self.text).or(self.parts).is_some() {
            return Err(Error::invalid(
                format_args!("{path}.content"),
                "is missing; the message's text belongs there",
            ));
        }
        let filled = |text: Option<String>| text.filter(|text| !text.is_empty());
        let call = |OllamaToolCall { id, function }| ToolCall {
            id: filled(id),
            name: function.name,
            arguments: function.arguments.unwrap_or_default(),
        };
        let tool_calls: Vec<_> = self.tool_calls.into_iter().flatten().map(call).collect();
        if role != Role::Assistant && !tool_calls.is_empty() {
            let reason = "only an assistant message can call tools";
            return Err(Error::invalid(format_args!("{path}.tool_calls"), reason));
        }
        Ok(Message {
            role,
            content: content(self.content.unwrap_or_default(), self.images, &format!("{path}.images")),
            name: filled(self.tool_name),
            reasoning: filled(self.thinking),
            tool_calls,
            tool_call_id: filled(self.tool_call_id),
            extra: Map::new(),
            path,
        })
    }
}

/// `field` is where the images were sent.
pub fn content(text: String, images: Option<Vec<String>>, field: &str) -> Content {
    let image = |(index, source)| Image { source, path: format!("{field}[{index}]"), ..Image::default() };
    Content::with_image_tags(text, images.into_iter().flatten().enumerate().map(image).collect())
}
