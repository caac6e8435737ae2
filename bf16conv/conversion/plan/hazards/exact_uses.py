"""Inputs that an op needs unrounded: sizes, coordinates, angles, scores that are ranked, and quantized values.

Most of them are declared by `exact` in the op's row in `ir/ops.py`.
"""

from collections.abc import Iterator
from dataclasses import replace
from math import inf

from bf16conv.conversion.plan.flow import Flow, Vertex
from bf16conv.conversion.plan.hazards.context import Context, Pin
from bf16conv.conversion.plan.plan import Reason
from bf16conv.ir.graph import Node
from bf16conv.ir.ops import CASTS, COMPARED, COMPARISONS, INTEGER_HEAVY, MOVERS, RANKED, Exact, Reach, facts
from bf16conv.ir.origins import filled_with

_QUANTIZED = "quantized"


def find(context: Context) -> Iterator[Pin]:
    for vertex in context.flow.vertices:
        if vertex.node.inserted and vertex.kind not in CASTS:
            yield Pin(Reason("earlier_conversion"), [vertex])
        elif exact := _exact_use(vertex):
            # Side inputs have a type of their own, so an op that has them can still be 16-bit.
            itself = [] if facts(vertex.kind).side_inputs else [vertex]
            yield Pin(Reason.at(exact.code, vertex.node), itself, map(vertex.node.input, exact.inputs), exact.reach)
    yield from _quantized_regions(context.flow)


def _exact_use(vertex: Vertex) -> Exact | None:
    node = vertex.node
    if vertex.kind in CASTS and vertex.operands() and (made := vertex.outputs[0]) and made.type and not made.is_real:
        return Exact((0,), "count_needed", Reach.UNLEARNED if made.type == "tensor(bool)" else Reach.TO_HEAVY)
    if vertex.kind == "MaxPool" and node.output(1):  # its Indices output ranks values, as an ArgMax does
        return RANKED
    if vertex.kind in COMPARISONS and (len(node.inputs) == 1 or {0, inf, -inf} & {*map(filled_with, node.inputs)}):
        # Rounding does not change a sign, so a test such as the x > 0 of a hand-written activation can read 16 bits.
        return replace(COMPARED, reach=Reach.UNLEARNED)
    if _is_quantized(node) and not vertex.port:
        return Exact(tuple(range(len(vertex.inputs))), _QUANTIZED, Reach.UNLEARNED)
    return facts(vertex.kind).exact


def _is_quantized(node: Node) -> bool:
    """Whether it computes with integers. An op that only holds its weights as blocks of few bits does not."""
    op = node.op.replace("BlockQuantized", "")
    return node.kind in INTEGER_HEAVY or "uantize" in op or op.startswith("QLinear")


def _quantized_regions(flow: Flow) -> Iterator[Pin]:
    """Runtimes fuse DequantizeLinear, op, QuantizeLinear into one integer kernel; a Cast in between stops that."""
    for vertex in flow.of_kind("QuantizeLinear", "com.microsoft::QuantizeLinear"):
        yield Pin(Reason.at(_QUANTIZED, vertex.node), (), vertex.inputs[:1], Reach.TO_HEAVY)
    quantizers = flow.of_kind("DequantizeLinear", "com.microsoft::DequantizeLinear", "DynamicQuantizeLinear")
    origin = {value: vertex.node for vertex in quantizers for value in vertex.results()}
    for vertex in flow.vertices if origin else ():
        if quantizer := next((origin[value] for value in vertex.operands() if value in origin), None):
            yield Pin(Reason.at(_QUANTIZED, quantizer), [vertex])
            scales = quantizer.op == "DynamicQuantizeLinear" and vertex.kind == "Mul"
            if vertex.kind in MOVERS or scales:
                origin |= dict.fromkeys(vertex.results(), quantizer)
