//! The engine's command-line flags, and what else it starts with.

use std::time::Duration;

use clap::builder::BoolishValueParser;
use clap::{ArgAction, Args, value_parser};

/// The longest draft that `--speculate` may ask for.
pub const MAX_DRAFT_TOKENS: i64 = 32;

/// What the engine needs to start.
#[derive(Clone, Debug)]
pub struct Config {
    pub options: EngineOptions,
    /// Ids from this one up have no text, and are never sampled.
    pub tokenizer_vocab_size: u32,
    /// The operator's limit on the prompt and output of one sequence.
    pub max_total_tokens: Option<u32>,
}

/// How requests are batched and cached.
#[derive(Args, Clone, Debug)]
#[command(next_help_heading = "Scheduling")]
pub struct EngineOptions {
    /// Tokens that the KV cache holds [default: what fits in memory]
    #[arg(long, env, value_name = "TOKENS", value_parser = value_parser!(u32).range(1..))]
    pub max_batch_total_tokens: Option<u32>,

    /// The most prompt tokens in one step; steps take fewer when they would run long
    #[arg(long, env, value_name = "TOKENS", value_parser = value_parser!(u32).range(1..))]
    #[arg(default_value_t = 2048)]
    pub max_batch_prefill_tokens: u32,

    /// The most sequences that run at once
    #[arg(long, env, value_name = "N", value_parser = value_parser!(u32).range(1..=65536))]
    #[arg(default_value_t = 256)]
    pub max_batch_size: u32,

    /// The longest draft to look up in the context; 0 is off [default: 7 on CPUs, 0 on GPUs]
    #[arg(long, env, value_name = "TOKENS", value_parser = value_parser!(u32).range(..=MAX_DRAFT_TOKENS))]
    pub speculate: Option<u32>,

    /// The length of --draft-model's drafts, where a step has room [default: as long as pays, up to 7]
    #[arg(long, env, value_name = "TOKENS", value_parser = value_parser!(u32).range(1..=MAX_DRAFT_TOKENS))]
    pub draft_tokens: Option<u32>,

    /// Tokens that the draft model's KV cache holds; a longer sequence gets no drafts from it
    #[arg(long, env, value_name = "TOKENS", value_parser = value_parser!(u32).range(32..=1 << 24))]
    #[arg(default_value_t = 16384)]
    pub draft_cache_tokens: u32,

    /// Reuse the KV cache of a prompt's known beginning
    #[arg(long, env, value_name = "BOOL", action = ArgAction::Set, value_parser = BoolishValueParser::new())]
    #[arg(default_value_t = true, num_args = 0..=1, default_missing_value = "true")]
    pub prefix_caching: bool,

    /// The most snapshots of recurrent layers kept for prefix hits [default: chosen by memory]
    #[arg(long, env, value_name = "N", value_parser = value_parser!(u32).range(..=65536))]
    pub max_snapshots: Option<u32>,

    /// Memory for encoded images, in each shard
    #[arg(long, env, value_name = "MIB", value_parser = value_parser!(u32).range(1..))]
    #[arg(default_value_t = 256)]
    pub image_cache_size: u32,

    /// Stop if a shard does not answer for this long
    #[arg(long, env, value_name = "SECONDS", value_parser = seconds, default_value = "60")]
    pub step_timeout: Duration,

    /// Stop if the shards take longer than this to load the model
    #[arg(long, env, value_name = "SECONDS", value_parser = seconds, default_value = "1800")]
    pub startup_timeout: Duration,
}

fn seconds(text: &str) -> Result<Duration, &'static str> {
    match text.trim().parse::<f64>() {
        Ok(seconds) if seconds > 0.0 && seconds <= 1e9 => Ok(Duration::from_secs_f64(seconds)),
        _ => Err("expected a positive number of seconds"),
    }
}
