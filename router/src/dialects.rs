//! Which dialect each path speaks.

use crate::dialect::{Dialect, Dialects};
use crate::{ollama, openai, tgi};

pub const DIALECTS: Dialects = Dialects { of_path: dialect_of, greeting: ollama::dialect::GREETING };

pub fn dialect_of(path: &str) -> &'static Dialect {
    match path {
        _ if path.starts_with("/v1/") => &openai::dialect::DIALECT,
        _ if path.starts_with("/api/") => &ollama::dialect::DIALECT,
        _ => &tgi::dialect::DIALECT,
    }
}
