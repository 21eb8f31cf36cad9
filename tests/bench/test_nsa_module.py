"""libskim's NSA module on $SKIMD_TEST_DEVICE: against fp64, against the published one, and as documented."""

import os
import re
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from safetensors import safe_open

from tests.bench import compare_nsa, nsa_reference
from tests.bench.harness import Harness, Settings
from tests.bench.nsa import step
from tests.bench.nsa_module import PARAMETERS, Layer, Module
from tests.bench.nsa_reference import relative_error
from tests.bench.shape import TINY
from tests.paths import BUILD, ROOT

pytestmark = pytest.mark.unsanitized

DEVICE = os.environ.get("SKIMD_TEST_DEVICE", "cpu")
ORDERS = ["query", "fsa"] if DEVICE == "cuda" else ["auto"]
SMALL = Layer(hidden=72, n_kv_heads=2, head_dim=64, topk=4, sliding_keys=40)
MEAN = {"window_tokens": 16, "block_tokens": 16, "learned": False, "gate_per_head": True}


def new_harness():
    """It makes its stream the current one."""
    if DEVICE == "cuda":
        torch.cuda.synchronize()
    return Harness(Settings(DEVICE, TINY, "auto", False, False))


@pytest.fixture
def harness():
    return new_harness()


def random_inputs(layer, lengths):
    torch.manual_seed(0)
    return layer.random(DEVICE, sum(lengths), layer.hidden).requires_grad_(), layer.random_parameters(DEVICE)


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize(
    ("layer", "lengths"),
    [
        (SMALL, [401, 1, 31, 64]),
        (replace(SMALL, group=3, n_kv_heads=1, head_dim=128, dtype="fp16", gate_per_head=True), [333]),
        (replace(SMALL, n_kv_heads=1, block_tokens=128, window_tokens=64, window_stride=32), [700]),
        (replace(SMALL, **MEAN, group=16, n_kv_heads=1, init_blocks=0, local_blocks=1), [150, 15]),
    ],
)
def test_both_passes_match_fp64(harness, layer, lengths, order):
    module = Module(harness, layer, lengths, order, chunk_rows=192)
    print(nsa_reference.check(module, layer, lengths, *random_inputs(layer, lengths)))


@pytest.mark.parametrize("order", ORDERS)
def test_every_run_gives_the_same_bits(harness, order):
    lengths = [9000, 3000] if DEVICE == "cuda" else [300, 50]
    x, parameters = random_inputs(SMALL, lengths)
    first, second = (
        step(Module(harness, SMALL, lengths, order), x, parameters, x.detach()) for _ in range(2)
    )
    assert all(map(torch.equal, first, second))


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("name", ["nsa-g1", "nsa-g4"])
def test_the_published_module_agrees_given_its_blocks(harness, name, order):
    path = Path(os.environ.get("SKIMD_TEST_DATA", "")) / "vectors" / "ops" / f"{name}.safetensors"
    if not path.is_file():
        pytest.skip(f"SKIMD_TEST_DATA has no vectors/ops/{path.name}")
    file = safe_open(path, "pt", DEVICE)
    sizes, stored = {key: int(value) for key, value in file.metadata().items()}, file.get_tensor
    layer = Layer(
        hidden=128,
        n_kv_heads=1,
        group=sizes["q_heads"],
        block_tokens=sizes["block_size"],
        topk=sizes["topk"],
        sliding_keys=sizes["window_size"] + 1,
    )
    names = [f"{name}.weight" for name in PARAMETERS[:4]] + ["gate.0.weight", *PARAMETERS[5:]]
    x, parameters = stored("x").requires_grad_(), [stored(name).requires_grad_() for name in names]
    module = Module(harness, layer, stored("cu_seqlens").diff().tolist(), order)
    blocks = stored("selected_blocks")
    chosen, sparse = blocks[..., 1:-2], blocks[..., -1] >= layer.topk
    if layer.group == 1:  # With more heads, it scores by the first alone.
        module(x, parameters)
        assert (module.chosen == chosen).all(-1)[sparse].float().mean() > 0.97

    module.chosen, module.keep_chosen = chosen.contiguous(), True
    y, _, *gradients = step(module, x, parameters, stored("dy"))
    errors = [relative_error(got, stored(f"grad.{name}")) for name, got in zip(names, gradients, strict=True)]
    print(f"{name}: y {relative_error(y, stored('y')):.4f}, gradients up to {max(errors):.4f}")
    assert relative_error(y, stored("y")) <= 0.02
    assert all(error <= 0.03 for error in errors)


@pytest.mark.parametrize(
    ("changes", "lengths", "message"),
    [
        ({"head_dim": 96}, [8], "head_dim is 96"),
        ({"hidden": 70}, [8], "hidden_size is 70"),
        ({"group": 17}, [8], "34 heads"),
        ({"block_tokens": 48}, [8], "powers of two"),
        ({"topk": 2}, [8], "top-k must cover"),
        ({"learned": False}, [8], "mean pooling"),
        ({}, [8, 0], r"cu_seqlens\[2\] is 8"),
        ({}, [], "at least one sequence"),
    ],
)
def test_bad_sizes_are_refused_by_name(harness, changes, lengths, message):
    with pytest.raises(ValueError, match=message):
        Module(harness, replace(SMALL, **changes), lengths)


def test_the_comparison_aligns(capsys):
    sizes = "--seqlens 100 20 --group 2 --block-size 16 --topk 4 --hidden-size 64 --kv-heads 1 --dtype fp16"
    assert compare_nsa.main([*sizes.split(), "--device", DEVICE]) == 0
    report = capsys.readouterr().out
    assert report.count("ALIGNED") == 9
    assert "1F1B" in report


def test_the_comparison_sees_rows_that_change_places(capsys):
    tensors = [torch.randn(8, 8) for _ in range(9)]
    assert not compare_nsa.compare_results(tensors, [tensors[0].flip(0), *tensors[1:]], torch.bfloat16)
    assert "8 of 9: mostly aligned" in capsys.readouterr().out


def test_the_documented_example_runs(monkeypatch):
    (code,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/internals/nsa.md").read_text(), re.DOTALL)
    example = {}
    exec(code.replace("build/", f"{BUILD}/").replace('on = "cuda"', f'on = "{DEVICE}"'), example)
    layer = Layer(hidden=256, n_kv_heads=1, group=2, head_dim=64, topk=4, sliding_keys=129)
    monkeypatch.setattr(Layer, "inv_freq", lambda _: example["inv_freq"])
    x, parameters = example["x"], example["parameters"]
    module = Module(new_harness(), layer, [300, 100])
    _, *gradients = step(module, x, parameters, torch.ones_like(x))
    for tensor, gradient in zip([x, *parameters], gradients, strict=True):
        assert relative_error(tensor.grad, gradient) < 0.01
