"""The daemon on each kind of card, as far as the emulator can stand in for one."""

import json
import re
import subprocess

import pytest

from tests.e2e.server import TIMEOUT_S, environment
from tests.paths import BUILD

EMULATED = BUILD / "tests/kernels/skimd-emulated"
SM80 = ["--device", "cuda", "--cuda-kernels", "sm80"]

pytestmark = pytest.mark.skipif(not EMULATED.exists(), reason="the build has no emulator")

# Qwen3.8-27B in AWQ.
QWEN = {
    "architectures": ["Qwen3_5ForCausalLM"],
    "vocab_size": 248320,
    "hidden_size": 5120,
    "intermediate_size": 17408,
    "num_hidden_layers": 64,
    "layer_types": (["linear_attention"] * 3 + ["full_attention"]) * 16,
    "num_attention_heads": 24,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "partial_rotary_factor": 0.25,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 48,
    "max_position_embeddings": 262144,
    "quantization_config": {"quant_method": "awq", "version": "gemm", "bits": 4, "group_size": 128},
}


def check(model, *flags, card=86):
    command = [EMULATED, "check", model, *map(str, flags)]
    env = environment({"EMULATED_SM": str(card)})
    return subprocess.run(command, env=env, capture_output=True, text=True, timeout=TIMEOUT_S)


@pytest.fixture
def qwen(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(QWEN))
    return tmp_path


@pytest.mark.parametrize(("card", "kernels"), [("86", "sm80"), ("90", "sm90")])
def test_a_model_answers_as_on_the_cpu(model, serve, card, kernels):
    prompt = list(range(4, 74))
    flags = [
        "--quantization",
        "none",
        "--max-num-seqs",
        1,
        "--max-num-batched-tokens",
        64,
        "--max-model-len",
        128,
    ]
    emulated = serve(
        model,
        *flags,
        "--device",
        "cuda",
        "--cuda-kernels",
        kernels,
        program=EMULATED,
        env={"EMULATED_SM": card},
    )
    assert ("(sm80 kernels)" in emulated.log) == (kernels == "sm80")
    fields = {"echo": True, "logprobs": 0, "ignore_eos": True, "return_token_ids": True}
    found = emulated.ask("/v1/completions", prompt=prompt, max_tokens=6, seed=1, **fields)["choices"][0]
    cpu = serve(model, *flags, "--device", "cpu")
    scored = cpu.ask("/v1/completions", prompt=prompt + found["token_ids"][-6:], max_tokens=1, **fields)[
        "choices"
    ][0]
    expected = scored["logprobs"]["token_logprobs"][1:-1]
    assert found["logprobs"]["token_logprobs"][1:] == pytest.approx(expected, rel=0.01, abs=0.1)  # bf16, fp32


@pytest.mark.parametrize("flags", [[], ["--quantization", "fp8"]])
def test_fp8_is_for_the_weights_alone(model, flags):
    assert "FP8 weights only" in check(model, *SM80, *flags).stdout


# CUDA sees a little less than the card has, and a lookup's buffers take about as much as a request.
@pytest.mark.parametrize(
    ("card_gib", "speculation", "n_requests"), [(23.5, "none", 3), (23.5, "auto", 2), (24, "auto", 5)]
)
def test_a_27b_model_in_4_bits_takes_a_long_prompt_within_22_gib(qwen, card_gib, speculation, n_requests):
    result = check(qwen, *SM80, "--gpu-memory", card_gib, "--speculative-config", speculation)
    assert int(re.search(r"context +(\d+) tokens", result.stdout)[1]) >= 32768 + 1024
    assert int(re.search(r"(\d+) requests", result.stderr)[1]) >= n_requests
    assert int(re.search(r"(\d+) snapshots", result.stderr)[1]) >= 2
    parts = re.findall(r"(?:weights +|snapshots in |tokens in )([\d.]+) GiB", result.stdout + result.stderr)
    assert len(parts) == 3
    assert sum(map(float, parts)) < 0.9 * card_gib < 22


def test_slots_that_were_asked_for_do_not_give_way(qwen):
    assert "8 requests and 2 snapshots" in check(qwen, *SM80, "--gpu-memory", 24, "--max-num-seqs", 8).stderr


@pytest.mark.parametrize(
    ("card", "kernels", "reason"),
    [
        (75, "sm80", "7.5), but skimd needs 8.0 or later"),
        (120, "sm90", "12.0), but the sm90 kernels need a Hopper"),
    ],
)
def test_a_set_that_the_card_cannot_run_is_refused(model, card, kernels, reason):
    result = check(model, "--device", "cuda", "--cuda-kernels", kernels, card=card)
    assert result.returncode == 1
    assert reason in result.stderr


def test_auto_takes_the_card_s_set(model):
    assert re.search(r"device +Emulated GPU,", check(model, card=90).stdout)
    assert "Emulated GPU (sm80 kernels)" in check(model, card=89).stdout
    result = check(model, card=75)
    assert "Emulated GPU" not in result.stdout
    assert re.search(r"serving from the CPU: .* needs 8.0 or later", result.stderr)
