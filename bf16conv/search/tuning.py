"""Tunes: searches for the plan that meets the user's gate with the most work in 16 bits, and says what it did."""

import math
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import islice

from bf16conv.backends.interface import Feed
from bf16conv.blame.effects import Prober
from bf16conv.blame.smaller import FEW_NODES, smaller
from bf16conv.calibration.measurements import measure_levels
from bf16conv.config.rules import RuleFile
from bf16conv.conversion.build import Candidate
from bf16conv.conversion.saved_rules import keeping
from bf16conv.conversion.summary import narrow_share
from bf16conv.data.batches import Batch
from bf16conv.data.replay import Replay
from bf16conv.search.moves import Plans, deciding_nodes
from bf16conv.search.search import THOROUGH, Moves, Score, Search, Trial
from bf16conv.search.speed import report_speed, set_seconds, time_plans
from bf16conv.search.summary import Attempt, CurvePoint, TuningSummary, Verify, list_moved, trace_curve
from bf16conv.support import progress
from bf16conv.support.diagnostics import Diagnostic, failure, note, warning
from bf16conv.support.errors import Error, ExecutionError
from bf16conv.verify.budget import Deadline, OutOfTime
from bf16conv.verify.comparison import Comparison
from bf16conv.verify.evaluator import Evaluator
from bf16conv.verify.findings import hidden_by

_PROBED_BATCHES = _ENOUGH_BATCHES = 4
_FINALISTS = 3
# Standard errors to leave: 90% one-sided, for the difference between our data and as much of the user's.
_CONFIDENCE = 1.28 * math.sqrt(2)
_LARGEST_MARGIN = 0.35
_POWER_OF_THE_ERROR = {"rel_l2": 1, "max_abs": 1, "top1": 1, "cosine": 2}  # how each metric's loss grows with it
_REASONS = (
    "tuned: it makes much error for the time that 16 bits save",
    "tuned: one of a run of cheap nodes whose rounding errors add up",
)


def tune(first: Attempt, evaluator: Evaluator, verify: Verify, deadline: Deadline) -> Attempt:
    return _Tuner(first, evaluator, deadline).run(verify)


