"""Splits a graph into steps, and says when each value can be dropped."""

from collections.abc import Callable
from dataclasses import dataclass, field

from bf16conv.execute.ort import Session
from bf16conv.model.graph import Graph, Node, Value, present

_STRETCH_NODES = 2000  # ONNX Runtime takes more than linear time to load longer graphs


@dataclass(eq=False)
class Stretch:
    """Nodes that run as one ONNX Runtime session, or a single node."""

    nodes: list[Node]
    inputs: list[Value] = field(default_factory=list)
    outputs: list[Value] = field(default_factory=list)
    expired: list[Value] = field(default_factory=list)
    session: Session | None = None
    refused: bool = False  # the runtime lacks a kernel, so its nodes run one by one


def schedule(graph: Graph, joins: Callable[[Node], bool], weight_budget: float) -> list[Stretch]:
    """Consecutive nodes that `joins` accepts share a stretch, until their weights pass the budget."""
    stretches: list[Stretch] = []
    is_open, weight = False, 0
    for node in graph.nodes:
        if node.kind == "Constant" and any(value.weight for value in present(node.outputs)):
            continue  # read where it is used, like an initializer
        needs = sum(4 * value.weight.size for value in present(node.inputs) if value.weight)
        joined = joins(node)
        if not (joined and is_open and weight + needs <= weight_budget and len(stretches[-1].nodes) < _STRETCH_NODES):
            stretches.append(Stretch([]))
            weight = 0
        stretches[-1].nodes.append(node)
        is_open, weight = joined, weight + needs
    own, live = set(graph.values()), set(graph.outputs)
    for stretch in reversed(stretches):
        made = dict.fromkeys(value for node in stretch.nodes for value in present(node.outputs))
        stretch.inputs = list(dict.fromkeys(v for node in stretch.nodes for v in node.reads() if v not in made))
        stretch.outputs = [value for value in made if value in live]
        stretch.expired = [value for value in (*stretch.inputs, *made) if value in own and value not in live]
        live.update(stretch.inputs)
    return stretches
