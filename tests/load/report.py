"""The figures of a load test, and their plot."""

import collections
from dataclasses import dataclass, field

from tests.bench import plot
from tests.load.client import Json, Result

PERCENTILES = (50, 90, 99, 100)
TITLES = {"ttft": "Time to first token", "itl": "Time between events"}


def percentile(ordered: list[float], percent: float) -> float:
    return ordered[round(percent / 100 * (len(ordered) - 1))]


@dataclass
class Tally:
    outcomes: collections.Counter[str] = field(default_factory=collections.Counter)
    tokens: collections.Counter[str] = field(default_factory=collections.Counter)
    times_s: dict[str, list[float]] = field(default_factory=lambda: {name: [] for name in TITLES})
    failures: list[str] = field(default_factory=list)  # The first few.

    def add(self, result: Result) -> None:
        self.outcomes[result.outcome] += 1
        if result.outcome == "failed" and len(self.failures) < 5:
            self.failures.append(result.cause)
        if result.outcome != "ok":
            return
        self.tokens["prompt"] += result.usage.get("prompt_tokens", 0)
        self.tokens["cached"] += cached_tokens(result)
        self.tokens["output"] += result.usage.get("completion_tokens", len(result.event_times_s))
        if result.event_times_s:
            self.times_s["ttft"].append(result.first_token_s)
            self.times_s["itl"] += result.gaps_s

    def figures(self, seconds: float) -> Json:
        figures: Json = {"seconds": seconds, "requests": dict(self.outcomes), "tokens": dict(self.tokens)}
        figures["requests_per_s"] = self.outcomes["ok"] / seconds
        figures["output_tokens_per_s"] = self.tokens["output"] / seconds
        for name, times_s in self.times_s.items():
            times_s.sort()
            figures[f"{name}_ms"] = {f"p{p}": 1e3 * percentile(times_s, p) for p in PERCENTILES if times_s}
        return figures

    def svg(self) -> str:
        shapes: list[str] = []
        for (name, title), frame in zip(TITLES.items(), [(50, 290), (420, 660)], strict=True):
            if ordered := sorted(self.times_s[name]):
                points = [(float(p), 1e3 * percentile(ordered, p)) for p in (*range(0, 100, 10), 95, 99)]
                shapes += plot.chart(
                    frame,
                    [plot.Curve(title, plot.OURS, points)],
                    {p: str(p) for p in range(0, 101, 25)},
                    plot.round_ticks(0, points[-1][1]),
                    ("Percentile", f"{title}, ms"),
                    lambda curve: plot.number(curve.points[-1][1]),
                )
        return plot.picture("Latency under load", f"{self.outcomes['ok']:,} answered requests", 350, shapes)


def cached_tokens(result: Result) -> int:
    return int((result.usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0)


def table(figures: Json) -> str:
    def spell(value: object) -> str:
        if isinstance(value, dict):
            return "   ".join(f"{key} {spell(item)}" for key, item in value.items())
        if isinstance(value, list):
            return "  ".join(map(spell, value))
        return plot.number(value) if isinstance(value, float) else str(value)

    return "\n".join(f"{name:<24}{spell(value)}" for name, value in figures.items())
