"""The one search: orders the moves by error saved for work lost, then finds by running how few of them are enough.

Tuning and mending differ only in how a plan is scored, in the moves that they allow, and in their effort.
"""

import logging
import math
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import NamedTuple

from bf16conv.blame.effects import Prober, Suspect
from bf16conv.search.moves import Move
from bf16conv.support import progress
from bf16conv.verify.budget import Deadline

_log = logging.getLogger(__name__)
_MANY_MOVES = 1000  # probing then takes so long that a plan must be found before it
_CHEAP = 0.005  # of all the moves' cost
_WORTH_TAKING = 0.8  # cheap moves stay if they leave no more than this of the error
Moves = frozenset[Move]


class Effort(NamedTuple):
    probes: int  # runs a batch; each resumes at its first change, so costs about half a run
    give_backs: int  # trials that return moves to 16 bits
    slack: float  # the share by which a plan may have too many moves, as each step closer costs a trial
    trials: int  # that it usually takes


THOROUGH, QUICK = Effort(120, 8, 0, 20), Effort(16, 3, 0.25, 10)


@dataclass(frozen=True)
class Score:
    """How near one plan comes to the search's aim."""

    error: float  # in the metric's own terms
    excess: float  # as a multiple of what is allowed, findings included
    margin: float = 0.0  # the share by which the loss may be larger on unseen data

    @property
    def with_margin(self) -> float:
        return self.excess * (1 + self.margin)


@dataclass(frozen=True)
class Trial:
    """One plan, run on the searched batches."""

    moves: Moves
    score: Score

    @property
    def cost(self) -> tuple[int, float]:
        """With no profile, the work in 16 bits comes first, since that estimate is the surer one."""
        work = sum(move.work + move.weights for move in self.moves if move.seconds is None)
        return work, sum(move.cost for move in self.moves)


