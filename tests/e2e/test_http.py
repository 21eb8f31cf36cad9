"""Routes, connections, the key, metrics and the log."""

import contextlib
import itertools
import json
import re
import resource
import socket

import pytest

from tests.e2e.server import TIMEOUT_S, Call
from tests.e2e.tiny_model import CONTEXT, TEMPLATE
from tests.paths import ROOT

COMPLETIONS = "/v1/completions"
MAX_BODY_BYTES = 64 << 20


def test_models(client):
    assert [(model.id, model.max_model_len) for model in client.models.list()] == [
        ("tiny", CONTEXT),
        ("org/alias", CONTEXT),
    ]
    assert client.models.retrieve("org/alias").id == "org/alias"


@pytest.mark.parametrize(
    ("method", "path", "body", "status", "words"),
    [
        ("GET", "/chat/completions", None, 404, "under /v1"),
        ("GET", "/%ff%0a", None, 404, "no route"),
        ("GET", "/v1/models/other", None, 404, "does not exist"),
        ("POST", "/v1/embeddings", b"x" * 10**6, 404, "no route"),
        ("POST", "/reset_prefix_cache", None, 404, "--enable-reset-prefix-cache"),
        ("GET", COMPLETIONS, None, 405, "takes POST"),
        ("POST", "/health", b"{}", 405, "takes GET"),
        ("POST", COMPLETIONS, b"", 400, "empty"),
        ("POST", COMPLETIONS, b'{"prompt": ', 400, "not valid JSON"),
        ("POST", COMPLETIONS, b'{"prompt": "\xe9"}', 400, "not valid UTF-8"),
    ],
    ids=lambda value: "body" if isinstance(value, bytes) else None,
)
def test_errors_have_one_shape(server, method, path, body, status, words):
    reply = server.send(method, path, body).reply()
    assert (reply.status, reply.headers.get_content_type()) == (status, "application/json")
    assert list(reply.error) == ["message", "type", "param", "code"]
    assert words in reply.error["message"]


def test_one_connection_serves_many_kinds_of_request(server):
    connection = server.connect()
    connection.connect()
    first_socket = connection.sock
    for method, path, body, status in [
        ("POST", COMPLETIONS, b'{"prompt": "a", "stream": true}', 200),
        ("POST", "/nowhere", b"{}", 404),
        ("HEAD", "/health", None, 200),
        ("POST", COMPLETIONS, iter([b'{"prom', b'pt": "a"}']), 200),
        ("POST", COMPLETIONS, b"[", 400),
        ("GET", "/livez?verbose", None, 200),
    ]:
        connection.request(method, path, body, {"Content-Type": "application/json; charset=utf-8"})
        response = connection.getresponse()
        response.read()
        assert (response.status, connection.sock) == (status, first_socket)
    connection.close()


@pytest.mark.parametrize(("size_bytes", "status"), [(15, 100), (MAX_BODY_BYTES + 1, 413)])
def test_expect_continue(server, size_bytes, status):
    with socket.create_connection(("127.0.0.1", server.port), TIMEOUT_S) as raw, raw.makefile("rb") as lines:
        raw.sendall(
            b"POST /tokenize HTTP/1.1\r\nHost: x\r\nExpect: 100-continue\r\n"
            b"Content-Length: %d\r\n\r\n" % size_bytes
        )
        assert int(lines.readline().split()[1]) == status
        if status == 100:
            raw.sendall(b'{"prompt": "a"}')
            assert (lines.readline(), lines.readline()) == (b"\r\n", b"HTTP/1.1 200 OK\r\n")


def test_a_chunked_body_over_the_limit(server):
    assert server.post(COMPLETIONS, itertools.repeat(b" " * (1 << 20), 65)).status == 413


def test_more_than_a_thousand_connections(server):
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    if hard_limit < 2048:
        pytest.skip("the limit on open files is too low")
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
    connections = [server.connect() for _ in range(1100)]
    for connection in connections:
        connection.connect()
    assert server.get("/health").status == 200
    for connection in connections:
        connection.request("POST", COMPLETIONS, b'{"prompt": "~", "max_tokens": 1, "stream": true}')
        assert len(list(Call(connection).events())) == 1


def test_the_api_key(serve, model):
    server = serve(model, env={"SKIMD_API_KEY": "sesame"})
    assert {server.get(path).status for path in ["/health", "/livez", "/metrics", "/"]} == {200}
    assert {server.get(path).status for path in ["/version", "/openapi.yaml", "/tokenizer_info"]} == {401}
    assert server.get("/v1/models", {"Authorization": "bearer sesame"}).status == 200
    for value in ["", "Bearer", "Bearer sesam", "Bearer sesamesesame", "Basic sesame", "sesame"]:
        for reply in [
            server.post("/tokenize", {"prompt": "a"}, {"Authorization": value}),
            server.get("/v1/models"),
        ]:
            assert (reply.status, reply.error["code"]) == (401, "invalid_api_key")
    assert "sesam" not in server.log


def test_the_server_describes_itself(server):
    description = server.get("/openapi.yaml").body
    assert description == (ROOT / "proto/openapi.yaml").read_bytes()
    assert f"\n  version: {server.get('/version').json['version']}\n".encode() in description
    assert server.get("/tokenizer_info").json == {
        "bos_token": "<s>",
        "eos_token": "</s>",
        "pad_token": None,
        "unk_token": None,
        "chat_template": TEMPLATE,
    }
    page = server.get("/")
    assert page.headers.get_content_type() == "text/html"
    assert "default-src 'none'" in page.headers["Content-Security-Policy"]


