//! Turns config.json into a description of the decoder, or refuses it. Reads no weights.

mod families;
mod family;
mod feed_forward;
mod fields;
mod mixers;
mod prequantized;
mod recurrent;
mod rope;
#[cfg(test)]
pub mod tests;

use anyhow::{Context, Result, anyhow, bail, ensure};
use clap::ValueEnum;
use serde_json::{Map, Value};

use self::families::{FAMILIES, WRAPPERS};
pub use self::family::{ImageAttention, NormPlacement};
pub use self::feed_forward::FeedForwardConfig;
use self::fields::Fields;
pub use self::fields::{Size, typed};
pub use self::mixers::{AttentionConfig, LatentConfig, MixerConfig};
pub use self::prequantized::Prequantized;
pub use self::recurrent::{RecurrentConfig, ScanConfig};
pub use self::rope::{Rope, RopeScaling};
use crate::device::Precision;
use crate::ops::Activation;

/// Fields that change the arithmetic unless they are absent, null, the value given or read by the family.
const UNIMPLEMENTED: [(&str, Value); 7] = [
    ("attn_logit_softcapping", Value::Null),
    ("attention_chunk_size", Value::Null),
    ("dual_chunk_attention_config", Value::Null),
    ("per_layer_config", Value::Null),
    ("use_bidirectional_attention", Value::Bool(false)),
    ("is_causal", Value::Bool(true)),
    ("is_encoder_decoder", Value::Bool(false)),
];

/// Far above any published model, and low enough that a damaged config cannot exhaust memory.
pub const MAX_LAYERS: usize = 4096;
pub const MAX_HEADS: usize = 4096;

#[derive(Clone, Debug, PartialEq)]
pub struct Config {
    /// The outermost `model_type`.
    pub model_type: String,
    /// The type that the weights are said to be stored in.
    pub stored: Option<Precision>,
    pub prequantized: Option<Prequantized>,
    /// Whether its activations grow past the range of float16.
    pub overflows_f16: bool,
    pub vocab_size: usize,
    pub context_length: usize,
    pub hidden_size: usize,
    pub heads: usize,

    pub mlp_bias: bool,
    pub activation: Activation,
    pub norms: NormPlacement,
    pub norms_add_one: bool,
    pub norm_eps: f32,
    pub embedding_scale: Option<f64>,
    /// Multiplies what a mixer or a feed-forward part adds.
    pub residual_scale: Option<f64>,
    pub logit_scale: Option<f64>,
    pub scaled_layers: bool,
    pub layer_embeddings: Option<LayerEmbeddingsConfig>,
    pub tied_embeddings: bool,
    /// Soft-capping: logits become `cap * tanh(logit / cap)`.
    pub logit_cap: Option<f64>,
    pub image_attention: ImageAttention,
    pub ropes: Vec<Rope>,
    pub layers: Vec<LayerConfig>,
    /// Stored layers after those, which are not run.
    pub spare_layers: usize,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct LayerConfig {
    pub mixer: MixerConfig,
    pub feed_forward: FeedForwardConfig,
}

/// A second embedding table, with a part for each layer.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct LayerEmbeddingsConfig {
    pub vocab_size: usize,
    pub width: usize,
    /// The row that an image's tokens read.
    pub image_token: u32,
}

/// What can be served, for messages that refuse something else.
pub fn supported() -> String {
    let families = FAMILIES.iter().map(|family| family.model_type);
    let types: Vec<_> = families.chain(WRAPPERS.iter().map(|wrapper| wrapper.model_type)).collect();
    let (types, ropes) = (types.join(", "), rope::ROPE_TYPES);
    let methods = prequantized::METHODS;
    let files = format!("a GGUF file, or a tokenizer.json with safetensors in bf16, f16, f32, {methods}");
    let encoders = tengen_model::ENCODERS.join(", ");
    format!("supported: model types {types}; encoders {encoders}; rope types {ropes}; {files}")
}

