//! Why a request's tools or format cannot be served.

pub(crate) type Result<T, E = Error> = std::result::Result<T, E>;

/// A fault in the request, found before anything is queued.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    /// `path` is the field at fault, such as `tools[1].function.name` or `tool_choice`.
    #[error("{path}: {reason}")]
    Tools { path: String, reason: String },
    /// The schema or regular expression of the answer. Each dialect has its own name for that field.
    #[error("{0}")]
    Format(String),
}

/// Why a [`Session`](crate::Session) made no plan.
#[derive(Debug, thiserror::Error)]
pub enum Unplanned {
    #[error(transparent)]
    Refused(#[from] Error),
    /// An attempt with [`Effort::Full`](crate::Effort::Full) may succeed.
    #[error("the grammar needs more than a quick attempt")]
    NeedsMore,
    #[error("the grammar could not be tried: {0}")]
    Unavailable(#[from] std::io::Error),
}

impl Error {
    pub(crate) fn tools(path: impl Into<String>, reason: impl Into<String>) -> Self {
        Self::Tools { path: path.into(), reason: reason.into() }
    }

    /// An error in a function's schema.
    pub(crate) fn parameters(function: &tengen_prompt::Function, reason: String) -> Self {
        Self::tools(format!("tools[{}].function.parameters", function.index), reason)
    }
}
