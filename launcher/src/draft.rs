//! Finds the model that `--draft-model` names, and checks that it can draft for the served one.

use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use clap::Args;
use clap::builder::NonEmptyStringValueParser;
use tengen_model::{ModelFolder, Task};
use tengen_shard::ShardOptions;

use crate::hub::Wanted;
use crate::model::{self, Model, ModelOptions};

/// The shards' flags that describe the served model alone.
pub const WITHHELD_FLAGS: [&str; 4] = ["quantize", "rope_scaling", "rope_factor", "text_only"];

#[derive(Args)]
pub struct DraftOptions {
    /// A smaller model with the same tokenizer, whose guesses make answers faster and never change them
    #[arg(long, env, value_name = "ID", help_heading = "Model", value_parser = NonEmptyStringValueParser::new())]
    pub draft_model: Option<String>,
}

/// `options` are the served model's.
pub fn find(
    id: &str,
    options: &ModelOptions,
    shard: &ShardOptions,
    served: &Path,
) -> anyhow::Result<PathBuf> {
    let shard = ShardOptions {
        quantize: None,
        rope_scaling: None,
        rope_factor: None,
        text_only: true,
        ..shard.clone()
    };
    let check = |config: &str| tengen_shard::check(config, 1, &shard);
    let Model { folder, adapter, .. } =
        model::find_other("--draft-model", id, options, Wanted::Cached, &check)?;
    let generates = adapter.is_none() && ModelFolder(&folder).task()? == Task::Generate;
    ensure!(generates, "--draft-model {id} is not a whole model that generates text");
    same_tokenizer(&folder, served)
        .with_context(|| format!("--draft-model {id} cannot draft for this model"))?;
    Ok(folder)
}

/// Added tokens may differ, as they often do within a family. That costs a few drafts, and changes no answer.
fn same_tokenizer(draft: &Path, served: &Path) -> anyhow::Result<()> {
    let (draft, served) = (ModelFolder(draft).ordinary_tokens()?, ModelFolder(served).ordinary_tokens()?);
    for (id, pair) in draft.iter().zip(&served).enumerate() {
        if let (Some(theirs), Some(ours)) = pair {
            ensure!(
                theirs == ours,
                "it needs the same tokenizer, and its token {id} is {theirs:?} in place of {ours:?}"
            );
        }
    }
    Ok(())
}
