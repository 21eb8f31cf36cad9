"""What a client that comes back finds in the cache."""

import itertools
import time

from tests.e2e.server import DEVICE, wait_for
from tests.e2e.test_lifecycle import run

COMPLETIONS = "/v1/completions"
GREEDY = {"temperature": 0, "ignore_eos": True, "logprobs": 2, "return_token_ids": True}


def ask(server, prompt, max_tokens=4, **fields):
    """The choice, and how many tokens were cached."""
    reply = server.ask(COMPLETIONS, prompt=prompt, max_tokens=max_tokens, **GREEDY | fields)
    return reply["choices"][0], reply["usage"]["prompt_tokens_details"]["cached_tokens"]


def test_a_request_resumes_after_a_hang_up(serve, model, fault):
    server = serve(model, "--max-num-batched-tokens", 64, **fault.options)
    prompt = [3 + i % 200 for i in range(990)]
    fault.begin("step")
    call = server.send("POST", COMPLETIONS, {"prompt": prompt})
    for _ in range(12):
        fault.begin("go")
        wait_for(lambda: not (fault.folder / "go").exists(), "a step")
    call.hang_up()
    server.wait_for_metric("vllm:request_success_total", 1, finished_reason="abort")
    fault.end("step")
    server.wait_for_metric("vllm:num_requests_running", 0)
    choice, n_cached = ask(server, prompt)
    n_steps_queued = 1 if DEVICE == "cpu" else 2
    assert 12 * 64 <= n_cached <= (12 + n_steps_queued) * 64
    assert (choice, 0) == ask(server, prompt, cache_salt="new")


def test_the_next_turn_starts_from_the_answer_once_the_server_has_been_idle(serve, model):
    server = serve(model)
    for attempt in itertools.count(1):  # Nothing shows when an idle prefill has ended.
        prompt = [attempt] * 100
        turn = prompt + ask(server, prompt, 200)[0]["token_ids"] + [5] * 10
        time.sleep(0.25 * attempt)
        choice, n_cached = ask(server, turn)
        if n_cached == 256:
            break
        assert attempt < 10
    assert (choice, 0) == ask(server, turn, cache_salt="new")


def test_a_host_tier_that_does_not_fit_is_refused(model):
    for gib, words in [(1 << 20, "lower --kv-offloading-size"), (1e-9, "raise --kv-offloading-size")]:
        result = run("serve", model, "--port", 0, "--device", "cpu", "--kv-offloading-size", gib)
        assert (result.returncode, words in result.stderr) == (1, True)
