"""The parts of a report that the terminal shows only on request: with -v, or the nodes to blame with --layers."""

import math
from collections.abc import Iterator, Sequence
from typing import TypeVar

from rich.console import Console

from bf16conv.conversion.summary import ConversionSummary
from bf16conv.report import task_wording, wording
from bf16conv.report.console import print_table, say
from bf16conv.report.data import ReportData
from bf16conv.report.numbers import counted, how_far, percent
from bf16conv.report.offers import offers
from bf16conv.report.wording import measure_of, tuning_checks
from bf16conv.search.summary import worst_batch_error

_ROWS, _LISTED = 8, 5
Item = TypeVar("Item")


def print_details(console: Console, report: ReportData) -> None:
    found = report.comparison
    if found.outputs:
        _outputs(console, report)
    for task in found.tasks:
        for line in map(task_wording.flip_line, task.flipped[:_LISTED]):
            say(console, f"  {line}")
    if found.steps:
        shown = _some(found.steps)
        print_table(console, ["step", *(str(s.step) for s in shown)], [["error", *(percent(s.rel_l2) for s in shown)]])
    if report.tuning:
        _tuning(console, report)
    if report.conversion:
        say(console)
        for title, line in _conversion(report.conversion):
            say(console, f"{title:14}{line}")


def print_culprits(console: Console, report: ReportData) -> None:
    found = report.comparison
    compared = f"{counted(len(found.layers), 'tensor')} compared"
    say(console)
    if not found.culprits:
        said = [each.code for each in report.diagnostics]
        why = ": no rounding reaches an output" * ("error_is_spread" not in said and "culprits_not_sought" not in said)
        say(console, f"{compared}, and no node named{why}.")
        return
    place = "one step of the worst batch" if found.steps else "the worst batch"
    place += f", which is {how_far(worst_batch_error(found))}"
    say(console, f"{compared}. Nodes to blame, by the error that each causes alone on {place}:", "bold")
    for culprit, flags, result in list(offers(report))[:_LISTED]:
        say(
            console,
            f"{'NaN/Inf' if math.isinf(culprit.effect) else percent(culprit.effect):>8}  {culprit.node} ({culprit.op})",
        )
        say(console, f"{'':10}{culprit.cause}: {culprit.detail}")
        for line in filter(None, [" ".join(flags), result]):
            say(console, f"{'':10}{line}", "dim")
    if found.builds_up:
        say(
            console, "These nodes need not be what makes the error build up over the steps. --tune tries all the steps."
        )


def _some(items: Sequence[Item]) -> Sequence[Item]:
    """A few, from the first to the last."""
    return items if len(items) <= _ROWS else [items[(len(items) - 1) * i // (_ROWS - 1)] for i in range(_ROWS)]


def _outputs(console: Console, report: ReportData) -> None:
    outputs = list(report.comparison.outputs)
    if len(outputs) > 2 * _ROWS:
        outputs[1:] = sorted(outputs[1:], key=lambda output: -(output.rel_l2 or 0))[: _ROWS - 1]
    shown = wording.output_columns(outputs)
    say(console)
    print_table(console, list(shown), zip(*shown.values(), strict=True))
    if hidden := len(report.comparison.outputs) - len(outputs):
        say(console, f"and {hidden} outputs with smaller errors")
    floating = (output for output in outputs if output.mismatches is None)
    worst = max(floating, key=lambda output: output.worst_rel_l2 or 0, default=None)
    if report.comparison.batches > 1 and worst and worst.worst_rel_l2:
        say(console, f"Worst batch: {worst.worst_batch}, at {percent(worst.worst_rel_l2)}")
    if passing := wording.passing(report.verification):
        say(console, passing)


def _tuning(console: Console, report: ReportData) -> None:
    tuning, measure = report.tuning, measure_of(report.verification.gate)
    assert tuning
    say(console)
    for line in tuning_checks(report):
        say(console, line)
    if moved := tuning.moved:
        say(console, f"Kept in float32 by the search, the worst {min(len(moved), _LISTED)} of {len(moved)}:", "bold")
        rows = [("not measured" if m.gain is None else percent(m.gain), percent(m.share), m.what) for m in moved]
        print_table(console, ["share of the gain", "share of the work", "nodes"], rows[:_LISTED])
    if len(tuning.curve) > 1:
        say(console, f"The best of {counted(tuning.trials, 'trial')}, on the batches that the search used:", "bold")
        shown = [point for point in tuning.curve if point.chosen or point in _some(tuning.curve)]
        plans = [(percent(point.share), measure.figure(point.error), "chosen" * point.chosen) for point in shown]
        print_table(console, ["work in 16 bits", measure.name, ""], plans)


def _conversion(conversion: ConversionSummary) -> Iterator[tuple[str, str]]:
    if conversion.weight_share is not None:
        yield "Weights", f"{percent(conversion.weight_share)} in {conversion.dtype}"
    if (room := conversion.headroom) and room.nearest:
        largest, limit = (wording.magnitude(value) for value in (room.nearest[0].largest, room.limit))
        yield (
            "Range",
            f"the largest value in {conversion.dtype} is {largest}, of at most {limit}, in {room.nearest[0].tensor!r}",
        )
    yield "Casts added", str(conversion.casts_added)
    before, after = conversion.opset_before, conversion.opset_after
    yield "Opset", str(after) if before == after else f"{before} -> {after}"
    groups = wording.by_reason(conversion.float32)
    for index, (reason, count) in enumerate(groups[:_ROWS]):
        yield "Kept float32" * (not index), f"{counted(count, 'node')}: {reason}"
    if groups[_ROWS:]:
        yield "", f"and {counted(len(groups) - _ROWS, 'more reason')}; see `bf16conv explain`"
