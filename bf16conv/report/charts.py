"""The page's charts, as SVG. No text from a model goes into them."""

import io
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from bf16conv.compare.blame import Culprit
from bf16conv.compare.layers import Layer
from bf16conv.report.content import TuningSummary

_BF16, _FP32, _ALARM = "#d97706", "#2563eb", "#dc2626"


@contextmanager
def _chart(svg: io.StringIO, width: float, height: float) -> Iterator[Axes]:
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "bf16conv", "font.size": 9}):
        figure = Figure(figsize=(width, height), layout="constrained")
        axes = figure.subplots()
        axes.spines[["top", "right"]].set_visible(False)
        yield axes
        figure.savefig(svg, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))


def _inline(svg: io.StringIO) -> str:
    return "<svg" + svg.getvalue().partition("<svg")[2]


def depth(layers: Sequence[Layer], culprits: Sequence[Culprit]) -> str:
    """Error along the running order, over bands that mark each tensor's precision."""
    real = [layer for layer in layers if "float" in layer.precision]
    errors = [layer.rel_l2 if 0 < layer.rel_l2 < math.inf else math.nan for layer in real]
    with _chart(svg := io.StringIO(), 10, 3) as axes:
        band = axes.get_xaxis_transform()
        narrow = [layer.precision != "float32" for layer in real]
        edges = [position - 0.5 for position in range(len(real) + 1)]
        for wanted, colour, label in ((True, _BF16, "bfloat16"), (False, _FP32, "float32")):
            heights = [float(value == wanted) for value in narrow]
            axes.stairs(heights, edges, fill=True, color=colour, alpha=0.16, linewidth=0, transform=band, label=label)
        if not all(map(math.isnan, errors)):
            axes.plot(errors, color="#111827", linewidth=0.8, marker="." if len(real) < 100 else "")
            axes.set_yscale("log")
        if broken := [i for i, layer in enumerate(real) if layer.rel_l2 == math.inf]:
            axes.plot(broken, [0.98] * len(broken), "x", color=_ALARM, transform=band, label="NaN, Inf or shape")
        position = {layer.node: i for i, layer in enumerate(real)}
        labels: dict[int, list[str]] = {}
        for rank, culprit in enumerate(culprits[:5], 1):
            if (x := position.get(culprit.node)) is not None:
                axes.axvline(x, color=_ALARM, linewidth=0.6, linestyle=":")
                labels.setdefault(next((at for at in labels if abs(at - x) < len(real) / 40), x), []).append(str(rank))
        for x, ranks in labels.items():  # neighbours share a label, or they would overlap
            axes.text(x, 1.01, ",".join(ranks), color=_ALARM, ha="center", transform=band)
        axes.set(xlabel="tensors, in running order", ylabel="relative L2 error", xlim=(-0.5, max(len(real), 1) - 0.5))
        axes.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
    return _inline(svg)


def histogram(counts: dict[int, int]) -> str:
    with _chart(svg := io.StringIO(), 3.3, 2) as axes:
        exponents = range(max(min(counts), max(counts) - 24), max(counts) + 1)
        axes.stairs(
            [counts.get(e, 0) for e in exponents],
            [2.0**e for e in (*exponents, exponents.stop)],
            fill=True,
            color=_BF16,
        )
        axes.set(xscale="log", xlabel="absolute error", ylabel="values")
    return _inline(svg)


def curve(tuning: TuningSummary) -> str:
    points = [point for point in tuning.curve if math.isfinite(point.error)]
    with _chart(svg := io.StringIO(), 6, 2.8) as axes:
        axes.plot(
            [p.share for p in points],
            [p.error for p in points],
            "o-",
            color=_BF16,
            label="plans that were run",
        )
        if tuning.tolerance is not None:
            axes.axhline(tuning.tolerance, color=_FP32, linestyle="--", linewidth=1, label="tolerance")
        axes.xaxis.set_major_formatter(PercentFormatter(1))
        axes.set(xlabel="share of the work in bfloat16", ylabel=tuning.metric)
        axes.legend(frameon=False)
    return _inline(svg)
