//! Reads a decoder's keys, which Ollama's converter and older ones name in their own ways or leave out.

use anyhow::Result;
use serde_json::{Value, json};

use super::Gguf;

/// Ollama's names, and llama.cpp's.
const ARCHITECTURES: [(&str, &str); 2] = [("gptoss", "gpt-oss"), ("glm4moelite", "deepseek2")];

/// llama.cpp's names, and others that are read where those are missing.
const KEYS: [(&str, &str); 7] = [
    ("rope.freq_base", "rope.global.freq_base"),
    ("rope.freq_base_swa", "rope.local.freq_base"),
    ("rope.scaling.factor", "rope.scale_linear"),
    ("rope.scaling.yarn_beta_fast", "rope.scaling.beta_fast"),
    ("rope.scaling.yarn_beta_slow", "rope.scaling.beta_slow"),
    ("rope.scaling.yarn_log_multiplier", "rope.scaling.mscale_all_dim"),
    ("attention.temperature_scale", "rope.scaling_beta"),
];

/// Only Gemma 3's sizes with this context stretch their rope.
const GEMMA3_LONG_CONTEXT: u64 = 131_072;

pub(super) fn usual_architecture(stored: &str) -> &str {
    ARCHITECTURES.iter().find(|(other, _)| *other == stored).map_or(stored, |(_, usual)| usual)
}

pub(super) fn is_alias(key: &str) -> bool {
    KEYS.iter().any(|(_, other)| *other == key)
}

impl Gguf {
    /// A key of the decoder, by llama.cpp's name for it. It is null if it is missing.
    pub(super) fn setting(&self, key: &str) -> Result<Value> {
        let stored = |key: &str| self.header().setting(&format!("{}.{key}", self.prefix));
        let mut value = stored(key)?;
        if let Some((_, other)) = KEYS.iter().find(|(usual, _)| *usual == key && value.is_null()) {
            value = stored(other)?;
        }
        let is_ollamas_gemma3 = self.prefix == "gemma3" && stored("rope.freq_base")?.is_null();
        Ok(match (key, value) {
            // It writes Gemma 2's cap, which Gemma 3 does not have.
            ("final_logit_softcapping", _) if is_ollamas_gemma3 => Value::Null,
            ("rope.freq_base", Value::Null) if is_ollamas_gemma3 => json!(1e6),
            ("rope.scaling.factor", Value::Null) if is_ollamas_gemma3 => {
                json!((stored("context_length")?.as_u64() >= Some(GEMMA3_LONG_CONTEXT)).then_some(8.0))
            }
            ("rope.scaling.type", Value::Null) if self.prefix == "gptoss" => json!("yarn"),
            (_, value) => value,
        })
    }

    /// The kind of tokenizer. Ollama calls Gemma 4's a SentencePiece one.
    pub(super) fn tokenizer_model(&self) -> Result<Value> {
        let model = self.header().setting("tokenizer.ggml.model")?;
        let has_merges = self.header().keys().any(|key| key == "tokenizer.ggml.merges");
        Ok(if model == "llama" && self.architecture == "gemma4" && has_merges {
            json!("gemma4")
        } else {
            model
        })
    }

    /// The one that the file names or, if it names none, the only one that its family was trained with.
    pub(super) fn pre_tokenizer(&self, tokens: &[&str]) -> Result<Option<String>> {
        let named = self.header().setting("tokenizer.ggml.pre")?;
        let named = named.as_str().filter(|name| !["", "default"].contains(name));
        let implied = match self.prefix.as_str() {
            "gptoss" | "gpt-oss" => Some("gpt-4o"),
            "glm4moelite" => Some("glm4"),
            "mistral3" => Some("tekken"),
            "lfm2" => Some("lfm2"),
            "llama" if tokens.get(128_009) == Some(&"<|eot_id|>") => Some("llama-bpe"),
            _ => None,
        };
        Ok(named.or(implied).map(String::from))
    }
}
