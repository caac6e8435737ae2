"""Runs candidate models against the original's outputs, and scores them."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from bf16conv.compare.comparison import Runs, compare
from bf16conv.compare.gate import Gate
from bf16conv.compare.metrics import OutputError
from bf16conv.errors import Error, ExecutionError
from bf16conv.execute.batches import Batch
from bf16conv.execute.runner import Feed

# The user's own metric, from a batch's outputs and the batch with its labels. Higher is better.
Score = Callable[[Mapping[str, Any], Mapping[str, Any]], float]

_REMEMBERED_BYTES = 1 << 30


@dataclass(frozen=True)
class Result:
    error: float  # in the metric's own terms
    excess: float  # as a multiple of what is allowed

    @property
    def passes(self) -> bool:
        return self.excess <= 1


class Remembering:
    """Runs each batch once, as long as the outputs fit in memory."""

    def __init__(self, runner: Runs) -> None:
        self.model, self._runner = runner.model, runner
        self._outputs: dict[int, tuple[Feed, dict[str, Any]]] = {}
        self._room = _REMEMBERED_BYTES

    def run(self, feed: Feed) -> dict[str, Any]:
        if id(feed) in self._outputs:
            return self._outputs[id(feed)][1]
        outputs = self._runner.run(feed)
        self._room -= sum(held.nbytes for held in outputs.values() if isinstance(held, np.ndarray))
        if self._room >= 0:
            self._outputs[id(feed)] = (feed, outputs)  # holding the feed keeps its id from being reused
        return outputs


class Objective:
    def __init__(self, original: Runs, gate: Gate, score: Score | None, allowed_loss: float) -> None:
        self.original, self.gate, self.score, self._allowed = Remembering(original), gate, score, allowed_loss

    @property
    def metric(self) -> str:
        return "loss of score" if self.score else self.gate.metric

    @property
    def tolerance(self) -> float | None:
        limits = {self._allowed} if self.score else set(self.gate.limits.values())
        return limits.pop() if len(limits) == 1 else None

    def scales(self) -> dict[str, float] | None:
        """What each gated output's error is worth to the search."""
        if self.score:
            return None
        limits = {value.name: self.gate.limit(value.name) for value in self.original.model.graph.outputs}
        gated = {name: limit for name, limit in limits.items() if limit is not None}
        tightest = min(gated.values())
        return {
            name: limit / tightest if self.gate.metric == "rel_l2" and tightest else 1.0
            for name, limit in gated.items()
        }

    def of_outputs(self, outputs: Sequence[OutputError]) -> Result:
        excess, worst = self.gate.excess(outputs) if outputs else math.inf, self.gate.worst(outputs)
        if outputs and worst is None:
            raise Error(f"{self.gate.metric} cannot be measured on any output of {self.original.model.label}")
        return Result(math.inf if worst is None else worst, excess)

    def measure(self, candidate: Runs, batches: Sequence[Batch]) -> Result:
        if not self.score:
            found = compare(self.original, candidate, batches, self.gate)
            return self.of_outputs([] if found.crash else found.outputs)
        try:
            losses = [self._scored(self.original, batch) - self._scored(candidate, batch) for batch in batches]
        except ExecutionError:
            return Result(math.inf, math.inf)
        loss = math.inf if math.isnan(mean := sum(losses) / len(losses)) else mean
        # The slack forgives float arithmetic: 0.93 - 0.92 is a little over 0.01.
        return Result(loss, max(loss - 1e-12, 0) / self._allowed if self._allowed else (loss > 0) + max(loss, 0))

    def _scored(self, runner: Runs, batch: Batch) -> float:
        assert self.score
        return float(self.score(runner.run(batch.feed), batch.feed | batch.extras))
