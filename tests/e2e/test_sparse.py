"""The flags of sparse attention, through the daemon."""

import random
from statistics import median

from tests.e2e import tiny_model

KEPT_TOKENS = 4 * 64
SPARSE = ["--attention-backend", "infllm-v2", "--sparse-topk", 3, "--sparse-window", 64]


def test_both_orders_drop_blocks_and_agree(model, serve):
    prompt = random.Random(0).choices(range(tiny_model.VOCAB_SIZE), k=tiny_model.CONTEXT - 16)

    def scores(*flags):
        """Of the prompt's rows that see only some blocks."""
        server = serve(model, "--quantization", "none", *flags)
        reply = server.ask(
            "/v1/completions", prompt=prompt, echo=True, logprobs=0, max_tokens=8, ignore_eos=True
        )
        assert reply["usage"]["completion_tokens"] == 8
        return reply["choices"][0]["logprobs"]["token_logprobs"][KEPT_TOKENS + 1 : len(prompt)]

    def distance(a, b):
        """The median, since rounding now and then flips a choice of block."""
        return median(abs(x - y) for x, y in zip(a, b, strict=True))

    by_query, by_block = (scores(*SPARSE, "--sparse-order", order) for order in ["query", "fsa"])
    assert distance(by_query, by_block) < distance(by_query, scores()) / 4
