//! Reads a model's configs and its tokenizer.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::path::{Path, PathBuf};
use std::{fs, io};

use serde::de::DeserializeOwned;
use serde_json::Value;
use tokenizers::{AddedToken, Tokenizer};

use crate::Gguf;
use crate::files::*;

/// A folder in the layout of transformers' `save_pretrained`, or a GGUF file, which reads as such a folder.
#[derive(Clone, Copy, Debug)]
pub struct ModelFolder<'a>(pub &'a Path);

impl ModelFolder<'_> {
    /// Any file is taken for one, since Ollama's have no ending.
    pub fn is_gguf(self) -> bool {
        self.0.metadata().is_ok_and(|found| !found.is_dir())
    }

    /// Gives what `read` takes from a GGUF model, and blames its file for an error.
    pub fn with_gguf<T>(self, read: impl FnOnce(Gguf) -> anyhow::Result<T>) -> Result<T, FileError> {
        Gguf::open(self.0).and_then(read).map_err(|error| FileError::new(self.0, format!("{error:#}")))
    }

    pub fn has_config(self) -> bool {
        self.has(CONFIG)
    }

    pub fn config_text(self) -> Result<String, FileError> {
        if self.has(QUANTIZE_CONFIG) { Ok(self.config()?.to_string()) } else { self.text(CONFIG) }
    }

    /// Settings of quantization that have a file of their own are put in.
    pub fn config(self) -> Result<Value, FileError> {
        let mut config = self.json(CONFIG)?;
        if self.has(QUANTIZE_CONFIG) && config.is_object() && config["quantization_config"].is_null() {
            config["quantization_config"] = self.json(QUANTIZE_CONFIG)?;
        }
        Ok(config)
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
        if self.is_gguf() {
            return self.with_gguf(|gguf| gguf.tokenizer());
        }
        let text = fs::read_to_string(self.join(TOKENIZER)).map_err(|error| self.bad_tokenizer(error))?;
        let mut tokenizer = Tokenizer::from_bytes(text.trim_start_matches('\u{feff}'))
            .map_err(|error| self.bad_tokenizer(error))?;
        let known = tokenizer.get_added_tokens_decoder();
        let listed = self.listed_tokens().into_iter().filter(|(id, token)| known.get(id) != Some(token));
        let new: Vec<_> = listed.map(|(_, token)| token).collect();
        if !new.is_empty() {
            tokenizer.add_tokens(new).map_err(|error| FileError::new(self.join(TOKENIZER_CONFIG), error))?;
        }
        Ok(tokenizer)
    }

    /// The added tokens of `tokenizer_config.json`, which transformers lays over those of `tokenizer.json`.
    /// A fault in that file is reported where its template is read.
    fn listed_tokens(self) -> BTreeMap<u32, AddedToken> {
        let config = self.json(TOKENIZER_CONFIG).unwrap_or_default();
        let token = |(id, token): (&String, &Value)| {
            let flag = |name: &str| token[name] == true;
            let added = AddedToken::from(token_text(token)?, flag("special"));
            let added = added.single_word(flag("single_word")).lstrip(flag("lstrip")).rstrip(flag("rstrip"));
            Some((
                id.parse().ok()?,
                added.normalized(token["normalized"].as_bool().unwrap_or(!flag("special"))),
            ))
        };
        config["added_tokens_decoder"].as_object().into_iter().flatten().filter_map(token).collect()
    }

    /// The text of each id, unless it is an added token.
    pub fn ordinary_tokens(self) -> Result<Vec<Option<String>>, FileError> {
        let tokenizer = self.tokenizer()?;
        let added = tokenizer.get_added_tokens_decoder();
        let text = |id| tokenizer.id_to_token(id).filter(|_| !added.contains_key(&id));
        Ok((0..tokenizer.get_vocab_size(false) as u32).map(text).collect())
    }

    /// Blames the file that the tokenizer came from.
    pub fn bad_tokenizer(self, reason: impl Display) -> FileError {
        FileError::new(self.join(TOKENIZER), reason)
    }

    pub(crate) fn join(self, name: &str) -> PathBuf {
        if self.is_gguf() { self.0.into() } else { self.0.join(name) }
    }

    pub(crate) fn has(self, name: &str) -> bool {
        if self.is_gguf() { [CONFIG, GENERATION_CONFIG].contains(&name) } else { self.join(name).exists() }
    }

    /// A file that may be missing. `blamed` is its name in an error.
    pub(crate) fn optional(self, name: &str, blamed: &Path) -> Result<Option<String>, FileError> {
        if self.is_gguf() {
            return self.with_gguf(|gguf| gguf.describe(name));
        }
        read_if_there(&self.join(name)).map_err(|error| FileError::new(blamed, error))
    }

    pub(crate) fn text(self, name: &str) -> Result<String, FileError> {
        if self.is_gguf() {
            return self.optional(name, self.0).map(Option::unwrap_or_default);
        }
        fs::read_to_string(self.join(name)).map_err(|error| FileError::unreadable(&self.join(name), error))
    }

    pub(crate) fn json(self, name: &str) -> Result<Value, FileError> {
        let invalid = |error| FileError(format!("{} is not valid JSON: {error}", self.join(name).display()));
        parse_json(&self.text(name)?).map_err(invalid)
    }

    /// Reads a JSON file as `T`, naming the field at fault.
    pub(crate) fn typed<T: DeserializeOwned>(self, name: &str) -> Result<T, FileError> {
        self.typed_value(name, self.json(name)?)
    }

    /// Likewise for a `value` that was read from that file.
    pub(crate) fn typed_value<T: DeserializeOwned>(self, name: &str, value: Value) -> Result<T, FileError> {
        serde_path_to_error::deserialize(value).map_err(|error| FileError::new(self.join(name), error))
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
