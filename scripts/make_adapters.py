"""Writes random LoRA adapters for the tiny checkpoints, with PEFT's answers.

Needs torch, transformers and peft. Name some adapters to write only those.
"""

import json
import shutil
import sys
from itertools import product
from pathlib import Path
from typing import Any

import make_vision_models as vision
import torch
from make_tiny_models import answers, load, quietly
from peft import LoraConfig, PeftModel, get_peft_model
from references import FIXTURES, Json, write
from safetensors.torch import load_file, save_file
from tiny_configs import MODELS
from transformers import PreTrainedTokenizerFast

EVERY_LAYER: Json = {"r": 4, "lora_alpha": 8, "target_modules": "all-linear"}
STACKS: Json = {"r": 2, "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
# Each one's base model, and its settings.
ADAPTERS: dict[str, tuple[str, Json]] = {
    "llama-attention": ("tiny-llama", {"r": 16, "lora_alpha": 32, "target_modules": ["q_proj", "v_proj"]}),
    "llama-patterns": (
        "tiny-llama",
        EVERY_LAYER
        | {
            "use_rslora": True,
            "rank_pattern": {"k_proj": 19, r"^model\.layers\.1\.mlp\.up_proj": 1},
            "alpha_pattern": {"layers.0.self_attn.o_proj": 3, "down_proj": 20},
        },
    ),
    "llama-head": (
        "tiny-llama",
        {"r": 3, "target_modules": ["lm_head", "down_proj"], "layers_to_transform": [1]},
    ),
    "llama3": ("tiny-llama3", EVERY_LAYER),
    "mixtral": ("tiny-mixtral", EVERY_LAYER | {"r": 2}),
    "mixtral-apart": ("tiny-mixtral", {"r": 2, "target_modules": ["w1", "w2", "w3"]}),
    "phi3": ("tiny-phi3", EVERY_LAYER),
    "gemma4-text": ("tiny-gemma4-text", EVERY_LAYER),
    "qwen3-next": ("tiny-qwen3-next", EVERY_LAYER | {"r": 2}),
    "granite-hybrid-dense": (
        "tiny-granite-hybrid-dense",
        {"r": 4, "target_modules": ["in_proj", "input_linear"]},
    ),
    "deepseek-v3": ("tiny-deepseek-v3", EVERY_LAYER | {"r": 2}),
    "gpt-oss": ("tiny-gpt-oss", STACKS | {"target_modules": ["k_proj"]}),
    "smolvlm": ("tiny-smolvlm", EVERY_LAYER),
}


def save(folder: Path, base: Any, name: str, settings: Json, seed: int) -> None:
    """Each update is about a third as large as its layer's own result."""
    shutil.rmtree(folder, ignore_errors=True)
    torch.manual_seed(seed)
    model = get_peft_model(base, LoraConfig(**settings))
    for layer in model.modules():
        if "default" in getattr(layer, "lora_A", {}):
            down, up = layer.lora_A["default"].weight, layer.lora_B["default"].weight
            down.normal_(0.0, down.shape[1] ** -0.5)
            up.normal_(0.0, 0.3 * layer.r["default"] ** -0.5 / layer.scaling["default"])
    model.save_pretrained(folder, save_embedding_layers=False)
    (folder / "README.md").unlink()
    file = folder / "adapter_config.json"
    config = json.loads(file.read_text()) | {"base_model_name_or_path": name}
    for listed in ("target_modules", "target_parameters"):
        config[listed] = config[listed] and sorted(config[listed])
    if folder.name.endswith("-apart"):
        unstack(folder / "adapter_model.safetensors", settings["r"])
        config |= settings | {
            "target_parameters": None,
            "rank_pattern": {},
            "alpha_pattern": {},
            "peft_version": "0.17.0",
        }
    file.write_text(json.dumps(config, indent=2) + "\n")


def unstack(file: Path, rank: int) -> None:
    """Under transformers 4, each expert had linear layers of its own."""
    tensors = {}
    for name, down in load_file(file).items():
        path, _, rest = name.partition(".mlp.experts.")
        if rest == "lora_A.weight":
            width, hidden = down.shape[1], len(load_file(file)[name.replace("lora_A", "lora_B")])
            shapes = {"w1": (width, hidden), "w3": (width, hidden), "w2": (hidden, width)}
            for expert, (layer, (outputs, inputs)) in product(range(len(down) // rank), shapes.items()):
                module = f"{path}.block_sparse_moe.experts.{expert}.{layer}"
                tensors[f"{module}.lora_A.weight"] = torch.randn(rank, inputs) * inputs**-0.5
                tensors[f"{module}.lora_B.weight"] = torch.randn(outputs, rank) / 20
    save_file(tensors, file, {"format": "pt"})


def text_cases(folder: Path, name: str, settings: Json) -> list[Json]:
    base, tiny = FIXTURES / name, MODELS[name]
    tokenizer = PreTrainedTokenizerFast.from_pretrained(base)
    for seed in range(1000):
        save(folder, load(base, tiny), name, settings, seed)
        if cases := answers(name, tiny, PeftModel.from_pretrained(load(base, tiny), folder), tokenizer):
            return cases
    raise AssertionError(f"every seed gives {folder.name} a close call")


def picture_cases(folder: Path, name: str, settings: Json) -> list[Json]:
    save(folder, vision.load(name)[0], name, settings, 0)
    base, processor = vision.load(name)
    model, messages = PeftModel.from_pretrained(base, folder), vision.conversations(False)[0]
    answer = vision.answer(model, processor, vision.prepare(processor, messages, {}))
    for chunk in (chunk for message in messages for chunk in message["content"] if "image_url" in chunk):
        chunk["image_url"]["url"] = f"../../pictures/{chunk['image_url']['url']}"
    return [{"model": name, "messages": messages, "max_tokens": vision.NEW_TOKENS} | answer]


if __name__ == "__main__":
    quietly()
    for chosen in sys.argv[1:] or ADAPTERS:
        own, (base_name, own_settings) = FIXTURES / "adapters" / chosen, ADAPTERS[chosen]
        cases_of = text_cases if base_name in MODELS else picture_cases
        write(own / "reference.jsonl", cases_of(own, base_name, own_settings))
