//! SigLIP and CLIP, which read square tiles, as Idefics3, LLaVA-NeXT and Gemma 3 use them.

use anyhow::{Result, bail, ensure};
use serde::Deserialize;
use serde_json::{Value, json};

use super::{
    ConnectorConfig, Input, LayerConfig, Names, NormKind, PixelOrder, Positions, Projection, Side,
    VisionConfig, merged,
};
use crate::config::{Size, activation, typed};

const NAMES: Names = Names {
    towers: &[
        "model.vision_model",
        "vision_tower.vision_model",
        "model.vision_tower.vision_model",
        "vision_tower",
        "model.vision_tower",
    ],
    patches: "embeddings.patch_embedding",
    positions: "embeddings.position_embedding.weight",
    layers: "encoder.layers",
    norms: ["layer_norm1", "layer_norm2"],
    later_norms: None,
    head_norms: None,
    qkv: &["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
    output: "self_attn.out_proj",
    up: &["mlp.fc1"],
    down: "mlp.fc2",
    suffix: "",
};

#[derive(Deserialize)]
struct Outer {
    scale_factor: Size,
    mm_tokens_per_image: Size,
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
struct Tower {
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

/// `defaults` are where those of transformers differ from SigLIP's.
fn read(json: &Value, defaults: &Value) -> Result<(Outer, Tower)> {
    let outer = json!({
        "scale_factor": 2, "mm_tokens_per_image": 256, "projector_hidden_act": "gelu",
        "multimodal_projector_bias": true, "vision_feature_select_strategy": "default", "vision_feature_layer": -2,
    });
    let siglip = json!({
        "hidden_size": 768, "intermediate_size": 3072, "num_hidden_layers": 12, "num_attention_heads": 12,
        "num_channels": 3, "image_size": 224, "patch_size": 16, "hidden_act": "gelu_pytorch_tanh",
        "layer_norm_eps": 1e-6,
    });
    let tower: Tower = typed(merged(&[&siglip, defaults, &json["vision_config"]]))?;
    ensure!(tower.side()? > 0, "`patch_size` is above `image_size`");
    ensure!(tower.num_channels == 3, "`num_channels` must be 3");
    Ok((typed(merged(&[&outer, json]))?, tower))
}

impl Tower {
    /// Patches along a side of the tile that the position embeddings were made for.
    fn side(&self) -> Result<usize> {
        Ok(self.image_size.get()? / self.patch_size.get()?)
    }

    /// Reads the normed output of the last layer.
    fn connector(&self, projection: Projection) -> ConnectorConfig {
        let plain = ConnectorConfig::plain(vec![self.num_hidden_layers.into()], projection);
        ConnectorConfig { patch_norm: Some((NormKind::Layer, "post_layernorm".into())), ..plain }
    }

    fn config(
        &self,
        input: Input,
        merge: usize,
        class_token: bool,
        connector: ConnectorConfig,
    ) -> Result<VisionConfig> {
        let Self { hidden_size, intermediate_size, num_attention_heads: heads, layer_norm_eps: eps, .. } =
            *self;
        Ok(VisionConfig {
            names: &NAMES,
            input,
            patch_size: self.patch_size.get()?,
            merge,
            pixel_order: PixelOrder::Planes { frames: 1 },
            positions: Positions::Nearest { side: self.side()?, class_token },
            layer: LayerConfig::plain(
                hidden_size,
                intermediate_size,
                heads,
                activation(&self.hidden_act)?,
                eps,
            )?,
            windows: None,
            connectors: vec![connector],
        })
    }
}

pub fn idefics(json: &Value) -> Result<VisionConfig> {
    let (outer, tower) =
        read(json, &json!({"hidden_size": 1152, "num_attention_heads": 16, "patch_size": 32}))?;
    let connector = tower.connector(Projection::Linear("/connector.modality_projection.proj"));
    tower.config(Input::AnyTiles, outer.scale_factor.get(), false, connector)
}

pub fn gemma3(json: &Value) -> Result<VisionConfig> {
    let (outer, tower) = read(json, &Value::Null)?;
    let (tokens, patches) = (outer.mm_tokens_per_image.get(), tower.side()?);
    let fits = tokens.isqrt().pow(2) == tokens && patches.is_multiple_of(tokens.isqrt());
    ensure!(
        fits,
        "`mm_tokens_per_image` must be a square whose side divides the {patches} patches of a side"
    );
    let connector = ConnectorConfig {
        pooling_gain: Some(1.0),
        feature_norm: Some((NormKind::RmsPlusOne, "/multi_modal_projector.mm_soft_emb_norm".into())),
        ..tower.connector(Projection::Transposed("/multi_modal_projector.mm_input_projection_weight"))
    };
    tower.config(Input::Tiles(tower.image_size.get()?), patches / tokens.isqrt(), false, connector)
}

pub fn llava(json: &Value) -> Result<VisionConfig> {
    let given = &json["vision_config"];
    let (is_clip, defaults) = match given["model_type"].as_str() {
        Some("siglip_vision_model") => (false, Value::Null),
        None | Some("clip_vision_model") => {
            let clip = json!({"patch_size": 32, "hidden_act": "quick_gelu", "layer_norm_eps": 1e-5});
            let large = json!({
                "hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 24,
                "num_attention_heads": 16, "image_size": 336, "patch_size": 14,
            });
            (true, if given.is_null() { merged(&[&clip, &large]).into() } else { clip })
        }
        Some(other) => {
            bail!("the encoder `{other}` is not supported, only clip_vision_model and siglip_vision_model")
        }
    };
    let (outer, tower) = read(json, &defaults)?;
    // Only these leave one feature for each patch, which unpadding needs in transformers too.
    let strategy = if is_clip { "default" } else { "full" };
    let agrees = outer.vision_feature_select_strategy == strategy;
    ensure!(agrees, "`vision_feature_select_strategy` must be \"{strategy}\" with this encoder");
    let projection = Projection::Mlp {
        layers: ["linear_1", "linear_2"].map(|layer| format!("/multi_modal_projector.{layer}")),
        keeps_width: false,
        activation: activation(&outer.projector_hidden_act)?,
        biased: outer.multimodal_projector_bias,
    };
    let connector =
        ConnectorConfig::plain(outer.vision_feature_layer.states(tower.num_hidden_layers)?, projection);
    tower.config(Input::Mosaic(tower.image_size.get()?), 1, is_clip, connector)
}

impl Layers {
    fn states(&self, layers: u16) -> Result<Vec<usize>> {
        let indices = match self {
            Self::One(index) => std::slice::from_ref(index),
            Self::Several(indices) => indices,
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
}
