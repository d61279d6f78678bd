//! The ways in which models write tool calls and reasoning, as tables. A template is recognised by them,
//! and the reply's parser and grammar follow them.

mod calls;
pub mod harmony;
mod reasoning;
mod tags;

pub use calls::{ARGS, CALL_FORMATS, CALL_ID, CallBody, CallFormat, GEMMA_QUOTE, Notation};
pub(crate) use calls::{GENERIC, HERMES};
pub use reasoning::{REASONING_FORMATS, ReasoningFormat};
pub use tags::{
    FUNCTION, FUNCTION_END, PARAMETER, PARAMETER_END, TOOL_CALL, TOOL_CALL_END, Tags, VALUE_ENDS,
};
