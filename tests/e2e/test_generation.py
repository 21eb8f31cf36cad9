"""Chat, completions and the packed route: what comes back, whole and streamed."""

import concurrent.futures
import itertools
import math

import openai
import pytest

from tests.e2e import tiny_model
from tests.e2e.tiny_model import BOS, CONTEXT, END_OF_TURN, EOS, PIECES

CHAT, COMPLETIONS, PACKED = "/v1/chat/completions", "/v1/completions", "/v1/packed"
HI = [{"role": "user", "content": "hi"}]


def babble(server, prompt="abc", **fields):
    return server.ask(COMPLETIONS, **{"prompt": prompt, "max_tokens": 24, "temperature": 0} | fields)[
        "choices"
    ][0]


def join(chunks, index=0):
    """The choice that a stream of completion chunks adds up to."""
    pieces = [choice for chunk in chunks for choice in chunk["choices"] if choice["index"] == index]
    assert [piece["finish_reason"] is None for piece in pieces] == [True] * (len(pieces) - 1) + [False]
    joined = pieces[0] | {
        "text": "".join(piece["text"] for piece in pieces),
        "finish_reason": pieces[-1]["finish_reason"],
    }
    if joined["logprobs"]:
        joined["logprobs"] = {
            key: [item for piece in pieces for item in piece["logprobs"][key]] for key in joined["logprobs"]
        }
    if "token_ids" in joined:
        joined["token_ids"] = [token for piece in pieces for token in piece["token_ids"]]
    return joined


def test_chat(client):
    reply = client.chat.completions.create(model="org/alias", messages=HI)
    assert (reply.object, reply.model) == ("chat.completion", "tiny")
    (choice,) = reply.choices
    assert (choice.message.role, choice.message.content) == ("assistant", "Hello there!")
    assert (choice.finish_reason, choice.logprobs) == ("stop", None)
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens, reply.usage.total_tokens) == (21, 4, 25)
    assert reply.id != client.chat.completions.create(model="tiny", messages=HI).id


def test_chat_through_the_stream_helper(client):
    with client.chat.completions.stream(model="tiny", messages=HI, logprobs=True) as stream:
        (choice,) = stream.get_final_completion().choices
    assert (choice.message.content, choice.finish_reason) == ("Hello there!", "stop")
    assert len(choice.logprobs.content) == 4


def test_chat_stream_has_the_role_first_and_usage_only_when_asked(server):
    *chunks, last = server.stream(CHAT, messages=HI, stream_options={"include_usage": True})
    assert len({(chunk["id"], chunk["created"], chunk["object"]) for chunk in [*chunks, last]}) == 1
    deltas = [chunk["choices"][0]["delta"] for chunk in chunks]
    assert [delta.get("role") for delta in deltas] == ["assistant"] + [None] * (len(deltas) - 1)
    assert deltas[0]["content"].startswith("Hello")
    assert (last["choices"], last["usage"]["completion_tokens"]) == ([], 4)
    assert all(chunk["choices"] for chunk in server.stream(CHAT, messages=HI))


def test_an_earlier_reply_can_be_sent_back_whole(client):
    earlier = client.chat.completions.create(model="tiny", messages=HI).choices[0].message
    reply = client.chat.completions.create(model="tiny", messages=[*HI, earlier.model_dump(), *HI])
    assert reply.choices[0].message.content == "Hello there!"


def test_chat_logprobs(client):
    reply = client.chat.completions.create(
        model="tiny", messages=HI, logprobs=True, top_logprobs=3, max_tokens=2
    )
    assert reply.choices[0].finish_reason == "length"
    entries = reply.choices[0].logprobs.content
    assert [(entry.token, bytes(entry.bytes)) for entry in entries] == [
        ("Hello", b"Hello"),
        (" there", b" there"),
    ]
    for entry in entries:
        top = [alternative.logprob for alternative in entry.top_logprobs]
        assert len(top) == 3
        assert top == sorted(top, reverse=True)
        assert entry.logprob == top[0] == pytest.approx(0, abs=1e-3)


