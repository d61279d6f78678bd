//! Works out whether the weights fit in memory, and how large the KV cache may be.

use anyhow::{Result, ensure};
use candle_core::DType;
use tengen_proto::{BLOCK_TOKENS, WarmupRequest};

use crate::config::Config;
use crate::memory::Bytes;
use crate::options::{Quantize, ShardOptions};

/// On a CPU, the prefix cache would in time fill any memory that it is given. So unless one sequence
/// needs more, it is given this many tokens.
const DEFAULT_HOST_TOKENS: usize = 65_536;
/// Attention's tiles, cuBLAS's workspace and the allocator's slack.
const GPU_RESERVE: u64 = 3 << 29;

/// The bytes of all ranks' decoder weights, at `element_bytes` each unless they are quantized.
pub fn weight_bytes(config: &Config, element_bytes: usize, quantize: Option<Quantize>) -> u64 {
    let (layers, vocabulary) = match quantize {
        None => (element_bytes as f64, element_bytes as f64),
        Some(Quantize::Q8) => (8.5 / 8.0, 8.5 / 8.0),
        Some(Quantize::Q4) => (5.0 / 8.0, 8.5 / 8.0),
    };
    (config.layer_parameters() * layers + config.vocabulary_parameters() * vocabulary) as u64
}

/// Refuses a model whose weights alone are over the host's `limit`.
pub fn check_host(config: &Config, tower_parameters: u64, options: &ShardOptions, limit: u64) -> Result<()> {
    let held = options.device.dtype.or(config.stored).map_or(DType::BF16, DType::from);
    let element_bytes = if options.disable_custom_kernels { DType::F32 } else { held }.size_in_bytes();
    let size = |quantize| {
        weight_bytes(config, element_bytes, quantize)
            .saturating_add(tower_parameters.saturating_mul(element_bytes as u64))
    };
    let smaller =
        [(Quantize::Q8, "q8"), (Quantize::Q4, "q4")].into_iter().find(|(kind, _)| size(Some(*kind)) <= limit);
    let advice = smaller
        .map(|(kind, name)| format!(", or pass --quantize {name}, which takes {}", Bytes(size(Some(kind)))));
    let (needed, advice) = (size(options.quantize), advice.unwrap_or_default());
    let sizes =
        format!("the model's weights take {} and the memory limit is {}", Bytes(needed), Bytes(limit));
    ensure!(needed <= limit, "{sizes}: give it more memory{advice}");
    Ok(())
}

/// The memory that one rank has for its KV cache.
pub struct KvMemory {
    /// This rank's share of what is free with the weights loaded.
    pub free: u64,
    pub on_gpu: bool,
    pub block_bytes: u64,
    /// The most blocks that the operations can address.
    pub max_blocks: usize,
}

impl KvMemory {
    pub fn blocks(&self, config: &Config, request: &WarmupRequest) -> Result<usize> {
        let fitting = |bytes: u64| ((bytes / self.block_bytes) as usize).min(self.max_blocks);
        // On a CPU the router lives in the same memory, and a step needs scratch space.
        let usable = match self.on_gpu {
            true => self.free.saturating_sub(GPU_RESERVE + step_bytes(config, request)),
            false => self.free / 10 * 8,
        };
        let most = fitting(usable);
        let sequence = longest_sequence(config, request).div_ceil(BLOCK_TOKENS);
        let wanted = match request.blocks as usize {
            0 if self.on_gpu => most.max(1),
            0 => {
                let asked_for = if request.max_sequence_tokens > 0 { sequence.min(most) } else { 0 };
                let default = sequence.max(DEFAULT_HOST_TOKENS / BLOCK_TOKENS).min(fitting(self.free / 2));
                default.max(asked_for).max(1)
            }
            asked => asked,
        };
        ensure!(
            wanted <= most,
            "a KV cache of {} tokens takes {}, and only {} of memory is left for it, enough for {} tokens: \
             lower --max-batch-total-tokens or {}",
            wanted * BLOCK_TOKENS,
            Bytes((wanted as u64).saturating_mul(self.block_bytes)),
            Bytes(usable),
            most * BLOCK_TOKENS,
            if self.on_gpu { "raise --cuda-memory-fraction or --num-shard" } else { "give it more memory" }
        );
        Ok(wanted)
    }
}

/// The most tokens that a sequence will have.
pub fn longest_sequence(config: &Config, request: &WarmupRequest) -> usize {
    match request.max_sequence_tokens as usize {
        0 => config.context_length,
        asked => asked.min(config.context_length),
    }
}

/// A generous bound on the 16-bit activations and logits of the largest step.
fn step_bytes(config: &Config, request: &WarmupRequest) -> u64 {
    let mlp = config.layers.iter().map(|layer| {
        let chosen = layer.routing.map_or(1, |routing| routing.chosen);
        4 * (layer.mlp_width + chosen * config.hidden_size)
    });
    let token = mlp.max().unwrap_or(0) + 8 * config.hidden_size + 8 * config.heads * config.head_dim;
    let sampled = request.slots.min(request.max_step_tokens) as usize;
    2 * (request.max_step_tokens as usize * token + 2 * sampled * config.vocab_size) as u64
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::config::tests::{options, parse};

    #[test]
    fn a_model_over_the_limit_is_refused_with_both_sizes() {
        let llama_7b = parse(json!({"model_type": "llama", "torch_dtype": "float16"}));
        let error = check_host(&llama_7b, 0, &options(&[]), 8 << 30).unwrap_err().to_string();
        for words in ["take 12.6 GiB", "limit is 8.0 GiB", "--quantize q8"] {
            assert!(error.contains(words), "{error}");
        }
        check_host(&llama_7b, 0, &options(&["--quantize", "q8"]), 8 << 30).unwrap();
    }

    #[test]
    fn the_cache_follows_free_memory_up_to_a_bound() {
        let config = parse(json!({"model_type": "llama", "max_position_embeddings": 32_000}));
        let blocks = |free, blocks, max_sequence_tokens| {
            let memory = KvMemory { free, on_gpu: false, block_bytes: 100, max_blocks: usize::MAX };
            memory.blocks(&config, &WarmupRequest { blocks, max_sequence_tokens, ..Default::default() }).ok()
        };
        assert_eq!(blocks(1 << 40, 0, 0), Some(2048));
        assert_eq!(blocks(100_000, 0, 0), Some(500));
        assert_eq!(blocks(100_000, 0, 700 * 32), Some(700));
        assert_eq!(blocks(100_000, 800, 0), Some(800));
        assert_eq!(blocks(100_000, 801, 0), None);
        assert_eq!(blocks(50, 0, 0), None);
    }
}
