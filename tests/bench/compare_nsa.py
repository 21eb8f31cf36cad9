"""Runs one NSA layer in both loop orders, on the same weights and input, and compares results and times."""

import argparse
import statistics
import sys
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from tests.bench.harness import Harness, Settings
from tests.bench.nsa import measure, step
from tests.bench.nsa_module import PARAMETERS, TYPES, Layer, Module
from tests.bench.nsa_reference import relative_error
from tests.bench.shape import Shape

NORM_TOLERANCE, ERROR_TOLERANCE = 1e-3, 1e-2


@dataclass
class Run:
    tensors: list[Tensor]  # y and the parameters' gradients, on the host.
    forward_ms: float
    both_ms: float
    peak_gib: float | None


def run(harness: Harness, layer: Layer, lengths: list[int], order: str) -> Run:
    """The loss is the mean over the tokens of y . r, for a standard normal r."""
    module = Module(harness, layer, lengths, order)
    torch.manual_seed(42)
    parameters = layer.random_parameters(harness.device)
    x, r = (layer.random(harness.device, sum(lengths), layer.hidden) for _ in range(2))
    forward, both = (partial(step, module, x.requires_grad_(), parameters, d_y) for d_y in (None, r))
    forward_s, _ = measure(harness, forward)
    both_s, peak_gib = measure(harness, both)
    y, _, *gradients = (tensor.detach().cpu() for tensor in both())
    # The mean is taken last, where fp16 cannot underflow.
    tensors = [y, *(gradient.float() / sum(lengths) for gradient in gradients)]
    return Run(tensors, statistics.mean(forward_s) * 1e3, statistics.mean(both_s) * 1e3, peak_gib)


def compare_results(nsa: list[Tensor], fsa: list[Tensor], dtype: torch.dtype) -> bool:
    """Norms are compared at the layer's precision. They miss permuted rows, so elements count too."""
    print(f"{'L2 norm':<22}{'NSA':>12}{'FSA':>12}{'gap':>12}{'%':>9}{'largest error':>15}{'L2 error':>10}")
    n_aligned = 0
    for name, a, b in zip(["output", *(f"grad {name}" for name in PARAMETERS)], nsa, fsa, strict=True):
        norms = [float(torch.linalg.vector_norm(tensor, dtype=torch.float64)) for tensor in (a, b)]
        gap, error = abs(norms[0] - norms[1]), relative_error(b, a) if norms[0] else float(norms[1] != 0)
        aligned = (
            gap < max(NORM_TOLERANCE, norms[0] * torch.finfo(dtype).eps / 2) and error <= ERROR_TOLERANCE
        )
        n_aligned += aligned
        print(
            f"{name:<22}{norms[0]:>12.6g}{norms[1]:>12.6g}{gap:>12.2e}{100 * gap / (norms[0] or 1):>9.4f}"
            f"{float((a - b).abs().max()):>15.2e}{error:>10.1e}  {'ALIGNED' if aligned else 'MISMATCH'}"
        )
    summary = (
        "all aligned"
        if n_aligned == len(nsa)
        else "mostly aligned"
        if n_aligned >= 5
        else "major differences"
    )
    print(f"{n_aligned} of {len(nsa)}: {summary}\n")
    return n_aligned == len(nsa)


def compare_times(nsa: Run, fsa: Run) -> None:
    print(f"{'':<22}{'NSA':>12}{'FSA':>12}{'NSA / FSA':>12}")
    for name, a, b, similar_ms in [
        ("forward, ms", nsa.forward_ms, fsa.forward_ms, 5),
        ("backward, ms", nsa.both_ms - nsa.forward_ms, fsa.both_ms - fsa.forward_ms, 5),
        ("1F1B, ms", nsa.both_ms, fsa.both_ms, 10),
    ]:
        verdict = "SIMILAR" if abs(a - b) < similar_ms else "FSA FASTER" if b < a else "NSA FASTER"
        print(f"{name:<22}{a:>12.2f}{b:>12.2f}{a / b:>11.2f}x  {verdict}")
    peaks = [f"{peak:.2f}" if peak else "-" for peak in (nsa.peak_gib, fsa.peak_gib)]
    print(f"{'peak memory, GiB':<22}{peaks[0]:>12}{peaks[1]:>12}")


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="python -m tests.bench.compare_nsa",
        description=__doc__,
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    add = parser.add_argument
    add(
        "--seqlens",
        type=int,
        nargs="+",
        default=[65536],
        metavar="N",
        help="the sequences of one packed batch",
    )
    add("--group", type=int, default=Layer.group, help="query heads per KV head")
    add("--block-size", type=int, default=Layer.block_tokens, help="in tokens")
    add("--topk", type=int, default=Layer.topk, help="blocks, the first and the two local ones included")
    add(
        "--dtype", choices=TYPES, default=Layer.dtype, help="of the input, the parameters and their gradients"
    )
    add("--hidden-size", type=int, default=Layer.hidden, help="the input's width")
    add("--kv-heads", type=int, default=Layer.n_kv_heads, help="of 128 elements each")
    add("--device", choices=["cuda", "cpu"], default="cuda", help="cpu has one order only, and runs it twice")
    args = parser.parse_args(arguments)
    layer = Layer(
        hidden=args.hidden_size,
        n_kv_heads=args.kv_heads,
        group=args.group,
        block_tokens=args.block_size,
        topk=args.topk,
        dtype=args.dtype,
    )
    try:
        harness = Harness(Settings(args.device, Shape(), "auto", False, False))
        nsa, fsa = (run(harness, layer, args.seqlens, order) for order in ("query", "fsa"))
    except (RuntimeError, ValueError) as error:
        parser.exit(2, f"{error}\n")
    print(f"{harness.card}: {args.seqlens} tokens, {layer.n_heads} heads on {layer.n_kv_heads} KV heads,")
    print(
        f"hidden size {layer.hidden}, the best {layer.topk} blocks of {layer.block_tokens}, {layer.dtype}\n"
    )
    aligned = compare_results(nsa.tensors, fsa.tensors, TYPES[layer.dtype][0])
    compare_times(nsa, fsa)
    return 0 if aligned else 1


if __name__ == "__main__":
    sys.exit(main())
