"""The data behind the page's charts and tables, and what tuning cost."""

import math
import sys
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from bf16conv.metrics.difference import OutputError
from bf16conv.report import numbers
from bf16conv.report.data import ReportData
from bf16conv.report.numbers import counted, number, percent
from bf16conv.report.sentences import sentence
from bf16conv.report.wording import measure_of, tuning_checks, tuning_gain
from bf16conv.search.summary import Moved

_HISTOGRAMS = 12
_COLUMNS = {
    "number": "#",
    "node": "Node",
    "op": "Op",
    "precision": "Type",
    "rel_l2": "Error",
    "local_rel_l2": "Error alone",
    "max_abs": "Max abs",
    "original": "Original",
    "converted": "Converted",
    "reason": "Why this type",
}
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
    more = f"mean {number(run['mean'])} ± {number(run['std'])}" + f"; held {scaled_by:,} times smaller" * (
        scaled_by > 1
    )
    return {"peak": max(-low, high), "range": f"{number(low)} to {number(high)}", "more": more}


def columns(report: ReportData) -> dict[str, str]:
    """The titles of the table of nodes by key, less the columns that would be empty."""
    layers = report.comparison.layers
    is_empty = {"reason": not report.conversion, "local_rel_l2": all(layer.local_rel_l2 is None for layer in layers)}
    return {key: title for key, title in _COLUMNS.items() if not is_empty.get(key)}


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


_BYTES_SAVED = 2  # by each weight in 16 bits


class Row(NamedTuple):
    name: str
    moved: Moved
    added_bytes: int


def moved_rows(report: ReportData) -> list[Row]:
    """In running order. A weight that several nodes share counts for the first."""
    assert report.tuning and report.conversion
    order = {node: place for place, node in enumerate(report.conversion.reasons)}
    kept = {each.node: each for each in report.conversion.float32}
    found, seen = [], set[str]()
    for moved in sorted(report.tuning.moved, key=lambda moved: order.get(moved.nodes[0], 0)):
        nodes = [kept[node] for node in moved.nodes if node in kept]
        weights = {name: size for node in nodes for name, size in node.weights.items() if name not in seen}
        seen.update(weights)
        ops = ", ".join(op for op, _ in Counter(node.op for node in nodes).most_common(3))
        others = f" and {counted(len(moved.nodes) - 1, 'connected node')}" * (len(moved.nodes) > 1)
        name = moved.nodes[0] + others + f" ({ops})" * bool(ops)
        found.append(Row(name, moved, _BYTES_SAVED * sum(weights.values())))
    return found


def tuning_facts(report: ReportData) -> dict[str, list[str]]:
    assert report.tuning
    found = {
        "Outcome": [sentence(report.tuning.outcome)],
        "Gain": [*filter(None, [tuning_gain(report)])],
        "Cost": [*_cost(report)],
        "Checked": [*tuning_checks(report)],
    }
    return {heading: lines for heading, lines in found.items() if lines}


def _cost(report: ReportData) -> Iterator[str]:
    assert report.tuning and report.conversion
    if not (listed := moved_rows(report)):
        return
    nodes, added = sum(len(row.moved.nodes) for row in listed), sum(row.added_bytes for row in listed)
    share = percent(sum(row.moved.share for row in listed))
    yield f"{counted(nodes, 'node')} went back to float32, with {share} of the work."
    yield f"That makes the file about {numbers.size(added)} larger." if added else "The file is no larger."
