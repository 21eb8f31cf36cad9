"""The benchmarks' own code, on the CPU at tiny shapes."""

import json
import math
import os
import re
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

from tests.bench import abi, gemm
from tests.bench.attention import check_choice
from tests.bench.harness import Figures, Harness, Settings, WrongResultError, check_close
from tests.bench.main import Sweep
from tests.bench.shape import TINY, Shape
from tests.bench.step import Step, charge, read_bytes
from tests.bench.worker import alternate, median_figures
from tests.paths import BUILD, ROOT

pytestmark = pytest.mark.unsanitized

FAILING_JOBS = """
import os, signal
from tests.bench.harness import Settings
from tests.bench.shape import TINY
from tests.bench.worker import Worker

def dies(harness): os.kill(os.getpid(), signal.SIGKILL)
def hangs(harness): signal.pause()
def raises(harness): 1 / 0
def works(harness): return 7

worker = Worker(Settings("cpu", TINY, "auto", False, False), 60)
results = []
for job in [dies, works, hangs, works, raises, works]:
    worker.timeout_s = 0.1 if job is hangs else 60
    results.append(worker.measure(job.__name__, job))
worker.close()
print(results, *worker.failures, sep="\\n")
"""


def bench(*arguments):
    command = [ROOT / "tests/bench/run", "--rounds", "1", *arguments]
    env = os.environ | {"SKIMD_PYTHON": sys.executable}
    result = subprocess.run(command, env=env, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def test_every_case_runs(tmp_path):
    table = bench(
        "sweep|long|sala|", "--device", "cpu", "--stages", "--kernels", "--json", tmp_path / "figures"
    )
    records = [json.loads(line) for line in (tmp_path / "figures").read_text().splitlines()]
    cases = {record["case"]: record for record in records}
    assert {case.split("/")[0] for case in cases} == {
        "gemm",
        "four-bit",
        "experts",
        "dense",
        "window",
        "fp8-cache",
        "infllm",
        "indexed",
        "linear",
        "gated-delta",
        "nsa",
        "step",
        "serve",
        "speculate",
    }
    assert cases["serve/sweep/512/decode"]["peer"] > 0
    assert "serve/long/1024" in cases
    for record in records:
        assert record.keys() == {"case", "card", "ours", "peer", "peer_name", "floor", "unit"}
        assert record["ours"] > 0
        assert record["peer"] or record["case"].startswith(
            ("serve/", "step/", "linear/", "gated-delta/", "nsa/", "experts/", "speculate/replay/")
        )
    assert "top_blocks" in table
    assert "neighbouring tokens share" in table.partition("serve/")[2]


def test_a_whole_model_runs_beside_another_server(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(TINY.config(1024)))
    beside = f"{BUILD / 'skimd'} --device cpu --speculative-config none"
    flags = ["--config", tmp_path / "config.json", "--flags=--max-num-seqs 8", "--beside", beside]
    bench("--device", "cpu", *flags, "--json", tmp_path / "figures")
    records = [json.loads(line) for line in (tmp_path / "figures").read_text().splitlines()]
    assert {record["case"].split("/")[1] for record in records} == {
        "first",
        "token",
        "batch",
        "poisson",
        "again",
    }
    assert all(record["ours"] > 0 and record["peer"] > 0 for record in records)


def test_slow_cases_need_their_word():
    sweep = Sweep("sweep", [64, 512], True, "")
    assert not sweep.chosen(re.compile("serve"))
    assert sweep.chosen(re.compile("sweep/.*/decode")) == ["serve/sweep/64/decode", "serve/sweep/512/decode"]


def test_overlapping_kernels_are_charged_once():
    spans = [(10, 14), (11, 20), (12, 19), (23, 25)]
    assert charge(["a", "b", "c", "a"], spans) == {"a": 4 + 5, "b": 6, "c": 0}


def test_the_rooflines_of_the_stages_sum_to_the_whole():
    for length in 1024, 131072:
        assert sum(read_bytes(Shape(), 3, length).values()) == Shape().step_read_bytes(3, length)


def test_options_choose_cases_group_and_order():
    table = bench("infllm/decode", "--device", "cpu", "--no-peers", "--group", "3", "--sparse-order", "fsa")
    assert [row.split()[0] for row in table.splitlines()[2:]] == ["infllm/decode/3x1024/g3/fsa"]
    assert "on the CPU" not in table


def test_a_failure_hides_no_other_case():
    command = [sys.executable, "-c", FAILING_JOBS]
    lines = subprocess.check_output(command, cwd=ROOT, text=True, timeout=600).splitlines()
    assert lines[:3] == [
        "[None, 7, None, 7, None, 7]",
        "dies: the process died with status -9",
        "hangs: no result within 0.1 s",
    ]
    assert lines[3].startswith("raises: ZeroDivisionError")


def test_the_sides_go_first_by_turns_and_a_failure_voids_only_its_own():
    order, times = [], iter([5, 1, 2, 9, 4, None])

    def measure(what, _):
        order.append(what)
        return next(times, 7)

    ours, baselines = alternate(SimpleNamespace(measure=measure), 4, "a", id, id)
    assert order == ["a", "a, baseline", "a, baseline", "a", "a", "a, baseline", "a"]
    assert (ours, baselines) == ([5, 9, 4, 7], [])
    assert median_figures([Figures(seconds) for seconds in ours[:3]]) == Figures(
        5, notes=["3 rounds: -20.0% to +80.0%"]
    )


@pytest.fixture(scope="module")
def harness():
    return Harness(Settings("cpu", TINY, "auto", False, False))


@pytest.mark.parametrize("length", [64, 512])
@pytest.mark.parametrize(
    ("stage", "is_in_replay_alone"), [("attention", False), ("attention", True), ("down", False)]
)
def test_a_step_that_lacks_an_operation_fails_the_check(harness, length, stage, is_in_replay_alone):
    step = Step(harness, 2, length)
    last = max(i for i, (name, _) in enumerate(step.forward) if name == stage)
    faulty = [*step.forward[:last], (stage, lambda: None), *step.forward[last + 1 :]]
    replay = harness.capture([work for _, work in faulty + step.sample])
    step.forward = step.forward if is_in_replay_alone else faulty
    with pytest.raises(WrongResultError):
        step.check(replay)


def test_a_chain_of_gemms_that_lacks_its_last_fails_the_check(harness, monkeypatch):
    capture = harness.capture
    monkeypatch.setattr(harness, "capture", lambda works: capture(works) and capture(works[:-1]))
    with pytest.raises(WrongResultError, match="chain"):
        gemm.ours(abi.ROWS_DECODE, 1, 128, 128, harness)


@pytest.mark.parametrize("wrong", [1.1, math.nan])
def test_one_wrong_row_fails_the_check(wrong):
    got = torch.ones(1000, 4)
    got[500, 0] = wrong
    with pytest.raises(WrongResultError):
        check_close("it", got, torch.ones(1000, 4), 0.01)


@pytest.mark.parametrize("chosen", [[0, 1], [3, 1], [1, 1], [-1, 1], [1, 4]])
def test_a_wrong_choice_of_blocks_fails_the_check(chosen):
    scores = torch.tensor([[1.0, 3.0, 2.0, 1.99]])
    assert check_choice("it", torch.tensor([[1, 3]]), scores).tolist() == [[False, True, False, True]]
    with pytest.raises(WrongResultError):
        check_choice("it", torch.tensor([chosen]), scores)


def test_the_shape_has_the_published_number_of_parameters():
    assert sum(map(math.prod, Shape().tensors().values())) == 8_185_253_888
