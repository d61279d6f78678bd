"""Writes random bf16 weights in the shape of Qwen3.5-0.8B, to measure speed with.

Usage: python scripts/make_random_model.py FOLDER [--vision]

Needs torch and transformers. The tokenizer is SmolLM2's, so both models get prompts of the same length.
"""

import argparse
import json
import shutil
from pathlib import Path

import torch
from huggingface_hub import hf_hub_download
from make_tiny_models import randomize
from make_tower_models import QWEN_TOKENS, chat_template, randomize_tower
from make_vision_models import write_json
from references import Json
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

TOKENIZER = "HuggingFaceTB/SmolLM2-360M-Instruct"
VOCABULARY = 248320
CONFIG = {
    "model_type": "qwen3_5_text",
    "vocab_size": VOCABULARY,
    "hidden_size": 1024,
    "intermediate_size": 3584,
    "num_hidden_layers": 24,
    "full_attention_interval": 4,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 16,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_conv_kernel_dim": 4,
    "max_position_embeddings": 262144,
    "rope_parameters": {"rope_type": "default", "rope_theta": 10000000, "partial_rotary_factor": 0.25},
    "tie_word_embeddings": True,
    "eos_token_id": 2,
    "dtype": "bfloat16",
}
TOWER = {"depth": 12, "hidden_size": 768, "intermediate_size": 3072, "num_heads": 12, "out_hidden_size": 1024}
PROCESSOR = {
    "processor_class": "Qwen3VLProcessor",
    "image_processor_type": "Qwen2VLImageProcessor",
    "size": {"shortest_edge": 65536, "longest_edge": 16777216},
    "patch_size": 16,
    "image_mean": [0.5] * 3,
    "image_std": [0.5] * 3,
}


def write_tokenizer(folder: Path) -> None:
    """Fills the vocabulary with made-up words, so that every row of the output head can be sampled."""
    tokenizer = json.loads(Path(hf_hub_download(TOKENIZER, "tokenizer.json")).read_text())
    vocabulary = tokenizer["model"]["vocab"]
    vocabulary |= {f"Ġword{token}": token for token in range(len(vocabulary), VOCABULARY)}
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer, ensure_ascii=False))
    shutil.copyfile(hf_hub_download(TOKENIZER, "tokenizer_config.json"), folder / "tokenizer_config.json")


def add_vision(folder: Path) -> Json:
    """Turns the last words into the tokens of pictures, and gives the whole model's config."""
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    ids = {}
    for token, (name, content) in enumerate(QWEN_TOKENS.items(), VOCABULARY - len(QWEN_TOKENS)):
        tokenizer["model"]["vocab"][content] = tokenizer["model"]["vocab"].pop(f"Ġword{token}")
        tokenizer["added_tokens"].append(tokenizer["added_tokens"][0] | {"id": token, "content": content})
        ids[f"{name}_id"] = token
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer, ensure_ascii=False))
    write_json(
        folder / "tokenizer_config.json",
        {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<|im_end|>"},
    )
    (folder / "chat_template.jinja").write_text(chat_template("<|vision_start|><|image_pad|><|vision_end|>"))
    write_json(folder / "preprocessor_config.json", PROCESSOR)
    parts = {"text_config": CONFIG, "vision_config": TOWER}
    return {"model_type": "qwen3_5", "tie_word_embeddings": True} | parts | ids


def write_weights(folder: Path, config: Json) -> None:
    write_json(folder / "config.json", config)
    sees = "vision_config" in config
    auto = AutoModelForImageTextToText if sees else AutoModelForCausalLM
    with torch.device("meta"):
        model = auto.from_config(AutoConfig.from_pretrained(folder), dtype=torch.bfloat16)
    model.to_empty(device="cpu").tie_weights()
    torch.manual_seed(0)
    randomize(model, model.config.model_type)
    if sees:
        randomize_tower(model)
    model.save_pretrained(folder)
    write_json(folder / "config.json", config)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--vision", action="store_true", help="add the vision tower and its processor")
    args = parser.parse_args()
    folder = args.folder
    folder.mkdir(parents=True, exist_ok=True)
    torch.set_grad_enabled(False)
    write_tokenizer(folder)
    write_weights(folder, add_vision(folder) if args.vision else CONFIG)


if __name__ == "__main__":
    main()
