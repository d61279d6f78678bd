//! What a model may write, and how its tokens become text, reasoning and tool calls. Knows nothing
//! of HTTP, dialects or the scheduler.
//!
//! From a chat's [`ChatPlan`] and the prompt's tokens, a [`Planner`] makes a [`ReplyPlan`], which gives each
//! choice a [`Parser`], and a [`Matcher`] if the reply is constrained. A server plans through a [`Session`],
//! which bounds the cost of a grammar and caches it.

mod aliases;
mod calls;
mod channels;
mod constraint;
mod detokenizer;
mod draft;
mod error;
mod event;
mod grammar;
mod held;
mod parser;
mod plan;
mod reasoning;
mod stages;
mod stops;
mod thinking;
mod vocabulary;
mod wrapper;

pub use aliases::{ChatPlan, Template, ToolChoice, ToolSettings, plan_chat};
pub use constraint::Unenforced;
pub use detokenizer::Detokenizer;
use error::Result;
pub use error::{Error, Unplanned};
pub use event::{Call, Event, Reply, Stop};
pub use grammar::{Attempt, Effort, Format, Matcher, run_trials};
pub use parser::Parser;
pub use plan::{Planner, ReplyOptions, ReplyPlan, ReplySettings, Session};
pub use vocabulary::Vocabulary;
