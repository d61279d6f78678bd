//! Works out each layer's mixer: the part through which a token sees earlier ones.

use anyhow::{Context, Result, ensure};
use serde::Deserialize;

use super::family::{Family, Recurrent};
use super::fields::{Fields, LayerFields, LayerType, Size};
use super::recurrent::RecurrentConfig;
use super::rope::{Rope, RopeScaling};

/// Far above any published model, and low enough that a damaged config cannot exhaust memory.
const MAX_HEAD_DIM: usize = 4096;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum MixerConfig {
    Attention(AttentionConfig),
    Latent(LatentConfig),
    Recurrent(RecurrentConfig),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct AttentionConfig {
    pub heads: usize,
    pub kv_heads: usize,
    pub head_dim: usize,
    pub scale: f32,
    pub window: Option<usize>,
    /// An index into `Config::ropes`.
    pub rope: Option<usize>,
    pub qkv_bias: bool,
    pub output_bias: bool,
    pub qk_norm: bool,
    pub value_norm: bool,
    /// Whether the key projection gives the values too.
    pub keys_as_values: bool,
    pub gated: bool,
    pub sinks: bool,
    /// The layer whose keys and values this one reads, if it has none of its own.
    pub shared_with: Option<usize>,
}

/// Attention over one compressed vector and one rotated key for each token, which all heads share.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct LatentConfig {
    pub heads: usize,
    /// The width that queries are compressed to, if they are.
    pub query_rank: Option<usize>,
    pub kv_rank: usize,
    /// The parts of a query head: that which is not rotated, and that which is.
    pub plain_dim: usize,
    pub rotated_dim: usize,
    pub value_dim: usize,
    pub scale: f32,
    pub rope: usize,
    /// Whether neighbours are rotated with each other, and not one half of a head with the other.
    pub interleaved: bool,
    pub biased: bool,
}

#[derive(Deserialize)]
struct LatentFields {
    q_lora_rank: Option<Size>,
    kv_lora_rank: Size,
    qk_nope_head_dim: Size,
    qk_rope_head_dim: Size,
    v_head_dim: Size,
    rope_interleave: bool,
}

impl MixerConfig {
    /// Also gives the distinct ropes that they use.
    pub(super) fn of_layers(
        fields: &Fields,
        family: &Family,
        scaling: Option<RopeScaling>,
    ) -> Result<(Vec<Self>, Vec<Rope>)> {
        let mut reader =
            Reader { fields, family, scaling, types: layer_types(fields, family)?, ropes: Vec::new() };
        let recurrent = family.recurrent.filter(|_| reader.types.iter().any(|kind| is_recurrent(*kind)));
        let recurrent = recurrent.map(|kind| RecurrentConfig::read(fields, kind)).transpose()?;
        let mixer = |layer| match recurrent.filter(|_| is_recurrent(reader.types[layer])) {
            Some(recurrent) => Ok(Self::Recurrent(recurrent)),
            None if family.latent => reader.latent().map(Self::Latent),
            None => reader.attention(layer).map(Self::Attention),
        };
        let mixers = (0..fields.num_hidden_layers.get()).map(mixer).collect::<Result<_>>()?;
        Ok((mixers, reader.ropes))
    }

    /// The heads, or a convolution's channels, which shards divide.
    pub fn parts(&self) -> usize {
        match self {
            Self::Attention(attention) => attention.heads,
            Self::Latent(latent) => latent.heads,
            Self::Recurrent(recurrent) => {
                recurrent.scan.map_or(recurrent.channels, |scan| scan.shape.value_heads)
            }
        }
    }

    /// About how many values a token's projections have, in and out together.
    pub fn width(&self) -> usize {
        match *self {
            Self::Attention(AttentionConfig { heads, kv_heads, head_dim, gated, shared_with, .. }) => {
                let stored = if shared_with.is_some() { 0 } else { 2 * kv_heads };
                ((2 + usize::from(gated)) * heads + stored) * head_dim
            }
            Self::Latent(latent) => 2 * latent.heads * (latent.rotated_dim + latent.kv_rank),
            Self::Recurrent(RecurrentConfig { channels, scan: Some(scan), .. }) => {
                channels + 2 * scan.shape.value_heads * scan.shape.value_dim
            }
            Self::Recurrent(convolution) => 4 * convolution.channels,
        }
    }

