"""Runs the benchmarks. docs/internals/testing.md says what each case measures."""

import argparse
import json
import os
import re
import shlex
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from importlib.util import find_spec
from itertools import product
from operator import attrgetter
from pathlib import Path
from typing import Any

import torch

from tests.bench import (
    attention,
    experts,
    extras,
    gated_delta,
    gemm,
    indexer,
    linear,
    many_tensors,
    nsa,
    quantised,
    serve,
    speculate,
    step,
    whole_model,
)
from tests.bench.abi import KV_FP8, MAX_GQA_GROUP, ROWS_DECODE, ROWS_PREFILL
from tests.bench.harness import Figures, Harness, Settings
from tests.bench.shape import TINY, Shape
from tests.bench.worker import Job, Worker, alternate, median, median_figures
from tests.paths import BUILD

TIMEOUT_S, SERVE_TIMEOUT_S, SWEEP_TIMEOUT_S, MODEL_TIMEOUT_S = 45, 180, 500, 1800
UNITS = {"us": 1e6, "ms": 1e3, "s": 1, "tokens/s": 1}
SOFTMAX, PLAIN = "skimd, softmax attention", "skimd, plain requests"
UNSPECULATED, BF16_CACHE = "skimd, no speculation", "skimd, bf16 cache"
ROW = "{:<44}{:>11}{:>11}{:>11}  {:<9}{:>9}{:>10}  {}"


@dataclass(frozen=True)
class Case:
    name: str
    unit: str
    ours: Callable[[Harness], Figures]
    baseline: Callable[[Harness], float] | None = None
    baseline_name: str | None = None


@dataclass(frozen=True)
class Sweep:
    """Two cases at each length, all from one daemon. It is slow, so a pattern must hold its word."""

    word: str
    lengths: list[int]
    beside_dense: bool
    suffix: str
    job: Callable[[str, list[int], bool, Harness], list[tuple[Figures, Figures]]] = serve.sweep

    def names(self, length: int) -> tuple[str, str]:
        """Of the time to the first token, and of the time per token."""
        stem = f"serve/{self.word}/{length}"
        return stem + self.suffix, f"{stem}/decode{self.suffix}"

    def chosen(self, pattern: re.Pattern[str]) -> list[str]:
        names = (name for length in self.lengths for name in self.names(length))
        return list(filter(pattern.search, names)) if self.word in pattern.pattern else []


def gemm_cases(shape: Shape, tiny: bool) -> Iterator[Case]:
    sizes = [(m, k, n) for m in ([1, 16] if tiny else [1, 16, 64, 128, 256]) for k, n in shape.gemms]
    for size in sizes + ([] if tiny else [(64, 8192, 8192), (64, 16384, 53248)]):
        ours, baseline = partial(gemm.ours, ROWS_DECODE, *size), partial(gemm.cublas, False, *size)
        yield Case("gemm/decode/{}x{}x{}".format(*size), "us", ours, baseline, "cuBLASLt FP8, per tensor")
    chunks = [shape.chunk_rows] if tiny else [128, 256, 512, 2048, shape.chunk_rows]
    for size in [(m, k, n) for m in chunks for k, n in shape.gemms]:
        ours, baseline = partial(gemm.ours, ROWS_PREFILL, *size), partial(gemm.cublas, True, *size)
        yield Case("gemm/prefill/{}x{}x{}".format(*size), "us", ours, baseline, "cuBLASLt FP8, block scales")


def four_bit_cases(shape: Shape, tiny: bool) -> Iterator[Case]:
    batches = [("decode", ROWS_DECODE, m) for m in ([1] if tiny else [1, 8, 32, 256])]
    batches += [("prefill", ROWS_PREFILL, m) for m in ([16] if tiny else [128, 512, shape.chunk_rows])]
    for (label, weight_format), (name, kind, m), (k, n) in product(
        quantised.FORMATS.items(), batches, shape.gemms[:1] if tiny else shape.gemms
    ):
        ours, baseline = (
            partial(gemm.four_bit, weight_format, kind, m, k, n),
            partial(gemm.our_fp8_s, kind, m, k, n),
        )
        yield Case(f"four-bit/{label}/{name}/{m}x{k}x{n}", "us", ours, baseline, "skimd, FP8")


def experts_cases(tiny: bool) -> Iterator[Case]:
    for model, mixture in (experts.TINY if tiny else experts.MIXTURES).items():
        for name, kind, counts in [
            ("decode", ROWS_DECODE, [1] if tiny else [1, 2, 4, 8, 16, 32, 256]),
            ("prefill", ROWS_PREFILL, [64 if tiny else 8192]),
        ]:
            for n_rows in counts:
                yield Case(
                    f"experts/{model}/{name}/{n_rows}", "us", partial(experts.ours, mixture, kind, n_rows)
                )


