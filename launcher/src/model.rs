//! Turns `--model-id` into a folder that holds what the router and the shards read.

use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use tengen_model::{CONFIG, ConfigCheck, ModelFolder};
use tengen_shard::supported;

use crate::hub::{self, Wanted};

const DEFAULT_MODEL: &str = "HuggingFaceTB/SmolLM2-360M-Instruct";

#[derive(clap::Args, Clone)]
#[command(next_help_heading = "Model")]
pub struct ModelOptions {
    /// Model on the Hugging Face Hub, or a folder [default: HuggingFaceTB/SmolLM2-360M-Instruct]
    #[arg(long, env, value_name = "ID")]
    pub model_id: Option<String>,

    /// Branch, tag or commit on the Hub
    #[arg(long, env, value_name = "NAME", default_value = "main")]
    revision: String,

    /// Where models are downloaded to [default: $HF_HOME/hub]
    #[arg(long, env, value_name = "DIR")]
    huggingface_hub_cache: Option<PathBuf>,

    /// Folder to take the weights from, in place of the model's own
    #[arg(long, env, value_name = "DIR")]
    pub weights_cache_override: Option<PathBuf>,
}

pub struct Model {
    pub id: String,
    pub folder: PathBuf,
    pub commit: Option<String>,
}

/// Finds a model on disk or downloads it. `check` runs before any weights are fetched.
pub fn find(options: &ModelOptions, wanted: Wanted, check: ConfigCheck<'_>) -> anyhow::Result<Model> {
    let id = options.model_id.as_deref().unwrap_or_else(|| {
        tracing::info!("No --model-id was given, so the model is {DEFAULT_MODEL}");
        DEFAULT_MODEL
    });
    let other_weights = options.weights_cache_override.as_deref();
    if let Some(folder) = other_weights {
        let found = ModelFolder(folder).require_weights(&supported());
        found.with_context(|| format!("--weights-cache-override {}", folder.display()))?;
    }
    let wanted = if other_weights.is_some() { Wanted::NoWeights } else { wanted };

    let (folder, commit) = if Path::new(id).is_dir() {
        let folder = std::path::absolute(id)?;
        wanted.require(&folder, check).with_context(|| format!("cannot use {id}"))?;
        (folder, None)
    } else {
        ensure!(!Path::new(id).exists(), "--model-id {id} is a file: give the folder that holds {CONFIG}");
        ensure!(is_hub_id(id), "--model-id {id} is neither a folder nor a Hub id such as {DEFAULT_MODEL}");
        let request = hub::Request { id, revision: &options.revision, wanted, check };
        let snapshot = hub::fetch(&request, options.huggingface_hub_cache.as_deref());
        let snapshot = snapshot.with_context(|| format!("cannot use {id}"))?;
        (snapshot.folder, Some(snapshot.commit))
    };
    Ok(Model { id: id.into(), folder, commit })
}

fn is_hub_id(id: &str) -> bool {
    let is_name = |name: &str| {
        name.starts_with(|first: char| first.is_ascii_alphanumeric() || first == '_')
            && name.chars().all(|letter| letter.is_ascii_alphanumeric() || "-_.".contains(letter))
    };
    id.split('/').count() <= 2 && id.split('/').all(is_name)
}
