"""Writes a tiny checkpoint in each quantized form of safetensors, and what transformers answers with it.

Usage: python scripts/make_quantized_models.py [NAME...]
Needs torch, transformers and compressed-tensors.

compressed-tensors writes and reads its own formats, and transformers reads MXFP4. The libraries of AWQ,
GPTQ and FP8 need a GPU, so those are packed here.
"""

import json
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme
from compressed_tensors.quantization.utils import calculate_qparams
from make_tiny_models import quietly, search
from references import FIXTURES, Json, write
from safetensors.torch import load_file, save_file
from tiny_configs import MODELS, Tiny
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

Tensors = dict[str, torch.Tensor]
# From a weight's name and values: what is stored in its place, by the ending that replaces `weight`, and the
# values that this stands for.
Packer = Callable[[str, torch.Tensor], tuple[Tensors, torch.Tensor]]


def words(codes: torch.Tensor, bits: int) -> torch.Tensor:
    """Each row as a stream of bits, in int32."""
    stream = (codes.long()[..., None] >> torch.arange(bits) & 1).reshape(len(codes), -1, 32)
    return (stream << torch.arange(32)).sum(-1).to(torch.int32)


def in_groups(weight: torch.Tensor, bits: int, groups: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """Codes, scales and zero points for columns in `groups`, and the values that they give."""
    parts = [weight[:, groups == group] for group in range(int(groups.max()) + 1)]
    least = torch.stack([part.amin(1) for part in parts], 1)
    scales = ((torch.stack([part.amax(1) for part in parts], 1) - least) / (2**bits - 1)).half()
    zeros = (-least / scales).round().clamp(1, 2**bits - 1)
    codes = (weight / scales[:, groups] + zeros[:, groups]).round().clamp(0, 2**bits - 1)
    return codes, scales, zeros, (codes - zeros[:, groups]) * scales[:, groups].float()


def awq(name: str, weight: torch.Tensor) -> tuple[Tensors, torch.Tensor]:
    codes, scales, zeros, values = in_groups(weight, 4, torch.arange(weight.shape[1]) // 32)

    def packed(numbers: torch.Tensor) -> torch.Tensor:
        return words(numbers.T.reshape(numbers.shape[1], -1, 8)[..., [0, 2, 4, 6, 1, 3, 5, 7]].flatten(1), 4)

    return {"qweight": packed(codes), "qzeros": packed(zeros), "scales": scales.T}, values


def gptq(name: str, weight: torch.Tensor, mixed: bool) -> tuple[Tensors, torch.Tensor]:
    """With act-order, or else in the second version with layers that differ in bits and groups."""
    inputs, is_mlp = weight.shape[1], ".mlp." in name
    bits = (3 if is_mlp else 8) if mixed else 4
    groups = torch.arange(inputs) // (64 if is_mlp else inputs) if mixed else torch.randperm(inputs) // 32
    codes, scales, zeros, values = in_groups(weight, bits, groups)
    stored = {
        "qweight": words(codes, bits).T,
        "qzeros": words(zeros.T - int(not mixed), bits),
        "scales": scales.T,
    }
    return stored | {"g_idx": groups.int(), "bias": torch.zeros(len(weight)).half()}, values


def fp8(name: str, weight: torch.Tensor, block: int | None) -> tuple[Tensors, torch.Tensor]:
    rows, columns = (torch.arange(size) // (block or size) for size in weight.shape[-2:])
    sizes = torch.rand(*weight.shape[:-2], int(rows[-1]) + 1, int(columns[-1]) + 1)
    scales = (1 + 3 * sizes) * weight.abs().max() / 448
    each = scales[..., rows, :][..., columns]
    codes = (weight / each).to(torch.float8_e4m3fn)
    extra = (
        {"weight_scale_inv": scales}
        if block
        else {"weight_scale": scales.squeeze(), "input_scale": torch.ones(())}
    )
    return {"weight": codes} | extra, codes.float() * each


def mxfp4(name: str, weight: torch.Tensor) -> tuple[Tensors, torch.Tensor]:
    experts, inputs, outputs = weight.shape
    blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
    scales = torch.randint(121, 124, blocks.shape[:-1], dtype=torch.uint8)
    values = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    return {"weight_blocks": blocks, "weight_scales": scales}, values


def compressed(name: str, weight: torch.Tensor, form: str, settings: Json) -> tuple[Tensors, torch.Tensor]:
    arguments = QuantizationArgs(**settings)
    scheme = QuantizationScheme(targets=["Linear"], weights=arguments)
    groups = weight.reshape(len(weight), -1, arguments.group_size or weight.shape[1])
    scales, zeros = calculate_qparams(groups.amin(-1), groups.amax(-1), arguments)
    compressor = BaseCompressor.get_value_from_registry(form)
    state = {"weight": weight, "weight_scale": scales.bfloat16().float(), "weight_zero_point": zeros}
    stored = compressor.compress(state, scheme)
    values = compressor.decompress(stored, scheme)["weight"].float()
    if stored["weight_scale"].is_floating_point():
        stored["weight_scale"] = stored["weight_scale"].bfloat16()
    return stored, values


@dataclass
class Model:
    tiny: Tiny
    pack: Packer
    settings: Json
    # Parts of the names of matrices that stay as they are.
    kept: tuple[str, ...] = ()


def like(name: str, **fields: object) -> Tiny:
    tiny = MODELS[f"tiny-{name}"]
    return replace(tiny, config=tiny.config | fields, unused={}, routing_margin=0.002)


def of_compressed(form: str, **weights: object) -> Model:
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    settings = {"quant_method": "compressed-tensors", "format": form, "config_groups": groups}
    return Model(LLAMA, partial(compressed, form=form, settings=weights), settings)


LLAMA = like("llama")
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "gemm", "zero_point": True}
BLOCKS = {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [32, 32]}
GROUPS = {"strategy": "group", "group_size": 32}

QUANTIZED = {
    "awq": Model(like("qwen2", hidden_size=64, intermediate_size=96), awq, AWQ, ("0.self_attn.k_proj",)),
    "awq-moe": Model(
        like("qwen3-moe", hidden_size=64, moe_intermediate_size=64, num_hidden_layers=1), awq, AWQ
    ),
    "gptq": Model(
        LLAMA,
        partial(gptq, mixed=False),
        {"quant_method": "gptq", "bits": 4, "group_size": 32, "desc_act": True},
    ),
    "gptq-v2": Model(
        like("llama", num_key_value_heads=2),
        partial(gptq, mixed=True),
        {"quant_method": "gptq", "bits": 3, "group_size": 64, "checkpoint_format": "gptq_v2"}
        | {"dynamic": {r"+:.*self_attn.*": {"bits": 8, "group_size": -1}}},
    ),
    "w4a16": of_compressed("pack-quantized", num_bits=4, strategy="group", group_size=16),
    "w4a16-asymmetric": of_compressed("pack-quantized", num_bits=4, symmetric=False, **GROUPS),
    "w8a16": of_compressed("pack-quantized", num_bits=8, **GROUPS),
    "w8a8": of_compressed("int-quantized", num_bits=8, strategy="channel"),
    "fp8-channel": of_compressed("float-quantized", num_bits=8, type="float", strategy="channel"),
    "fp8-tensor": Model(like("phi3"), partial(fp8, block=None), {"quant_method": "fp8"}),
    "fp8-block": Model(like("deepseek-v3", num_hidden_layers=2), partial(fp8, block=32), BLOCKS),
    "fp8-stacked": Model(like("qwen3-moe-stacked", attention_bias=False), partial(fp8, block=32), BLOCKS),
    "mxfp4": Model(
        like("gpt-oss", hidden_size=64, intermediate_size=96),
        mxfp4,
        {"quant_method": "mxfp4"},
        ("self_attn",),
    ),
}


def make(name: str, model: Model) -> None:
    folder = FIXTURES / "quantized" / name
    stored: dict[str, torch.Tensor] = {}
    file = folder / "model.safetensors"

    def quantize_in(loaded: Any) -> None:
        stored.clear()
        weights = {key: tensor.clone() for key, tensor in load_file(file).items()}
        for key, tensor in weights.items():
            is_matrix = key.endswith(("proj.weight", "_proj", "_mqa.weight"))
            if is_matrix and not any(part in key for part in model.kept):
                parts, weights[key] = model.pack(key, tensor.float())
                # A stack of experts has no `.weight` at its end.
                stem = key.removesuffix("weight")
                stored.update(
                    {
                        stem + (end if stem != key else end.removeprefix("weight")): part
                        for end, part in parts.items()
                    }
                )
            else:
                stored[key] = tensor
        save_file(
            {key: tensor.float().contiguous() for key, tensor in weights.items()}, file, {"format": "pt"}
        )
        loaded.load_state_dict(type(loaded).from_pretrained(folder, dtype=torch.float32).state_dict())

    write(folder / "reference.jsonl", search(f"quantized/{name}", model.tiny, folder, quantize_in))
    save_file({key: tensor.contiguous() for key, tensor in stored.items()}, file, {"format": "pt"})
    config = model.tiny.config | {"quantization_config": model.settings}
    (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")


if __name__ == "__main__":
    quietly()
    for chosen in sys.argv[1:] or QUANTIZED:
        make(chosen, QUANTIZED[chosen])
