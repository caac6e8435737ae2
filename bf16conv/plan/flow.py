"""The model as one flat data-flow graph, in which the edge of a body is a step like any other."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from bf16conv.model.graph import Graph, Model, Node, Value, present
from bf16conv.model.ops import CASTS, CONTROL_FLOW, MOVERS, SHAPE_READERS
from bf16conv.model.ports import Port, Use, ports, used
from bf16conv.model.weights import Weight

_ONE_SOURCE = MOVERS - {"Concat", "Pad", "Trilu", "Where"}


@dataclass(eq=False, slots=True)
class Step:
    node: Node
    kind: str  # a port behaves as an Identity
    inputs: list[Value | None]
    outputs: list[Value | None]
    port: Port | None = None

    def use(self, index: int) -> Use:
        return self.port.uses[index] if self.port else (self.node, index)

    def operands(self) -> list[Value]:
        """The floating inputs whose values, not just shape or type, reach the outputs."""
        if self.kind in SHAPE_READERS:
            return []
        return [v for v in (self.inputs[:1] if self.kind == "CastLike" else self.inputs) if v and v.is_real]

    def results(self) -> list[Value]:
        return [value for value in self.outputs if value and value.is_real]


class Flow:
    def __init__(self, model: Model) -> None:
        self.model = model
        self.steps: list[Step] = []  # in running order; only a carried port reads a later value
        self._add(model.graph)
        self.maker = {value: step for step in self.steps for value in present(step.outputs)}
        self.readers: defaultdict[Value, list[Step]] = defaultdict(list)
        for step in self.steps:
            for value in dict.fromkeys(present(step.inputs)):
                self.readers[value].append(step)

    def _add(self, graph: Graph) -> None:
        for node in graph.nodes:
            crossing = ports(node) if node.kind in CONTROL_FLOW else []
            edges = [Step(node, "Identity", [*map(used, port.uses)], [*port.outputs], port) for port in crossing]
            self.steps += [step for step in edges if step.port and step.port.enters]
            for body in node.bodies.values():
                self._add(body)
            self.steps += [step for step in edges if step.port and not step.port.enters]
            if not crossing:
                self.steps.append(Step(node, node.kind, node.inputs, node.outputs))

    def downstream(self, start: Iterable[Value], passes: Callable[[Step, Value], bool]) -> dict[Value, None]:
        """`start`, and the floating values that they reach through the steps that pass them on."""
        return reach(start, lambda v: (r for s in self.readers[v] if passes(s, v) for r in s.results()))

    def upstream(self, start: Iterable[Value], passes: Callable[[Step], bool]) -> dict[Value, None]:
        return reach(start, lambda v: step.operands() if (step := self.maker.get(v)) and passes(step) else ())

    def consumers(self, value: Value | None) -> Iterator[Node]:
        """The nodes that read a value, behind any change of precision."""
        for alias in self.downstream(present([value]), lambda step, v: not step.port and _alias(step.node) is v):
            yield from (step.node for step in self.readers[alias] if not step.port and not _alias(step.node))


def reach(start: Iterable[Value], neighbours: Callable[[Value], Iterable[Value]]) -> dict[Value, None]:
    """An ordered set, so that nothing downstream depends on how objects hash."""
    found = dict.fromkeys(start)
    pending = list(found)
    while pending:
        for value in neighbours(pending.pop()):
            if value not in found:
                found[value] = None
                pending.append(value)
    return found


def _alias(node: Node) -> Value | None:
    """The input of a node that changes at most the precision."""
    if node.inserted and node.op == "Where":  # the end of a clamp
        return node.inputs[1]
    if node.kind in CASTS or node.kind == "Identity":
        before, after = node.inputs[0], node.outputs[0]
        return before if before and after and before.is_real and after.is_real else None
    return None


def source(value: Value | None) -> Value | None:
    """Where a value comes from, behind any change of precision, so that a converted model reads as its original."""
    for _ in range(8):  # bounded, or a long chain of Casts would cost quadratic time
        if not (value and value.producer and (before := _alias(value.producer))):
            break
        value = before
    return value


def made_by(value: Value | None, *kinds: str) -> Node | None:
    origin = source(value)
    return origin.producer if origin and origin.producer and origin.producer.kind in kinds else None


def scalar(value: Value | None) -> float | None:
    """The number, if the value is a constant that holds just one."""
    origin = source(value)
    if origin and (cast := made_by(origin, *CASTS)):
        origin = cast.inputs[0]
    weight = origin.constant if origin else None
    if (
        not origin
        or not weight
        or weight.size != 1
        or origin.type in {"tensor(string)", "tensor(complex64)", "tensor(complex128)"}
    ):
        return None
    return float(weight.array().reshape(()))


def rearranged(value: Value | None) -> Value | None:
    """The value that this one is a reshaped, repeated or partial copy of."""
    for _ in range(4):
        if not (mover := made_by(value, *_ONE_SOURCE)):
            break
        value = mover.inputs[0]
    return source(value)


def filled_with(value: Value | None) -> float | None:
    """The number, if every element of the value is known to be it."""
    origin = rearranged(value)
    if origin and (filler := made_by(origin, "ConstantOfShape")):
        return scalar(Value("", origin.type, weight=Weight(filler.get("value")))) if filler.get("value") else 0.0
    array = origin.small_constant() if origin and origin.is_real else None
    if array is not None and array.size and (array == array.flat[0]).all():
        return float(array.flat[0])
    return scalar(origin)
