use serde_json::json;

use super::*;

fn parse(model_type: &str, mut fields: Value) -> Result<VisionConfig> {
    fields["model_type"] = model_type.into();
    Ok(VisionConfig::parse(&fields)?.unwrap())
}

#[test]
fn omitted_fields_take_the_defaults_of_transformers() {
    let tile = |side, class_token| Positions::Nearest { side, class_token };
    let clip = json!({"vision_config": {"image_size": [64, 64], "hidden_act": null}});
    let empty = || json!({"vision_config": {}});
    for (model_type, fields, width_and_depth, positions, connectors) in [
        ("llava_next", json!({}), (1024, 23), tile(24, true), 1),
        ("llava_next", clip, (768, 11), tile(2, true), 1),
        ("idefics3", json!({}), (1152, 12), tile(7, false), 1),
        ("gemma3", json!({"mm_tokens_per_image": 49}), (768, 12), tile(14, false), 1),
        ("gemma4", empty(), (768, 16), Positions::PerAxis { length: 10240 }, 1),
        ("qwen2_5_vl", empty(), (3584, 32), Positions::None, 1),
        ("qwen3_vl_moe", empty(), (1152, 27), Positions::Bilinear { side: 48 }, 4),
        ("qwen3_5", empty(), (1152, 27), Positions::Bilinear { side: 48 }, 1),
    ] {
        let config = parse(model_type, fields).unwrap();
        assert_eq!((config.layer.width, config.depth()), width_and_depth, "{model_type}");
        assert_eq!((config.positions, config.connectors.len()), (positions, connectors), "{model_type}");
    }
    let clip = parse("llava_next", json!({})).unwrap().layer;
    assert_eq!((clip.activation, clip.norm_eps), (Activation::QuickGelu, 1e-5));
}

#[test]
fn refusals_name_the_field() {
    let tower = |fields: Value| json!({"vision_config": fields});
    for (model_type, fields, word) in [
        ("llava_next", json!({"vision_feature_layer": -26}), "vision_feature_layer"),
        ("llava_next", json!({"vision_feature_layer": []}), "vision_feature_layer"),
        ("llava_next", json!({"vision_feature_select_strategy": "full"}), "vision_feature_select_strategy"),
        ("llava_next", tower(json!({"model_type": "dinov2"})), "dinov2"),
        ("llava_next", tower(json!({"patch_size": 0})), "patch_size"),
        ("llava_next", tower(json!({"num_attention_heads": 7})), "num_attention_heads"),
        ("gemma3", json!({}), "mm_tokens_per_image"),
        ("gemma4", tower(json!({"num_key_value_heads": 5})), "num_key_value_heads"),
        ("gemma4", tower(json!({"head_dim": 6})), "two axes"),
        ("gemma4", tower(json!({"rope_parameters": {"rope_type": "yarn"}})), "yarn"),
        ("qwen2_5_vl", tower(json!({"window_size": 14})), "window_size"),
        ("qwen3_vl", tower(json!({"spatial_merge_size": 0})), "spatial_merge_size"),
        ("qwen3_vl", tower(json!({"num_position_embeddings": 8})), "num_position_embeddings"),
    ] {
        let message = format!("{:#}", parse(model_type, fields).unwrap_err());
        assert!(message.contains(word), "{message}");
    }
}
