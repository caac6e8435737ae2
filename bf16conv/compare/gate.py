"""Decides whether errors are acceptable."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Real

from bf16conv.compare.metrics import OutputError
from bf16conv.errors import Error, suggest

METRICS = ("rel_l2", "cosine", "max_abs", "top1")
WARN_ABOVE, FAIL_ABOVE = 0.02, 0.25  # with no tolerance
EVERY_OUTPUT = "*"
_HIGHER_IS_BETTER = {"cosine", "top1"}

Tolerance = float | Mapping[str, float]


@dataclass(frozen=True)
class Gate:
    metric: str = "rel_l2"
    limits: Mapping[str, float] = field(default_factory=dict)
    closeness: tuple[float, float] | None = None
    only_faults: bool = False  # something else judges the size of the error

    @classmethod
    def of(
        cls, tolerance: Tolerance | None, metric: str, atol: float | None = None, rtol: float | None = None
    ) -> "Gate":
        if metric not in METRICS:
            raise Error(f"unknown metric {metric!r}.{suggest(metric, METRICS) or ' Use one of ' + ', '.join(METRICS)}")
        limits = (
            {}
            if tolerance is None
            else dict(tolerance)
            if isinstance(tolerance, Mapping)
            else {EVERY_OUTPUT: tolerance}
        )
        for limit in (*limits.values(), atol or 0, rtol or 0):
            if not isinstance(limit, Real) or not 0 <= float(limit) < math.inf:
                raise Error(f"a tolerance must be a number from 0 up, not {limit!r}")
        limits = {name: float(limit) for name, limit in limits.items()}
        if metric in _HIGHER_IS_BETTER and max(limits.values(), default=0) > 1:
            raise Error(f"a tolerance on {metric} is the least that it may be, so it cannot be over 1")
        if metric != "rel_l2" and not limits:
            raise Error(f"the metric {metric} needs a tolerance")
        return cls(metric, limits, None if atol is None and rtol is None else (atol or 0.0, rtol or 0.0))

    @property
    def is_set(self) -> bool:
        return bool(self.limits or self.closeness)

    def check_names(self, outputs: Iterable[str]) -> None:
        names = [EVERY_OUTPUT, *outputs]
        for name in self.limits:
            if name not in names:
                raise Error(f"the tolerance names {name!r}, which is no output.{suggest(name, names)}")

    def limit(self, name: str) -> float | None:
        return self.limits.get(name, self.limits.get(EVERY_OUTPUT))

    def value(self, output: OutputError) -> float | None:
        """The gated figure. An integer, boolean or string output is judged by its share of mismatches."""
        if output.mismatches is not None and not (self.metric == "max_abs" and output.max_abs is not None):
            share = output.mismatches / max(output.elements, 1)
            return 1 - share if self.metric in _HIGHER_IS_BETTER else share
        found: float | None = getattr(output, self.metric)
        return found

    def worst(self, outputs: Iterable[OutputError]) -> float | None:
        """The tolerance that all outputs would just pass."""
        values = [value for output in outputs if (value := self.value(output)) is not None]
        return (min if self.metric in _HIGHER_IS_BETTER else max)(values, default=None)

    def excess(self, outputs: Iterable[OutputError]) -> float:
        """The largest loss as a multiple of what is allowed; the outputs pass if it is at most 1."""
        worst = 0.0
        for output in outputs:
            value, limit = self.value(output), self.limit(output.name)
            if faults(output) or output.not_close or (limit is None and self._unlimited(output) > FAIL_ABOVE):
                return math.inf
            if value is not None and limit is not None:
                loss, allowed = (1 - value, 1 - limit) if self.metric in _HIGHER_IS_BETTER else (value, limit)
                worst = max(worst, loss / allowed if allowed else (loss > 0) + loss)
        return worst

    def findings(self, outputs: Sequence[OutputError]) -> tuple[list[str], list[str]]:
        """What fails, and what only warns."""
        failures: list[str] = []
        warnings: list[str] = []
        if outputs and not any(output.elements or faults(output) for output in outputs):
            (failures if self.is_set else warnings).append("every output is empty, so nothing was compared")
        for output in outputs:
            name, value, limit = repr(output.name), self.value(output), self.limit(output.name)
            what = "the share of mismatches" if output.mismatches is not None else "the relative error"
            if broken := faults(output):
                failures.append(f"{name}: {broken}")
            elif output.not_close or (self.closeness and output.mismatches and output.max_abs is None):
                count = output.not_close or output.mismatches
                failures.append(f"{name}: {count:,} of {output.elements:,} values are beyond atol + rtol * |fp32|")
            elif limit is not None and value is not None:
                if self.excess([output]) > 1:
                    label = what if self.metric == "rel_l2" else self.metric
                    failures.append(f"{name}: {label} is {value:.4g}, which misses the tolerance of {limit:g}")
            elif output.elements and output.old_non_finite == output.elements:
                (failures if limit is not None else warnings).append(
                    f"{name}: float32 has no finite value to compare with"
                )
            elif limit is not None and output.elements and (output.name in self.limits or self.worst(outputs) is None):
                failures.append(f"{name}: has no class axis, so top1 cannot be measured")
            elif (error := self._unlimited(output)) > WARN_ABOVE:
                bound = FAIL_ABOVE if error > FAIL_ABOVE else WARN_ABOVE
                (failures if error > FAIL_ABOVE else warnings).append(
                    f"{name}: {what} is {error:.1%}, over {bound:.0%}"
                )
        return failures, warnings

    def _unlimited(self, output: OutputError) -> float:
        """The error that the default bounds apply to."""
        return 0.0 if self.closeness or self.only_faults else Gate().value(output) or 0.0


def faults(output: OutputError) -> str:
    """What no tolerance forgives."""
    counts = ((output.new_nan, "new NaN"), (output.new_inf, "new Inf"), (output.lost_inf, "Inf lost"))
    found = [f"{count:,} {what}" for count, what in counts if count]
    return ", ".join([f"the shape {output.shape_change}", *found] if output.shape_change else found)
