"""A prediction that is rounded to an integer and then used as a size, as a speech synthesizer's durations are.

The smallest error can turn 3.4999 into 3.5001, and then the output has another shape. So every node that the prediction
depends on stays float32, heavy ops included.
"""

from collections.abc import Iterable, Iterator

from bf16conv.conversion.plan.flow import Flow, Vertex, reach
from bf16conv.conversion.plan.hazards.context import Context, Pin
from bf16conv.conversion.plan.plan import Reason
from bf16conv.ir.graph import Value, present
from bf16conv.ir.ops import CASTS, HEAVY, ROUNDERS, SHAPE_READERS, Reach, facts


def find(context: Context) -> Iterator[Pin]:
    flow = context.flow
    rounders = [v for v in flow.vertices if rounds_to_whole(v) and any(x in context.learned for x in v.operands())]
    if not rounders:
        return
    sizes = (node.input(index) for node in flow.model.graph.walk() for index in facts(node.kind).size_inputs)
    deciding = made_from(flow, present(sizes), through_heavy=False)
    for vertex in rounders:
        if vertex.outputs[0] in deciding:
            yield Pin(Reason.at("length", vertex.node), (), vertex.operands(), Reach.ALL)


def rounds_to_whole(vertex: Vertex) -> bool:
    if vertex.kind in CASTS:
        return bool((made := vertex.outputs[0]) and "int" in (made.type or ""))
    return vertex.kind in ROUNDERS


def made_from(flow: Flow, values: Iterable[Value], *, through_heavy: bool) -> dict[Value, None]:
    """The values, and those of any type that they are computed from. Reading only a tensor's shape does not count."""

    def inputs(value: Value) -> list[Value]:
        vertex = flow.maker.get(value)
        stops = not vertex or vertex.kind in SHAPE_READERS or (vertex.kind in HEAVY and not through_heavy)
        return [] if not vertex or stops else present(vertex.inputs)

    return reach(values, inputs)
