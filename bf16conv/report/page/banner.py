"""The top of the page: whether the model can ship, and the facts behind that. A folder has one for all its models."""

from collections import defaultdict
from typing import NamedTuple

from bf16conv.metrics.difference import OutputError
from bf16conv.report import wording
from bf16conv.report.as_json import list_rows
from bf16conv.report.data import FolderData, ProjectData, ReportData, Row
from bf16conv.report.facts import (
    LOADS,
    Facts,
    Style,
    list_facts,
    list_loads,
    list_notes,
    list_problems,
    list_types,
    summarise_in_a_line,
    worst_output,
)
from bf16conv.report.sentences import sentence

HEADLINES = {"fail": "Failed", "unverified": "Unverified", "warn": "Passed with warnings", "pass": "Passed"}
_STYLE = Style(full=True, titles=True)
_SAID_APART = {"Error", "Size", *LOADS}  # in a folder


class Entry(NamedTuple):
    """A model in the list. One of a project's has no report if it was skipped, or was bad input."""

    row: Row
    report: ReportData | None = None
    worst: tuple[OutputError, float] | None = None
    also: str = ""


def answer(report: ReportData | FolderData) -> str:
    """Says whether it can ship, with every condition. It reads the JSON, which is all that a skipped model has."""
    if report.verdict == "fail":
        return "Do not ship it."
    if report.verdict == "unverified":
        return "Do not ship it yet: not everything was compared with the original."
    models = [row.report for row in list_rows(report)]
    codes = {each["code"] for model in models for each in model["diagnostics"]}
    if "checked_in_part" in codes:
        return "Do not ship it yet: only a part was compared with the original. Check the rest on your runtime."
    if any(model["synthetic"] for model in models):
        return "Do not ship it yet: it was checked on synthetic inputs. Check it on real ones with --data PATH."
    fits = [model["conversion"]["runtimes"] for model in models if model["conversion"]]
    loading = [{fit["name"] for fit in own if not fit["stopped_by"]} for own in fits]
    is_one_export = loading and not isinstance(report, ProjectData)  # so one runtime must load them all
    if not all([set.intersection(*loading)] if is_one_export else loading):
        return "Do not ship it yet: none of the runtimes that were asked loads it."
    conditions = ["you accept the warnings below"] * (report.verdict == "warn")
    conditions.append("your real inputs are like those checked")
    if codes & {"state_not_stepped", "cache_not_stepped"}:
        conditions.append("the error does not build up when its state is fed back")
    elif steps := [len(model["steps"]) for model in models if model["builds_up"]]:
        conditions.append(f"it runs for no more than {min(steps):,} steps")
    return f"You can ship it if {', '.join(conditions)}, and you use a runtime that loads it."


def problems(report: ReportData | FolderData) -> list[str]:
    if isinstance(report, ReportData):
        return list_problems(report)
    of_models = (
        f"{row.name}: {problem}"
        for row, own, *_ in entries(report)
        for problem in (list_problems(own) if own else row.report["findings"])
    )
    return [*of_models, *(sentence(each) for each in report.diagnostics if each.severity != "note")]


def facts(report: ReportData | FolderData) -> Facts:
    """In a folder, a line that holds for only some of the models names them."""
    if isinstance(report, ReportData):
        return _of_one(report)
    loads = {} if isinstance(report, ProjectData) else list_loads(report.all, _STYLE, list(report.models))
    listed, said = entries(report), defaultdict[tuple[str, str], list[str]](list)
    for row, own, *_ in listed:
        for heading, lines in _of_one(own).items() if own else ():
            for line in dict.fromkeys(lines) if heading not in _SAID_APART else ():
                said[heading, line].append(row.name)
    found = defaultdict[str, list[str]](list)
    for (heading, line), names in said.items():
        found[heading].append(f"{', '.join(names)}: " * (len(names) < len(listed)) + line)
    notes = [*found.pop("Notes", ()), *(sentence(each) for each in report.diagnostics if each.severity == "note")]
    return found | loads | {"Notes": notes}


def own_facts(report: ReportData, shared: Facts) -> Facts:
    """Gives one model's facts, less the lines that hold for the whole folder. Where it loads is always said."""
    return {
        heading: [line for line in lines if heading in LOADS or line not in shared.get(heading, ())]
        for heading, lines in _of_one(report).items()
    }


def entries(folder: FolderData) -> list[Entry]:
    """Those that fail come first."""
    found = []
    for row in sorted(list_rows(folder), key=lambda row: list(HEADLINES).index(row.verdict)):
        own = folder.models.get(row.name)
        found.append(Entry(row, own, worst_output(own), "; ".join(summarise_in_a_line(own))) if own else Entry(row))
    return found


def _of_one(report: ReportData) -> Facts:
    found, checked = list_facts(report, _STYLE), report.verification
    if report.comparison.outputs:
        if not checked.synthetic:
            read = report.said("data_read")
            found["Data"] = [", ".join(checked.data) or "Batches from a program", *([sentence(read)] if read else [])]
        found["Evidence"] = [f"Compared with the original {wording.basis(checked)}."]
        if checked.machine and checked.machine.how == "emulated":
            found["Evidence"].append(
                "The emulator rounds as 16-bit hardware does. To measure a runtime, give --engine."
            )
    if types := list_types([report]):
        found["Type"] = [types[0]]
        for dtype, result, error, share, size, hardware in types[1]:
            faster = f" It is faster on {hardware}." * (hardware != "-")
            found["Type"].append(f"{dtype} {result}: error {error}, {share} of the work, {size}.{faster}")
    return found | list_loads([report], _STYLE) | {"Notes": list_notes([report], but=["data_read"])}
