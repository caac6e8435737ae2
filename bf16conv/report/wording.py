"""The phrases and number formats that the terminal and the page share."""

import math
import re
import shlex
from collections import defaultdict
from decimal import ROUND_CEILING, ROUND_FLOOR, Context, Decimal
from typing import Any

Content = dict[str, Any]  # a report, keyed as its JSON is


def printable(text: object) -> str:
    """Text from a model or a user, with nothing in it that a terminal would obey."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(text))


def percent(value: float | None) -> str:
    if value is None or not math.isfinite(value):
        return number(value)
    return f"{value * 100:.3g}%" if value < 1 else f"{value * 100:,.0f}%" if value < 100 else f"{value:.1e}"


def number(value: float | None, digits: int = 3) -> str:
    return "-" if value is None else f"{value:.{digits}g}"


def size(count: int) -> str:
    unit = min((len(str(count)) - 1) // 3, 3)
    return f"{count / 1000**unit:.1f} {('B', 'kB', 'MB', 'GB')[unit]}" if unit else f"{count} B"


def basis(report: Content) -> str:
    batches = f"{report['batches']} batch{'' if report['batches'] == 1 else 'es'}"
    if report["synthetic"]:
        return f"on synthetic inputs ({report['engine']} engine). Real ones may differ: give --data"
    return f"on {batches} ({report['engine']} engine)"


def passing(report: Content) -> str | None:
    """The tolerance that would have passed, rounded so that it still does."""
    if (value := report["passing_tolerance"]) is None:
        return None
    metric = report["metric"]
    higher = metric in {"cosine", "top1"}
    bound = Context(prec=6 if higher else 2, rounding=ROUND_FLOOR if higher else ROUND_CEILING).plus(Decimal(value))
    return f"Passes with {'' if metric == 'rel_l2' else f'--metric {metric} '}--tolerance {float(bound):g}"


def flags(culprit: Content) -> list[str]:
    return [f"--keep-fp32 {shlex.quote(node)}" for node in culprit["keep_fp32"]]


def oddities(output: Content) -> str:
    counts = {"mismatches": "mismatches", "new_nan": "new NaN", "new_inf": "new Inf", "lost_inf": "Inf lost"}
    counts |= {"old_non_finite": "NaN or Inf in float32 too", "not_close": "not close"}
    found = [f"{output[key]:,} {what}" for key, what in counts.items() if output[key]]
    return ", ".join([*found, f"shape {output['shape_change']}"] if output["shape_change"] else found)


def by_reason(nodes: list[Content]) -> list[tuple[str, list[str]]]:
    """Node ids by reason, the largest group first. Hazards that differ only in their place share a group."""
    groups: defaultdict[str, list[Content]] = defaultdict(list)
    for node in nodes:
        groups[re.sub(r" at (?!opset).*", "", node["reason"], flags=re.DOTALL)].append(node)
    named = [
        (members[0]["reason"] if len({m["reason"] for m in members}) == 1 else general, [m["node"] for m in members])
        for general, members in groups.items()
    ]
    return sorted(named, key=lambda group: -len(group[1]))


def conversion_lines(conversion: Content) -> list[tuple[str, str]]:
    lines = []
    if "size_after" in conversion:
        lines.append(("Size", f"{size(conversion['size_before'])} -> {size(conversion['size_after'])}"))
    work, weights = conversion["bf16_share"], conversion["bf16_weight_share"]
    shares = [
        f"{percent(s)} of the {what}" for s, what in ((work, "multiply-adds"), (weights, "weights")) if s is not None
    ]
    before, after = conversion["opset_before"], conversion["opset_after"]
    return [
        *lines,
        *([("bfloat16", ", ".join(shares))] if shares else []),
        ("Casts added", str(conversion["casts_added"])),
        ("Opset", str(after) if before == after else f"{before} -> {after}"),
    ]


def runtime_lines(conversion: Content) -> list[str]:
    runtimes = conversion["runtimes"]
    loading = [runtime["name"] for runtime in runtimes if not runtime["stopped_by"]]
    lines = [f"Should load on: {', '.join(loading)}"] if loading else []
    for runtime in runtimes:
        if stop := runtime["stopped_by"]:
            helps = runtime["target_helps"] and runtime["name"] != conversion["target"]
            advice = f"; use --target {runtime['name']}" if helps else ""
            lines.append(f"Not on {runtime['name']}, which has no {stop}{advice}")
    return lines


def tuning_lines(tuning: Content) -> list[str]:
    if not tuning["curve"][1:]:
        return [tuning["outcome"]]
    lines = [tuning["outcome"], f"{tuning['metric']} on the searched batches: {number(tuning['search_error'])}"]
    if tuning["held_out_batches"]:
        seen = ", then used to tighten the plan" if tuning["held_out_used"] else ""
        lines[-1] += f"; on {tuning['held_out_batches']} held out{seen}: {number(tuning['held_out_error'])}"
    return lines
