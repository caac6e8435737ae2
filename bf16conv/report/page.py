"""A report as one HTML page that needs no network."""

from pathlib import Path

import jinja2
from markupsafe import Markup

from bf16conv.compare.layers import Layer
from bf16conv.report import charts, wording
from bf16conv.report.content import Content

_HISTOGRAMS = 12
_COLUMNS = ("node", "op", "precision", "rel_l2", "local_rel_l2", "max_abs")


def render(report: Content) -> str:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent), autoescape=True, undefined=jinja2.StrictUndefined
    )
    environment.filters |= {"percent": wording.percent, "number": wording.number}
    layers, tuning = report.comparison.layers, report.tuning
    charted = sorted((o for o in report.comparison.outputs if o.histogram), key=lambda o: -(o.rel_l2 or 0))[
        :_HISTOGRAMS
    ]
    return environment.get_template("page.html.jinja").render(
        report=report,
        wording=wording,
        depth=layers and Markup(charts.depth(layers, report.comparison.culprits)),
        histograms=[(output.name, Markup(charts.histogram(output.histogram))) for output in charted],
        curve=tuning and len(tuning.curve) > 1 and Markup(charts.curve(tuning)),
        rows=[_row(index, layer, report.reason(layer.node)) for index, layer in enumerate(layers)],
    )


def render_framed(report: Content) -> str:
    """For a notebook, whose own styles and scripts must not meet the page's."""
    frame = Markup('<iframe sandbox="allow-scripts" style="width:100%;height:640px;border:0" srcdoc="{}"></iframe>')
    return str(frame.format(render(report)))


def _row(index: int, layer: Layer, reason: str | None) -> list[object]:
    def spread(run: dict[str, float | None]) -> str:
        mean, std, low, high = (wording.number(run[key]) for key in ("mean", "std", "min", "max"))
        return f"{mean} ± {std} [{low}, {high}]"

    return [
        index,
        *(getattr(layer, key) for key in _COLUMNS),
        spread(layer.fp32),
        spread(layer.bf16),
        reason or "",
    ]
