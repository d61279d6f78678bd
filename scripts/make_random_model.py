"""Writes random bf16 weights in the shape of Qwen3.5-0.8B's text part, to measure speed with.

Usage: python scripts/make_random_model.py FOLDER

Needs torch and transformers. The tokenizer is SmolLM2's, so both models get prompts of the same length.
"""

import argparse
import json
import shutil
from pathlib import Path

import torch
from huggingface_hub import hf_hub_download
from make_tiny_models import randomize
from transformers import AutoConfig, AutoModelForCausalLM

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


def write_tokenizer(folder: Path) -> None:
    """Fills the vocabulary with made-up words, so that every row of the output head can be sampled."""
    tokenizer = json.loads(Path(hf_hub_download(TOKENIZER, "tokenizer.json")).read_text())
    vocabulary = tokenizer["model"]["vocab"]
    vocabulary |= {f"Ġword{token}": token for token in range(len(vocabulary), VOCABULARY)}
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer, ensure_ascii=False))
    shutil.copyfile(hf_hub_download(TOKENIZER, "tokenizer_config.json"), folder / "tokenizer_config.json")


def write_weights(folder: Path) -> None:
    config = json.dumps(CONFIG, indent=2) + "\n"
    (folder / "config.json").write_text(config)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder), dtype=torch.bfloat16)
    model.to_empty(device="cpu").tie_weights()
    torch.manual_seed(0)
    randomize(model, model.config.model_type)
    model.save_pretrained(folder)
    (folder / "config.json").write_text(config)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    folder.mkdir(parents=True, exist_ok=True)
    torch.set_grad_enabled(False)
    write_tokenizer(folder)
    write_weights(folder)


if __name__ == "__main__":
    main()
