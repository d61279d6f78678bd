//! The fields of a decoder's config.json as they are written, with omitted ones filled in.

use std::collections::HashMap;
use std::num::NonZeroU32;

use anyhow::{Result, anyhow};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use super::family::{COMMON_FIELDS, Family};

/// Fields that transformers reads under two names: the other one, and ours.
const ALIASES: [(&str, &str); 2] = [("num_local_experts", "num_experts"), ("torch_dtype", "dtype")];

/// Fields for which null says something other than "take the default".
const NULLABLE: [&str; 5] = [
    "sliding_window",
    "num_key_value_heads",
    "q_lora_rank",
    "hidden_size_per_layer_input",
    "block_ffn_dim_multiplier",
];

/// Switches that are on by default, and that null turns off.
const OFF_IF_NULL: [&str; 3] = ["norm_topk_prob", "rope_interleave", "mamba_conv_bias"];

/// A field that the family does not have is `None`, false or 0.
#[derive(Deserialize)]
pub struct Fields {
    /// All that the family reads, for [`Self::group`].
    #[serde(skip)]
    merged: Map<String, Value>,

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
    pub embedding_multiplier: Option<f64>,
    pub attention_multiplier: Option<f64>,
    pub residual_multiplier: Option<f64>,
    pub logits_scaling: Option<f64>,
    pub use_bidirectional_attention: Option<String>,
    #[serde(default)]
    pub pad_token_id: i64,
    /// Layers after the last, which predict further tokens and are not run.
    #[serde(default)]
    pub num_nextn_predict_layers: u8,

    pub global_head_dim: Option<Size>,
    pub num_global_key_value_heads: Option<Size>,
    /// By the layer's index, which may have leading zeros.
    pub per_layer_config: Option<HashMap<String, LayerFields>>,
    #[serde(default)]
    pub attention_k_eq_v: bool,
    /// So many of the last layers read an earlier layer's keys and values.
    #[serde(default)]
    pub num_kv_shared_layers: usize,
    pub vocab_size_per_layer_input: Option<Size>,
    pub hidden_size_per_layer_input: Option<u32>,

    pub sliding_window: Option<u32>,
    pub use_sliding_window: Option<bool>,
    /// The layers below this one have no window.
    #[serde(default)]
    pub max_window_layers: usize,
    /// Every layer whose number is a multiple of this has no window.
    pub sliding_window_pattern: Option<Size>,
    pub layer_types: Option<Vec<LayerType>>,
    #[serde(default)]
    pub last_layer_is_full: bool,
    /// Every layer whose number is a multiple of this has attention, and the others are recurrent.
    pub full_attention_interval: Option<Size>,
    pub full_attn_idxs: Option<Vec<usize>>,

    pub rope_theta: f64,
    /// If set, layers with a window have a rope of their own.
    pub rope_local_base_freq: Option<f64>,
    pub rope_scaling: Option<Map<String, Value>>,
    pub rope_parameters: Option<Map<String, Value>>,
    pub partial_rotary_factor: Option<f64>,
    pub original_max_position_embeddings: Option<Size>,
    pub position_embedding_type: Option<String>,
    /// Despite its name, 1 for each layer that has a rope.
    pub no_rope_layers: Option<Vec<u8>>,
    pub no_rope_layer_interval: Option<Size>,
}

#[derive(Clone, Copy, Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct LayerFields {
    pub head_dim: Option<Size>,
    pub num_key_value_heads: Option<Size>,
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
    #[serde(alias = "attention")]
    FullAttention,
    SlidingAttention,
    #[serde(alias = "mamba")]
    LinearAttention,
    Conv,
}

impl Fields {
    pub fn read(given: &Map<String, Value>, family: &Family) -> Result<Self> {
        let object = serde_json::from_str::<Map<String, Value>>;
        let mut merged = object(COMMON_FIELDS)?;
        merged.extend(object(family.fields)?);
        if let Some(recurrent) = family.recurrent {
            merged.extend(object(recurrent.fields())?);
        }
        let plain = given.iter().map(|(name, value)| {
            (ALIASES.iter().find(|(other, _)| other == name).map_or(name.as_str(), |(_, ours)| ours), value)
        });
        let own = family.aliases.iter().filter_map(|(own, ours)| Some((*ours, given.get(*own)?)));
        // The older layout takes the place of the family's own rope too.
        if given.get("rope_scaling").and_then(Value::as_object).is_some_and(|scaling| !scaling.is_empty()) {
            merged["rope_parameters"] = Value::Null;
        }
        for (name, value) in plain.chain(own) {
            let value =
                if value.is_null() && OFF_IF_NULL.contains(&name) { &Value::Bool(false) } else { value };
            if let Some(field) = merged.get_mut(name).filter(|_| !value.is_null() || NULLABLE.contains(&name))
            {
                *field = value.clone();
            }
        }
        merged.extend(object(family.fixed)?);
        Ok(Self { merged: merged.clone(), ..typed(merged)? })
    }

    /// The fields of one part of a layer.
    pub fn group<T: DeserializeOwned>(&self) -> Result<T> {
        typed(self.merged.clone())
    }

    pub fn has(&self, name: &str) -> bool {
        self.merged.contains_key(name)
    }

    pub fn first_shared_layer(&self) -> usize {
        self.num_hidden_layers.get().saturating_sub(self.num_kv_shared_layers)
    }
}

/// Deserializes an object, naming the field at fault.
pub fn typed<T: DeserializeOwned>(object: Map<String, Value>) -> Result<T> {
    serde_path_to_error::deserialize(Value::Object(object))
        .map_err(|error| anyhow!("`{}`: {}", error.path(), error.inner()))
}
