"""What the user will accept: metrics and their tolerances."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace

from bf16conv.config import user_code
from bf16conv.config.request import AGREEMENTS, EVERY_OUTPUT, GENERATION_METRICS, IN_PERCENT, Limits, Metric, Request
from bf16conv.metrics.difference import OutputError
from bf16conv.support.diagnostics import FrozenDict
from bf16conv.support.errors import Error, suggest
from bf16conv.verify.task import Score

OUTPUT_METRICS = ("rel_l2", "cosine", "max_abs", "top1")  # measured on each output
TASK_METRICS = ("accuracy", "recall", *AGREEMENTS, *GENERATION_METRICS)  # measured on the model
FROM_BELOW = {"cosine", "top1", "recall"}
LOSS_SHARES = {"rel_l2", "accuracy", "disagreement", "wer", *AGREEMENTS}  # at 1, all is lost
DEFAULT_TOLERANCE = 0.01  # of tuning, and of a task's score


@dataclass(frozen=True)
class Gate:
    metric: str = "rel_l2"
    limits: Mapping[str, float] = field(default_factory=dict)  # by output
    closeness: tuple[float, float] | None = None  # atol and rtol
    score: Score | None = None  # the user's own metric
    overridden: tuple[float, ...] = ()  # tolerances in whose place a later one came
    others: tuple["Gate", ...] = ()  # that must hold as well; the other members speak of this one alone

    @classmethod
    def of(cls, request: Request) -> "Gate":
        """Builds all of a request's gates. The user's own metrics are loaded here."""
        gates: list[Gate] = []
        for metric, limits in request.gates():
            gate = cls._of_one(metric, limits, request)
            is_namesake = gate.score and any(other.score and other.metric == gate.metric for other in gates)
            gates.append(replace(gate, metric=f"{gate.metric} {len(gates) + 1}") if is_namesake else gate)
        return cls.all_of(gates)

    @classmethod
    def _of_one(cls, metric: Metric, given: Limits, request: Request) -> "Gate":
        if isinstance(metric, str) and user_code.file_of(metric):
            metric = user_code.load_function(metric)
        score, name = (metric, getattr(metric, "__name__", "the score")) if callable(metric) else (None, metric)
        known = (*OUTPUT_METRICS, *TASK_METRICS)
        if not score and name not in known:
            hint = suggest(name, known) or f" Use one of {', '.join(known)}, or FILE.py:FUNCTION."
            raise Error(f"unknown metric {name!r}.{hint}")
        closeness = float(request.atol or 0), float(request.rtol or 0)
        for limit in (*(limit for _, limit in given), *closeness):
            if not 0 <= limit < math.inf:
                raise Error(f"a tolerance must be a number from 0 up, not {limit!r}")
        limits, from_below = dict(given), not score and name in FROM_BELOW
        if (score or name in TASK_METRICS) and limits.keys() - {EVERY_OUTPUT}:
            raise Error(f"with the metric {name}, the tolerance is one number, and names no output")
        if from_below and max(limits.values(), default=0) > 1:
            raise Error(f"a tolerance on {name} is the least that it may be, so it cannot be over 1")
        if score or (name in TASK_METRICS and not from_below) or (name == "rel_l2" and request.tune):
            limits = limits or {EVERY_OUTPUT: DEFAULT_TOLERANCE}
        elif name != "rel_l2" and not limits:
            raise Error(f"the metric {name} needs a tolerance" + ": the least that it may be, such as 90%" * from_below)
        overridden = tuple(limit for output, limit in given if limit != limits[output])
        is_close = request.has("atol") or request.has("rtol")
        return cls(name, FrozenDict(limits), closeness if is_close else None, score, overridden)

    @classmethod
    def all_of(cls, gates: Iterable["Gate"]) -> "Gate":
        first, *others = list(gates) or [cls()]
        return replace(first, others=tuple(others))

    @property
    def each(self) -> tuple["Gate", ...]:
        return replace(self, others=()), *self.others

    def has(self, *metrics: str) -> bool:
        """Whether it or one of the others bounds such a built-in metric."""
        return any(gate.metric in metrics and not gate.score for gate in self.each)

    @property
    def is_set(self) -> bool:
        return any(gate.limits or gate.closeness for gate in self.each)

    @property
    def judges_a_task(self) -> bool:
        return self.score is not None or self.metric in TASK_METRICS

    @property
    def judges_generation(self) -> bool:
        return self.score is None and self.metric in GENERATION_METRICS

    @property
    def is_share(self) -> bool:
        """Its figures read as percentages. The others have the units of an output, or of the user's score."""
        return self.metric in IN_PERCENT and not self.score

    @property
    def from_below(self) -> bool:
        """The tolerance is the least that the figure may be."""
        return self.metric in FROM_BELOW and not self.score

    def limit(self, name: str) -> float | None:
        """On one output."""
        return None if self.judges_a_task else self.limits.get(name, self.limits.get(EVERY_OUTPUT))

    def value(self, output: OutputError) -> float | None:
        """The gated figure. An integer, boolean or string output is judged by its share of mismatches."""
        if self.judges_a_task:
            return None
        if output.mismatches is not None and not (self.metric == "max_abs" and output.max_abs is not None):
            share = output.mismatches / max(output.elements, 1)
            return 1 - share if self.from_below else share
        found: float | None = getattr(output, self.metric)
        return found

    def worst(self, outputs: Iterable[OutputError]) -> float | None:
        """The tolerance that all outputs would just pass."""
        values = [value for output in outputs if (value := self.value(output)) is not None]
        return (min if self.from_below else max)(values, default=None)

    def excess(self, value: float, limit: float) -> float:
        """The loss as a multiple of what is allowed; it passes up to 1."""
        loss, allowed = (1 - value, 1 - limit) if self.from_below else (value, limit)
        if self.judges_a_task:
            loss = max(loss - 1e-12, 0)  # in floats, 0.93 - 0.92 is a little over 0.01
        return loss / allowed if allowed else (loss > 0) + loss
