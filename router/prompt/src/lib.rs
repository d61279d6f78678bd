//! tengen's prompt pipeline: a conversation in, tokens and image slots out. It does no I/O once loaded.
//!
//! A request takes two steps. [`Renderer::accept`] settles which images it has, and the caller fetches them.
//! [`Prompter::chat`] then lays the messages out, runs the template and tokenizes the result. Every byte keeps its
//! origin on the way, which is how a client's text stays text, and how a message that a template drops is noticed.

mod audit;
mod budget;
mod conversation;
mod draft;
mod error;
mod go;
mod jinja;
mod layout;
mod markdown;
mod options;
mod prompter;
mod renderer;

mod template;
mod text;
mod tokens;
mod tools;
mod truncate;
mod wire;

pub use conversation::{Chunk, Content, Conversation, Detail, Dialect, Image, Message, Role, ToolCall};
pub use error::Error;
pub use options::{MergeMessages, PromptOptions, SystemPlacement};
pub use prompter::{ImageSlot, Limit, Prompt, Prompter};
pub use renderer::{Capabilities, Renderer, Sight};
pub use tengen_model::FileError as LoadError;
pub use wire::messages_from_json;
