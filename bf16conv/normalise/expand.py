"""Replaces chosen nodes by their definitions in standard ops."""

from collections.abc import Callable, Collection

from bf16conv.model.graph import Model
from bf16conv.model.inference import infer_types
from bf16conv.model.ops import RECURRENT
from bf16conv.normalise.builder import Builder, replace_nodes
from bf16conv.normalise.fused import EXPANSION_OPSET, FUSED
from bf16conv.normalise.opset import raise_opset
from bf16conv.normalise.recurrent import expand_recurrent

EXPANSIONS: dict[str, Callable[[Builder], None]] = FUSED | dict.fromkeys(RECURRENT, expand_recurrent)


def expand(original: Model, ids: Collection[str]) -> Model:
    """A new model, at EXPANSION_OPSET or later. There must be no obstacle to that opset."""
    model = original.copy()
    domains = {node.domain for node in model.graph.walk() if node.id in ids}
    replace_nodes(model, EXPANSION_OPSET, lambda b: EXPANSIONS[b.node.kind](b) if b.node.id in ids else None)
    infer_types(model)
    for emptied in domains - {"", *(node.domain for node in model.graph.walk())}:
        del model.opsets[emptied]
    return raise_opset(model, max(model.opset, EXPANSION_OPSET))
