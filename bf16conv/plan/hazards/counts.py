"""Floats that are counts, positions or grid coordinates, followed forward from where they arise."""

import numpy as np

from bf16conv.model.graph import Value, present
from bf16conv.model.ops import CASTS, HEAVY, MOVERS, SHAPE_READERS
from bf16conv.plan.flow import Flow, Step, reach, rearranged, source
from bf16conv.plan.hazards.findings import Hazards, at

_COUNTING = {"Shape", "Size", "Range", "NonZero", "Unique", "ArgMax", "ArgMin", "TopK", "CumSum", "ReduceSum"}
_LINEAR = {"Add", "Sub", "Sum", "Mul", "Div", "Neg", "Min", "Max", "Clip", "Abs"}
_LARGEST_GRID = 1 << 22


def find(hazards: Hazards) -> None:
    flow = hazards.flow
    counted = _counted_integers(flow)
    reasons: dict[Value, str] = {}
    examined: set[Value] = set()
    for step in flow.steps:
        if (step.kind == "Range" or (step.kind in CASTS and step.inputs[0] in counted)) and step.results():
            hazards.pin(step, reason := f"count or position from {at(step.node)}")
            reasons |= dict.fromkeys(step.results(), reason)
        elif step.kind in {"Add", "Sub"}:
            for value in step.operands():
                if (stored := rearranged(value)) and stored not in examined:
                    examined.add(stored)
                    if _is_grid(stored):
                        reasons[stored] = f"grid coordinates in {at(step.node)}"
    pending = list(reasons)
    while pending:
        value = pending.pop()
        hazards.exact.add(value)
        for step in flow.readers[value]:
            multiplied = step.kind in HEAVY and not (step.kind == "Gemm" and step.node.input(2) is value)
            if multiplied or value not in step.operands() or hazards.idioms.normalises(step.node):
                continue
            hazards.pin(step, reasons[value])
            if _stays_a_position(step, reasons):
                fresh = [made for made in step.results() if made not in reasons]
                reasons |= dict.fromkeys(fresh, reasons[value])
                pending += fresh


def _stays_a_position(step: Step, positions: dict[Value, str]) -> bool:
    if step.kind in {"Mul", "Div"}:  # data times a count is data again, as in a mean
        return all(v in positions or ((stored := source(v)) and stored.constant) for v in step.operands())
    return step.kind in _LINEAR or step.kind in MOVERS or step.kind in CASTS


def _counted_integers(flow: Flow) -> dict[Value, None]:
    def integers(step: Step) -> list[Value]:
        return [value for value in present(step.outputs) if "int" in (value.type or "")]

    def carries(step: Step, value: Value) -> bool:
        """As data, not as the indices or the shape that other data is given."""
        if step.kind in MOVERS - {"Concat", "Where", "Identity"} or step.kind in CASTS:
            return value is step.inputs[0]
        if step.kind.startswith("Scatter"):
            return value is not step.inputs[1]
        return step.kind not in SHAPE_READERS and step.kind != "ConstantOfShape"

    start = [value for step in flow.steps if step.kind in _COUNTING for value in integers(step)]
    start += [node.bodies["body"].inputs[0] for node in flow.model.graph.walk() if node.kind == "Loop"]
    return reach(start, lambda v: (made for step in flow.readers[v] if carries(step, v) for made in integers(step)))


def _is_grid(value: Value) -> bool:
    """A constant of many different pixel positions, as a detector's cell centres and anchors are.

    They are whole or half numbers, or a quarter of them are past 256. No learned bias does either.
    """
    weight = value.constant
    if not weight or not 8 <= weight.size <= _LARGEST_GRID or value.type not in {"tensor(float)", "tensor(bfloat16)"}:
        return False
    seen: set[float] = set()
    for chunk in weight.real_chunks():
        with np.errstate(all="ignore"):
            largest = np.abs(chunk).max()
            if not largest < 2**16 or (np.percentile(np.abs(chunk[:4096]), 75) < 256 and (chunk * 2 % 1).any()):
                return False
        seen.update(np.unique(chunk).tolist())
    return len(seen) >= 4 and max(map(abs, seen)) >= 16
