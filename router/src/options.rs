//! The router's command line.

use std::num::{NonZeroU32, NonZeroUsize};
use std::path::PathBuf;
use std::time::Duration;

use crate::model_names::ModelNames;
use crate::server::positive_seconds;

/// What `tengen router` is started with.
#[derive(clap::Args, Clone, Debug)]
pub struct RouterArgs {
    /// Folder that holds the model's config, tokenizer and chat template
    #[arg(long, value_name = "DIR")]
    pub model_path: PathBuf,

    /// Name to serve the model under [default: the folder's path]
    #[arg(long, value_name = "ID")]
    pub model_id: Option<String>,

    /// Hub commit that the model's files come from
    #[arg(long, value_name = "SHA")]
    pub model_sha: Option<String>,

    /// Unix socket of a shard; give one for each rank, in rank order
    #[arg(long = "shard-socket", value_name = "PATH", required = true)]
    pub shard_sockets: Vec<PathBuf>,

    /// Unix socket of the one shard of a draft model, which has the same tokenizer
    #[arg(long, value_name = "PATH")]
    pub draft_socket: Option<PathBuf>,
    /// An embedding model to serve beside it: its name, its folder and the Unix socket of its one shard
    #[arg(long, num_args = 3, value_names = ["ID", "DIR", "SOCKET"], allow_hyphen_values = true)]
    pub embedding_shard: Option<Vec<PathBuf>>,
    /// Likewise for a reranker
    #[arg(long, num_args = 3, value_names = ["ID", "DIR", "SOCKET"], allow_hyphen_values = true)]
    pub rerank_shard: Option<Vec<PathBuf>>,

    #[command(flatten)]
    pub options: RouterOptions,
}

/// The router's flags that users also give the launcher.
#[derive(clap::Args, Clone, Debug)]
pub struct RouterOptions {
    #[command(flatten)]
    pub server: crate::server::ServerOptions,

    #[command(flatten)]
    pub requests: RequestOptions,

    #[command(flatten)]
    pub engine: tengen_engine::EngineOptions,

    #[command(flatten)]
    pub prompt: tengen_prompt::PromptOptions,

    #[command(flatten)]
    pub images: tengen_images::ImageOptions,
}

/// What one request may ask for, and how many may be open.
#[derive(clap::Args, Clone, Debug)]
#[command(next_help_heading = "Requests")]
pub struct RequestOptions {
    /// The most tokens of prompt and answer together [default: the model's context]
    #[arg(long, env, value_name = "TOKENS")]
    pub max_total_tokens: Option<NonZeroU32>,

    /// The most tokens in a prompt [default: one less than the total]
    #[arg(long, env, value_name = "TOKENS")]
    pub max_input_tokens: Option<NonZeroU32>,

    /// TGI's older name for --max-input-tokens
    #[arg(long, env, value_name = "TOKENS", hide = true, conflicts_with = "max_input_tokens")]
    pub max_input_length: Option<NonZeroU32>,

    /// Requests queued or running before further ones get 429
    #[arg(long, env, value_name = "N", default_value = "128")]
    pub max_concurrent_requests: NonZeroUsize,

    /// Answer 429 to a request that has waited this long for its first step [default: no limit]
    #[arg(long, env, value_name = "SECONDS", value_parser = positive_seconds)]
    pub queue_timeout: Option<Duration>,

    /// Memory for the answers and logprobs of all open requests; one may take half
    #[arg(long, env, value_name = "MIB", default_value = "512")]
    pub max_answer_memory: NonZeroU32,

    /// CPU time that a grammar may take to compile
    #[arg(long, env, value_name = "SECONDS", value_parser = positive_seconds, default_value = "1.5")]
    pub grammar_timeout: Duration,

    /// Largest `n`: answers to one prompt
    #[arg(long, env, value_name = "N", default_value = "128")]
    pub max_choices: NonZeroUsize,

    /// Largest `best_of`
    #[arg(long, env, value_name = "N", default_value = "16")]
    pub max_best_of: NonZeroUsize,

    /// Most stop strings in a request
    #[arg(long, env, value_name = "N", default_value_t = 16)]
    pub max_stop_sequences: usize,

    /// Largest `top_logprobs` and `top_n_tokens`
    #[arg(long, env, value_name = "N", default_value_t = 20)]
    pub max_top_n_tokens: u32,

    /// Most prompts in one call to /v1/completions or /vertex
    #[arg(long, env, value_name = "N", default_value = "64")]
    pub max_client_batch_size: NonZeroUsize,

    /// Requests of each size whose templates, tokens and grammars are prepared at once
    #[arg(long, env, value_name = "N", default_value = "2")]
    pub validation_workers: NonZeroUsize,

    /// Refuse requests that need a grammar: structured output and forced tool calls
    #[arg(long, env)]
    pub disable_grammar_support: bool,

    /// Let a request to /api/generate bring its own Go template
    #[arg(long, env)]
    pub allow_request_templates: bool,

    /// Give each API key's name caches of its own, so that no caller can learn what another has sent
    #[arg(long, env)]
    pub isolate_callers: bool,

    #[command(flatten)]
    pub names: ModelNames,
}
