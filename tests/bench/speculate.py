"""The speculate/ cases, whose baseline is the same server without speculation."""

import json
import random
import tempfile
import time
from array import array
from bisect import bisect_right
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from tests.bench import serve
from tests.bench.harness import Figures, Harness, WrongResultError
from tests.e2e.server import Server
from tests.paths import BUILD

Config = dict[str, Any]

N_TOKENS, N_SETTLING_TOKENS = 1024, 128  # The engine takes a few steps to find its number of guesses.
PROMPT_TOKENS = 1024
PLAIN = ["--speculative-config", "none"]


def with_config(config: Config) -> list[str]:
    return ["--speculative-config", json.dumps(config)]


def token_s(arrivals: serve.Arrivals) -> float:
    return (arrivals[-1] - arrivals[N_SETTLING_TOKENS]) / (len(arrivals) - 1 - N_SETTLING_TOKENS)


def n_guesses(daemon: Server, kind: str) -> float:
    return daemon.metric(f"vllm:spec_decode_num_{kind}_total")


# What rows cost


def rows_step_s(n_rows: int, length: int, harness: Harness) -> float:
    """A bias makes the answer one token over and over, so every step takes all its rows."""
    flags = with_config({"method": "ngram", "num_speculative_tokens": n_rows - 1}) if n_rows > 1 else PLAIN
    request = serve.request(serve.random_prompt(harness.shape, length), N_TOKENS, logit_bias={"7": 100})
    with serve.serving(harness, length, flags=flags) as (daemon, _):
        (arrivals,) = serve.send(daemon, [request], N_TOKENS)
        n_drafts, n_accepted = n_guesses(daemon, "drafts"), n_guesses(daemon, "accepted_tokens")
    if harness.on_gpu and n_accepted < 0.95 * (n_rows - 1) * n_drafts:
        raise WrongResultError(f"{n_drafts:g} steps had only {n_accepted:g} guesses")
    return n_rows * token_s(arrivals)


def rows(length: int, harness: Harness) -> Figures:
    return Figures(rows_step_s(8, length, harness))


# Replay


def replay(length: int, harness: Harness) -> Figures:
    """Two answers fill the pool at this length. One is preempted, and goes on once the other has ended."""
    n_tokens = length * 3 // 2
    flags = ["--kv-cache-tokens", str(2 * length), "--max-model-len", str(2 * length)]
    requests = [serve.request([1], n_tokens, logit_bias={"7": 100}, priority=p) for p in range(2)]
    with serve.serving(harness, 2 * length, flags=flags) as (daemon, _):
        urgent, preempted = serve.send(daemon, requests, n_tokens)
        if daemon.metric("vllm:num_preemptions_total") != 1:
            raise WrongResultError("there was not one preemption")
    n_replayed = bisect_right(preempted, urgent[-1])
    return Figures(preempted[n_replayed] - urgent[-1], notes=[f"{n_replayed} tokens were replayed"])


# What the default costs where it gains nothing


def random_text_s(n_clients: int, length: int, flags: list[str], harness: Harness) -> float:
    with serve.serving(harness, length, flags=flags) as (daemon, _):
        streams = serve.generate(daemon, harness.shape, n_clients, length, length)
        if n_guesses(daemon, "accepted_tokens") > 0.01 * n_clients * length:
            raise WrongResultError("the text repeats itself")
    return max(arrivals[-1] for arrivals in streams)


def useless(n_clients: int, length: int, harness: Harness) -> Figures:
    return Figures(random_text_s(n_clients, length, [], harness))


# Drafts


