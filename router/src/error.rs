//! The one error that a request can end with. Each dialect has its own spelling of it.

use std::fmt::Display;

use axum::http::StatusCode;

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What went wrong, as far as a client's code can act on it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// A bad body or value.
    Invalid,
    /// The prompt does not fit the context.
    TooLong,
    /// The chat template refused the conversation.
    Template,
    Unauthorized,
    /// A web page of another origin made the call.
    Forbidden,
    NotFound,
    /// The request names a model that is not listed.
    UnknownModel,
    WrongMethod,
    /// The client sent its request too slowly.
    Timeout,
    /// The body is over the limit.
    TooLarge,
    Overloaded,
    /// The server is starting, draining or has failed.
    Unavailable,
    /// The model failed while it ran this request.
    Generation,
    Internal,
}

impl Kind {
    /// The usual status, from which a dialect may depart.
    pub fn status(self) -> StatusCode {
        self.spelling().0
    }

    /// Hugging Face's clients choose an exception by this.
    pub fn error_type(self) -> &'static str {
        self.spelling().1
    }

    fn spelling(self) -> (StatusCode, &'static str) {
        match self {
            Self::Invalid | Self::TooLong => (StatusCode::BAD_REQUEST, "validation"),
            Self::Template => (StatusCode::BAD_REQUEST, "template_error"),
            Self::Unauthorized => (StatusCode::UNAUTHORIZED, "unauthorized"),
            Self::Forbidden => (StatusCode::FORBIDDEN, "unauthorized"),
            Self::NotFound | Self::UnknownModel => (StatusCode::NOT_FOUND, "not_found"),
            Self::WrongMethod => (StatusCode::METHOD_NOT_ALLOWED, "not_found"),
            Self::Timeout => (StatusCode::REQUEST_TIMEOUT, "timeout"),
            Self::TooLarge => (StatusCode::PAYLOAD_TOO_LARGE, "validation"),
            Self::Overloaded => (StatusCode::TOO_MANY_REQUESTS, "overloaded"),
            Self::Unavailable => (StatusCode::SERVICE_UNAVAILABLE, "unavailable"),
            Self::Generation => (StatusCode::FAILED_DEPENDENCY, "generation"),
            Self::Internal => (StatusCode::INTERNAL_SERVER_ERROR, "incomplete_generation"),
        }
    }
}

#[derive(Clone, Debug)]
pub struct Error {
    pub kind: Kind,
    /// The request field at fault, such as `messages[2].content[0]`.
    pub field: Option<String>,
    /// For a prompt that is too long: its tokens, and the limit.
    pub excess: Option<(usize, usize)>,
    reason: String,
}

impl Error {
    pub fn new(kind: Kind, reason: impl Display) -> Self {
        Self { kind, field: None, excess: None, reason: shortened(reason.to_string()) }
    }

    /// For work that has panicked.
    pub fn bug() -> Self {
        Self::new(Kind::Internal, "the server hit a bug; its log has the details")
    }

    /// A bad value in `field`.
    pub fn invalid(field: impl Display, reason: impl Display) -> Self {
        Self::new(Kind::Invalid, reason).at(field)
    }

    /// Places the error in `field`, or its own field inside `field`.
    pub fn at(mut self, field: impl Display) -> Self {
        let field = field.to_string();
        let path = match self.field {
            Some(inner) if field.is_empty() || inner.starts_with('[') => field + &inner,
            Some(inner) => format!("{field}.{inner}"),
            None => field,
        };
        self.field = Some(shortened(path)).filter(|path| !path.is_empty());
        self
    }

    /// Gives the field the name that it has in a dialect, if it starts with `from`.
    pub fn renamed(mut self, from: &str, to: &str) -> Self {
        if let Some(rest) = self.field.as_ref().and_then(|field| field.strip_prefix(from)) {
            self.field = Some(format!("{to}{rest}"));
        }
        self
    }

    pub fn reason(&self) -> &str {
        &self.reason
    }

    /// Adds to the end of the reason.
    pub fn and(self, more: impl Display) -> Self {
        Self { reason: format!("{}{more}", self.reason), ..self }
    }
}

/// An error may quote what the client sent, which can be of any length.
fn shortened(text: String) -> String {
    const MAX_BYTES: usize = 2000;
    if text.len() <= MAX_BYTES {
        text
    } else {
        format!("{}…", &text[..text.floor_char_boundary(MAX_BYTES)])
    }
}

impl Display for Error {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match &self.field {
            Some(field) => write!(f, "{field}: {}", self.reason),
            None => f.write_str(&self.reason),
        }
    }
}

impl std::error::Error for Error {}

impl From<tengen_lanes::Lost> for Error {
    fn from(_: tengen_lanes::Lost) -> Self {
        Self::bug()
    }
}

impl From<tengen_engine::Rejection> for Error {
    fn from(rejection: tengen_engine::Rejection) -> Self {
        use tengen_engine::Rejection::*;
        let kind = match rejection {
            Invalid(_) => Kind::Invalid,
            Overloaded => Kind::Overloaded,
            Unavailable(_) => Kind::Unavailable,
        };
        Self::new(kind, rejection)
    }
}

impl From<tengen_prompt::Error> for Error {
    fn from(error: tengen_prompt::Error) -> Self {
        use tengen_prompt::Error::{Invalid, Tokenizer, TooLong};
        match error {
            Invalid { path, reason } => Self::invalid(path, reason),
            TooLong { tokens, limit, .. } => {
                Self { excess: Some((tokens, limit)), ..Self::new(Kind::TooLong, error) }
            }
            Tokenizer(_) => Self::new(Kind::Invalid, error),
            _ => Self::new(Kind::Template, error),
        }
    }
}

impl From<tengen_output::Error> for Error {
    fn from(error: tengen_output::Error) -> Self {
        match error {
            tengen_output::Error::Tools { path, reason } => Self::invalid(path, reason),
            tengen_output::Error::Format(reason) => Self::new(Kind::Invalid, reason),
        }
    }
}
