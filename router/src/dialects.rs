//! Which dialect each path speaks.

use crate::dialect::{Dialect, Dialects};
use crate::{anthropic, ollama, openai, responses, tgi};

pub const DIALECTS: Dialects = Dialects { of_path: dialect_of, greeting: ollama::dialect::GREETING };

/// Anthropic's clients list models at the same path as OpenAI's.
const MODELS: Dialect = Dialect { key: anthropic::dialect::DIALECT.key, ..openai::dialect::DIALECT };

pub fn dialect_of(path: &str) -> &'static Dialect {
    match path {
        _ if path.starts_with("/v1/messages") => &anthropic::dialect::DIALECT,
        _ if path.starts_with("/v1/responses") => &responses::DIALECT,
        _ if path.starts_with("/v1/models") => &MODELS,
        _ if path.starts_with("/v1/") || path.starts_with("/v2/") => &openai::dialect::DIALECT,
        _ if path.starts_with("/api/") => &ollama::dialect::DIALECT,
        _ => &tgi::dialect::DIALECT,
    }
}
