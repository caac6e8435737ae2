"""A report's main facts as lines under headings. The terminal and the page's banner only lay them out."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from bf16conv.config.request import EVERY_OUTPUT
from bf16conv.conversion.summary import ConversionSummary, RuntimeFit
from bf16conv.metrics.difference import OutputError
from bf16conv.report import task_wording, wording
from bf16conv.report.data import ReportData
from bf16conv.report.numbers import counted, how_far, percent, size
from bf16conv.report.sentences import sentence
from bf16conv.report.wording import measure_of
from bf16conv.verify.findings import FAIL_ABOVE, KL_FAIL_ABOVE, KL_WARN_ABOVE, WARN_ABOVE
from bf16conv.verify.gate import Gate

Facts = dict[str, list[str]]  # lines, by their heading
LOADS = ("Loads on", "Should load on", "Not known for", "Not on")
# Notes that stand elsewhere, and those that matter most if not all fit.
_PLACED = {"type_chosen", "other_type_passes", "fix_passes", "setting_passes"}
_FIRST = (
    "open_with",
    "synthetic_inputs",
    "built_in_sentences",
    "mended",
    "left_out",
    "mending_in_vain",
    "other_type_in_vain",
    "faster_than_float32",
    "float16_sums",
    "runtime_deviates",
)
_TITLES = {
    "ort-cpu": "ONNX Runtime on a CPU",
    "ort-cuda": "ONNX Runtime on CUDA",
    "ort-webgpu": "ONNX Runtime on WebGPU as in a browser",
    "ort-arm64": "ONNX Runtime on ARM64",
    "tensorrt": "TensorRT",
    "openvino": "OpenVINO",
}


class Style(NamedTuple):
    full: bool = False  # with every reason and condition
    titles: bool = False  # runtimes go by their own names, and not by those that --target takes


def list_facts(report: ReportData, style: Style) -> Facts:
    found = {heading: list(lines(report, style)) for heading, lines in LINES.items()}
    return {heading: lines for heading, lines in found.items() if lines}


def list_problems(report: ReportData) -> list[str]:
    first = None if report.said("float16_overflow") else report.comparison.first_non_finite
    return [*report.findings, *([f"the first new NaN or Inf is made by the node {first!r}"] if first else ())]


def list_notes(reports: Iterable[ReportData], but: Iterable[str] = ()) -> list[str]:
    """The most important come first."""
    unsaid = _PLACED.union(but)
    notes = [
        each
        for report in reports
        for each in report.diagnostics
        if each.severity == "note" and each.code not in unsaid and not (report.tuning and each is report.tuning.outcome)
    ]
    notes.sort(key=lambda each: _FIRST.index(each.code) if each.code in _FIRST else len(_FIRST))
    return list(dict.fromkeys(map(sentence, notes)))


def worst_output(report: ReportData) -> tuple[OutputError, float] | None:
    """With its relative error, or its share of mismatches if it holds no floats."""
    errors = ((output, math.inf if output.faults else Gate().value(output)) for output in report.comparison.outputs)
    measured = [(output, error) for output, error in errors if error is not None]
    return max(measured, key=lambda pair: pair[1], default=None)


def summarise_in_a_line(report: ReportData) -> list[str]:
    """Gives the parts of a model's line in a folder's list."""
    rows = (f"{each.lost:,} rows lost and {each.new:,} new" for each in report.comparison.lists if each.lost + each.new)
    return [*rows, *task_wording.in_short(report.comparison), *filter(None, [_sizes(report.conversion)])]


def list_figures(report: ReportData) -> str:
    """Gives a model's line in a summary of several."""
    worst, made = worst_output(report), report.conversion
    parts = [worst and f"{worst[0].name} {how_far(worst[1])}", *summarise_in_a_line(report)]
    return ", ".join(filter(None, [*parts, wording.share(made) if made else None]))


