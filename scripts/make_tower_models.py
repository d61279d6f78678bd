"""Makes the tiny random Qwen and Gemma checkpoints that see, and records what transformers answers with them.

Usage: python scripts/make_tower_models.py [NAME...]   (needs torch, torchvision, transformers and pillow)
"""

import json
import shutil
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import transformers
from make_tiny_models import quietly, randomize, routing_margins
from make_vision_models import NEW_TOKENS, PICTURES, answer, image, load, prepare, text, turn, write_json
from references import FIXTURES, Json, write
from safetensors.torch import save_file
from tiny_configs import EXPERTS, GEMMA, GEMMA4, QWEN3_5, QWEN_EXPERTS, ROOMY, family
from tiny_tokenizers import VOCABULARY, write_byte_level
from tokenizers import Tokenizer

# A case is compared only up to its first closer call than this, so seeds that give one are passed over.
MARGIN = 0.03
ROUTING_MARGIN = 0.005
SIZES = ROOMY | {"vocab_size": VOCABULARY + 8}

QWEN_TOKENS = {
    "vision_start_token": "<|vision_start|>",
    "vision_end_token": "<|vision_end|>",
    "image_token": "<|image_pad|>",
    "video_token": "<|video_pad|>",
}
GEMMA3_TOKENS = {
    "boi_token": "<start_of_image>",
    "eoi_token": "<end_of_image>",
    "image_token": "<image_soft_token>",
}
GEMMA4_TOKENS = {"boi_token": "<|image>", "eoi_token": "<image|>", "image_token": "<|image|>"}
GEMMA4_TOKENS |= {"boa_token": "<|audio>", "eoa_token": "<audio|>", "audio_token": "<|audio|>"}


@dataclass
class Seeing:
    config: Json
    # The image processor's settings.
    images: Json
    tokens: dict[str, str]
    # What the template writes for a picture.
    marker: str
    processor: Json
    # For each `detail`, the arguments that make the processor do the same.
    details: dict[str, Json]
    # Replacements that give weights the names which they were published under.
    renames: dict[str, str] = field(default_factory=dict)


def qwen(model_type: str, decoder: Json, tower: Json, sizes: Json, **outer: Any) -> Seeing:
    """`sizes` must allow from 4 to 120 tokens of 8 x 8 pixels."""
    shape = {"depth": 3, "hidden_size": 48, "intermediate_size": 72, "num_heads": 3, "out_hidden_size": 48}
    config = {"model_type": model_type, "vision_config": shape | {"patch_size": 4} | tower} | outer
    config |= {"text_config": decoder} if decoder["model_type"] != model_type else decoder
    config |= {f"{name}_id": VOCABULARY + index for index, name in enumerate(QWEN_TOKENS)}
    images = {"image_processor_type": "Qwen2VLImageProcessor", "patch_size": 4, "merge_size": 2} | sizes
    processor = "Qwen2_5_VLProcessor" if model_type == "qwen2_5_vl" else "Qwen3VLProcessor"
    low = {"size": {"shortest_edge": 4 * 64, "longest_edge": 30 * 64}}
    marker = "<|vision_start|><|image_pad|><|vision_end|>"
    return Seeing(config, images, QWEN_TOKENS, marker, {"processor_class": processor}, {"low": low})


def qwen2_5() -> Seeing:
    """As first published: a flat config, and the older names. Windows of 3 x 3 tokens leave ragged edges."""
    rope = {"rope_theta": 1000, "rope_scaling": {"type": "mrope", "mrope_section": [1, 2, 3]}}
    tower = {"depth": 4, "window_size": 24, "fullatt_block_indexes": [1, 3]}
    pixels = {"min_pixels": 4 * 64, "max_pixels": 120 * 64}
    model = qwen("qwen2_5_vl", family("qwen2_5_vl", **SIZES | rope), tower, pixels)
    model.renames = {"model.visual.": "visual.", "model.language_model.": "model."}
    return model


