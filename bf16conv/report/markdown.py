"""A short summary for a pull request or a CI job's page.

All text that may hold a name stands in code, where Markdown makes no link, mention, picture or markup of it.
"""

import re
from collections.abc import Iterator

import bf16conv
from bf16conv.report.as_json import list_rows
from bf16conv.report.data import FolderData, ReportData, Row
from bf16conv.report.quoting import command_line
from bf16conv.report.terminal import HEADLINES
from bf16conv.support.errors import printable

_FINDINGS = 5  # of one model


def as_markdown(report: ReportData | FolderData) -> str:
    rows = list_rows(report)
    lines = [f"### bf16conv {bf16conv.__version__}: {HEADLINES[report.verdict]}", ""]
    lines += ["| Result | Model | Figures | SHA-256 |", "|---|---|---|---|", *map(_table_row, rows)]
    remarks = [line for row in rows for line in _remarks(row)]
    for step in report.next_steps:
        remarks += [f"Next step: {step.advice}", *[f"  {command_line(step.command)}"] * bool(step.command)]
    if remarks:
        fence = _fence(text := "\n".join(map(printable, remarks)), 3)
        lines += ["", f"{fence}text", text, fence]
    return "\n".join(lines) + "\n"


def _table_row(row: Row) -> str:
    digest = next(iter((row.report.get("proof") or {}).get("converted", {}).values()), "")
    result = f"**{HEADLINES[row.verdict]}**" + " (unchanged)" * row.skipped
    return f"| {result} | {' | '.join(map(_cell, (row.name, row.figures, digest[:12])))} |"


def _remarks(row: Row) -> Iterator[str]:
    findings = row.report["findings"]
    yield from (f"{row.name}: {finding}" for finding in findings[:_FINDINGS])
    if findings[_FINDINGS:]:
        yield f"{row.name}: and {len(findings) - _FINDINGS} more"
    if row.report.get("synthetic"):
        yield f"{row.name}: checked on made-up inputs, not on real data"


def _cell(text: str) -> str:
    # A backslash of the text's own must not take the one that escapes a bar.
    text = re.sub(r"\\(?=\|)", r"\\ ", printable(text)).replace("|", r"\|")
    return f"{_fence(text, 1)} {text} {_fence(text, 1)}" if text else ""


def _fence(text: str, least: int) -> str:
    return "`" * max([least, *(len(run) + 1 for run in re.findall("`+", text))])