def _error(report: ReportData, style: Style) -> Iterator[str]:
    found, gates = report.comparison, report.verification.gate
    if (worst := worst_output(report)) and not worst[0].faults:  # which are a finding
        output, error = worst
        place = repr(output.name) + f", the worst of {len(found.outputs)} outputs" * (len(found.outputs) > 1)
        kind = "relative L2" if output.mismatches is None else "of its values differ"
        allowed = f"; by default, {percent(WARN_ABOVE)} warns and {percent(FAIL_ABOVE)} fails" * (not gates.is_set)
        if (
            allowed
            and (tokens := found.next_tokens)
            and output.name in {tokens.output, *(c.output for c in found.cache)}
        ):
            allowed = f"; by default, {percent(FAIL_ABOVE)} fails"
        for gate in (gate for gate in gates.each if _is_plain(gate) and gates.is_set):
            limit = gate.limit(output.name)
            allowed = (
                "; it has no tolerance" if limit is None else f"; the tolerance is {measure_of(gate).limit(limit)}"
            )
        yield f"{percent(error)} ({kind}) in {place}{allowed}"


def _tolerance(report: ReportData, style: Style) -> Iterator[str]:
    """The line on the error has the plain one already."""
    gates = report.verification.gate
    for gate in (gate for gate in gates.each if gate.limits and (style.full or not _is_plain(gate))):
        measure, value = measure_of(gate), report.comparison.gated_score(gate)
        limits = (measure.limit(n) + f" for {name!r}" * (name != EVERY_OUTPUT) for name, n in gate.limits.items())
        reached = "" if _is_plain(gate) or value is None else f" It is {measure.figure(value)}."
        yield f"The {measure.name} must be at {'least' if gate.from_below else 'most'} {', '.join(limits)}.{reached}"
    if gates.closeness:
        atol, rtol = gates.closeness
        yield f"Each value must be within {atol:g} plus {rtol * 100:g}% of the original's value."


def _is_plain(gate: Gate) -> bool:
    return gate.metric == "rel_l2" and not gate.score


def _rows(report: ReportData, style: Style) -> Iterator[str]:
    for rows in report.comparison.lists:
        if rows.lost or rows.new or style.full:
            counts = f"{counted(rows.matched, 'row')} matched, {rows.lost:,} lost and {rows.new:,} new"
            yield f"{counts} in {', '.join(map(repr, rows.outputs))}; the error is that of the matched rows"


def _next_tokens(report: ReportData, style: Style) -> Iterator[str]:
    if tokens := report.comparison.next_tokens:
        line = f"{tokens.kl:.2g} (KL divergence of the next token), over {counted(tokens.tokens, 'position')}"
        if not report.verification.gate.is_set:
            line += f"; by default, {KL_WARN_ABOVE:g} warns and {KL_FAIL_ABOVE:g} fails"
        yield line


def _steps(report: ReportData, style: Style) -> Iterator[str]:
    if steps := report.comparison.steps:
        peak = max(steps, key=lambda step: step.rel_l2)
        first, last, worst = (f"{how_far(step.rel_l2)} at step {step.step:,}" for step in (steps[0], steps[-1], peak))
        if report.comparison.builds_up:
            yield f"The error builds up over {len(steps):,} steps: {first}, {last}. More may be worse."
        else:
            yield f"The model was fed its own state for {len(steps):,} steps. At worst it was {worst}."


def _task(report: ReportData, style: Style) -> Iterator[str]:
    return task_wording.in_full(report.comparison)


def _tuned(report: ReportData, style: Style) -> Iterator[str]:
    if (tuning := report.tuning) and tuning.met and not report.said("metric_suspect"):
        nodes = sum(len(moved.nodes) for moved in tuning.moved)
        moved = f"It moved {counted(nodes, 'node')} back to float32." * bool(nodes)
        yield " ".join(filter(None, [sentence(tuning.outcome), moved, wording.tuning_gain(report)]))


def _size(report: ReportData, style: Style) -> Iterator[str]:
    if made := report.conversion:
        parts = (_sizes(made), wording.share(made))
        yield from filter(None, [", with ".join(filter(None, parts)), wording.interface(made)])


def _overflow(report: ReportData, style: Style) -> Iterator[str]:
    return filter(None, [wording.overflow(report.conversion)] if report.conversion else [])


def _sizes(made: ConversionSummary | None) -> str | None:
    return f"{size(made.sizes.before)} -> {size(made.sizes.after)}" if made and made.sizes else None


