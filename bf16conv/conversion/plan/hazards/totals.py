"""Running totals in a Loop, a Scan or a scatter. In bfloat16, one stops growing at 256 times its increment."""

from collections.abc import Iterator

from bf16conv.conversion.plan.flow import Vertex
from bf16conv.conversion.plan.hazards.context import Context, Pin
from bf16conv.conversion.plan.plan import Reason
from bf16conv.ir.graph import Node, Value
from bf16conv.ir.ops import ACCUMULATING, HEAVY, MOVERS, RECURRENT, SCATTERS, Reach


def find(context: Context) -> Iterator[Pin]:
    carried: dict[Node, list[Vertex]] = {}
    for vertex in context.flow.vertices:
        if vertex.port and vertex.port.carried and vertex.results():
            carried.setdefault(vertex.node, []).append(vertex)
        elif vertex.kind in SCATTERS and vertex.node.get("reduction") in {"add", "mul", "mean"}:
            yield Pin(Reason.at("running_total", vertex.node), [vertex])  # runtimes add in the tensor's own type
    for loop, ports in carried.items():
        if RECURRENT.intersection(loop.origin_ops):
            yield Pin(Reason.at("loop_state", loop), (), [v for port in ports for v in port.outputs], Reach.TO_HEAVY)
        else:
            yield from _totals(context, loop, ports)


def _totals(context: Context, loop: Node, ports: list[Vertex]) -> Iterator[Pin]:
    """Pins the paths from one iteration to the next on which something accumulates.

    State that is only copied or appended to, as a cache is, may be 16-bit.
    """
    flow, reason = context.flow, Reason.at("loop_total", loop)
    inside = {loop, *loop.bodies["body"].walk()}

    def light(vertex: Vertex) -> bool:
        return vertex.node in inside and vertex.kind not in HEAVY

    def adds(vertex: Vertex, value: Value) -> bool:
        return light(vertex) or (vertex.kind == "Gemm" and vertex.node.input(2) is value)

    forward = flow.downstream((v for port in ports for v in port.results()), adds)
    backward = flow.upstream(
        (v for port in ports for v in port.inputs[1:] if v), lambda s: not forward.keys().isdisjoint(s.results())
    )
    on_cycle = {value for value in forward if value in backward and value in flow.maker}
    sums = [value for value in forward if value in on_cycle and flow.maker[value].kind in ACCUMULATING]

    def cycles(vertex: Vertex) -> bool:
        return not on_cycle.isdisjoint(vertex.results())

    for value in (*flow.downstream(sums, lambda vertex, _: cycles(vertex)), *flow.upstream(sums, cycles)):
        if value in on_cycle:
            yield Pin(reason, [vertex := flow.maker[value]], vertex.results())
            if vertex.port or vertex.kind in MOVERS:
                yield Pin(reason, (), vertex.inputs[:1], Reach.UNLEARNED)
