"""Mends: searches for the few nodes that make most of a conversion's error, within a small share of the work.

It has no tolerance to meet, and it is not asked for, so it must give up early. One trial with all that the budget buys
tells whether there is anything to gain. The search's aim is then to do as well with as little as it can.
"""

import logging
import math
from collections import Counter
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import islice
from typing import NamedTuple

from bf16conv.blame.effects import Prober
from bf16conv.search.moves import Move, Plans
from bf16conv.search.search import QUICK, Moves, Score, Search
from bf16conv.search.summary import Attempt, Verify
from bf16conv.support import progress
from bf16conv.support.diagnostics import Diagnostic, FrozenDict, note
from bf16conv.support.errors import ExecutionError
from bf16conv.verify.budget import Deadline, OutOfBudget
from bf16conv.verify.comparison import Comparison
from bf16conv.verify.evaluator import Evaluator, distinct
from bf16conv.verify.findings import judge
from bf16conv.verify.gate import Gate

_log = logging.getLogger(__name__)
BUDGET = 0.05  # of the work
_TRIED_BATCHES = 32
_SURVEY = 4  # measuring each node's own error costs about this many runs
_REASON = "mended: it made much of the error on the data"
_WHOLE = "whole"
_NOISE = 1.1  # two plans that are equally good differ by about this factor
_MUCH = math.sqrt(2)  # errors add in squares, so this is twice as much


class Place(NamedTuple):
    output: str | None  # None for the model as a whole
    kind: str  # of a part of the output, or a finding's code


@dataclass(frozen=True)
class Losses:
    """Where a conversion lost accuracy, judged as if no tolerance had been given."""

    errors: Mapping[Place, float]
    flagged: frozenset[Place]  # those with a finding that more float32 could end

    @classmethod
    def of(cls, found: Comparison) -> "Losses":
        errors, flagged = {}, set()
        outputs = tuple(replace(output, not_close=None) for output in found.outputs)
        for output in outputs:
            errors[Place(output.name, _WHOLE)] = math.inf if output.faults else Gate().value(output) or 0.0
            errors |= {Place(output.name, part.kind): part.error for part in output.parts}
        if tokens := found.next_tokens:
            errors[Place(tokens.output, "next_tokens_differ")] = math.sqrt(tokens.kl)  # which grows as an error does
        for finding in judge(Gate(), replace(found, outputs=outputs)).findings:
            if finding.excess or finding.code == "possible_loss":
                is_whole = finding.code in {"large_error", "broken_output"}
                kind = _WHOLE if is_whole else finding.figures.get("kind", finding.code)
                flagged.add(place := Place(finding.figures.get("output"), kind))
                errors.setdefault(place, math.inf)  # it has no size, so it is either there or gone
        return cls(errors, frozenset(flagged))

    def __getitem__(self, place: Place) -> float:
        return self.errors.get(place, 0.0)

    def cured_in(self, after: "Losses") -> list[Place]:
        """Lists the findings that lost most of their error, the plainest first. None, if another was the price."""
        if any(after[place] > _MUCH * self[place] and self._had_no_excuse(place) for place in after.flagged):
            return []
        left = {place: after[place] / (1 if place in after.flagged else _MUCH) for place in self.flagged}
        cured = (place for place in self.flagged if left[place] < self[place] / 2)
        return sorted(cured, key=lambda place: (place.kind != _WHOLE, -self[place], str(place)))

    def _had_no_excuse(self, place: Place) -> bool:
        """A part shows only once the whole is sound, and an output only once the model runs."""
        whole = Place(place.output, _WHOLE)
        return Place(None, "crash") not in self.flagged and (place == whole or whole not in self.flagged)


def mend(first: Attempt, evaluator: Evaluator, verify: Verify) -> Attempt:
    """Keeps the `first` conversion if there is nothing to mend, or no cheap way to. Synthetic inputs mend nothing."""
    checked = first.verification
    before = Losses.of(checked.comparison)
    if checked.synthetic or checked.blames_the_runtime or checked.has_room or not before.flagged:
        return first
    with evaluator.budget.job("mending", "--tune"):
        try:
            mender = _Mender(first, evaluator)
            moves = mender.search()
        except ExecutionError as error:  # the verification stands, and says what is wrong
            _log.info("mend: given up, since %s", error)
            return first
        last = verify(mender.plans.taking(moves)) if moves else first
        after = Losses.of(last.verification.comparison)
        is_worse = (
            last.verification.verdict == "fail" != checked.verdict
            or last.verification.is_inaccurate > checked.is_inaccurate
            or last.verification.comparison.cut_off
        )
        if is_worse or not (cured := before.cured_in(after)):
            return replace(first, verification=checked.saying(note("mending_in_vain", share=BUDGET)))
        said = _describe(moves, mender.plans, cured[0], before, after)
        return replace(first, candidate=last.candidate.saying(said), verification=last.verification)
    return first


