"""The model as one flat data-flow graph, so that an analysis crosses subgraphs with no code of its own.

Each place where a value enters or leaves the body of an If, Loop or Scan is a port, and acts as an Identity.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from bf16conv.ir.graph import Graph, Model, Node, Value, present
from bf16conv.ir.ops import CONTROL_FLOW, SHAPE_READERS
from bf16conv.ir.origins import recast_input
from bf16conv.ir.ports import Port, Use, ports, used


@dataclass(eq=False, slots=True)
class Vertex:
    """A node, or one port of an If, Loop or Scan."""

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
        self.vertices: list[Vertex] = []  # in running order; only a carried port reads a later value
        self._add(model.graph)
        self.maker = {value: vertex for vertex in self.vertices for value in present(vertex.outputs)}
        self.interface = {*model.graph.inputs, *model.graph.outputs}
        self._kinds = {vertex.kind for vertex in self.vertices}
        self.readers: defaultdict[Value, list[Vertex]] = defaultdict(list)
        for vertex in self.vertices:
            for value in dict.fromkeys(present(vertex.inputs)):
                self.readers[value].append(vertex)

    def _add(self, graph: Graph) -> None:
        for node in graph.nodes:
            crossing = ports(node) if node.kind in CONTROL_FLOW else []
            edges = [Vertex(node, "Identity", [*map(used, port.uses)], [*port.outputs], port) for port in crossing]
            self.vertices += [vertex for vertex in edges if vertex.port and vertex.port.enters]
            for body in node.bodies.values():
                self._add(body)
            self.vertices += [vertex for vertex in edges if vertex.port and not vertex.port.enters]
            if not crossing:
                self.vertices.append(Vertex(node, node.kind, node.inputs, node.outputs))

    def of_kind(self, *kinds: str) -> list[Vertex]:
        """In running order."""
        if self._kinds.isdisjoint(kinds):
            return []
        return [vertex for vertex in self.vertices if vertex.kind in kinds]

    def downstream(self, start: Iterable[Value], passes: Callable[[Vertex, Value], bool]) -> dict[Value, None]:
        """`start`, and the floating values that they reach through the vertices that pass them on."""
        return reach(start, lambda v: (r for s in self.readers[v] if passes(s, v) for r in s.results()))

    def upstream(self, start: Iterable[Value], passes: Callable[[Vertex], bool]) -> dict[Value, None]:
        return reach(start, lambda v: vertex.operands() if (vertex := self.maker.get(v)) and passes(vertex) else ())

    def consumers(self, value: Value | None) -> Iterator[Node]:
        """The nodes that read a value, directly or through Casts that change only its precision."""
        for alias in self.downstream(
            present([value]), lambda vertex, v: not vertex.port and recast_input(vertex.node) is v
        ):
            yield from (
                vertex.node for vertex in self.readers[alias] if not vertex.port and not recast_input(vertex.node)
            )


def reach(start: Iterable[Value], neighbours: Callable[[Value], Iterable[Value]]) -> dict[Value, None]:
    """`start` and all that is reachable from it. A dict keeps the order, so that no result depends on hashing."""
    found = dict.fromkeys(start)
    pending = list(found)
    while pending:
        for value in neighbours(pending.pop()):
            if value not in found:
                found[value] = None
                pending.append(value)
    return found
