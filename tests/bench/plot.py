"""Draws the JSON lines of tests/bench/run and tests.bench.recall as SVG, for the docs.

The pictures have no background, and their colours are mid-tones, so they suit light and dark pages alike.
"""

import argparse
import json
import math
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from html import escape
from pathlib import Path
from typing import Any

OURS, BASELINE, INK = "#2f81f7", "#d9730d", "#7a828c"
WIDTH = 720
RULE = f'stroke="{INK}" stroke-opacity=".25"'
DASHES = 'stroke-dasharray="4 4"'

Record = dict[str, Any]
Shapes = Iterator[str]


@dataclass(frozen=True)
class Curve:
    name: str
    colour: str
    points: list[tuple[float, float]]  # From left to right. The last one's value is written beside it.
    is_level: bool = False  # A dashed line to compare with.


def text(x: float, y: float, words: str, anchor: str = "start", colour: str = INK, more: str = "") -> str:
    style = f'text-anchor="{anchor}" fill="{colour}"{more}'
    return f'<text x="{x:.0f}" y="{y:.0f}" {style}>{escape(words)}</text>'


def line(x1: float, y1: float, x2: float, y2: float, style: str) -> str:
    return f'<path d="M{x1:.1f} {y1:.1f}L{x2:.1f} {y2:.1f}" {style}/>'


def picture(title: str, subtitle: str, height: int, shapes: list[str]) -> str:
    head = (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{height}"'
        f' viewBox="0 0 {WIDTH} {height}" font-family="system-ui, Arial, sans-serif" font-size="13">'
    )
    titles = text(0, 16, title, more=' font-size="16" font-weight="600"'), text(0, 36, subtitle)
    return "\n".join([head, f"<title>{escape(title)}</title>", *titles, *shapes, "</svg>\n"])


def number(value: float) -> str:
    return f"{value:,.{0 if value >= 100 else 1 if value >= 10 else 2}f}"


def round_ticks(low: float, high: float) -> list[float]:
    """Up to seven round values that span the range."""
    rough = (high - low or high or 1) / 5
    power = 10.0 ** math.floor(math.log10(rough))
    step = next(factor * power for factor in (1, 2, 5, 10) if factor * power >= rough)
    first = math.floor(low / step)
    return [i * step for i in range(first, max(math.ceil(high / step), first + 1) + 1)]


def chart(
    frame: tuple[int, int],
    curves: list[Curve],
    x_ticks: dict[float, str],
    y_ticks: list[float],
    axes: tuple[str, str],
    label: Callable[[Curve], str],
    y_label: Callable[[float], str] = "{:g}".format,
) -> Shapes:
    """Between the frame's left and right, with the curves' labels beyond it."""
    (left, right), top, bottom = frame, 80, 300

    def place(x: float, y: float) -> tuple[float, float]:
        across = (x - min(x_ticks)) / (max(x_ticks) - min(x_ticks) or 1)
        up = (y - y_ticks[0]) / (y_ticks[-1] - y_ticks[0])
        return left + across * (right - left), bottom - up * (bottom - top)

    yield text((left + right) / 2, bottom + 40, axes[0], "middle")
    yield text(left - 36, top - 16, axes[1])
    for tick in y_ticks:
        _, y = place(0, tick)
        yield line(left, y, right, y, RULE) + text(left - 8, y + 4, y_label(tick), "end")
    for tick, words in x_ticks.items():
        yield text(place(tick, 0)[0], bottom + 20, words, "middle")
    label_y = 0.0
    for curve in sorted(curves, key=lambda curve: -curve.points[-1][1]):
        points = [place(*point) for point in curve.points]
        path = " ".join(f"{x:.1f},{y:.1f}" for x, y in points)
        style = f'stroke-width="1.5" {DASHES}' if curve.is_level else 'stroke-width="2.5"'
        yield f'<polyline points="{path}" fill="none" stroke="{curve.colour}" {style}/>'
        for x, y in [] if curve.is_level else points:
            yield f'<circle cx="{x:.1f}" cy="{y:.1f}" r="3.5" fill="{curve.colour}"/>'
        label_y = max(points[-1][1] + 4, label_y + 16)
        yield text(right + 10, label_y, label(curve), colour=curve.colour)


