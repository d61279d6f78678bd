//! A conversation on its way to a template, with the origin marked on all its text.

use serde_json::{Map, Value};
use tengen_jinja::{Origin, Text};

use crate::{Chunk, Content, Conversation, Message, Role, ToolCall};

#[derive(Debug, Clone, Default, PartialEq)]
pub(crate) struct Turn<'a> {
    pub role: Role,
    pub parts: Vec<Part>,
    /// Whether the content came as a list.
    pub listed: bool,
    pub name: Option<&'a str>,
    pub reasoning: Option<Text>,
    /// The reasoning reaches the template as the first chunk of the content.
    pub reasoning_as_chunk: bool,
    pub calls: Vec<(&'a ToolCall, Origin)>,
    pub tool_call_id: Option<&'a str>,
    pub extra: Vec<&'a Map<String, Value>>,
}

#[derive(Debug, Clone, PartialEq)]
pub(crate) enum Part {
    Text(Text),
    /// Numbered as in `Conversation::images`.
    Image(u32),
}

/// Something that the prompt should show. `Origin::piece` is its index.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Piece<'a> {
    pub message: &'a Message,
    pub kind: PieceKind,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum PieceKind {
    Content,
    Chunk(usize),
    Call(usize),
}

pub(crate) struct Annotated<'a> {
    pub turns: Vec<Turn<'a>>,
    pub pieces: Vec<Piece<'a>>,
}

impl<'a> Annotated<'a> {
    /// Takes the messages from `start` on, and the system messages before it.
    pub fn new(conversation: &'a Conversation, start: usize) -> Self {
        let mut annotated = Self { turns: Vec::new(), pieces: Vec::new() };
        let mut first_image = 0;
        for (index, message) in conversation.messages.iter().enumerate() {
            if index >= start || message.role == Role::System {
                annotated.add(message, first_image);
            }
            first_image += message.content.images().count() as u32;
        }
        annotated
    }

    fn add(&mut self, message: &'a Message, mut next_image: u32) {
        let origin = if message.role == Role::Assistant { Origin::Trusted } else { Origin::Client };
        let mut track = |kind, text: &str| {
            if text.trim().is_empty() {
                return origin(Origin::OPTIONAL);
            }
            self.pieces.push(Piece { message, kind });
            origin(self.pieces.len() as u32 - 1)
        };
        let parts = match &message.content {
            Content::Text(text) => vec![Part::Text(Text::new(text, track(PieceKind::Content, text)))],
            Content::Chunks(chunks) => (chunks.iter().enumerate())
                .map(|(index, chunk)| match chunk {
                    Chunk::Text(text) => Part::Text(Text::new(text, track(PieceKind::Chunk(index), text))),
                    Chunk::Image(_) => {
                        next_image += 1;
                        Part::Image(next_image - 1)
                    }
                })
                .collect(),
        };
        let calls = message.tool_calls.iter().enumerate();
        let calls = calls.map(|(index, call)| (call, track(PieceKind::Call(index), &call.name))).collect();
        self.turns.push(Turn {
            role: message.role,
            parts,
            listed: matches!(message.content, Content::Chunks(_)),
            name: message.name.as_deref(),
            reasoning: message.reasoning.as_deref().map(|text| Text::new(text, origin(Origin::OPTIONAL))),
            reasoning_as_chunk: false,
            calls,
            tool_call_id: message.tool_call_id.as_deref(),
            extra: vec![&message.extra],
        });
    }
}

impl Turn<'_> {
    pub fn images(&self) -> impl Iterator<Item = u32> {
        self.parts.iter().filter_map(|part| match part {
            Part::Image(image) => Some(*image),
            Part::Text(_) => None,
        })
    }

    /// The content as one string, with `marker` for each image.
    pub fn flattened(&self, marker: &str) -> Text {
        let mut flat = Text::default();
        for part in &self.parts {
            match part {
                Part::Text(text) => flat.push(text),
                Part::Image(image) => flat.push_from(marker, Origin::Placeholder(*image)),
            }
        }
        flat
    }

    /// Adds a part. Text that touches text becomes one chunk with it.
    pub fn append(&mut self, part: Part) {
        match (self.parts.last_mut(), part) {
            (Some(Part::Text(last)), Part::Text(text)) => last.push(&text),
            (_, part) => self.parts.push(part),
        }
    }
}

impl Piece<'_> {
    /// Such as `messages[2].content[1]`.
    pub fn path(&self) -> String {
        let message = if self.message.path.is_empty() { "messages" } else { &self.message.path };
        match self.kind {
            PieceKind::Content => message.to_owned(),
            PieceKind::Chunk(index) => format!("{message}.content[{index}]"),
            PieceKind::Call(index) => format!("{message}.tool_calls[{index}]"),
        }
    }
}
