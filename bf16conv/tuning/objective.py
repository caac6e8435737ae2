"""Runs candidate models against the original's outputs, and scores them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from bf16conv.compare.comparison import Comparison, Measures, Memo, compare
from bf16conv.compare.findings import excess
from bf16conv.errors import Error
from bf16conv.execute.batches import Batch
from bf16conv.execute.runner import Runs

_REMEMBERED_BYTES = 1 << 30


@dataclass(frozen=True)
class Result:
    error: float  # in the metric's own terms
    excess: float  # as a multiple of what is allowed, findings included

    @property
    def passes(self) -> bool:
        return self.excess <= 1


class Objective:
    def __init__(self, original: Runs, measures: Measures) -> None:
        self.original, self.gate, self.memo = original, measures.gate, Memo(_REMEMBERED_BYTES)
        self._measures = replace(measures, layers=False)

    @property
    def metric(self) -> str:
        return "loss of score" if self.gate.judges_a_task else self.gate.metric

    @property
    def tolerance(self) -> float | None:
        limits = set(self.gate.limits.values())
        return limits.pop() if len(limits) == 1 else None

    def scales(self) -> dict[str, float]:
        """What each gated output's error is worth to the search."""
        limits = {name: self.gate.limit(name) for name in self._measures.outputs}
        gated = {name: limit for name, limit in limits.items() if limit is not None}
        if self.gate.metric != "rel_l2" or not (tightest := min(gated.values(), default=0)):
            return dict.fromkeys(gated or limits, 1.0)
        return {name: limit / tightest for name, limit in gated.items()}

    def of(self, found: Comparison) -> Result:
        if found.crash:
            return Result(math.inf, math.inf)
        if (error := found.gated_score(self.gate)) is None:
            raise Error(f"{self.gate.metric} cannot be measured on any output of {self.original.model.label}")
        return Result(error, excess(self.gate, found))

    def measure(self, candidate: Runs, batches: Sequence[Batch]) -> Result:
        return self.of(compare(self.original, candidate, batches, self._measures, self.memo))
