//! Which models see, for the router and the shards alike.

use serde_json::Value;

/// Models that share a tower and an image processor.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum VisionFamily {
    Idefics,
    LlavaNext,
    Qwen2_5,
    Qwen3,
    Qwen3_5,
    Gemma3,
    Gemma4,
}

impl VisionFamily {
    /// From config.json. A text-only model gives `None`.
    pub fn of(config: &Value) -> Option<Self> {
        Some(match config["model_type"].as_str()? {
            "idefics3" | "smolvlm" => Self::Idefics,
            "llava_next" => Self::LlavaNext,
            "qwen2_5_vl" => Self::Qwen2_5,
            "qwen3_vl" | "qwen3_vl_moe" => Self::Qwen3,
            "qwen3_5" | "qwen3_5_moe" => Self::Qwen3_5,
            "gemma3" => Self::Gemma3,
            "gemma4" if config["vision_config"].is_object() => Self::Gemma4,
            _ => return None,
        })
    }

    /// Whether people also publish these for text alone, without the processor's files or the tower's weights.
    pub fn is_optional(self) -> bool {
        !matches!(self, Self::Idefics | Self::LlavaNext)
    }
}
