"""Compares a model with one that is converted already, or with its recorded outputs."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from bf16conv.backends.emulator.engine import KERNEL_SOURCES
from bf16conv.config.options import Options, resolve_options
from bf16conv.config.request import Request
from bf16conv.conversion.build import Candidate
from bf16conv.conversion.summary import summarise
from bf16conv.data.sources import is_replayable
from bf16conv.ir.graph import Model
from bf16conv.ir.io.load import load
from bf16conv.pipeline.advice import advise, try_setting
from bf16conv.pipeline.attempts import first_plan
from bf16conv.pipeline.proof import hash_model, prove
from bf16conv.pipeline.publication import Publication, check_destinations, files_read
from bf16conv.report.data import ReportData
from bf16conv.search.fixes import try_fixes
from bf16conv.support.errors import Error
from bf16conv.verify.check import Check
from bf16conv.verify.evaluator import Evaluator
from bf16conv.verify.verification import Verification, verify, verify_recorded


def diff_files(original: Path, converted: Path | None, request: Request) -> ReportData:
    options, check = resolve_options(request), check_for_diff(request)
    first, *others = models = [load(path, options.user.ops, in_place=True) for path in (original, converted) if path]
    check_destinations(request, files_read(models, options, check))
    report = diff_models(evaluator := Evaluator(first, check), next(iter(others), None), options)
    with Publication(request) as publication:
        publication.add_batches("", evaluator)
        publication.add_report(report)
    return report


def check_for_diff(request: Request) -> Check:
    """An iterator's batches stream, unless they are to be saved or may have to run on two engines."""
    is_measured = request.engine not in {None, *KERNEL_SOURCES}
    return Check.of(request, rereads=all(map(is_replayable, request.data)) or request.has("save_inputs") or is_measured)


def diff_models(
    evaluator: Evaluator, model: Model | None, options: Options, made: Candidate | None = None
) -> ReportData:
    """With no `model`, it takes the recorded outputs. `made` is the model's own conversion, if that is at hand."""
    request = evaluator.check.request
    if model:
        model.target = options.target if request.target else model.target
        checked = verify(evaluator, model, layers=request.layers or request.has("html"))
        checked = try_setting(_with_fixes(checked, evaluator, made), model, evaluator)
    else:
        assert request.recorded
        checked = verify_recorded(evaluator, request.recorded)
    files = files_read(
        filter(None, [evaluator.original, model, made.model if made else None]), options, evaluator.check
    )
    report = ReportData.of(
        checked.saying(*evaluator.budget.left_out.values()), summarise(made) if made else None, None, files
    )
    return replace(report, next_step=advise(report, request), proof=prove(evaluator, hash_model(model)))


def _with_fixes(checked: Verification, evaluator: Evaluator, made: Candidate | None) -> Verification:
    """For a file of unknown making, a fix is tried in the conversion that the next step would make."""
    if checked.comparison.culprits and not checked.blames_the_runtime:
        with suppress(Error):
            target = evaluator.check.request.target or checked.target or ""
            own = resolve_options(replace(evaluator.check.request, dtype=checked.dtype or "", target=target))
            return try_fixes(checked, made or first_plan(evaluator, own), evaluator)
    return checked
