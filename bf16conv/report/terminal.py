"""A report in a few lines, verdict first. `details.py` has what is shown only on request."""

import io
import itertools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from rich.console import Console

from bf16conv.report import facts, task_wording, wording
from bf16conv.report.console import make_console, print_table, say
from bf16conv.report.data import FolderData, ProjectData, ReportData
from bf16conv.report.details import print_culprits, print_details
from bf16conv.report.facts import Style
from bf16conv.report.numbers import counted
from bf16conv.report.quoting import command_line
from bf16conv.report.sentences import cause_of, sentence
from bf16conv.support.errors import printable

MOST_LINES = 12  # without the findings and the next step
_FINDINGS, _TEXTS, _TYPE_LINES = 3, 3, 4
HEADLINES = {"pass": "PASSED", "warn": "WARN", "fail": "FAILED", "unverified": "UNVERIFIED"}
_COLOURS = {"pass": "green", "warn": "yellow", "fail": "red", "unverified": "yellow"}
_BARE = {"Steps", "Tokens", "Task", "Tolerance", "Overflow"}  # their lines need no heading
_ON_BLAME = {"culprits_not_sought", "error_is_spread"}
_NO_ACTION = {"rests_on_reading", "expanded", "only_one_type"}  # nor do they limit the verdict, so they need -v
_ON_ONE_MODEL = {*_ON_BLAME, "cache_not_stepped", "state_not_stepped", "branches_ruled_out"}


class View(NamedTuple):
    """What was asked for, beyond the default."""

    details: bool = False
    culprits: bool = False


def as_text(report: ReportData | FolderData) -> str:
    """In full, since Python has no -v to point to."""
    print_report(make_console(buffer := io.StringIO()), report, View(details=True, culprits=True))
    return buffer.getvalue()


def print_report(console: Console, report: ReportData | FolderData, view: View) -> None:
    if isinstance(report, ProjectData):
        _project(console, report, view)
    elif isinstance(report, FolderData):
        _folder(console, report, view)
    else:
        _model(console, report, view)
    for step in report.next_steps:
        say(console)
        say(console, f"Next step: {step.advice}", "bold")
        if step.command:
            say(console, f"  {command_line(step.command)}")


def _model(console: Console, report: ReportData, view: View) -> None:
    colour, conversion, checked = _COLOURS[report.verdict], report.conversion, report.verification
    if conversion and conversion.unchanged:
        say(console, f"NOTHING WAS CONVERTED: {cause_of(conversion.unchanged)}", "bold yellow")
    basis = f" {wording.basis(checked)}" if report.comparison.outputs else f", {wording.ran_on(checked)}"
    say(console, HEADLINES[report.verdict] + basis * bool(checked.machine), f"bold {colour}")
    for line in _causes(report, view):
        say(console, f"  {line}", colour)
    lines = {
        heading: [f"{heading}: " * (heading not in _BARE) + first, *rest]
        for heading, (first, *rest) in facts.list_facts(report, Style()).items()
    }
    made = lines.pop("Size", []) + lines.pop("Overflow", [])
    _print_facts(console, report, [[*itertools.chain(*lines.values())], made], view, () if view.culprits else _ON_BLAME)
    if conversion and conversion.sizes:
        failed = ", although it failed the check" * (report.verdict == "fail")
        say(console, f"Wrote {checked.converted}{failed}", "bold")
    if view.details:
        print_details(console, report)
    if view.culprits and report.comparison.layers:
        print_culprits(console, report)


def _folder(console: Console, folder: FolderData, view: View) -> None:
    """Prints one line a model."""
    conversions = [report.conversion for report in folder.all if report.conversion]
    how = " or ".join(dict.fromkeys(wording.ran_on(report.verification) for report in folder.all))
    headline = f"{HEADLINES[folder.verdict]}: {counted(len(folder.all), 'model')}, {how}"
    say(console, headline, f"bold {_COLOURS[folder.verdict]}")
    width = max(len(printable(name)) for name in folder.models)
    for name, report in folder.models.items():
        line = f"  {HEADLINES[report.verdict]:10} {printable(name):{width}}  {_in_one_line(report)}"
        say(console, line, _COLOURS[report.verdict])
    lines = [*map(sentence, folder.diagnostics), *dict.fromkeys(filter(None, map(wording.interface, conversions)))]
    _print_facts(console, folder, [lines], view, _ON_ONE_MODEL)
    if conversions:
        say(console, f"Wrote {folder.converted}", "bold")
    for name, report in folder.models.items() if view.details or view.culprits else ():
        if view.details or report.comparison.layers:
            say(console)
            say(console, f"{name}:", "bold")
        if view.details:
            for finding in report.findings:
                say(console, f"  {finding}", _COLOURS[report.verdict])
            print_details(console, report)
        if report.comparison.layers:
            print_culprits(console, report)


