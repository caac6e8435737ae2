"""The top of the page: whether the model can ship, and the facts behind that. A folder has one for all its models."""

from collections import defaultdict
from typing import NamedTuple

from bf16conv.report import wording
from bf16conv.report.data import FolderData, ReportData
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
from bf16conv.report.numbers import counted
from bf16conv.report.sentences import sentence

HEADLINES = {"fail": "Failed", "unverified": "Unverified", "warn": "Passed with warnings", "pass": "Passed"}
_STYLE = Style(full=True, titles=True)
_SAID_APART = {"Error", "Size", *LOADS}  # in a folder


class Entry(NamedTuple):
    name: str
    report: ReportData
    output: str  # the worst
    error: float | None
    also: str


def answer(report: ReportData | FolderData) -> str:
    """Says whether it can ship, with every condition."""
    models = report.all
    if report.verdict == "fail":
        return "Do not ship it."
    if report.verdict == "unverified":
        return "Do not ship it yet: not everything was compared with the original."
    if any(model.verification.synthetic for model in models):
        return "Do not ship it yet: it was checked on synthetic inputs. Check it on real ones with --data PATH."
    if list(loads := list_loads(models, _STYLE)) == ["Not on"]:
        return "Do not ship it yet: none of the runtimes below loads it."
    conditions = ["you accept the warnings below"] * (report.verdict == "warn")
    conditions.append("your real inputs are like those checked")
    if any(model.said("state_not_stepped") or model.said("cache_not_stepped") for model in models):
        conditions.append("the error does not build up when its state is fed back")
    elif steps := [len(model.comparison.steps) for model in models if model.comparison.builds_up]:
        conditions.append(f"it runs for no more than {min(steps):,} steps")
    runtime = "you use a runtime that loads it" + " (see below)" * bool(loads)
    return f"You can ship it if {', '.join(conditions)}, and {runtime}."


def problems(report: ReportData | FolderData) -> list[str]:
    if isinstance(report, ReportData):
        return list_problems(report)
    of_models = (f"{each.name}: {problem}" for each in entries(report) for problem in list_problems(each.report))
    return [*of_models, *(sentence(each) for each in report.diagnostics if each.severity != "note")]


def facts(report: ReportData | FolderData) -> Facts:
    """In a folder, a line that holds for only some of the models names them."""
    if isinstance(report, ReportData):
        return _of_one(report)
    loads, said = list_loads(report.all, _STYLE, list(report.models)), defaultdict[tuple[str, str], list[str]](list)
    for each in entries(report):
        for heading, lines in _of_one(each.report).items():
            for line in dict.fromkeys(lines) if heading not in _SAID_APART else ():
                said[heading, line].append(each.name)
    found = defaultdict[str, list[str]](list)
    for (heading, line), names in said.items():
        found[heading].append(f"{', '.join(names)}: " * (len(names) < len(report.models)) + line)
    notes = [*found.pop("Notes", ()), *(sentence(each) for each in report.diagnostics if each.severity == "note")]
    return found | loads | ({"Notes": notes} if notes else {})


def own_facts(report: ReportData, shared: Facts) -> Facts:
    """Gives one model's facts, less the lines that hold for the whole folder. Where it loads is always said."""
    found = {
        heading: [line for line in lines if heading in LOADS or line not in shared.get(heading, ())]
        for heading, lines in _of_one(report).items()
    }
    return {heading: lines for heading, lines in found.items() if lines}


def entries(folder: FolderData) -> list[Entry]:
    """Those that fail come first."""
    found = []
    for name, report in sorted(folder.models.items(), key=lambda model: list(HEADLINES).index(model[1].verdict)):
        worst, also = worst_output(report), "; ".join(summarise_in_a_line(report))
        found.append(Entry(name, report, worst[0].name if worst else "", worst[1] if worst else None, also))
    return found


def tally(folder: FolderData) -> str:
    verdicts = [report.verdict for report in folder.all]
    counts = (f"{verdicts.count(each)} {words.lower()}" for each, words in HEADLINES.items() if each in verdicts)
    return f"{counted(len(verdicts), 'model')}: {', '.join(counts)}."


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
    notes = list_notes([report], but=["data_read"])
    return found | list_loads([report], _STYLE) | ({"Notes": notes} if notes else {})
