"""guidellm's load generator, on each route that generates text."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.e2e.server import TIMEOUT_S

N_REQUESTS, N_TOKENS = 8, 16


@pytest.mark.parametrize("route", ["/v1/chat/completions", "/v1/completions", "/v1/responses"])
def test_it_counts_what_the_server_counts(server, folder, tmp_path, route):
    counters = ["vllm:prompt_tokens_total", "vllm:generation_tokens_total"]
    before = [server.metric(name) for name in counters]
    options = {
        "--backend": f"kind=openai_http,target={server.url},request_format={route}",
        "--tokenizer": f"kind=huggingface_auto,model={folder}",
        "--profile": "kind=concurrent,streams=2",
        "--constraint": f"kind=max_requests,count={N_REQUESTS}",
        "--data": f"kind=synthetic_text,prompt_tokens=32,output_tokens={N_TOKENS}",
        "--output": "kind=json,path=report.json",
    }
    command = [Path(sys.executable).with_name("guidellm"), "run", "--disable-console"]
    subprocess.run(
        [*command, *(word for pair in options.items() for word in pair)],
        cwd=tmp_path,
        check=True,
        timeout=TIMEOUT_S,
    )
    (benchmark,) = json.loads((tmp_path / "report.json").read_text())["benchmarks"]
    requests = benchmark["requests"]
    assert (requests["errored"], requests["incomplete"]) == ([], [])
    assert [request["output_tokens"] for request in requests["successful"]] == [N_TOKENS] * N_REQUESTS
    assert all(request["output"] and request["time_to_first_token_ms"] for request in requests["successful"])
    counted = [
        sum(request[name] for request in requests["successful"])
        for name in ["prompt_tokens", "output_tokens"]
    ]
    assert counted == [server.metric(name) - start for name, start in zip(counters, before, strict=True)]