def attention_cases(tiny: bool) -> Iterator[Case]:
    def case(name: str, unit: str, problem: attention.Problem) -> Case:
        return Case(
            name, unit, partial(attention.ours, problem), partial(attention.cudnn, problem), "cuDNN dense"
        )

    for family, prompts, batches in [
        ("dense", [8192, 32768], [(1, 32768), (64, 4096)]),
        ("window", [32768], [(1, 8192), (64, 8192)]),
        ("infllm", [32768, 131072], [(1, 131072), (32, 131072)]),
    ]:
        window = 0 if family != "window" else 100 if tiny else 4096
        problem = partial(attention.Problem, family == "infllm", window=window)
        for length in [768] if tiny else prompts:
            yield case(f"{family}/prefill/{length}", "ms", problem(ROWS_PREFILL, 1, length))
        for n_seqs, length in [(3, 1024)] if tiny else batches:
            yield case(f"{family}/decode/{n_seqs}x{length}", "us", problem(ROWS_DECODE, n_seqs, length))
    length = 768 if tiny else 131072
    agreeing = attention.Problem(True, ROWS_PREFILL, 1, length, neighbours_agree=True)
    yield case(f"infllm/prefill/{length}/shared", "ms", agreeing)


def fp8_cache_cases(tiny: bool) -> Iterator[Case]:
    """Dense attention with the heads of Llama 3.1 8B."""
    heads = (2, 1, 128) if tiny else (32, 8, 128)
    batches = [(3, 1024)] if tiny else [(1, 32768), (64, 4096), (256, 1536)]
    for kind, n_seqs, length in [(ROWS_PREFILL, 1, 768 if tiny else 32768)] + [
        (ROWS_DECODE, *x) for x in batches
    ]:
        name, unit = (
            (f"prefill/{length}", "ms") if kind == ROWS_PREFILL else (f"decode/{n_seqs}x{length}", "us")
        )
        problem = attention.Problem(False, kind, n_seqs, length, kv_format=KV_FP8)
        yield Case(
            f"fp8-cache/{name}",
            unit,
            partial(attention.with_heads, heads, partial(attention.ours, problem)),
            partial(attention.with_heads, heads, partial(attention.with_bf16_cache, problem)),
            BF16_CACHE,
        )


def wide_head_cases(tiny: bool) -> Iterator[Case]:
    """The full layers of Qwen3.8-27B and of Qwen3.6-35B-A3B."""
    length = 768 if tiny else 131072
    for heads, family in product(
        [(2, 1, 256)] if tiny else [(24, 4, 256), (16, 2, 256)], ["dense", "infllm"]
    ):
        for name, unit, kind in [("prefill/", "ms", ROWS_PREFILL), ("decode/1x", "us", ROWS_DECODE)]:
            problem = attention.Problem(family == "infllm", kind, 1, length)
            yield Case(
                "{}/{}{}/{}-{}x{}".format(family, name, length, *heads),
                unit,
                partial(attention.with_heads, heads, partial(attention.ours, problem)),
                partial(attention.with_heads, heads, partial(attention.cudnn, problem)),
                "cuDNN dense",
            )


def indexed_cases(tiny: bool) -> Iterator[Case]:
    heads, length, n_seqs = ((2, 1, 256), 768, 3) if tiny else (indexer.HEADS, 131072, 32)
    for name, unit, problem in [
        (f"prefill/{length}", "ms", attention.Problem(False, ROWS_PREFILL, 1, length)),
        (f"decode/{n_seqs}x{length}", "us", attention.Problem(False, ROWS_DECODE, n_seqs, length)),
    ]:
        ours = partial(attention.with_heads, heads, partial(indexer.ours, problem))
        dense = partial(attention.with_heads, heads, partial(attention.cudnn, problem))
        yield Case(f"indexed/{name}", unit, ours, dense, "cuDNN dense")


