//! The towers of Qwen2.5-VL, Qwen3-VL and Qwen 3.5.

use anyhow::{Result, ensure};
use serde::Deserialize;
use serde_json::{Value, json};

use super::{
    ConnectorConfig, Input, LayerConfig, Names, NormKind, PixelOrder, Positions, Projection, Rope, Side,
    VisionConfig, Windows, merged, rope_theta,
};
use crate::config::{Size, activation, typed};
use crate::ops::Activation;

const QWEN2_5: Names = Names {
    towers: &["visual", "model.visual", "model.language_model.visual"],
    patches: "patch_embed.proj",
    positions: "pos_embed.weight",
    layers: "blocks",
    norms: ["norm1", "norm2"],
    later_norms: None,
    head_norms: None,
    qkv: &["attn.qkv"],
    output: "attn.proj",
    up: &["mlp.gate_proj", "mlp.up_proj"],
    down: "mlp.down_proj",
    suffix: "",
};
const QWEN3: Names = Names { up: &["mlp.linear_fc1"], down: "mlp.linear_fc2", ..QWEN2_5 };

#[derive(Deserialize)]
struct Fields {
    depth: u16,
    hidden_size: Size,
    intermediate_size: Size,
    num_heads: Size,
    hidden_act: String,
    in_channels: usize,
    patch_size: Side,
    spatial_merge_size: Size,
    temporal_patch_size: std::num::NonZeroU8,
    window_size: usize,
    fullatt_block_indexes: Vec<usize>,
    num_position_embeddings: Size,
    deepstack_visual_indexes: Vec<usize>,
}

impl Fields {
    fn read(defaults: &Value, tower: &Value) -> Result<Self> {
        let common = json!({
            "num_heads": 16, "in_channels": 3, "spatial_merge_size": 2, "temporal_patch_size": 2,
            "window_size": 112, "fullatt_block_indexes": [7, 15, 23, 31],
            "num_position_embeddings": 2304, "deepstack_visual_indexes": [8, 16, 24],
        });
        let fields: Self = typed(merged(&[&common, defaults, tower]))?;
        ensure!(fields.in_channels == 3, "`in_channels` must be 3");
        Ok(fields)
    }

    /// All that the generations share.
    fn config(&self, names: &'static Names, norm: NormKind, tower: &Value) -> Result<VisionConfig> {
        let activation = activation(&self.hidden_act)?;
        let layer =
            LayerConfig::plain(self.hidden_size, self.intermediate_size, self.num_heads, activation, 1e-6)?;
        let rope = Rope { theta: rope_theta(tower, 1e4)?, separate_halves: false };
        Ok(VisionConfig {
            names,
            input: Input::Patches,
            patch_size: self.patch_size.get()?,
            merge: self.spatial_merge_size.get(),
            pixel_order: PixelOrder::Planes { frames: self.temporal_patch_size.get().into() },
            positions: Positions::None,
            layer: LayerConfig { rope: Some(rope), norm, ..layer },
            windows: None,
            connectors: Vec::new(),
        })
    }
}

fn merger(state: usize, path: &str, layers: [&str; 2]) -> ConnectorConfig {
    let layers = layers.map(|layer| format!("{path}.{layer}"));
    let projection =
        Projection::Mlp { layers, keeps_width: true, activation: Activation::Gelu, biased: true };
    ConnectorConfig::plain(vec![state], projection)
}

pub fn qwen2_5(tower: &Value) -> Result<VisionConfig> {
    let defaults = json!({"depth": 32, "hidden_size": 3584, "intermediate_size": 3420, "hidden_act": "silu", "patch_size": 14});
    let fields = Fields::read(&defaults, tower)?;
    let config = fields.config(&QWEN2_5, NormKind::Rms, tower)?;
    let side = fields.window_size / config.merge / config.patch_size;
    ensure!(side > 0, "`window_size` is below the side of one merged patch");
    let connector = ConnectorConfig {
        patch_norm: Some((NormKind::Rms, "merger.ln_q".into())),
        ..merger(fields.depth.into(), "merger", ["mlp.0", "mlp.2"])
    };
    let windows = Windows { side, full_layers: fields.fullatt_block_indexes };
    Ok(VisionConfig { windows: Some(windows), connectors: vec![connector], ..config })
}

pub fn qwen3(tower: &Value, has_deep_stack: bool) -> Result<VisionConfig> {
    const LAYERS: [&str; 2] = ["linear_fc1", "linear_fc2"];
    let defaults = json!({
        "depth": 27, "hidden_size": 1152, "intermediate_size": 4304, "hidden_act": "gelu_pytorch_tanh",
        "patch_size": 16,
    });
    let fields = Fields::read(&defaults, tower)?;
    let norm = |path: &str| Some((NormKind::Layer, format!("{path}.norm")));
    let last =
        ConnectorConfig { patch_norm: norm("merger"), ..merger(fields.depth.into(), "merger", LAYERS) };
    // The decoder takes them in the order of the tower's layers, whatever their order in the list.
    let deep = (0..usize::from(fields.depth)).filter(|_| has_deep_stack).filter_map(|layer| {
        let index = fields.deepstack_visual_indexes.iter().position(|listed| *listed == layer)?;
        let path = format!("deepstack_merger_list.{index}");
        Some(ConnectorConfig { feature_norm: norm(&path), ..merger(layer + 1, &path, LAYERS) })
    });
    let entries = fields.num_position_embeddings.get();
    ensure!(entries.isqrt().pow(2) == entries, "`num_position_embeddings` must be a square");
    Ok(VisionConfig {
        positions: Positions::Bilinear { side: entries.isqrt() },
        connectors: [last].into_iter().chain(deep).collect(),
        ..fields.config(&QWEN3, NormKind::Layer, tower)?
    })
}
