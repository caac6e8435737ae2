"""What the hazard analyses found, and the walk that they share."""

from collections.abc import Iterable
from enum import Enum, auto

from bf16conv.model.graph import Node, Value
from bf16conv.model.ops import HEAVY, INTEGER_HEAVY, RANDOM, SPARSE_SEGMENT
from bf16conv.plan.flow import Flow, Step, source
from bf16conv.plan.idioms import Idioms

_SAMPLE_TYPES = {"tensor(uint8)", "tensor(int8)", "tensor(uint16)", "tensor(int16)"}


class Back(Enum):
    """How far back from its use a value is kept in float32."""

    UNLEARNED = auto()  # while no heavy op has touched it
    TO_HEAVY = auto()  # to the heavy op or the norm that made it
    THROUGH_HEAVY = auto()  # also through a heavy op that works on raw inputs or on positions


class Hazards:
    def __init__(self, flow: Flow, idioms: Idioms) -> None:
        self.flow, self.idioms = flow, idioms
        self.steps: dict[Step, str] = {}  # stay float32, and why
        self.exact: set[Value] = set()  # are not rounded for storage or at the interface
        self.huge: set[Value] = set()  # may be finite, yet beyond bfloat16
        self.masks: set[Value] = set()  # inputs that look like additive masks
        heavy = (value for step in flow.steps if step.kind in HEAVY for value in step.results())
        self.learned = flow.downstream(heavy, _passes_values)
        self._walked: set[tuple[Value, Back]] = set()
        sources = (value for step in flow.steps if _makes_data(step) for value in step.results())
        inputs = (value for value in flow.model.graph.inputs if value.is_real)
        self._data = flow.downstream([*inputs, *sources], _passes_values)

    def pin(self, step: Step, reason: str) -> None:
        self.steps.setdefault(step, reason)
        self.exact.update(value for value in step.operands() if value.constant)

    def keep_exact(self, values: Iterable[Value | None], reason: str, back: Back) -> None:
        pending = [value for value in values if value and value.is_real]
        while pending:
            value = pending.pop()
            if (value, back) in self._walked or (back is Back.UNLEARNED and value in self.learned):
                continue
            self._walked.add((value, back))
            step = self.flow.maker.get(value)
            if step and step.kind in HEAVY and not (back is Back.THROUGH_HEAVY and self._works_on_raw_values(step)):
                continue
            self.exact.add(value)
            if step and step.kind not in INTEGER_HEAVY:
                self.pin(step, reason)
                if not self.idioms.normalises(step.node):
                    pending += step.operands()

    def _works_on_raw_values(self, step: Step) -> bool:
        return all(value not in self.learned or value not in self._data for value in step.operands())


def at(node: Node) -> str:
    return f"{node.op} at {node.id}"


def _makes_data(step: Step) -> bool:
    """Embeddings, pixels, samples and noise, as opposed to positions."""
    first = source(step.inputs[0]) if step.inputs else None
    if step.kind == "Gather" or step.kind in SPARSE_SEGMENT:
        return bool(first and first.constant and len(first.constant.proto.dims) > 1)
    return step.kind in RANDOM - {"Dropout"} or bool(first and first.type in _SAMPLE_TYPES)


def _passes_values(step: Step, value: Value) -> bool:
    return len(step.inputs) > 2 or value in step.operands()
