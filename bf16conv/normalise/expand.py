"""Replaces chosen nodes by their definitions in standard ops."""

from collections.abc import Callable, Collection

from bf16conv.model.graph import Model, Node
from bf16conv.model.inference import infer_types
from bf16conv.model.ops import RECURRENT
from bf16conv.normalise.builder import Builder, replace_nodes
from bf16conv.normalise.fused import EXPANSION_OPSET, FUSED
from bf16conv.normalise.opset import raise_opset
from bf16conv.normalise.recurrent import expand_recurrent

EXPANSIONS: dict[str, Callable[[Builder], None]] = FUSED | dict.fromkeys(RECURRENT, expand_recurrent)


def expand(model: Model, nodes: Collection[Node]) -> None:
    """Changes the model, and raises it to EXPANSION_OPSET, to which there must be no obstacle."""
    replace_nodes(model, EXPANSION_OPSET, lambda b: EXPANSIONS[b.node.kind](b) if b.node in nodes else None)
    infer_types(model)
    raise_opset(model, max(model.opset, EXPANSION_OPSET))
    for emptied in {node.domain for node in nodes} - {"", *(node.domain for node in model.graph.walk())}:
        del model.opsets[emptied]
