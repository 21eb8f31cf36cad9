"""Faults that show only at sizes which need a GPU."""

import json
import random
from argparse import Namespace

import pytest

from tests.bench import recall
from tests.bench.shape import Shape
from tests.bench.speculate import QWEN3_8_27B
from tests.e2e.server import DEVICE, Server
from tests.paths import OPTICKS, REAL_MODEL

pytestmark = pytest.mark.skipif(DEVICE == "cpu", reason="these sizes need a GPU")

WIDE = Shape(hidden=512, intermediate=512, n_layers=2, n_kv_heads=32, vocabulary=1000)
PROMPT_TOKENS = 16_384
FAR_TOKENS = 2**32 // (2 * WIDE.kv_width)  # From here on, a layer's offsets overflow even unsigned 32 bits.


@pytest.mark.parametrize("backend", ["dense", "infllm-v2"])
def test_high_pages_answer_as_low_ones_do(tmp_path, backend):
    (tmp_path / "config.json").write_text(json.dumps(WIDE.config(2 * PROMPT_TOKENS)))
    flags = ["--load-format", "dummy", "--attention-backend", backend]
    rng = random.Random(0)
    early, *filling = (
        rng.choices(range(WIDE.vocabulary), k=PROMPT_TOKENS) for _ in range(FAR_TOKENS // PROMPT_TOKENS + 1)
    )
    with Server(tmp_path, *flags, "--kv-cache-tokens", FAR_TOKENS + 4 * PROMPT_TOKENS) as server:

        def answer(prompt, **fields):
            fields |= {"max_tokens": 8, "temperature": 0, "logprobs": 5, "ignore_eos": True}
            reply = server.ask("/v1/completions", prompt=prompt, **fields)
            return reply["choices"], reply["usage"]["prompt_tokens_details"]["cached_tokens"]

        low, _ = answer(early)
        for prompt in filling:
            assert answer(prompt)[0] != low
        assert answer(early, cache_salt="anew") == (low, 0)
        # Nothing was evicted, so that one had to take new pages; and it has not written over the old.
        assert answer(early) == (low, PROMPT_TOKENS - 64)


def test_a_gemm_gives_the_same_bits_beside_the_next_kernels_loads(tmp_path):
    """Gated DeltaNet loads its state on the SMs of the input projection, while that still runs."""
    (tmp_path / "config.json").write_text(json.dumps(QWEN3_8_27B | {"num_hidden_layers": 4}))
    with Server(tmp_path, "--load-format", "dummy", "--max-num-seqs", 2) as server:
        fields = {"prompt": [1], "max_tokens": 64, "seed": 0, "logprobs": 0, "ignore_eos": True}
        first, *others = (server.ask("/v1/completions", **fields)["choices"] for _ in range(8))
    assert others == 7 * [first]


def test_fp8_recalls_as_bf16_does_at_the_models_limit():
    settings = {"model": REAL_MODEL, "device": DEVICE, "text": OPTICKS, "tokens": 8192, "keys": 8}
    bf16, fp8 = (
        recall.measure(Namespace(**settings, quantization=quantization), None)["recall"]
        for quantization in ("none", "fp8")
    )
    assert bf16 > 0.3
    assert fp8 > bf16 - 0.16  # Two standard errors of 40 keys.
