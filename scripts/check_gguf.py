"""Writes SmolLM2 as a 16-bit GGUF, and checks that a corpus of conversations gets the original's prompt ids.

Usage: python scripts/check_gguf.py BINARY CORPUS_FOLDER GGUF_FILE

llama.cpp's converter needs torch, so the file is written with its `gguf` package alone.
"""

import json
import subprocess
import sys
from pathlib import Path

import gguf
import numpy as np

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def add_tokenizer(writer: gguf.GGUFWriter, folder: Path) -> None:
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    ids = tokenizer["model"]["vocab"]
    special = {token["content"] for token in tokenizer["added_tokens"] if token["special"]}
    tokens = sorted(ids, key=ids.get)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types(
        [gguf.TokenType.CONTROL if token in special else gguf.TokenType.NORMAL for token in tokens]
    )
    gguf.SpecialVocab(folder, load_merges=True).add_to_gguf(writer, quiet=True)


def convert(folder: Path, target: str) -> None:
    config, writer = json.loads((folder / "config.json").read_text()), gguf.GGUFWriter(target, "llama")
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    add_tokenizer(writer, folder)

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    stored = (folder / "model.safetensors").read_bytes()
    start = 8 + int.from_bytes(stored[:8], "little")
    half_head = config["hidden_size"] // config["num_attention_heads"] // 2
    for name, entry in json.loads(stored[8:start]).items():
        if name != "__metadata__":
            first, end = entry["data_offsets"]
            tensor = np.frombuffer(stored[start + first : start + end], np.uint16).reshape(entry["shape"])
            if ".q_proj" in name or ".k_proj" in name:
                tensor = (
                    tensor.reshape(-1, 2, half_head, tensor.shape[1]).swapaxes(1, 2).reshape(tensor.shape)
                )
            own = names.get_name(name, try_suffixes=(".weight",))
            writer.add_tensor(own, tensor.view(np.uint8), raw_dtype=gguf.GGMLQuantizationType.BF16)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def main(binary: str, corpus: str, target: str) -> int:
    folder = subprocess.check_output([binary, "download", "--model-id", MODEL], text=True).strip()
    convert(Path(folder), target)
    conversations = json.loads((Path(corpus) / "conversations.json").read_text())
    rendered = 0
    for name, request in conversations.items():
        request["chat_template_kwargs"] = request.pop("kwargs", None)
        commands = ([binary, "render", "--token-ids", "--model-id", model] for model in (folder, target))
        body = json.dumps(request).encode()
        original, ours = (
            subprocess.run(command, input=body, capture_output=True, check=False) for command in commands
        )
        if (original.returncode, original.stdout) != (ours.returncode, ours.stdout):
            print(f"FAILED {name}: {original} != {ours}")
            return 1
        rendered += original.returncode == 0
    refused = len(conversations) - rendered
    print(f"{rendered} conversations give the same ids from the GGUF, and {refused} are refused by both")
    return 0 if rendered else 1


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
