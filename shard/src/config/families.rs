//! The families that can be served.

use super::family::{Family, ImageAttention, MultimodalRope, NormPlacement, Recurrent, Wrapper};

const LLAMA: Family = Family {
    model_type: "llama",
    fields: r#"{"attention_bias": false, "mlp_bias": false}"#,
    fixed: "{}",
    aliases: &[],
    recurrent: None,
    latent: false,
    qkv_bias: false,
    qk_norm: false,
    value_norm: false,
    gated_attention: false,
    attention_sinks: false,
    gated_shared_expert: false,
    scaled_layers: false,
    norms: NormPlacement::Pre,
    norms_add_one: false,
    scaled_embeddings: false,
    overflows_f16: false,
    partial_rotary: false,
    rope_aliases: &[],
    rope_settings: &[],
    multimodal_rope: None,
};

const QWEN3_VL: Family = Family {
    model_type: "qwen3_vl_text",
    fields: r#"{
        "vocab_size": 151936, "intermediate_size": 22016, "num_key_value_heads": 32, "head_dim": 128,
        "max_position_embeddings": 128000, "attention_bias": false, "rope_theta": 5e5
    }"#,
    qk_norm: true,
    multimodal_rope: Some(MultimodalRope { sections: [24, 20, 20], interleaved: true }),
    ..LLAMA
};

const QWEN3_5: Family = Family {
    model_type: "qwen3_5_text",
    fields: r#"{
        "vocab_size": 248320, "intermediate_size": 12288, "num_attention_heads": 16, "num_key_value_heads": 4,
        "head_dim": 256, "max_position_embeddings": 32768, "attention_bias": false,
        "partial_rotary_factor": 0.25, "full_attention_interval": 4
    }"#,
    recurrent: Some(Recurrent::DeltaNet),
    qk_norm: true,
    gated_attention: true,
    gated_shared_expert: true,
    norms_add_one: true,
    partial_rotary: true,
    multimodal_rope: Some(MultimodalRope { sections: [11, 11, 10], interleaved: true }),
    ..LLAMA
};

const DEEPSEEK_V3: Family = Family {
    model_type: "deepseek_v3",
    fields: r#"{
        "vocab_size": 129280, "hidden_size": 7168, "intermediate_size": 18432, "num_hidden_layers": 61,
        "num_attention_heads": 128, "max_position_embeddings": 4096, "attention_bias": false,
        "q_lora_rank": 1536, "kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64,
        "v_head_dim": 128, "rope_interleave": true, "num_nextn_predict_layers": 1,
        "num_experts": 256, "num_experts_per_tok": 8, "moe_intermediate_size": 2048, "n_shared_experts": 1,
        "n_group": 8, "topk_group": 4, "norm_topk_prob": true, "routed_scaling_factor": 2.5,
        "first_k_dense_replace": 3
    }"#,
    aliases: &[("n_routed_experts", "num_experts"), ("num_mtp_layers", "num_nextn_predict_layers")],
    latent: true,
    ..LLAMA
};