    pub fn parameters(&self, hidden_size: usize) -> f64 {
        let product = |a: usize, b: usize| a as f64 * b as f64;
        let Self::Latent(latent) = self else { return product(self.width(), hidden_size) };
        let LatentConfig { heads, query_rank, kv_rank, plain_dim, rotated_dim, value_dim, .. } = *latent;
        product(hidden_size, query_rank.unwrap_or(0) + kv_rank + rotated_dim + heads * value_dim)
            + product(query_rank.unwrap_or(hidden_size), heads * (plain_dim + rotated_dim))
            + product(kv_rank, heads * (plain_dim + value_dim))
    }
}

struct Reader<'a> {
    fields: &'a Fields,
    family: &'a Family,
    scaling: Option<RopeScaling>,
    types: Vec<LayerType>,
    ropes: Vec<Rope>,
}

impl Reader<'_> {
    fn rope(&mut self, kind: LayerType, head_dim: usize) -> Result<usize> {
        let rope = Rope::read(self.fields, self.family, kind, head_dim, self.scaling)?;
        let known = self.ropes.iter().position(|other| *other == rope);
        self.ropes.extend(known.is_none().then_some(rope));
        Ok(known.unwrap_or(self.ropes.len() - 1))
    }

    /// A layer's KV heads and their size.
    fn head_shape(&self, layer: usize) -> (usize, usize) {
        let (fields, heads) = (self.fields, self.fields.num_attention_heads.get());
        let own = match &fields.per_layer_config {
            Some(listed) => listed.iter().find(|(key, _)| key.parse() == Ok(layer)).map(|(_, own)| *own),
            None => (self.types[layer] == LayerType::FullAttention).then_some(LayerFields {
                head_dim: fields.global_head_dim,
                num_key_value_heads: fields.num_global_key_value_heads.filter(|_| fields.attention_k_eq_v),
            }),
        };
        let own = own.unwrap_or_default();
        (
            own.num_key_value_heads.or(fields.num_key_value_heads).map_or(heads, Size::get),
            own.head_dim.or(fields.head_dim).map_or(fields.hidden_size.get() / heads, Size::get),
        )
    }

    /// The last layer of the same type that has keys and values of its own.
    fn shared_with(&self, layer: usize) -> Result<usize> {
        let own = &self.types[..self.fields.first_shared_layer()];
        let source = own.iter().rposition(|kind| *kind == self.types[layer]);
        source.filter(|source| self.head_shape(*source) == self.head_shape(layer)).with_context(|| {
            format!("`num_kv_shared_layers` leaves layer {layer} no earlier layer of its kind to share with")
        })
    }

    fn attention(&mut self, layer: usize) -> Result<AttentionConfig> {
        let Self { fields, family, .. } = *self;
        let (kind, heads) = (self.types[layer], fields.num_attention_heads.get());
        let (kv_heads, head_dim) = self.head_shape(layer);
        ensure!(
            heads.is_multiple_of(kv_heads),
            "`num_attention_heads` ({heads}) is not a multiple of `num_key_value_heads` ({kv_heads})"
        );
        check_head_dim("head_dim", head_dim)?;
        let query_scalar = fields.query_pre_attn_scalar.unwrap_or(head_dim as f64);
        ensure!(query_scalar > 0.0, "`query_pre_attn_scalar` must be positive");
        Ok(AttentionConfig {
            heads,
            kv_heads,
            head_dim,
            scale: fields.attention_multiplier.unwrap_or(query_scalar.powf(-0.5)) as f32,
            window: window(fields).filter(|_| kind == LayerType::SlidingAttention),
            rope: has_rope(fields, layer).then(|| self.rope(kind, head_dim)).transpose()?,
            qkv_bias: fields.attention_bias || family.qkv_bias,
            output_bias: fields.attention_bias,
            qk_norm: family.qk_norm,
            value_norm: family.value_norm,
            keys_as_values: fields.attention_k_eq_v && kind == LayerType::FullAttention,
            gated: family.gated_attention,
            sinks: family.attention_sinks,
            shared_with: (layer >= fields.first_shared_layer())
                .then(|| self.shared_with(layer))
                .transpose()?,
        })
    }

    fn latent(&mut self) -> Result<LatentConfig> {
        let own: LatentFields = self.fields.group()?;
        let plain_dim = check_head_dim("qk_nope_head_dim", own.qk_nope_head_dim.get())?;
        let rotated_dim = check_head_dim("qk_rope_head_dim", own.qk_rope_head_dim.get())?;
        let rope = self.rope(LayerType::FullAttention, rotated_dim)?;
        Ok(LatentConfig {
            heads: self.fields.num_attention_heads.get(),
            query_rank: own.q_lora_rank.map(Size::get),
            kv_rank: check_head_dim("kv_lora_rank", own.kv_lora_rank.get())?,
            plain_dim,
            rotated_dim,
            value_dim: check_head_dim("v_head_dim", own.v_head_dim.get())?,
            scale: (((plain_dim + rotated_dim) as f64).powf(-0.5) * self.ropes[rope].latent_gain) as f32,
            rope,
            interleaved: own.rope_interleave,
            biased: self.fields.attention_bias,
        })
    }
}

