"""Times a running server's embeddings against sentence-transformers, and a chat stream beside them.

Usage: python scripts/measure_retrieval.py URL MODEL [--rounds N] [--stream]

The 1,000 texts have from 3 to 180 words, with a median of about 40. Rounds alternate between the two.
"""

import argparse
import itertools
import json
import random
import statistics
import threading
import time
import urllib.request
from collections.abc import Callable
from typing import Any

from references import FIXTURES
from sentence_transformers import SentenceTransformer

TEXTS = 1000


def make_texts() -> list[str]:
    files = [FIXTURES / "divergence" / f"{name}.txt" for name in ("article", "dialogue", "story")]
    words, draws = " ".join(file.read_text() for file in files).split(), random.Random(0)
    lengths = [min(180, 3 + int(draws.lognormvariate(3.7, 0.9))) for _ in range(TEXTS)]
    starts = [draws.randrange(len(words) - length) for length in lengths]
    return [" ".join(words[start : start + length]) for start, length in zip(starts, lengths, strict=True)]


def post(url: str, body: dict[str, Any]) -> Any:
    return urllib.request.urlopen(url, json.dumps(body).encode())


def timed(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def stream_gaps(url: str, goes_on: Callable[[], bool]) -> str:
    """Reads a chat's tokens for as long as `goes_on` says."""
    body = {"messages": [{"role": "user", "content": "Tell me a long story."}], "stream": True}
    times = []
    with post(f"{url}/v1/chat/completions", body | {"ignore_eos": True, "seed": 0}) as lines:
        for line in itertools.takewhile(lambda _: goes_on(), lines):
            if line.startswith(b"data:"):
                times.append(time.perf_counter())
    gaps = [1000 * (later - earlier) for earlier, later in itertools.pairwise(times[1:])]
    return f"gaps of {statistics.median(gaps):.0f} ms, and at most {max(gaps):.0f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("url")
    parser.add_argument("model")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--stream", action="store_true", help="also time a chat, alone and beside the texts")
    args = parser.parse_args()
    texts, model = make_texts(), SentenceTransformer(args.model, device="cpu")

    def embed() -> None:
        json.load(
            post(f"{args.url}/v1/embeddings", {"input": texts, "truncate": True, "encoding_format": "base64"})
        )

    model.encode(texts[:64])
    for _ in range(args.rounds):
        ours, theirs = timed(embed), timed(lambda: model.encode(texts))
        print(
            f"{TEXTS / ours:.1f} texts/s against {TEXTS / theirs:.1f}: {theirs / ours:.2f} times", flush=True
        )
    if args.stream:
        end = time.perf_counter() + 5
        print("A stream alone has", stream_gaps(args.url, lambda: time.perf_counter() < end))
        job, start = threading.Thread(target=embed), time.perf_counter()
        job.start()
        gaps = stream_gaps(args.url, job.is_alive)
        job.join()
        print(f"Beside {TEXTS / (time.perf_counter() - start):.1f} texts/s it has {gaps}")


if __name__ == "__main__":
    main()
