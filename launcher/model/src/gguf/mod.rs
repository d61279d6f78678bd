//! A model in GGUF files. It is described as transformers' files would describe it, so that nothing but the
//! loader of weights has to know.

mod aliases;
mod choice;
mod config;
mod header;
mod projector;
mod splitting;
mod tokenizer;
mod types;

use std::collections::HashMap;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use serde_json::json;

pub use self::choice::{DEFAULT_TAG, choose_gguf, choose_projector, gguf_names, tower_folders};
use self::header::Header;
pub use self::header::Tensor;
pub use self::projector::Tower;
pub use self::types::TensorType;
use crate::files::*;

const MAX_PARTS: u64 = 1024;

/// One file, and its tensors.
pub struct GgufFile {
    header: Header,
    pub tensors: Vec<Tensor>,
}

impl GgufFile {
    fn open(path: &Path) -> Result<Self> {
        let header = Header::open(path)?;
        Ok(Self { tensors: header.tensors()?, header })
    }

    pub fn path(&self) -> &Path {
        &self.header.path
    }

    pub fn file(&self) -> &std::fs::File {
        &self.header.file
    }
}

pub struct Gguf {
    /// The first has the metadata.
    pub parts: Vec<GgufFile>,
    /// As llama.cpp names it.
    pub architecture: String,
    /// As the file does, in `general.architecture` and before each of the decoder's keys.
    prefix: String,
    /// Each tensor's part, and its place there.
    places: HashMap<String, (usize, usize)>,
}

impl Gguf {
    /// `path` may be any of the model's parts.
    pub fn open(path: &Path) -> Result<Self> {
        let mut parts = vec![GgufFile::open(path)?];
        let count = parts[0].header.integer("split.count")?.unwrap_or(1);
        ensure!(count <= MAX_PARTS, "it claims {count} parts, and the limit is {MAX_PARTS}");
        if count > 1 {
            let name = path.file_name().unwrap_or_default().to_string_lossy();
            let names = choice::parts_of(&name).filter(|names| names.len() as u64 == count);
            let names = names.with_context(|| {
                format!("it is one of {count} parts, so its name must end as in -00001-of-{count:05}.gguf")
            })?;
            let open = |(number, name): (u64, &String)| {
                let part =
                    GgufFile::open(&path.with_file_name(name)).with_context(|| format!("its part {name}"))?;
                let place = [part.header.integer("split.no")?, part.header.integer("split.count")?];
                ensure!(place == [Some(number), Some(count)], "{name} is not part {} of {count}", number + 1);
                Ok(part)
            };
            parts = (0..).zip(&names).map(open).collect::<Result<_>>()?;
        }

        let mut places = HashMap::new();
        for (number, part) in parts.iter().enumerate() {
            for (place, Tensor { name, .. }) in part.tensors.iter().enumerate() {
                ensure!(places.insert(name.clone(), (number, place)).is_none(), "it has `{name}` twice");
            }
        }
        let header = &parts[0].header;
        if let Some(claimed) = header.integer("split.tensors.count")? {
            ensure!(claimed == places.len() as u64, "its parts have {} tensors of {claimed}", places.len());
        }
        let prefix = header.setting("general.architecture")?;
        let prefix = prefix.as_str().context("it has no `general.architecture`")?.to_owned();
        let architecture = aliases::usual_architecture(&prefix).to_owned();
        match header.setting("general.type")?.as_str() {
            _ if architecture == "clip" => {
                bail!("it is a vision tower: give the model's own file, which finds it")
            }
            Some("adapter") => bail!("it is an adapter: merge it into its base model, and serve that"),
            _ => Ok(Self { parts, architecture, prefix, places }),
        }
    }

    fn header(&self) -> &Header {
        &self.parts[0].header
    }

    fn tensor(&self, name: &str) -> Option<&Tensor> {
        self.places.get(name).map(|&(part, place)| &self.parts[part].tensors[place])
    }

    /// What a file of this name would hold in transformers' format, if the model would have one.
    pub(crate) fn describe(&self, name: &str) -> Result<Option<String>> {
        let template =
            |key: &str| Ok(self.header().texts(key)?.pop().filter(|text| !text.is_empty()).map(String::from));
        let json = match name {
            TEMPLATE => return template("tokenizer.chat_template"),
            TOOL_USE_TEMPLATE => return template("tokenizer.chat_template.tool_use"),
            CONFIG => Some(self.config()?),
            GENERATION_CONFIG => Some(json!({"eos_token_id": self.vocabulary()?.stop_ids()?})),
            TOKENIZER_CONFIG => Some(self.vocabulary()?.named_tokens()?),
            PREPROCESSOR => self.tower()?.map(|tower| tower.processor()).transpose()?,
            _ => None,
        };
        Ok(json.map(|json| json.to_string()))
    }
}
