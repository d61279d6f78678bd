//! The names of a model's files, and the error that names one.

use std::fmt::Display;
use std::io;
use std::path::Path;

pub const CONFIG: &str = "config.json";
pub(crate) const GENERATION_CONFIG: &str = "generation_config.json";
/// AutoGPTQ keeps its settings here, and older versions nowhere else.
pub(crate) const QUANTIZE_CONFIG: &str = "quantize_config.json";
pub(crate) const TOKENIZER: &str = "tokenizer.json";
pub(crate) const TOKENIZER_CONFIG: &str = "tokenizer_config.json";
pub(crate) const SPECIAL_TOKENS: &str = "special_tokens_map.json";
pub(crate) const TEMPLATE: &str = "chat_template.jinja";
pub(crate) const TEMPLATE_JSON: &str = "chat_template.json";
pub(crate) const TOOL_USE_TEMPLATE: &str = "additional_chat_templates/tool_use.jinja";
pub(crate) const MODULES: &str = "modules.json";
pub(crate) const PROCESSOR: &str = "processor_config.json";
pub(crate) const PREPROCESSOR: &str = "preprocessor_config.json";

/// A model's file that cannot be used. The text names it.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct FileError(pub(crate) String);

impl FileError {
    pub fn new(file: impl AsRef<Path>, reason: impl Display) -> Self {
        Self(format!("{}: {reason}", file.as_ref().display()))
    }

    pub(crate) fn unreadable(file: &Path, error: io::Error) -> Self {
        Self(format!("cannot read {}: {error}", file.display()))
    }
}
