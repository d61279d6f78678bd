//! Configs as they are published, and those that are refused.

use clap::Parser;
use serde_json::json;

use super::*;
use crate::ShardOptions;

#[derive(Parser)]
struct Flags {
    #[command(flatten)]
    options: ShardOptions,
}

pub fn options(flags: &[&str]) -> ShardOptions {
    Flags::parse_from(["tengen"].iter().chain(flags)).options
}

pub fn parse(json: Value) -> Config {
    Config::parse(&json, None).unwrap()
}

fn attention(layer: &LayerConfig) -> AttentionConfig {
    let MixerConfig::Attention(attention) = layer.mixer else { panic!("{layer:?} has no attention") };
    attention
}

fn windows(json: Value) -> Vec<Option<usize>> {
    parse(json).layers.iter().map(|layer| attention(layer).window).collect()
}

#[test]
fn a_window_counts_only_where_it_is_switched_on() {
    let with = |model_type: &str, extra: Value| {
        let mut json = json!({"model_type": model_type, "num_hidden_layers": 3, "sliding_window": 9});
        json.as_object_mut().unwrap().extend(extra.as_object().unwrap().clone());
        windows(json)
    };
    let (on, off) = (Some(9), None);
    assert_eq!(with("llama", json!({})), [off; 3]);
    assert_eq!(with("mistral", json!({})), [on; 3]);
    assert_eq!(with("mistral", json!({"sliding_window": null})), [off; 3]);
    assert_eq!(with("qwen2", json!({"use_sliding_window": false, "max_window_layers": 1})), [off; 3]);
    assert_eq!(with("qwen2", json!({"use_sliding_window": true, "max_window_layers": 1})), [off, on, on]);
    assert_eq!(with("qwen3_moe", json!({"use_sliding_window": true, "max_window_layers": 2})), [on; 3]);
    assert_eq!(with("gemma3_text", json!({"sliding_window_pattern": 2})), [on, off, on]);
    let listed = json!({"layer_types": ["full_attention", "sliding_attention", "full_attention"]});
    assert_eq!(with("smollm3", listed.clone()), [off, on, off]);
    assert_eq!(with("smollm3", json!({"no_rope_layer_interval": 2})), [off; 3]);
    assert_eq!(with("gemma3_text", listed), [off, on, off]);
    assert_eq!(windows(json!({"model_type": "mistral", "num_hidden_layers": 1})), [Some(4096)]);
}

#[test]
fn older_and_newer_layouts_mean_the_same() {
    let older = json!({
        "model_type": "llama", "torch_dtype": "float16", "rope_theta": 5e5, "head_dim": null,
        "rope_scaling": {"type": "linear", "factor": 2},
    });
    let newer = json!({
        "model_type": "llama", "dtype": "float16", "rope_scaling": null,
        "rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 500_000},
    });
    assert_eq!(parse(older), parse(newer));

    let older = json!({"model_type": "gemma3", "text_config": {"rope_scaling": {"rope_type": "linear", "factor": 8}}});
    let newer = json!({"model_type": "gemma3", "text_config": {"model_type": "gemma3_text", "rope_parameters": {
        "full_attention": {"rope_type": "linear", "factor": 8, "rope_theta": 1e6},
        "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
    }}});
    assert_eq!(parse(older), parse(newer));
}

#[test]
fn omitted_fields_take_the_familys_defaults() {
    let gemma = parse(json!({"model_type": "gemma3", "text_config": {"hidden_size": 2560}}));
    let AttentionConfig { heads, kv_heads, head_dim, .. } = attention(&gemma.layers[0]);
    assert_eq!((heads, kv_heads, head_dim, gemma.vocab_size), (8, 4, 256, 262_208));
    assert!(gemma.tied_embeddings);
    let llava = parse(json!({"model_type": "llava_next", "text_config": {"model_type": "mistral"}}));
    let (kv_heads, width) = (attention(&llava.layers[0]).kv_heads, llava.layers[0].feed_forward.mlp_width);
    assert_eq!((kv_heads, width, llava.tied_embeddings), (8, Some(14_336), false));
    for family in FAMILIES {
        parse(json!({"model_type": family.model_type}));
    }
}