class _Mender:
    def __init__(self, first: Attempt, evaluator: Evaluator) -> None:
        found, budget = first.verification.comparison, evaluator.budget
        self._evaluator, self._feeds = evaluator, [found.worst[0].batch.feed]
        self._batches = distinct((run.batch for run in found.worst), found.hardest)[:_TRIED_BATCHES]
        if not budget.affords(batches=found.batches + _SURVEY + 2 * len(self._batches), plans=2):
            raise OutOfBudget  # before any is spent, so that something else can have it
        budget.spend(batches=found.batches + _SURVEY, plans=1)  # the result's own check is paid for first
        with progress.during("Mending: measuring each node", 0, 1):
            self.plans = Plans(first.candidate, evaluator.check.emulator, self._feeds, (_REASON, _REASON))
        # Trials take the worst batches and generate no text, unless that hides a finding.
        self._trials: dict[Moves, Losses] = {}
        self._is_brief, whole = True, Losses.of(found)
        if (len(self._batches) < found.batches or evaluator.check.generates) and not self._trial(
            ()
        ).flagged >= whole.flagged:
            self._batches = distinct(islice(evaluator.stored, _TRIED_BATCHES), self._batches)
            self._is_brief, self._trials = not evaluator.check.generates, {}
        if len(self._batches) == found.batches and not self._trials:
            self._trials[frozenset()] = whole

    def search(self) -> Moves:
        if not (helping := self._helping()):
            return frozenset()
        before, best = self._trial(()), self._trial(helping)
        rounding = 2.0**-self.plans.base.options.format.significant_bits

        def score(moves: Moves, held_out: bool) -> Score:
            """A plan must be as good as the best in every output and in all that was flagged, give or take noise."""
            found = self._trial(moves)
            watched = {*before.flagged, *(place for place in found.errors if place.kind == _WHOLE)}
            near = (found[at] / math.hypot(_NOISE * best[at], rounding) for at in watched if best[at] < math.inf)
            is_sound = found.flagged <= best.flagged and before.cured_in(found)
            return Score(excess := max(near, default=0), excess if is_sound else max(excess, 2))

        search = Search(score, Deadline(None), QUICK)
        search.passes(helping)
        with suppress(OutOfBudget):  # the plan then keeps more in float32 than it must
            search.run(self.plans.moves, lambda held_out: self._prober, [m for m in self.plans.moves if m in helping])
        return chosen.moves if (chosen := search.best()) else frozenset()

    def _helping(self) -> list[Move]:
        """Gives all that the budget buys, if that removes most of an error."""
        affordable = [move for move, share in self.plans.shares.items() if share <= BUDGET]
        order = sorted(affordable, key=lambda move: -(min(move.suspect.prior, 1e6) ** 2) / move.cost)
        chosen = self._buy(order)
        helps = self._trial(()).cured_in(self._trial(chosen))
        if self._trial(chosen).flagged and len(chosen) < len(order):
            # A node's own error may be ordinary, and grow only far downstream.
            left = {move.suspect: move for move in affordable if move not in chosen}
            again = self._buy([*(left[suspect] for suspect in self._prober.standing_out(list(left))), *order])
            if self._trial(chosen if helps else ()).cured_in(self._trial(again)):
                return again
        return chosen if helps else []

    def _buy(self, order: Iterable[Move]) -> list[Move]:
        bought, left = [], BUDGET
        for move in dict.fromkeys(order):
            if self.plans.shares[move] <= left:
                bought.append(move)
                left -= self.plans.shares[move]
        return bought

    @cached_property
    def _prober(self) -> Prober:
        flagged, outputs = {place.output for place in self._trial(()).flagged}, self._evaluator.outputs
        scales = dict.fromkeys([name for name in outputs if name in flagged] or outputs, 1.0)
        return Prober(self.plans.exact, self._feeds, scales, partial(self._evaluator.budget.spend, batches=1))

    def _trial(self, moves: Iterable[Move]) -> Losses:
        if (key := frozenset(moves)) not in self._trials:
            self._evaluator.budget.spend(plans=bool(key))
            with progress.during("Mending: trying plans", len(self._trials), max(QUICK.trials, len(self._trials) + 1)):
                found = self._evaluator.try_model(self.plans.taking(key).model, self._batches, brief=self._is_brief)
            self._trials[key] = Losses.of(found)
        return self._trials[key]


def _describe(moves: Moves, plans: Plans, place: Place, before: Losses, after: Losses) -> Diagnostic:
    ranked = sorted((move for move in plans.moves if move in moves), key=lambda move: -move.suspect.effect)
    nodes = [node for move in ranked for node in move.nodes]
    return note(
        "mended",
        nodes[0].id,
        count=len(nodes),
        moved=FrozenDict(Counter(node.op for node in nodes).most_common()),
        share=math.fsum(plans.shares[move] for move in moves),
        output=place.output,
        kind=place.kind,
        before=before[place] if math.isfinite(before[place]) else None,
        after=after[place],
    )