class Search:
    def __init__(
        self, score: Callable[[Moves, bool], Score], deadline: Deadline, effort: Effort, held_out: float = 0
    ) -> None:
        """`score` runs a plan on the searched batches, or on the share of them that is `held_out`."""
        self._score, self._deadline, self._effort, self._held_out_share = score, deadline, effort, held_out
        self.moves: list[Move] = []
        self.trials: dict[Moves, Trial] = {}
        self.held_out: dict[Moves, Score] = {}
        self.held_out_used = False  # they refuted a plan, and from then on every plan must pass them too
        self._improved: Trial | None = None

    def best(self) -> Trial | None:
        """The cheapest plan that passed and that no held-out batch has refuted, with its cheap moves if they paid."""
        return self._improved or next(iter(self._holding()), None)

    def finalists(self, count: int) -> list[Trial]:
        """The best, and the next cheapest that hold on the held-out batches too."""
        best = self.best()
        others = [trial for trial in self._holding() if trial is not best][: count - 1]
        return [*filter(None, [best]), *(trial for trial in others if self._holds_on_unseen(trial.moves))]

    def _holding(self) -> list[Trial]:
        holding = (t for t in self.trials.values() if t.score.with_margin <= 1 and self._is_unrefuted(t.moves))
        return sorted(holding, key=lambda trial: trial.cost)

    def run(self, moves: list[Move], prober: Callable[[bool], Prober], allowed: list[Move] | None = None) -> None:
        """Searches among the `allowed` moves, or all. Whenever it is stopped, `best` holds what it has found."""
        self.moves, allowed, started = moves, allowed or moves, time.monotonic()
        self.passes(())
        probes = self._effort.probes
        probing_seconds = probes * (time.monotonic() - started)  # at most

        # 1. If all the light moves together are enough, no heavy op need move. A profile may well show otherwise.
        light = [move for move in allowed if move.is_light and move.seconds is None]
        light_is_enough = 0 < len(light) < len(allowed) and self.passes(light)
        candidates = light if light_is_enough else allowed

        # 2. In a large model, or with little time, get a fair plan first, from the nodes' own errors alone.
        if not light_is_enough and (len(allowed) > _MANY_MOVES or not self._deadline.leaves(probing_seconds)):
            order = self._ordered(allowed, lambda move: move.suspect.prior)
            self._bisect(order, len(order) // 2, within=len(order) // 64)

        # 3. Probe each move's effect on the outputs, and take as few as pass, the best first.
        probe = prober(False)
        probe.measure(_suspects(candidates), max(probes * 3 // 10, QUICK.probes) if light_is_enough else probes)
        self._shorten(candidates)

        # 4. If the held-out batches refute that plan, search again with them.
        if (best := self.best()) and not self._holds_on_unseen(best.moves):
            self.held_out_used = True
            if light_is_enough and not self.passes(light):
                probe.measure(_suspects(candidates := allowed), probes)
            self._shorten(candidates)
            if not self.best():  # they reach nodes that the searched batches leave idle
                prober(True).measure(_suspects(allowed), probes)
                self._shorten(allowed)

        # 5. If much of the remaining error can be removed at almost no cost, remove it.
        if allowed is moves:
            self._take_cheap_moves()

    def passes(self, moves: Collection[Move]) -> bool:
        key = frozenset(moves)
        if key not in self.trials:
            self._deadline.check()
            expected = max(self._effort.trials, len(self.trials) + 2)
            with progress.listening(self._deadline.check), progress.during("Trying plans", len(self.trials), expected):
                self.trials[key] = trial = Trial(key, self._score(key, False))
            _log.info("search, trial %d: %d moves leave %.3g", len(self.trials), len(key), trial.score.error)
        return self.trials[key].score.with_margin <= 1 and (not self.held_out_used or self._holds_on_unseen(key))

    def on_unseen(self, moves: Moves) -> Score:
        if moves not in self.held_out:
            self._deadline.check()
            self.held_out[moves] = self._score(moves, True)
        return self.held_out[moves]

    def _holds_on_unseen(self, moves: Moves) -> bool:
        """They must meet the tolerance themselves, and all the batches together must leave the margin."""
        if not (weight := self._held_out_share):
            return True
        searched, unseen = self.trials[moves].score, self.on_unseen(moves)
        pooled = math.sqrt((1 - weight) * searched.excess**2 + weight * unseen.excess**2)
        return unseen.excess <= 1 and pooled * (1 + searched.margin) <= 1

    def _is_unrefuted(self, moves: Moves) -> bool:
        return self._holds_on_unseen(moves) if moves in self.held_out else not self.held_out_used

    def _ordered(self, moves: list[Move], effect: Callable[[Move], float]) -> list[Move]:
        """By squared error for cost. An all-float32 model is no answer, so the last piece of work is left out."""
        order = sorted(moves, key=lambda move: min(effect(move), 1e6) ** 2 / move.cost, reverse=True)
        if len(moves) == len(self.moves) and moves:
            pieces = set(_pieces_of_work(moves))
            order.remove(next(move for move in reversed(order) if move in pieces))
        return order

    def _shorten(self, moves: list[Move]) -> None:
        order = self._ordered(moves, lambda move: move.suspect.effect)
        if not self._bisect(order, self._guess(order)) and len(order) < len(moves):
            harmless = min(_pieces_of_work(moves), key=lambda move: move.suspect.effect)
            self.passes([move for move in moves if move is not harmless])
        self._give_back(order)

    def _guess(self, order: list[Move]) -> int:
        """Predicts from the probes how many moves are needed: independent errors add in squares."""
        squares = [min(move.suspect.effect, 1e6) ** 2 for move in order]
        left = sum(squares)
        allowed = left / min(max(self.trials[frozenset()].score.with_margin, 1), 100) ** 2
        return next(
            (count for count, square in enumerate(squares, 1) if (left := left - square) <= allowed), len(order)
        )

    def _bisect(self, order: list[Move], guess: int, within: int = 0) -> bool:
        """Finds the shortest start of `order` that passes, in growing steps from a guess. Says whether there is one."""
        failing, passing, step = -1, len(order) + 1, max(within, 1)
        while passing - failing > (max(within, int(passing * self._effort.slack), 1) if passing <= len(order) else 1):
            count = min(max(guess, failing + 1), passing - 1)
            if self.passes(order[:count]):
                passing, guess = count, max(count - step, (failing + count) // 2)
            else:
                failing, guess = count, min(count + step, (count + passing + 1) // 2)
            step *= 3
        return passing <= len(order)

    def _give_back(self, order: list[Move]) -> None:
        """The last move usually leaves less error than is allowed. Undo the costliest moves whose error fits."""
        all_effects = math.hypot(*(move.suspect.effect for move in self.moves)) or 1
        excess_per_effect = self.trials[frozenset()].score.with_margin / all_effects
        if not math.isfinite(excess_per_effect):  # a broken output tells no scale, so only a trial can tell
            excess_per_effect = 0
        needed: set[Move] = set()
        for _ in range(self._effort.give_backs):
            if not (best := self.best()):
                return
            room, returned = 1 - best.score.with_margin**2, list[Move]()  # independent errors add in squares
            for move in sorted((m for m in order if m in best.moves and m not in needed), key=lambda m: -m.cost):
                # Light moves go back in bulk, heavy ones alone, so that a failure blames the right one.
                takes = (move.suspect.effect * excess_per_effect) ** 2
                if takes <= room and (not returned or (move.is_light and returned[0].is_light)):
                    returned.append(move)
                    room -= 2 * takes
            if not returned:
                return
            if not self.passes(best.moves.difference(returned)):
                needed.update(returned[: max(len(returned) // 2, 1)])

    def _take_cheap_moves(self) -> None:
        if not (best := self.best()):
            return
        left = [move for move in self.moves if move not in best.moves and move.suspect.effect]
        budget, cheap = _CHEAP * sum(move.cost for move in self.moves), []
        for move in sorted(left, key=lambda move: -(move.suspect.effect**2) / move.cost):
            if move.cost <= budget:
                cheap.append(move)
                budget -= move.cost
        more = best.moves.union(cheap)
        if not cheap or more.issuperset(_pieces_of_work(self.moves)):  # an all-float32 model is no answer
            return
        if self.passes(more) and self.trials[more].score.excess <= _WORTH_TAKING * best.score.excess:
            self._improved = self.trials[more] if self._holds_on_unseen(more) else None


def _suspects(moves: list[Move]) -> list[Suspect]:
    return [move.suspect for move in moves if move.suspect.overrides]


def _pieces_of_work(moves: list[Move]) -> list[Move]:
    return [move for move in moves if move.work] or [move for move in moves if move.weights] or moves
