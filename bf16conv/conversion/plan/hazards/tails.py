"""The last light ops before a float32 output.

They start at a Sigmoid, a Softmax or the like, or at a scale or a shift by a constant. Their results are cast to
float32 at once, so 16 bits would save almost nothing. But rounding would make scores near 1 equal, and would erase
small changes on top of a large offset.
"""

from collections.abc import Iterator

from bf16conv.conversion.plan.flow import Vertex
from bf16conv.conversion.plan.hazards.context import Context, Pin
from bf16conv.conversion.plan.plan import Reason
from bf16conv.ir.graph import Value
from bf16conv.ir.ops import AFFINE, COPIERS, SQUASHING
from bf16conv.ir.origins import rearranged
from bf16conv.ir.work import cost

_SHORT = 8  # up to so many computing nodes always stay float32, with no estimate of their cost


def find(context: Context) -> Iterator[Pin]:
    flow = context.flow
    for_outputs = flow.upstream(context.wide_outputs, lambda vertex: not context.feeds_heavy(vertex))
    makers = filter(None, (flow.maker.get(value) for value in for_outputs if value in context.learned))
    last = {vertex: None for vertex in makers if not context.feeds_heavy(vertex)}
    made = [value for vertex in last if _squashes_or_rescales(context, vertex) for value in vertex.results()]
    tail = flow.downstream(made, lambda vertex, _: vertex in last)
    if _is_real_work(context, [value for value in tail if flow.maker[value].kind not in COPIERS]):
        # Then only the very last op is kept.
        ends = flow.upstream(context.wide_outputs, lambda vertex: vertex.kind in COPIERS)
        tail = flow.downstream(filter(ends.__contains__, made), lambda vertex, _: vertex in last)
    yield Pin(Reason("before_output"), [flow.maker[value] for value in tail])


def _squashes_or_rescales(context: Context, vertex: Vertex) -> bool:
    if "GELU" in context.idioms.of(vertex.node):
        return False
    if vertex.kind in AFFINE:
        return any((origin := rearranged(value)) and origin.constant for value in vertex.operands())
    return vertex.kind in SQUASHING


def _is_real_work(context: Context, computed: list[Value]) -> bool:
    """Whether computing these values is estimated to take longer than all the model's multiply-adds."""
    if len(computed) <= _SHORT:
        return False
    products = context.estimate.multiply_adds(context.flow.model.graph.walk())
    return cost(passed=context.estimate.elements(computed)) > cost(multiply_adds=products)
