//! Names a model's files, and reads its configs and its tokenizer.

use std::fmt::Display;
use std::path::{Path, PathBuf};
use std::{fs, io};

use serde::de::DeserializeOwned;
use serde_json::Value;
use tokenizers::Tokenizer;

pub const CONFIG: &str = "config.json";
pub(crate) const GENERATION_CONFIG: &str = "generation_config.json";
pub(crate) const TOKENIZER: &str = "tokenizer.json";
pub(crate) const TOKENIZER_CONFIG: &str = "tokenizer_config.json";
pub(crate) const SPECIAL_TOKENS: &str = "special_tokens_map.json";
pub(crate) const TEMPLATE: &str = "chat_template.jinja";
pub(crate) const TEMPLATE_JSON: &str = "chat_template.json";
pub(crate) const TOOL_USE_TEMPLATE: &str = "additional_chat_templates/tool_use.jinja";
pub(crate) const PROCESSOR: &str = "processor_config.json";
pub(crate) const PREPROCESSOR: &str = "preprocessor_config.json";

/// A model's file that cannot be used. The text names it.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct FileError(String);

impl FileError {
    pub fn new(file: impl AsRef<Path>, reason: impl Display) -> Self {
        Self(format!("{}: {reason}", file.as_ref().display()))
    }

    pub(crate) fn unreadable(file: &Path, error: io::Error) -> Self {
        Self(format!("cannot read {}: {error}", file.display()))
    }
}

/// A folder in the layout of transformers' `save_pretrained`.
#[derive(Clone, Copy, Debug)]
pub struct ModelFolder<'a>(pub &'a Path);

impl ModelFolder<'_> {
    pub fn has_config(self) -> bool {
        self.has(CONFIG)
    }

    pub fn config_text(self) -> Result<String, FileError> {
        self.text(CONFIG)
    }

    pub fn config(self) -> Result<Value, FileError> {
        self.json(CONFIG)
    }

    /// The end-of-sequence tokens that `config` and the generation config name.
    pub fn eos_ids(self, config: &Value) -> Result<Vec<u32>, FileError> {
        let generation =
            if self.has(GENERATION_CONFIG) { self.json(GENERATION_CONFIG)? } else { Value::Null };
        let fields = [&generation, config, &config["text_config"]].map(|file| &file["eos_token_id"]);
        let ids = fields
            .into_iter()
            .flat_map(|ids| ids.as_array().map_or(std::slice::from_ref(ids), Vec::as_slice));
        Ok(ids.filter_map(|id| id.as_u64()?.try_into().ok()).collect())
    }

    pub fn tokenizer(self) -> Result<Tokenizer, FileError> {
        Tokenizer::from_file(self.join(TOKENIZER)).map_err(|error| self.bad_tokenizer(error))
    }

    /// Blames the file that the tokenizer came from.
    pub fn bad_tokenizer(self, reason: impl Display) -> FileError {
        FileError::new(self.join(TOKENIZER), reason)
    }

    pub(crate) fn join(self, name: &str) -> PathBuf {
        self.0.join(name)
    }

    pub(crate) fn has(self, name: &str) -> bool {
        self.join(name).exists()
    }

    pub(crate) fn text(self, name: &str) -> Result<String, FileError> {
        fs::read_to_string(self.join(name)).map_err(|error| FileError::unreadable(&self.join(name), error))
    }

    fn json(self, name: &str) -> Result<Value, FileError> {
        let invalid = |error| FileError(format!("{} is not valid JSON: {error}", self.join(name).display()));
        parse_json(&self.text(name)?).map_err(invalid)
    }
}

/// Parses the text of a model's file, which may start with a byte order mark.
pub fn parse_json<T: DeserializeOwned>(text: &str) -> serde_json::Result<T> {
    let text = text.trim_start_matches('\u{feff}');
    // Python writes the usual upper bound of Mamba's step as a bare `Infinity`, which JSON lacks.
    if let Some((before, limit)) = text.split_once(r#""time_step_limit""#)
        && let Some((bounds, after)) = limit.split_once(']')
        && let Some(lower) = bounds.trim_end().strip_suffix("Infinity")
    {
        return serde_json::from_str(&format!(r#"{before}"time_step_limit"{lower}null]{after}"#));
    }
    serde_json::from_str(text)
}

pub(crate) fn read_if_there(file: &Path) -> io::Result<Option<String>> {
    match fs::read_to_string(file) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        text => text.map(Some),
    }
}

/// A special token is written as its text, or as an object with the text in `content`.
pub(crate) fn token_text(token: &Value) -> Option<&str> {
    token.as_str().or(token["content"].as_str())
}
