"""Tries the fixes that blame offers, each as the real plan that its flags would make."""

import math
from dataclasses import replace

from bf16conv.blame.culprits import Culprit
from bf16conv.conversion.build import Candidate, build
from bf16conv.ir.ops import HEAVY
from bf16conv.search.summary import worst_batch_error
from bf16conv.support import progress
from bf16conv.support.diagnostics import Diagnostic, note
from bf16conv.verify.evaluator import Evaluator
from bf16conv.verify.verification import Verification

FIX_PASSES = "fix_passes"
_FIXED = 5
_NOISE = 1.1  # two plans that are equally good differ by about this factor
_CANCELLING = 1.25  # independent errors would add in squares to about the whole
_HELPS = 0.97


def try_fixes(checked: Verification, base: Candidate, evaluator: Evaluator) -> Verification:
    """Runs each fix on top of those before it, on the worst batch. Notes the first few that pass on all the batches."""
    if checked.comparison.culprits and not checked.comparison.builds_up:  # one step does not explain a drift
        with evaluator.budget.job("fixes", is_asked=True):
            return _with_fixes(checked, base, evaluator)
    return checked


def _with_fixes(checked: Verification, base: Candidate, evaluator: Evaluator) -> Verification:
    found, said = checked.comparison, list[Diagnostic]()

    def tried(before: list[Culprit], culprit: Culprit) -> Culprit:
        kept = tuple(dict.fromkeys(node for each in (*before, culprit) for node in each.keep_fp32))
        plan = build(base.preparer, base.options.choosing(keep_fp32=(*base.options.choices.keep_fp32, *kept)))
        with progress.during("Trying fixes", len(before), max(_FIXED, len(before) + 1)):
            after, undoes = evaluator.try_model(plan.model, [found.worst[0].batch], brief=True), _undoes(base, plan)
        is_sought = checked.is_inaccurate and evaluator.check.rereads and not said
        if is_sought and evaluator.judge(after, brief=True).is_accurate:
            whole = evaluator.try_model(plan.model)
            if evaluator.judge(whole).is_accurate:
                said.append(note(FIX_PASSES, keep_fp32=kept, rel_l2=whole.error, undoes=undoes))
        return replace(culprit, rel_l2_after=worst_batch_error(after), undoes_conversion=undoes)

    done: list[Culprit] = []
    for culprit in found.culprits[:_FIXED]:
        done.append(tried(done, culprit))
    errors, rest = [each.rel_l2_after or 0 for each in done], list(found.culprits[_FIXED:])
    paying = next(count for count, error in enumerate(errors, 1) if error <= _NOISE * min(errors))
    cancel = _CANCELLING * found.worst[0].error < math.hypot(*(each.effect for each in found.culprits)) < math.inf
    if cancel and paying < len(done):  # then a fix can make things worse, so each further one must help
        done, rest = done[:paying], []
        for culprit in found.culprits[paying:]:
            if ((fixed := tried(done, culprit)).rel_l2_after or 0) < _HELPS * (done[-1].rel_l2_after or 0):
                done.append(fixed)
            else:
                rest.append(replace(culprit, keep_fp32=()))
    return replace(checked.saying(*said), comparison=replace(found, culprits=(*done, *rest)))


def _undoes(base: Candidate, plan: Candidate) -> bool:
    """Whether no MatMul or the like is left in 16 bits or, if there was none, no node."""
    has_work = any(node.kind in HEAVY for node in base.plan.narrow)
    return not any(node.kind in HEAVY or not has_work for node in plan.plan.narrow)