def _project(console: Console, project: ProjectData, view: View) -> None:
    """Prints one line a model, and under it what is wrong."""
    skipped = sum(row.skipped for row in project.rows)
    count = counted(len(project.rows), "model") + f", {skipped} unchanged since passing" * bool(skipped)
    say(console, f"{HEADLINES[project.verdict]}: {count}", f"bold {_COLOURS[project.verdict]}")
    width = max(len(printable(row.name)) for row in project.rows)
    for row in project.rows:
        result = "ERROR" if row.error else HEADLINES[row.verdict]
        remarks = " (on made-up inputs)" * bool(row.report.get("synthetic")) + " (unchanged)" * row.skipped
        say(console, f"  {result:10} {printable(row.name):{width}}  {row.figures}{remarks}", _COLOURS[row.verdict])
        for finding in row.report["findings"][:_FINDINGS]:
            say(console, f"    {finding}", _COLOURS[row.verdict])
    for line in map(sentence, project.diagnostics):
        say(console, line, "dim")
    for name, report in project.models.items() if view.details else ():
        say(console)
        say(console, f"{name}:", "bold")
        _model(console, report, view)


def _causes(report: ReportData, view: View) -> Iterator[str]:
    problems, found = facts.list_problems(report), report.comparison
    count = len(report.findings)
    shown = count if view.details or count <= _FINDINGS + 1 else _FINDINGS
    yield from problems[:shown]
    if count > shown:
        yield f"and {count - shown} more; -v shows all"
    flips = [flip for task in found.tasks for flip in task.flipped]
    if report.verdict == "fail" and flips and not view.details:
        yield f"for example, {task_wording.flip_line(flips[0])}"
    yield from problems[count:]
    if found.culprits and report.next_step and not (problems[count:] or view.culprits or found.builds_up):
        worst = found.culprits[0]
        yield f"most to blame is the {worst.op} {worst.node!r} ({worst.cause}); --layers lists more"


def _in_one_line(report: ReportData) -> str:
    return "; ".join(filter(None, [facts.list_figures(report), *report.findings[:1]]))


def _print_facts(
    console: Console, report: ReportData | FolderData, groups: list[list[str]], view: View, unsaid: Iterable[str]
) -> None:
    """Prints all between the verdict and the file's name. To fit, groups share a line, the last first, and notes go."""
    names, types = list(report.models) if isinstance(report, FolderData) else [], facts.list_types(report.all)
    loads = facts.list_loads(report.all, Style(full=view.details), names)
    groups = [*groups, [f"{heading}: {'; '.join(lines)}" for heading, lines in loads.items()]]
    notes = facts.list_notes(report.all, unsaid if view.details else _NO_ACTION.union(unsaid))
    texts = list(_texts(report.all, view))
    room = MOST_LINES - 1 - len(names) - bool(loads) - _TYPE_LINES * bool(types) - len(texts)
    for group in () if view.details else reversed(groups):
        if sum(map(len, groups)) + bool(notes) > room and group:
            group[:] = [". ".join(line.removesuffix(".") for line in group)]
    for line in itertools.chain(*groups, texts):
        say(console, line)
    if types:
        say(console, types[0])
        print_table(console, facts.TYPE_COLUMNS, types[1])
    shown = notes if view.details else notes[: max(room - sum(map(len, groups)), 1)]
    if hidden := len(notes) - len(shown):
        shown[-1] += f" (-v shows {counted(hidden, 'more note')})"
    for line in shown:
        say(console, line, "dim")


def _texts(reports: Iterable[ReportData], view: View) -> Iterator[str]:
    differing = (each for report in reports for each in task_wording.differing_texts(report.comparison.generation))
    for texts in list(dict.fromkeys(differing))[: _TEXTS if view.details else 1]:
        yield f"float32:   {texts.original}"
        yield f"converted: {texts.converted}  ({texts.batch})"
