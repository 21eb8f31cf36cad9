"""Pass-key recall and perplexity of a real model, against the share of blocks that sparse attention keeps."""

import argparse
import json
import math
import os
import random
from pathlib import Path
from statistics import fmean
from typing import Any

from tests.e2e.server import Server
from tests.paths import OPTICKS, REAL_MODEL

BLOCK_TOKENS = 64
DEPTHS = [0.1, 0.25, 0.4, 0.55, 0.7]  # Past the first block, and before the widest default window.
NEEDLE = "\n\nThe pass key is {0}. Remember it. {0} is the pass key.\n\n"
QUESTION = "\n\nThe pass key is"
ANSWER_TOKENS = 8


def tokenize(server: Server, text: str, special: bool = False) -> list[int]:
    return list(server.ask("/tokenize", prompt=text, add_special_tokens=special)["tokens"])


def perplexity(server: Server, tokens: list[int]) -> float:
    reply = server.ask("/v1/completions", prompt=tokens, echo=True, logprobs=0, max_tokens=0)
    return math.exp(-fmean(reply["choices"][0]["logprobs"]["token_logprobs"][1:]))


def recalls(server: Server, tokens: list[int], depth: float, key: int) -> bool:
    """Whether the greedy answer starts with the key that lies at this share of the text."""
    needle, question = tokenize(server, NEEDLE.format(key)), tokenize(server, QUESTION)
    text = tokens[: len(tokens) - len(needle) - len(question) - ANSWER_TOKENS]
    cut = int(depth * len(text))
    prompt = text[:cut] + needle + text[cut:] + question
    reply = server.ask("/v1/completions", prompt=prompt, temperature=0, max_tokens=ANSWER_TOKENS)
    return bool(reply["choices"][0]["text"].lstrip().startswith(str(key)))


def attention_flags(n_blocks: int | None) -> list[object]:
    """None is dense. A third of the blocks is the window, as in MiniCPM4.1."""
    if n_blocks is None:
        return ["--attention-backend", "dense"]
    n_local = n_blocks // 3
    sizes = ["--sparse-topk", n_blocks - n_local, "--sparse-window", n_local * BLOCK_TOKENS]
    return ["--attention-backend", "infllm-v2", *sizes]


def measure(args: argparse.Namespace, n_blocks: int | None) -> dict[str, Any]:
    flags = ["--device", args.device, "--quantization", args.quantization, "--max-model-len", args.tokens]
    keys = random.Random(0)  # The same in every setting.
    with Server(args.model, *flags, "--max-num-seqs", 1, *attention_flags(n_blocks)) as server:
        tokens = tokenize(server, args.text.read_text(encoding="utf-8"), special=True)[: args.tokens]
        by_depth = {
            depth: fmean(
                recalls(server, tokens, depth, keys.randrange(10**4, 10**5)) for _ in range(args.keys)
            )
            for depth in DEPTHS
        }
        return {
            "case": f"recall/{n_blocks or 'dense'}",
            "model": args.model,
            "tokens": len(tokens),
            "share_kept": n_blocks and min(n_blocks * BLOCK_TOKENS / len(tokens), 1),
            "perplexity": perplexity(server, tokens),
            "recall": fmean(by_depth.values()),
            "recall_by_depth": by_depth,
            "trials": len(DEPTHS) * args.keys,
        }


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tests.bench.recall", description=__doc__)
    add = parser.add_argument
    add("model", nargs="?", default=REAL_MODEL, help="a folder or a hub name (%(default)s)")
    add("--json", metavar="FILE", default=os.devnull, help="write an object per line and setting")
    add("--device", choices=["cuda", "cpu"], default="cuda")
    add("--quantization", choices=["none", "fp8"], default="none")
    add("--text", type=Path, default=OPTICKS, metavar="FILE")
    add("--tokens", type=int, default=8192, metavar="N", help="the context, at most (%(default)s)")
    add("--keys", type=int, default=8, metavar="N", help="at each depth (%(default)s)")
    add(
        "--blocks",
        type=int,
        nargs="+",
        default=[6, 12, 24, 48, 96],
        metavar="N",
        help="kept, in each setting",
    )
    args = parser.parse_args()

    print(f"{'':<14}{'kept':>6}{'perplexity':>12}{'recall':>8}  by depth:", *(f"{d:4.0%}" for d in DEPTHS))
    with open(args.json, "w") as records:
        for n_blocks in [None, *args.blocks]:
            record = measure(args, n_blocks)
            print(json.dumps(record), file=records, flush=True)
            row = f"{record['case']:<14}{record['share_kept'] or 1:>6.0%}{record['perplexity']:>12.3f}"
            by_depth = (f"{recall:4.0%}" for recall in record["recall_by_depth"].values())
            print(f"{row}{record['recall']:>8.0%}{'':>11}", *by_depth, flush=True)


if __name__ == "__main__":
    main()
