"""A trained model, through the official client and against transformers."""

import contextlib
from typing import Literal

import openai
import pydantic
import pytest

from tests.bench import quality, recall
from tests.e2e.sdk import client_of
from tests.e2e.server import DEVICE, Server
from tests.paths import OPTICKS, REAL_MODEL

pytestmark = pytest.mark.unsanitized

ON_GPU = DEVICE != "cpu"
QUESTION = "What is the capital of France?"
TOPK_BLOCKS, WINDOW_TOKENS = (32, 1024) if ON_GPU else (4, 256)
KEPT_TOKENS = 64 * TOPK_BLOCKS + WINDOW_TOKENS
PASSAGE = OPTICKS.read_text(encoding="utf-8")[: 32_000 if ON_GPU else 4_600].rpartition(". ")[0]


@contextlib.contextmanager
def connect(*flags):
    with Server(REAL_MODEL, *flags) as server, client_of(server) as client:
        yield client


@pytest.fixture(scope="module")
def dense():
    with connect("--api-key", "any") as client:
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


class Capital(pydantic.BaseModel):
    city: Literal["Berlin", "Paris", "Rome"]
    in_europe: bool


class Weather(pydantic.BaseModel):
    """Gives the weather in a city."""

    city: str


ASKED = {
    "model": REAL_MODEL,
    "messages": [{"role": "user", "content": f"{QUESTION} Answer in JSON, with city and in_europe."}],
    "temperature": 0,
}


def test_parse_and_the_stream_helper_give_a_typed_answer(dense):
    message = dense.chat.completions.parse(**ASKED, response_format=Capital, max_tokens=64).choices[0].message
    assert message.parsed.city == "Paris"
    with dense.chat.completions.stream(**ASKED, response_format=Capital, max_tokens=64) as stream:
        assert "".join(event.delta for event in stream if event.type == "content.delta") == message.content
        assert stream.get_final_completion().choices[0].message.parsed == message.parsed


def test_a_required_call_and_its_result(dense):
    messages = [{"role": "user", "content": "What is the weather in Paris?"}]
    fields = ASKED | {
        "messages": messages,
        "tools": [openai.pydantic_function_tool(Weather)],
        "max_tokens": 64,
    }
    with dense.chat.completions.stream(**fields, tool_choice="required", parallel_tool_calls=False) as stream:
        (choice,) = stream.get_final_completion().choices
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, call.function.parsed_arguments) == ("tool_calls", Weather(city="Paris"))

    messages += [
        choice.message,
        {"role": "tool", "tool_call_id": call.id, "content": "It is snowing in Paris."},
    ]
    named = {"type": "function", "function": {"name": "Weather"}}
    (again,) = dense.chat.completions.parse(**fields, tool_choice=named).choices[0].message.tool_calls
    assert again.id != call.id
    assert isinstance(again.function.parsed_arguments, Weather)


def test_faults_raise_the_sdks_own_errors(dense):
    with pytest.raises(openai.LengthFinishReasonError):
        dense.chat.completions.parse(**ASKED, response_format=Capital, max_tokens=2)
    with pytest.raises(openai.NotFoundError) as missing:
        dense.chat.completions.create(**ASKED | {"model": "other"})
    assert missing.value.code == "model_not_found"
    with pytest.raises(openai.BadRequestError) as refused:
        chat(dense, "word " * 20_000, stream=True)
    assert (refused.value.code, refused.value.param) == ("context_length_exceeded", "messages")
    with pytest.raises(openai.AuthenticationError):
        chat(dense.with_options(api_key="other"), QUESTION)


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
    # The perplexity of so short a text is too noisy for a bound of 0.5%.
    fp8_cache = quality.score_with_skimd(REAL_MODEL, DEVICE, tokens, "none", "--kv-cache-dtype", "fp8")
    assert 0 < fp8_cache.error(bf16) < quality.MAX_LOGPROB_ERROR
