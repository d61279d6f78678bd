//! Turns config.json into a description of the decoder, or refuses it. Reads no weights.

mod family;
mod fields;
mod rope;
#[cfg(test)]
pub mod tests;

use anyhow::{Context, Result, anyhow, bail, ensure};
use clap::ValueEnum;
use serde_json::{Map, Value};

pub use self::family::NormPlacement;
use self::family::{FAMILIES, WRAPPERS};
use self::fields::{Fields, LayerType};
pub use self::fields::{Size, typed};
pub use self::rope::{Rope, RopeScaling};
use crate::device::Precision;
use crate::ops::Activation;

/// Fields that change the arithmetic unless they are absent, null or the value given.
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
const MAX_LAYERS: usize = 4096;
const MAX_HEAD_DIM: usize = 4096;

#[derive(Clone, Debug, PartialEq)]
pub struct Config {
    /// The outermost `model_type`.
    pub model_type: String,
    /// The type that the weights are said to be stored in.
    pub stored: Option<Precision>,
    pub vocab_size: usize,
    pub context_length: usize,
    pub hidden_size: usize,
    pub heads: usize,
    pub kv_heads: usize,
    pub head_dim: usize,
    pub attention_scale: f32,
    pub qk_norm: bool,
    pub qkv_bias: bool,
    pub output_bias: bool,
    pub mlp_bias: bool,
    pub activation: Activation,
    pub norms: NormPlacement,
    pub norm_eps: f32,
    pub embedding_scale: Option<f64>,
    pub tied_embeddings: bool,
    /// Soft-capping: logits become `cap * tanh(logit / cap)`.
    pub logit_cap: Option<f64>,
    pub ropes: Vec<Rope>,
    pub layers: Vec<LayerConfig>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct LayerConfig {
    pub window: Option<usize>,
    /// An index into [`Config::ropes`].
    pub rope: usize,
    /// The inner width of the MLP, or of each expert.
    pub mlp_width: usize,
    pub routing: Option<Routing>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Routing {
    pub experts: usize,
    /// Experts for each token.
    pub chosen: usize,
    /// Whether the chosen experts' weights are scaled to add up to one.
    pub normalized: bool,
}

/// What can be served, for messages that refuse something else.
pub fn supported() -> String {
    let families = FAMILIES.iter().map(|family| family.model_type);
    let types: Vec<_> = families.chain(WRAPPERS.iter().map(|(wrapper, _)| *wrapper)).collect();
    let (types, ropes) = (types.join(", "), rope::ROPE_TYPES);
    let files = "safetensors weights in bf16, f16 or f32, with a tokenizer.json";
    format!("supported: model types {types}; rope types {ropes}; {files}")
}

impl Config {
    pub fn parse(json: &Value, scaling: Option<RopeScaling>) -> Result<Self> {
        Self::read(json, scaling).map_err(|reason| anyhow!("config.json: {reason:#} ({})", supported()))
    }

    fn read(json: &Value, scaling: Option<RopeScaling>) -> Result<Self> {
        let outer = json.as_object().context("it is not a JSON object")?;
        let model_type = json["model_type"].as_str().context("it has no `model_type`")?;
        refuse_unimplemented(outer)?;
        let Some((_, usual)) = WRAPPERS.iter().find(|(wrapper, _)| *wrapper == model_type) else {
            return Self::of_decoder(outer, model_type, scaling);
        };
        let mut inner = json["text_config"].as_object().cloned().unwrap_or_default();
        refuse_unimplemented(&inner)?;
        // transformers caps logits only in the model that has no vision tower.
        inner.remove("final_logit_softcapping");
        let family = json["text_config"]["model_type"].as_str().unwrap_or(usual);
        let decoder = Self::of_decoder(&inner, family, scaling).context("in `text_config`")?;
        Ok(Self {
            model_type: model_type.to_owned(),
            stored: decoder.stored.or(precision(json["dtype"].as_str().or(json["torch_dtype"].as_str()))),
            tied_embeddings: decoder.tied_embeddings || json["tie_word_embeddings"] == true,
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

        let (hidden_size, heads) = (fields.hidden_size.get(), fields.num_attention_heads.get());
        let kv_heads = fields.num_key_value_heads.map_or(heads, Size::get);
        let head_dim = fields.head_dim.map_or(hidden_size / heads, Size::get);
        ensure!(
            heads.is_multiple_of(kv_heads),
            "`num_attention_heads` ({heads}) is not a multiple of `num_key_value_heads` ({kv_heads})"
        );
        let in_range = (2..=MAX_HEAD_DIM).contains(&head_dim);
        ensure!(in_range, "`head_dim` must be from 2 to {MAX_HEAD_DIM}, not {head_dim}");
        let query_scalar = fields.query_pre_attn_scalar.unwrap_or(head_dim as f64);
        ensure!(query_scalar > 0.0, "`query_pre_attn_scalar` must be positive");
        ensure!(fields.rms_norm_eps >= 0.0, "`rms_norm_eps` must not be negative");
        ensure!(fields.final_logit_softcapping != Some(0.0), "`final_logit_softcapping` must not be 0");

        let mut ropes = Vec::new();
        let mut layers = Vec::new();
        for (index, kind) in layer_types(&fields)?.into_iter().enumerate() {
            let rope = Rope::read(&fields, family, kind, head_dim, scaling)?;
            let known = ropes.iter().position(|other| *other == rope);
            let routing = routing(&fields, index)?;
            let width = routing.and(fields.moe_intermediate_size).unwrap_or(fields.intermediate_size);
            layers.push(LayerConfig {
                window: window(&fields).filter(|_| kind == LayerType::SlidingAttention),
                rope: known.unwrap_or(ropes.len()),
                mlp_width: width.get(),
                routing,
            });
            ropes.extend(known.is_none().then_some(rope));
        }

        let max_length = ropes.iter().map(|rope| rope.max_length).max().unwrap_or(0);
        Ok(Self {
            model_type: model_type.to_owned(),
            stored: precision(fields.dtype.as_deref()),
            vocab_size: fields.vocab_size.get(),
            context_length: max_length.min(u32::MAX as usize),
            hidden_size,
            heads,
            kv_heads,
            head_dim,
            attention_scale: query_scalar.powf(-0.5) as f32,
            qk_norm: family.qk_norm,
            qkv_bias: fields.attention_bias || family.qkv_bias,
            output_bias: fields.attention_bias,
            mlp_bias: fields.mlp_bias,
            activation: activation(fields.hidden_activation.as_ref().unwrap_or(&fields.hidden_act))?,
            norms: family.norms,
            norm_eps: fields.rms_norm_eps,
            embedding_scale: family.scaled_embeddings.then(|| (hidden_size as f64).sqrt()),
            tied_embeddings: fields.tie_word_embeddings,
            logit_cap: fields.final_logit_softcapping,
            ropes,
            layers,
        })
    }

    /// The weights in the embedding table and the output head.
    pub fn vocabulary_parameters(&self) -> f64 {
        self.vocab_size as f64 * self.hidden_size as f64 * if self.tied_embeddings { 1.0 } else { 2.0 }
    }

    /// The weights in the layers' matrices. Norms and biases are too few to count.
    pub fn layer_parameters(&self) -> f64 {
        let attention = 2.0 * ((self.heads + self.kv_heads) * self.head_dim) as f64;
        let mlp = |layer: &LayerConfig| (3 * layer.mlp_width * layer.routing.map_or(1, |r| r.experts)) as f64;
        self.layers.iter().map(|layer| (attention + mlp(layer)) * self.hidden_size as f64).sum()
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

fn refuse_unimplemented(given: &Map<String, Value>) -> Result<()> {
    let set = |name: &str| given.get(name).filter(|value| !value.is_null());
    if let Some(settings) =
        ["quantization_config", "quantization", "compression_config"].into_iter().find_map(set)
    {
        let method =
            settings["quant_method"].as_str().map(|name| format!(" with {name}")).unwrap_or_default();
        bail!(
            "the checkpoint is already quantized{method}; serve the original, with --quantize q8 or q4 if needed"
        );
    }
    for (name, harmless) in &UNIMPLEMENTED {
        if let Some(value) = set(name).filter(|value| *value != harmless) {
            bail!("`{name}: {value}` is not implemented");
        }
    }
    let mut classes =
        set("architectures").and_then(Value::as_array).into_iter().flatten().flat_map(Value::as_str);
    let other_heads = ["Classification", "QuestionAnswering", "RewardModel"];
    if let Some(class) = classes.find(|class| other_heads.iter().any(|head| class.ends_with(head))) {
        bail!("`{class}` does not generate text");
    }
    Ok(())
}

/// The window of the layers that have one.
fn window(fields: &Fields) -> Option<usize> {
    let on = fields.use_sliding_window.unwrap_or(true);
    fields.sliding_window.filter(|size| on && *size > 0).map(|size| size as usize)
}

fn layer_types(fields: &Fields) -> Result<Vec<LayerType>> {
    let count = fields.num_hidden_layers.get();
    ensure!(count <= MAX_LAYERS, "`num_hidden_layers` is above {MAX_LAYERS}");
    if let Some(listed) = &fields.layer_types {
        ensure!(listed.len() == count, "`layer_types` lists {} layers of {count}", listed.len());
        return Ok(listed.clone());
    }
    let slides = |index: usize| match fields.sliding_window_pattern {
        Some(pattern) => !(index + 1).is_multiple_of(pattern.get()),
        None => window(fields).is_some() && index >= fields.max_window_layers,
    };
    let kind = |index| if slides(index) { LayerType::SlidingAttention } else { LayerType::FullAttention };
    Ok((0..count).map(kind).collect())
}

fn routing(fields: &Fields, layer: usize) -> Result<Option<Routing>> {
    let (experts, chosen) = (usize::from(fields.num_experts), usize::from(fields.num_experts_per_tok));
    let sparse = (layer + 1).is_multiple_of(fields.decoder_sparse_step.map_or(1, Size::get));
    if experts == 0 || !sparse || fields.mlp_only_layers.contains(&layer) {
        return Ok(None);
    }
    let in_range = (1..=experts).contains(&chosen);
    ensure!(in_range, "`num_experts_per_tok` must be from 1 to {experts}, not {chosen}");
    Ok(Some(Routing { experts, chosen, normalized: fields.norm_topk_prob.unwrap_or(true) }))
}
