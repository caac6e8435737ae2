"""The one pipeline: choose a plan, write the draft, open it again, verify it, and publish.

The command, the Python functions and each model of a folder all go through `choose_plan` and `deliver`.
"""

import logging
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from pathlib import Path

from bf16conv.calibration.measurements import count_work
from bf16conv.config.options import Options, default_output, resolve_options
from bf16conv.conversion.build import Candidate
from bf16conv.conversion.summary import Sizes, summarise
from bf16conv.ir.graph import Model
from bf16conv.ir.io.load import load
from bf16conv.ir.io.save import Draft
from bf16conv.pipeline.advice import advise, try_alternatives
from bf16conv.pipeline.attempts import choose_type, first_plan, improve, try_in_memory, verify_or_explain
from bf16conv.pipeline.load_check import Load, trying_target, with_load
from bf16conv.pipeline.proof import prove
from bf16conv.pipeline.publication import Publication, check_destinations, files_read
from bf16conv.report.data import ReportData
from bf16conv.report.reasons import reason_text
from bf16conv.search.summary import Attempt
from bf16conv.support.collector import collector_paused
from bf16conv.verify.check import Check
from bf16conv.verify.evaluator import Evaluator
from bf16conv.verify.verification import unverified

_log = logging.getLogger(__name__)
Plan = Candidate | Attempt  # the latter has been searched already, as choosing the type does


def convert_file(path: Path, check: Check) -> ReportData:
    """A result that fails its check is published all the same. An error leaves the earlier one."""
    request, options = check.request, resolve_options(check.request)
    with collector_paused():
        evaluator = Evaluator(load(path, options.user.ops, in_place=True), check)
    inputs = files_read([evaluator.original], options, check)
    named = request.output or (None if options.chooses_type else default_output(path, options.format))
    check_destinations(request, inputs, named)
    with Publication(request) as publication:
        draft = publication.add_model(named, inputs, is_named=bool(request.output)) if named else None
        plan = choose_plan(evaluator, options)
        if not draft:  # its name says the type that won
            check_destinations(request, inputs, output := default_output(path, candidate_of(plan).options.format))
            draft = publication.add_model(output, inputs)
        result, report = deliver(plan, evaluator, options, draft)
        publication.add_rules(result)
        publication.add_batches("", evaluator)
        publication.add_report(report)
    return report


def choose_plan(evaluator: Evaluator, options: Options) -> Plan:
    if not options.chooses_type or evaluator.check.request.no_verify:
        return first_plan(evaluator, options)
    (chosen,) = choose_type(lambda *how: [try_in_memory(evaluator, *how)], options, evaluator.check)
    return chosen


def deliver(plan: Plan, evaluator: Evaluator, options: Options, draft: Draft) -> tuple[Candidate, ReportData]:
    """Writes the draft and verifies it, mends or tunes if need be, and reports on what the draft then holds."""
    request, writer = evaluator.check.request, _Writer(evaluator, draft)
    layers = request.layers or request.has("html")
    if request.no_verify:
        writer.write(candidate := candidate_of(plan))
        last = Attempt(candidate, unverified(evaluator, draft.label, "--no-verify was given"))
    else:
        verify = partial(writer.write_and_verify, layers=layers and not request.tune)
        last = plan if isinstance(plan, Attempt) else improve(plan, evaluator, verify)
        # Whatever the search did, the verdict is of the bytes that are in the draft now.
        if (layers and request.tune) or not writer.restore(last.candidate):
            last = replace(last, verification=writer.write_and_verify(last.candidate, layers=layers).verification)
        last = try_alternatives(last, evaluator, options)
    result, checked = last.candidate, last.verification.saying(*evaluator.budget.left_out.values())
    if _log.isEnabledFor(logging.DEBUG):
        for node, (precision, reason) in result.plan.rulings.items():
            _log.debug("%s (%s): %s, %s", node.id, node.op, precision, reason_text(reason))
    sizes = None if draft.is_scratch else Sizes(before=_size(evaluator.original.files()), after=_size(writer.files))
    work = count_work(result, evaluator, checked.comparison)
    summary = with_load(summarise(result, measured=work, sizes=sizes), writer.load)
    written = {file.relative_to(draft.path.parent).as_posix(): digest for file, digest in writer.files.items()}
    published = (draft.final.parent / name for name in written)
    files = (*files_read([evaluator.original], options, evaluator.check), *draft.inputs, *published)
    report = ReportData.of(checked, summary, last.tuning, files)
    # A model names its data files, so one that has yet to be saved with some has no hash.
    is_final = not draft.is_scratch or len(written) == 1
    proof = prove(evaluator, written if is_final else {}) if evaluator.check.proves else None
    return result, replace(report, next_step=advise(report, request), proof=proof)


def candidate_of(plan: Plan) -> Candidate:
    return plan.candidate if isinstance(plan, Attempt) else plan


class _Writer:
    """Remembers what the draft holds."""

    def __init__(self, evaluator: Evaluator, draft: Draft) -> None:
        self._evaluator, self._draft = evaluator, draft
        self._written: Model | None = None
        self._verified: list[tuple[Model, dict[Path, str], Load | None]] = []
        self.files: dict[Path, str] = {}  # with their SHA-256
        self.load: Load | None = None

    def write(self, candidate: Candidate) -> None:
        self._written = None  # should the writing be interrupted
        self.files = self._draft.write(candidate.model, self._evaluator.check.request.external_data)
        self._written = candidate.model

    def restore(self, candidate: Candidate) -> bool:
        """Says whether the draft holds this candidate's verified bytes, after writing them again if need be."""
        for model, files, loaded in self._verified:
            if model is candidate.model:
                if self._written is not model:
                    self.write(candidate)
                self.load = loaded
                return self.files == files
        return False

    def write_and_verify(self, candidate: Candidate, *, layers: bool) -> Attempt:
        self.write(candidate)
        reopened = self._draft.open(candidate.options.user.ops)
        reopened.target = candidate.options.target
        with trying_target(reopened, self._evaluator) as loads:
            checked = verify_or_explain(self._evaluator, reopened, layers=layers)
        self.load = next(iter(loads), None)
        self._verified.insert(0, (candidate.model, self.files, self.load))
        return Attempt(candidate, checked)


def _size(files: Iterable[Path]) -> int:
    return sum(file.stat().st_size for file in files)