impl Config {
    pub fn parse(json: &Value, scaling: Option<RopeScaling>) -> Result<Self> {
        let read =
            || anyhow::Ok(Self { prequantized: Prequantized::read(json)?, ..Self::read(json, scaling)? });
        let file = if json["gguf_architecture"].is_null() {
            "config.json"
        } else {
            "the GGUF metadata, as a config.json"
        };
        read().map_err(|reason| anyhow!("{file}: {reason:#} ({})", supported()))
    }

    fn read(json: &Value, scaling: Option<RopeScaling>) -> Result<Self> {
        let outer = json.as_object().context("it is not a JSON object")?;
        let model_type = json["model_type"].as_str().context("it has no `model_type`")?;
        refuse_other_heads(outer)?;
        let Some(wrapper) = WRAPPERS.iter().find(|wrapper| wrapper.model_type == model_type) else {
            return Self::of_decoder(outer, model_type, scaling);
        };
        refuse_unimplemented(outer, |_| false)?;
        let inner = json["text_config"].as_object().or(wrapper.may_be_flat.then_some(outer));
        let mut inner = inner.cloned().unwrap_or_default();
        refuse_other_heads(&inner)?;
        if !wrapper.caps_logits {
            inner.remove("final_logit_softcapping");
        }
        let family = json["text_config"]["model_type"].as_str().filter(|name| *name != model_type);
        let mut decoder = Self::of_decoder(&inner, family.unwrap_or(wrapper.family), scaling);
        if json["text_config"].is_object() {
            decoder = decoder.context("in `text_config`");
        }
        let decoder = decoder?;
        let tied = json["tie_word_embeddings"].as_bool().unwrap_or(wrapper.tied_embeddings);
        Ok(Self {
            model_type: model_type.to_owned(),
            stored: decoder.stored.or(precision(json["dtype"].as_str().or(json["torch_dtype"].as_str()))),
            tied_embeddings: decoder.tied_embeddings || tied,
            image_attention: wrapper.image_attention.unwrap_or(decoder.image_attention),
            ..decoder
        })
    }

    fn of_decoder(
        given: &Map<String, Value>,
        model_type: &str,
        scaling: Option<RopeScaling>,
    ) -> Result<Self> {
        let family = FAMILIES.iter().find(|family| family.model_type == model_type);
        let family = family.with_context(|| format!("model type `{model_type}` is not supported"))?;
        let fields = Fields::read(given, family)?;
        refuse_unimplemented(given, |name| fields.has(name))?;
        ensure!(fields.num_hidden_layers.get() <= MAX_LAYERS, "`num_hidden_layers` is above {MAX_LAYERS}");
        ensure!(fields.num_attention_heads.get() <= MAX_HEADS, "`num_attention_heads` is above {MAX_HEADS}");
        ensure!(fields.logits_scaling != Some(0.0), "`logits_scaling` must not be 0");
        if let Some(scope) = fields.use_bidirectional_attention.as_ref().filter(|scope| *scope != "vision") {
            bail!("`use_bidirectional_attention: {scope:?}` is not implemented");
        }
        ensure!(fields.rms_norm_eps >= 0.0, "`rms_norm_eps` must not be negative");
        ensure!(fields.final_logit_softcapping != Some(0.0), "`final_logit_softcapping` must not be 0");

        let (mixers, ropes) = MixerConfig::of_layers(&fields, family, scaling)?;
        let parts = mixers.into_iter().zip(FeedForwardConfig::of_layers(&fields, family)?);
        let layers = parts.map(|(mixer, feed_forward)| LayerConfig { mixer, feed_forward }).collect();
        let layer_embeddings = fields.hidden_size_per_layer_input.filter(|width| *width > 0);
        let layer_embeddings =
            layer_embeddings.zip(fields.vocab_size_per_layer_input).map(|(width, rows)| {
                LayerEmbeddingsConfig {
                    vocab_size: rows.get(),
                    width: width as usize,
                    image_token: fields.pad_token_id.rem_euclid(rows.get() as i64) as u32,
                }
            });
        let (hidden_size, trained) = (fields.hidden_size.get(), fields.max_position_embeddings.get());
        let max_length = ropes.iter().map(|rope| rope.max_length).max().unwrap_or(trained);
        Ok(Self {
            model_type: model_type.to_owned(),
            stored: precision(fields.dtype.as_deref()),
            prequantized: None,
            overflows_f16: family.overflows_f16,
            vocab_size: fields.vocab_size.get(),
            context_length: max_length.min(u32::MAX as usize),
            hidden_size,
            heads: fields.num_attention_heads.get(),
            mlp_bias: fields.mlp_bias,
            activation: activation(fields.hidden_activation.as_ref().unwrap_or(&fields.hidden_act))?,
            norms: family.norms,
            norm_eps: fields.rms_norm_eps,
            norms_add_one: family.norms_add_one,
            embedding_scale: family
                .scaled_embeddings
                .then(|| (hidden_size as f64).sqrt())
                .or(fields.embedding_multiplier),
            residual_scale: fields.residual_multiplier,
            logit_scale: fields.logits_scaling.map(f64::recip),
            scaled_layers: family.scaled_layers,
            layer_embeddings,
            tied_embeddings: fields.tie_word_embeddings,
            logit_cap: fields.final_logit_softcapping,
            image_attention: match fields.use_bidirectional_attention {
                Some(_) => ImageAttention::WindowLayers,
                None => ImageAttention::Causal,
            },
            ropes,
            layers,
            spare_layers: fields.num_nextn_predict_layers.into(),
        })
    }

