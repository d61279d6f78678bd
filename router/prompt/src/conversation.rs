//! The one conversation that every dialect is turned into.

use serde_json::{Map, Value};

/// Messages, tools and the settings that reach the template.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Conversation {
    pub messages: Vec<Message>,
    /// Tool definitions in OpenAI's form, as sent.
    pub tools: Vec<Value>,
    /// How messages are arranged. The field keeps its released name; set it with [`Conversation::with_layout`].
    pub dialect: LayoutPolicy,
    /// Extra template variables (`chat_template_kwargs`).
    pub kwargs: Map<String, Value>,
    pub add_generation_prompt: Option<bool>,
    pub continue_final_message: Option<bool>,
    /// A Go template that replaces the model's for this request.
    pub go_template: Option<String>,
    /// The text after the gap, for fill-in-the-middle.
    pub suffix: Option<String>,
}

/// Decides what the `auto` settings for merging and system placement try first.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum LayoutPolicy {
    /// Messages are merged or moved only if the template needs it.
    #[default]
    AsSent,
    /// Neighbours are merged, and system text goes first.
    Merged,
}

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Message {
    pub role: Role,
    pub content: Content,
    pub name: Option<String>,
    pub reasoning: Option<String>,
    pub tool_calls: Vec<ToolCall>,
    /// Makes the message a tool result whatever its role, so truncation keeps it with its call.
    pub tool_call_id: Option<String>,
    /// Fields that only the template may know, such as `tool_plan`. Those above stay as nulls, which keeps
    /// the order of all for a template that prints a whole message.
    pub extra: Map<String, Value>,
    /// Where the request has it, such as `messages[2]`. Empty if the server made it.
    pub path: String,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Role {
    System,
    #[default]
    User,
    Assistant,
    Tool,
}

/// A plain string and a list of one text chunk differ: templates can tell them apart.
#[derive(Debug, Clone, PartialEq)]
pub enum Content {
    Text(String),
    Chunks(Vec<Chunk>),
}

#[derive(Debug, Clone, PartialEq)]
pub enum Chunk {
    Text(String),
    Image(Image),
}

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Image {
    /// An address, a data URL or bare base64.
    pub source: String,
    pub detail: Detail,
    /// Where the request has it, such as `messages[2].content[0]`.
    pub path: String,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Detail {
    #[default]
    Auto,
    Low,
    High,
}

#[derive(Debug, Clone, Default, PartialEq)]
pub struct ToolCall {
    pub id: Option<String>,
    pub name: String,
    pub arguments: Map<String, Value>,
}

impl Conversation {
    pub fn new(messages: Vec<Message>) -> Self {
        Self { messages, ..Self::default() }
    }

    pub fn with_layout(self, policy: LayoutPolicy) -> Self {
        Self { dialect: policy, ..self }
    }

    /// Every image, in the order that expansions are given and slots are numbered.
    pub fn images(&self) -> impl Iterator<Item = &Image> {
        self.messages.iter().flat_map(|message| message.content.images())
    }

    /// Whether the reply continues the last message instead of opening a turn.
    pub fn continues(&self) -> bool {
        let unfinished = |last: &Message| last.role == Role::Assistant && last.tool_calls.is_empty();
        self.continue_final_message
            .unwrap_or(self.add_generation_prompt.is_none() && self.messages.last().is_some_and(unfinished))
    }
}

impl Message {
    pub fn new(role: Role, text: impl Into<String>) -> Self {
        Self { role, content: Content::Text(text.into()), ..Self::default() }
    }

    pub(crate) fn is_tool_result(&self) -> bool {
        self.role == Role::Tool || self.tool_call_id.is_some()
    }
}

impl Role {
    /// Reads a role in any letter case. `developer` is `system`, and the older `function` is `tool`.
    pub fn parse(name: &str) -> Option<Self> {
        match name.to_ascii_lowercase().as_str() {
            "system" | "developer" => Some(Self::System),
            "user" => Some(Self::User),
            "assistant" => Some(Self::Assistant),
            "tool" | "function" => Some(Self::Tool),
            _ => None,
        }
    }

    pub fn as_str(self) -> &'static str {
        match self {
            Self::System => "system",
            Self::User => "user",
            Self::Assistant => "assistant",
            Self::Tool => "tool",
        }
    }
}

impl Default for Content {
    fn default() -> Self {
        Self::Text(String::new())
    }
}

impl Content {
    /// The content of a dialect that has only lists. Text alone becomes a string, as chat completions would have it,
    /// except in a user's message, where a string is searched for markdown.
    pub fn of_chunks(chunks: Vec<Chunk>, role: Role) -> Self {
        let is_list = role == Role::User && !chunks.is_empty();
        let content = Self::Chunks(chunks);
        if is_list || content.images().next().is_some() { content } else { Self::Text(content.text()) }
    }

    /// All the text, with nothing between the chunks.
    pub fn text(&self) -> String {
        fn text_of(chunk: &Chunk) -> &str {
            if let Chunk::Text(text) = chunk { text } else { "" }
        }
        match self {
            Self::Text(text) => text.clone(),
            Self::Chunks(chunks) => chunks.iter().map(text_of).collect(),
        }
    }

    pub fn images(&self) -> impl Iterator<Item = &Image> {
        let chunks = match self {
            Self::Text(_) => &[][..],
            Self::Chunks(chunks) => chunks,
        };
        chunks.iter().filter_map(|chunk| match chunk {
            Chunk::Image(image) => Some(image),
            Chunk::Text(_) => None,
        })
    }

    /// Each image takes the next `[img]` in the text, and those left over go in front, in order.
    pub fn with_image_tags(text: String, mut images: Vec<Image>) -> Self {
        if images.is_empty() {
            return Self::Text(text);
        }
        let mut pieces = text.splitn(images.len() + 1, "[img]");
        let tags = pieces.clone().count() - 1;
        let mut chunks: Vec<Chunk> = images.split_off(tags).into_iter().map(Chunk::Image).collect();
        let mut next_text =
            || pieces.next().filter(|piece| !piece.is_empty()).map(|piece| Chunk::Text(piece.to_owned()));
        chunks.extend(next_text());
        for image in images {
            chunks.push(Chunk::Image(image));
            chunks.extend(next_text());
        }
        Self::Chunks(chunks)
    }
}
