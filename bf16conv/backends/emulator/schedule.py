"""Splits a graph into segments, and says when each value can be dropped."""

from collections.abc import Callable
from dataclasses import dataclass, field

from bf16conv.backends.emulator.fragment import Fragment
from bf16conv.ir.graph import Graph, Node, Value, present

_SEGMENT_NODES = 2000  # ONNX Runtime takes more than linear time to load longer graphs


@dataclass(eq=False)
class Segment:
    """Nodes that run as one ONNX Runtime session, or a single node."""

    nodes: list[Node]
    inputs: list[Value] = field(default_factory=list)
    outputs: list[Value] = field(default_factory=list)
    expired: list[Value] = field(default_factory=list)
    session: Fragment | None = None
    refused: bool = False  # the runtime lacks a kernel, so its nodes run one by one


def schedule(graph: Graph, joins: Callable[[Node], bool], weight_budget: float) -> list[Segment]:
    """Consecutive nodes that `joins` accepts share a segment, until their weights pass the budget."""
    segments: list[Segment] = []
    is_open, weight = False, 0
    for node in graph.nodes:
        if node.kind == "Constant" and any(value.weight for value in present(node.outputs)):
            continue  # read where it is used, like an initializer
        needs = sum(4 * value.weight.size for value in present(node.inputs) if value.weight)
        joined = joins(node)
        if not (joined and is_open and weight + needs <= weight_budget and len(segments[-1].nodes) < _SEGMENT_NODES):
            segments.append(Segment([]))
            weight = 0
        segments[-1].nodes.append(node)
        is_open, weight = joined, weight + needs
    own, live = set(graph.values()), set(graph.outputs)
    for segment in reversed(segments):
        made = dict.fromkeys(value for node in segment.nodes for value in present(node.outputs))
        segment.inputs = list(dict.fromkeys(v for node in segment.nodes for v in node.reads() if v not in made))
        segment.outputs = [value for value in made if value in live]
        segment.expired = [value for value in (*segment.inputs, *made) if value in own and value not in live]
        live.update(segment.inputs)
    return segments
