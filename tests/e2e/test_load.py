"""The load script, and with it a short soak."""

import json
from xml.etree import ElementTree

import pytest

from tests.load import main


@pytest.fixture
def load(tmp_path):
    def run(server, command, status=0):
        path = tmp_path / "figures.json"
        assert (
            main.main([*command.split(), "--url", server.url, "--seed", "1", "--json", str(path)]) == status
        )
        return json.loads(path.read_text())

    return run


def test_a_soak_in_a_pool_so_small_that_it_preempts(load, serve, model):
    server = serve(model, "--kv-cache-tokens", 512)
    figures = load(
        server, "soak --requests 120 --prompt-tokens 1-16 --output-tokens 1-200 --prefix-tokens 64"
    )
    assert figures["requests"].keys() == {"ok", "hung up", "refused"}
    assert server.metric("vllm:num_preemptions_total") > 0


def test_poisson_arrivals_and_the_plot(load, server, tmp_path):
    lengths = "--token-ids 256 --prompt-tokens 10 --output-tokens 4 --prefixes 1 --prefix-tokens 64"
    figures = load(server, f"load --requests 20 --rate 500 {lengths} --plot {tmp_path}/plot.svg")
    assert figures["tokens"] == {"prompt": 20 * 74, "cached": 19 * 64, "output": 20 * 4}
    assert ElementTree.parse(tmp_path / "plot.svg").find("{*}polyline") is not None


def test_a_failure_is_reported(load, server):
    figures = load(server, "load --requests 2 --prompt-tokens 5000", status=1)
    assert figures["requests"] == {"failed": 2}
    assert "maximum context length" in figures["failures"][0]


def test_a_second_question(load, server):
    figures = load(server, "cached --chat --document-tokens 600")
    assert figures["prompt_tokens"] > figures["cached_tokens"] >= 448


def test_a_long_prefill_holds_up_neither_a_stream_nor_a_short_request(load, serve, model, fault):
    server = serve(model, "--max-num-batched-tokens", 64, **fault.options)
    fault.begin("slow")
    assert load(server, "gap --token-ids 256 --document-tokens 1000 --short-after 0.05")["short_came_first"]