def test_the_sdk_gets_typed_errors(client):
    with pytest.raises(openai.NotFoundError) as error:
        client.chat.completions.create(model="gpt-4", messages=HI)
    assert error.value.code == "model_not_found"
    with pytest.raises(openai.BadRequestError) as error:
        client.chat.completions.create(model="tiny", messages=HI, temperature=3, stream=True)
    assert error.value.param == "temperature"


@pytest.mark.parametrize(
    ("fields", "text", "n_tokens"),
    [
        ({"prompt": "~"}, "🦩 𠮷野家 ꙮ", 7),
        ({"prompt": "#"}, "<\ufffd\ufffd?\ufffd", 5),
        ({"prompt": "1, 2, 3,", "stop": ["5, 6"]}, " 4, ", 4),
        ({"prompt": "1, 2, 3,", "stop": "野"}, " 4, 5, 6, 7.", 6),
        ({"prompt": "1, 2, 3,", "stop": ["7.x", "5, 7"]}, " 4, 5, 6, 7.", 6),
        ({"prompt": "~", "stop": "野"}, "🦩 𠮷", 5),
        ({"prompt": "1, 2, 3,", "stop_token_ids": [PIECES.index(b"6,")]}, " 4, 5, ", 4),
        ({"prompt": "\n"}, "Hello there!", 4),
        ({"prompt": "\n", "skip_special_tokens": False}, "Hello there!", 4),
        ({"prompt": ":"}, " mat again", 4),
        ({"prompt": ":", "skip_special_tokens": False}, " mat<|turn|> again", 4),
    ],
)
def test_text_and_where_it_stops(server, fields, text, n_tokens):
    reply = server.ask(COMPLETIONS, **fields)
    assert (reply["choices"][0]["text"], reply["choices"][0]["finish_reason"]) == (text, "stop")
    assert reply["usage"]["completion_tokens"] == n_tokens
    assert join(server.stream(COMPLETIONS, **fields)) == reply["choices"][0]


def test_a_slow_engine_streams_one_chunk_a_token_in_whole_characters(serve, model, fault):
    server = serve(model, **fault.options)
    fault.begin("step")
    events = server.send("POST", COMPLETIONS, {"prompt": "~", "stream": True}).events()
    texts = []
    for _ in range(7):
        fault.begin("go")
        texts.append(next(events)["choices"][0]["text"])
    fault.end("step")
    assert texts == ["", "", "🦩 ", "𠮷", "野家 ", "ꙮ", ""]
    assert list(events) == []


def test_sentencepiece_keeps_the_first_space_after_a_prompt(serve, tmp_path):
    server = serve(tiny_model.write(tmp_path, "sentencepiece"))
    assert babble(server, "sat on the:")["text"] == " mat again"
    tokens = server.ask("/tokenize", prompt="sat on the:")["tokens"]
    assert babble(server, tokens, echo=True)["text"] == "sat on the: mat again"


def test_lengths(server):
    assert len(server.ask(COMPLETIONS, prompt="a", temperature=0)["choices"][0]["text"]) == 16
    assert len(babble(server, max_tokens=9, max_completion_tokens=3.0)["text"]) == 3
    cut = babble(server, "a" * (CONTEXT - 6), max_tokens=10**30)
    assert (len(cut["text"]), cut["finish_reason"]) == (5, "length")
    endless = babble(server, "\n", ignore_eos=True, max_tokens=9, return_token_ids=True)
    assert (endless["token_ids"][3], len(endless["token_ids"]), endless["finish_reason"]) == (
        END_OF_TURN,
        9,
        "length",
    )


@pytest.mark.parametrize(
    "fields", [{"temperature": 1e-30}, {"top_p": 1e-9}, {"top_p": 0}, {"top_k": 1}, {"min_p": 1}]
)
def test_extreme_sampling_is_greedy(server, fields):
    assert babble(server, **{"temperature": 1} | fields) == babble(server)


