"""Writes tiny GGUF models with llama.cpp's own tools, and what transformers answers with their weights.

Usage: PYTHONPATH=LLAMA_CPP:LLAMA_CPP/gguf-py python scripts/make_gguf_models.py [NAME...]
Needs torch, torchvision, transformers, num2words, sentencepiece and llama-cpp-python.
"""

import json
import shutil
import sys
import tempfile
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any
from unittest.mock import patch

import gguf
import llama_cpp
import make_vision_models as vision
import numpy as np
import torch
from llama_cpp_tools import convert, quantize
from make_tiny_models import quietly, search
from references import FIXTURES, Json, write
from safetensors.torch import load_file, save_file
from tiny_configs import MODELS, Tiny
from tiny_tokenizers import write_byte_level, write_sentencepiece
from tokenizers import Tokenizer, normalizers

FOLDER = FIXTURES / "gguf"


@dataclass
class Model:
    architecture: str
    tiny: Tiny
    # A type of tensor, or a mix of them such as Q4_K_M.
    recipe: str | None = None
    options: Json = field(default_factory=dict)


def like(name: str, tokenizer: Any = write_byte_level, **fields: object) -> Tiny:
    """A tiny checkpoint, with other fields where GGUF cannot hold its own."""
    tiny = MODELS[f"tiny-{name}"]
    return replace(tiny, config=tiny.config | fields, tokenizer=tokenizer, unused={}, eos=2)


def write_gemma(folder: Path) -> None:
    """SentencePiece without the leading space."""
    write_sentencepiece(folder)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.normalizer = normalizers.Replace(" ", "▁")
    tokenizer.save(str(folder / "tokenizer.json"))


def write_phi(folder: Path) -> None:
    write_byte_level(folder)
    file = folder / "tokenizer_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"tokenizer_class": "GPT2Tokenizer"}))


LLAMA = "LlamaForCausalLM"
# K-quants need rows of 256. One layer keeps these small.
WIDE = like(
    "llama",
    hidden_size=256,
    intermediate_size=512,
    num_attention_heads=4,
    num_key_value_heads=1,
    num_hidden_layers=1,
)
DEEPSEEK_ROPE = MODELS["tiny-deepseek-v3"].config["rope_scaling"] | {"mscale": 0.7}
GEMMA4_TEXT = MODELS["tiny-gemma4"].config["text_config"]
MINISTRAL = MODELS["tiny-ministral3"]
WIDE_QWEN = {
    "hidden_size": 256,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "head_dim": 64,
    "num_key_value_heads": 1,
    "full_attention_interval": 2,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 64,
    "linear_value_head_dim": 64,
    "attention_bias": False,
    "tie_word_embeddings": True,
}