class _Tuner:
    def __init__(self, first: Attempt, evaluator: Evaluator, deadline: Deadline) -> None:
        self._first, self._evaluator, self._deadline, self._gate = first, evaluator, deadline, evaluator.gate
        self._count = count = len(evaluator.stored)
        held = max(count // 4, 1) if count > 1 and not evaluator.check.is_synthetic else 0
        self._searched, self._unseen = (
            evaluator.stored.part(0, count - held),
            evaluator.stored.part(count - held, count),
        )
        self._feed, self._engine = next(iter(self._searched)).feed, evaluator.check.engine
        self._dtype = first.candidate.options.format.name
        self._is_timed = self._engine.shows_speed(self._dtype)
        is_loss = self._gate.judges_a_task and not (self._gate.judges_generation or self._gate.from_below)
        self._metric = "loss of score" if is_loss else self._gate.metric

    def run(self, verify: Verify) -> Attempt:
        first = self._first
        base, found, outcome = first.candidate, first.verification.comparison, note("met_by_rules")
        if first.verification.blames_the_runtime:
            skipped = Diagnostic("search_skipped", "fail" if first.verification.is_inaccurate else "note")
            return replace(first, tuning=self._summarise(first, skipped))
        if self._score(found).with_margin > 1 and (nodes := deciding_nodes(base, found)):
            base = base.rebuilt(keeping(nodes, "tuned: it decides a length or a count", "the search"))
            found, outcome = self._evaluator.try_model(base.model), note("met_by_counts", count=len(nodes))
        if self._score(found).with_margin > 1 and self._deadline.leaves(0) and (levels := self._levels(base)).levels:
            base = base.rebuilt(levels)
            found, outcome = self._evaluator.try_model(base.model), note("met_by_levels")
        if self._score(found).with_margin > 1:
            last = self._search(base, found, verify)
        else:
            last, share = first if base is first.candidate else verify(base), narrow_share(base)
            summary = self._summarise(last, outcome)
            point = CurvePoint(share=1.0 if share is None else share, error=summary.search_error, chosen=True)
            last = replace(last, tuning=replace(summary, curve=(point,)))
        assert last.tuning
        return replace(last, tuning=replace(last.tuning, warnings=(*last.tuning.warnings, *self._time(last.candidate))))

    def _score(self, found: Comparison) -> Score:
        if found.crash:
            return Score(math.inf, math.inf)
        if (error := found.gated_score(self._gate)) is None:
            raise Error(f"{self._gate.metric} cannot be measured on any output of {self._evaluator.original.label}")
        return Score(error, self._evaluator.judge(found).excess, self._margin(found))

    def _margin(self, found: Comparison) -> float:
        """Of the output that is likeliest to miss. A task's score gets none: its spread is not known."""
        gate, losses = self._gate, []
        for output in found.outputs:
            value, limit = gate.value(output), gate.limit(output.name)
            if value is not None and limit is not None and output.spread:
                growth = min(_CONFIDENCE * output.spread * math.sqrt(found.batches / self._count), _LARGEST_MARGIN)
                loss = gate.excess(value, limit)
                losses.append((loss, loss * (1 + growth) ** _POWER_OF_THE_ERROR[gate.metric]))
        now, at_worst = map(max, zip(*losses, strict=True)) if losses else (0, 0)
        return at_worst / now - 1 if 0 < now < math.inf else 0.0

    def _scales(self, plain: Comparison) -> dict[str, float]:
        """Gives how much error each output can take: less, where the `plain` run lost a part that the error hides."""
        limits = {name: self._gate.limit(name) for name in self._evaluator.outputs}
        gated = {name: limit for name, limit in limits.items() if limit is not None}
        tightest = min(gated.values(), default=0) if self._gate.metric == "rel_l2" else 0
        relative = {name: gated[name] / tightest if tightest else 1.0 for name in gated or limits}
        hidden = {output.name: hidden_by(self._gate, output) for output in plain.outputs}
        return {name: limit / hidden.get(name, 1.0) for name, limit in relative.items()}

    def _levels(self, base: Candidate) -> RuleFile:
        flow, filters = base.analysis.flow, base.plan.types.filters
        convs = {conv.node for conv in flow.of_kind("Conv") if conv.inputs[1] in filters}
        exact = self._evaluator.check.emulator.open(flow.model)
        return RuleFile(levels=measure_levels(exact, convs, _some_feeds(self._searched)) if convs else {})

    def _search(self, base: Candidate, plain: Comparison, verify: Verify) -> Attempt:
        """Probes are always emulated, and trials run on the user's engine."""
        evaluator, deadline, scales = self._evaluator, self._deadline, self._scales(plain)
        evaluator.budget.announce()

        def score(moves: Moves, held_out: bool) -> Score:
            return self._score(
                evaluator.try_model(plans.taking(moves).model, self._unseen if held_out else self._searched)
            )

        def prober(held_out: bool) -> Prober:
            feeds = self._cut_down(self._unseen, base, scales) if held_out else small
            return Prober(plans.exact, feeds, scales, deadline.check)

        search, stopped = Search(score, deadline, THOROUGH, len(self._unseen) / self._count), None
        try:
            deadline.check()
            small = self._cut_down(self._searched, base, scales)
            with progress.listening(deadline.check):  # one whole batch, so that the work has its true proportions
                plans = Plans(base, evaluator.check.emulator, [self._feed, *small[1:]], _REASONS)
            if self._is_timed:
                with suppress(ExecutionError):  # then the estimate stands
                    set_seconds(plans, self._engine.for_trials(), self._feed)
            search.run(plans.moves, prober)
        except (OutOfTime, KeyboardInterrupt) as stop:
            stopped = "time" if isinstance(stop, OutOfTime) else "interrupt"
            if stopped == "interrupt":
                evaluator.budget.interrupt()
        closest = min(search.trials.values(), key=lambda trial: trial.score.excess, default=None)
        chosen = (search.best() if stopped else self._fastest(search, plans)) or closest
        candidate = plans.taking(chosen.moves) if chosen else base
        last = self._first if candidate is self._first.candidate else verify(candidate)
        summary = self._summarise(last, note("met_by_search", trials=len(search.trials), stopped=stopped), stopped)
        if not chosen:
            return replace(last, tuning=summary)
        with suppress(OutOfTime):
            if self._unseen and not stopped:
                search.on_unseen(chosen.moves)
        held_out = search.held_out.get(chosen.moves)
        summary = replace(
            summary,
            curve=tuple(trace_curve(search, chosen, plans.shares)),
            trials=len(search.trials),
            search_error=chosen.score.error,
            held_out_error=held_out.error if held_out else None,
            held_out_batches=len(self._unseen) if held_out else 0,
            held_out_used=search.held_out_used,
            moved=list_moved(search, chosen, plans.shares),
        )
        return replace(last, tuning=summary)

    def _cut_down(self, batches: Replay[Batch], base: Candidate, outputs: Iterable[str]) -> list[Feed]:
        feeds = _some_feeds(batches)
        if len(base.plan.narrow) <= FEW_NODES or not self._deadline.leaves(0):
            return feeds
        exact, emulated = self._evaluator.reference, self._evaluator.check.emulator.open(base.model)
        return [smaller(feed, lambda x: (exact.run(x), emulated.run(x)), [*outputs]) for feed in feeds]

    def _fastest(self, search: Search, plans: Plans) -> Trial | None:
        """Times the last few plans, as a profile only estimates how moves add up. Noise alone changes no choice."""
        if self._is_timed:
            with suppress(OutOfTime, ExecutionError):
                self._deadline.check()
                if len(finalists := search.finalists(_FINALISTS)) > 1:
                    models = [plans.taking(trial.moves).model for trial in finalists]
                    found = time_plans(self._evaluator.reference.model, models, self._engine, self._feed)
                    trial, timing = max(zip(finalists, found, strict=True), key=lambda pair: pair[1].speed_up)
                    if timing.speed_up_low > found[0].speed_up_high:
                        return trial
        return search.best()

    def _time(self, chosen: Candidate) -> Iterator[Diagnostic]:
        if self._is_timed:
            try:
                (timing,) = time_plans(self._evaluator.reference.model, [chosen.model], self._engine, self._feed)
                yield from report_speed(timing, self._engine, self._dtype)
            except ExecutionError as error:
                yield note("not_timed", why=str(error))
        elif self._engine.how == "measured":
            yield note("times_mean_nothing", engine=self._engine.name, dtype=self._dtype)

    def _summarise(self, last: Attempt, outcome: Diagnostic, stopped: str | None = None) -> TuningSummary:
        """`outcome` stands only if the verification of the result bears it out."""
        score, warnings = self._score(last.verification.comparison), []
        if last.verification.is_inaccurate and outcome.severity != "fail":
            is_forced = last.candidate.options.choices.force_narrow
            code = "search_stopped" if stopped else "search_forced" if is_forced else "search_failed"
            figures = {"metric": self._metric, "error": score.error, "is_share": self._gate.is_share}
            outcome = failure(code, None, **figures, stopped=stopped, dtype=self._dtype, flag="--force-narrow")
        if self._evaluator.check.is_synthetic:
            warnings.append(warning("tuned_on_synthetic_inputs"))
        elif self._count < _ENOUGH_BATCHES:
            warnings.append(warning("tuned_on_few_batches", count=self._count, least=_ENOUGH_BATCHES))
        if score.excess <= 1 < score.excess * (1 + score.margin / 2):
            warnings.append(warning("thin_margin", margin=score.margin))
        limits = set(self._gate.limits.values())
        return TuningSummary(
            outcome=outcome,
            metric=self._metric,
            tolerance=limits.pop() if len(limits) == 1 else None,
            margin=score.margin,
            search_error=score.error,
            curve=(),
            error_before=self._score(self._first.verification.comparison).error,
            was_cut_short=bool(stopped),
            warnings=tuple(warnings),
        )


def _some_feeds(batches: Replay[Batch]) -> list[Feed]:
    return [batch.feed for batch in islice(batches, 0, None, math.ceil(len(batches) / _PROBED_BATCHES))]
