//! Anthropic's messages, whose blocks hold calls, results and thinking as well as content.

use serde::Deserialize;
use serde_json::{Map, Value};
use tengen_prompt::{Chunk, Content, Image, Message, Role, ToolCall};
use utoipa::ToSchema;

use crate::error::{Error, Result};
use crate::json::{TextOrList, nested};

/// Differs between conversations, so at the start of a prompt it would defeat the prefix cache.
const BILLING_HEADER: &str = "x-anthropic-billing-header:";

#[derive(Deserialize, ToSchema)]
pub struct AnthropicMessage {
    #[schema(inline)]
    role: AnthropicRole,
    #[schema(inline)]
    content: TextOrList<ContentBlock>,
}

#[derive(Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
enum AnthropicRole {
    User,
    Assistant,
    System,
}

#[derive(Deserialize, ToSchema)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum ContentBlock {
    Text(#[serde(deserialize_with = "nested")] TextBlock),
    Image(#[serde(deserialize_with = "nested")] ImageBlock),
    Document(#[serde(deserialize_with = "nested")] DocumentBlock),
    SearchResult(#[serde(deserialize_with = "nested")] SearchResultBlock),
    ToolReference(#[serde(deserialize_with = "nested")] ToolReferenceBlock),
    ToolUse(#[serde(deserialize_with = "nested")] ToolUseBlock),
    ToolResult(#[serde(deserialize_with = "nested")] ToolResultBlock),
    Thinking(#[serde(deserialize_with = "nested")] ThinkingBlock),
    /// Only its author can read it.
    RedactedThinking {},
    /// A summary that stands for earlier turns.
    Compaction {
        content: Option<String>,
    },
    /// The work of Anthropic's own servers, under this type or a like one. It is counted in `x-omitted-parts`.
    #[serde(alias = "web_search_tool_result", alias = "web_fetch_tool_result", alias = "advisor_tool_result")]
    #[serde(alias = "code_execution_tool_result", alias = "bash_code_execution_tool_result")]
    #[serde(alias = "text_editor_code_execution_tool_result", alias = "tool_search_tool_result")]
    #[serde(alias = "mcp_tool_use", alias = "mcp_tool_result", alias = "mcp_tool_listing")]
    #[serde(alias = "container_upload", alias = "tool_addition", alias = "tool_removal", alias = "fallback")]
    ServerToolUse {},
}

#[derive(Deserialize, ToSchema)]
pub struct TextBlock {
    text: String,
}

#[derive(Deserialize, ToSchema)]
pub struct ImageBlock {
    #[schema(inline)]
    source: ImageBlockSource,
}

#[derive(Deserialize, ToSchema)]
#[serde(tag = "type", rename_all = "snake_case")]
enum ImageBlockSource {
    Base64 { data: String },
    Url { url: String },
}

/// Its title and its context come before it, each on a line.
#[derive(Deserialize, ToSchema)]
pub struct DocumentBlock {
    #[schema(inline)]
    source: DocumentSource,
    title: Option<String>,
    context: Option<String>,
}

#[derive(Deserialize, ToSchema)]
#[serde(tag = "type", rename_all = "snake_case")]
enum DocumentSource {
    Text {
        data: String,
    },
    Content {
        #[schema(value_type = Value)]
        content: TextOrList<ContentBlock>,
    },
    /// A PDF or a stored file, which is refused.
    #[serde(other)]
    Base64,
}

/// Its title and its source come before it, each on a line.
#[derive(Deserialize, ToSchema)]
pub struct SearchResultBlock {
    title: String,
    source: String,
    content: Vec<TextBlock>,
}

#[derive(Deserialize, ToSchema)]
pub struct ToolReferenceBlock {
    tool_name: String,
}

#[derive(Deserialize, ToSchema)]
pub struct ToolUseBlock {
    id: String,
    name: String,
    #[schema(value_type = Object)]
    input: Map<String, Value>,
}

#[derive(Deserialize, ToSchema)]
pub struct ToolResultBlock {
    tool_use_id: String,
    /// A string, or a list of blocks of content.
    #[schema(value_type = Option<Value>)]
    content: Option<TextOrList<ContentBlock>>,
    /// Reaches the template under this name.
    is_error: Option<bool>,
}

#[derive(Deserialize, ToSchema)]
pub struct ThinkingBlock {
    /// Its signature is not checked.
    thinking: String,
}

/// `None` if nothing is left of it.
pub fn system_message(system: TextOrList<TextBlock>) -> Option<Message> {
    let content = match system {
        TextOrList::Text(text) if text.starts_with(BILLING_HEADER) => {
            Content::Text(text.split_once('\n')?.1.into())
        }
        TextOrList::Text(text) => Content::Text(text),
        TextOrList::List(blocks) => {
            let texts =
                blocks.into_iter().map(|block| block.text).filter(|text| !text.starts_with(BILLING_HEADER));
            Content::Text(texts.collect())
        }
    };
    (content != Content::default()).then(|| Message {
        role: Role::System,
        content,
        path: "system".into(),
        ..Message::default()
    })
}

impl AnthropicMessage {
    /// Each result becomes a message of its own, and the rest follows them. Counts the blocks left out.
    pub fn append_to(self, messages: &mut Vec<Message>, path: String) -> Result<usize> {
        let role = match self.role {
            AnthropicRole::User => Role::User,
            AnthropicRole::Assistant => Role::Assistant,
            AnthropicRole::System => Role::System,
        };
        let mut message = Message { role, path, ..Message::default() };
        let blocks = match self.content {
            TextOrList::Text(text) => {
                messages.push(Message { content: Content::Text(text), ..message });
                return Ok(0);
            }
            TextOrList::List(blocks) => blocks,
        };
        let (mut chunks, mut omitted, before) = (Vec::new(), 0, messages.len());
        for (index, block) in blocks.into_iter().enumerate() {
            let path = format!("{}.content[{index}]", message.path);
            match (block, role) {
                (ContentBlock::Thinking(block), Role::Assistant) => {
                    message.reasoning.get_or_insert_default().push_str(&block.thinking);
                }
                (ContentBlock::RedactedThinking {}, Role::Assistant) => {}
                (ContentBlock::ServerToolUse {}, _) => omitted += 1,
                (ContentBlock::ToolUse(ToolUseBlock { id, name, input }), Role::Assistant) => {
                    message.tool_calls.push(ToolCall { id: Some(id), name, arguments: input });
                }
                (ContentBlock::ToolResult(result), Role::User) => messages.push(result.into_message(path)?),
                (block, _) => block.append_to(&mut chunks, path)?,
            }
        }
        if !chunks.is_empty() || messages.len() == before {
            messages.push(Message { content: Content::of_chunks(chunks, role), ..message });
        }
        Ok(omitted)
    }
}

impl ToolResultBlock {
    fn into_message(self, path: String) -> Result<Message> {
        let mut chunks = Vec::new();
        if let Some(content) = self.content {
            append_all(content, &mut chunks, &format!("{path}.content"))?;
        }
        Ok(Message {
            role: Role::Tool,
            content: Content::of_chunks(chunks, Role::Tool),
            tool_call_id: Some(self.tool_use_id),
            extra: Map::from_iter(
                self.is_error.filter(|failed| *failed).map(|_| ("is_error".into(), true.into())),
            ),
            path,
            ..Message::default()
        })
    }
}

impl ContentBlock {
    fn append_to(self, chunks: &mut Vec<Chunk>, path: String) -> Result<()> {
        let line = |text: String| Chunk::Text(text + "\n");
        match self {
            Self::Text(TextBlock { text }) => chunks.push(Chunk::Text(text)),
            Self::Compaction { content } => chunks.extend(content.map(line)),
            Self::ToolReference(reference) => chunks.push(line(reference.tool_name)),
            Self::Image(ImageBlock {
                source: ImageBlockSource::Base64 { data: source } | ImageBlockSource::Url { url: source },
            }) => {
                chunks.push(Chunk::Image(Image { source, path, ..Image::default() }));
            }
            Self::SearchResult(SearchResultBlock { title, source, content }) => {
                chunks.extend(
                    [title, source].into_iter().chain(content.into_iter().map(|block| block.text)).map(line),
                );
            }
            Self::Document(DocumentBlock { source, title, context }) => {
                chunks.extend(title.into_iter().chain(context).map(line));
                match source {
                    DocumentSource::Text { data } => chunks.push(Chunk::Text(data)),
                    DocumentSource::Content { content } => {
                        append_all(content, chunks, &format!("{path}.source.content"))?
                    }
                    DocumentSource::Base64 => {
                        let reason = "PDFs and stored files are not supported; send the document's text";
                        return Err(Error::invalid("source", reason).at(path));
                    }
                }
            }
            Self::ToolResult(_) => {
                return Err(Error::invalid(path, "a tool_result belongs in a user message"));
            }
            Self::ToolUse(_) | Self::ServerToolUse {} | Self::Thinking(_) | Self::RedactedThinking {} => {
                return Err(Error::invalid(path, "tool_use and thinking belong in an assistant message"));
            }
        }
        Ok(())
    }
}

fn append_all(content: TextOrList<ContentBlock>, chunks: &mut Vec<Chunk>, path: &str) -> Result<()> {
    let blocks = match content {
        TextOrList::Text(text) => vec![ContentBlock::Text(TextBlock { text })],
        TextOrList::List(blocks) => blocks,
    };
    blocks
        .into_iter()
        .enumerate()
        .try_for_each(|(index, block)| block.append_to(chunks, format!("{path}[{index}]")))
}
