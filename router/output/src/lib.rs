//! What a model may write, and how its tokens become text, reasoning and tool calls. Knows nothing
//! of HTTP, dialects or the scheduler.
//!
//! From a chat's [`ChatPlan`] and the prompt's tokens, a [`Planner`] makes a [`ReplyPlan`], which gives each
//! choice a [`Parser`], and a [`Matcher`] if the reply is constrained.

mod aliases;
mod calls;
mod detokenizer;
mod error;
mod event;
mod grammar;
mod held;
mod parser;
mod plan;
mod reasoning;
mod stops;
mod vocabulary;

pub use aliases::{ChatPlan, Template, ToolChoice, ToolSettings, plan_chat};
pub use detokenizer::Detokenizer;
pub use error::Error;
use error::Result;
pub use event::{Call, Event, Reply, Stop};
pub use grammar::{Format, Matcher};
pub use parser::Parser;
pub use plan::{Planner, ReplyPlan, ReplySettings};
pub use vocabulary::Vocabulary;