LINES: dict[str, Callable[[ReportData, Style], Iterable[str]]] = {
    "Error": _error,
    "Rows": _rows,
    "Tolerance": _tolerance,
    "Tokens": _next_tokens,
    "Steps": _steps,
    "Task": _task,
    "Tuned": _tuned,
    "Size": _size,
    "Overflow": _overflow,
}


def list_loads(reports: Sequence[ReportData], style: Style, names: Sequence[str] = ()) -> Facts:
    """Says where the models load. Of several, those that fare worst speak for a runtime, under their names."""
    grouped: defaultdict[tuple[str, str], list[str]] = defaultdict(list)
    made = [report.conversion for report in reports if report.conversion]
    for alike in zip(*(each.runtimes for each in made), strict=True):
        named, runtime = zip(names or [""], alike, strict=True), alike[0].name
        unfit = [(name, fit) for name, fit in named if fit.stopped_by or fit.timed_out_after]
        by_cause: defaultdict[tuple[str, str], list[str]] = defaultdict(list)
        for name, fit in unfit or [("", max(alike, key=lambda fit: not fit.loaded_in))]:
            heading, remarks = _describe_load(fit, made[0], style)
            by_cause[heading, "; ".join(filter(None, remarks))].append(name)
        for (heading, text), models in by_cause.items():
            whose = f"for {', '.join(models)}: " * (any(models) and len(models) < len(alike))
            grouped[heading, whose + text].append(_TITLES.get(runtime, runtime) if style.titles else runtime)
    found = {
        heading: [
            ", ".join(each) + f" ({text})" * bool(text) for (own, text), each in grouped.items() if own == heading
        ]
        for heading in LOADS
    }
    return {heading: lines for heading, lines in found.items() if lines}


def _describe_load(fit: RuntimeFit, made: ConversionSummary, style: Style) -> tuple[str, list[str]]:
    if fit.needs_dtype:
        return "Not on", [f"has no {made.dtype} arithmetic" * style.full, f"use --target {fit.name}"]
    if fit.stopped_by:
        obstacle = f"refused it: {fit.refusal}" if fit.stopped_by == fit.refusal else f"has no {fit.stopped_by}"
        way_out = f"use --target {fit.name}" * (fit.target_helps and fit.name != made.target)
        return "Not on", [obstacle * (style.full or not way_out), way_out]
    if fit.timed_out_after:
        return "Not known for", [f"the load check timed out after {fit.timed_out_after:g} seconds"]
    remarks = [f"runs our {' and '.join(fit.slowed_by)} slowly; use --target {fit.name}" * bool(fit.slowed_by)]
    remarks += [f"its {' and '.join(fit.on_cpu)} falls back to the CPU"] * bool(fit.on_cpu)
    remarks += [f"far slower than float32 unless on {fit.needs_cpu}"] * bool(fit.needs_cpu)
    if fit.compute_capability and (style.full or not fit.loaded_in):
        older = ", or for an older GPU such as a T4, --dtype float16" * (style.full and made.dtype != "float16")
        remarks.insert(0, f"needs compute capability {fit.compute_capability:.1f}{older}")
    return ("Loads on", [fit.loaded_in * style.full, *remarks]) if fit.loaded_in else ("Should load on", remarks)


TYPE_COLUMNS = ("type", "result", "error", "work in 16 bits", "size", "faster on")


def list_types(reports: Iterable[ReportData]) -> tuple[str, list[tuple[str, ...]]] | None:
    """Gives the choice that --dtype auto made, and a row for each type. All of a folder's models hold the same."""
    if not (choice := next(filter(None, (report.said("type_chosen") for report in reports)), None)):
        return None
    rows: list[tuple[str, ...]] = []
    for each in choice.figures["tried"]:
        result = "passes" if each.passes else {"fail": "fails", "unverified": "did not run"}.get(each.verdict, "warns")
        result += " as first converted" * (not each.passes and not each.searched)
        figures = percent(each.rel_l2), percent(each.narrow_share), size(each.size)
        rows.append((each.dtype, result, *figures, each.hardware or "-"))
    return sentence(choice), rows
