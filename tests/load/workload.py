"""What is sent: lengths, prompts, and the requests of a load test and of a soak."""

import argparse
import json
import random
from dataclasses import dataclass
from typing import Self

from tests.load.client import Client, Json, Request
from tests.paths import OPTICKS

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
WORDS = [word for word in OPTICKS.read_text(encoding="utf-8").split() if word.isascii() and word.isalpha()]

Prompt = list[str] | list[int]


@dataclass(frozen=True)
class Lengths:
    """N is always N, A-B is uniform, and ~N is exponential with mean N, cut at 8 N."""

    low: int
    high: int
    mean: int | None = None

    @classmethod
    def parse(cls, text: str) -> Self:
        low, _, high = text.removeprefix("~").partition("-")
        if not (low.isdecimal() and (high or low).isdecimal() and 1 <= int(low) <= int(high or low)):
            raise argparse.ArgumentTypeError(f"{text} is not N, A-B or ~N")
        return cls(1, 8 * int(low), int(low)) if text[0] == "~" else cls(int(low), int(high or low))

    def draw(self, rng: random.Random) -> int:
        if self.mean:
            return min(max(round(rng.expovariate(1 / self.mean)), self.low), self.high)
        return rng.randint(self.low, self.high)


class Workload:
    """Prompts are random words, or with a vocabulary's size random token ids."""

    def __init__(self, model: str, seed: int | None, vocab_size: int | None, chat: bool) -> None:
        self.model, self.vocab_size, self.chat = model, vocab_size, chat
        self.rng = random.Random(seed)
        self.tokens_per_word = 1.0

    async def calibrate(self, client: Client) -> None:
        """Asks the server how long words are, so that lengths of text come within a few percent."""
        if not self.vocab_size:
            sample = sorted(WORDS, key=len)[len(WORDS) // 128 :: len(WORDS) // 64]
            body = {"model": self.model, "prompt": " ".join(sample), "max_tokens": 1}
            result = await client.ask(Request(COMPLETIONS, body))
            self.tokens_per_word = result.usage["prompt_tokens"] / len(sample)

    def prompt(self, n_tokens: int) -> Prompt:
        if self.vocab_size:
            return self.rng.choices(range(self.vocab_size), k=n_tokens)
        return self.rng.choices(WORDS, k=max(round(n_tokens / self.tokens_per_word), 1))

    def request(self, parts: list[Prompt], n_output_tokens: int, **fields: object) -> Request:
        """A stream, unless the fields say otherwise."""
        items = [item for part in parts for item in part]
        prompt = items if self.vocab_size else " ".join(map(str, items))
        body: Json = {"model": self.model, "max_tokens": n_output_tokens, "ignore_eos": True, "stream": True}
        body |= {"messages": [{"role": "user", "content": prompt}]} if self.chat else {"prompt": prompt}
        body |= fields
        if body["stream"]:
            body["stream_options"] = {"include_usage": True}
        return Request(CHAT if self.chat else COMPLETIONS, body)

    def varied_fields(self) -> Json:
        """Each takes another path through the server."""
        logprobs: Json = {"logprobs": True, "top_logprobs": 3} if self.chat else {"logprobs": 3, "echo": True}
        choices: list[Json] = [
            {"temperature": 0},
            {"temperature": 1.5, "top_p": 0.8, "seed": 1},
            {"frequency_penalty": 1, "repetition_penalty": 1.2},
            {"ignore_eos": False} if self.vocab_size else {"stop": ["e", "th"]},
            {"cache_salt": str(self.rng.randrange(4))},
            {"n": 3},
            {"logit_bias": {"100": 5}, "min_tokens": 1},
            {"return_block_map": True},
            logprobs,
        ]
        if not self.vocab_size:
            choices.append({"response_format": {"type": "json_object"}, "ignore_eos": False})
        return self.rng.choice(choices) | {"stream": self.rng.random() < 0.5}

    def spoil(self, request: Request) -> Request:
        assert isinstance(request.body, dict)
        text = json.dumps(request.body).encode()
        faults: list[Json | bytes] = [
            text[: self.rng.randrange(len(text))],
            text.replace(b"max_tokens", b"max_\xff"),
            b"[" * 1000,
            request.body | {"temperature": -1},
            request.body | {"max_tokens": "many"},
            request.body | {"model": "no such model"},
            request.body | {"prompt": [-1], "messages": [{"role": 1}]},
        ]
        return Request(request.path, self.rng.choice(faults), is_bad=True)