def linear_cases(tiny: bool) -> Iterator[Case]:
    for name, unit, problem, baseline_name in [
        ("prefill", "ms", linear.Problem(ROWS_PREFILL, 512 if tiny else 32768), "fla chunk_simple_gla"),
        ("decode", "us", linear.Problem(ROWS_DECODE, 3 if tiny else 64), "fla fused_recurrent_simple_gla"),
    ]:
        baseline = partial(linear.fla, problem) if find_spec("fla") and not tiny else None
        yield Case(
            f"linear/{name}/{problem.n_rows}", unit, partial(linear.ours, problem), baseline, baseline_name
        )
    for n in [8, 16, 32, 64, 128, 256, 512, 2048] + ([] if tiny else [8192, 32768]):
        yield Case(
            f"linear/normalised/{n}", "us", partial(linear.normalised, n), partial(linear.softmax, n), SOFTMAX
        )


def gated_delta_cases(tiny: bool) -> Iterator[Case]:
    heads = (256, 1, 2) if tiny else ()
    for name, unit, kind, sizes, kernel in [
        ("prefill", "ms", ROWS_PREFILL, [512] if tiny else [32768], "chunk"),
        ("decode", "us", ROWS_DECODE, [3] if tiny else [1, 32, 256], "fused_recurrent"),
    ]:
        for problem in (gated_delta.Problem(kind, n_rows, *heads) for n_rows in sizes):
            ours = partial(gated_delta.ours, problem)
            baseline = partial(gated_delta.fla, problem) if find_spec("fla") and not tiny else None
            yield Case(
                f"gated-delta/{name}/{problem.n_rows}", unit, ours, baseline, f"fla {kernel}_gated_delta_rule"
            )


def nsa_cases(tiny: bool, suffix: str) -> Iterator[Case]:
    for name, backward in [("forward", False), ("1f1b", True)]:
        for group in [4] if tiny else [1, 4]:
            ours, baseline = partial(nsa.ours, group, backward), partial(nsa.baseline, group, backward)
            yield Case(
                f"nsa/{name}/g{group}{suffix}", "ms", ours, None if tiny else baseline, nsa.BASELINE_NAME
            )


def serve_cases(tiny: bool) -> Iterator[Case]:
    short, long, n_clients = (64, 512, 4) if tiny else (1024, 131072, 256)
    for n_seqs, length in [(1, short), (1, long), (2 if tiny else 8, long)]:
        yield Case(f"serve/decode/{n_seqs}x{length}", "ms", partial(serve.decode, n_seqs, length))
    ours, baseline = partial(serve.first_token, long), partial(serve.first_token_baseline, long)
    yield Case(f"serve/ttft/{long}", "s", ours, baseline, "cuDNN dense + cuBLASLt FP8, kernels only")
    yield Case(f"serve/throughput/{n_clients}", "tokens/s", partial(serve.throughput, n_clients, short))
    yield Case("serve/start", "s", partial(serve.start, long))
    yield Case("serve/start/experts", "s", many_tensors.start)


def extra_cases(tiny: bool) -> Iterator[Case]:
    short, long, n_others = (64, 512, 2) if tiny else (1024, 32768, 31)
    others = [extras.MASKED] * n_others
    for name, length, fields in [
        ("masked/alone", short, [extras.MASKED]),
        ("masked/crowd", short, [extras.MASKED, *others]),
        ("masked/neighbour", short, [{}, *others]),
        ("mapped/alone", long, [extras.MAPPED]),
    ]:
        ours, baseline = partial(extras.ours, length, fields), partial(extras.plain, length, fields)
        yield Case(f"serve/{name}", "ms", ours, baseline, PLAIN)


def speculate_cases(tiny: bool) -> Iterator[Case]:
    for length in [512] if tiny else [1024, 131072]:
        ours, baseline = partial(speculate.rows, length), partial(speculate.rows_step_s, 1, length)
        yield Case(f"speculate/rows/8x{length}", "ms", ours, baseline, UNSPECULATED)
    length = 1024 if tiny else 4096
    yield Case(f"speculate/replay/{length}", "ms", partial(speculate.replay, length))
    for name in speculate.DRAFTED:
        ours, baseline = partial(speculate.with_draft, name), partial(speculate.plain_token_s, name)
        yield Case(f"speculate/{name}", "ms", ours, baseline, UNSPECULATED)
    for n_clients in [2] if tiny else [1, 256]:
        size = n_clients, 256 if tiny else 1024
        ours, baseline = (
            partial(speculate.useless, *size),
            partial(speculate.random_text_s, *size, speculate.PLAIN),
        )
        yield Case(f"speculate/useless/{n_clients}", "s", ours, baseline, UNSPECULATED)


def step_cases(tiny: bool) -> Iterator[Case]:
    full = [(1, 1024), (1, 131072), (128, 1024), (256, 1024), (512, 1024)]
    for size in [(1, 64), (1, 512), (3, 512)] if tiny else full:
        yield Case("step/{}x{}".format(*size), "us", partial(step.decode, *size))


