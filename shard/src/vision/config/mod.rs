//! Turns config.json into a description of the vision encoder, or refuses it. Reads no weights.

mod gemma4;
mod qwen;
#[cfg(test)]
mod tests;
mod tiled;

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;
use serde_json::{Map, Value};
use tengen_model::VisionFamily;

use crate::config::Size;
use crate::ops::{Activation, KvKind, KvShape};
use crate::split::Split;

/// Far above any published tower, and low enough that sizes cannot overflow.
const MAX_PATCH_SIDE: usize = 1024;

#[derive(Clone, Debug, PartialEq)]
pub struct VisionConfig {
    pub names: &'static Names,
    pub input: Input,
    pub patch_size: usize,
    /// Each square of this many patches a side gives one feature.
    pub merge: usize,
    pub pixel_order: PixelOrder,
    pub positions: Positions,
    pub layer: LayerConfig,
    pub windows: Option<Windows>,
    /// The first gives the embeddings of a picture's tokens. Each other one is added to a layer of the decoder.
    pub connectors: Vec<ConnectorConfig>,
}

/// Where checkpoints keep the weights. A name is within the tower, or beside it if it begins with a slash.
#[derive(Debug, PartialEq)]
pub struct Names {
    /// From the oldest layout to the newest.
    pub towers: &'static [&'static str],
    pub patches: &'static str,
    pub positions: &'static str,
    pub layers: &'static str,
    /// Before attention and before the MLP.
    pub norms: [&'static str; 2],
    /// After each of them.
    pub later_norms: Option<[&'static str; 2]>,
    /// Of query heads and key heads. With them, value heads are normed too.
    pub head_norms: Option<[&'static str; 2]>,
    /// Three layers, or one that stacks them.
    pub qkv: &'static [&'static str],
    pub output: &'static str,
    /// One layer, or a gate and the layer that it weighs.
    pub up: &'static [&'static str],
    pub down: &'static str,
    /// What follows a layer's name, before `.weight`.
    pub suffix: &'static str,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Input {
    /// Tiles of any size, whose features follow each other.
    AnyTiles,
    /// Likewise, of this many pixels a side.
    Tiles(usize),
    /// Tiles of this size, whose features are laid out as the picture is.
    Mosaic(usize),
    /// The whole picture.
    Patches,
}

/// How the first layer wants the values of a patch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PixelOrder {
    /// Channel by channel. A tower that also takes video sees each channel in several frames.
    Planes {
        frames: usize,
    },
    Interleaved,
}

/// The learned embeddings of where a patch is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Positions {
    None,
    /// A square table, of which a patch takes the nearest entry before it. CLIP's begins with its class token.
    Nearest {
        side: usize,
        class_token: bool,
    },
    /// A square table that is stretched over the picture.
    Bilinear {
        side: usize,
    },
    /// A table for columns, and then one for rows.
    PerAxis {
        length: usize,
    },
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct LayerConfig {
    pub width: usize,
    pub mlp_width: usize,
    pub heads: usize,
    pub kv_heads: usize,
    pub head_dim: usize,
    /// Multiplies attention's scores.
    pub scale: f32,
    pub rope: Option<Rope>,
    pub activation: Activation,
    pub norm: NormKind,
    pub norm_eps: f32,
    pub biased: bool,
    /// Whether each matrix has stored bounds for its inputs and outputs.
    pub clipped: bool,
}

/// Half of a head turns with the patch's row, and half with its column.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Rope {
    pub theta: f32,
    /// Whether each half of a head is paired up by itself, with the column's first.
    pub separate_halves: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NormKind {
    Layer,
    Rms,
    /// Multiplies by one plus its weight.
    RmsPlusOne,
    RmsUnweighted,
}

/// In most layers, a patch sees only its own window.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Windows {
    /// In features.
    pub side: usize,
    pub full_layers: Vec<usize>,
}

