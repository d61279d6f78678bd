//! Looks up an image processor's settings, in whichever file the model keeps them.

use std::fmt::Display;

use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::VisionFamily;
use crate::files::*;
use crate::folder::*;

pub struct ProcessorFiles {
    config: Value,
    processor: Value,
    tokenizer: Value,
    /// The image processor's settings, and the file that they came from.
    settings: Value,
    settings_file: &'static str,
}

impl ModelFolder<'_> {
    /// The `model_type` in the config, if there is one.
    pub fn model_type(self) -> Result<Option<String>, FileError> {
        Ok(self.settings(CONFIG)?["model_type"].as_str().map(String::from))
    }

    /// The family of its tower, unless it has none or is published for text alone.
    pub fn vision_family(self) -> Result<Option<VisionFamily>, FileError> {
        match VisionFamily::of(&self.settings(CONFIG)?) {
            Some(family) if family.is_optional() && self.image_settings()?.0.is_null() => Ok(None),
            family => Ok(family),
        }
    }

    /// transformers 5 nests the settings in the processor's file; before, they had their own.
    fn image_settings(self) -> Result<(Value, &'static str), FileError> {
        Ok(match &self.settings(PROCESSOR)?["image_processor"] {
            Value::Null => (self.settings(PREPROCESSOR)?, PREPROCESSOR),
            nested => (nested.clone(), PROCESSOR),
        })
    }

    /// Fails unless the model has image settings.
    pub fn processor(self) -> Result<ProcessorFiles, FileError> {
        let (config, processor) = (self.settings(CONFIG)?, self.settings(PROCESSOR)?);
        let (settings, settings_file) = self.image_settings()?;
        if !settings.is_object() {
            let reason = "a vision model needs its image settings in this file";
            return Err(FileError::new(settings_file, reason));
        }
        let tokenizer = self.settings(TOKENIZER_CONFIG)?;
        Ok(ProcessorFiles { config, processor, tokenizer, settings, settings_file })
    }

    /// A missing file reads as null, where every setting is omitted.
    fn settings(self, file: &str) -> Result<Value, FileError> {
        let text = self.optional(file, file.as_ref())?;
        parse_json(text.as_deref().unwrap_or("null")).map_err(|error| FileError::new(file, error))
    }
}

impl ProcessorFiles {
    /// A setting of the image processor.
    pub fn setting<T: DeserializeOwned>(&self, name: &str) -> Result<Option<T>, FileError> {
        field(self.settings_file, name, &self.settings[name])
    }

    /// A field of config.json, by a path such as `vision_config.patch_size`.
    pub fn config<T: DeserializeOwned>(&self, path: &str) -> Result<Option<T>, FileError> {
        field(CONFIG, path, path.split('.').fold(&self.config, |value, name| &value[name]))
    }

    /// The text of a special token.
    pub fn token(&self, name: &str, default: &str) -> String {
        let [extra, specific] =
            ["extra_special_tokens", "model_specific_special_tokens"].map(|key| &self.tokenizer[key]);
        let places = [extra, specific, &self.tokenizer, &self.processor];
        places.iter().find_map(|place| token_text(&place[name])).unwrap_or(default).into()
    }

    /// Blames the file that the settings came from.
    pub fn invalid(&self, problem: impl Display) -> FileError {
        FileError::new(self.settings_file, problem)
    }
}

fn field<T: DeserializeOwned>(file: &str, name: &str, value: &Value) -> Result<Option<T>, FileError> {
    Option::deserialize(value).map_err(|error| FileError::new(file, format!("{name}: {error}")))
}