def sweeps(tiny: bool, suffix: str) -> Iterator[Sweep]:
    yield Sweep("sweep", [64, 512] if tiny else [1024 * n for n in (1, 8, 32, 64, 128, 256)], True, suffix)
    yield Sweep("long", [1024 if tiny else 2**20], False, suffix)
    yield Sweep("sala", [512] if tiny else [2**17, 2**20], False, suffix, linear.sala)


def report(
    name: str,
    unit: str,
    worker: Worker,
    figures: Figures | None,
    baseline: float | None,
    baseline_name: str | None,
) -> dict[str, Any]:
    """Prints a case's row, and returns its record."""
    ours, roofline, notes = (figures.ours, figures.roofline, figures.notes) if figures else (None, None, [])
    values = {"ours": ours, "peer": baseline, "floor": roofline}
    values = {key: value and value * UNITS[unit] for key, value in values.items()}
    baseline_name = baseline_name if baseline else None

    cells = [f"{value:.{2 if value < 1000 else 0}f}" if value else "-" for value in values.values()]
    ratio = ours and baseline and (ours / baseline if unit == "tokens/s" else baseline / ours)
    speed_up = f"{ratio:.2f}x" if ratio else "-"
    share = f"{roofline / ours:.0%}" if ours and roofline else "-"
    print(ROW.format(name, *cells, unit, speed_up, share, baseline_name or "").rstrip())
    for note in notes + [f"FAILED {failure}" for failure in worker.failures[worker.n_reported :]]:
        print("   ", note)
    worker.n_reported = len(worker.failures)
    sys.stdout.flush()
    return {"case": name, "card": worker.card, **values, "peer_name": baseline_name, "unit": unit}


def run(case: Case, worker: Worker, args: argparse.Namespace) -> dict[str, Any]:
    baseline_job = None if args.no_baselines else case.baseline
    ours, baselines = alternate(worker, args.rounds, case.name, case.ours, baseline_job)
    baseline_name = (
        case.baseline_name
        if worker.settings.device == "cuda"
        or case.baseline_name in (SOFTMAX, PLAIN, UNSPECULATED, BF16_CACHE)
        else "PyTorch on the CPU"
    )
    return report(case.name, case.unit, worker, median_figures(ours), median(baselines), baseline_name)


def run_sweep(
    sweep: Sweep, names: list[str], worker: Worker, args: argparse.Namespace
) -> Iterator[dict[str, Any]]:
    lengths = [length for length in sweep.lengths if set(sweep.names(length)) & set(names)]
    nested = not any(sweep.names(length)[0] in names for length in lengths)
    sparse_job, dense_job = (
        partial(sweep.job, backend, lengths, nested) for backend in ["infllm-v2", "dense"]
    )
    has_baseline = sweep.beside_dense and not args.no_baselines
    sparse, dense = alternate(
        worker, args.rounds, f"serve/{sweep.word}", sparse_job, dense_job if has_baseline else None
    )
    for i, length in enumerate(lengths):
        for j, (name, unit) in enumerate(zip(sweep.names(length), ["s", "ms"], strict=True)):
            if name in names:
                ours = median_figures([points[i][j] for points in sparse])
                baseline = median([points[i][j].ours for points in dense])
                yield report(name, unit, worker, ours, baseline, "skimd, dense attention")


def run_model(
    args: argparse.Namespace, chosen: list[whole_model.Workload], worker: Worker
) -> Iterator[dict[str, Any]]:
    def job(command: str) -> Job:
        return partial(whole_model.measure, command, args.config, chosen)

    skimd = f"{shlex.quote(str(BUILD / 'skimd'))} --device {args.device} {args.flags}"
    ours, baselines = alternate(worker, args.rounds, "model/", job(skimd), args.beside and job(args.beside))
    for name, unit in (figure for workload in chosen for figure in workload.units.items()):
        figures = median_figures([Figures(values[name]) for values in ours])
        yield report(name, unit, worker, figures, median([values[name] for values in baselines]), args.beside)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="tests/bench/run", description=__doc__)
    add = parser.add_argument
    add("pattern", nargs="?", default="", type=re.compile, help="a regular expression found in a case's name")
    add("--json", metavar="FILE", default=os.devnull, help="write an object per line and case")
    add("--list", action="store_true", help="print the cases' names and stop")
    add("--device", choices=["cuda", "cpu"], default="cuda", help="cpu tries the script out, at tiny shapes")
    add("--no-baselines", "--no-peers", action="store_true", help="time skimd alone")
    add(
        "--rounds", type=int, choices=range(1, 100), default=3, metavar="N", help="give the median of so many"
    )
    add("--sparse-order", choices=attention.ORDERS, default="auto")
    add("--group", type=int, choices=range(1, MAX_GQA_GROUP + 1), metavar="G", help="query heads per KV head")
    add("--config", type=Path, metavar="FILE", help="a model's config.json: run the model/ cases instead")
    add("--flags", default="", help="skimd's further flags in those, as in --flags='--quantization none'")
    add("--beside", metavar="COMMAND", help="their baseline: a server's program and flags, such as vllm")
    add("--stages", action="store_true", help="also time each stage of the infllm/ cases")
    add("--kernels", action="store_true", help="also list the kernels' times, from PyTorch's profiler")
    add(
        "--timeout",
        type=float,
        metavar="SECONDS",
        help=f"per figure: {TIMEOUT_S}, or {SERVE_TIMEOUT_S} in serve/; per sweep: {SWEEP_TIMEOUT_S}",
    )
    return parser.parse_args()


