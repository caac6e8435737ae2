"""Inputs that an op needs unrounded: sizes, coordinates, angles, and scores that are ranked.

Most of them are declared by `exact` in the op's row in `ir/ops.py`.
"""

from collections.abc import Iterator
from dataclasses import replace
from math import inf

from bf16conv.conversion.plan.flow import Vertex
from bf16conv.conversion.plan.hazards.context import Context, Pin
from bf16conv.conversion.plan.plan import Reason
from bf16conv.ir.ops import CASTS, COMPARED, COMPARISONS, RANKED, SEARCHES, Exact, Reach, facts
from bf16conv.ir.origins import filled_with


def find(context: Context) -> Iterator[Pin]:
    for vertex in context.flow.vertices:
        if vertex.node.inserted and vertex.kind not in CASTS:
            yield Pin(Reason("earlier_conversion"), [vertex])
        elif exact := _exact_use(vertex):
            # Side inputs have a type of their own, so an op that has them can still be 16-bit.
            itself = [] if facts(vertex.kind).side_inputs else [vertex]
            yield Pin(Reason.at(exact.code, vertex.node), itself, map(vertex.node.input, exact.inputs), exact.reach)
    for search in context.flow.of_kind(*SEARCHES):
        inside = {node for body in search.node.bodies.values() for node in body.walk()}
        sharing = [v for v in context.flow.vertices if v.node in inside and v.node.get("past_present_share_buffer")]
        yield Pin(Reason.at("shared_cache", search.node), sharing)


def _exact_use(vertex: Vertex) -> Exact | None:
    node = vertex.node
    if vertex.kind in CASTS and vertex.operands() and (made := vertex.outputs[0]) and made.type and not made.is_real:
        return Exact((0,), "count_needed", Reach.UNLEARNED if made.type == "tensor(bool)" else Reach.TO_HEAVY)
    if vertex.kind == "MaxPool" and node.output(1):  # its Indices output ranks values, as an ArgMax does
        return RANKED
    if vertex.kind in COMPARISONS and (len(node.inputs) == 1 or {0, inf, -inf} & {*map(filled_with, node.inputs)}):
        # Rounding does not change a sign, so a test such as the x > 0 of a hand-written activation can read 16 bits.
        return replace(COMPARED, reach=Reach.UNLEARNED)
    return facts(vertex.kind).exact
