"""Ops that magnify errors in values near zero, such as a Log, a Sqrt or the divisor of a Div.

A small value is harmless in itself, but an earlier node may have damaged it: for p = 0.999, 1 - p is 0 in bfloat16, and
its Log is -inf. So the input of each such op, here called a reader, is traced back to the nodes that could do that.
"""

from collections.abc import Iterator

from bf16conv.conversion.plan.flow import Vertex
from bf16conv.conversion.plan.hazards.cancellation import is_one, subtracts
from bf16conv.conversion.plan.hazards.context import Context, Pin
from bf16conv.conversion.plan.idioms import squared
from bf16conv.conversion.plan.plan import Reason
from bf16conv.ir.contents import extremes
from bf16conv.ir.graph import Value
from bf16conv.ir.ops import FADING, HEAVY, KEEPING_SIZE, LINEAR, MAGNITUDES, SUMS, Reach, facts
from bf16conv.ir.origins import constant_of, rearranged, scalar


def find(context: Context) -> Iterator[Pin]:
    """Pins each vertex that would damage a small value, and the path from it to the reader."""
    readers, signal = _readers(context), _signal(context)
    fragile: dict[Value, Reason] = {}
    for vertex in context.flow.vertices:
        reader = next((readers[value] for value in vertex.results() if value in readers), None)
        if reader and (loss := _loss(context, vertex, reader, signal)):
            yield loss
            fragile |= dict.fromkeys(vertex.results(), loss.reason)
        carried = vertex.operands() if reader and _keeps_small(context, vertex) else _magnified(context, vertex)
        if reason := next((fragile[value] for value in carried if value in fragile), None):
            yield Pin(reason, [vertex])
            fragile |= dict.fromkeys(vertex.results() if reader else (), reason)


def _readers(context: Context) -> dict[Value, Vertex]:
    """Maps each value whose small elements reach a magnifying op to that op."""
    found: dict[Value, Vertex] = {}
    for vertex in reversed(context.flow.vertices):
        later = [found[value] for value in vertex.results() if value in found and _keeps_small(context, vertex)]
        for reader, values in ((vertex, _magnified(context, vertex)), *((r, vertex.operands()) for r in later[:1])):
            found |= {value: reader for value in values if value not in found or facts(reader.kind).levels_loudness}
    return found


def _magnified(context: Context, vertex: Vertex) -> list[Value]:
    """The inputs that the vertex magnifies near zero.

    Ops within an idiom do not count: a norm's divisor, for one, is never small beside what it divides. A Pow counts
    only if its exponent may be below 1.
    """
    node, steep = vertex.node, facts(vertex.kind).steep_inputs
    if not steep or context.idioms.of(node) or (vertex.kind == "Pow" and (scalar(node.inputs[1]) or 0) >= 1):
        return []
    return [value for value in map(node.input, steep) if value and value.is_real]


def _keeps_small(context: Context, vertex: Vertex) -> bool:
    """Whether a small operand can give a small result, so that the search must go on through this vertex."""
    if vertex.kind in HEAVY:  # such as a bank of mel filters
        return vertex in context.untrained and not context.data.keys() >= {*vertex.operands()}
    keeps = vertex.kind in KEEPING_SIZE or vertex.kind in {"Sqrt", "Pow"}
    return keeps and not squared(vertex.node) and not context.idioms.normalises(vertex.node)


def _loss(context: Context, vertex: Vertex, reader: Vertex, signal: set[Value]) -> Pin | None:
    """A pin if 16 bits in this vertex would damage the small values that reach `reader`."""
    node, operands, format = vertex.node, vertex.operands(), context.format
    levels, is_magnitude = facts(reader.kind).levels_loudness, vertex.kind in MAGNITUDES or squared(node)
    # A small difference depends on the low bits of its operands. So does log(1 + x) for a small x.
    if vertex.kind in SUMS and (subtracts(node) or (levels and any(map(is_one, operands)))):
        return Pin(Reason.at("cancellation_before", reader.node), [vertex], operands, Reach.TO_HEAVY)
    # In a Fourier transform or the like, the rounding noise of strong frequency bins swamps the weak ones.
    bins = operands if is_magnitude else vertex.results() * (reader.kind == "Atan" and vertex in context.untrained)
    if levels and (bins := [value for value in bins if value in signal and value in context.learned]):
        return Pin(Reason.at("log_spectrum" if is_magnitude else "phase", reader.node), [vertex], bins, Reach.ALL)
    if format.has_full_range:
        return None
    for value, stored in ((value, rearranged(value)) for value in operands):
        if stored and stored.is_real and (weight := constant_of(stored)) and 0 < extremes(weight)[0] < format.smallest:
            return Pin(Reason("tiny_constant", "", stored.name, (format.name,)), [vertex], [value], Reach.UNLEARNED)
    if vertex.kind in FADING or (is_magnitude and vertex.kind != "Abs"):
        return Pin(Reason.at("vanishing", reader.node, format.name), [vertex], operands)
    return None


def _signal(context: Context) -> set[Value]:
    """The inputs, and all that is computed linearly from them, such as frames, windowed frames and their spectrum."""
    found = context.data.keys() - context.learned.keys()
    for vertex in context.flow.vertices:
        data = [value for value in vertex.operands() if value in context.data]
        if found.issuperset(data) and (len(data) == 1 if vertex.kind in HEAVY else vertex.kind in LINEAR):
            found.update(vertex.results() if data and not squared(vertex.node) else ())
    return found