def test_seeds(server):
    def sample(**fields):
        return babble(server, temperature=2, max_tokens=40, ignore_eos=True, **fields)["text"]

    assert sample(seed=-(2**63)) == sample(seed=-(2**63)) != sample(seed=1)
    assert sample() != sample()


@pytest.mark.parametrize(
    "fields", [{"frequency_penalty": 2}, {"presence_penalty": 2}, {"repetition_penalty": 5}]
)
def test_penalties_spread_the_letters(server, fields):
    assert len(set(babble(server, **fields)["text"])) > len(set(babble(server)["text"]))


def test_generation_config_gives_the_defaults(serve, server, tmp_path):
    picky = serve(tiny_model.write(tmp_path, do_sample=True, top_k=1))
    assert babble(picky, temperature=None) == babble(server)
    assert babble(picky, temperature=2, top_k=-1, seed=5) == babble(server, temperature=2, seed=5)


def test_several_prompts_are_answered_as_if_alone(server):
    prompts = ["abc", "~", [BOS, *b"xyz"]]
    fields = {"max_tokens": 12, "seed": 7, "logprobs": 2, "echo": True, "return_token_ids": True}
    choices = server.ask(COMPLETIONS, prompt=prompts, **fields)["choices"]
    chunks = server.stream(COMPLETIONS, prompt=prompts, **fields)
    for index, prompt in enumerate(prompts):
        alone = server.ask(COMPLETIONS, prompt=prompt, **fields)["choices"][0]
        assert choices[index] == join(chunks, index) == alone | {"index": index}


def test_scoring_as_lm_evaluation_harness_does(server):
    generated = babble(server, [BOS, *b"abc"], max_tokens=6, logprobs=0, return_token_ids=True)
    tokens = [BOS, *b"abc", *generated["token_ids"]]
    scores = babble(server, [tokens], echo=True, logprobs=1, max_tokens=1)["logprobs"]
    assert {len(values) for values in scores.values()} == {len(tokens) + 1}
    assert scores["token_logprobs"][0] is scores["top_logprobs"][0] is None
    assert scores["token_logprobs"][4:-1] == pytest.approx(generated["logprobs"]["token_logprobs"], abs=0.5)
    assert scores["token_logprobs"][-1] == max(scores["top_logprobs"][-1].values())
    for name, logprob, top in list(
        zip(scores["tokens"], scores["token_logprobs"], scores["top_logprobs"], strict=True)
    )[1:]:
        assert top[name] == logprob


def test_echo_offsets_count_characters(server):
    choice = babble(server, "é<|end|>,", echo=True, logprobs=0, max_tokens=2)
    assert choice["text"] == "é<|end|>, 4, 5"
    assert choice["logprobs"]["tokens"] == ["<s>", r"bytes:\xc3", r"bytes:\xa9", "<|end|>", ",", " 4,", " 5"]
    assert choice["logprobs"]["text_offset"] == [0, 0, 0, 1, 8, 9, 12]


def test_the_whole_context_can_be_scored(server):
    prompt = "q" * (CONTEXT - 1)
    choice = babble(server, prompt, echo=True, logprobs=20, max_tokens=0)
    assert (choice["text"], choice["finish_reason"]) == (prompt, "length")
    assert len(choice["logprobs"]["token_logprobs"]) == CONTEXT
    assert all(math.isfinite(logprob) for logprob in choice["logprobs"]["token_logprobs"][1:])
    assert babble(server, "a", echo=True, max_tokens=0)["text"] == "a"