@dataclass(frozen=True, eq=False)
class Drafted:
    """A model and its draft, of which each guess is assumed right by the same chance."""

    model: Config
    draft: Config | None  # None for the model's own head.
    max_guesses: int
    tokens_a_step: float

    def chance(self) -> float:
        chances = (n / 1000 for n in range(1000))
        return next(
            c for c in chances if sum(c**i for i in range(self.max_guesses + 1)) >= self.tokens_a_step
        )

    def tiny(self) -> "Drafted":
        sizes = {"hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 4, "vocab_size": 1000}
        sizes |= {"num_attention_heads": 2, "num_key_value_heads": 1}
        sizes |= {"linear_num_key_heads": 1, "linear_num_value_heads": 1}
        draft = self.draft and self.draft | sizes | {"target_layer_ids": [1]}
        return replace(self, model=self.model | sizes, draft=draft)


QWEN3_8B: Config = {
    "model_type": "qwen3",
    "hidden_size": 4096,
    "intermediate_size": 12288,
    "num_hidden_layers": 36,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 151936,
}
QWEN3_8_27B: Config = {
    "model_type": "qwen3_5_text",
    "hidden_size": 5120,
    "intermediate_size": 17408,
    "num_hidden_layers": 64,
    "num_attention_heads": 24,
    "num_key_value_heads": 4,
    "linear_num_value_heads": 48,
    "vocab_size": 248320,
}
DSPARK_8B: Config = QWEN3_8B | {
    "architectures": ["Qwen3DSparkModel"],
    "num_hidden_layers": 5,
    "target_layer_ids": [1, 9, 17, 25, 33],
    "block_size": 7,
    "markov_rank": 256,
    "mask_token_id": 0,
}
DRAFTED = {"dspark": Drafted(QWEN3_8B, DSPARK_8B, 7, 4), "mtp": Drafted(QWEN3_8_27B, None, 3, 3)}


def answer(daemon: Server) -> tuple[Config, float]:
    """The same answer each time, and its time per token without the prefill's."""
    fields = {
        "prompt": [i % 1000 for i in range(PROMPT_TOKENS)],
        "seed": 0,
        "ignore_eos": True,
        "logprobs": 0,
    }
    times_s = []
    for n_tokens in [1, 1, N_TOKENS]:
        start = time.perf_counter()
        (choice,) = daemon.ask("/v1/completions", max_tokens=n_tokens, return_token_ids=True, **fields)[
            "choices"
        ]
        times_s.append(time.perf_counter() - start)
    return choice, (times_s[2] - times_s[1]) / (N_TOKENS - 1)


def plain_answer(case: str, harness: Harness) -> tuple[Config, float]:
    drafted = DRAFTED[case] if harness.on_gpu else DRAFTED[case].tiny()
    with serve.serving(harness, PROMPT_TOKENS, config=drafted.model, flags=PLAIN) as (daemon, _):
        return answer(daemon)


def plain_token_s(case: str, harness: Harness) -> float:
    return plain_answer(case, harness)[1]


def with_draft(case: str, harness: Harness) -> Figures:
    """The draft runs in full, and then oracle.c swaps its guesses for a plain run's spoiled tokens."""
    drafted = DRAFTED[case] if harness.on_gpu else DRAFTED[case].tiny()
    expected, _ = plain_answer(case, harness)
    chance = drafted.chance()
    guesses = [token if random.random() < chance else abs(token - 1) for token in expected["token_ids"]]
    with tempfile.TemporaryDirectory(prefix="skimd-bench-") as name:
        folder = Path(name)
        (folder / "oracle").write_bytes(array("i", [0] * PROMPT_TOKENS + guesses).tobytes())
        (folder / "config.json").write_text(json.dumps(drafted.draft))
        method = {"model": name} if drafted.draft else {"method": "mtp"}
        with serve.serving(
            harness,
            PROMPT_TOKENS,
            config=drafted.model,
            flags=with_config(method | {"num_speculative_tokens": drafted.max_guesses}),
            program=BUILD / "tests/bench/skimd-oracle",
            env={"ORACLE_TOKENS": str(folder / "oracle")},
        ) as (daemon, _):
            choice, seconds = answer(daemon)
            n_steps = N_TOKENS - 1 - n_guesses(daemon, "accepted_tokens")
    if choice != expected:
        raise WrongResultError("the tokens or logprobs differ from those of plain decoding")
    note = f"{chance:.0%} of guesses assumed right: {(N_TOKENS - 1) / n_steps:.2f} tokens a step"
    return Figures(seconds, notes=[f"{note}, of {1e3 * seconds * (N_TOKENS - 1) / n_steps:.2f} ms"])
