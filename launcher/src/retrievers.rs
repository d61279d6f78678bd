//! Finds the embedding model and the reranker that are served beside the model.

use anyhow::{Context, Result, bail};
use clap::builder::NonEmptyStringValueParser;
use tengen_model::{ConfigCheck, ModelFolder, Task};
use tengen_shard::{Precision, ShardOptions};

use crate::hub::Wanted;
use crate::model::{self, Model, ModelOptions};

/// The shards' flags that describe the served model alone.
pub const WITHHELD_FLAGS: [&str; 6] =
    ["quantize", "dtype", "kv_cache_dtype", "rope_scaling", "rope_factor", "text_only"];

#[derive(clap::Args, Clone)]
pub struct RetrieverOptions {
    /// An embedding model to serve beside the model, as a Hub id, ID@REVISION or a folder
    #[arg(long, env, value_name = "ID", help_heading = "Model", value_parser = NonEmptyStringValueParser::new())]
    embedding_model: Option<String>,
    /// Likewise, a reranker
    #[arg(long, env, value_name = "ID", help_heading = "Model", value_parser = NonEmptyStringValueParser::new())]
    rerank_model: Option<String>,
}

/// The words for one of the two.
pub struct Kind {
    pub task: Task,
    pub flag: &'static str,
    /// The flag that tells the router of its shard.
    pub router_flag: &'static str,
    pub name: &'static str,
}

static KINDS: [Kind; 2] = [
    Kind {
        task: Task::Embed,
        flag: "--embedding-model",
        router_flag: "--embedding-shard",
        name: "the embedding model",
    },
    Kind {
        task: Task::Rerank,
        flag: "--rerank-model",
        router_flag: "--rerank-shard",
        name: "the rerank model",
    },
];

/// `shard`, less the withheld flags. `--dtype float32` stays, since it can only add precision.
pub fn shard_options(shard: &ShardOptions) -> ShardOptions {
    let mut own = ShardOptions { quantize: None, rope_scaling: None, rope_factor: None, ..shard.clone() };
    own.kv_cache_dtype = Default::default();
    own.device.dtype.take_if(|dtype| *dtype != Precision::Float32);
    own
}

impl RetrieverOptions {
    /// `options` are the served model's.
    pub fn find(
        &self,
        options: &ModelOptions,
        wanted: Wanted,
        check: ConfigCheck<'_>,
    ) -> Result<Vec<(&'static Kind, Model)>> {
        let given = KINDS.iter().zip([&self.embedding_model, &self.rerank_model]);
        let find = |(kind, id): (&'static Kind, &String)| {
            let mut model = model::find_other(kind.flag, id, options, wanted, check)?;
            // Another program's cached copy of a decoder may lack the files that make it an embedding model.
            if model.commit.is_some()
                && !ModelFolder(&model.folder).knows_task(|_| false)
                && task_of(&model)? == Task::Generate
            {
                model = model::find_other(kind.flag, id, options, Wanted::Latest, check)?;
            }
            check_task(&model, kind).with_context(|| format!("{} {id}", kind.flag)).map(|()| (kind, model))
        };
        given.filter_map(|(kind, id)| Some((kind, id.as_ref()?))).map(find).collect()
    }
}

/// It also refuses sentence-transformers' files that cannot be followed.
pub fn task_of(model: &Model) -> Result<Task> {
    let folder = ModelFolder(&model.folder);
    let read = || match folder.task()? {
        Task::Generate => Ok(Task::Generate),
        task => folder.sentence_config().map(|_| task),
    };
    read().with_context(|| format!("cannot use {}", model.id))
}

fn check_task(model: &Model, kind: &Kind) -> Result<()> {
    match task_of(model)? {
        _ if model.adapter.is_some() => {
            bail!("it is an adapter; merge it into its base model, and serve that")
        }
        task if task == kind.task => Ok(()),
        Task::Generate if kind.task == Task::Embed => {
            bail!("it generates text; a decoder embeds only if its modules.json has a Pooling module")
        }
        Task::Generate => bail!("it generates text; a reranker is an encoder with a classifier of one label"),
        Task::Embed => bail!("it is an embedding model; pass it as --embedding-model"),
        Task::Rerank => bail!("it is a classifier; pass a reranker as --rerank-model"),
    }
}
