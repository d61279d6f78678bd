//! Turns config.json into a description of a text encoder, or refuses it.

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde::Deserialize;
use serde_json::{Map, Value, json};
use tengen_model::Pooling;

use crate::config::{MAX_HEADS, MAX_LAYERS, Prequantized, Size, activation, typed};
use crate::ops::{Activation, KvKind, KvShape};
use crate::options::ShardOptions;
use crate::split::Split;

/// Far above any published encoder.
const MAX_CONTEXT: usize = 1 << 20;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Family {
    Bert,
    /// BERT whose positions count from after the padding id. XLM-RoBERTa is one too.
    Roberta,
    /// Likewise, with a relative position bias and no segments.
    Mpnet,
    /// Ropes, norms before each part, gated MLPs, and a window in most layers.
    ModernBert,
}

pub struct EncoderConfig {
    pub model_type: String,
    pub family: Family,
    pub prequantized: Option<Prequantized>,
    pub vocab_size: usize,
    pub hidden_size: usize,
    pub heads: usize,
    pub mlp_width: usize,
    pub activation: Activation,
    pub norm_eps: f32,
    /// The rows of the tables of positions and of segments.
    pub positions: usize,
    pub segments: usize,
    /// The padding id, if positions count from after it.
    pub padding: Option<u32>,
    /// For each layer, whether it has the window.
    pub windowed: Vec<bool>,
    /// How far a token sees through it, either way.
    pub window_reach: usize,
    /// Of layers without the window, and of those with it.
    pub rope_thetas: Option<[f32; 2]>,
    pub labels: usize,
    pub classifier_pooling: Pooling,
    classifier_activation: String,
}

#[derive(Deserialize)]
struct Fields {
    vocab_size: Size,
    hidden_size: Size,
    num_hidden_layers: Size,
    num_attention_heads: Size,
    intermediate_size: Size,
    max_position_embeddings: Size,
    hidden_act: String,
    layer_norm_eps: f32,
    type_vocab_size: usize,
    pad_token_id: u32,
    position_embedding_type: String,
    is_decoder: bool,
    num_labels: usize,
    id2label: Option<Map<String, Value>>,
}

#[derive(Deserialize)]
struct ModernFields {
    hidden_activation: String,
    norm_eps: f32,
    local_attention: Size,
    global_attn_every_n_layers: Size,
    layer_types: Option<Vec<String>>,
    global_rope_theta: f32,
    local_rope_theta: f32,
    rope_parameters: Option<Value>,
    rope_scaling: Option<Value>,
    classifier_pooling: Pooling,
    classifier_activation: String,
}

impl Family {
    /// What transformers takes for fields that are omitted.
    fn defaults(self) -> Vec<Value> {
        let common = json!({
            "vocab_size": 30522, "hidden_size": 768, "num_hidden_layers": 12, "num_attention_heads": 12,
            "intermediate_size": 3072, "max_position_embeddings": 512, "hidden_act": "gelu",
            "layer_norm_eps": 1e-12, "type_vocab_size": 2, "pad_token_id": 1,
            "position_embedding_type": "absolute", "is_decoder": false, "num_labels": 2,
        });
        let own = match self {
            Self::Bert | Self::Roberta => json!({}),
            Self::Mpnet => json!({"vocab_size": 30527}),
            Self::ModernBert => json!({
                "vocab_size": 50368, "num_hidden_layers": 22, "intermediate_size": 1152,
                "max_position_embeddings": 8192, "hidden_activation": "gelu", "norm_eps": 1e-5,
                "local_attention": 128, "global_attn_every_n_layers": 3, "global_rope_theta": 160_000,
                "local_rope_theta": 10_000, "classifier_pooling": "cls", "classifier_activation": "gelu",
            }),
        };
        vec![common, own]
    }
}

impl EncoderConfig {
    /// `None` for a model that is no encoder.
    pub fn parse(json: &Value) -> Result<Option<Self>> {
        let model_type = json["model_type"].as_str().unwrap_or_default();
        let family = match model_type {
            "bert" => Family::Bert,
            "roberta" | "xlm-roberta" => Family::Roberta,
            "mpnet" => Family::Mpnet,
            "modernbert" => Family::ModernBert,
            _ => return Ok(None),
        };
        Self::read(json, model_type, family).map(Some).map_err(|reason| anyhow!("config.json: {reason:#}"))
    }

