"""Writes a tiny random checkpoint for each family, with transformers' answers. Needs torch and transformers.

Name some checkpoints of tiny_configs.py to write only those.
"""

import json
import shutil
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from references import FIXTURES, Json, prompt_ids, record, write
from safetensors.torch import load_file, save_file
from tiny_configs import MODELS, Tiny
from tiny_tokenizers import VOCABULARY
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    PreTrainedTokenizerFast,
    logging,
)

MAX_TOKENS = 10
# A case is compared only up to its first closer call than this, so seeds that give one are passed over.
MARGIN = 0.03


def randomize(model: torch.nn.Module, model_type: str, output_gain: float = 1.0) -> None:
    """Keeps activations near 1 and logits near 2, where every detail of the arithmetic shows."""
    adds_one = model_type.startswith(("gemma3", "qwen3_5", "qwen3_next"))
    trained = ("layer_scalar", "e_score_correction_bias")
    buffers = [(name, buffer) for name, buffer in model.named_buffers() if name.endswith(trained)]
    for name, weight in [*model.named_parameters(), *buffers]:
        if name.endswith(("A_log", "dt_bias")):
            # The first head remembers for hundreds of tokens, and the last for one or two.
            slowest = -4.0 if name.endswith("A_log") else -2.5
            weight.normal_(0.0, 0.3).add_(torch.linspace(slowest, 0.5, len(weight)))
        elif name.endswith("bias"):
            weight.normal_(0.0, 0.1)
        elif name.endswith("sinks"):
            weight.normal_(2.0, 1.0)
        elif name.endswith("layer_scalar"):
            weight.uniform_(0.6, 0.9)
        elif name.endswith((".D", "scale", "linear_attn.norm.weight", "per_layer_projection_norm.weight")):
            weight.normal_(1.0, 0.3)
        elif model_type.startswith("gemma4") and "k_norm" in name:
            # Gemma 4 leaves the scaling of attention scores to this norm.
            weight.normal_(1.0, 0.3).mul_(len(weight) ** -0.5)
        elif "norm" in name:
            # Signs in the last norm keep tied embeddings from predicting the token just read.
            last = ".layers." not in name
            weight.normal_(0.0 if last else 1.0, 1.0 if last else 0.3).sub_(1.0 if adds_one else 0.0)
        else:
            gain = 2.0 if "embed_tokens" in name or "lm_head" in name else 1.0
            if any(part in name for part in (".o_proj", ".out_proj", ".down_proj", ".w2.")):
                gain = output_gain
            transposed = model_type == "gpt_oss" and ".experts." in name
            weight.normal_(0.0, gain * weight.shape[-2 if transposed else -1] ** -0.5)


def auto_model(tiny: Tiny) -> Any:
    return AutoModelForImageTextToText if "vision_config" in tiny.config else AutoModelForCausalLM


def save(folder: Path, tiny: Tiny, seed: int) -> None:
    config = json.dumps(tiny.config, indent=2) + "\n"
    (folder / "config.json").write_text(config)
    model = auto_model(tiny).from_config(AutoConfig.from_pretrained(folder), dtype=torch.float32)
    torch.manual_seed(seed)
    randomize(model, tiny.config["model_type"], tiny.output_gain)
    model.to(tiny.dtype).save_pretrained(folder, **tiny.save_options)
    if tiny.unused or tiny.float32:
        file = folder / "model.safetensors"
        tensors = {
            name: tensor.float() if name.endswith(tiny.float32) else tensor.clone()
            for name, tensor in load_file(file).items()
        }
        tensors |= {name: torch.randn(shape).to(tiny.dtype) for name, shape in tiny.unused.items()}
        save_file(tensors, file, {"format": "pt"})
    (folder / "config.json").write_text(config)
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": tiny.eos}) + "\n")


def load(folder: Path, tiny: Tiny) -> Any:
    model, report = auto_model(tiny).from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", output_loading_info=True
    )
    assert not report["missing_keys"] and set(report["unexpected_keys"]) <= set(tiny.unused), report
    return model


def routing_margins(model: Any, ids: list[int], **pictures: Any) -> list[float]:
    """At each position, the closest call of any router, between experts or between groups of them."""
    topk, margins = torch.topk, [torch.full([len(ids)], torch.inf)]

    def watched(scores: torch.Tensor, k: int, *args: Any, **options: Any) -> Any:
        # Scores with a third axis are being summed within groups, where a tie changes nothing.
        if scores.dim() == 2 and k < scores.shape[-1]:
            best = topk(scores, k + 1).values
            margins.append((best[..., -2] - best[..., -1]) / scores[scores.isfinite()].std())
        return topk(scores, k, *args, **options)

    with patch("torch.topk", watched), patch("torch.Tensor.topk", watched):
        model(input_ids=torch.tensor([ids]), use_cache=False, **pictures)
    return [round(margin, 5) for margin in torch.stack(margins).amin(0).tolist()]


def decisive(case: Json) -> bool:
    """Whether all of a case is compared: it runs to its end, on ordinary tokens, with no close call."""
    ordinary = all(3 <= token < VOCABULARY for token in case["token_ids"])
    return ordinary and min(case["margins"]) >= MARGIN and len(set(case["token_ids"])) > 4


def answers(name: str, tiny: Tiny, model: Any, tokenizer: Any) -> list[Json]:
    """The cases, or none if one has a close call."""
    cases = []
    for messages in tiny.conversations:
        # Most seeds fail on the prompt's routing, which takes one pass to see.
        if min(routing_margins(model, prompt_ids(tokenizer, messages))) < tiny.routing_margin:
            return []
    for messages in tiny.conversations:
        case = record(name, model, tokenizer, messages, MAX_TOKENS)
        margins = routing_margins(model, case["prompt_ids"] + case["token_ids"][:-1])
        if not decisive(case) or min(margins) < tiny.routing_margin:
            return []
        if min(margins) < torch.inf:
            case["routing_margins"] = margins[-len(case["token_ids"]) :]
        cases.append(case)
    return cases


def search(
    name: str, tiny: Tiny, folder: Path, convert: Callable[[Any], None] = lambda model: None
) -> list[Json]:
    """Leaves a checkpoint with no close call in `folder`. `convert` may change its weights in the model."""
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    tiny.tokenizer(folder)
    tokenizer = PreTrainedTokenizerFast.from_pretrained(folder)
    for seed in range(1000):
        save(folder, tiny, seed)
        convert(model := load(folder, tiny))
        if cases := answers(name, tiny, model, tokenizer):
            print(f"{name}: seed {seed}", flush=True)
            return cases
    raise AssertionError(f"every seed gives {name} a close call")


def quietly() -> None:
    torch.set_grad_enabled(False)
    torch.set_num_threads(1)
    logging.disable_progress_bar()
    logging.set_verbosity_error()


if __name__ == "__main__":
    quietly()
    for chosen in sys.argv[1:] or MODELS:
        write(FIXTURES / chosen / "reference.jsonl", search(chosen, MODELS[chosen], FIXTURES / chosen))
