"""Describes each tiny checkpoint.

Each config.json is written out as such models are published, so what it omits takes transformers' defaults
in the reference, and the server's in the test.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import torch
from references import Json, user
from tiny_tokenizers import VOCABULARY, write_byte_level, write_sentencepiece

SHORT = [user("Hello there!")]
# Longer than every window and every `original_max_position_embeddings` below.
LONG = [
    user("The keeper counted 17 ships in the night, and wrote their names in a green book."),
    {"role": "assistant", "content": "Où est la gare ? 東京 🙂"},
    user("Tell me about the weather on the water, the old bridge and the three children."),
]
# Its answer passes position 64, where longrope changes factors.
CROSSING = [user("Tell me a story about a garden, a winter storm and the three children in the cold night.")]

SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 48,
    "intermediate_size": 104,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "eos_token_id": 2,
    "pad_token_id": 0,
}
EXPERTS = {"num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 24, "head_dim": 16}
GEMMA = {"head_dim": 32, "num_hidden_layers": 3, "sliding_window": 20, "query_pre_attn_scalar": 20}
# For the checkpoints that tests give long chats.
ROOMY = {"max_position_embeddings": 32768}
GRANITE = {
    "embedding_multiplier": 3,
    "residual_multiplier": 0.6,
    "attention_multiplier": 0.4,
    "logits_scaling": 1.25,
}
MAMBA = {
    "num_hidden_layers": 3,
    "shared_intermediate_size": 56,
    "mamba_expand": 2,
    "mamba_n_heads": 6,
    "mamba_d_head": 16,
    "mamba_chunk_size": 32,
}
DELTA_NET = {
    "num_hidden_layers": 3,
    "head_dim": 16,
    "linear_num_key_heads": 3,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 8,
}
QWEN3_5 = DELTA_NET | {
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "attn_output_gate": True,
    "mlp_only_layers": [],
    "mtp_num_hidden_layers": 1,
    "mamba_ssm_dtype": "float32",
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1000,
        "partial_rotary_factor": 0.5,
        "mrope_interleaved": True,
        "mrope_section": [2, 1, 1],
    },
}
QWEN_EXPERTS = {
    "num_experts": 6,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 16,
    "shared_expert_intermediate_size": 40,
}
QWEN_MTP = {"mtp.fc.weight": [48, 96], "mtp.norm.weight": [48], "mtp.layers.0.input_layernorm.weight": [48]}
QWEN_FLOAT32 = ("A_log", "linear_attn.norm.weight")
GEMMA4 = {
    "intermediate_size": 40,
    "head_dim": 16,
    "global_head_dim": 32,
    "sliding_window": 20,
    "final_logit_softcapping": 9.0,
    "rope_parameters": {
        "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e4},
        "sliding_attention": {"rope_type": "default", "rope_theta": 300.0},
    },
}
LATENT = {
    "num_hidden_layers": 3,
    "num_key_value_heads": 4,
    "q_lora_rank": 40,
    "kv_lora_rank": 32,
    "qk_nope_head_dim": 12,
    "qk_rope_head_dim": 8,
    "v_head_dim": 16,
    "first_k_dense_replace": 1,
    "moe_intermediate_size": 16,
    "topk_method": "noaux_tc",
}
# The layer that predicts a further token is numbered as if it were the decoder's next.
NEXT_LAYER = {"model.layers.3.eh_proj.weight": [48, 96], "model.layers.3.input_layernorm.weight": [48]}
TOWER = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}


@dataclass
class Tiny:
    config: Json
    tokenizer: Callable[[Path], None] = write_byte_level
    dtype: torch.dtype = torch.bfloat16
    save_options: Json = field(default_factory=dict)
    eos: int | list[int] = 2
    conversations: list[list[Json]] = field(default_factory=lambda: [SHORT, LONG])
    # The shapes of tensors that published checkpoints hold and the decoder does not use.
    unused: dict[str, list[int]] = field(default_factory=dict)
    # The endings of names that are published in float32.
    float32: tuple[str, ...] = ()
    # The least lead of a chosen expert over the next, in standard deviations of the router's scores.
    # An f16 cache can tip a closer call.
    routing_margin: float = 0.002
    # Scales what each layer adds to the residual stream. At 1, layers that multiply their inputs together
    # magnify rounding so much that quantization looks like a misplaced weight.
    output_gain: float = 1.0


def family(model_type: str, **fields: object) -> Json:
    return {"model_type": model_type, **SIZES, **fields}


def qwen_wrapper(model_type: str, tied: bool, **fields: object) -> Json:
    tower = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 1, "out_hidden_size": 48}
    return {
        "model_type": model_type,
        "tie_word_embeddings": tied,
        "text_config": family(f"{model_type}_text", **QWEN3_5, **fields),
        "vision_config": {"model_type": model_type, **tower, "patch_size": 2, "num_position_embeddings": 4},
    }


MODELS = {
    "tiny-llama": Tiny(
        family(
            "llama",
            hidden_size=96,
            intermediate_size=160,
            num_attention_heads=6,
            num_key_value_heads=3,
            max_position_embeddings=8192,
            tie_word_embeddings=True,
            torch_dtype="bfloat16",
        )
    ),
    "tiny-llama3": Tiny(
        family(
            "llama",
            attention_bias=True,
            mlp_bias=True,
            rms_norm_eps=0.05,
            rope_theta=500.0,
            rope_scaling={
                "rope_type": "llama3",
                "factor": 8.0,
                "low_freq_factor": 1.0,
                "high_freq_factor": 4.0,
                "original_max_position_embeddings": 64,
            },
            torch_dtype="float16",
        ),
        dtype=torch.float16,
        save_options={"max_shard_size": "60KB"},
        eos=[0, 2],
    ),
    "tiny-mistral": Tiny(family("mistral", head_dim=16, sliding_window=24), write_sentencepiece),
    "tiny-mixtral": Tiny(family("mixtral", intermediate_size=40, num_local_experts=4), write_sentencepiece),
    "tiny-qwen2": Tiny(
        family(
            "qwen2",
            vocab_size=VOCABULARY + 21,
            use_sliding_window=True,
            sliding_window=37,
            max_window_layers=1,
            rope_theta=1000.0,
            rope_scaling={"type": "yarn", "factor": 8.0, "original_max_position_embeddings": 64},
        )
    ),
    "tiny-qwen3": Tiny(
        family(
            "qwen3",
            head_dim=24,
            sliding_window=8,
            max_window_layers=0,
            use_sliding_window=False,
            tie_word_embeddings=True,
            rope_parameters={"rope_type": "linear", "factor": 3.0, "rope_theta": 1e6},
            dtype="float32",
        ),
        dtype=torch.float32,
    ),
    "tiny-qwen3-moe": Tiny(
        family("qwen3_moe", **EXPERTS, num_hidden_layers=3, mlp_only_layers=[1]), routing_margin=0.0
    ),
    "tiny-qwen3-moe-stacked": Tiny(
        family("qwen3_moe", **EXPERTS, decoder_sparse_step=2, norm_topk_prob=True, attention_bias=True),
        save_options={"save_original_format": False},
    ),
    "tiny-gemma3-text": Tiny(
        family(
            "gemma3_text",
            **GEMMA,
            num_key_value_heads=1,
            sliding_window_pattern=2,
            final_logit_softcapping=9.0,
        ),
        write_sentencepiece,
    ),
    "tiny-gemma3": Tiny(
        {
            "model_type": "gemma3",
            "eos_token_id": [0, 2],
            "mm_tokens_per_image": 4,
            "text_config": family(
                "gemma3_text",
                **GEMMA,
                layer_types=["sliding_attention", "sliding_attention", "full_attention"],
                rope_scaling={"rope_type": "linear", "factor": 8.0},
                rope_local_base_freq=300.0,
            ),
            "vision_config": {
                "model_type": "siglip_vision_model",
                "hidden_size": 8,
                "intermediate_size": 8,
                "num_hidden_layers": 1,
                "num_attention_heads": 1,
                "image_size": 8,
                "patch_size": 4,
                "vision_use_head": False,
            },
        },
        write_sentencepiece,
        eos=[0, 2],
    ),
    "tiny-phi3": Tiny(
        family(
            "phi3",
            hidden_size=64,
            sliding_window=45,
            partial_rotary_factor=0.75,
            original_max_position_embeddings=64,
            rope_scaling={
                "type": "longrope",
                "short_factor": [1.0, 1.1, 1.3, 1.6, 2.0, 2.5],
                "long_factor": [1.2, 2.0, 3.5, 5.0, 7.0, 9.0],
            },
        ),
        write_sentencepiece,
        conversations=[SHORT, CROSSING, LONG],
    ),
    "tiny-granite": Tiny(
        family("granite", **GRANITE, attention_bias=True, mlp_bias=True, tie_word_embeddings=True)
    ),
    "tiny-granite-moe": Tiny(
        family(
            "granitemoe",
            **GRANITE,
            intermediate_size=24,
            num_local_experts=6,
            num_experts_per_tok=3,
            rope_theta=1500.0,
            rope_scaling=None,
            tie_word_embeddings=True,
        )
    ),
    "tiny-granite-hybrid": Tiny(
        family(
            "granitemoehybrid",
            **GRANITE | MAMBA | ROOMY,
            layer_types=["mamba", "attention", "mamba"],
            position_embedding_type="nope",
            mamba_d_state=16,
            intermediate_size=16,
            num_local_experts=6,
            num_experts_per_tok=2,
            tie_word_embeddings=True,
        )
    ),
    # With the layer types and the infinity that transformers saves.
    "tiny-granite-hybrid-dense": Tiny(
        family(
            "granitemoehybrid",
            **GRANITE | MAMBA,
            layer_types=["linear_attention", "full_attention", "linear_attention"],
            position_embedding_type="rope",
            mamba_n_groups=2,
            mamba_d_state=12,
            mamba_d_conv=3,
            mamba_conv_bias=False,
            mamba_proj_bias=True,
            time_step_limit=[0.1, {"__float__": "Infinity"}],
            num_local_experts=0,
            num_experts_per_tok=0,
            rms_norm_eps=0.05,
        )
    ),
    "tiny-qwen3-5": Tiny(
        qwen_wrapper("qwen3_5", True, **ROOMY, tie_word_embeddings=True),
        unused=QWEN_MTP,
        float32=QWEN_FLOAT32,
        output_gain=0.2,
    ),
    "tiny-qwen3-5-text": Tiny(
        family(
            "qwen3_5_text",
            **DELTA_NET | {"linear_num_key_heads": 4, "linear_num_value_heads": 8, "linear_key_head_dim": 12},
            linear_conv_kernel_dim=3,
            full_attention_interval=3,
            attention_bias=True,
            rms_norm_eps=0.05,
        )
    ),
    "tiny-qwen3-5-moe": Tiny(
        qwen_wrapper("qwen3_5_moe", False, **QWEN_EXPERTS),
        save_options={"save_original_format": False},
        unused=QWEN_MTP,
        float32=QWEN_FLOAT32,
        output_gain=0.2,
    ),
    "tiny-qwen3-5-moe-text": Tiny(family("qwen3_5_moe_text", **QWEN3_5 | QWEN_EXPERTS), output_gain=0.2),
    "tiny-qwen3-next": Tiny(
        family(
            "qwen3_next",
            **DELTA_NET | QWEN_EXPERTS,
            full_attention_interval=2,
            mlp_only_layers=[1],
            partial_rotary_factor=0.25,
            rope_theta=1000,
            rope_scaling=None,
            use_sliding_window=False,
        ),
        unused=QWEN_MTP,
        output_gain=0.2,
    ),
    "tiny-gemma4": Tiny(
        {
            "model_type": "gemma4",
            "eos_token_id": [0, 2],
            "text_config": family(
                "gemma4_text",
                **GEMMA4 | ROOMY,
                num_hidden_layers=6,
                layer_types=["sliding_attention", "full_attention"] * 3,
                num_kv_shared_layers=2,
                use_double_wide_mlp=True,
                hidden_size_per_layer_input=12,
                vocab_size_per_layer_input=VOCABULARY,
                num_global_key_value_heads=None,
                num_experts=None,
                top_k_experts=None,
                use_bidirectional_attention=None,
            ),
            "vision_config": {
                "model_type": "gemma4_vision",
                **TOWER,
                "num_key_value_heads": 1,
                "head_dim": 8,
                "patch_size": 2,
                "position_embedding_size": 4,
                "use_clipped_linears": True,
            },
            "audio_config": None,
        },
        eos=[0, 2],
        # A layer that reads another's keys and values is published with projections of its own.
        unused={
            "model.language_model.layers.4.self_attn.k_proj.weight": [32, 48],
            "model.language_model.layers.4.self_attn.v_proj.weight": [32, 48],
            "model.language_model.layers.4.self_attn.k_norm.weight": [16],
        },
    ),
    "tiny-gemma4-text": Tiny(
        family(
            "gemma4_text",
            **GEMMA4,
            num_hidden_layers=3,
            layer_types=["sliding_attention", "sliding_attention", "full_attention"],
            hidden_size_per_layer_input=0,
            attention_k_eq_v=True,
            num_global_key_value_heads=1,
            enable_moe_block=True,
            num_experts=6,
            top_k_experts=2,
            moe_intermediate_size=16,
            use_bidirectional_attention="vision",
            rms_norm_eps=0.05,
        ),
        write_sentencepiece,
    ),
    "tiny-gpt-oss": Tiny(
        family(
            "gpt_oss",
            head_dim=16,
            intermediate_size=40,
            num_local_experts=6,
            num_experts_per_tok=3,
            experts_per_token=3,
            layer_types=["sliding_attention", "full_attention"],
            sliding_window=20,
            swiglu_limit=1.5,
            rope_theta=1500,
            rope_scaling={
                "rope_type": "yarn",
                "factor": 8.0,
                "beta_fast": 4.0,
                "beta_slow": 1.0,
                "original_max_position_embeddings": 64,
                "truncate": False,
            },
        )
    ),
    "tiny-lfm2": Tiny(
        family(
            "lfm2",
            **ROOMY,
            num_hidden_layers=4,
            full_attn_idxs=[2],
            conv_L_cache=3,
            conv_bias=False,
            block_ff_dim=100,
            block_auto_adjust_ff_dim=True,
            block_ffn_dim_multiplier=1.0,
            block_multiple_of=8,
            rope_theta=1000.0,
        ),
        output_gain=0.2,
    ),
    "tiny-lfm2-biased": Tiny(
        family(
            "lfm2",
            num_hidden_layers=3,
            layer_types=["conv", "full_attention", "conv"],
            full_attn_idxs=None,
            conv_L_cache=4,
            conv_bias=True,
            block_auto_adjust_ff_dim=False,
            norm_eps=0.05,
            tie_embedding=False,
        ),
        output_gain=0.2,
    ),
    "tiny-smollm3": Tiny(
        family(
            "smollm3",
            num_hidden_layers=3,
            no_rope_layers=[1, 0, 1],
            no_rope_layer_interval=4,
            layer_types=["full_attention"] * 3,
            use_sliding_window=False,
            sliding_window=None,
            rope_theta=5000.0,
            rope_scaling=None,
        )
    ),
    "tiny-ministral3": Tiny(
        {
            "model_type": "mistral3",
            "text_config": family(
                "ministral3",
                head_dim=16,
                sliding_window=None,
                tie_word_embeddings=True,
                rope_parameters={
                    "rope_type": "yarn",
                    "type": "yarn",
                    "rope_theta": 1000.0,
                    "factor": 16.0,
                    "original_max_position_embeddings": 32,
                    "beta_fast": 32.0,
                    "beta_slow": 1.0,
                    "mscale": 1.0,
                    "mscale_all_dim": 1.0,
                    "llama_4_scaling_beta": 0.4,
                },
            ),
            "vision_config": {
                "model_type": "pixtral",
                **TOWER,
                "head_dim": 8,
                "image_size": 8,
                "patch_size": 2,
            },
        }
    ),
    "tiny-deepseek-v3": Tiny(
        family(
            "deepseek_v3",
            **LATENT,
            n_routed_experts=12,
            n_group=4,
            topk_group=2,
            num_experts_per_tok=3,
            routed_scaling_factor=1.5,
            scoring_func="sigmoid",
            moe_layer_freq=1,
            num_nextn_predict_layers=1,
            rope_theta=1000,
            rope_scaling={
                "type": "yarn",
                "factor": 8,
                "original_max_position_embeddings": 64,
                "beta_fast": 32,
                "beta_slow": 1,
                "mscale": 1.2,
                "mscale_all_dim": 0.7,
            },
        ),
        unused=NEXT_LAYER,
        float32=("e_score_correction_bias",),
        output_gain=0.2,
    ),
    # Its queries have no low rank, as in Moonlight. The other options are those that DeepSeek leaves off.
    "tiny-moonlight": Tiny(
        family(
            "deepseek_v3",
            **LATENT | {"q_lora_rank": None, "num_hidden_layers": 2},
            n_routed_experts=6,
            n_shared_experts=2,
            n_group=1,
            topk_group=1,
            num_experts_per_tok=2,
            norm_topk_prob=False,
            rope_interleave=False,
            attention_bias=True,
        ),
        save_options={"save_original_format": False},
    ),
    "tiny-glm4-moe-lite": Tiny(
        family(
            "glm4_moe_lite",
            **LATENT | {"v_head_dim": 20},
            n_routed_experts=6,
            num_experts_per_tok=2,
            num_nextn_predict_layers=1,
            partial_rotary_factor=1.0,
            rope_theta=1000,
            rope_scaling=None,
        ),
        unused=NEXT_LAYER,
        float32=("e_score_correction_bias",),
        output_gain=0.2,
    ),
}
