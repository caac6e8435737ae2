"""Paths of light ops from an input to an output, along which the network's prediction is added in.

They stay float32 in two cases:

- A large offset, here called a level. In `last_price + predicted_change` the price may be 5,000 and the change 1.
  bfloat16 has steps of 32 there, so rounding the sum would lose the prediction.
- State. The output has the shape of an input, so the caller may feed it back. The rounding error would then add up from
  one call to the next.

A key-value cache is neither, since it is only copied and appended to.
"""

from collections.abc import Callable, Iterable, Iterator

from bf16conv.conversion.plan.flow import Flow, Vertex
from bf16conv.conversion.plan.hazards.context import Context, Pin
from bf16conv.conversion.plan.hazards.masks import Masks
from bf16conv.conversion.plan.plan import Reason
from bf16conv.ir.graph import Value
from bf16conv.ir.ops import COPIERS, HEAVY, KEEPING_A_LEVEL, SCATTERS, SUMS, Reach
from bf16conv.ir.state import alike

Passes = Callable[[Vertex, Value], bool]


def find(context: Context, masks: Masks) -> Iterator[Pin]:
    graph = context.flow.model.graph
    inputs = [value for value in graph.inputs if value.is_real and not value.overridable and value not in masks.inputs]
    outputs = [value for value in graph.outputs if value in context.learned]
    if outputs and len(graph.inputs) > 1:
        yield from _state(context, inputs, outputs)
    if outputs:
        yield from _levels(context, inputs, outputs)


def _state(context: Context, inputs: list[Value], outputs: list[Value]) -> Iterator[Pin]:
    """Pins each path from an input to an output of the same shape, if it does any arithmetic on the way."""

    def passes(vertex: Vertex, value: Value) -> bool:
        return _is_light_for(vertex, value) and not context.idioms.normalises(vertex.node)

    coming = [value for value in inputs if any(alike(value, o) for o in outputs)]
    going = [value for value in outputs if any(alike(value, other) for other in coming)]
    path = _path(context.flow, coming, going, passes)
    for update in (vertex for vertex in path if not _only_moves(vertex)):
        reason = Reason.at("state", update.node)
        yield from _pin_around(context.flow, update, path, reason)
        yield Pin(reason, (), update.operands(), Reach.TO_HEAVY)  # a gate of 0.999 must not become 1


def _levels(context: Context, inputs: list[Value], outputs: list[Value]) -> Iterator[Pin]:
    """Pins each path from an input to an output on which a learned value is added.

    Such a model often subtracts the offset from its input first, as in x - mean(x). `takings` are those subtractions,
    which stay float32 too.
    """
    flow, learned = context.flow, context.learned
    sums = (v for v in flow.of_kind("Add", "Sub") if context.data.keys() >= {*v.operands()} and context.feeds_heavy(v))
    takings = [v for v in sums if v.inputs[0] not in learned and (v.kind == "Sub" or v.inputs[1] not in learned)]
    # The offset may itself come from a heavy op, such as a Conv that computes a moving average of the input.
    taken = flow.upstream((value for vertex in takings for value in vertex.operands()[1:]), _only_moves)
    measured = [x for x in taken if (v := flow.maker.get(x)) and v.kind in HEAVY and context.works_on_raw_values(v)]

    def passes(vertex: Vertex, value: Value) -> bool:
        if not _is_light_for(vertex, value) or (value in learned and context.idioms.normalises(vertex.node)):
            return False
        if not any(made in learned for made in vertex.results()):
            return True
        return vertex.kind in KEEPING_A_LEVEL if value in learned else _adds(vertex)

    path = _path(context.flow, [*inputs, *measured], outputs, passes)
    for vertex in (v for v in path if _adds(v) and any(made in learned for made in v.results())):
        reason = Reason.at("level", vertex.node)
        yield from _pin_around(context.flow, vertex, path, reason)
        on_path = [value for value in measured if not path.keys().isdisjoint(flow.readers[value])]
        yield Pin(reason, (), on_path, Reach.THROUGH_HEAVY)
        while takings:
            yield Pin(reason, [taking := takings.pop()], taking.operands(), Reach.UNLEARNED)


def _is_light_for(vertex: Vertex, value: Value) -> bool:
    """Whether the vertex passes the value on without multiplying it by a matrix, as a Gemm does with its bias."""
    if vertex.kind == "Gemm":
        return value is vertex.node.input(2)
    return vertex.kind not in HEAVY and value in vertex.operands()


def _adds(vertex: Vertex) -> bool:
    return vertex.kind in SUMS or vertex.kind == "Gemm"


def _only_moves(vertex: Vertex) -> bool:
    return vertex.kind in COPIERS or vertex.kind in SCATTERS


def _path(flow: Flow, start: Iterable[Value], end: list[Value], passes: Passes) -> dict[Vertex, bool]:
    """The vertices on any path from `start` to `end`. Each maps to False until `_pin_around` has pinned it."""
    reached = flow.downstream(start, passes)
    found: dict[Vertex, bool] = {}
    pending = [value for value in end if value in reached]
    while pending:
        if not (vertex := flow.maker.get(pending.pop())) or vertex in found:
            continue
        if passed := [value for value in vertex.operands() if value in reached and passes(vertex, value)]:
            found[vertex] = False
            pending += passed
    return found


def _pin_around(flow: Flow, first: Vertex, path: dict[Vertex, bool], reason: Reason) -> Iterator[Pin]:
    """Pins every vertex of `path` that is connected to `first`."""
    pending = [first]
    while pending:
        if path.get(vertex := pending.pop(), True):
            continue
        path[vertex] = True
        yield Pin(reason, [vertex], flow.interface.intersection((*vertex.operands(), *vertex.results())))
        pending += (flow.maker[value] for value in vertex.operands() if value in flow.maker)
        pending += (reader for value in vertex.results() for reader in flow.readers[value])
