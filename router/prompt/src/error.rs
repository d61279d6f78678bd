//! What can go wrong, in words for the user.

pub(crate) type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a request has no prompt. Each is the client's to fix.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    /// A field is malformed, or asks for what the model cannot do.
    #[error("{path}: {reason}")]
    Invalid { path: String, reason: String },
    /// The template called `raise_exception`.
    #[error("the chat template refused the conversation: {0}")]
    Refused(String),
    #[error("the chat template failed: {0}")]
    Template(String),
    #[error("the chat template was stopped: {0}")]
    Runaway(String),
    #[error("the tokenizer failed: {0}")]
    Tokenizer(String),
    /// Counting stops early on a huge text, and `tokens` is then an estimate.
    #[error(
        "the prompt is {}{tokens} tokens, and this model accepts at most {limit}",
        if *estimated { "about " } else { "" }
    )]
    TooLong { tokens: usize, limit: usize, estimated: bool },
}

impl Error {
    pub(crate) fn invalid(path: impl ToString, reason: impl Into<String>) -> Self {
        Self::Invalid { path: path.to_string(), reason: reason.into() }
    }
}
impl From<tengen_jinja::Error> for Error {
    fn from(error: tengen_jinja::Error) -> Self {
        match error {
            tengen_jinja::Error::Failed(reason) => Self::Template(reason),
            tengen_jinja::Error::Raised(reason) => Self::Refused(reason),
            tengen_jinja::Error::Runaway(reason) => Self::Runaway(reason),
        }
    }
}

/// The start of some text from a request, short enough to quote in an error.
pub fn excerpt(text: &str, chars: usize) -> String {
    match text.char_indices().nth(chars) {
        Some((end, _)) => format!("{}…", &text[..end]),
        None => text.to_owned(),
    }
}