    /// With longrope, the length above which a sequence takes the long factors.
    pub fn long_rope_after(&self) -> Option<usize> {
        self.ropes.iter().find_map(Rope::long_after)
    }

    /// The weights in the embedding tables and the output head.
    pub fn vocabulary_parameters(&self) -> f64 {
        let per_layer =
            self.layer_embeddings.map_or(0.0, |table| table.vocab_size as f64 * table.width as f64);
        self.vocab_size as f64 * self.hidden_size as f64 * if self.tied_embeddings { 1.0 } else { 2.0 }
            + per_layer * self.layers.len() as f64
    }

    /// The weights in the layers' matrices. Norms and biases are too few to count.
    pub fn layer_parameters(&self) -> f64 {
        let hidden_size = self.hidden_size;
        let of_layer = |layer: &LayerConfig| {
            layer.mixer.parameters(hidden_size) + layer.feed_forward.parameters(hidden_size)
        };
        self.layers.iter().map(of_layer).sum()
    }
}

/// The activation that transformers calls `name`.
pub fn activation(name: &str) -> Result<Activation> {
    Ok(match name {
        "silu" | "swish" => Activation::Silu,
        "gelu" | "gelu_python" => Activation::Gelu,
        "gelu_pytorch_tanh" | "gelu_python_tanh" | "gelu_new" | "gelu_fast" => Activation::GeluTanh,
        "quick_gelu" => Activation::QuickGelu,
        "relu" => Activation::Relu,
        _ => bail!("the activation `{name}` is not implemented, only silu, relu and forms of gelu"),
    })
}

fn precision(name: Option<&str>) -> Option<Precision> {
    Precision::from_str(name?, true).ok()
}

fn refuse_unimplemented(given: &Map<String, Value>, is_read: impl Fn(&str) -> bool) -> Result<()> {
    for (name, harmless) in UNIMPLEMENTED.iter().filter(|(name, _)| !is_read(name)) {
        if let Some(value) = given.get(*name).filter(|value| !value.is_null() && *value != harmless) {
            bail!("`{name}: {value}` is not implemented");
        }
    }
    Ok(())
}

fn refuse_other_heads(given: &Map<String, Value>) -> Result<()> {
    let mut classes =
        given.get("architectures").and_then(Value::as_array).into_iter().flatten().flat_map(Value::as_str);
    let other_heads = ["Classification", "QuestionAnswering", "RewardModel"];
    if let Some(class) = classes.find(|class| other_heads.iter().any(|head| class.ends_with(head))) {
        bail!("`{class}` does not generate text");
    }
    Ok(())
}
