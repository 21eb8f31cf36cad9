"""A trained model, through the official client and against transformers."""

import contextlib

import openai
import pytest

from tests.bench import quality, recall
from tests.e2e.server import DEVICE, TIMEOUT_S, Server
from tests.paths import OPTICKS, REAL_MODEL

pytestmark = pytest.mark.unsanitized

ON_GPU = DEVICE != "cpu"
QUESTION = "What is the capital of France?"
TOPK_BLOCKS, WINDOW_TOKENS = (32, 1024) if ON_GPU else (4, 256)
KEPT_TOKENS = 64 * TOPK_BLOCKS + WINDOW_TOKENS
PASSAGE = OPTICKS.read_text(encoding="utf-8")[: 32_000 if ON_GPU else 4_600].rpartition(". ")[0]


@contextlib.contextmanager
def connect(*flags):
    with (
        Server(REAL_MODEL, *flags) as server,
        openai.OpenAI(base_url=f"{server.url}/v1", api_key="any", max_retries=0, timeout=TIMEOUT_S) as client,
    ):
        yield client


@pytest.fixture(scope="module")
def dense():
    with connect() as client:
        yield client


@pytest.fixture(scope="module")
def sparse():
    flags = [
        "--attention-backend",
        "infllm-v2",
        "--sparse-topk",
        TOPK_BLOCKS,
        "--sparse-window",
        WINDOW_TOKENS,
    ]
    with connect(*flags) as client:
        yield client


def chat(client, *turns, **fields):
    messages = [{"role": ["user", "assistant"][i % 2], "content": turn} for i, turn in enumerate(turns)]
    fields = {"temperature": 0, "max_tokens": 64} | fields
    return client.chat.completions.create(model=REAL_MODEL, messages=messages, **fields)


def logprobs(reply):
    return [token.logprob for token in reply.choices[0].logprobs.content]


def test_it_answers_and_stops(dense):
    (choice,) = chat(dense, QUESTION).choices
    assert "Paris" in choice.message.content
    assert "<|" not in choice.message.content
    assert choice.finish_reason == "stop"


def test_it_follows_a_conversation(dense):
    reply = chat(dense, QUESTION, "The capital of France is Paris.", "And of Italy?")
    assert "Rome" in reply.choices[0].message.content


def test_a_sampled_stream_equals_the_whole_answer(dense):
    fields = {"temperature": 0.8, "seed": 1, "max_tokens": 32}
    whole = chat(dense, "Write a poem about light.", **fields)
    options = {"stream": True, "stream_options": {"include_usage": True}}
    *chunks, last = chat(dense, "Write a poem about light.", **fields, **options)
    assert (
        "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == whole.choices[0].message.content
    )
    assert chunks[-1].choices[0].finish_reason == whole.choices[0].finish_reason
    assert last.usage.completion_tokens == whole.usage.completion_tokens > 1


def test_sparse_attention_drops_blocks_and_still_answers(dense, sparse):
    turns = [f"{PASSAGE}.", "That is from a book on optics.", QUESTION]
    reply = chat(sparse, *turns, logprobs=True, max_tokens=16)
    assert reply.usage.prompt_tokens > 2 * KEPT_TOKENS
    assert "Paris" in reply.choices[0].message.content
    assert logprobs(reply) != logprobs(chat(dense, *turns, logprobs=True, max_tokens=16))
    chunks = chat(sparse, *turns, stream=True, max_tokens=16)
    assert (
        "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == reply.choices[0].message.content
    )


def test_sparse_attention_finds_a_pass_key_outside_its_window():
    with Server(REAL_MODEL, *recall.attention_flags(6)) as server:
        assert recall.recalls(server, recall.tokenize(server, PASSAGE)[:640], 0.4, 71594)


def test_logprobs_match_transformers_and_survive_fp8():
    tokens = quality.tokenize(REAL_MODEL, OPTICKS, 8192 if ON_GPU else 1024)
    bf16 = quality.score_with_skimd(REAL_MODEL, DEVICE, tokens, "none")
    fp8 = quality.score_with_skimd(REAL_MODEL, DEVICE, tokens, "fp8")
    assert bf16.error(quality.score_with_transformers(REAL_MODEL, DEVICE, tokens)) < quality.MAX_LOGPROB_ERROR
    assert 0 < abs(fp8.change(bf16)) < quality.MAX_FP8_CHANGE