@pytest.mark.parametrize("n_tokens", [127, 128, 129])
def test_a_cache_hit_answers_as_a_miss(server, n_tokens):
    def ask(first, salt=None):
        reply = server.ask(
            COMPLETIONS, prompt=[first, *b"k" * (n_tokens - 1)], seed=1, logprobs=1, cache_salt=salt
        )
        return reply["choices"], reply["usage"]["prompt_tokens_details"]["cached_tokens"]

    miss, hit = ask(n_tokens), ask(n_tokens)
    assert (miss[1], hit) == (0, (miss[0], (n_tokens - 1) // 64 * 64))
    assert ask(n_tokens, "salt") == miss
    assert ask(n_tokens + 10)[1] == 0


def test_a_second_turn_is_the_same_from_the_cache(server):
    fields = {"seed": 3, "ignore_eos": True, "max_tokens": 80, "logprobs": True, "top_logprobs": 2}
    messages = [{"role": "user", "content": "a turn that ends within its third page " * 4}]
    messages += [server.ask(CHAT, messages=messages, **fields)["choices"][0]["message"], *HI]
    hit, miss = (server.ask(CHAT, messages=messages, cache_salt=salt, **fields) for salt in (None, "other"))
    assert [reply["usage"]["prompt_tokens_details"]["cached_tokens"] for reply in (hit, miss)] == [128, 0]
    assert hit["choices"] == miss["choices"]


def test_alone_or_in_a_crowd(server):
    prompts = [letter * (3 + 5 * i) for i, letter in enumerate("abcdefghijklmnopqrstuvwxyz")]
    alone = [babble(server, prompt, logprobs=1) for prompt in prompts]
    with concurrent.futures.ThreadPoolExecutor(len(prompts)) as pool:
        assert list(pool.map(lambda prompt: babble(server, prompt, logprobs=1), prompts)) == alone


def test_packed_equals_its_sequences_sent_alone(server):
    prompts, max_tokens = [[BOS, *b"abc"], [*b"1,"], [*b"z"]], [5, 20, 1]
    reply = server.ask(
        PACKED, tokens=[*itertools.chain(*prompts)], cu_seqlens=[0, 4, 6, 7], max_tokens=max_tokens, seed=3
    )
    alone = [
        babble(server, prompt, max_tokens=n, seed=3, temperature=1, logprobs=0, return_token_ids=True)
        for prompt, n in zip(prompts, max_tokens, strict=True)
    ]
    assert reply == {
        "tokens": [token for choice in alone for token in choice["token_ids"]],
        "cu_seqlens": [0, 5, 11, 12],
        "logprobs": [logprob for choice in alone for logprob in choice["logprobs"]["token_logprobs"]],
        "finish_reasons": ["length", "stop", "length"],
        "usage": {
            "prompt_tokens": 7,
            "completion_tokens": 12,
            "total_tokens": 19,
            "prompt_tokens_details": {"cached_tokens": 0},
        },
    }
    assert reply["tokens"][10] == EOS


def test_dummy_weights_without_a_tokenizer_serve_token_ids(serve, tmp_path):
    (tiny_model.write(tmp_path, None) / "model.safetensors").unlink()
    server = serve(tmp_path, "--load-format", "dummy")
    assert server.get("/v1/models").json["data"][0]["dummy_weights"] is True
    assert "weights are random" in server.log

    fields = {"prompt": [1, 2, 3], "max_tokens": 5, "ignore_eos": True, "seed": 1, "logprobs": 0}
    (choice,) = server.ask(COMPLETIONS, **fields, return_token_ids=True)["choices"]
    assert (choice["text"], choice["prompt_token_ids"], len(choice["token_ids"])) == ("", [1, 2, 3], 5)
    assert choice["logprobs"]["tokens"] == [f"token_id:{token}" for token in choice["token_ids"]]
    assert join(server.stream(COMPLETIONS, **fields))["token_ids"] == choice["token_ids"]
    for path, body in [
        (COMPLETIONS, {"prompt": "text"}),
        (COMPLETIONS, {"prompt": [1], "stop": "x"}),
        (CHAT, {"messages": HI}),
        ("/tokenize", {"prompt": "text"}),
        ("/detokenize", {"tokens": [1]}),
    ]:
        reply = server.post(path, body)
        assert reply.status == 400
        assert "no tokenizer.json" in reply.error["message"]