fn check_head_dim(name: &str, size: usize) -> Result<usize> {
    ensure!((2..=MAX_HEAD_DIM).contains(&size), "`{name}` must be from 2 to {MAX_HEAD_DIM}, not {size}");
    Ok(size)
}

fn is_recurrent(kind: LayerType) -> bool {
    matches!(kind, LayerType::LinearAttention | LayerType::Conv)
}

/// The window of the layers that have one.
fn window(fields: &Fields) -> Option<usize> {
    // SmolLM3's switch decides only which layers slide by default.
    let on = fields.use_sliding_window.unwrap_or(true) || fields.no_rope_layer_interval.is_some();
    fields.sliding_window.filter(|size| on && *size > 0).map(|size| size as usize)
}

/// Whether `layer` ends a stretch of `interval` layers.
fn ends(interval: Size, layer: usize) -> bool {
    (layer + 1).is_multiple_of(interval.get())
}

fn has_rope(fields: &Fields, layer: usize) -> bool {
    let listed = fields.no_rope_layers.as_ref().map(|rotated| rotated[layer] != 0);
    fields.position_embedding_type.as_ref().is_none_or(|kind| kind == "rope")
        && listed.unwrap_or(!fields.no_rope_layer_interval.is_some_and(|interval| ends(interval, layer)))
}

fn layer_types(fields: &Fields, family: &Family) -> Result<Vec<LayerType>> {
    let count = fields.num_hidden_layers.get();
    let listed = fields.no_rope_layers.as_ref().map_or(count, Vec::len);
    ensure!(listed >= count, "`no_rope_layers` lists {listed} layers of {count}");
    let recurrent = family.recurrent.map(|kind| match kind {
        Recurrent::DeltaNet | Recurrent::Mamba => LayerType::LinearAttention,
        Recurrent::Convolution => LayerType::Conv,
    });
    let attends = |layer: usize| match (fields.full_attention_interval, &fields.full_attn_idxs) {
        (Some(interval), _) => ends(interval, layer),
        (None, listed) => listed.as_ref().is_none_or(|listed| listed.contains(&layer)),
    };
    let slides = |layer: usize| match fields.sliding_window_pattern {
        Some(pattern) => !ends(pattern, layer),
        None if fields.no_rope_layer_interval.is_some() => {
            fields.use_sliding_window == Some(true) && window(fields).is_some() && !has_rope(fields, layer)
        }
        None => window(fields).is_some() && layer >= fields.max_window_layers,
    };
    let implied = |layer| match recurrent.filter(|_| !attends(layer)) {
        Some(recurrent) => recurrent,
        None if slides(layer) => LayerType::SlidingAttention,
        None => LayerType::FullAttention,
    };
    let mut types = fields.layer_types.clone().unwrap_or_else(|| (0..count).map(implied).collect());
    for (kind, name) in [(LayerType::LinearAttention, "linear_attention"), (LayerType::Conv, "conv")] {
        let known = recurrent == Some(kind) || !types.contains(&kind);
        ensure!(known, "`{name}` layers are not implemented for `{}`", family.model_type);
    }
    ensure!(types.len() == count, "`layer_types` lists {} layers of {count}", types.len());
    if fields.last_layer_is_full {
        types[count - 1] = LayerType::FullAttention;
    }
    Ok(types)
}
