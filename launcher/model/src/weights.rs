//! Lists the files that hold a model's weights.

use std::collections::{BTreeSet, HashMap};
use std::fs;
use std::path::{Component, Path, PathBuf};
use std::time::SystemTime;

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;

use crate::Gguf;
use crate::files::{FileError, QUANTIZE_CONFIG};
use crate::folder::{ModelFolder, parse_json};

/// All the weights in one file. As in transformers, it wins over an index.
pub const WEIGHTS: &str = "model.safetensors";
pub(crate) const WEIGHTS_INDEX: &str = "model.safetensors.index.json";

#[derive(Deserialize)]
struct Index {
    weight_map: HashMap<String, String>,
}

impl ModelFolder<'_> {
    /// The files that should hold the weights, whether or not they are there.
    pub fn weight_names(self) -> Result<BTreeSet<String>> {
        if !self.uses_index() {
            return Ok([self.single_file()?].into());
        }
        let names = self.indexed(WEIGHTS_INDEX.into())?;
        if let Some(file) = names.iter().find(|file| !stays_inside(file)) {
            bail!("{WEIGHTS_INDEX} names {file:?}, which is outside the model's folder");
        }
        Ok(names)
    }

    /// Where the weights are when there is no index. AutoGPTQ names the file after its settings.
    fn single_file(self) -> Result<String> {
        if self.has(WEIGHTS) || !self.has(QUANTIZE_CONFIG) {
            return Ok(WEIGHTS.into());
        }
        let settings = self.json(QUANTIZE_CONFIG)?;
        let usual = format!("gptq_model-{}bit-{}g", settings["bits"], settings["group_size"]);
        let name = format!("{}.safetensors", settings["model_file_base_name"].as_str().unwrap_or(&usual));
        ensure!(stays_inside(&name), "{QUANTIZE_CONFIG} names {name:?}, which is outside the model's folder");
        Ok(name)
    }

    /// `context` words a damaged index.
    fn indexed(self, context: String) -> Result<BTreeSet<String>> {
        let index: Index = parse_json(&self.text(WEIGHTS_INDEX)?).context(context)?;
        Ok(index.weight_map.into_values().collect())
    }

    /// Names the first file of weights that is missing. `supported` tells the user what would do instead.
    pub fn require_weights(self, supported: &str) -> Result<()> {
        match self.weight_names()?.iter().find(|file| !self.has(file)) {
            None => Ok(()),
            Some(file) if file == WEIGHTS => bail!(
                "it has no {WEIGHTS}; convert .bin or .pt weights with transformers' save_pretrained ({supported})"
            ),
            Some(file) if !self.uses_index() => bail!("it has neither {WEIGHTS} nor {file:?}"),
            Some(file) => bail!("it has no {file}, which {WEIGHTS_INDEX} names"),
        }
    }

    /// The files to load. With neither standard name, which the launcher refuses, a shard that is started
    /// by hand takes every safetensors file.
    pub fn weights(self, supported: &str) -> Result<Vec<PathBuf>> {
        if self.uses_index() {
            let names = self.indexed(format!("{} is not valid", self.join(WEIGHTS_INDEX).display()))?;
            return Ok(names.iter().map(|name| self.join(name)).collect());
        }
        let single = self.single_file()?;
        let found = if self.has(&single) { vec![self.join(&single)] } else { self.safetensors()? };
        ensure!(!found.is_empty(), "{} has no safetensors weights ({supported})", self.0.display());
        Ok(found)
    }

    fn uses_index(self) -> bool {
        self.has(WEIGHTS_INDEX) && !self.has(WEIGHTS)
    }

    fn safetensors(self) -> Result<Vec<PathBuf>> {
        let entries = fs::read_dir(self.0).map_err(|error| FileError::unreadable(self.0, error))?;
        let paths = BTreeSet::from_iter(entries.flatten().map(|entry| entry.path())).into_iter();
        Ok(paths.filter(|path| path.extension().is_some_and(|end| end == "safetensors")).collect())
    }

    /// The bytes of all files of weights, and when they last changed.
    pub fn size_and_time(self) -> Result<(u64, Option<SystemTime>)> {
        let parts = |gguf: Gguf| Ok(gguf.parts.iter().map(|part| part.path().into()).collect());
        let paths = if self.is_gguf() { self.with_gguf(parts)? } else { self.safetensors()? };
        let files: Vec<_> = paths.iter().flat_map(fs::metadata).collect();
        let modified = files.iter().flat_map(fs::Metadata::modified).max();
        Ok((files.iter().map(fs::Metadata::len).sum(), modified))
    }
}

/// Whether a file of this name holds weights, or their index.
pub fn is_weights_file(name: &str) -> bool {
    name.contains(".safetensors")
}

/// Whether a name from elsewhere, joined to a folder, is a path inside it.
pub fn stays_inside(name: &str) -> bool {
    !name.is_empty() && Path::new(name).components().all(|part| matches!(part, Component::Normal(_)))
}
