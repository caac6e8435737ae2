"""The phrases and number formats that the terminal and the page share."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from decimal import ROUND_CEILING, ROUND_FLOOR, Context, Decimal
from typing import NamedTuple

from bf16conv.conversion.plan.plan import Reason
from bf16conv.conversion.summary import ConversionSummary, Kept
from bf16conv.metrics.difference import OutputError
from bf16conv.report import numbers
from bf16conv.report.data import ReportData
from bf16conv.report.numbers import limit, number, percent
from bf16conv.report.reasons import reason_text
from bf16conv.verify.findings import FAIL_ABOVE, has_hidden_loss
from bf16conv.verify.gate import LOSS_SHARES, Gate
from bf16conv.verify.verification import Verification

_NAMED = 4
_MEASURES = {
    "rel_l2": "relative error",
    "max_abs": "largest absolute error",
    "cosine": "cosine similarity",
    "top1": "agreement on the top class",
    "accuracy": "drop in accuracy",
    "recall": "share of nearest neighbours that stay",
    "disagreement": "share of tokens that differ",
    "boxes": "share of boxes that are lost or new",
    "entities": "share of entity tokens whose label changes",
    "kl": "KL divergence",
    "wer": "added word error rate",
}


class Measure(NamedTuple):
    name: str
    is_share: bool  # if not, it has the units of an output or of the user's score

    def figure(self, value: float) -> str:
        return numbers.figure(value, is_share=self.is_share)

    def limit(self, value: float) -> str:
        return numbers.limit(value, is_share=self.is_share)


def measure_of(gate: Gate) -> Measure:
    return Measure(f"drop in {gate.metric}" if gate.score else _MEASURES[gate.metric], gate.is_share)


def tuning_gain(report: ReportData) -> str | None:
    """Both figures are of all the batches."""
    gate = report.verification.gate
    before, after = report.tuning.error_before if report.tuning else None, report.comparison.gated_score(gate)
    if before is None or after is None or before == after:
        return None
    measure = measure_of(gate)
    return f"The {measure.name} was {measure.figure(before)} before tuning, and is {measure.figure(after)} now."


def tuning_checks(report: ReportData) -> Iterator[str]:
    """How the result did on each part of the data."""
    tuning, measure = report.tuning, measure_of(report.verification.gate)
    assert tuning
    if tuning.held_out_error is not None:
        yield f"On just the batches that the search used, the {measure.name} is {measure.figure(tuning.search_error)}."
        held = f"On {numbers.counted(tuning.held_out_batches, 'batch')} kept out of the search"
        used = " The search then used that data too, so it is no independent test." * tuning.held_out_used
        yield f"{held}, it is {measure.figure(tuning.held_out_error)}.{used}"
    if tuning.met and tuning.margin:
        yield f"The error varies between samples, so on other data it may be {1 + tuning.margin:.2f} times as large."


def aligned_percent(value: float | None) -> str:
    """For a column, in which the points should stand under each other. page.js does the same."""
    if value is None or not value < 1e4:
        return "-" if value is None else percent(value) if math.isfinite(value) else "broken"
    return "<0.001%" if 0 < value < 1e-5 else f"{value * 100:,.3f}%"


def magnitude(value: float) -> str:
    return f"{value:,.0f}" if 100 <= value < 1e9 else number(value)


def basis(checked: Verification) -> str:
    count = checked.comparison.batches
    made_up = "built-in sentences" if checked.comparison.on_sentences else "synthetic inputs"
    inputs = made_up if checked.synthetic else f"{count} batch{'' if count == 1 else 'es'}"
    return f"on {inputs}, {ran_on(checked)}"


def ran_on(checked: Verification) -> str:
    machine = checked.machine
    if not machine:
        return "not run"
    if machine.how == "measured":
        return f"measured on {machine.runtime} {machine.version} ({machine.device or 'its device is not known'})"
    if machine.how == "recorded":
        return "from recorded outputs"
    return f"emulated for {checked.target}" if checked.target else "emulated"


def passing(checked: Verification) -> str | None:
    """The tightest tolerance that would pass, rounded so that it still does. An exact result needs none."""
    if not (value := checked.passing_tolerance) or checked.gate.others or _is_ruined(checked, value):
        return None
    metric, higher = checked.gate.metric, checked.gate.from_below
    bound = Context(prec=6 if higher else 2, rounding=ROUND_FLOOR if higher else ROUND_CEILING).plus(
        Decimal(repr(value))
    )
    flag = "" if metric == "rel_l2" or checked.gate.score else f"--metric {metric} "
    if (
        has_hidden_loss(checked.gate, checked.comparison)
        or checked.said("metric_suspect")
        or checked.said("nothing_found")
    ):
        return None
    tightest = limit(float(bound), is_share=checked.gate.is_share)
    return f"The tightest limit that it meets is {flag}--tolerance {tightest}"


def _is_ruined(checked: Verification, value: float) -> bool:
    """Then a tolerance that passes it would pass anything."""
    gate, found = checked.gate, checked.comparison
    if not gate.score and (gate.from_below or gate.metric in LOSS_SHARES):
        loss = 1 - value if gate.from_below else value
    elif gate.score and (task := found.task_of(gate)):
        loss = value / (abs(task.original) or 1)
    else:
        loss = found.generation.disagreement if gate.judges_generation and found.generation else 0
    return max(loss, found.error) > FAIL_ABOVE


def counted(output: OutputError) -> str:
    """Where each value is, in a histogram of the errors."""
    drawn = sum(output.histogram.values())
    unmeasured = output.new_inf + output.old_non_finite + output.new_nan
    rest = output.elements - drawn
    text = f"{drawn:,} of {output.elements:,} values differ, and all are drawn"
    return text + (f". Exact{', NaN or Inf' * bool(unmeasured)}: {rest:,}." if rest else ".")


def oddities(output: OutputError) -> str:
    counts = {
        "new NaN": output.new_nan,
        "new Inf": output.new_inf,
        "Inf lost": output.lost_inf,
        "NaN lost": output.lost_nan,
        "NaN or Inf in float32 too": output.old_non_finite,
        "not close": output.not_close,
    }
    found = [f"{count:,} {what}" for what, count in counts.items() if count]
    changes = {"shape": output.shape_change, "type": output.type_change}
    return ", ".join([*found, *(f"{what} {change}" for what, change in changes.items() if change)])


def output_columns(
    outputs: Sequence[OutputError], error: Callable[[float | None], str] = percent
) -> dict[str, list[str]]:
    """The table of outputs, without its empty columns. Of an integer output, only the mismatches mean anything."""

    def of_floats(figure: Callable[[OutputError], str]) -> list[str]:
        return [figure(output) if output.mismatches is None else "-" for output in outputs]

    columns = {
        "output": [o.name for o in outputs],
        "error": of_floats(lambda o: error(o.rel_l2)),
        "SNR dB": of_floats(lambda o: number(o.snr_db)),
        "cosine": of_floats(lambda o: number(o.cosine, 6)),
        "max abs": of_floats(lambda o: number(o.max_abs)),
        "mean abs": of_floats(lambda o: number(o.mean_abs)),
        "top-1": [percent(o.top1) for o in outputs],
        "top-5": [percent(o.top5) for o in outputs],
        "mismatches": ["-" if o.mismatches is None else f"{o.mismatches:,} of {o.elements:,}" for o in outputs],
        "also": [oddities(o) or "-" for o in outputs],
    }
    return {title: cells for title, cells in columns.items() if set(cells) != {"-"} or title == "output"}


def by_reason(nodes: Iterable[Kept]) -> list[tuple[str, int]]:
    """How many nodes each reason keeps, the most first. Hazards that differ only in their place share a line."""
    groups: defaultdict[Reason, list[Reason]] = defaultdict(list)
    for kept in nodes:
        groups[kept.reason.anywhere()].append(kept.reason)
    lines = [
        (reason_text(reasons[0] if len(set(reasons)) == 1 else general), len(reasons))
        for general, reasons in groups.items()
    ]
    return sorted(lines, key=lambda line: -line[1])


def share(conversion: ConversionSummary) -> str | None:
    """Of the work or, where only storage is in 16 bits, of the weights."""
    if conversion.share is None and conversion.uncounted:
        return f"most of the work in {', '.join(conversion.uncounted)}, which is not converted or counted"
    if not conversion.share and conversion.weight_share:
        return f"{percent(conversion.weight_share)} of the weights in {conversion.dtype}"
    if conversion.share is None:
        return None
    uncounted = f" (not counting {', '.join(conversion.uncounted)})" * bool(conversion.uncounted)
    return f"{percent(conversion.share)} of the multiply-adds in {conversion.dtype}{uncounted}"


def interface(conversion: ConversionSummary) -> str | None:
    """What a caller must now feed and read in 16 bits."""
    names = conversion.narrow_io
    listed = [*["the key-value cache"] * conversion.narrow_cache, *map(repr, names[:_NAMED])]
    listed += [f"{len(names) - _NAMED} more"] * (len(names) > _NAMED)
    return f"Inputs and outputs in {conversion.dtype}: {', '.join(listed)}" if listed else None


def overflow(conversion: ConversionSummary) -> str | None:
    """What the measured ranges changed."""
    if not (room := conversion.headroom):
        return None
    large = [each for each in room.kept if each.unfit == "too large"]
    peaks = {each.tensor: each.largest * each.scaled_by for each in room.scaled} | {e.tensor: e.largest for e in large}
    if not peaks:
        return None
    top, counts = max(peaks, key=peaks.__getitem__), {"scaled down": len(room.scaled), "kept in float32": len(large)}
    done = " and ".join(f"{numbers.counted(count, 'tensor')} {how}" for how, count in counts.items() if count)
    risk = "It would have overflowed" if peaks[top] > room.limit else "Larger inputs could have overflowed it"
    reach = f"{top!r} reaches {magnitude(peaks[top])}, and {conversion.dtype} ends at {magnitude(room.limit)}"
    return f"{risk}: {reach}. Against that: {done}."