def qwen3(model_type: str, decoder: Json, **tower: Any) -> Seeing:
    sizes = {"size": {"shortest_edge": 4 * 64, "longest_edge": 120 * 64}}
    sizes_and_colours = sizes | {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
    decoder = family(f"{model_type}_text", **SIZES | decoder)
    return qwen(model_type, decoder, {"num_position_embeddings": 49} | tower, sizes_and_colours)


def gemma3() -> Seeing:
    """A picture's 49 tokens are more than a window, and than a chunk of 37."""
    layers = ["sliding_attention", "full_attention", "sliding_attention"]
    tower = {"hidden_size": 48, "intermediate_size": 72, "num_hidden_layers": 2, "num_attention_heads": 3}
    config = {
        "model_type": "gemma3",
        "mm_tokens_per_image": 49,
        "text_config": family("gemma3_text", **SIZES | GEMMA, layer_types=layers),
        "vision_config": tower | {"image_size": 56, "patch_size": 4, "vision_use_head": False},
    }
    config |= {f"{name}_index": VOCABULARY + index for index, name in enumerate(GEMMA3_TOKENS)}
    images = {"image_processor_type": "Gemma3ImageProcessor", "size": {"height": 56, "width": 56}}
    processor = {"processor_class": "Gemma3Processor", "image_seq_length": 49}
    renames = {
        "model.vision_tower.": "vision_tower.vision_model.",
        "model.language_model.": "language_model.model.",
        "model.multi_modal_projector.": "multi_modal_projector.",
    }
    details = {"high": {"do_pan_and_scan": True}}
    return Seeing(config, images, GEMMA3_TOKENS, "<start_of_image>", processor, details, renames)


def gemma4(decoder: Json, **tower: Any) -> Seeing:
    layers = {"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2}
    shape = {"hidden_size": 40, "intermediate_size": 72, "num_hidden_layers": 2, "patch_size": 4}
    config: Json = {
        "model_type": "gemma4",
        "text_config": family("gemma4_text", **SIZES | GEMMA4 | layers | decoder),
        "vision_config": shape | {"position_embedding_size": 256} | tower,
    }
    config |= {f"{name}_id": VOCABULARY + index for index, name in enumerate(GEMMA4_TOKENS)}
    images = {"image_processor_type": "Gemma4ImageProcessor", "patch_size": 4, "max_soft_tokens": 140}
    images["pooling_kernel_size"] = tower.get("pooling_kernel_size", 3)
    processor = {
        "processor_class": "Gemma4Processor",
        "feature_extractor": {"feature_extractor_type": "Gemma4AudioFeatureExtractor"},
        "video_processor": {"video_processor_type": "Gemma4VideoProcessor"},
    }
    return Seeing(config, images, GEMMA4_TOKENS, "<|image|>", processor, {"low": {"max_soft_tokens": 70}})


QWEN3_VL = {
    "num_hidden_layers": 3,
    "head_dim": 16,
    "rope_theta": 1000,
    "rope_scaling": {"rope_type": "default", "mrope_interleaved": True, "mrope_section": [4, 2, 2]},
}
LAYER_INPUTS = {"hidden_size_per_layer_input": 12, "vocab_size_per_layer_input": VOCABULARY + 8}
MODELS = {
    "tiny-qwen2-5-vl": qwen2_5(),
    "tiny-qwen3-vl": qwen3("qwen3_vl", QWEN3_VL, deepstack_visual_indexes=[0, 1]),
    # Its last layer takes features too.
    "tiny-qwen3-vl-moe": qwen3(
        "qwen3_vl_moe",
        QWEN3_VL | EXPERTS | {"num_hidden_layers": 2, "moe_intermediate_size": 16},
        deepstack_visual_indexes=[1, 2],
    ),
    "tiny-qwen3-5-vl": qwen3("qwen3_5", QWEN3_5, deepstack_visual_indexes=[]),
    # Every expert is chosen. Among so many tokens some routing is a near tie, which 16 bits would tip, and
    # recurrent layers carry that to the answer. tiny-qwen3-5-moe tests this decoder's routing.
    "tiny-qwen3-5-moe-vl": qwen3(
        "qwen3_5_moe", QWEN3_5 | QWEN_EXPERTS | {"num_experts": 2}, depth=2, num_heads=1
    ),
    "tiny-gemma3-vl": gemma3(),
    # Like E2B: clipped layers, inputs for each layer, and causal pictures.
    "tiny-gemma4-vl": gemma4(
        LAYER_INPUTS | {"num_kv_shared_layers": 2, "pad_token_id": 1},
        **{"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 16},
        use_clipped_linears=True,
    ),
    # Like 31B: standardized features, and pictures that attend both ways.
    "tiny-gemma4-vl-bidirectional": gemma4(
        {
            "hidden_size_per_layer_input": 0,
            "num_kv_shared_layers": 2,
            "use_bidirectional_attention": "vision",
        },
        **{"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 12},
        pooling_kernel_size=2,
        standardize=True,
    ),
}


def chat_template(marker: str) -> str:
    return (
        "{% for m in messages %}{{ '<|im_start|>' + m.role + '\\n' }}"
        "{% if m.content is string %}{{ m.content }}{% else %}{% for c in m.content %}"
        f"{{{{ '{marker}' if c.type == 'image' else c.text }}}}"
        "{% endfor %}{% endif %}{{ '<|im_end|>\\n' }}{% endfor %}"
        "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
    )


def write_files(folder: Path, model: Seeing) -> None:
    write_byte_level(folder)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens(list(model.tokens.values()))
    tokenizer.save(str(folder / "tokenizer.json"), pretty=False)
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<|im_end|>"}
    settings_and_tokens = settings | {"pad_token": "<|endoftext|>", "extra_special_tokens": model.tokens}
    write_json(folder / "tokenizer_config.json", settings_and_tokens)
    (folder / "chat_template.jinja").write_text(chat_template(model.marker))
    write_json(folder / "config.json", model.config)
    write_json(folder / "generation_config.json", {"eos_token_id": 2})
    if model.config["model_type"] == "gemma4":
        write_json(folder / "processor_config.json", model.processor | {"image_processor": model.images})
    else:
        write_json(folder / "processor_config.json", model.processor)
        write_json(folder / "preprocessor_config.json", model.images)


def randomize_tower(network: torch.nn.Module) -> None:
    """Redraws what `randomize` leaves too weak or too strong for a picture's every detail to show."""
    for name, weight in [*network.named_parameters(), *network.named_buffers()]:
        if "language_model" in name or "lm_head" in name:
            continue
        if name.endswith(("_min", "_max")):
            weight.uniform_(1.2, 2.0).mul_(-1 if name.endswith("_min") else 1)
        elif name.endswith(("std_bias", "std_scale")):
            weight.normal_(1.0, 0.5)
        elif "pos_embed" in name or "position_embedding" in name:
            weight.normal_()
        elif "patch_embed" in name and weight.ndim > 1:
            weight.normal_(0.0, weight[0].numel() ** -0.5)
        elif name.endswith("weight") and weight.ndim == 1:
            gain = 0.4 if "k_norm" in name else 1.0
            weight.normal_(0.0 if "mm_soft_emb_norm" in name else gain, 0.3 * gain)


def write_weights(folder: Path, model: Seeing, seed: int) -> None:
    config = transformers.AutoConfig.from_pretrained(folder)
    network = transformers.AutoModelForImageTextToText.from_config(config, dtype=torch.float32)
    torch.manual_seed(seed)
    # As in the text checkpoints, recurrent layers add little, or they would magnify bfloat16's rounding.
    randomize(network, config.model_type, 0.2 if config.model_type.startswith("qwen3_5") else 0.5)
    randomize_tower(network)
    # Tests tell answers apart by their text, in which stray bytes would all look alike.
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    network.lm_head.weight[
        [token for token in range(VOCABULARY) if not tokenizer.decode([token]).isascii()]
    ] = 0
    weights = {}
    for name, weight in network.state_dict().items():
        if config.model_type == "qwen3_vl_moe" and ".experts." in name:
            # As published.
            weight = weight.transpose(1, 2)
        for new, old in model.renames.items():
            name = name.replace(new, old)
        if name != "lm_head.weight" or not config.tie_word_embeddings:
            weights[name] = weight.bfloat16().contiguous()
    save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})


def conversations(model: Seeing) -> list[list[Json]]:
    chats = [[turn("user", text("What is this?"), image(name))] for name in ("wide", "tall", "tiny")]
    first = turn("user", text("Compare"), image("tall"), text(" with the other one, "), image("wide"))
    later = [turn("assistant", text("Two shapes.")), turn("user", image("tall"), text("And this?"))]
    chats += [[first], [first, *later], [turn("user", text("Hello there!"))]]
    return chats + [[turn("user", image("broad", detail), text("Describe it."))] for detail in model.details]


def answer_routing(network: Any, inputs: Any, tokens: list[int]) -> list[float]:
    """The closest call of a router on the way to each token."""
    pictures = {key: inputs[key] for key in ("pixel_values", "image_grid_thw") if key in inputs}
    kinds = torch.nn.functional.pad(inputs["mm_token_type_ids"], (0, len(tokens) - 1))
    ids = inputs["input_ids"][0].tolist() + tokens[:-1]
    return routing_margins(network, ids, mm_token_type_ids=kinds, **pictures)[-len(tokens) :]


def record(name: str, model: Seeing) -> list[Json]:
    """The cases, or none if one has a close call or a special token."""
    network, processor = load(name, attn_implementation="eager")
    cases = []
    for messages in conversations(model):
        inputs = prepare(processor, messages, model.details)
        # Qwen remembers the last prompt's shift of positions.
        network.model.rope_deltas = None
        case: Json = {"model": name, "messages": messages, "max_tokens": NEW_TOKENS} | answer(
            network, processor, inputs
        )
        if min(case["margins"]) < MARGIN or not all(3 <= token < VOCABULARY for token in case["token_ids"]):
            return []
        if network.config.model_type == "qwen3_vl_moe":
            case["routing_margins"] = answer_routing(network, inputs, case["token_ids"])
            if min(case["routing_margins"]) < ROUTING_MARGIN:
                return []
        cases.append(case)
    return cases


def make(name: str, model: Seeing) -> None:
    folder = FIXTURES / name
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    write_files(folder, model)
    for seed in range(1000):
        write_weights(folder, model, seed)
        if cases := record(name, model):
            print(f"{name}: seed {seed}", json.dumps([case["prompt_tokens"] for case in cases]), flush=True)
            return write(PICTURES / f"{name}.jsonl", cases)
    raise AssertionError(f"every seed gives {name} a close call")


if __name__ == "__main__":
    quietly()
    for chosen in sys.argv[1:] or MODELS:
        make(chosen, MODELS[chosen])
