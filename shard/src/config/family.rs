//! What sets each family of decoders apart, as data.

/// One `model_type`.
pub struct Family {
    pub model_type: &'static str,
    /// The fields that it reads besides [`COMMON_FIELDS`], and its own defaults for those, as JSON.
    /// Like transformers, a family ignores the fields that only others have.
    pub fields: &'static str,
    /// Whether queries, keys and values have a bias, whatever the config says.
    pub qkv_bias: bool,
    /// Whether each query and key head is normed before it is rotated.
    pub qk_norm: bool,
    pub norms: NormPlacement,
    /// Whether embeddings are multiplied by the square root of their width.
    pub scaled_embeddings: bool,
    /// Whether `partial_rotary_factor` may leave part of each head unrotated.
    pub partial_rotary: bool,
    /// Older names of rope types, and what they mean.
    pub rope_aliases: &'static [(&'static str, &'static str)],
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NormPlacement {
    /// One before attention and one before the MLP.
    Pre,
    /// One before and one after each. All of the model's norms multiply by one plus their weight.
    Sandwich,
}

/// The fields that every family reads, with what transformers takes when they are omitted.
pub const COMMON_FIELDS: &str = r#"{
    "vocab_size": 32000, "hidden_size": 4096, "intermediate_size": 11008, "num_hidden_layers": 32,
    "num_attention_heads": 32, "num_key_value_heads": null, "head_dim": null, "hidden_act": "silu",
    "rms_norm_eps": 1e-6, "tie_word_embeddings": false, "dtype": null, "layer_types": null,
    "max_position_embeddings": 2048, "original_max_position_embeddings": null, "rope_theta": 1e4,
    "rope_scaling": null, "rope_parameters": null, "partial_rotary_factor": null
}"#;

const LLAMA: Family = Family {
    model_type: "llama",
    fields: r#"{"attention_bias": false, "mlp_bias": false}"#,
    qkv_bias: false,
    qk_norm: false,
    norms: NormPlacement::Pre,
    scaled_embeddings: false,
    partial_rotary: false,
    rope_aliases: &[],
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
        scaled_embeddings: true,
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
];

/// The `model_type`s that keep a decoder in `text_config`, and its family if that names none.
pub const WRAPPERS: &[(&str, &str)] =
    &[("gemma3", "gemma3_text"), ("idefics3", "llama"), ("smolvlm", "llama"), ("llava_next", "llama")];