def test_cors_is_for_the_listed_origins_only(server, serve, model):
    def preflight(to, origin):
        asks = {
            "Access-Control-Request-Method": "POST",
            "Access-Control-Request-Headers": "authorization,x-a",
        }
        return to.send("OPTIONS", COMPLETIONS, None, {"Origin": origin} | asks).reply()

    allow, origin = "Access-Control-Allow-Origin", "https://b.example"
    assert allow not in preflight(server, origin).headers
    assert preflight(serve(model, "--allowed-origins", "*"), origin).headers[allow] == "*"

    strict = serve(model, "--api-key", "k", "--allowed-origins", "http://a.example", origin)
    reply = preflight(strict, origin)
    assert (reply.status, reply.headers[allow]) == (200, origin)
    assert reply.headers["Access-Control-Allow-Headers"] == "authorization,x-a"
    for other in ["https://b.exampl", "https://b.example.org", "http://b.example", "null", ""]:
        assert allow not in preflight(strict, other).headers
    for key, status in [("k", 200), ("wrong", 401)]:
        headers = {"Origin": origin, "Authorization": f"Bearer {key}"}
        reply = strict.post(COMPLETIONS, {"prompt": "a", "stream": True}, headers)
        assert (reply.status, reply.headers[allow], reply.headers["Vary"]) == (status, origin, "Origin")


def test_a_silent_stream_gets_comments(serve, model, fault):
    server = serve(model, "--sse-keep-alive", 0.01, **fault.options)
    fault.begin("hold")
    call = server.send("POST", COMPLETIONS, {"prompt": "3,", "stream": True})
    with contextlib.closing(call.connection), call.connection.getresponse() as response:
        assert [response.readline() for _ in range(4)] == [b": keep-alive\n", b"\n"] * 2
        fault.end("hold")
        *events, done, _ = response.read().replace(b": keep-alive\n\n", b"").split(b"\n\n")
    text = "".join(json.loads(event.removeprefix(b"data: "))["choices"][0]["text"] for event in events)
    assert (text, done) == (" 4, 5, 6, 7.", b"data: [DONE]")


def test_reset_prefix_cache(serve, model):
    server = serve(model, "--enable-reset-prefix-cache")

    def n_cached():
        return server.ask(COMPLETIONS, prompt="a" * 100)["usage"]["prompt_tokens_details"]["cached_tokens"]

    assert [n_cached(), n_cached()] == [0, 64]
    assert server.post("/reset_prefix_cache", None).status == 200
    assert [n_cached(), n_cached()] == [0, 64]


def test_the_request_log_as_json(serve, model):
    server = serve(model, "--log-format", "json")
    server.post(COMPLETIONS, {"prompt": "secret,"}, {"X-Request-Id": 'a"b'})
    record = json.loads(server.wait_for_log(r"(?m)^.*/v1/completions.*\n")[0])
    expected = {
        "method": "POST",
        "path": COMPLETIONS,
        "status": 200,
        "id": 'a"b',
        "prompt": 8,
        "generated": 6,
    }
    assert {key: record[key] for key in expected} == expected


def test_request_ids_and_the_log(server):
    reply = server.post(COMPLETIONS, {"prompt": "secret,"}, {"X-Request-Id": "trace-1"})
    assert reply.headers["X-Request-Id"] == "trace-1"
    server.wait_for_log(r"POST /v1/completions 200 [\d.]+ ms id=trace-1 prompt=8 cached=0 generated=6\n")
    assert "secret" not in server.log

    made_up = server.get("/x%0askimd:%20forged", {"X-Request-Id": "a b\x1b"}).headers["X-Request-Id"]
    assert re.fullmatch("[0-9a-f]{32}", made_up)
    server.wait_for_log(made_up)
    assert "\nskimd: forged" not in server.log


def test_metrics(serve, model):
    name = 'a"b\\c'
    server = serve(model, "--served-model-name", name)

    def scrape():
        lines = [
            line for line in server.get("/metrics").body.decode().splitlines() if not line.startswith("#")
        ]
        series = dict(line.replace(f"model_name={json.dumps(name)}", "M").split(" ") for line in lines)
        assert all("{M" in key for key in series)
        return {key: float(value) for key, value in series.items()}

    before = scrape()
    assert (
        sum(before.values()) == before['vllm:cache_config_info{M,block_size="64",num_gpu_blocks="1024"}'] == 1
    )
    server.ask(COMPLETIONS, prompt=["1,", "abc"], max_tokens=9, temperature=0)
    server.post(COMPLETIONS, {})
    server.wait_for_metric("skimd:http_responses_total", 1, status="400")
    after = scrape()
    assert after.keys() == before.keys()
    expected = {
        "vllm:prompt_tokens_total{M}": 7,
        "vllm:generation_tokens_total{M}": 15,
        'vllm:request_success_total{M,finished_reason="stop"}': 1,
        'vllm:request_success_total{M,finished_reason="length"}': 1,
        "vllm:time_to_first_token_seconds_count{M}": 2,
        'vllm:inter_token_latency_seconds_bucket{M,le="+Inf"}': 13,
        "vllm:e2e_request_latency_seconds_count{M}": 2,
        "vllm:request_queue_time_seconds_count{M}": 2,
    }
    assert {key: after[key] for key in expected} == expected
