"""What a hazard is told about the model, and the pins that it answers with."""

from collections.abc import Iterable
from functools import cached_property
from typing import NamedTuple

from bf16conv.config.targets import Target
from bf16conv.conversion.plan.flow import Flow, Vertex, reach
from bf16conv.conversion.plan.idioms import Idioms
from bf16conv.conversion.plan.plan import Reason
from bf16conv.ir.affine import affine
from bf16conv.ir.contents import looks_trained
from bf16conv.ir.graph import Value, present
from bf16conv.ir.ops import (
    BILINEAR,
    HEAVY,
    INTEGER_HEAVY,
    NOISE_SOURCES,
    SCALINGS,
    SHAPE_READERS,
    SPARSE_SEGMENT,
    Reach,
)
from bf16conv.ir.origins import made_by, rearranged, source
from bf16conv.ir.work import Estimate
from bf16conv.numerics.formats import Format

_SAMPLE_TYPES = {"tensor(uint8)", "tensor(int8)", "tensor(uint16)", "tensor(int16)"}


class Context:
    def __init__(self, flow: Flow, idioms: Idioms, format: Format, wide_outputs: list[Value], target: Target) -> None:
        self.target = target.at_worst
        self.wide_outputs = [value for value in wide_outputs if value.is_real and value.format is not format]
        self.flow, self.idioms, self.format = flow, idioms, format
        # `learned` holds the values that are computed from a heavy op's result. `data` holds those that depend on the
        # values of the inputs, and not only on their shapes or on constants.
        self.learned = flow.downstream((x for v in flow.of_kind(*HEAVY) for x in v.results()), _passes_values)
        sources = (value for vertex in flow.vertices if _makes_data(vertex) for value in vertex.results())
        inputs = (value for value in flow.model.graph.inputs if value.is_real)
        self.data = flow.downstream([*inputs, *sources], _passes_values)
        self._before_heavy = flow.upstream((x for v in flow.of_kind(*HEAVY) for x in v.operands()), lambda _: True)

    def feeds_heavy(self, vertex: Vertex) -> bool:
        """Whether it is a heavy op, or one comes somewhere after it."""
        return vertex.kind in HEAVY or any(value in self._before_heavy for value in vertex.results())

    @cached_property
    def untrained(self) -> dict[Vertex, None]:
        """The MatMuls, convolutions and Einsums with no trained weight, even behind a Transpose or the like."""
        products = self.flow.of_kind(*BILINEAR)
        fixed = [v for v in self.flow.vertices if v.kind not in SHAPE_READERS and self.data.keys().isdisjoint(v.inputs)]
        parts = {value: present(vertex.inputs) for vertex in fixed for value in present(vertex.outputs)}
        factors = reach((x for vertex in products for x in vertex.operands()[:2]), lambda x: parts.get(x, ()))
        trained = set(filter(looks_trained, factors))
        for value, inputs in parts.items():
            trained.update(() if trained.isdisjoint(inputs) else [value])
        return {vertex: None for vertex in products if trained.isdisjoint(vertex.inputs[:2])}

    @cached_property
    def estimate(self) -> Estimate:
        return Estimate(self.flow.model)

    def standardizes(self, vertex: Vertex) -> bool:
        """Whether it ends (x - mean) / deviation on an input, so that its result is ordinary whatever the mean."""
        data = [value for value in vertex.operands() if value in self.data]
        if vertex.kind not in SCALINGS or len(data) != 1 or data[0] in self.learned or not self.feeds_heavy(vertex):
            return False
        shift, step = made_by(rearranged(data[0]), "Sub", "Add"), affine(vertex.node)
        if not shift or all(value in self.data for value in shift.inputs):
            return False
        return bool(abs(step.scale).min() < 1) if step else vertex.kind == "Mul" or data[0] is vertex.inputs[0]

    def works_on_raw_values(self, vertex: Vertex) -> bool:
        """Whether it reads only inputs, positions and constants, and no activations from an earlier layer."""
        return all(value not in self.learned or value not in self.data for value in vertex.operands())


def _makes_data(vertex: Vertex) -> bool:
    """Whether its floats are data although no float input leads to them: embeddings, integer pixels or audio, and
    noise.

    Other floats that are made from integers are usually positions or counts.
    """
    first = source(vertex.inputs[0]) if vertex.inputs else None
    if vertex.node.op in {"Gather", "GatherBlockQuantized"} or vertex.kind in SPARSE_SEGMENT:
        is_chosen = not all(value.constant for value in present(vertex.inputs))  # constant indices only slice a weight
        return bool(is_chosen and first and first.constant and len(first.constant.proto.dims) > 1)
    return vertex.kind in NOISE_SOURCES or bool(first and first.type in _SAMPLE_TYPES)


def _passes_values(vertex: Vertex, value: Value) -> bool:
    return len(vertex.inputs) > 2 or value in vertex.operands()


class Pin(NamedTuple):
    reason: Reason
    vertices: Iterable[Vertex] = ()  # stay float32, and their constant inputs are not rounded
    values: Iterable[Value | None] = ()  # are neither stored in 16 bits nor made 16-bit inputs or outputs
    reach: Reach = Reach.NONE  # how far back the nodes that compute those values stay float32 too


def resolve(context: Context, pins: Iterable[Pin]) -> tuple[dict[Vertex, Reason], set[Value]]:
    """The vertices that stay float32, each with its first reason, and the values that are not rounded."""
    pinned, exact, walked = dict[Vertex, Reason](), set[Value](), set[tuple[Value, Reach]]()
    for pin in pins:
        vertices, pending = [*pin.vertices], [(value, pin.reach) for value in pin.values if value and value.is_real]
        while pending:
            value, reach = entry = pending.pop()
            if entry in walked or (reach is Reach.UNLEARNED and value in context.learned):
                continue
            walked.add(entry)
            vertex = None if reach is Reach.NONE else context.flow.maker.get(value)
            if vertex and vertex.kind in HEAVY:
                if reach is Reach.WITH_HEAVY:
                    reach = Reach.TO_HEAVY
                elif not (reach is Reach.ALL or (reach is Reach.THROUGH_HEAVY and context.works_on_raw_values(vertex))):
                    continue
            exact.add(value)
            if vertex and vertex.kind not in INTEGER_HEAVY:
                vertices.append(vertex)
                if reach is Reach.ALL or not context.idioms.normalises(vertex.node):
                    pending += ((operand, reach) for operand in vertex.operands())
        for vertex in vertices:
            pinned.setdefault(vertex, pin.reason)
    return pinned, exact.union(value for vertex in pinned for value in vertex.operands() if value.constant)