def time_share(record: Record) -> float:
    ratio = float(record["ours"] / record["peer"])
    return 1 / ratio if record["unit"] == "tokens/s" else ratio


def bars(title: str, baseline_name: str, records: list[Record], note: str = "A tick is the roofline.") -> str:
    """Each case's time as a share of its baseline's."""
    left, baseline_width, top, pitch = 210, 250, 78, 22
    scale = baseline_width / max(1, *map(time_share, records))
    bottom = top + pitch * len(records)
    columns = {"skimd": 570, "baseline": 650, "speed-up": WIDTH - 1}
    shapes = [text(x, top - 8, name, "end") for name, x in columns.items()]
    for i, record in enumerate(records):
        y, ours, baseline, share = top + i * pitch, record["ours"], record["peer"], time_share(record)
        unit = record["unit"].replace("us", "µs").replace("tokens/s", "/s")
        shapes += [
            text(0, y + 15, record["case"].removeprefix("gemm/").removeprefix("model/")),
            f'<rect x="{left}" y="{y + 4}" width="{scale * share:.1f}" height="14" fill="{OURS}"/>',
            text(columns["skimd"], y + 15, f"{number(ours)} {unit}", "end", OURS),
            text(columns["baseline"], y + 15, f"{number(baseline)} {unit}", "end", BASELINE),
            text(columns["speed-up"], y + 15, f"{1 / share:.2f}×", "end"),
        ]
        if record["floor"] and "/decode/" in record["case"]:  # Memory does not bound prefill.
            x = left + scale * record["floor"] / baseline
            shapes.append(line(x, y + 2, x, y + 20, 'stroke="#fff" stroke-width="4"'))
            shapes.append(line(x, y + 2, x, y + 20, 'stroke="#000" stroke-width="2"'))
    shapes.append(line(left + scale, top - 2, left + scale, bottom, f'stroke="{BASELINE}" stroke-width="2"'))
    shapes.append(text(left + scale, top - 8, baseline_name, "middle", BASELINE))
    subtitle = f"{records[0]['card']}. Share of the baseline's time; shorter is faster. {note}"
    return picture(title, subtitle, bottom + 6, shapes)


def context(title: str, records: list[Record]) -> str:
    by_length = {int(record["case"].split("/")[2]): record for record in records}
    curves = []
    for name, key, colour in [
        ("dense", "peer", BASELINE),
        ("sparse", "ours", OURS),
        ("roofline", "floor", INK),
    ]:
        if points := [(float(n), record[key]) for n, record in sorted(by_length.items()) if record[key]]:
            curves.append(Curve(name, colour, points, is_level=key == "floor"))
    unit, longest = records[0]["unit"], max(by_length)
    shapes = chart(
        (40, WIDTH - 130),
        curves,
        {longest * i / 4: f"{longest * i / 4096:g}K" if i else "0" for i in range(5)},
        round_ticks(0, max(y for curve in curves for _, y in curve.points)),
        ("tokens of context", unit),
        lambda curve: f"{curve.name} {number(curve.points[-1][1])} {unit}",
    )
    subtitle = (
        f"{records[0]['card']}. skimd over HTTP, one sequence, MiniCPM4.1-8B's shape with random FP8 weights."
    )
    return picture(title, subtitle, 348, list(shapes))


