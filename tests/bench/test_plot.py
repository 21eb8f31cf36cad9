from xml.etree import ElementTree

import pytest

from tests.bench import plot


def timed(case, ours, baseline):
    return {"case": case, "card": "A <card>", "ours": ours, "peer": baseline, "floor": 1, "unit": "ms"}


def scored(case, share_kept, recall):
    fields = {"model": "a/b", "tokens": 8192, "trials": 5, "perplexity": 20}
    return fields | {"case": case, "share_kept": share_kept, "recall": recall}


def draw(*records):
    pictures = plot.pictures({record["case"]: record for record in records})
    return {name: ElementTree.fromstring(svg) for name, svg in pictures}


def test_bars_are_shares_of_the_baseline_and_failed_cases_are_left_out():
    cases = [timed("gemm/decode/a", 2, 8), timed("gemm/decode/b", 30, 60), timed("gemm/decode/c", None, 1)]
    (svg,) = draw(*cases).values()
    quarter, half = (float(bar.get("width")) for bar in svg.findall("{*}rect"))
    assert half == 2 * quarter
    assert "4.00×" in svg.itertext()


def test_a_higher_throughput_is_a_shorter_bar():
    rate = timed("model/batch/a", 400, 100) | {"unit": "tokens/s", "peer_name": "vllm -O3"}
    svg = draw(rate, timed("model/token/1", 1, 2))["side-by-side"]
    quarter, half = (float(bar.get("width")) for bar in svg.findall("{*}rect"))
    assert half == 2 * quarter
    assert {"4.00×", "vllm"} <= set(svg.itertext())


def test_curves_end_in_their_values():
    pictures = draw(timed("serve/sweep/4096/decode", 3, 9), timed("serve/sweep/1024/decode", 2, 2))
    assert {"sparse 3.00 ms", "dense 9.00 ms"} <= set(pictures["time-per-token"].itertext())


def test_logarithmic_curves_end_in_their_values():
    pictures = draw(timed("linear/normalised/512", 30, 700), timed("linear/normalised/8", 2, 1))
    assert {"linear 30.0 µs", "softmax 700 µs", "1,000"} <= set(pictures["linear-crossover"].itertext())


def test_quality_needs_the_dense_record():
    assert not draw(scored("recall/6", 0.1, 0))
    assert draw(scored("recall/6", 0.1, 0), scored("recall/dense", None, 1)).keys() == {"quality"}


@pytest.mark.parametrize(("low", "high"), [(0, 100), (0, 4.7), (18.93, 19.4), (20, 20), (0, 0)])
def test_ticks_span_the_range(low, high):
    ticks = plot.round_ticks(low, high)
    assert ticks[0] <= low <= high <= ticks[-1]
    assert 2 <= len(ticks) <= 7
