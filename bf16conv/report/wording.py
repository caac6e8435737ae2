"""The phrases and number formats that the terminal and the page share."""

import math
import shlex
from collections import defaultdict
from collections.abc import Iterable
from decimal import ROUND_CEILING, ROUND_FLOOR, Context, Decimal

from bf16conv.compare.blame import Culprit
from bf16conv.compare.metrics import OutputError
from bf16conv.plan.reason import Reason
from bf16conv.report.content import ConversionSummary, Kept, TuningSummary, Verification


def percent(value: float | None) -> str:
    if value is None or not math.isfinite(value):
        return number(value)
    return f"{value * 100:.3g}%" if value < 1 else f"{value * 100:,.0f}%" if value < 100 else f"{value:.1e}"


def number(value: float | None, digits: int = 3) -> str:
    return "-" if value is None else f"{value:.{digits}g}"


def size(count: int) -> str:
    unit = min((len(str(count)) - 1) // 3, 3)
    return f"{count / 1000**unit:.1f} {('B', 'kB', 'MB', 'GB')[unit]}" if unit else f"{count} B"


def basis(checked: Verification) -> str:
    count = checked.comparison.batches
    if checked.synthetic:
        return f"on synthetic inputs ({checked.engine} engine). Real ones may differ: give --data"
    return f"on {count} batch{'' if count == 1 else 'es'} ({checked.engine} engine)"


def passing(checked: Verification) -> str | None:
    """The tolerance that would have passed, rounded so that it still does."""
    if (value := checked.passing_tolerance) is None:
        return None
    metric = checked.gate.metric
    higher = metric in {"cosine", "top1"}
    bound = Context(prec=6 if higher else 2, rounding=ROUND_FLOOR if higher else ROUND_CEILING).plus(Decimal(value))
    return f"Passes with {'' if metric == 'rel_l2' else f'--metric {metric} '}--tolerance {float(bound):g}"


def flags(culprit: Culprit) -> list[str]:
    return [f"--keep-fp32 {shlex.quote(selector)}" for selector in culprit.keep_fp32]


def oddities(output: OutputError) -> str:
    counts = {
        "mismatches": output.mismatches,
        "new NaN": output.new_nan,
        "new Inf": output.new_inf,
        "Inf lost": output.lost_inf,
        "NaN or Inf in float32 too": output.old_non_finite,
        "not close": output.not_close,
    }
    found = [f"{count:,} {what}" for what, count in counts.items() if count]
    return ", ".join([*found, f"shape {output.shape_change}"] if output.shape_change else found)


def by_reason(nodes: Iterable[Kept]) -> list[tuple[str, int]]:
    """How many nodes each reason keeps, the most first. Hazards that differ only in their place share a line."""
    groups: defaultdict[Reason, list[Reason]] = defaultdict(list)
    for kept in nodes:
        groups[kept.reason.anywhere()].append(kept.reason)
    lines = [
        (str(reasons[0] if len(set(reasons)) == 1 else general), len(reasons)) for general, reasons in groups.items()
    ]
    return sorted(lines, key=lambda line: -line[1])


def conversion_lines(conversion: ConversionSummary) -> list[tuple[str, str]]:
    lines = []
    if conversion.sizes:
        lines.append(("Size", f"{size(conversion.sizes.before)} -> {size(conversion.sizes.after)}"))
    parts = {"multiply-adds": conversion.share, "weights": conversion.weight_share}
    if shares := [f"{percent(share)} of the {what}" for what, share in parts.items() if share is not None]:
        lines.append((conversion.dtype, ", ".join(shares)))
    before, after = conversion.opset_before, conversion.opset_after
    return [
        *lines,
        ("Casts added", str(conversion.casts_added)),
        ("Opset", str(after) if before == after else f"{before} -> {after}"),
    ]


def runtime_lines(conversion: ConversionSummary) -> list[str]:
    loading = [runtime.name for runtime in conversion.runtimes if not runtime.stopped_by]
    lines = [f"Should load on: {', '.join(loading)}"] if loading else []
    for runtime in conversion.runtimes:
        if runtime.stopped_by:
            advice = (
                f"; use --target {runtime.name}" if runtime.target_helps and runtime.name != conversion.target else ""
            )
            lines.append(f"Not on {runtime.name}, which has no {runtime.stopped_by}{advice}")
    return lines


def tuning_lines(tuning: TuningSummary) -> list[str]:
    if not tuning.curve[1:]:
        return [tuning.outcome]
    lines = [tuning.outcome, f"{tuning.metric} on the searched batches: {number(tuning.search_error)}"]
    if tuning.held_out_batches:
        seen = ", then used to tighten the plan" if tuning.held_out_used else ""
        lines[-1] += f"; on {tuning.held_out_batches} held out{seen}: {number(tuning.held_out_error)}"
    return lines
