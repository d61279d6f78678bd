//! What sets each family of decoders apart, as data.

/// One `model_type`.
pub struct Family {
    pub model_type: &'static str,
    /// The fields that it reads besides [`COMMON_FIELDS`], and its own defaults for those, as JSON.
    /// Like transformers, a family ignores the fields that only others have.
    pub fields: &'static str,
    /// Fields of other families that have one value in this one, whatever the config says.
    pub fixed: &'static str,
    /// Its own names for fields, and ours. They win over ours.
    pub aliases: &'static [(&'static str, &'static str)],
    /// The mixer of the layers that have no attention.
    pub recurrent: Option<Recurrent>,
    /// Whether attention caches one compressed vector for each token, in place of keys and values.
    pub latent: bool,
    /// Whether queries, keys and values have a bias, whatever the config says.
    pub qkv_bias: bool,
    /// Whether each query and key head is normed before it is rotated.
    pub qk_norm: bool,
    /// Whether each value head is normed, without a weight.
    pub value_norm: bool,
    /// Whether the query projection also gives a gate for the attention's output.
    pub gated_attention: bool,
    pub attention_sinks: bool,
    /// Whether a gate weighs the MLP that runs beside the experts.
    pub gated_shared_expert: bool,
    /// Whether each layer ends by multiplying by a weight of its own.
    pub scaled_layers: bool,
    pub norms: NormPlacement,
    /// Whether norms multiply by one plus their weight.
    pub norms_add_one: bool,
    /// Whether embeddings are multiplied by the square root of their width.
    pub scaled_embeddings: bool,
    /// Whether its activations grow past the range of float16.
    pub overflows_f16: bool,
    /// Whether `partial_rotary_factor` may leave part of each head unrotated.
    pub partial_rotary: bool,
    /// Older names of rope types, and what they mean.
    pub rope_aliases: &'static [(&'static str, &'static str)],
    /// The settings of its rope that other families are refused for.
    pub rope_settings: &'static [&'static str],
    pub multimodal_rope: Option<MultimodalRope>,
}

/// How M-RoPE deals a head's pairs out to time, rows and columns.
#[derive(Clone, Copy)]
pub struct MultimodalRope {
    /// The default of `mrope_section`: how many each gets.
    pub sections: [usize; 3],
    /// Whether they take turns, and do not come one section after another.
    pub interleaved: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Recurrent {
    DeltaNet,
    Mamba,
    Convolution,
}

impl Recurrent {
    /// The fields that come with the mixer, and their defaults.
    pub fn fields(self) -> &'static str {
        match self {
            Self::DeltaNet => {
                r#"{
                    "linear_num_key_heads": 16, "linear_num_value_heads": 32, "linear_key_head_dim": 128,
                    "linear_value_head_dim": 128, "linear_conv_kernel_dim": 4
                }"#
            }
            Self::Mamba => {
                r#"{
                    "mamba_n_heads": 128, "mamba_n_groups": 1, "mamba_d_state": 256, "mamba_d_conv": 4,
                    "mamba_expand": 2, "mamba_conv_bias": true, "mamba_proj_bias": false,
                    "time_step_limit": [0, null]
                }"#
            }
            Self::Convolution => r#"{"conv_L_cache": 3, "conv_bias": false}"#,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NormPlacement {
    /// One before attention and one before the MLP.
    Pre,
    /// One before and one after each.
    Sandwich,
}

/// The layers in which the consecutive tokens of an image attend to each other both ways.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ImageAttention {
    Causal,
    WindowLayers,
    AllLayers,
}

/// The fields that every family reads, with what transformers takes when they are omitted.
pub const COMMON_FIELDS: &str = r#"{
    "vocab_size": 32000, "hidden_size": 4096, "intermediate_size": 11008, "num_hidden_layers": 32,
    "num_attention_heads": 32, "num_key_value_heads": null, "head_dim": null, "hidden_act": "silu",
    "rms_norm_eps": 1e-6, "tie_word_embeddings": false, "dtype": null, "layer_types": null,
    "max_position_embeddings": 2048, "original_max_position_embeddings": null, "rope_theta": 1e4,
    "rope_scaling": null, "rope_parameters": null, "partial_rotary_factor": null
}"#;

/// A `model_type` that keeps a decoder in `text_config`.
pub struct Wrapper {
    pub model_type: &'static str,
    /// The decoder's family, if it names none.
    pub family: &'static str,
    /// Its default for `tie_word_embeddings`.
    pub tied_embeddings: bool,
    /// Whether transformers applies the decoder's `final_logit_softcapping`.
    pub caps_logits: bool,
    /// Whether older configs have the decoder's fields at the top, with no `text_config`.
    pub may_be_flat: bool,
    /// Unless the decoder's config decides.
    pub image_attention: Option<ImageAttention>,
}