def crossover(records: list[Record]) -> str:
    """On logarithmic axes."""
    by_length = sorted((int(record["case"].split("/")[2]), record) for record in records)
    curves = [
        Curve(name, colour, [(math.log2(n), math.log10(record[key])) for n, record in by_length])
        for name, key, colour in [("softmax", "peer", BASELINE), ("linear", "ours", OURS)]
    ]
    heights = [y for curve in curves for _, y in curve.points]
    shapes = chart(
        (56, WIDTH - 140),
        curves,
        {math.log2(n): f"{n:,}" for n, _ in by_length},
        list(range(math.floor(min(heights)), math.floor(max(heights)) + 2)),
        ("tokens", "µs"),
        lambda curve: f"{curve.name} {number(10 ** curve.points[-1][1])} µs",
        lambda tick: f"{10**tick:,g}",
    )
    subtitle = f"{records[0]['card']}. One head of 64 in fp32, in which every token sees all others."
    return picture("Normalised linear attention against softmax attention", subtitle, 348, list(shapes))


def quality(dense: Record, records: list[Record]) -> str:
    """Dense attention is the point that keeps every block."""
    shapes: list[str] = []
    for frame, key, name, factor in [
        ((40, 290), "recall", "pass keys recalled, %", 100),
        ((410, 660), "perplexity", "perplexity", 1),
    ]:
        level = factor * dense[key]
        points = sorted((record["share_kept"], factor * record[key]) for record in records)
        values = [level, *(y for _, y in points)]
        shapes += chart(
            frame,
            [
                Curve("dense", BASELINE, [(0, level), (1, level)], is_level=True),
                Curve("sparse", OURS, points),
            ],
            {i / 4: f"{25 * i}%" for i in range(5)},
            round_ticks(0, 100) if key == "recall" else round_ticks(min(values), max(values)),
            ("blocks kept at the last token", name),
            lambda curve: curve.name,
        )
    model = dense["model"].rstrip("/").rpartition("/")[2]
    subtitle = f"{model}, {dense['tokens']:,} tokens, {dense['trials']} pass keys for each point."
    return picture("Quality against the share of blocks kept", subtitle, 348, shapes)


def pictures(records: dict[str, Record]) -> Iterator[tuple[str, str]]:
    """The name and SVG of each picture that the records suffice for."""

    def having(pattern: str, *keys: str) -> list[Record]:
        return [r for case, r in records.items() if re.fullmatch(pattern, case) and all(r[k] for k in keys)]

    if found := having(r"gemm/.*", "ours", "peer"):
        yield "gemm", bars("FP8 GEMM, M×K×N", "cuBLASLt", found)
    if found := having(r"(dense|infllm)/\w+/\w+", "ours", "peer"):
        yield "attention", bars("One layer's attention", "cuDNN dense", found)
    if found := having(r"model/.*", "ours", "peer"):
        peer = found[0]["peer_name"].split()[0]
        yield "side-by-side", bars("One model on two servers", peer, found, "Weights are random.")
    if found := having(r"serve/sweep/\d+/decode", "ours"):
        yield "time-per-token", context("Time per token", found)
    if found := having(r"serve/sweep/\d+", "ours"):
        yield "time-to-first-token", context("Time to the first token", found)
    if found := having(r"linear/normalised/\d+", "ours", "peer"):
        yield "linear-crossover", crossover(found)
    if (found := having(r"recall/\d+")) and "recall/dense" in records:
        yield "quality", quality(records["recall/dense"], found)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m tests.bench.plot", description=__doc__)
    parser.add_argument("files", nargs="+", type=Path, metavar="FILE", help="a case's last record counts")
    parser.add_argument("--out", type=Path, required=True, metavar="FOLDER")
    args = parser.parse_args()

    records = (json.loads(row) for file in args.files for row in file.read_text().splitlines())
    drawn = dict(pictures({record["case"]: record for record in records}))
    if not drawn:
        parser.error("the files hold no case that has a picture")
    args.out.mkdir(parents=True, exist_ok=True)
    for name, svg in drawn.items():
        path = args.out / f"{name}.svg"
        path.write_text(svg, encoding="utf-8")
        print(path)
    return 0


if __name__ == "__main__":
    raise SystemExit(main())
