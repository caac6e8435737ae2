"""The next step after a verdict: a changed request that should pass, printed as one whole command."""

import itertools
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from bf16conv.calibration.overflow import fit_to_ranges
from bf16conv.config.kinds import PLACEHOLDERS
from bf16conv.config.options import Options, default_output
from bf16conv.config.request import AUTO, EVERY_OUTPUT, Request
from bf16conv.config.targets import ANY_RUNTIME, load_target
from bf16conv.conversion.build import Candidate, build
from bf16conv.ir.graph import IN_MEMORY, Model
from bf16conv.numerics.formats import FORMATS
from bf16conv.pipeline.attempts import TypeTried, verify_or_explain
from bf16conv.report.data import FolderData, NextStep, ReportData
from bf16conv.search.fixes import FIX_PASSES, try_fixes
from bf16conv.search.mending import BUDGET
from bf16conv.search.summary import Attempt
from bf16conv.support import progress
from bf16conv.support.diagnostics import Diagnostic, note
from bf16conv.support.errors import ExecutionError
from bf16conv.verify.evaluator import Evaluator
from bf16conv.verify.findings import WARN_ABOVE
from bf16conv.verify.verification import Verification

_CHANGED = 0.9  # two runs that are equally good differ by about a tenth


def try_alternatives(last: Attempt, evaluator: Evaluator, options: Options) -> Attempt:
    """Runs what the next step might offer, and notes how it did. `options` are the user's, with nothing measured."""
    result, checked = last.candidate, last.verification
    if checked.blames_the_runtime:
        return last
    others = [name for name in options.types if name != result.options.format.name]
    with suppress(ExecutionError):  # nobody asked for these runs
        checked = try_fixes(checked, result, evaluator)
        if checked.synthetic or checked.has_room or not checked.is_inaccurate:
            return replace(last, verification=checked)
        if result.options.choices.narrow_all_io or result.options.choices.narrow_io:
            with evaluator.budget.job("interface"):
                result = result.saying(_try_interface(result, evaluator))
        if others and not (options.chooses_type or last.tuning):
            with evaluator.budget.job("other_type", "--dtype", others[0]):
                result = result.saying(_try_type(last, evaluator, options.choosing(dtype=others[0])))
        checked = try_setting(checked, result.model, evaluator)
    return replace(last, candidate=result, verification=checked)


def try_setting(checked: Verification, model: Model, evaluator: Evaluator) -> Verification:
    """Notes if a model that misses would pass with the runtime told to leave its float32 nodes alone."""
    if not (checked.is_inaccurate and evaluator.check.rereads and (target := model.target) and target.float32_in):
        return checked
    model = replace(model, target=(target := replace(target, keeps_float32=True)))
    with evaluator.budget.job("setting", "--target", target.name + target.suffix):
        for run in checked.comparison.worst[:1]:  # where the setting changes little, one batch shows that
            if evaluator.try_model(model, [run.batch], brief=True).error > _CHANGED * run.error > 0:
                return checked
        if evaluator.judge(found := evaluator.try_model(model)).is_accurate:
            return checked.saying(note("setting_passes", rel_l2=found.error, setting=target.suffix[1:]))
    return checked


def _try_interface(result: Candidate, evaluator: Evaluator) -> Diagnostic:
    """With every node in float32, what is left is the error of the interface, which no choice of nodes mends."""
    evaluator.budget.spend(plans=1)
    alone = evaluator.try_model(
        build(result.preparer, result.options.choosing(keep_fp32=("*",), force_narrow=())).model
    )
    return note("interface_error", rel_l2=alone.error, too_much=not evaluator.judge(alone).is_accurate)


def _try_type(last: Attempt, evaluator: Evaluator, options: Options) -> Diagnostic:
    """Ranges cost another run of the original, so they are measured only if float16 fails without them."""
    batches = len(evaluator.stored)
    evaluator.budget.spend(batches=batches, plans=1)
    with progress.during(f"Trying {options.format.name}", 0, 1):
        plain = build(evaluator.original, options)
        tried = Attempt(plain, verify_or_explain(evaluator, plain.model))
        if tried.verification.is_inaccurate and not options.format.has_full_range:
            evaluator.budget.spend(batches=2 * batches, plans=1)
            if (fitted := fit_to_ranges(plain, evaluator)).model is not plain.model:
                tried = Attempt(fitted, verify_or_explain(evaluator, fitted.model))
    other, elsewhere = TypeTried.of([tried]), tried.verification.said("float16_sums")
    figures = {"dtype": other.dtype, "rel_l2": other.rel_l2, "share": other.narrow_share}
    if not other.passes or other.work < TypeTried.of([last]).work - BUDGET:
        return note("other_type_in_vain", None, **figures, passes=other.passes)
    figures |= {"names": elsewhere.figures["names"], "error": elsewhere.figures["error"]} if elsewhere else {}
    return note("other_type_passes", None, **figures)


