"""Quantized computations. Runtimes fuse QuantizeLinear, DequantizeLinear and an op into one kernel.

A Cast between them would stop that, so they share one type. That is 16-bit only if the target still fuses them then.
"""

from collections.abc import Iterator

import numpy as np

from bf16conv.conversion.plan.flow import Flow, Vertex
from bf16conv.conversion.plan.hazards.context import Context, Pin
from bf16conv.conversion.plan.plan import Reason
from bf16conv.ir.graph import Node, Value, present
from bf16conv.ir.ops import DEQUANTIZERS, INTEGER_HEAVY, MOVERS, QUANTIZERS, Reach
from bf16conv.ir.origins import rearranged, source
from bf16conv.numerics.formats import Format

_SPARE = 16  # this far below the smallest normal value, a scale has lost four bits


def find(context: Context) -> Iterator[Pin]:
    flow = context.flow
    free = {vertex for group in fused_groups(flow) if _may_narrow(context, group) for vertex in group}
    origin: dict[Value, Node] = {}
    for vertex in (vertex for vertex in flow.vertices if vertex not in free):
        if not vertex.port and _is_quantized(vertex.node):
            reason = Reason.at("quantized", vertex.node)
            yield Pin(reason, [vertex], vertex.inputs, Reach.UNLEARNED)
            if vertex.kind in QUANTIZERS:
                yield Pin(reason, (), vertex.inputs[:1], Reach.TO_HEAVY)
            elif vertex.kind in DEQUANTIZERS or vertex.kind == "DynamicQuantizeLinear":
                origin |= dict.fromkeys(vertex.results(), vertex.node)
        elif origin and (quantizer := next((origin[value] for value in vertex.operands() if value in origin), None)):
            yield Pin(Reason.at("quantized", quantizer), [vertex])
            if vertex.kind in MOVERS or (quantizer.op == "DynamicQuantizeLinear" and vertex.kind == "Mul"):
                origin |= dict.fromkeys(vertex.results(), quantizer)


def fused_groups(flow: Flow) -> list[list[Vertex]]:
    """Joins each DequantizeLinear with its QuantizeLinear and with the ops that read it."""
    groups: dict[Vertex, list[Vertex]] = {}
    for first in flow.of_kind(*DEQUANTIZERS):
        values = flow.downstream(first.results(), lambda vertex, _: vertex.kind in MOVERS)
        members = [reader for value in values for reader in flow.readers[value] if value in reader.operands()]
        makers = (flow.maker.get(value) for value in present(first.inputs[:1]))
        members += (maker for maker in makers if maker and maker.kind in QUANTIZERS)
        joined = {id(group): group for vertex in (first, *members) if (group := groups.setdefault(vertex, [vertex]))}
        largest, *others = sorted(joined.values(), key=len, reverse=True)
        for group in others:
            largest += group
            groups |= dict.fromkeys(group, largest)
    return list({id(group): group for group in groups.values()}.values())


def _may_narrow(context: Context, group: list[Vertex]) -> bool:
    ends = [vertex for vertex in group if vertex.kind in QUANTIZERS | DEQUANTIZERS]
    is_stored = all(v.kind in DEQUANTIZERS and (held := rearranged(v.inputs[0])) and held.weight for v in ends)
    if ("weights" if is_stored else "activations") not in context.target.narrows_quantized:
        return False
    # Any other reader of the integers would still take them to be in steps of the exact scale.
    integers = [value for vertex in ends if vertex.kind in QUANTIZERS for value in present(vertex.outputs)]
    if any(v in context.flow.interface or not {*ends}.issuperset(context.flow.readers[v]) for v in integers):
        return False
    return not any(_loses_its_scale(vertex, context.format) for vertex in ends)


def _loses_its_scale(vertex: Vertex, format: Format) -> bool:
    """A quantizer divides by its scale, so each one counts. A dequantizer's must only not become zero."""
    scale = source(vertex.inputs[1])
    if format.has_full_range or not (scale and scale.weight):
        return False
    least = format.smallest / (_SPARE if vertex.kind in QUANTIZERS else 2 ** (format.significant_bits - 1))
    return any(((np.abs(chunk) < least) & (chunk != 0)).any() for chunk in scale.weight.real_chunks())


def _is_quantized(node: Node) -> bool:
    """Whether it computes with integers. An op that only holds its weights as blocks of few bits does not."""
    op = node.op.replace("BlockQuantized", "")
    return node.kind in INTEGER_HEAVY or "uantize" in op or op.startswith("QLinear")