#[test]
fn null_and_infinity_mean_what_they_do_in_python() {
    let deepseek = |value: Value| {
        parse(json!({"model_type": "deepseek_v3", "norm_topk_prob": value, "rope_interleave": value}))
    };
    assert_eq!(deepseek(Value::Null), deepseek(false.into()));
    let granite = |limit: &str| {
        let text = format!(r#"{{"model_type": "granitemoehybrid", "time_step_limit": {limit}, "x": []}}"#);
        parse(tengen_model::parse_json(&text).unwrap())
    };
    assert_eq!(granite("[0.0, Infinity]"), granite("null"));
    assert_eq!(granite(r#"[0.0, {"__float__": "Infinity"}]"#), granite("null"));
    assert_ne!(granite("[0.0, 0.1]"), granite("null"));
}

#[test]
fn another_familys_fields_are_passed_over() {
    let mixed = json!({
        "model_type": "mistral", "attention_bias": true, "num_experts": 8, "final_logit_softcapping": 30,
    });
    assert_eq!(parse(mixed), parse(json!({"model_type": "mistral"})));
}

#[test]
fn longrope_has_two_sets_of_factors() {
    let phi = parse(json!({
        "model_type": "phi3", "hidden_size": 64, "max_position_embeddings": 131_072,
        "rope_scaling": {"type": "su", "short_factor": [2], "long_factor": [8]},
    }));
    assert_eq!(phi.long_rope_after(), Some(4096));
    assert_eq!((phi.ropes[0].frequencies(false), phi.ropes[0].frequencies(true)), (&[0.5][..], &[0.125][..]));
}

#[test]
fn scaling_stretches_the_context() {
    let flagged = Config::parse(
        &json!({"model_type": "llama"}),
        RopeScaling::from_flags(&options(&["--rope-factor", "2"])).unwrap(),
    )
    .unwrap();
    let written = json!({
        "model_type": "llama", "max_position_embeddings": 4096, "rope_scaling": {"type": "linear", "factor": 2},
    });
    assert_eq!(flagged, parse(written));
    let yarn = json!({"model_type": "qwen2", "rope_scaling": {"type": "yarn", "factor": 4}});
    assert_eq!(parse(yarn).context_length, 131_072);
}

#[test]
fn what_is_not_implemented_is_refused_with_what_is() {
    for (model_type, field, value, reason) in [
        ("gpt2", "n_layer", json!(12), "`gpt2` is not supported"),
        ("llava_next", "text_config", json!({"model_type": "gpt2"}), "`gpt2` is not supported"),
        ("llama", "quantization_config", json!({"quant_method": "bitsandbytes"}), "with \"bitsandbytes\""),
        ("llama", "quantization", json!({"bits": 4, "group_size": 64}), "MLX"),
        ("llama", "quantization_config", json!({"quant_method": "awq", "version": "GEMV"}), "gemv"),
        ("llama", "quantization_config", json!({"quant_method": "gptq", "is_marlin_format": true}), "marlin"),
        (
            "llama",
            "quantization_config",
            json!({"quant_method": "compressed-tensors", "format": "nvfp4-pack-quantized"}),
            "nvfp4",
        ),
        ("llama", "rope_scaling", json!({"type": "dynamic", "factor": 2}), "rope type `dynamic`"),
        ("llama", "rope_scaling", json!({"rope_type": "llama3", "factor": 2}), "`low_freq_factor`"),
        ("llama", "rope_scaling", json!({"type": "linear", "factor": "2"}), "`factor`: invalid type"),
        ("llama", "partial_rotary_factor", json!(0.5), "`partial_rotary_factor`"),
        ("llama", "hidden_act", json!("xielu"), "`xielu`"),
        ("llama", "num_attention_heads", json!(0), "`num_attention_heads`"),
        ("qwen3_next", "num_attention_heads", json!(1u32 << 31), "above 4096"),
        ("llama", "num_key_value_heads", json!(5), "not a multiple"),
        ("llama", "hidden_size", json!(8), "`head_dim` must be"),
        ("llama", "head_dim", json!(7), "cannot rotate"),
        ("llama", "architectures", json!(["LlamaForSequenceClassification"]), "does not generate text"),
        ("qwen2", "rope_parameters", json!({"mrope_section": [16, 24, 24]}), "`mrope_section`"),
        ("qwen3", "layer_types", json!(["linear_attention"]), "`linear_attention`"),
        ("gemma3_text", "attn_logit_softcapping", json!(50.0), "`attn_logit_softcapping: 50.0`"),
        ("gemma3", "text_config", json!({"use_bidirectional_attention": true}), "`use_bidirectional"),
        ("phi3", "rope_scaling", json!({"type": "longrope", "short_factor": [1]}), "must list 48"),
        ("mixtral", "num_experts_per_tok", json!(9), "from 1 to 8"),
        ("lfm2", "layer_types", json!(["mamba"]), "`linear_attention` layers"),
        ("smollm3", "no_rope_layers", json!([1]), "lists 1 layers of 36"),
        ("granite", "logits_scaling", json!(0), "must not be 0"),
        ("granitemoehybrid", "mamba_n_heads", json!(100), "does not divide"),
        ("granitemoehybrid", "mamba_d_conv", json!(1 << 30), "at most 4096"),
        ("qwen3_next", "linear_num_key_heads", json!(5), "not a multiple"),
        ("gemma4_text", "num_kv_shared_layers", json!(27), "no earlier layer"),
        ("gemma4_text", "use_bidirectional_attention", json!("all"), "`use_bidirectional"),
        ("gemma4_text", "per_layer_config", json!({"05": {"sliding_window": 4}}), "`sliding_window`"),
        ("gemma4_text", "enable_moe_block", json!(true), "`num_experts_per_tok`"),
        ("deepseek_v3", "n_group", json!(7), "does not divide 256"),
        ("deepseek_v3", "num_experts_per_tok", json!(129), "from 1 to 128"),
        ("glm4_moe_lite", "mlp_layer_types", json!(["dense"]), "lists 1 layers of 47"),
    ] {
        let json = json!({"model_type": model_type, field: value});
        let error = Config::parse(&json, None).unwrap_err().to_string();
        assert!(
            error.contains(reason) && error.contains("qwen3_moe") && !error.contains('\n'),
            "{json}: {error}"
        );
    }
}
