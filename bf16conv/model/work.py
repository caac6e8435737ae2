"""Counts the multiply-adds of a heavy node."""

import math
from collections.abc import Mapping, Sequence

from bf16conv.model.graph import Node, Value
from bf16conv.model.ops import HEAVY, RECURRENT, Work, facts
from bf16conv.model.shapes import TYPICAL_AXIS, Shape

Dims = Sequence[int]


def multiply_adds(node: Node, inputs: Sequence[Dims], output: Dims) -> int:
    """From the shapes of the inputs and of the first output. An absent operand has the shape ()."""
    first, second, third = (*inputs, (), ())[:3]
    match facts(node.kind).work:
        case Work.PRODUCT:
            return math.prod(output) * math.prod(first[-2:-1] if node.get("transA") else first[-1:])
        case Work.CONVOLUTION:
            return math.prod(output) * math.prod(second[1:])
        case Work.TRANSPOSED_CONVOLUTION:
            return math.prod(first) * math.prod(second[1:])
        case Work.EINSUM:
            return _einsum(node.get("equation"), inputs)
        case Work.RECURRENT:
            return math.prod(first[:2]) * (math.prod(second) + math.prod(third))
        case Work.ATTENTION:  # the scores, and their weighted sum
            return 2 * math.prod(output) * math.prod((second or first)[-2:-1])
        case Work.PROJECTED_ATTENTION:
            return math.prod(first[:-1]) * math.prod(second) + 2 * math.prod(output) * math.prod(first[-2:-1])
        case None:
            return 0


def _einsum(equation: str, inputs: Sequence[Dims]) -> int:
    """One for each combination of its labels."""
    sizes: dict[object, int] = {}
    for term, dims in zip(equation.replace(" ", "").partition("->")[0].split(","), inputs, strict=False):
        head, _, tail = term.partition("...")
        spread = range(len(dims) - len(head) - len(tail), 0, -1)
        for label, size in zip([*head, *spread, *tail], dims, strict=False):
            sizes[label] = max(size, sizes.get(label, 0))
    return math.prod(sizes.values())


def estimated_dims(value: Value | None, shapes: Mapping[Value, Shape], otherwise: Dims = ()) -> Dims:
    if value is None or value not in shapes:
        return otherwise
    return [(TYPICAL_AXIS if axis else 1) if size is None else size for axis, size in enumerate(shapes[value])]


def estimated_multiply_adds(node: Node, shapes: Mapping[Value, Shape]) -> int:
    """Without running. Where inference lost the shapes, the node counts as applied at TYPICAL_AXIS places."""
    if node.kind not in HEAVY:
        return 0
    inputs = [estimated_dims(value, shapes) for value in node.inputs]
    if node.input(0) in shapes and (node.output(0) in shapes or node.kind in RECURRENT):
        return multiply_adds(node, inputs, estimated_dims(node.output(0), shapes))
    return TYPICAL_AXIS * max(sum(math.prod(dims) for dims in inputs[1:]), TYPICAL_AXIS**2)