pub const FAMILIES: &[Family] = &[
    LLAMA,
    Family {
        model_type: "mistral",
        fields: r#"{
            "intermediate_size": 14336, "num_key_value_heads": 8, "max_position_embeddings": 131072,
            "sliding_window": 4096
        }"#,
        ..LLAMA
    },
    Family {
        model_type: "mixtral",
        fields: r#"{
            "intermediate_size": 14336, "num_key_value_heads": 8, "max_position_embeddings": 131072,
            "rms_norm_eps": 1e-5, "rope_theta": 1e6, "sliding_window": null,
            "num_experts": 8, "num_experts_per_tok": 2
        }"#,
        ..LLAMA
    },
    Family {
        model_type: "qwen2",
        fields: r#"{
            "vocab_size": 151936, "intermediate_size": 22016, "num_key_value_heads": 32,
            "max_position_embeddings": 32768,
            "use_sliding_window": false, "sliding_window": 4096, "max_window_layers": 28
        }"#,
        qkv_bias: true,
        ..LLAMA
    },
    Family {
        model_type: "qwen3",
        fields: r#"{
            "vocab_size": 151936, "intermediate_size": 22016, "num_key_value_heads": 32, "head_dim": 128,
            "max_position_embeddings": 32768, "attention_bias": false,
            "use_sliding_window": false, "sliding_window": 4096, "max_window_layers": 28
        }"#,
        qk_norm: true,
        ..LLAMA
    },
    Family {
        model_type: "qwen3_moe",
        fields: r#"{
            "vocab_size": 151936, "hidden_size": 2048, "intermediate_size": 6144, "num_hidden_layers": 24,
            "num_key_value_heads": 4, "max_position_embeddings": 32768, "attention_bias": false,
            "use_sliding_window": false, "sliding_window": 4096,
            "num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768,
            "norm_topk_prob": false, "decoder_sparse_step": 1, "mlp_only_layers": []
        }"#,
        qk_norm: true,
        ..LLAMA
    },
    Family {
        model_type: "qwen2_5_vl_text",
        fields: r#"{
            "vocab_size": 152064, "hidden_size": 8192, "intermediate_size": 29568, "num_hidden_layers": 80,
            "num_attention_heads": 64, "num_key_value_heads": 8, "max_position_embeddings": 32768,
            "rms_norm_eps": 1e-5, "rope_theta": 1e6,
            "use_sliding_window": false, "sliding_window": 4096, "max_window_layers": 80
        }"#,
        qkv_bias: true,
        rope_aliases: &[("mrope", "default")],
        multimodal_rope: Some(MultimodalRope { sections: [16, 24, 24], interleaved: false }),
        ..LLAMA
    },
    QWEN3_VL,
    Family {
        model_type: "qwen3_vl_moe_text",
        fields: r#"{
            "vocab_size": 151936, "hidden_size": 2048, "intermediate_size": 5632, "num_hidden_layers": 24,
            "num_attention_heads": 16, "num_key_value_heads": 16, "max_position_embeddings": 128000,
            "attention_bias": false, "rope_theta": 5e5,
            "num_experts": 60, "num_experts_per_tok": 4, "moe_intermediate_size": 1408,
            "decoder_sparse_step": 1, "mlp_only_layers": []
        }"#,
        fixed: r#"{"norm_topk_prob": true}"#,
        ..QWEN3_VL
    },
    Family {
        model_type: "gemma3_text",
        fields: r#"{
            "vocab_size": 262208, "hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 26,
            "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256, "attention_bias": false,
            "hidden_activation": "gelu_pytorch_tanh", "max_position_embeddings": 131072,
            "tie_word_embeddings": true, "query_pre_attn_scalar": 256, "final_logit_softcapping": null,
            "sliding_window": 4096, "sliding_window_pattern": 6,
            "rope_theta": 1e6, "rope_local_base_freq": 1e4
        }"#,
        qk_norm: true,
        norms: NormPlacement::Sandwich,
        norms_add_one: true,
        scaled_embeddings: true,
        overflows_f16: true,
        ..LLAMA
    },
    Family {
        model_type: "phi3",
        fields: r#"{
            "vocab_size": 32064, "hidden_size": 3072, "intermediate_size": 8192, "rms_norm_eps": 1e-5,
            "max_position_embeddings": 4096, "original_max_position_embeddings": 4096,
            "sliding_window": null
        }"#,
        partial_rotary: true,
        rope_aliases: &[("su", "longrope"), ("yarn", "longrope")],
        ..LLAMA
    },
    Family {
        model_type: "granite",
        fields: r#"{
            "attention_bias": false, "mlp_bias": false,
            "embedding_multiplier": 1, "attention_multiplier": 1, "residual_multiplier": 1, "logits_scaling": 1
        }"#,
        ..LLAMA
    },
    Family {
        model_type: "granitemoe",
        fields: r#"{
            "attention_bias": false, "num_experts": 8, "num_experts_per_tok": 2,
            "embedding_multiplier": 1, "attention_multiplier": 1, "residual_multiplier": 1, "logits_scaling": 1
        }"#,
        ..LLAMA
    },
    Family {
        model_type: "granitemoehybrid",
        fields: r#"{
            "attention_bias": false, "num_experts": 8, "num_experts_per_tok": 2,
            "embedding_multiplier": 1, "attention_multiplier": 1, "residual_multiplier": 1, "logits_scaling": 1,
            "shared_intermediate_size": 1024, "position_embedding_type": "nope"
        }"#,
        fixed: r#"{"full_attn_idxs": []}"#,
        aliases: &[("layers_block_type", "layer_types")],
        recurrent: Some(Recurrent::Mamba),
        ..LLAMA
    },
    QWEN3_5,
    Family {
        model_type: "qwen3_5_moe_text",
        fields: r#"{
            "vocab_size": 248320, "hidden_size": 2048, "num_hidden_layers": 40, "num_attention_heads": 16,
            "num_key_value_heads": 2, "head_dim": 256, "max_position_embeddings": 32768,
            "attention_bias": false, "partial_rotary_factor": 0.25, "full_attention_interval": 4,
            "num_experts": 256, "num_experts_per_tok": 8, "moe_intermediate_size": 512,
            "shared_expert_intermediate_size": 512
        }"#,
        ..QWEN3_5
    },
    Family {
        model_type: "qwen3_next",
        fields: r#"{
            "vocab_size": 151936, "hidden_size": 2048, "intermediate_size": 5632, "num_hidden_layers": 48,
            "num_attention_heads": 16, "num_key_value_heads": 2, "head_dim": 256, "attention_bias": false,
            "max_position_embeddings": 32768, "partial_rotary_factor": 0.25, "full_attention_interval": 4,
            "num_experts": 512, "num_experts_per_tok": 10, "moe_intermediate_size": 512,
            "shared_expert_intermediate_size": 512,
            "norm_topk_prob": true, "decoder_sparse_step": 1, "mlp_only_layers": []
        }"#,
        multimodal_rope: None,
        ..QWEN3_5
    },
    Family {
        model_type: "gemma4_text",
        fields: r#"{
            "vocab_size": 262144, "hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 30,
            "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256, "attention_bias": false,
            "hidden_activation": "gelu_pytorch_tanh", "max_position_embeddings": 131072,
            "tie_word_embeddings": true, "final_logit_softcapping": null, "sliding_window": 512,
            "pad_token_id": 0, "use_bidirectional_attention": null,
            "global_head_dim": 512, "num_global_key_value_heads": null,
            "per_layer_config": null, "attention_k_eq_v": false, "num_kv_shared_layers": 0,
            "use_double_wide_mlp": false, "vocab_size_per_layer_input": 262144,
            "hidden_size_per_layer_input": 256, "enable_moe_block": false, "num_experts": 0,
            "num_experts_per_tok": 0, "moe_intermediate_size": null,
            "rope_parameters": {
                "sliding_attention": {},
                "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25}
            }
        }"#,
        fixed: r#"{
            "attention_multiplier": 1, "sliding_window_pattern": 6, "last_layer_is_full": true,
            "rope_theta": 1e6, "rope_local_base_freq": 1e4
        }"#,
        aliases: &[("top_k_experts", "num_experts_per_tok")],
        qk_norm: true,
        value_norm: true,
        scaled_layers: true,
        norms: NormPlacement::Sandwich,
        scaled_embeddings: true,
        overflows_f16: true,
        ..LLAMA
    },
    Family {
        model_type: "gpt_oss",
        fields: r#"{
            "vocab_size": 201088, "hidden_size": 2880, "intermediate_size": 2880, "num_hidden_layers": 36,
            "num_attention_heads": 64, "num_key_value_heads": 8, "head_dim": 64, "attention_bias": true,
            "max_position_embeddings": 131072, "rms_norm_eps": 1e-5, "sliding_window": 128,
            "num_experts": 128, "num_experts_per_tok": 4, "swiglu_alpha": 1.702, "swiglu_limit": 7,
            "rope_theta": 150000, "rope_parameters": {
                "rope_type": "yarn", "factor": 32, "truncate": false, "original_max_position_embeddings": 4096
            }
        }"#,
        fixed: r#"{"sliding_window_pattern": 2}"#,
        attention_sinks: true,
        ..LLAMA
    },
    Family {
        model_type: "lfm2",
        fields: r#"{
            "vocab_size": 65536, "hidden_size": 2560, "intermediate_size": 12288, "num_key_value_heads": 8,
            "max_position_embeddings": 128000, "rms_norm_eps": 1e-5, "rope_theta": 1e6,
            "tie_word_embeddings": true, "full_attn_idxs": null,
            "block_auto_adjust_ff_dim": true, "block_ffn_dim_multiplier": 1, "block_multiple_of": 256
        }"#,
        fixed: r#"{"hidden_act": "silu"}"#,
        aliases: &[
            ("norm_eps", "rms_norm_eps"),
            ("block_ff_dim", "intermediate_size"),
            ("tie_embedding", "tie_word_embeddings"),
        ],
        recurrent: Some(Recurrent::Convolution),
        qk_norm: true,
        ..LLAMA
    },
    Family {
        model_type: "smollm3",
        fields: r#"{
            "vocab_size": 128256, "hidden_size": 2048, "num_hidden_layers": 36, "num_attention_heads": 16,
            "num_key_value_heads": 4, "max_position_embeddings": 32768, "rope_theta": 2e6,
            "tie_word_embeddings": true, "attention_bias": false, "mlp_bias": false,
            "use_sliding_window": false, "sliding_window": null,
            "no_rope_layers": null, "no_rope_layer_interval": 4
        }"#,
        ..LLAMA
    },
    Family {
        model_type: "ministral3",
        fields: r#"{
            "vocab_size": 131072, "intermediate_size": 14336, "num_hidden_layers": 34, "num_key_value_heads": 8,
            "head_dim": 128, "max_position_embeddings": 262144, "rms_norm_eps": 1e-5, "sliding_window": null,
            "rope_parameters": {
                "rope_type": "yarn", "rope_theta": 1e6, "factor": 16, "original_max_position_embeddings": 16384,
                "mscale": 1, "mscale_all_dim": 1, "llama_4_scaling_beta": 0.1
            }
        }"#,
        rope_settings: &["llama_4_scaling_beta"],
        ..LLAMA
    },
    DEEPSEEK_V3,
    Family {
        model_type: "glm4_moe_lite",
        fields: r#"{
            "vocab_size": 154880, "hidden_size": 2048, "intermediate_size": 10240, "num_hidden_layers": 47,
            "num_attention_heads": 20, "max_position_embeddings": 202752, "rms_norm_eps": 1e-5,
            "q_lora_rank": 768, "kv_lora_rank": 512, "qk_nope_head_dim": 192, "qk_rope_head_dim": 64,
            "v_head_dim": 256, "rope_interleave": true, "attention_bias": false, "num_nextn_predict_layers": 1,
            "num_experts": 64, "num_experts_per_tok": 4, "moe_intermediate_size": 1536, "n_shared_experts": 1,
            "n_group": 1, "topk_group": 1, "norm_topk_prob": true, "routed_scaling_factor": 1.8,
            "mlp_layer_types": null
        }"#,
        fixed: r#"{"first_k_dense_replace": 1}"#,
        ..DEEPSEEK_V3
    },
];

const fn wrapper(model_type: &'static str, family: &'static str) -> Wrapper {
    Wrapper {
        model_type,
        family,
        tied_embeddings: false,
        caps_logits: false,
        may_be_flat: false,
        image_attention: None,
    }
}

pub const WRAPPERS: &[Wrapper] = &[
    Wrapper { image_attention: Some(ImageAttention::AllLayers), ..wrapper("gemma3", "gemma3_text") },
    wrapper("idefics3", "llama"),
    wrapper("smolvlm", "llama"),
    wrapper("llava_next", "llama"),
    Wrapper { may_be_flat: true, ..wrapper("qwen2_5_vl", "qwen2_5_vl_text") },
    wrapper("qwen3_vl", "qwen3_vl_text"),
    wrapper("qwen3_vl_moe", "qwen3_vl_moe_text"),
    wrapper("qwen3_5", "qwen3_5_text"),
    wrapper("qwen3_5_moe", "qwen3_5_moe_text"),
    Wrapper { tied_embeddings: true, caps_logits: true, ..wrapper("gemma4", "gemma4_text") },
    Wrapper { tied_embeddings: true, ..wrapper("mistral3", "mistral") },
];
