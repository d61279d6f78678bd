//! Gemma 4's tower, whose layers are built like its decoder's.

use anyhow::{Result, ensure};
use serde::Deserialize;
use serde_json::{Value, json};

use super::{
    ConnectorConfig, Input, LayerConfig, Names, NormKind, PixelOrder, Positions, Projection, Rope,
    VisionConfig, merged, rope_theta,
};
use crate::config::{Size, activation, typed};

const NAMES: Names = Names {
    towers: &["vision_tower", "model.vision_tower"],
    patches: "patch_embedder.input_proj",
    positions: "patch_embedder.position_embedding_table",
    layers: "encoder.layers",
    norms: ["input_layernorm", "pre_feedforward_layernorm"],
    later_norms: Some(["post_attention_layernorm", "post_feedforward_layernorm"]),
    head_norms: Some(["self_attn.q_norm", "self_attn.k_norm"]),
    qkv: &["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
    output: "self_attn.o_proj",
    up: &["mlp.gate_proj", "mlp.up_proj"],
    down: "mlp.down_proj",
    suffix: ".linear",
};

#[derive(Deserialize)]
struct Fields {
    hidden_size: Size,
    intermediate_size: Size,
    num_hidden_layers: u16,
    num_attention_heads: Size,
    num_key_value_heads: Size,
    head_dim: Size,
    hidden_activation: String,
    rms_norm_eps: f32,
    pooling_kernel_size: Size,
    patch_size: Size,
    position_embedding_size: Size,
    use_clipped_linears: bool,
    standardize: bool,
}

pub fn read(tower: &Value) -> Result<VisionConfig> {
    let defaults = json!({
        "hidden_size": 768, "intermediate_size": 3072, "num_hidden_layers": 16, "num_attention_heads": 12,
        "num_key_value_heads": 12, "head_dim": 64, "hidden_activation": "gelu_pytorch_tanh",
        "rms_norm_eps": 1e-6, "pooling_kernel_size": 3, "patch_size": 16, "position_embedding_size": 10240,
        "use_clipped_linears": false, "standardize": false,
    });
    let fields: Fields = typed(merged(&[&defaults, tower]))?;
    let (heads, kv_heads) = (fields.num_attention_heads.get(), fields.num_key_value_heads.get());
    ensure!(
        heads.is_multiple_of(kv_heads),
        "`num_attention_heads` is not a multiple of `num_key_value_heads`"
    );
    let layer = LayerConfig {
        width: fields.hidden_size.get(),
        mlp_width: fields.intermediate_size.get(),
        heads,
        kv_heads,
        head_dim: fields.head_dim.get(),
        scale: 1.0,
        rope: Some(Rope { theta: rope_theta(tower, 100.0)?, separate_halves: true }),
        activation: activation(&fields.hidden_activation)?,
        norm: NormKind::Rms,
        norm_eps: fields.rms_norm_eps,
        biased: false,
        clipped: fields.use_clipped_linears,
    };
    let projection = Projection::Linear("/embed_vision.embedding_projection");
    let connector = ConnectorConfig {
        pooling_gain: Some((layer.width as f32).sqrt()),
        standardized: fields.standardize,
        feature_norm: Some((NormKind::RmsUnweighted, String::new())),
        ..ConnectorConfig::plain(vec![fields.num_hidden_layers.into()], projection)
    };
    Ok(VisionConfig {
        names: &NAMES,
        input: Input::Patches,
        patch_size: fields.patch_size.get(),
        merge: fields.pooling_kernel_size.get(),
        pixel_order: PixelOrder::Interleaved,
        positions: Positions::PerAxis { length: fields.position_embedding_size.get() },
        layer,
        windows: None,
        connectors: vec![connector],
    })
}
