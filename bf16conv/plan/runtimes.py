"""Says, from the target tables, on which runtimes a model should load."""

from collections.abc import Iterator
from typing import NamedTuple

from bf16conv.model.graph import Model
from bf16conv.model.signatures import standard_signature
from bf16conv.normalise.fused import FUSED
from bf16conv.numerics import Format
from bf16conv.plan.legality import kernel_types
from bf16conv.rulebook.targets import Target


class Stop(NamedTuple):
    what: str
    target_helps: bool  # converting for this runtime would avoid it


def what_stops(model: Model, opset_before: int, target: Target, format: Format) -> Stop | None:
    """What the runtime lacks, or None if the model should load. A lack that no conversion mends comes first."""
    return min(_stops(model, opset_before, target, format), key=lambda stop: stop.target_helps, default=None)


def _stops(model: Model, opset_before: int, target: Target, format: Format) -> Iterator[Stop]:
    if model.opset > target.max_opset:
        yield Stop(f"opset {model.opset}", opset_before <= target.max_opset)
    seen = set()
    for node in model.graph.walk():
        key = (node.kind, *(value and value.type for value in (*node.inputs, *node.outputs)))
        if node.kind == "Constant" or key in seen:
            continue
        seen.add(key)
        signature = model.signature(node)
        types = kernel_types(node, signature, format) if signature else {}
        since, wide = signature.since if signature else 1, dict.fromkeys(types, "float")
        if target.runs(node.kind, since, types):
            if node.kind in target.one_type and len({v.type for v in node.inputs if v and v.is_real}) > 1:
                yield Stop(f"{node.op} of mixed types", True)
        elif target.runs(node.kind, since, wide):
            yield Stop(f"{format.name} {node.op}", True)
        elif (old := standard_signature(node.domain, node.op, opset_before)) and target.runs(
            node.kind, old.since, wide
        ):
            yield Stop(f"{node.op} at opset {model.opset}", True)
        else:
            yield Stop(node.op, node.kind in FUSED)