def main() -> int:
    args = parse_arguments()
    tiny = args.device == "cpu"
    shape, suffix = TINY if tiny else Shape(), ""
    if args.group:
        n_kv_heads = max(shape.n_heads // args.group, 1)
        shape, suffix = (
            replace(shape, n_heads=args.group * n_kv_heads, n_kv_heads=n_kv_heads),
            f"/g{args.group}",
        )
    order_suffix = "" if args.sparse_order == "auto" else f"/{args.sparse_order}"
    suffix += order_suffix
    variable = [
        replace(case, name=case.name + suffix)
        for case in [*attention_cases(tiny), *step_cases(tiny), *serve_cases(tiny), *extra_cases(tiny)]
    ]
    cases = [
        case
        for case in [
            *gemm_cases(shape, tiny),
            *four_bit_cases(shape, tiny),
            *experts_cases(tiny),
            *linear_cases(tiny),
            *indexed_cases(tiny),
            *fp8_cache_cases(tiny),
            *gated_delta_cases(tiny),
            *variable,
            *speculate_cases(tiny),
            *(
                replace(case, name=case.name + order_suffix)
                for case in wide_head_cases(tiny)
                if not args.group
            ),
            *nsa_cases(tiny, order_suffix),
        ]
        if args.pattern.search(case.name)
    ]
    slow = [(sweep, names) for sweep in sweeps(tiny, suffix) if (names := sweep.chosen(args.pattern))]
    workloads = [
        w for w in whole_model.workloads(tiny) if args.config and any(map(args.pattern.search, w.units))
    ]
    if args.config:
        cases, slow = [], []
    if not cases and not slow and not workloads:
        print(
            "no case matches; --list prints them, with 'sweep|long|sala|' the slow ones too", file=sys.stderr
        )
        return 2
    if args.list:
        groups = [*(names for _, names in slow), *(list(workload.units) for workload in workloads)]
        print(*(case.name for case in cases), *(name for names in groups for name in names), sep="\n")
        return 0

    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that the worker is closed.
    settings = Settings(args.device, shape, args.sparse_order, args.stages, args.kernels)
    with closing(Worker(settings, SERVE_TIMEOUT_S)) as worker, open(args.json, "w") as records:
        bytes_per_s = worker.measure("opening the device", attrgetter("bytes_per_s"))
        if not bytes_per_s:
            print(*worker.failures, file=sys.stderr)
            return 1
        print(
            f"{worker.card}, copying {bytes_per_s / 1e9:.0f} GB/s; PyTorch {torch.__version__}; random data"
        )
        print(
            ROW.format(
                "case", "ours", "baseline", "roofline", "unit", "speed-up", "reached", "baseline's name"
            ),
            flush=True,
        )
        for case in cases:
            worker.timeout_s = args.timeout or (
                SERVE_TIMEOUT_S if case.name.startswith(("serve/", "speculate/")) else TIMEOUT_S
            )
            print(json.dumps(run(case, worker, args)), file=records, flush=True)
        worker.timeout_s = args.timeout or SWEEP_TIMEOUT_S
        for sweep, names in slow:
            for record in run_sweep(sweep, names, worker, args):
                print(json.dumps(record), file=records, flush=True)
        worker.timeout_s = args.timeout or MODEL_TIMEOUT_S
        for record in run_model(args, workloads, worker) if workloads else []:
            print(json.dumps(record), file=records, flush=True)
    return 1 if worker.failures else 0


if __name__ == "__main__":
    sys.exit(main())
