//! The fields of a decoder's config.json as they are written, with omitted ones filled in.

use std::num::NonZeroU32;

use anyhow::{Result, anyhow};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use super::family::{COMMON_FIELDS, Family};

/// Fields that transformers reads under two names: the other one, and ours.
const ALIASES: [(&str, &str); 2] = [("num_local_experts", "num_experts"), ("torch_dtype", "dtype")];

/// Fields for which null says something other than "take the default".
const NULLABLE: [&str; 2] = ["sliding_window", "num_key_value_heads"];

/// A field that the family does not have is `None`, false or 0.
#[derive(Deserialize)]
pub struct Fields {
    pub vocab_size: Size,
    pub hidden_size: Size,
    pub intermediate_size: Size,
    pub num_hidden_layers: Size,
    pub num_attention_heads: Size,
    pub num_key_value_heads: Option<Size>,
    pub head_dim: Option<Size>,
    pub max_position_embeddings: Size,
    pub hidden_act: String,
    pub hidden_activation: Option<String>,
    pub rms_norm_eps: f32,
    pub dtype: Option<String>,
    pub tie_word_embeddings: bool,
    #[serde(default)]
    pub attention_bias: bool,
    #[serde(default)]
    pub mlp_bias: bool,
    pub query_pre_attn_scalar: Option<f64>,
    pub final_logit_softcapping: Option<f64>,

    pub sliding_window: Option<u32>,
    pub use_sliding_window: Option<bool>,
    /// The layers below this one have no window.
    #[serde(default)]
    pub max_window_layers: usize,
    /// Every layer whose number is a multiple of this has no window.
    pub sliding_window_pattern: Option<Size>,
    pub layer_types: Option<Vec<LayerType>>,

    pub rope_theta: f64,
    /// If set, layers with a window have a rope of their own.
    pub rope_local_base_freq: Option<f64>,
    pub rope_scaling: Option<Map<String, Value>>,
    pub rope_parameters: Option<Map<String, Value>>,
    pub partial_rotary_factor: Option<f64>,
    pub original_max_position_embeddings: Option<Size>,

    #[serde(default)]
    pub num_experts: u16,
    #[serde(default)]
    pub num_experts_per_tok: u16,
    pub moe_intermediate_size: Option<Size>,
    pub norm_topk_prob: Option<bool>,
    pub decoder_sparse_step: Option<Size>,
    #[serde(default)]
    pub mlp_only_layers: Vec<usize>,
}

#[derive(Clone, Copy, Deserialize)]
pub struct Size(NonZeroU32);

impl Size {
    pub fn get(self) -> usize {
        self.0.get() as usize
    }
}

#[derive(Clone, Copy, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum LayerType {
    FullAttention,
    SlidingAttention,
}

impl Fields {
    pub fn read(given: &Map<String, Value>, family: &Family) -> Result<Self> {
        let mut merged: Map<String, Value> = serde_json::from_str(COMMON_FIELDS)?;
        merged.extend(serde_json::from_str::<Map<String, Value>>(family.fields)?);
        for (name, value) in given {
            let name =
                ALIASES.iter().find(|(other, _)| other == name).map_or(name.as_str(), |(_, ours)| ours);
            if let Some(field) = merged.get_mut(name).filter(|_| !value.is_null() || NULLABLE.contains(&name))
            {
                *field = value.clone();
            }
        }
        typed(merged)
    }
}

/// Deserializes an object, naming the field at fault.
pub fn typed<T: DeserializeOwned>(object: Map<String, Value>) -> Result<T> {
    serde_path_to_error::deserialize(Value::Object(object))
        .map_err(|error| anyhow!("`{}`: {}", error.path(), error.inner()))
}
