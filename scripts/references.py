"""Records what transformers answers, greedily and in float32, as the cases that the tests compare with."""

import json
import re
from pathlib import Path
from typing import Any

import torch

FIXTURES = Path(__file__).resolve().parent.parent / "integration-tests" / "fixtures"

Json = dict[str, Any]


def user(text: str) -> Json:
    return {"role": "user", "content": text}


def text_of(tokenizer: Any, ids: list[int]) -> str:
    """As the tokenizer decodes, but for one thing that no stream can do: where a run of byte-fallback
    tokens has a stray byte, it blanks the whole run, with the whole characters that came before."""
    # An id that only pads the vocabulary has no piece.
    pieces: list[str] = list(filter(None, tokenizer.convert_ids_to_tokens(ids, skip_special_tokens=True)))
    fallbacks = [re.fullmatch("<0x(..)>", piece) for piece in pieces]
    text: str = tokenizer.decode(ids, skip_special_tokens=True)
    if "\N{REPLACEMENT CHARACTER}" not in text or not any(fallbacks):
        return text
    parts = (
        bytes.fromhex(fallback[1]) if fallback else piece.replace("▁", " ").encode()
        for piece, fallback in zip(pieces, fallbacks, strict=True)
    )
    return b"".join(parts).decode(errors="replace").removeprefix(" ")


def prompt_ids(tokenizer: Any, messages: list[Json]) -> list[int]:
    rendered = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    return list(tokenizer(rendered, add_special_tokens=False).input_ids)


def record(name: str, model: Any, tokenizer: Any, messages: list[Json], max_tokens: int) -> Json:
    """One case. Each step runs the whole sequence, so that no cache of transformers' plays a part."""
    prompt = prompt_ids(tokenizer, messages)
    ends = torch.tensor(model.generation_config.eos_token_id).flatten().tolist()

    def logprobs_after(ids: list[int]) -> torch.Tensor:
        with torch.no_grad():
            logits: torch.Tensor = model(input_ids=torch.tensor([ids]), use_cache=False).logits[0]
        return logits.log_softmax(-1)

    scores = logprobs_after(prompt)
    ids: list[int] = []
    logprobs, margins = [], []
    while len(ids) < max_tokens and not (ids and ids[-1] in ends):
        best = logprobs_after(prompt + ids)[-1].topk(2)
        ids.append(int(best.indices[0]))
        logprobs.append(round(float(best.values[0]), 5))
        margins.append(round(float(best.values[0] - best.values[1]), 5))
    return {
        "model": name,
        "messages": messages,
        "max_tokens": max_tokens,
        "prompt_tokens": len(prompt),
        "token_ids": ids,
        "text": text_of(tokenizer, ids),
        "logprobs": logprobs,
        "margins": margins,
        "prompt_ids": prompt,
        "prompt_logprobs": [round(float(scores[at, token]), 4) for at, token in enumerate(prompt[1:])],
    }


def write(path: Path, cases: list[Json]) -> None:
    path.write_text("".join(json.dumps(case, ensure_ascii=False) + "\n" for case in cases))
