//! Finds a model's templates and named tokens, wherever its folder keeps them.

use std::path::{Path, PathBuf};

use serde_json::{Map, Value};

use crate::files::*;
use crate::folder::*;

/// The text of a template, and the file that holds it.
pub struct TemplateSource {
    pub text: String,
    pub file: PathBuf,
}

impl TemplateSource {
    fn new(text: &str, file: &Path) -> Self {
        Self { text: text.trim_start_matches('\u{feff}').into(), file: file.into() }
    }
}

#[derive(Default)]
pub struct ChatTemplates {
    pub default: Option<TemplateSource>,
    pub tool_use: Option<TemplateSource>,
    /// Whether the templates are a vision processor's, which leave BOS to the tokenizer.
    pub of_processor: bool,
    /// Such as `bos_token`.
    pub named_tokens: Map<String, Value>,
}

impl ChatTemplates {
    /// `template` and `tokenizer_config` are files that the operator gave, which win over the folder's.
    pub fn find(
        folder: Option<ModelFolder>,
        template: Option<&Path>,
        tokenizer_config: Option<&Path>,
        vision: bool,
    ) -> Result<Self, FileError> {
        let in_folder = |name| {
            let Some((folder, file)) = folder.map(|folder| (folder, folder.join(name))) else {
                return Ok(None);
            };
            Ok(folder.optional(name, &file)?.map(|text| TemplateSource::new(&text, &file)))
        };
        let config = match tokenizer_config {
            Some(file) => Some(read(file, "--tokenizer-config-path")?),
            None => in_folder(TOKENIZER_CONFIG)?,
        };
        let config = config.map(Config::parse).transpose()?;
        let config_in_folder = |name| in_folder(name)?.map(Config::parse).transpose();
        let templates_in = |config: Option<&Config>, of_processor| match config {
            Some(config) => config.templates(of_processor),
            None => Ok(Self::default()),
        };

        let mut found = Self::default();
        if let Some(file) = template {
            let source = read(file, "--chat-template")?;
            found = if file.extension().is_some_and(|extension| extension == "json") {
                Config::parse(source)?.templates(vision)?
            } else {
                Self { default: Some(source), of_processor: vision, ..found }
            };
            if found.default.is_none() {
                return Err(FileError::new(file, "has no chat_template"));
            }
        } else if tokenizer_config.is_some() {
            found = templates_in(config.as_ref(), vision)?;
        }
        if found.default.is_none() {
            found.default = in_folder(TEMPLATE)?;
            found.tool_use = in_folder(TOOL_USE_TEMPLATE)?;
            found.of_processor = vision;
        }
        if found.default.is_none() {
            found = templates_in(config_in_folder(TEMPLATE_JSON)?.as_ref(), vision)?;
        }
        if found.default.is_none() {
            let processor = templates_in(config_in_folder(PROCESSOR)?.as_ref(), vision)?;
            let tokenizer = templates_in(config.as_ref(), false)?;
            let processor_wins = processor.default.is_some() && (vision || tokenizer.default.is_none());
            found = if processor_wins { processor } else { tokenizer };
        }

        for config in [config_in_folder(SPECIAL_TOKENS)?, config].into_iter().flatten() {
            found.named_tokens.extend(config.named_tokens());
        }
        Ok(found)
    }
}

struct Config {
    fields: Map<String, Value>,
    file: PathBuf,
}

impl Config {
    fn parse(TemplateSource { text, file }: TemplateSource) -> Result<Self, FileError> {
        match serde_json::from_str(&text) {
            Ok(fields) => Ok(Self { fields, file }),
            Err(error) => Err(FileError::new(&file, format!("not a JSON object: {error}"))),
        }
    }

    /// `chat_template` is one template, a list of named ones, or a map of them.
    fn templates(&self, of_processor: bool) -> Result<ChatTemplates, FileError> {
        let named: Vec<(Option<&str>, &Value)> = match self.fields.get("chat_template") {
            None | Some(Value::Null) => Vec::new(),
            Some(text) if text == "" => Vec::new(),
            Some(Value::Array(list)) => {
                list.iter().map(|item| (item["name"].as_str(), &item["template"])).collect()
            }
            Some(Value::Object(map)) => map.iter().map(|(name, text)| (Some(name.as_str()), text)).collect(),
            Some(text) => vec![(Some("default"), text)],
        };
        let pick = |wanted: &str| match named.iter().find(|(name, _)| *name == Some(wanted)) {
            Some((_, Value::String(text))) => {
                Ok(Some(TemplateSource { text: text.clone(), file: self.file.clone() }))
            }
            Some(_) => Err(FileError::new(&self.file, format!("the {wanted} chat_template is not a string"))),
            None => Ok(None),
        };
        let (default, tool_use) = match (pick("default")?, pick("tool_use")?) {
            (None, None) if !named.is_empty() => {
                let reason = "no chat_template is named \"default\"; choose one with --chat-template FILE";
                return Err(FileError::new(&self.file, reason));
            }
            (None, only) => (only, None),
            both => both,
        };
        Ok(ChatTemplates { default, tool_use, of_processor, named_tokens: Map::new() })
    }

    fn named_tokens(&self) -> impl Iterator<Item = (String, Value)> {
        let extra = self.fields.get("extra_special_tokens").and_then(Value::as_object).into_iter().flatten();
        let standard = self.fields.iter().filter(|(name, _)| name.ends_with("_token"));
        standard.chain(extra).filter_map(|(name, token)| Some((name.clone(), token_text(token)?.into())))
    }
}

fn read(file: &Path, flag: &str) -> Result<TemplateSource, FileError> {
    let text = read_if_there(file).map_err(|error| FileError::new(file, error))?;
    let text = text.ok_or_else(|| FileError::new(file, format!("no such file; check {flag}")))?;
    Ok(TemplateSource::new(&text, file))
}
