"""The median time between tokens under a grammar's mask and with a block map, alone and for a neighbour."""

import argparse
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from statistics import median
from typing import Any

from tests.e2e.server import Server

PLAIN = {"ignore_eos": True}
# Strings make the widest masks, and so many of them outlast any answer here.
SCHEMA = {"type": "array", "items": {"type": "string"}, "minItems": 400}
KINDS: dict[str, dict[str, Any]] = {
    "plain": PLAIN,
    "masked": {"response_format": {"type": "json_schema", "json_schema": {"name": "list", "schema": SCHEMA}}},
    "block map": PLAIN | {"return_block_map": True},
}


def gap_ms(server: Server, args: argparse.Namespace, fields: dict[str, Any]) -> float:
    body = {"prompt": [100] * args.prompt_tokens, "max_tokens": args.tokens, "seed": 0}
    events = server.send("POST", "/v1/completions", body | fields | {"stream": True}).events()
    times = []
    for event in events:
        assert "error" not in event, event
        times.append(time.perf_counter())
    return 1000 * median(b - a for a, b in pairwise(times))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, epilog="Other flags go to skimd.", allow_abbrev=False
    )
    parser.add_argument("model")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--prompt-tokens", type=int, default=100)
    parser.add_argument("--tokens", type=int, default=500)
    args, flags = parser.parse_known_args()
    with Server(args.model, "--device", args.device, *flags) as server, ThreadPoolExecutor() as pool:
        gap_ms(server, args, PLAIN)  # Fills the prefix cache.
        print(f"{'ms a token':10} {'alone':>10} {'in a pair':>10} {'neighbour':>10}")
        for name, fields in KINDS.items():
            alone = gap_ms(server, args, fields)
            paired, neighbour = pool.map(lambda each: gap_ms(server, args, each), [fields, PLAIN])
            print(f"{name:10} {alone:10.3f} {paired:10.3f} {neighbour:10.3f}")


if __name__ == "__main__":
    main()
