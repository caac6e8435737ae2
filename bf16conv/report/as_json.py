"""A report as strict JSON data. Every key is a promise; docs/report.md lists them."""

import json
import math
from collections.abc import Iterable, Mapping
from dataclasses import fields, is_dataclass
from typing import Any

from bf16conv.conversion.plan.plan import Reason
from bf16conv.conversion.summary import ConversionSummary
from bf16conv.report.data import FolderData, ProjectData, ReportData, Row
from bf16conv.report.facts import list_figures
from bf16conv.report.reasons import reason_text
from bf16conv.report.sentences import cause_of, remarks, sentence
from bf16conv.report.wording import ran_on
from bf16conv.search.summary import TuningSummary
from bf16conv.support.diagnostics import Diagnostic

FORMAT_VERSION = 2
Json = dict[str, Any]


def as_json(report: ReportData | FolderData) -> Json:
    step = report.next_step
    table = {
        "format_version": FORMAT_VERSION,
        "verdict": report.verdict,
        "original": report.original,
        "converted": report.converted,
        "diagnostics": diagnostics_as_json(report.diagnostics),
        "next_step": step and {"code": step.why.code, "text": step.advice, "command": step.command or None},
    }
    if isinstance(report, FolderData):
        models = [{"name": row.name, "skipped": row.skipped, **row.report} for row in list_rows(report)]
        return dict(strict(table)) | {"models": models}
    return dict(strict(table | _of_a_model(report)))


def list_rows(report: ReportData | FolderData) -> list[Row]:
    if isinstance(report, ProjectData):
        return list(report.rows)
    models = report.models if isinstance(report, FolderData) else {report.converted: report}
    return [row_of(name, own) for name, own in models.items()]


def row_of(name: str, report: ReportData) -> Row:
    return Row(name, list_figures(report), as_json(report))


def error_row(name: str, message: str) -> Row:
    return Row(name, "not converted", {"verdict": "fail", "error": message, "findings": [message]})


def _of_a_model(content: ReportData) -> Json:
    checked, found = content.verification, content.comparison
    return {
        "proof": content.proof,
        "findings": content.findings,
        "notes": [sentence(each) for each in checked.diagnostics if each.severity == "note"],
        "dtype": content.conversion.dtype if content.conversion else checked.dtype,
        "engine": checked.engine,
        "ran_on": checked.machine and _fields(checked.machine) | {"text": ran_on(checked)},
        "fallback": checked.fallback,
        "batches": found.batches,
        "synthetic": checked.synthetic,
        "metric": checked.gate.metric,
        "tolerance": checked.gate.limits,
        "gates": [
            {"metric": gate.metric, "tolerance": gate.limits, "figure": found.gated_score(gate)}
            for gate in checked.gate.each
        ],
        "passing_tolerance": checked.passing_tolerance,
        "outputs": found.outputs,
        "lists": found.lists,
        "task": next(iter(found.tasks), None),
        "tasks": found.tasks,
        "neighbours": found.neighbours,
        "steps": found.steps,
        "builds_up": found.builds_up,
        "next_tokens": found.next_tokens,
        "generation": found.generation,
        "never_ran": None if not found.sees_branches else found.coverage.never_ran if found.coverage else 0,
        "first_non_finite": found.first_non_finite,
        "culprits": found.culprits,
        "layers": [_fields(layer) | {"reason": content.reason(layer.node)} for layer in found.layers],
        "conversion": content.conversion and _conversion(content.conversion),
        "tuning": content.tuning and _tuning(content.tuning),
    }


def as_text(table: Json) -> str:
    """With the format's version first."""
    return json.dumps(strict({"format_version": FORMAT_VERSION} | table), indent=1, allow_nan=False) + "\n"


def diagnostics_as_json(diagnostics: Iterable[Diagnostic]) -> list[Json]:
    return [
        {"code": d.code, "severity": d.severity, "node": d.node, "figures": d.figures, "text": sentence(d)}
        for d in diagnostics
    ]


def _conversion(summary: ConversionSummary) -> Json:
    sizes = {"size_before": summary.sizes.before, "size_after": summary.sizes.after} if summary.sizes else {}
    return {
        "dtype": summary.dtype,
        "preset": summary.preset,
        "target": summary.target,
        "opset_before": summary.opset_before,
        "opset_after": summary.opset_after,
        "narrow_share": summary.share,
        "narrow_weight_share": summary.weight_share,
        "uncounted": summary.uncounted,
        "unchanged": summary.unchanged and cause_of(summary.unchanged),
        "ranges": summary.ranges,
        "headroom": summary.headroom,
        "casts_added": summary.casts_added,
        "float32": [
            {"node": kept.node, "op": kept.op, "reason": reason_text(kept.reason), "reason_code": kept.reason.code}
            for kept in summary.float32
        ],
        "runtimes": summary.runtimes,
        "notes": remarks(summary.remarks),
        **sizes,
    }


def _tuning(summary: TuningSummary) -> Json:
    curve = [{"narrow_share": point.share, "error": point.error, "chosen": point.chosen} for point in summary.curve]
    return _fields(summary, but=("warnings", "was_cut_short")) | {"outcome": sentence(summary.outcome), "curve": curve}


def _fields(value: Any, but: tuple[str, ...] = ()) -> Json:
    return {field.name: getattr(value, field.name) for field in fields(value) if field.name not in but}


def strict(data: Any) -> Any:
    """Plain dicts, lists and numbers. JSON has no infinity, so that becomes None."""
    if isinstance(data, float):
        return data if math.isfinite(data) else None
    if isinstance(data, Reason):
        return data.code
    if isinstance(data, list | tuple):
        return [strict(item) for item in data]
    if isinstance(data, Mapping):
        return {str(key): strict(value) for key, value in data.items()}
    return strict(_fields(data)) if is_dataclass(data) else data
