"""The data behind the page's charts and tables."""

import math
import sys
from collections import Counter
from collections.abc import Mapping
from typing import Any

from bf16conv.metrics.difference import OutputError
from bf16conv.report.data import ReportData
from bf16conv.report.numbers import number
from bf16conv.report.wording import measure_of
from bf16conv.search.summary import Moved

_HISTOGRAMS = 12
_BYTES_SAVED = 2  # by each weight in 16 bits
Figure = dict[str, Any]


def tensors(report: ReportData) -> Figure:
    """A tensor's number is its place in the running order, both in the chart and in the table."""
    tensors_of = Counter(layer.node for layer in report.comparison.layers)
    rows = [
        {
            "number": number,
            **{key: getattr(layer, key) for key in ("node", "op", "tensor", "precision", "rel_l2", "local_rel_l2")},
            "max_abs": layer.max_abs,
            "original": _values(layer.original),
            "converted": _values(layer.converted, layer.scaled_by),
            "reason": report.reason(layer.node) or "",
            "has_siblings": tensors_of[layer.node] > 1,
        }
        for number, layer in enumerate(report.comparison.layers, 1)
    ]
    return {"rows": rows, "culprits": culprit_numbers(report)}


def _values(run: Mapping[str, float | None], scaled_by: int = 1) -> Figure | None:
    """`peak` is what the column sorts by."""
    low, high = run["min"], run["max"]
    if low is None or high is None:
        return None
    held = f"; held {scaled_by:,} times smaller" * (scaled_by > 1)
    more = f"mean {number(run['mean'])} ± {number(run['std'])}{held}"
    return {"peak": max(-low, high), "range": f"{number(low)} to {number(high)}", "more": more}


def culprit_numbers(report: ReportData) -> list[int | None]:
    first = {layer.node: number for number, layer in reversed(list(enumerate(report.comparison.layers, 1)))}
    return [first.get(culprit.node) for culprit in report.comparison.culprits]


def charted(report: ReportData) -> list[OutputError]:
    """The outputs that get a histogram, the worst first."""
    differing = (output for output in report.comparison.outputs if output.histogram)
    return sorted(differing, key=lambda output: -(output.rel_l2 or 0))[:_HISTOGRAMS]


def histogram(output: OutputError) -> Figure:
    return {"bins": [{"exponent": exponent, "count": count} for exponent, count in output.histogram.items()]}


def steps(report: ReportData) -> Figure:
    return {"steps": [{"step": s.step, "output": s.output, "rel_l2": s.rel_l2} for s in report.comparison.steps]}


def plans(report: ReportData) -> Figure:
    tuning, measure = report.tuning, measure_of(report.verification.gate)
    assert tuning
    points = [{"share": point.share, "error": point.error, "chosen": point.chosen} for point in tuning.curve]
    return {"plans": points, "metric": measure.name, "isShare": measure.is_share, "tolerance": tuning.tolerance}


def encoded(data: Any) -> Any:
    """JSON has no infinity, so the largest float stands for a broken value."""
    if isinstance(data, dict):
        return {key: encoded(value) for key, value in data.items()}
    if isinstance(data, list):
        return [encoded(item) for item in data]
    return sys.float_info.max if isinstance(data, float) and not math.isfinite(data) else data


def moved_rows(report: ReportData) -> list[tuple[Moved, int]]:
    """In running order, each with the bytes that it adds. A weight that several nodes share counts for the first."""
    assert report.tuning and report.conversion
    order = {node: place for place, node in enumerate(report.conversion.reasons)}
    kept = {each.node: each.weights for each in report.conversion.float32}
    found, seen = [], set[str]()
    for moved in sorted(report.tuning.moved, key=lambda moved: order.get(moved.nodes[0], 0)):
        weights = {name: size for node in moved.nodes for name, size in kept.get(node, {}).items() if name not in seen}
        seen.update(weights)
        found.append((moved, _BYTES_SAVED * sum(weights.values())))
    return found