def advise(report: ReportData | FolderData, request: Request) -> NextStep | None:
    """Gives None if there is nothing to mend, or only a finding that says itself what to do."""
    reports = report.all
    inaccurate = [each for each in reports if each.verification.is_inaccurate]
    if any(each.verification.blames_the_runtime for each in reports):
        return _say("try_another_runtime")
    if not (worst := min(inaccurate, key=lambda each: not each.verification.gate.limits, default=None)):
        return None
    checked, is_folder = worst.verification, isinstance(report, FolderData)
    if request.recorded:
        return _say("record_again")
    if request.metric and not checked.gate.limits:
        # A tolerance added for this model would take the place of the user's in the folder's other models.
        return _say("tune_alone", model=checked.original)
    source, request = "MODEL.onnx" if report.original == IN_MEMORY else report.original, replace(request, layers=False)
    if not worst.conversion:
        dtype = "float16" * (checked.dtype == "float16")
        request = replace(request, dtype=dtype, target=request.target or checked.target or "")
    if not (worst.conversion and worst.conversion.sizes):
        request = replace(request, output=_unused_name(source))
    elif request.output:
        request = replace(request, output=Path(report.converted))
    if widens := bool((interface := worst.said("interface_error")) and interface.figures["too_much"]):
        if not (request.narrow_all_io or request.narrow_io):
            return _say("widen_in_rule_file")
        request = replace(request, narrow_all_io=False, narrow_io=())
    why, changed = (
        None if widens or worst.said("setting_passes") else _other_type(worst, inaccurate, request, source, is_folder)
    ) or _more_float32(worst, request, is_folder=is_folder, widens=widens)
    if not changed:
        return NextStep(why)
    has_placeholders = source != report.original or not PLACEHOLDERS.isdisjoint(changed.flags())
    return NextStep(why, _command(source, changed), widens, has_placeholders)


def advise_project(project: FolderData, request: Request) -> NextStep | None:
    """A model's own command changes neither the project file nor the reports on the whole."""
    has_commands = any(step.command for step in project.next_steps)
    return NextStep(note("edit_project"), _command(project.original, request)) if has_commands else None


def _command(source: str, request: Request) -> tuple[str, ...]:
    return "bf16conv", "convert", "./" * source.startswith("-") + source, *itertools.chain(*request.flags())


def _say(code: str, **figures: Any) -> NextStep:
    return NextStep(note(code, **figures))


def _other_type(
    worst: ReportData, inaccurate: Sequence[ReportData], request: Request, source: str, is_folder: bool
) -> tuple[Diagnostic, Request] | None:
    if not (said := worst.said("other_type_passes")) or not all(each.said(said.code) for each in inaccurate):
        return None
    why = note("try_both_types" if is_folder else "use_other_type", None, **said.figures)
    dtype = AUTO if is_folder else said.figures["dtype"]  # a folder's other models were not tried
    usual = worst.conversion and default_output(Path(source), FORMATS[worst.conversion.dtype])
    if request.output in {None, usual} and not request.beside:
        is_taken = not is_folder and default_output(Path(source), FORMATS[dtype]).exists()
        request = replace(request, output=_unused_name(source) if is_taken else None)  # that name says the type
    return why, replace(request, dtype=dtype)


def _more_float32(
    worst: ReportData, request: Request, *, is_folder: bool, widens: bool
) -> tuple[Diagnostic, Request | None]:
    checked, made, tuning = worst.verification, worst.conversion, worst.tuning
    if checked.synthetic:
        return note("give_data"), replace(request, data=(object(),), shapes={}, dims={})
    target = request.target or checked.target or ""
    if setting := worst.said("setting_passes"):
        return note("use_setting", None, **setting.figures), replace(
            request, target=f"{target},{setting.figures['setting']}"
        )
    if not made and worst.said("float16_overflow"):
        return note("measure_ranges"), request
    if (fix := worst.said(FIX_PASSES)) and not (is_folder or tuning):
        kept = (*request.keep_fp32, *fix.figures["keep_fp32"])
        return note("keep_culprits", None, **fix.figures), replace(request, keep_fp32=kept)
    tolerance = request.tolerance if checked.gate.limits else (((EVERY_OUTPUT, WARN_ABOVE),),)
    tuned = replace(request, tune=True, tolerance=tolerance, force_narrow=(), max_seconds=None, no_verify=False)
    if request.force_narrow:
        return note("tune_unforced"), tuned
    if tuning and tuning.was_cut_short:
        return note("tune_longer"), tuned
    if (runtime := load_target(target or ANY_RUNTIME)).float32_in == "bfloat16":  # it would narrow all that is kept
        suffix = replace(runtime, keeps_float32=True).suffix
        return note("tune_with_setting", setting=suffix[1:]), replace(tuned, target=target + suffix)
    if not tuning or widens:
        return note("tune"), tuned
    if made and made.dtype != "float16" and "float16" in made.types and not worst.said("type_chosen"):
        return note("tune_in_float16"), replace(tuned, dtype="float16")
    return note("no_plan"), None


def _unused_name(source: str) -> Path:
    """The other model may be another tool's, so it is not written over."""
    path = Path(source)
    return Path(f"{path.with_suffix('')}.mended.onnx" if path.suffix == ".onnx" else f"{path.absolute()}.mended")
