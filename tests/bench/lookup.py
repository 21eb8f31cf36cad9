"""What a lookup gains on a real model's own text: python -m tests.bench.lookup MODEL [--device cuda]"""

import argparse
import time
from typing import Any

from tests.e2e.server import Server
from tests.paths import OPTICKS, ROOT

MAX_TOKENS = 384
CODE = "".join((ROOT / "tests/bench/shape.py").read_text().splitlines(keepends=True)[9:62])
PASSAGE = " ".join(OPTICKS.read_text(encoding="utf-8").split()[1000:1300])

TASKS = {
    "editing a file": f"```python\n{CODE}```\n\nRename Shape to Layout, and write out the whole file.",
    "quoting a document": f"{PASSAGE}\n\nRepeat the passage above word for word.",
    "free chat": "Write a long story about a lighthouse keeper and the visitors of one winter.",
}
ROW = "{:<20}{:>8}{:>15}{:>12}{:>12}{:>10}"


def run_task(server: Server, task: str) -> tuple[Any, float, float]:
    """The reply, its time per token, and its accepted guesses. The first request caches the prompt."""
    accepted = "vllm:spec_decode_num_accepted_tokens_total"
    fields = {
        "messages": [{"role": "user", "content": task}],
        "temperature": 0.7,
        "seed": 0,
        "logprobs": True,
    }
    n_earlier, times_s = server.metric(accepted), []
    for max_tokens in [1, 1, MAX_TOKENS]:
        start = time.perf_counter()
        reply = server.ask("/v1/chat/completions", max_tokens=max_tokens, **fields)
        times_s.append(time.perf_counter() - start)
    token_s = (times_s[2] - times_s[1]) / (reply["usage"]["completion_tokens"] - 1)
    return reply, token_s, server.metric(accepted) - n_earlier


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()
    runs = []
    for config in ["none", "auto"]:
        with Server(args.model, "--device", args.device, "--speculative-config", config) as server:
            runs.append([run_task(server, task) for task in TASKS.values()])

    print(ROW.format("task", "tokens", "tokens a step", "plain, ms", "lookup, ms", "speed-up"))
    for name, (expected, plain_s, _), (reply, token_s, n_accepted) in zip(TASKS, *runs, strict=True):
        if reply["choices"] != expected["choices"]:
            raise SystemExit(f"{name}: the tokens or logprobs differ from those of plain decoding")
        n_tokens = reply["usage"]["completion_tokens"] - 1
        figures = n_tokens / (n_tokens - n_accepted), 1e3 * plain_s, 1e3 * token_s, plain_s / token_s
        print(ROW.format(name, n_tokens + 1, *(f"{figure:.2f}" for figure in figures)))


if __name__ == "__main__":
    main()
