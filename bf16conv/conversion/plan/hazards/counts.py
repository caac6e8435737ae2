"""Floats that hold counts, positions or grid coordinates. In bfloat16, position 257 would become 256.

They come from a Range, from a Cast of an integer count, or from a stored grid. From there they are followed forward,
and kept in float32 for as long as they are still positions.
"""

from collections.abc import Iterator
from functools import cache

from bf16conv.conversion.plan.flow import Flow, Vertex, reach
from bf16conv.conversion.plan.hazards.context import Context, Pin
from bf16conv.conversion.plan.plan import Reason
from bf16conv.ir.contents import is_grid
from bf16conv.ir.graph import Value, present
from bf16conv.ir.ops import CASTS, COPIERS, COUNTING, HEAVY, KEEPING_POSITIONS, SCALINGS, SHAPE_READERS
from bf16conv.ir.origins import rearranged, source


def find(context: Context) -> Iterator[Pin]:
    flow = context.flow
    counted, grid = _counted_integers(flow), cache(is_grid)
    reasons: dict[Value, Reason] = {}
    for vertex in flow.vertices:
        if (vertex.kind == "Range" or (vertex.kind in CASTS and vertex.inputs[0] in counted)) and vertex.results():
            yield Pin(reason := Reason.at("count", vertex.node), [vertex])
            reasons |= dict.fromkeys(vertex.results(), reason)
        elif vertex.kind in {"Add", "Sub"}:
            for stored in filter(grid, present(map(rearranged, vertex.operands()))):
                reasons.setdefault(stored, Reason.at("grid", vertex.node))
    pending = list(reasons)
    while pending:
        value = pending.pop()
        yield Pin(reasons[value], values=[value])
        for vertex in flow.readers[value]:
            multiplied = vertex.kind in HEAVY and not (vertex.kind == "Gemm" and vertex.node.input(2) is value)
            if multiplied or value not in vertex.operands() or context.idioms.normalises(vertex.node):
                continue
            yield Pin(reasons[value], [vertex])
            if _stays_a_position(vertex, reasons):
                fresh = [made for made in vertex.results() if made not in reasons]
                reasons |= dict.fromkeys(fresh, reasons[value])
                pending += fresh


def _stays_a_position(vertex: Vertex, positions: dict[Value, Reason]) -> bool:
    if vertex.kind in SCALINGS:  # data scaled by a count, as in a mean, is no longer a position
        return all(v in positions or ((stored := source(v)) and stored.constant) for v in vertex.operands())
    return vertex.kind in KEEPING_POSITIONS


def _counted_integers(flow: Flow) -> dict[Value, None]:
    """The integers that derive from a size, an index or a Loop's iteration number."""

    def integers(vertex: Vertex) -> list[Value]:
        return [value for value in present(vertex.outputs) if "int" in (value.type or "")]

    def carries(vertex: Vertex, value: Value) -> bool:
        """Whether the value ends up in the vertex's result, and is not just its indices or its shape."""
        if vertex.kind in COPIERS - {"Concat", "Where", "Identity"}:
            return value is vertex.inputs[0]
        if vertex.kind.startswith("Scatter"):
            return value is not vertex.inputs[1]
        return vertex.kind not in SHAPE_READERS and vertex.kind != "ConstantOfShape"

    start = [value for vertex in flow.vertices if vertex.kind in COUNTING for value in integers(vertex)]
    start += [node.bodies["body"].inputs[0] for node in flow.model.graph.walk() if node.kind == "Loop"]
    return reach(
        start, lambda v: (made for vertex in flow.readers[v] if carries(vertex, v) for made in integers(vertex))
    )