GGUF = {
    "llama3": Model(LLAMA, replace(like("llama3"), save_options={}), options={"kind": "MOSTLY_F16"}),
    "mixtral": Model("MixtralForCausalLM", like("mixtral", write_sentencepiece)),
    "qwen2": Model("Qwen2ForCausalLM", like("qwen2", use_sliding_window=False, sliding_window=None)),
    "qwen3": Model("Qwen3ForCausalLM", like("qwen3"), options={"kind": "ALL_F32", "split_max_tensors": 10}),
    "qwen3-moe": Model(
        "Qwen3MoeForCausalLM", like("qwen3-moe", mlp_only_layers=[], norm_topk_prob=True, num_hidden_layers=2)
    ),
    "qwen3-next": Model("Qwen3NextForCausalLM", like("qwen3-next", mlp_only_layers=[], num_hidden_layers=2)),
    "qwen3-5": Model("Qwen3_5ForCausalLM", like("qwen3-5-text", attention_bias=False)),
    "qwen3-5-moe": Model(
        "Qwen3_5MoeForCausalLM",
        like("qwen3-5-moe-text"),
        options={"fuse_gate_up_exps": True, "fuse_qkv": True},
    ),
    "gemma3": Model(
        "Gemma3ForCausalLM",
        like(
            "gemma3-text",
            query_pre_attn_scalar=16,
            head_dim=16,
            sliding_window_pattern=6,
            num_hidden_layers=6,
            intermediate_size=24,
        ),
    ),
    "gemma4": Model("Gemma4ForCausalLM", replace(like("gemma4", write_gemma), config=GEMMA4_TEXT)),
    "gemma4-moe": Model("Gemma4ForCausalLM", like("gemma4-text", write_gemma)),
    "phi3": Model("Phi3ForCausalLM", like("phi3", write_phi)),
    "granite": Model("GraniteForCausalLM", like("granite"), options={"fuse_qkv": True}),
    "granite-moe": Model("GraniteMoeForCausalLM", like("granite-moe")),
    "granite-hybrid": Model(
        "GraniteMoeHybridForCausalLM",
        like("granite-hybrid", mamba_n_groups=2, mamba_d_conv=4, mamba_expand=4, mamba_d_head=32),
    ),
    "gpt-oss": Model("GptOssForCausalLM", like("gpt-oss", swiglu_limit=7.0, num_local_experts=4)),
    "lfm2": Model("Lfm2ForCausalLM", like("lfm2")),
    "smollm3": Model("SmolLM3ForCausalLM", like("smollm3")),
    "ministral3": Model("Ministral3ForCausalLM", replace(MINISTRAL, config=MINISTRAL.config["text_config"])),
    "deepseek-v3": Model(
        "DeepseekV3ForCausalLM", like("deepseek-v3", rope_scaling=DEEPSEEK_ROPE, num_hidden_layers=2)
    ),
    "glm4-moe-lite": Model(
        "DeepseekV3ForCausalLM", like("glm4-moe-lite", num_hidden_layers=2, q_lora_rank=None)
    ),
    **{
        kind: Model(LLAMA, like("llama"), kind) for kind in ("Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "IQ4_NL")
    },
    **{kind: Model(LLAMA, WIDE, kind) for kind in ("Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "IQ4_XS")},
    "Q4_K_M": Model("Qwen3_5ForCausalLM", like("qwen3-5-text", **WIDE_QWEN), "Q4_K_M"),
    "MXFP4": Model(
        "GptOssForCausalLM",
        like("gpt-oss", swiglu_limit=7.0, hidden_size=64, intermediate_size=96),
        "MXFP4_MOE",
    ),
}


def tensors_of(file: Path) -> dict[str, Any]:
    return {tensor.name: tensor for tensor in gguf.GGUFReader(file).tensors}


def dequantize_into(folder: Path, model: Model, quantized: Path) -> None:
    """Puts a GGUF's values in the checkpoint. Converting each weight's number shows where it went."""
    weights = {name: tensor.float() for name, tensor in load_file(folder / "model.safetensors").items()}
    values = torch.cat([tensor.flatten() for tensor in weights.values()])
    sizes = [tensor.numel() for tensor in weights.values()]

    def save(flat: torch.Tensor) -> None:
        parts = zip(weights.items(), flat.split(sizes), strict=True)
        shaped = {name: part.reshape(tensor.shape).clone() for (name, tensor), part in parts}
        save_file(shaped, folder / "model.safetensors", {"format": "pt"})

    save(torch.arange(len(values), dtype=torch.float32))
    convert(folder, model.architecture, folder / "places.gguf", "ALL_F32")
    places = tensors_of(folder / "places.gguf")
    for name, tensor in tensors_of(quantized).items():
        if tensor.tensor_type != gguf.GGMLQuantizationType.F32:
            numbers = gguf.dequantize(tensor.data, tensor.tensor_type)
            values[torch.tensor(places[name].data).long().flatten()] = torch.tensor(numbers).flatten()
    save(values)


def add_errors(file: Path, cases: list[Json]) -> None:
    """How far llama.cpp's logprobs of each prompt are from the reference, on average and at most."""
    for case in cases:
        peer = llama_cpp.Llama(str(file), n_ctx=256, logits_all=True, verbose=False)
        peer.eval(ids := case["prompt_ids"])
        logprobs = torch.tensor(peer.scores[: len(ids) - 1]).log_softmax(-1)[range(len(ids) - 1), ids[1:]]
        errors = (logprobs - torch.tensor(case["prompt_logprobs"])).abs()
        case["llama_cpp_errors"] = [round(float(errors.mean()), 5), round(float(errors.max()), 5)]


def make(name: str, model: Model, folder: Path) -> None:
    target = FOLDER / f"{name}.gguf"

    def quantize_in(loaded: Any) -> None:
        if model.recipe:
            convert(folder, model.architecture, folder / "floats.gguf", "ALL_F32")
            quantize(folder / "floats.gguf", target, model.recipe)
            dequantize_into(folder, model, target)
            loaded.load_state_dict(type(loaded).from_pretrained(folder, dtype=torch.float32).state_dict())

    parts = "-00001-of-00003" if "split_max_tensors" in model.options else ""
    cases = search(f"gguf/{name}{parts}.gguf", model.tiny, folder, quantize_in)
    if model.recipe:
        add_errors(target, cases)
    else:
        convert(folder, model.architecture, target, **model.options)
    write(FOLDER / f"{name}.jsonl", cases)


def vision_tokenizer(folder: Path, extra: list[str], adds_bos: bool) -> Tokenizer:
    write_sentencepiece(folder)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens(["<image>", *extra])
    tokenizer.post_processor = tokenizer.post_processor if adds_bos else None
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>", "eos_token": "</s>"}
    vision.write_json(
        folder / "tokenizer_config.json", settings | {"pad_token": "<unk>", "add_bos_token": adds_bos}
    )
    return tokenizer


def write_llava_tower(weights: dict[str, torch.Tensor], config: Json, target: Path) -> None:
    """As llama.cpp's older script does, which takes only whole published checkpoints."""
    tower, writer = config["vision_config"], gguf.GGUFWriter(target, "clip")
    layers = tower["num_hidden_layers"] - 1
    writer.add_string("clip.projector_type", "mlp")
    writer.add_bool("clip.use_gelu", False)
    sizes = {"image_size": tower["image_size"], "patch_size": tower["patch_size"], "block_count": layers}
    sizes |= {"embedding_length": tower["hidden_size"], "attention.head_count": tower["num_attention_heads"]}
    for key, size in sizes.items():
        writer.add_uint32(f"clip.vision.{key}", size)
    writer.add_float32("clip.vision.attention.layer_norm_epsilon", 1e-5)
    writer.add_array("clip.vision.image_grid_pinpoints", np.ravel(config["image_grid_pinpoints"]).tolist())
    names = "model.vision_tower=v encoder.layers=blk embeddings.= self_attn.=attn_ _proj.=."
    names += " layer_norm=ln layrnorm=ln"
    names += " mlp.fc1=ffn_down mlp.fc2=ffn_up embedding=embd model.multi_modal_projector.linear_1=mm.0"
    names += " model.multi_modal_projector.linear_2=mm.2"
    for name, tensor in weights.items():
        for old, new in (pair.split("=") for pair in names.split()):
            name = name.replace(old, new)
        if not any(
            part in name for part in ("language_model", "lm_head", f"blk.{layers}.", "post_layernorm")
        ):
            writer.add_tensor(name, tensor.float().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()


def make_vision(name: str, scratch: Path) -> None:
    """Each gets a folder, since a model finds its tower beside it."""
    source, folder, make_all = f"tiny-{name}", FOLDER / name, vision.make

    def make_one(made: str, *arguments: Any, **options: Any) -> None:
        if made == source:
            make_all(made, *arguments, **options)

    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    shutil.copytree(vision.PICTURES, scratch / "pictures")
    with patch.multiple(
        vision,
        FIXTURES=scratch,
        PICTURES=scratch / "pictures",
        save_tokenizer=vision_tokenizer,
        make=make_one,
    ):
        vision.make_idefics()
        vision.make_llava()
    made = scratch / source
    config, weights = json.loads((made / "config.json").read_text()), load_file(made / "model.safetensors")
    if name == "idefics3":
        file = made / "preprocessor_config.json"
        vision.write_json(
            file, json.loads(file.read_text()) | {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
        )
        convert(made, "Idefics3ForConditionalGeneration", folder / "mmproj.gguf", tower=True)
    else:
        write_llava_tower(weights, config, folder / "mmproj.gguf")
    decoder = {
        key.replace("language_model.", "").replace("text_model.", ""): tensor
        for key, tensor in weights.items()
        if "language_model" in key or "text_model" in key or "lm_head" in key
    }
    save_file(decoder, made / "model.safetensors", {"format": "pt"})
    vision.write_json(made / "config.json", config["text_config"])
    convert(made, LLAMA, folder / "model.gguf")
    cases = (scratch / "pictures" / f"{source}.jsonl").read_text()
    cases = cases.replace(source, f"gguf/{name}/model.gguf").replace('"url": "', '"url": "../pictures/')
    (FOLDER / f"{name}.jsonl").write_text(cases)


if __name__ == "__main__":
    quietly()
    FOLDER.mkdir(exist_ok=True)
    for chosen in sys.argv[1:] or [*GGUF, "idefics3", "llava-llama"]:
        with tempfile.TemporaryDirectory() as scratch:
            if chosen in GGUF:
                make(chosen, GGUF[chosen], Path(scratch) / "model")
            else:
                make_vision(chosen, Path(scratch))
