"""Compares the speed of running servers whose models differ in size.

Usage: python scripts/measure_rates.py NAME=URL,FOLDER ... [--rounds N]

Runs tengen-bench's `solo` and `prefill` in alternating rounds. Gives `solo` in bytes of weights a second and
`prefill` in GFLOP/s, each also as a share of the first server's. FOLDER holds the model that the server runs,
as it is stored, so start the servers without --quantize or --dtype, and with --speculate 0.

Only the weights that a token uses count: its share of the experts, and no embeddings that are just looked up.
The output head counts in `solo` alone, since a prompt needs it for one token. Attention and scans over the
sequence take time, but do not count as work.
"""

import argparse
import json
import math
import re
import struct
import subprocess
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

BENCH = Path(__file__).resolve().parent.parent / "target" / "release" / "tengen-bench"
# Leaves out towers, and the layers under `mtp` that predict a further token.
LAYER = re.compile(r"(?:model\.|language_model\.)+layers\.(\d+)\.")
ROUTED = re.compile(r"\.experts\.|block_sparse_moe\.(input|output)_linear")


@dataclass
class Work:
    """What one token costs."""

    decode_bytes: float
    prefill_flops: float


def tensors(folder: Path) -> Iterator[tuple[str, int, int]]:
    """The name, the number of weights and the bytes of each."""
    for path in folder.glob("*.safetensors"):
        with path.open("rb") as file:
            header = json.loads(file.read(struct.unpack("<Q", file.read(8))[0]))
        header.pop("__metadata__", None)
        for name, tensor in header.items():
            start, end = tensor["data_offsets"]
            yield name, math.prod(tensor["shape"]), end - start


def active_share(config: dict[str, Any]) -> float:
    """The share of routed experts that one token uses."""
    experts = config.get("num_local_experts") or config.get("num_experts") or config.get("n_routed_experts")
    chosen = config.get("num_experts_per_tok") or config.get("top_k_experts")
    return float(chosen / experts) if experts and chosen else 1.0


def work_of(folder: Path) -> Work:
    config = json.loads((folder / "config.json").read_text())
    config = config.get("text_config", config)
    # Tied or not, the head has the size of the embeddings.
    head_bytes = 0
    layer_weights = layer_bytes = 0.0
    for name, weights, size in tensors(folder):
        if layer := LAYER.match(name):
            if int(layer[1]) < config["num_hidden_layers"]:
                share = active_share(config) if ROUTED.search(name) else 1.0
                layer_weights += share * weights
                layer_bytes += share * size
        elif name.endswith("embed_tokens.weight"):
            head_bytes = size
    if not (head_bytes and layer_weights):
        raise SystemExit(f"{folder} has no decoder in safetensors files")
    return Work(decode_bytes=layer_bytes + head_bytes, prefill_flops=2 * layer_weights)


def tokens_per_second(bench: Path, targets: list[str], rounds: int) -> dict[tuple[str, str], float]:
    """The median for each workload and server."""
    with tempfile.TemporaryDirectory() as scratch:
        report = Path(scratch) / "report.json"
        flags = ["--workloads=solo,prefill", "--cache=cold", f"--rounds={rounds}", f"--json={report}"]
        if status := subprocess.run([bench, *flags, *targets]).returncode:
            raise SystemExit(status)
        rows = json.loads(report.read_text())["results"]
    return {(row["workload"], row["server"]): row["figure"]["median"] for row in rows}


def server(text: str) -> tuple[str, str, Path]:
    if not (parts := re.fullmatch("([^=]+)=([^,]+),(.+)", text)):
        raise argparse.ArgumentTypeError(f"{text} is not NAME=URL,FOLDER")
    return parts[1], parts[2], Path(parts[3])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("servers", nargs="+", type=server, metavar="NAME=URL,FOLDER")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--bench", type=Path, default=BENCH, help="the tengen-bench program")
    args = parser.parse_args()

    works = {name: work_of(folder) for name, _, folder in args.servers}
    speeds = tokens_per_second(args.bench, [f"{name}={url}" for name, url, _ in args.servers], args.rounds)
    for workload, unit, costs in [
        ("solo", "GB", {name: work.decode_bytes for name, work in works.items()}),
        ("prefill", "GFLOP", {name: work.prefill_flops for name, work in works.items()}),
    ]:
        print(f"\n{workload:16}{'tokens/s':>10}{unit + '/token':>13}{unit + '/s':>10}{'share':>8}")
        rates = {name: speeds[workload, name] * cost / 1e9 for name, cost in costs.items()}
        first = next(iter(rates.values()))
        for name, rate in rates.items():
            speed, cost = speeds[workload, name], costs[name] / 1e9
            print(f"{name:16}{speed:10.1f}{cost:13.3f}{rate:10.1f}{rate / first:8.0%}")


if __name__ == "__main__":
    main()
