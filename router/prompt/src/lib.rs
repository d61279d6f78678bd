//! tengen's prompt pipeline: a conversation in, tokens and image slots out. It does no I/O once loaded.
//!
//! A chat takes three steps. [`Renderer::accept`] settles which images it has, and the caller fetches them.
//! [`Renderer::plan_chat`] fits its tools to the template. [`Prompter::chat`] then lays the messages out, runs the
//! template and tokenizes the result. Every byte keeps its origin on the way, which is how a client's text stays
//! text, and how a message that a template drops is noticed.

mod aliases;
mod audit;
mod context;
mod conversation;
mod error;
mod fillers;
pub mod formats;
mod go;
mod layout;
mod markdown;
mod options;
mod prompt;
mod prompter;
mod renderer;
mod template;
mod tokens;
mod tools;
mod truncate;
mod turns;
mod wire;

pub use aliases::{Dialect, Sight};
pub use conversation::{Chunk, Content, Conversation, Detail, Image, LayoutPolicy, Message, Role, ToolCall};
use error::Result;
pub use error::{Error, excerpt};
pub use options::{MergeMessages, PromptOptions, SystemPlacement};
pub use prompt::{ImageSlot, Prompt};
pub use prompter::{Limit, Prompter};
pub use renderer::{Capabilities, Renderer, VisionSupport};
pub use tengen_model::FileError as LoadError;
pub use tools::{CallPlan, ChatPlan, Function, ProbedTemplate, ToolChoice, ToolSettings, plan_chat};
pub use wire::{
    ChatMessage, arguments_from_text, function_tag, messages_from_json, one_of, replace_lone_surrogates,
};
