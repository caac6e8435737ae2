"""Cuts a model off before the nodes that cannot be computed, so that all the rest can still be checked."""

from collections.abc import Collection
from dataclasses import replace

from bf16conv.ir.graph import Model, Node, Value, present


def cut_before(model: Model, unknown: Collection[Node]) -> Model:
    """Leaves out these nodes and all that depend on them. What those read from the rest becomes an output.

    Such an output is named for its reader, since a conversion keeps the nodes' ids and may rename their tensors.
    """
    graph, lost, kept, ends = model.graph, set[Value](), list[Node](), list[Node]()
    varying = set(graph.inputs)
    for node in graph.nodes:
        reads = node.reads()
        if node not in unknown and lost.isdisjoint(reads):
            kept.append(node)
            varying.update(() if varying.isdisjoint(reads) else present(node.outputs))
            continue
        lost.update(present(node.outputs))
        for index, value in enumerate(reads):
            if value.producer and value.type and value in varying:
                name = f"input {index} of {node.id}"
                ends.append(Node(name, "Identity", "", model.opset or 17, [value], [Value(name, value.type)]))
    outputs = [*(value for value in graph.outputs if value not in lost), *present(end.outputs[0] for end in ends)]
    return replace(model, graph=replace(graph, nodes=[*kept, *ends], outputs=outputs)) if outputs else model
