"""Orders the moves by error saved for work lost, then finds by running how few of them are enough."""

import math
import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

from bf16conv import progress
from bf16conv.compare.effects import Prober
from bf16conv.execute.batches import Batch
from bf16conv.execute.runner import Runs
from bf16conv.tuning.moves import Move
from bf16conv.tuning.objective import Objective, Result

_PROBES, _LIGHT_PROBES = 120, 36  # runs a batch; each resumes at its first change, so costs about half a run
_GIVE_BACKS = 8
_EXPECTED_TRIALS = 20


class OutOfTime(Exception):
    pass


@dataclass(frozen=True)
class Trial:
    moves: frozenset[Move]
    result: Result

    @property
    def cost(self) -> tuple[int, int]:
        return sum(move.work + move.weights for move in self.moves), sum(move.cost for move in self.moves)


class Deadline:
    def __init__(self, seconds: float | None) -> None:
        self._end = math.inf if seconds is None else time.monotonic() + seconds

    def check(self) -> None:
        if time.monotonic() > self._end:
            raise OutOfTime


class Search:
    def __init__(
        self, moves: list[Move], objective: Objective, build: Callable[[Collection[Move]], Runs], deadline: Deadline
    ) -> None:
        self.moves, self._objective, self._build, self._deadline = moves, objective, build, deadline
        self._order: list[Move] = []
        self.trials: dict[frozenset[Move], Trial] = {}
        self.held_out: dict[frozenset[Move], Result] = {}
        self.held_out_used = False
        self._searched: Sequence[Batch] = ()
        self._unseen: Sequence[Batch] = ()

    def best(self) -> Trial | None:
        """The cheapest plan that passed and that no held-out batch has refuted."""
        passing = [t for t in self.trials.values() if t.result.passes and self.held_out.get(t.moves, t.result).passes]
        if self.held_out_used:
            passing = [trial for trial in passing if trial.moves in self.held_out]
        return min(passing, key=lambda trial: trial.cost, default=None)

    def run(self, searched: Sequence[Batch], unseen: Sequence[Batch], prober: Callable[[], Prober]) -> None:
        """Whenever it is stopped, `best` holds what it has found."""
        self._searched, self._unseen = searched, unseen
        self.passes(())
        light = [move for move in self.moves if move.is_light]
        enough = 0 < len(light) < len(self.moves) and self.passes(light)  # then no heavy op need move
        probe = prober()
        self._shorten(light if enough else self.moves, probe, _LIGHT_PROBES if enough else _PROBES)
        if self._holds_on_unseen():
            return
        self.held_out_used = True
        if enough and self.passes(light):
            self._bisect()
        else:
            self._shorten(self.moves, probe if enough else None, _PROBES)

    def _shorten(self, moves: list[Move], probe: Prober | None, budget: int) -> None:
        if probe:
            probe.measure([move.suspect for move in moves if move.suspect.overrides], budget)
        self._order = sorted(moves, key=_gain, reverse=True)
        if len(moves) == len(self.moves) and moves:
            # An all-float32 model is no answer, so the most harmless piece of work always stays.
            pieces = [m for m in moves if m.work] or [m for m in moves if m.weights] or moves
            last = next(move for move in reversed(self._order) if move in pieces)
            self._order.remove(last)
            if not self._bisect():
                harmless = min(pieces, key=lambda move: move.suspect.effect)
                self.passes([move for move in moves if move is not harmless])
        else:
            self._bisect()
        self._give_back()

    def _bisect(self) -> bool:
        failing, passing = -1, len(self._order) + 1
        while passing - failing > 1:
            middle = (failing + passing) // 2
            failing, passing = (failing, middle) if self.passes(self._order[:middle]) else (middle, passing)
        return passing <= len(self._order)

    def _give_back(self) -> None:
        """The last move usually overshoots. Spend the slack on the dearest moves that fit into it."""
        per_effect = self.trials[frozenset()].result.excess / (math.hypot(*(m.suspect.effect for m in self.moves)) or 1)
        tried: set[Move] = set()
        for _ in range(_GIVE_BACKS):
            if not (best := self.best()):
                return
            room, returned = 1 - best.result.excess**2, list[Move]()
            for move in sorted((m for m in self._order if m in best.moves and m not in tried), key=lambda m: -m.cost):
                # Light moves go back in bulk, heavy ones alone, so that a failure blames the right one.
                needs = (move.suspect.effect * per_effect) ** 2
                if needs <= room and (not returned or (move.is_light and returned[0].is_light)):
                    returned.append(move)
                    room -= 2 * needs
            if not returned:
                return
            if not self.passes(best.moves.difference(returned)):
                tried.update(returned[: max(len(returned) // 2, 1)])

    def _holds_on_unseen(self) -> bool:
        best = self.best()
        return best is None or not self._unseen or self.on_unseen(best.moves).passes

    def on_unseen(self, moves: frozenset[Move]) -> Result:
        if moves not in self.held_out:
            self.held_out[moves] = self._objective.measure(self._build(moves), self._unseen)
        return self.held_out[moves]

    def passes(self, moves: Collection[Move]) -> bool:
        key = frozenset(moves)
        if key not in self.trials:
            self._deadline.check()
            progress.advance("Trying plans", len(self.trials), max(_EXPECTED_TRIALS, len(self.trials) + 2))
            with progress.listening(lambda *_: self._deadline.check()):
                self.trials[key] = Trial(key, self._objective.measure(self._build(key), self._searched))
        return self.trials[key].result.passes and (not self.held_out_used or self.on_unseen(key).passes)


def _gain(move: Move) -> float:
    return min(move.suspect.effect, 1e6) ** 2 / move.cost