    fn read(json: &Value, model_type: &str, family: Family) -> Result<Self> {
        let defaults = family.defaults();
        let layers = defaults.iter().chain([json]).filter_map(Value::as_object).flatten();
        let given =
            layers.filter(|(_, value)| !value.is_null()).map(|(name, value)| (name.clone(), value.clone()));
        let merged = Map::from_iter(given);
        let fields: Fields = typed(merged.clone())?;
        let (hidden_size, heads, depth) =
            (fields.hidden_size.get(), fields.num_attention_heads.get(), fields.num_hidden_layers.get());
        ensure!(depth <= MAX_LAYERS, "`num_hidden_layers` is above {MAX_LAYERS}");
        ensure!(heads <= MAX_HEADS, "`num_attention_heads` is above {MAX_HEADS}");
        ensure!(
            hidden_size.is_multiple_of(heads),
            "`hidden_size` is not a multiple of `num_attention_heads`"
        );
        ensure!(!fields.is_decoder, "`is_decoder: true` is not implemented");
        let mut config = Self {
            model_type: model_type.into(),
            family,
            prequantized: Prequantized::read(json)?,
            vocab_size: fields.vocab_size.get(),
            hidden_size,
            heads,
            mlp_width: fields.intermediate_size.get(),
            activation: activation(&fields.hidden_act)?,
            norm_eps: fields.layer_norm_eps,
            positions: fields.max_position_embeddings.get(),
            segments: if matches!(family, Family::Bert | Family::Roberta) {
                fields.type_vocab_size
            } else {
                0
            },
            padding: match family {
                Family::Roberta => Some(fields.pad_token_id),
                // transformers ignores MPNet's own.
                Family::Mpnet => Some(1),
                Family::Bert | Family::ModernBert => None,
            },
            windowed: vec![false; depth],
            window_reach: 0,
            rope_thetas: None,
            labels: fields.id2label.map_or(fields.num_labels, |labels| labels.len()),
            classifier_pooling: Pooling::Cls,
            classifier_activation: String::new(),
        };
        match (family, fields.position_embedding_type.as_str()) {
            (Family::ModernBert, _) => config.modernize(typed(merged)?)?,
            (_, "absolute") => {}
            (_, other) => bail!("`position_embedding_type: {other:?}` is not implemented"),
        }
        ensure!(
            (1..=MAX_CONTEXT).contains(&config.context_length()),
            "`max_position_embeddings` must leave 1 to {MAX_CONTEXT} positions"
        );
        Ok(config)
    }

    fn modernize(&mut self, fields: ModernFields) -> Result<()> {
        const KINDS: [&str; 2] = ["full_attention", "sliding_attention"];
        ensure!(fields.rope_scaling.is_none(), "`rope_scaling` is not implemented for encoders");
        ensure!(self.head_dim().is_multiple_of(2), "a rope needs heads of an even size");
        let ropes = fields.rope_parameters.unwrap_or_default();
        let mut thetas = [fields.global_rope_theta, fields.local_rope_theta];
        for (theta, rope) in thetas.iter_mut().zip(KINDS.map(|kind| &ropes[kind])) {
            let kind = &rope["rope_type"];
            ensure!(
                kind.is_null() || kind == "default",
                "the rope type {kind} is not implemented for encoders"
            );
            *theta = rope["rope_theta"].as_f64().map_or(*theta, |given| given as f32);
        }
        for (index, windowed) in self.windowed.iter_mut().enumerate() {
            *windowed = match &fields.layer_types {
                None => !index.is_multiple_of(fields.global_attn_every_n_layers.get()),
                Some(kinds) => {
                    let kind = kinds.get(index).filter(|kind| KINDS.contains(&kind.as_str()));
                    kind.with_context(|| format!("`layer_types` needs one of {KINDS:?} for each layer"))?
                        == KINDS[1]
                }
            };
        }
        (self.activation, self.norm_eps) = (activation(&fields.hidden_activation)?, fields.norm_eps);
        self.window_reach = (fields.local_attention.get() / 2).min(self.positions);
        self.rope_thetas = Some(thetas);
        (self.classifier_pooling, self.classifier_activation) =
            (fields.classifier_pooling, fields.classifier_activation);
        Ok(())
    }

    /// Refuses flags that cannot serve it.
    pub fn accept(&self, world_size: usize, options: &ShardOptions) -> Result<()> {
        Split::within(self.most_shards(), 0, world_size)?;
        ensure!(
            options.rope_scaling.is_none() && options.rope_factor.is_none(),
            "--rope-scaling and --rope-factor are not for encoders"
        );
        options.budget(self.prequantized.is_some())?;
        options.isa().map(drop)
    }

    /// Its heads, and the most ranks that it can be split over.
    pub fn most_shards(&self) -> (usize, usize) {
        (self.heads, self.heads.min(self.mlp_width))
    }

    pub fn head_dim(&self) -> usize {
        self.hidden_size / self.heads
    }

    pub fn context_length(&self) -> usize {
        self.positions.saturating_sub(self.padding.map_or(0, |id| id as usize + 1))
    }

    pub fn classifier_activation(&self) -> Result<Activation> {
        activation(&self.classifier_activation)
    }

    /// The weights in the layers' matrices.
    pub fn layer_parameters(&self) -> f64 {
        let matrices = if self.family == Family::ModernBert { 3.0 } else { 2.0 };
        let [hidden, width] = [self.hidden_size, self.mlp_width].map(|size| size as f64);
        self.windowed.len() as f64 * hidden * (4.0 * hidden + matrices * width)
    }

    /// One layer's keys and values on a rank, for one block.
    pub fn cache_shape(&self, split: Split, windowed: bool) -> KvShape {
        let heads = split.heads(self.heads, self.heads).query.len();
        let window = windowed.then_some(self.window_reach + 1);
        KvShape {
            layers: 1,
            blocks: 1,
            heads,
            kv_heads: heads,
            head_dim: self.head_dim(),
            window,
            kind: KvKind::Plain,
        }
    }
}
