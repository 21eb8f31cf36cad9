"""Speculation changes nothing that a client receives."""

import json

import pytest

from tests.e2e.server import Server

# Biases leave so few likely tokens that a lookup is often right.
REPETITIVE = {"prompt": "abcabc", "seed": 1, "logit_bias": {"97": 100, "98": 97, "99": 95}, "logprobs": 2}
REQUESTS = [
    {"max_tokens": 200},
    {"max_tokens": 200, "temperature": 0},
    {"max_tokens": 200, "stop": "aaaaab"},
    {"max_tokens": 200, "stop_token_ids": [99], "min_tokens": 41},
    {"max_tokens": 77, "presence_penalty": 1.5, "frequency_penalty": 0.05, "n": 2},
]
DUMMY = ["--load-format", "dummy"]


def answers(server):
    replies = [server.ask("/v1/completions", **REPETITIVE | fields) for fields in REQUESTS]
    return [(reply["choices"], reply["usage"]) for reply in replies]


def test_answers_are_those_of_plain_decoding(serve, model):
    plain = serve(model, *DUMMY, "--speculative-config", "none")
    expected = answers(plain)
    assert plain.metric("vllm:spec_decode_num_drafts_total") == 0

    short = {"method": "ngram", "num_speculative_tokens": 2, "prompt_lookup_max": 1}
    for flags, max_guesses in [([], 15), (["--speculative-config", json.dumps(short)], 2)]:
        server = serve(model, *DUMMY, *flags)
        assert answers(server) == expected
        drafts, guesses, accepted = (
            server.metric(f"vllm:spec_decode_num_{name}_total")
            for name in ["drafts", "draft_tokens", "accepted_tokens"]
        )
        assert 0 < accepted < guesses <= max_guesses * drafts


def test_a_chat_that_asks_for_progress_is_told_its_accepted_guesses(serve, model):
    server = serve(model, *DUMMY, "--speculative-config", '{"method": "ngram"}')
    fields = {"messages": [{"role": "user", "content": "aaaa"}], "logit_bias": {"97": 100}, "n": 2}
    fields |= {"max_tokens": 100, "return_progress": True, "stream_options": {"include_usage": True}}
    details = server.stream("/v1/chat/completions", **fields)[-1]["usage"]["completion_tokens_details"]
    assert (
        details["accepted_prediction_tokens"]
        == server.metric("vllm:spec_decode_num_accepted_tokens_total")
        > 0
    )


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        ("ngram", "expected auto, none or a JSON object, not 'ngram'"),
        ("[]", "expected auto, none or a JSON object"),
        ('{"method": "medusa"}', 'method is "medusa", but must be one of'),
        ('{"method": "eagle3"}', "this method needs a model"),
        ('{"method": "ngram", "model": "a/b"}', "this method takes no model"),
        ('{"method": "mtp"}', "Llama has no draft head"),
        ('{"num_speculative_tokens": 16}', "num_speculative_tokens is 16"),
        ('{"prompt_lookup_min": 5, "prompt_lookup_max": 4}', "prompt_lookup_min is 5"),
        ('{"speculative_token_tree": "[]"}', 'the key "speculative_token_tree" is not supported'),
    ],
)
def test_a_bad_config_is_refused(model, value, cause):
    with pytest.raises(AssertionError, match=cause), Server(model, "--speculative-config", value):
        pass
