"""Times sixteen clients over four random adapters of rank 16, against the same on the base model.

Usage: python scripts/measure_adapters.py BINARY MODEL [--rounds N] [--flags "..."]

The adapters change every linear layer of the decoder. Needs torch, transformers and peft.
"""

import argparse
import json
import random
import re
import subprocess
import tempfile
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from make_adapters import save
from make_tiny_models import quietly
from transformers import AutoModelForCausalLM

CLIENTS = 16
NAMES = ["a", "b", "c", "d"]
PROMPT_TOKENS, OUTPUT_TOKENS = 100, 128


def throughput(url: str, models: list[str]) -> float:
    """Output tokens/s of all clients, with the prompts' time included."""

    def ask(client: int) -> None:
        prompt = [random.randrange(1000, 20000) for _ in range(PROMPT_TOKENS)]
        body = {"model": models[client % len(models)], "prompt": prompt, "max_tokens": OUTPUT_TOKENS}
        body |= {"temperature": 0, "ignore_eos": True}
        urllib.request.urlopen(f"{url}/v1/completions", json.dumps(body).encode()).read()

    start = time.perf_counter()
    with ThreadPoolExecutor(CLIENTS) as pool:
        list(pool.map(ask, range(CLIENTS)))
    return CLIENTS * OUTPUT_TOKENS / (time.perf_counter() - start)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("binary")
    parser.add_argument("model")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--flags", default="")
    args = parser.parse_args()
    quietly()
    with tempfile.TemporaryDirectory() as folder:
        for seed, name in enumerate(NAMES):
            base = AutoModelForCausalLM.from_pretrained(args.model)
            save(Path(folder, name), base, args.model, {"r": 16, "target_modules": "all-linear"}, seed)
        adapters = ",".join(f"{name}={folder}/{name}" for name in NAMES)
        flags = ["--model-id", args.model, "--lora-adapters", adapters, "--port=0", "--speculate=0"]
        server = subprocess.Popen(
            [args.binary, *flags, *args.flags.split()], stderr=subprocess.PIPE, text=True
        )
        try:
            url = next(
                ready[1] for line in server.stderr or [] if (ready := re.search(r"Ready at (\S+)", line))
            )
            throughput(url, NAMES)
            for _ in range(args.rounds):
                adapted, plain = throughput(url, NAMES), throughput(url, [args.model])
                print(f"{adapted:.1f} tokens/s against {plain:.1f}: {adapted / plain:.1%}", flush=True)
        finally:
            server.kill()


if __name__ == "__main__":
    main()
