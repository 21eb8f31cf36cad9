"""The serve/masked/ and serve/mapped/ cases: what a schema or a block map costs its request, and others."""

import json
import random
from dataclasses import replace
from functools import cache
from itertools import pairwise
from typing import Any

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from tests.bench import serve
from tests.bench.harness import Figures, Harness
from tests.paths import OPTICKS

GPU_VOCABULARY = 150_000
MAX_TOKEN_BYTES = 12
MARGIN_STEPS = 16  # Others are still in prefill, or have ended.

FIELDS = {
    "title": {"type": "string", "maxLength": 60},
    "kind": {"enum": ["book", "letter", "lecture"]},
    "year": {"type": "integer", "minimum": 1600, "maximum": 1800},
    "read": {"type": "string", "format": "date"},
    "tags": {"type": "array", "items": {"type": "string", "maxLength": 12}, "maxItems": 3},
}
RECORD = {"type": "object", "properties": FIELDS, "required": list(FIELDS)}
SCHEMA = {"type": "array", "items": RECORD, "minItems": 1000}  # Random weights cannot end it early.
RESPONSE_FORMAT = {"type": "json_schema", "json_schema": {"name": "records", "schema": SCHEMA}}

Fields = dict[str, Any]
MASKED: Fields = {"response_format": RESPONSE_FORMAT, "ignore_eos": False}
MAPPED: Fields = {"return_block_map": True}


@cache
def tokenizer_json(n_tokens: int) -> str:
    """Every byte, then random pieces of prose and of JSON. Prompts are ids, so it needs no merges."""
    words = OPTICKS.read_text(encoding="utf-8").split()
    rng = random.Random(0)
    text = " ".join(rng.choices(words, k=200_000))
    text += json.dumps(
        [{key: rng.choice([[word], word, len(word)])} for key, word in pairwise(words)], indent=1
    )
    byte_level = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    ((spelled, _),) = byte_level.pre_tokenize_str(text)
    pieces = dict.fromkeys(["<unk>", "<s>", "</s>", *sorted(byte_level.alphabet())])
    while len(pieces) < n_tokens:
        start = rng.randrange(len(spelled))
        pieces[spelled[start : start + rng.randint(2, MAX_TOKEN_BYTES)]] = None
    tokenizer = Tokenizer(models.BPE({piece: i for i, piece in enumerate(pieces)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = byte_level, decoders.ByteLevel()
    tokenizer.add_special_tokens(["<unk>", "<s>", "</s>"])
    return str(tokenizer.to_str())


def step_s(length: int, fields: list[Fields], harness: Harness) -> float:
    """The mean time between the first request's tokens, while all of them decode."""
    shape = replace(harness.shape, vocabulary=GPU_VOCABULARY) if harness.on_gpu else harness.shape
    requests = [serve.request(serve.random_prompt(shape, length), serve.N_TIMED_STEPS, **f) for f in fields]
    with serve.serving(harness, length, shape=shape, tokenizer=tokenizer_json(shape.vocabulary)) as (
        daemon,
        _,
    ):
        streams = serve.send(daemon, requests, serve.N_TIMED_STEPS)
    arrivals = streams[0][MARGIN_STEPS:-MARGIN_STEPS]
    return (arrivals[-1] - arrivals[0]) / (len(arrivals) - 1)


def ours(length: int, fields: list[Fields], harness: Harness) -> Figures:
    return Figures(step_s(length, fields, harness))


def plain(length: int, fields: list[Fields], harness: Harness) -> float:
    return step_s(length, [{}] * len(fields), harness)
