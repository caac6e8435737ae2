"""Measures what rounding at some nodes alone does to the model's outputs. Blame and tuning both rest on it.

A run for every node would be quadratic. Groups are probed instead, the worst are split, and within a group
the effect is shared out by local error, since independent errors add in squares.
"""

import math
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from bf16conv.backends.interface import Emulation, Feed, Override
from bf16conv.ir.graph import Node
from bf16conv.metrics.rows import Lists
from bf16conv.support import progress
from bf16conv.support.errors import ExecutionError

_BROKEN = 1e3  # stands in for an infinite error, so that it can be shared out
_STANDS_OUT = 1.1  # times the error that each of the first groups has, if they are alike


@dataclass(eq=False)
class Suspect:
    """Rounding that is switched on or off as a whole."""

    overrides: dict[Node, Override]
    prior: float  # its local error
    effect: float = 0.0
    probed: bool = False  # alone or in a group
    confirmed: bool = False  # by a run of its own


class Prober:
    def __init__(
        self,
        runner: Emulation,
        feeds: Sequence[Feed],
        scales: Mapping[str, float],
        checkpoint: Callable[[], None] = lambda: None,
    ) -> None:
        """The outputs in `scales` count, each divided by its scale. `checkpoint` may raise to end the work."""
        self._runner, self._feeds, self._scales, self._checkpoint = runner, feeds, scales, checkpoint
        self._references = [runner.finish(runner.start(feed)) for feed in feeds]
        self._position, self._lists = runner.positions(), Lists(runner.model, list(scales))
        self._done = 0
        self.total = 0.0  # of the suspects that `standing_out` was last given

    def measure(self, suspects: list[Suspect], budget: int) -> None:
        """Sets every effect in `budget` runs a batch."""
        self._done, self._budget = 0, min(budget, len(suspects))
        groups = [[suspect] for suspect in suspects] if len(suspects) <= budget else split(suspects, budget // 3)
        totals = self._probe(groups)
        while (room := (budget - self._done) // 4) > 0:
            worst = sorted((i for i, group in enumerate(groups) if len(group) > 1), key=lambda i: -totals[i])
            if not (chosen := worst[: min(room, max(budget // 24, 2))]):
                break
            parts = [part for index in chosen for part in split(groups[index], 4)]
            kept = [index for index in range(len(groups)) if index not in chosen]
            groups, totals = [groups[i] for i in kept] + parts, [totals[i] for i in kept] + self._probe(parts)
        ranked = sorted(suspects, key=lambda suspect: -suspect.effect)
        self._probe([[suspect] for suspect in ranked if not suspect.confirmed][: max(budget - self._done, 0)])

    def standing_out(self, suspects: list[Suspect], parts: int = 4) -> list[Suspect]:
        """Those that alone make more error than one in `parts` of them all would, the worst first.

        A group with less error than that can hold none of them. So if the error is spread, few runs show it.
        """
        groups, found = split(suspects, parts), list[Suspect]()
        self._done, self._budget = 0, 4 * parts  # about
        totals = self._probe(groups)
        self.total = math.hypot(*(min(total, _BROKEN) for total in totals))
        bar = _STANDS_OUT * self.total / math.sqrt(parts)
        while over := sorted((i for i, total in enumerate(totals) if total > bar), key=lambda i: -totals[i]):
            found += [groups[i][0] for i in over if len(groups[i]) == 1]
            worst = [groups[i] for i in over if len(groups[i]) > 1][:3]
            groups = [part for group in worst for part in split(group, 4)]
            totals = self._probe(groups) if groups else []
        return sorted(found, key=lambda suspect: -suspect.effect)

    def run(
        self, overrides: Sequence[Mapping[Node, Override]], report: Callable[[float], None] | None = None
    ) -> list[float]:
        """The outputs' error under each set of overrides. `report` hears how many sets are done."""
        starts = [min(map(self._position.__getitem__, changed), default=0) for changed in overrides]
        squares = [0.0] * len(overrides)
        for number, (feed, reference) in enumerate(zip(self._feeds, self._references, strict=True)):
            base = self._runner.start(feed)
            for count, index in enumerate(sorted(range(len(overrides)), key=starts.__getitem__)):
                self._checkpoint()
                if report:
                    report((number * len(overrides) + count) / len(self._feeds))
                deque(self._runner.events(base, starts[index]), 0)  # all that comes before the first change is shared
                try:
                    squares[index] += self._error(reference, self._runner.finish(base.fork(overrides[index]))) ** 2
                except ExecutionError:
                    squares[index] = math.inf
        return [math.sqrt(total / len(self._feeds)) for total in squares]

    def _probe(self, groups: list[list[Suspect]]) -> list[float]:
        overrides = [{node: o for suspect in group for node, o in suspect.overrides.items()} for group in groups]
        totals = self.run(overrides, lambda done: progress.advance("Probing nodes", self._done + done, self._budget))
        self._done += len(groups)
        for group, total in zip(groups, totals, strict=True):
            priors = math.hypot(*(min(suspect.prior, _BROKEN) for suspect in group)) or 1.0
            for suspect in group:
                suspect.probed, suspect.confirmed = True, len(group) == 1
                suspect.effect = (
                    total if suspect.confirmed else min(total, _BROKEN) * min(suspect.prior, _BROKEN) / priors
                )
        return totals

    def _error(self, reference: dict[str, Any], outputs: dict[str, Any]) -> float:
        return max(error / self._scales[name] for name, error in self._lists.errors(reference, outputs).items())


def split(suspects: list[Suspect], parts: int) -> list[list[Suspect]]:
    """Runs of neighbours. Those whose local error stands far out get a run to themselves."""
    priors = sorted(suspect.prior for suspect in suspects)
    bar = max(8 * priors[len(priors) // 2], priors[-min(parts // 2 + 1, len(priors))])
    infinite = [suspect for suspect in suspects if suspect.prior == math.inf][: parts // 2]
    apart = infinite or [suspect for suspect in suspects if suspect.prior > bar]
    rest = [suspect for suspect in suspects if suspect not in apart]
    count = min(parts - len(apart), len(rest))
    return [[s] for s in apart] + [rest[len(rest) * i // count : len(rest) * (i + 1) // count] for i in range(count)]
