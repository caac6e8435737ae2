"""Finite values that bfloat16 would make infinite, such as the -3.4e38 of an attention mask."""

import numpy as np

from bf16conv.model.graph import BF16, FLOAT, Value
from bf16conv.model.ops import ATTENTION, CASTS, HEAVY, MICROSOFT, MOVERS, SEQUENCE_MOVERS
from bf16conv.model.weights import Weight
from bf16conv.numerics import SATURATION
from bf16conv.plan.flow import Step, source
from bf16conv.plan.hazards.findings import Hazards

_SOFTMAXES = {"Softmax", "LogSoftmax", "Exp", "ReduceLogSumExp"}
_MASK_OPERAND = {
    "Attention": 3,
    f"{MICROSOFT}Attention": 5,
    f"{MICROSOFT}MultiHeadAttention": 5,
    f"{MICROSOFT}GroupQueryAttention": 10,
}
_ADDING = {"Add", "Sub", "Sum", "Where"}
_MOVING = MOVERS | CASTS | SEQUENCE_MOVERS | {"ScatterElements", "ScatterND", "Dropout"}
_BOUNDING = {"Min", "Max", "Clip"}
_PICKING = {"ReduceMax", "ReduceMin", "MaxPool", "GlobalMaxPool"}
_KEEPS_HUGE = _MOVING | _ADDING | _BOUNDING | _PICKING | {"Mul", "Div", "Neg", "LogSoftmax"}


def find(hazards: Hazards) -> None:
    flow = hazards.flow
    given_masks = [m for s in flow.steps if s.kind in ATTENTION and (m := s.node.input(_MASK_OPERAND[s.kind]))]
    exponents = [value for step in flow.steps if step.kind in _SOFTMAXES for value in step.operands()]
    gemms = (s for v in flow.upstream(exponents, _keeps_huge) if (s := flow.maker.get(v)) and s.kind == "Gemm")
    given_masks += [bias for step in gemms if (bias := step.node.input(2)) and not bias.constant]
    scores = flow.upstream([*given_masks, *exponents], _keeps_huge)

    # Nothing tells what an input or an unknown op holds, so any that reaches a softmax may be a mask.
    heavy = (value for step in flow.steps if step.kind in HEAVY - ATTENTION for value in step.operands()[:2])
    data = flow.upstream(heavy, lambda step: step.kind in _MOVING)
    inputs = set(flow.model.graph.inputs)
    unseen = [
        v for v in scores if v not in data and (v in inputs or (v.producer and not flow.model.signature(v.producer)))
    ]
    maybe = flow.downstream(unseen, lambda step, v: _passes(step, v) and any(r in scores for r in step.results()))
    added = (v for value in scores if (s := flow.maker.get(value)) and s.kind in _ADDING for v in s.operands())
    additive = flow.upstream([*given_masks, *added], _keeps_huge)
    hazards.masks.update(value for value in unseen if value in additive)

    constants = [value for value in flow.model.values() if _is_huge(hazards, value, value in scores)]
    # Before a softmax, a huge bound is there to make a mask of -inf finite.
    bounds = {step for value in scores if (step := flow.maker.get(value)) and step.kind in _BOUNDING}
    certain = flow.downstream(constants, lambda step, value: step in bounds or _passes(step, value))
    hazards.huge.update(maybe, certain)

    # Saturating is harmless before a softmax, but not where the value itself is a result.
    masked = {*certain, *flow.downstream(filter(hazards.masks.__contains__, unseen), _passes).keys() & maybe.keys()}
    for output in flow.model.graph.outputs:
        if output in masked:
            for value in flow.upstream([output], lambda step: not masked.isdisjoint(step.results())):
                if value in masked:
                    hazards.exact.add(value)
                    if step := flow.maker.get(value):
                        hazards.pin(step, f"a value too large for bfloat16 at the output {output.name}")


def _keeps_huge(step: Step) -> bool:
    return step.kind in _KEEPS_HUGE


def _passes(step: Step, value: Value) -> bool:
    if step.kind in {"Clip", "Div", "CastLike"}:  # a huge bound or divisor makes no huge result
        return value is step.inputs[0]
    if step.kind in {"Min", "Max"} and (stored := source(value)) and stored.constant:
        return False
    return step.kind in _KEEPS_HUGE


def _is_huge(hazards: Hazards, value: Value, before_softmax: bool) -> bool:
    weight = value.constant
    if value.producer and value.producer.kind == "ConstantOfShape" and (fill := value.producer.get("value")):
        weight = Weight(fill)
    if not weight or value.type not in {FLOAT, BF16, "tensor(double)"}:
        return False
    if weight.is_large and not before_softmax and all(s.kind not in _ADDING for s in hazards.flow.readers[value]):
        return False  # not worth reading; it is still saturated if it is narrowed
    with np.errstate(invalid="ignore"):
        return any((np.isfinite(chunk) & (np.abs(chunk) >= SATURATION)).any() for chunk in weight.real_chunks())
