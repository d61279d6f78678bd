//! Turns config.json into a description of the vision encoder, or refuses it. Reads no weights.

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;
use serde_json::{Map, Value, json};

use crate::config::{Size, activation, typed};
use crate::ops::Activation;

#[derive(Clone, Debug, PartialEq)]
pub struct VisionConfig {
    pub tower: Tower,
    pub width: usize,
    pub mlp_width: usize,
    pub heads: usize,
    pub image_size: usize,
    pub patch_size: usize,
    pub activation: Activation,
    pub norm_eps: f32,
    /// The states that are joined into features, each named by the number of layers before it.
    pub feature_layers: Vec<usize>,
    pub connector: ConnectorConfig,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Tower {
    /// Has a class token before the patches, and a norm before the layers.
    Clip,
    Siglip,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ConnectorConfig {
    /// Idefics3 joins squares of `factor` x `factor` patches.
    PixelShuffle { factor: usize },
    /// LLaVA-NeXT passes each patch through two layers.
    Projector { activation: Activation, biased: bool },
}

#[derive(Deserialize)]
struct Outer {
    scale_factor: Size,
    projector_hidden_act: String,
    multimodal_projector_bias: bool,
    vision_feature_select_strategy: String,
    vision_feature_layer: Layers,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a layer's index or a list of them")]
enum Layers {
    One(i32),
    Several(Vec<i32>),
}

#[derive(Deserialize)]
struct Inner {
    hidden_size: Size,
    intermediate_size: Size,
    num_hidden_layers: u16,
    num_attention_heads: Size,
    num_channels: usize,
    image_size: Side,
    patch_size: Side,
    hidden_act: String,
    layer_norm_eps: f32,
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

/// Which encoder `vision_config` describes, and where transformers' defaults for it differ from SigLIP's.
fn tower_defaults(is_llava: bool, given: &Value) -> Result<(Tower, Value)> {
    Ok(match given["model_type"].as_str() {
        _ if !is_llava => {
            (Tower::Siglip, json!({"hidden_size": 1152, "num_attention_heads": 16, "patch_size": 32}))
        }
        Some("siglip_vision_model") => (Tower::Siglip, Value::Null),
        None | Some("clip_vision_model") => {
            let clip = json!({"patch_size": 32, "hidden_act": "quick_gelu", "layer_norm_eps": 1e-5});
            let large = json!({
                "hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 24,
                "num_attention_heads": 16, "image_size": 336, "patch_size": 14,
            });
            (Tower::Clip, if given.is_null() { merged(&[&clip, &large]).into() } else { clip })
        }
        Some(other) => {
            bail!("the encoder `{other}` is not supported, only clip_vision_model and siglip_vision_model")
        }
    })
}

impl VisionConfig {
    /// Gives `None` for a text-only model.
    pub fn parse(json: &Value) -> Result<Option<Self>> {
        let is_llava = match json["model_type"].as_str() {
            Some("idefics3" | "smolvlm") => false,
            Some("llava_next") => true,
            _ => return Ok(None),
        };
        Self::read(json, is_llava).map(Some).context("config.json, about the vision encoder")
    }

    fn read(json: &Value, is_llava: bool) -> Result<Self> {
        let outer = json!({
            "scale_factor": 2, "projector_hidden_act": "gelu", "multimodal_projector_bias": true,
            "vision_feature_select_strategy": "default", "vision_feature_layer": -2,
        });
        let siglip = json!({
            "hidden_size": 768, "intermediate_size": 3072, "num_hidden_layers": 12, "num_attention_heads": 12,
            "num_channels": 3, "image_size": 224, "patch_size": 16, "hidden_act": "gelu_pytorch_tanh",
            "layer_norm_eps": 1e-6,
        });
        let (tower, defaults) = tower_defaults(is_llava, &json["vision_config"])?;
        let outer: Outer = typed(merged(&[&outer, json]))?;
        let inner: Inner = typed(merged(&[&siglip, &defaults, &json["vision_config"]]))?;

        let (width, heads) = (inner.hidden_size.get(), inner.num_attention_heads.get());
        let (image_size, patch_size) = (inner.image_size.get()?, inner.patch_size.get()?);
        ensure!(width.is_multiple_of(heads), "`hidden_size` is not a multiple of `num_attention_heads`");
        ensure!(patch_size <= image_size, "`patch_size` is above `image_size`");
        ensure!(inner.num_channels == 3, "`num_channels` must be 3");
        let (feature_layers, connector) = if is_llava {
            (outer.feature_layers(inner.num_hidden_layers)?, outer.projector(tower)?)
        } else {
            let shuffle = ConnectorConfig::PixelShuffle { factor: outer.scale_factor.get() };
            (vec![inner.num_hidden_layers.into()], shuffle)
        };
        Ok(Self {
            tower,
            width,
            mlp_width: inner.intermediate_size.get(),
            heads,
            image_size,
            patch_size,
            activation: activation(&inner.hidden_act)?,
            norm_eps: inner.layer_norm_eps,
            feature_layers,
            connector,
        })
    }

    /// The layers that are loaded and run. Nothing reads the output of the others.
    pub fn depth(&self) -> usize {
        self.feature_layers.iter().copied().max().unwrap_or(0)
    }

    /// Patches along a side of the tile that the position embeddings were made for.
    pub fn side(&self) -> usize {
        self.image_size / self.patch_size
    }

    /// About how many parameters the layers that are loaded have.
    pub fn parameters(&self) -> u64 {
        let layer = (self.width as u64).saturating_mul(4 * self.width as u64 + 2 * self.mlp_width as u64);
        layer.saturating_mul(self.depth() as u64)
    }
}

impl Outer {
    fn feature_layers(&self, layers: u16) -> Result<Vec<usize>> {
        let indices = match &self.vision_feature_layer {
            Layers::One(index) => std::slice::from_ref(index),
            Layers::Several(indices) => indices,
        };
        ensure!(!indices.is_empty(), "`vision_feature_layer` is empty");
        // The embeddings are a state too, and negative indices count from the end.
        let states = i32::from(layers) + 1;
        let resolve = |&index: &i32| {
            let in_range = (-states..states).contains(&index);
            ensure!(in_range, "`vision_feature_layer` {index} is beyond {layers} layers");
            Ok(index.rem_euclid(states) as usize)
        };
        indices.iter().map(resolve).collect()
    }

    fn projector(&self, tower: Tower) -> Result<ConnectorConfig> {
        // Only these leave one feature for each patch, which unpadding needs in transformers too.
        let strategy = if tower == Tower::Clip { "default" } else { "full" };
        let agrees = self.vision_feature_select_strategy == strategy;
        ensure!(agrees, "`vision_feature_select_strategy` must be \"{strategy}\" with this encoder");
        let activation = activation(&self.projector_hidden_act)?;
        Ok(ConnectorConfig::Projector { activation, biased: self.multimodal_projector_bias })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn llava(mut fields: Value) -> Result<VisionConfig> {
        fields["model_type"] = "llava_next".into();
        Ok(VisionConfig::parse(&fields)?.unwrap())
    }

    #[test]
    fn omitted_fields_take_the_defaults_of_transformers() {
        let large = llava(json!({})).unwrap();
        assert_eq!((large.width, large.side(), large.depth()), (1024, 24, 23));
        assert_eq!((large.activation, large.norm_eps), (Activation::QuickGelu, 1e-5));
        let base = llava(json!({"vision_config": {"image_size": [64, 64], "hidden_act": null}})).unwrap();
        assert_eq!((base.width, base.side(), base.depth(), base.tower), (768, 2, 11, Tower::Clip));
        let idefics = VisionConfig::parse(&json!({"model_type": "idefics3"})).unwrap().unwrap();
        assert_eq!((idefics.width, idefics.heads, idefics.side(), idefics.depth()), (1152, 16, 7, 12));
    }

    #[test]
    fn refusals_name_the_field() {
        for (fields, word) in [
            (json!({"vision_feature_layer": -26}), "vision_feature_layer"),
            (json!({"vision_feature_layer": []}), "vision_feature_layer"),
            (json!({"vision_feature_select_strategy": "full"}), "vision_feature_select_strategy"),
            (json!({"vision_config": {"model_type": "dinov2"}}), "dinov2"),
            (json!({"vision_config": {"patch_size": 0}}), "patch_size"),
            (json!({"vision_config": {"num_attention_heads": 7}}), "num_attention_heads"),
        ] {
            let message = format!("{:#}", llava(fields).unwrap_err());
            assert!(message.contains(word), "{message}");
        }
    }
}
