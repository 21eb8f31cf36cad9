"""Two replicas behind vllm-router, as deploy/router.sh starts it."""

import json
import random
import string
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.deploy.tools import DEPLOY, fetch, running
from tests.e2e.server import TIMEOUT_S, free_port, wait_for

PREFIXES = ["".join(random.Random(i).choices(string.ascii_lowercase, k=300)) for i in range(16)]
N_CLIENTS, N_TOKENS = 8, 16


@pytest.fixture
def replicas(serve, model, fault):
    return [
        serve(
            model,
            "--served-model-name",
            "tiny",
            "--api-key",
            "sesame",
            "--shutdown-timeout",
            TIMEOUT_S,
            **fault.options,
        )
        for _ in range(2)
    ]


@pytest.fixture
def ask(replicas):
    """Sends a prompt through the router, on either route, and returns the usage of its whole answer."""
    port = free_port()
    url = f"http://127.0.0.1:{port}"

    def ask(text, chat, stream=False):
        body = {"model": "tiny", "max_tokens": N_TOKENS, "ignore_eos": True}
        body |= {"messages": [{"role": "user", "content": text}]} if chat else {"prompt": text}
        body |= {"stream": True, "stream_options": {"include_usage": True}} if stream else {}
        reply = fetch(
            f"{url}/v1/{'chat/' * chat}completions", json.dumps(body).encode(), Authorization="Bearer sesame"
        ).decode()
        if stream:
            *_, last, done, _ = reply.split("\n\n")
            assert done == "data: [DONE]"
            reply = last.removeprefix("data: ")
        usage = json.loads(reply)["usage"]
        assert usage["completion_tokens"] == N_TOKENS
        return usage

    flags = ["--port", port, "--prometheus-port", free_port(), "--log-level", "error"]
    with running(
        DEPLOY / "router.sh",
        *flags,
        "--worker-urls",
        *(replica.url for replica in replicas),
        ready_url=f"{url}/health",
    ):
        yield ask


def n_answered(replica):
    return replica.metric("vllm:request_success_total", finished_reason="length")


@pytest.mark.parametrize("chat", [False, True], ids=["completions", "chat"])
def test_a_repeated_prefix_goes_to_the_replica_that_has_it(replicas, ask, chat, fault):
    fault.begin("slow")  # New prefixes go to the less busy replica, so they must overlap to spread.
    with ThreadPoolExecutor(len(PREFIXES)) as pool:
        firsts = list(pool.map(lambda prefix: ask(prefix + "?", chat), PREFIXES))
    fault.end("slow")
    assert all(usage["prompt_tokens_details"]["cached_tokens"] == 0 for usage in firsts)
    shares = [n_answered(replica) for replica in replicas]
    assert min(shares) > 0

    for prefix in random.Random(0).sample(PREFIXES, len(PREFIXES)):
        assert ask(prefix + " and more", chat)["prompt_tokens_details"]["cached_tokens"] >= 256
    assert [n_answered(replica) for replica in replicas] == [2 * share for share in shares]


def test_draining_a_replica_under_load_loses_no_request(replicas, ask, fault):
    leaving, staying = replicas
    done = threading.Event()

    def client(index):
        while not done.is_set():
            ask(PREFIXES[index], chat=index % 2 == 0, stream=index % 4 < 2)

    fault.begin("slow")
    with ThreadPoolExecutor(N_CLIENTS) as pool:
        clients = [pool.submit(client, index) for index in range(N_CLIENTS)]

        def wait_until(condition, what):
            wait_for(lambda: condition() or any(future.done() for future in clients), what)

        try:
            wait_until(lambda: min(map(n_answered, replicas)) > 0, "both replicas to answer")
            fault.begin("hold")
            wait_until(lambda: leaving.metric("vllm:num_requests_running") > 0, "an open request")
            leaving.process.terminate()
            leaving.wait_for_log("shutting down: the open requests")
            fault.end("hold")
            assert leaving.wait_for_exit() == 0
            goal = n_answered(staying) + 2 * N_CLIENTS
            wait_until(lambda: n_answered(staying) >= goal, "the other replica to take over")
        finally:
            done.set()
        for future in clients:
            future.result()
