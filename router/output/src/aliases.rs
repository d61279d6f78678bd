//! Released names of items that have moved to `tengen_prompt`.

use tengen_prompt::Conversation;
pub use tengen_prompt::{ChatPlan, ProbedTemplate as Template, ToolChoice, ToolSettings};

use crate::{Error, Result};

/// [`tengen_prompt::plan_chat`], with this crate's error.
pub fn plan_chat(chat: &mut Conversation, settings: &ToolSettings, template: Template) -> Result<ChatPlan> {
    tengen_prompt::plan_chat(chat, settings, template).map_err(|error| match error {
        tengen_prompt::Error::Invalid { path, reason } => Error::tools(path, reason),
        other => Error::tools("tools", other.to_string()),
    })
}
