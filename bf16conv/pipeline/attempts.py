"""Makes a first plan, improves it as far as the request asks, and for `--dtype auto` keeps the better type."""

import math
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from bf16conv.calibration.measurements import count_work
from bf16conv.calibration.overflow import fit_to_ranges
from bf16conv.config.options import Options
from bf16conv.conversion.build import Candidate, build
from bf16conv.conversion.summary import narrow_share, narrow_weight_share, why_unchanged
from bf16conv.ir.graph import Model
from bf16conv.ir.io.seal import SEAL_BYTES
from bf16conv.ir.io.single_file import encode
from bf16conv.numerics.formats import FORMATS
from bf16conv.search.mending import mend
from bf16conv.search.summary import Attempt, Verify
from bf16conv.search.tuning import tune
from bf16conv.support.diagnostics import Verdict, note, worst_verdict
from bf16conv.support.errors import ExecutionError, NoKernelError
from bf16conv.verify.budget import OutOfTime
from bf16conv.verify.check import Check
from bf16conv.verify.evaluator import Evaluator
from bf16conv.verify.verification import Verification, unverified, verify


def first_plan(evaluator: Evaluator, options: Options) -> Candidate:
    """Converts by the rules and, for float16, by the measured ranges."""
    check = evaluator.check
    with suppress(OutOfTime), evaluator.in_time():  # the check then fails, and says why
        if not check.is_synthetic:
            len(evaluator.stored)  # bad data shows before any work is done
    first = build(evaluator.original, options)
    if check.is_synthetic and (check.request.no_verify or options.user.measured):
        return first
    with suppress(OutOfTime), evaluator.in_time():
        return fit_to_ranges(first, evaluator)
    return first


def improve(first: Candidate, evaluator: Evaluator, verify: Verify, share: float = 1) -> Attempt:
    """Verifies a plan, then tunes or mends it. It gets this `share` of the time limit; with 0, it searches nothing."""
    request, started = evaluator.check.request, time.monotonic()
    deadline = evaluator.deadline.part(share)
    attempt = verify(first)
    found = attempt.verification.comparison
    if found.cut_off or not (found.outputs or found.crash):
        return attempt
    if request.tune:
        # For a trial that is under way at the deadline, and for writing and verifying the result.
        attempt = tune(attempt, evaluator, verify, deadline.part(but=3 * (time.monotonic() - started)))
        # All that is left to mend is a loss that may not matter, and so was worth no search.
        checked = attempt.verification
        if checked.is_inaccurate or all(each.code != "possible_loss" for each in checked.diagnostics):
            return attempt
    return attempt if request.no_mend or not share else mend(attempt, evaluator, verify)


def try_in_memory(evaluator: Evaluator, options: Options, share: float = 0) -> Attempt:
    """Tries a conversion that is not to be published as it is. `share` is as for `improve`."""

    def verify(candidate: Candidate) -> Attempt:
        return Attempt(candidate, verify_or_explain(evaluator, candidate.model))

    attempt = improve(first_plan(evaluator, options), evaluator, verify, share)
    return replace(attempt, work=count_work(attempt.candidate, evaluator, attempt.verification.comparison))


def verify_or_explain(evaluator: Evaluator, converted: Model, *, layers: bool = False) -> Verification:
    """A model that nothing here can run still converts. An original that fails on the user's data is an error."""
    try:
        return verify(evaluator, converted, layers=layers)
    except ExecutionError as error:
        if evaluator.check.is_synthetic or isinstance(error, NoKernelError):
            return unverified(evaluator, converted.label, str(error))
        raise ExecutionError(f"{error}. Nothing was written; --no-verify converts without running") from error


@dataclass(frozen=True, kw_only=True)
class TypeTried:
    """How one type did. Of a folder, the worst error and the smallest share speak for all its models."""

    dtype: str
    verdict: Verdict
    passes: bool  # it is verified, and accurate enough
    rel_l2: float | None
    narrow_share: float | None
    size: int
    hardware: str | None
    searched: bool  # if not, it was neither mended nor tuned, since the other type could not be beaten

    @classmethod
    def of(cls, attempts: Sequence[Attempt], *, searched: bool = False) -> "TypeTried":
        options, checks = attempts[0].candidate.options, [each.verification for each in attempts]
        verdict = worst_verdict(checked.verdict for checked in checks)
        return cls(
            dtype=options.format.name,
            verdict=verdict,
            passes=verdict in {"pass", "warn"} and not any(checked.is_inaccurate for checked in checks),
            rel_l2=max((each.comparison.error for each in checks if each.comparison.outputs), default=None),
            narrow_share=min((share for share in map(_share, attempts) if share is not None), default=None),
            size=sum(encode(each.candidate.model).length + SEAL_BYTES for each in attempts),
            hardware=options.target.computes_in.get(options.format.name),
            searched=searched,
        )

    @property
    def work(self) -> float:
        """To the whole percent, since less than that is not worth a larger error."""
        return 1 if self.narrow_share is None else round(self.narrow_share, 2)


def choose_type(
    try_all: Callable[[Options, float], Sequence[Attempt]], options: Options, check: Check
) -> list[Attempt]:
    """Returns the better type's results. `try_all` converts each model in memory, with a share of the time limit."""
    synthetic, is_settled, results = check.is_synthetic, False, dict[TypeTried, Sequence[Attempt]]()

    def merit(tried: TypeTried) -> tuple[float, ...]:
        # Made-up inputs cannot show that float16's range is enough.
        safe_range = synthetic and FORMATS[tried.dtype].has_full_range
        error = math.inf if tried.rel_l2 is None else tried.rel_l2
        return tried.verdict != "fail", safe_range, tried.passes, tried.passes * tried.work, -error

    # The likelier winner goes first. If it cannot be beaten, the other needs no search.
    for dtype in sorted(options.types, key=lambda name: FORMATS[name].has_full_range != synthetic):
        attempts = try_all(options.choosing(dtype=dtype), 0 if is_settled else 1 / (len(options.types) - len(results)))
        results[tried := TypeTried.of(attempts, searched=not is_settled)] = attempts
        is_settled = tried.passes and (synthetic or tried.work == 1)
    both = sorted(results, key=lambda tried: tried.dtype)
    best = max(both, key=merit)
    said = note("type_chosen", dtype=best.dtype, tried=tuple(both), synthetic=synthetic)
    return [replace(each, candidate=each.candidate.saying(said)) for each in results[best]]


def _share(attempt: Attempt) -> float | None:
    """Of the multiply-adds or, if none of those is in 16 bits, of the weights."""
    converted = attempt.candidate
    if why_unchanged(converted):
        return 0.0
    return narrow_share(converted, attempt.work) or narrow_weight_share(converted.model, converted.options.format)
