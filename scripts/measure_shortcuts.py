"""Measures what a draft model and cached scores save, on running servers.

Usage: python scripts/measure_shortcuts.py chat|scoring URL ... [--rounds N]

`chat` sends ordinary greedy chats to each server in turn. It gives their output tokens/s, prompts included,
and fails if two servers answer differently. `scoring` sends a new context with one ending, and another with
four, as evaluation harnesses do.
"""

import argparse
import json
import random
import statistics
import time
import urllib.request
from typing import Any

QUESTIONS = [
    "Explain how a refrigerator keeps food cold.",
    "Write a short email that asks my landlord to repair a leaking tap.",
    "What should I pack for three days of hiking in autumn?",
    "Write a Python function that tells whether a word is a palindrome, and explain it.",
    "Why did the Western Roman Empire fall?",
    "Tell me a story about a lighthouse keeper.",
]
ANSWER_TOKENS = 96
ENDING_TOKENS = 8
# The best and the worst place for a context to end in a block, and a short one.
CONTEXTS = [520, 543, 200]


def post(url: str, body: dict[str, Any]) -> tuple[Any, float]:
    """The answer, and the seconds that it took."""
    body |= {"temperature": 0, "cache_salt": str(random.random())}
    start = time.perf_counter()
    with urllib.request.urlopen(url, json.dumps(body).encode()) as reply:
        return json.load(reply), time.perf_counter() - start


def chat(urls: list[str], rounds: int) -> None:
    totals = dict.fromkeys(urls, 0.0)
    tokens = 0
    for question in QUESTIONS * rounds:
        body = {
            "messages": [{"role": "user", "content": question}],
            "max_tokens": ANSWER_TOKENS,
            "logprobs": True,
        }
        answers, times = zip(*(post(f"{url}/v1/chat/completions", body) for url in urls), strict=True)
        if any(answer["choices"] != answers[0]["choices"] for answer in answers):
            raise SystemExit(f"The answers differ: {question}")
        tokens += answers[0]["usage"]["completion_tokens"]
        for url, seconds in zip(urls, times, strict=True):
            totals[url] += seconds
        print(*(f"{times[0] / seconds:.2f}" for seconds in times[1:]), question, flush=True)
    for url, seconds in totals.items():
        print(f"{url}: {tokens / seconds:.2f} tokens/s, {totals[urls[0]] / seconds:.2f} times the first")


def ids(count: int) -> list[int]:
    return [random.randrange(1000, 30000) for _ in range(count)]


def score(url: str, length: int, endings: int) -> float:
    context = ids(length)
    prompts = [context + ids(ENDING_TOKENS) for _ in range(endings)]
    return post(f"{url}/v1/completions", {"prompt": prompts, "max_tokens": 0, "echo": True, "logprobs": 1})[1]


def scoring(urls: list[str], rounds: int) -> None:
    for url in urls:
        for length in CONTEXTS:
            ratio = statistics.median(score(url, length, 4) / score(url, length, 1) for _ in range(rounds))
            print(f"{url}: after {length} tokens, four endings cost {ratio:.2f} times one")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("workload", choices=["chat", "scoring"])
    parser.add_argument("urls", nargs="+")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    (chat if args.workload == "chat" else scoring)(args.urls, args.rounds)
