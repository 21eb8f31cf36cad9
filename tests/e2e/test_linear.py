"""BDH's text, and the command that times linear attention."""

import json
import os
import subprocess
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

from tests.e2e.server import environment
from tests.paths import BUILD

N_LAYERS, WIDTH, N_HEADS, LATENTS, THRESHOLD = 2, 24, 3, 40, 0.1
CONFIG = {
    "model_type": "bdh",
    "n_layer": N_LAYERS,
    "n_embd": WIDTH,
    "n_head": N_HEADS,
    "mlp_internal_dim_multiplier": N_HEADS * LATENTS // WIDTH,
    "vocab_size": 256,
    "relu_threshold": THRESHOLD,
}


def write_bdh(folder, prefix="", **changes):
    config = CONFIG | changes
    shapes = {
        "embed.weight": (config["vocab_size"], WIDTH),
        "encoder": (N_HEADS, WIDTH, LATENTS),
        "encoder_v": (N_HEADS, WIDTH, LATENTS),
        "decoder": (N_HEADS * LATENTS, WIDTH),
        "lm_head": (WIDTH, config["vocab_size"]),
        "lm_gate": (WIDTH, 1),
    }
    draw = np.random.default_rng(1).normal
    weights = {name: draw(0, WIDTH**-0.5, shape).astype(np.float32) for name, shape in shapes.items()}
    save_file({prefix + name: values for name, values in weights.items()}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    return {name: values.astype(np.float64) for name, values in weights.items()}


def layer_norm(x):
    return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5)


def rotate(u, rotation):
    n = np.arange(LATENTS)
    angles = np.arange(u.shape[1])[:, None] * 65536.0 ** (
        -(n // 2 * 2 if rotation == "rope" else n) / LATENTS
    )
    if rotation == "pope":
        return np.concatenate([np.logaddexp(0, u) * f(angles) for f in (np.cos, np.sin)], axis=-1)
    return u if rotation == "alibi" else u * np.cos(angles) + u[..., n ^ 1] * np.sin(angles) * (n % 2 * 2 - 1)


def reference_logprobs(weights, tokens, rotation, normalised):
    x = layer_norm(weights["embed.weight"][tokens])
    ages = np.subtract.outer(*[np.arange(len(tokens))] * 2).clip(0)
    penalties = (rotation == "alibi") * 2.0 ** (-np.arange(N_HEADS) / N_HEADS)[:, None, None] * ages
    for _ in range(N_LAYERS):
        u = np.maximum(x @ weights["encoder"] - THRESHOLD, 0)
        r = rotate(u, rotation)
        scores = r @ r.transpose(0, 2, 1)
        scores = (ages > 0) * (scores - penalties if normalised else scores * np.exp(-penalties))
        if normalised:
            scores /= np.abs(scores).sum(-1, keepdims=True) + 1e-6
        gated = u * np.maximum(layer_norm(scores @ x) @ weights["encoder_v"] - THRESHOLD, 0)
        x = layer_norm(x + layer_norm(np.concatenate(gated, axis=-1) @ weights["decoder"]))
    logits = x[:-1] @ weights["lm_head"]
    return logits[np.arange(len(logits)), tokens[1:]] - np.log(np.exp(logits).sum(-1))


@pytest.mark.parametrize("normalised", [False, True])
@pytest.mark.parametrize("rotation", ["rope", "pope", "alibi"])
def test_bdh_follows_its_formulas(serve, tmp_path, rotation, normalised):
    prefix = "_orig_mod." if normalised else ""
    weights = write_bdh(tmp_path, prefix, rotary_embedding=rotation, normalize_attention=normalised)
    server = serve(tmp_path, "--max-num-batched-tokens", 64, "--max-model-len", 256)
    text = "Größe " * 15
    prompt = list(text.encode())
    fields = {"max_tokens": 20, "seed": 1}
    reply = server.ask("/v1/packed", tokens=prompt, cu_seqlens=[0, len(prompt)], **fields)
    want = reference_logprobs(weights, prompt + reply["tokens"], rotation, normalised)
    np.testing.assert_allclose(reply["logprobs"], want[-20:], atol=1e-3)

    (choice,) = server.ask("/v1/completions", prompt=text, echo=True, logprobs=0, **fields)["choices"]
    np.testing.assert_allclose(choice["logprobs"]["token_logprobs"][1:], want, atol=1e-3)
    assert choice["text"] == text + bytes(reply["tokens"]).decode(errors="replace")


def test_characters_outside_the_table(serve, tmp_path):
    table = {"vocab_size": 4, "characters": ["\0", "?", "é", "a"], "bos_token_id": 0}
    echo = {"echo": True, "max_tokens": 0}
    write_bdh(tmp_path, **table)
    reply = serve(tmp_path).post("/v1/completions", {"prompt": "éx"})
    assert reply.status == 400
    assert "character at byte 2" in reply.error["message"]

    write_bdh(tmp_path, **table, unk_token_id=1)
    server = serve(tmp_path)
    assert server.ask("/v1/completions", prompt="aé€", **echo)["usage"]["prompt_tokens"] == 3
    assert server.ask("/v1/completions", prompt=[0, 3, 2, 1], **echo)["choices"][0]["text"] == "aé?"


def test_shakespeare_writes_english(serve):
    folder = Path(os.environ.get("SKIMD_TEST_DATA", "")) / "vectors/models/bdh-shakespeare"
    if not folder.is_dir():
        pytest.skip("SKIMD_TEST_DATA has no vectors/models/bdh-shakespeare")
    server = serve(folder)
    for case in json.loads((folder / "expected.json").read_text())["greedy"]:
        reply = server.ask(
            "/v1/completions", prompt=case["prompt"], max_tokens=len(case["text"]), temperature=0
        )
        assert reply["choices"][0]["text"] == case["text"]


def bench_linear(*flags):
    command = [BUILD / "skimd", "bench-linear", *flags]
    return subprocess.run(command, env=environment(), capture_output=True, text=True, timeout=60)


@pytest.mark.parametrize(
    ("flags", "size"), [([], (512, 64)), (["--tokens", "3", "--head-dim=301"], (3, 301))]
)
def test_the_benchmark_reports_and_exits_by_its_times(flags, size):
    result = bench_linear(*flags)
    report = {key: int(value) for key, value in (line.split("=") for line in result.stdout.splitlines())}
    assert list(report) == ["n_tokens", "head_dim", "linear_ns", "softmax_ns", "softmax_over_linear_x100"]
    n_tokens, head_dim, linear_ns, softmax_ns, ratio = report.values()
    assert (n_tokens, head_dim) == size
    assert ratio == 100 * softmax_ns // linear_ns
    assert result.returncode == (0 if linear_ns < softmax_ns else 80)


@pytest.mark.parametrize("flags", [["--tokens", "0"], ["--head-dim", "5000"], ["--port", "1"], ["model"]])
def test_the_benchmark_refuses_bad_flags(flags):
    result = bench_linear(*flags)
    assert (result.returncode, result.stdout) == (2, "")
    assert flags[0] in result.stderr
