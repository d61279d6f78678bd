//! Jinja as transformers runs it: Jinja2's immutable sandbox, over Python's values. Knows nothing of chats.
//!
//! minijinja cuts the source into tokens. Its engine is not used, because its strings cannot carry an
//! [`Origin`], and it differs from Jinja2 in corners such as `%` and `| safe`.

mod args;
pub mod budget;
mod chars;
mod eval;
mod filters;
mod globals;
mod literal;
mod python;
mod syntax;
#[cfg(test)]
mod tests;
mod text;
mod value;

pub use chars::is_space;
use jiff::civil::DateTime;
use syntax::ast::{Body, Name};
pub use text::{Origin, Span, Text};
pub use value::Value;

/// Why a template gave no text.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    /// A syntax error, or an exception in Python.
    #[error("{0}")]
    Failed(String),
    /// The template called `raise_exception`.
    #[error("{0}")]
    Raised(String),
    /// It went over its [`budget`].
    #[error("{0}")]
    Runaway(String),
}

pub type Result<T> = std::result::Result<T, Error>;

pub type Variables = Vec<(Name, Value)>;

pub struct Template {
    body: Body,
    /// Every variable that is read, once for each place.
    names: Vec<Name>,
    literals: String,
}

impl Template {
    pub fn parse(source: &str) -> Result<Self> {
        syntax::parse(source)
    }

    /// Whether an expression in it names this variable.
    pub fn reads(&self, name: &str) -> bool {
        self.names.iter().any(|read| &**read == name)
    }

    /// Its plain text and its string literals, each followed by a NUL.
    pub fn literals(&self) -> &str {
        &self.literals
    }

    /// The size of the variables, and the number of `items` in their main list, set the budget.
    pub fn render(
        &self,
        items: usize,
        now: DateTime,
        variables: impl FnOnce() -> Result<Variables>,
    ) -> Result<Text> {
        budget::open();
        let variables = variables()?;
        budget::limit(items);
        eval::run(&self.body, variables, now)
    }
}

/// Where Python would raise an exception.
fn fail<T>(reason: impl Into<String>) -> Result<T> {
    Err(Error::Failed(reason.into()))
}