/// Its steps, in order.
#[derive(Clone, Debug, PartialEq)]
pub struct ConnectorConfig {
    /// The states that it reads side by side, each named by the number of layers before it.
    pub states: Vec<usize>,
    pub patch_norm: Option<(NormKind, String)>,
    /// A feature's patches are averaged and multiplied by this. Without it they are put side by side.
    pub pooling_gain: Option<f32>,
    pub standardized: bool,
    pub feature_norm: Option<(NormKind, String)>,
    pub projection: Projection,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Projection {
    Linear(&'static str),
    /// A tensor of `[inputs, outputs]`.
    Transposed(&'static str),
    /// Its middle is as wide as its input if it `keeps_width`, and otherwise as the decoder.
    Mlp {
        layers: [String; 2],
        keeps_width: bool,
        activation: Activation,
        biased: bool,
    },
}

impl ConnectorConfig {
    fn plain(states: Vec<usize>, projection: Projection) -> Self {
        Self {
            states,
            patch_norm: None,
            pooling_gain: None,
            standardized: false,
            feature_norm: None,
            projection,
        }
    }
}

impl LayerConfig {
    /// As in SigLIP.
    fn plain(
        width: Size,
        mlp_width: Size,
        heads: Size,
        activation: Activation,
        norm_eps: f32,
    ) -> Result<Self> {
        let (width, mlp_width, heads) = (width.get(), mlp_width.get(), heads.get());
        ensure!(width.is_multiple_of(heads), "`hidden_size` is not a multiple of `num_attention_heads`");
        Ok(Self {
            width,
            mlp_width,
            heads,
            kv_heads: heads,
            head_dim: width / heads,
            scale: ((width / heads) as f32).sqrt().recip(),
            rope: None,
            activation,
            norm: NormKind::Layer,
            norm_eps,
            biased: true,
            clipped: false,
        })
    }

    /// The ranks that share the heads. With too few heads, every rank computes all of them.
    pub fn head_split(&self, split: Split) -> Split {
        split.or_whole(self.heads)
    }
}

impl VisionConfig {
    /// Gives `None` for a text-only model.
    pub fn parse(json: &Value) -> Result<Option<Self>> {
        let read = |family| {
            let config = match family {
                VisionFamily::Idefics => tiled::idefics(json),
                VisionFamily::LlavaNext => tiled::llava(json),
                VisionFamily::Gemma3 => tiled::gemma3(json),
                VisionFamily::Gemma4 => gemma4::read(&json["vision_config"]),
                VisionFamily::Qwen2_5 => qwen::qwen2_5(&json["vision_config"]),
                VisionFamily::Qwen3 | VisionFamily::Qwen3_5 => {
                    qwen::qwen3(&json["vision_config"], family == VisionFamily::Qwen3)
                }
            }?;
            let fits = config.patch_size.max(config.merge) <= MAX_PATCH_SIDE;
            ensure!(fits, "a patch, or a square of merged ones, has a side above {MAX_PATCH_SIDE}");
            let LayerConfig { head_dim, rope, .. } = config.layer;
            ensure!(
                rope.is_none() || head_dim.is_multiple_of(4),
                "heads of {head_dim} cannot turn along two axes"
            );
            Ok(config)
        };
        VisionFamily::of(json).map(read).transpose().context("config.json, about the vision encoder")
    }

    /// The layers that are loaded and run. Nothing reads the output of the others.
    pub fn depth(&self) -> usize {
        self.connectors.iter().flat_map(|connector| &connector.states).copied().max().unwrap_or(0)
    }

    pub fn has_windows(&self, layer: usize) -> bool {
        self.windows.as_ref().is_some_and(|windows| !windows.full_layers.contains(&layer))
    }

    /// The values of a patch.
    pub fn patch_values(&self) -> usize {
        let frames = if let PixelOrder::Planes { frames } = self.pixel_order { frames } else { 1 };
        3 * frames * self.patch_size.pow(2)
    }

    /// About how many parameters a layer has.
    pub fn layer_parameters(&self) -> u64 {
        let LayerConfig { width, mlp_width, .. } = self.layer;
        (width as u64).saturating_mul(4 * width as u64 + (1 + self.names.up.len() as u64) * mlp_width as u64)
    }

    /// About how many the layers that are loaded have.
    pub fn parameters(&self) -> u64 {
        self.layer_parameters().saturating_mul(self.depth() as u64)
    }

    /// One block of one layer's keys and values, on this rank.
    pub fn cache_shape(&self, split: Split) -> KvShape {
        let LayerConfig { heads, kv_heads, head_dim, scale, .. } = self.layer;
        let (own, kind) =
            (self.layer.head_split(split).heads(heads, kv_heads), KvKind::for_scale(scale, head_dim));
        KvShape {
            layers: 1,
            blocks: 1,
            heads: own.query.len(),
            kv_heads: own.kv.len(),
            head_dim,
            window: None,
            kind,
        }
    }
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a number of pixels above 0")]
enum Side {
    One(Size),
    Two(Size, Size),
}

impl Side {
    fn get(&self) -> Result<usize> {
        match self {
            Self::Two(height, width) if height.get() != width.get() => {
                bail!("tiles and patches must be square")
            }
            Self::One(side) | Self::Two(side, _) => Ok(side.get()),
        }
    }
}

/// The fields of each layer over those before it. A null takes the default, like an omitted field.
fn merged(layers: &[&Value]) -> Map<String, Value> {
    let fields = layers.iter().filter_map(|layer| layer.as_object()).flatten();
    fields.filter(|(_, value)| !value.is_null()).map(|(name, value)| (name.clone(), value.clone())).collect()
}

/// The base of a tower's rope.
fn rope_theta(tower: &Value, default: f64) -> Result<f32> {
    let settings = &tower["rope_parameters"];
    if let Some(kind) = settings["rope_type"].as_str().filter(|kind| !["default", "axial"].contains(kind)) {
        bail!("rope type `{kind}` is not implemented");
    }
    let theta = settings["rope_theta"].as_f64().or(tower["rope_theta"].as_f64()).unwrap_or(default);
    ensure!(theta > 0.0, "`rope_theta` must be above 0");
    Ok(theta as f32)
}
