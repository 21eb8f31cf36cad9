"""Each 4-bit format beside bf16 on the CPU, with random weights in a quarter of Llama 3.2 1B.

The layers and the vocabulary are both cut, so the bf16 head keeps its share of the time."""

import argparse
import json
import statistics
import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from tests.bench.laptop import generate
from tests.bench.speculate import PLAIN
from tests.e2e.server import Server

SHAPE = {
    "model_type": "llama",
    "num_hidden_layers": 4,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 32064,
    "tie_word_embeddings": True,
    "max_position_embeddings": 1024,
}

SCHEMES: dict[str, dict[str, Any] | None] = {
    "bf16": None,
    "int4, groups of 128": {"quant_method": "awq", "group_size": 128},
    "int4, groups of 32": {"quant_method": "awq", "group_size": 32},
    "NVFP4": {"quant_method": "modelopt", "quant_algo": "NVFP4"},
    "MXFP4": {"quant_method": "mxfp4"},
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tests.bench.four_bit", description=__doc__)
    add = parser.add_argument
    add("--prompt-tokens", type=int, default=24, metavar="N")
    add("--output-tokens", type=int, default=16, metavar="N")
    add("--rounds", type=int, default=7, metavar="N", help="the servers take turns, and the median counts")
    args = parser.parse_args()

    with ExitStack() as stack:
        ports = []
        for scheme in SCHEMES.values():
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            (folder / "config.json").write_text(json.dumps(SHAPE | {"quantization_config": scheme}))
            server = Server(
                folder, "--device", "cpu", *PLAIN, "--load-format", "dummy", "--kv-cache-tokens", 1024
            )
            ports.append(stack.enter_context(server).port)
        prompt = list(range(args.prompt_tokens))
        rounds = [[generate(port, prompt, args.output_tokens) for port in ports] for _ in range(args.rounds)]

    print(f"{'tokens/s':<22}{'prefill':>9}{'decode':>9}  decode over bf16's in the same round")
    for i, name in enumerate(SCHEMES):
        prefill = statistics.median(answers[i].prefill_per_s for answers in rounds)
        decode = statistics.median(answers[i].decode_per_s for answers in rounds)
        ratios = [answers[i].decode_per_s / answers[0].decode_per_s for answers in rounds]
        spread = f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
        print(f"{name:<22}{prefill:>9.0f}{decode:>9.1f}  {spread}")


if __name__ == "__main__":
    main()
