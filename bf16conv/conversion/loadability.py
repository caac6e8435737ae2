"""Says, from the target tables, on which runtimes a model should load."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import cache, partial
from typing import NamedTuple

from bf16conv.config.rules import Globs
from bf16conv.config.targets import Refusal, Target
from bf16conv.conversion.plan.legality import kernel_types
from bf16conv.ir.graph import Model, Node, Value, present
from bf16conv.ir.ops import SHAPE_READERS
from bf16conv.ir.signatures import standard_signature
from bf16conv.numerics.formats import Format
from bf16conv.passes.fused import FUSED


class Stop(NamedTuple):
    what: str
    target_helps: bool  # converting for this runtime would avoid it


def what_stops(model: Model, opset_before: int, targets: Iterable[Target], format: Format) -> Iterator[Stop | None]:
    """What each runtime lacks, or None if the model should load. A lack that no conversion mends comes first."""
    alike: defaultdict[object, list[Node]] = defaultdict(list)
    for node in model.graph.walk():
        if node.kind != "Constant":
            alike[node.kind, len(node.inputs), *[v and v.type for v in node.inputs + node.outputs]].append(node)
    fixed = cache(partial(_fixed_values, model))
    for target in targets:
        refused = (
            Stop(refusal.what, format.name in refusal.types)
            for refusal in target.refuses
            for nodes in alike.values()
            if not refusal.plugin
            and _concerns(refusal, nodes[0])
            and any(_applies(refusal, node, fixed) for node in nodes)
        )
        own = [nodes[0] for nodes in alike.values() if not _is_plugin(nodes[0], target)]
        lacking = _stops(model, own, opset_before, target, format)
        yield min((*lacking, *refused), key=lambda stop: stop.target_helps, default=None)


def needed_plugins(model: Model, target: Target) -> tuple[str, ...]:
    """Lists the ops, and the uses of ops, that the runtime has only through a plugin."""
    nodes = list(model.graph.walk()) if target.plugins else []
    uses = ((use, node) for use in target.refuses if use.plugin for node in nodes if node.kind in use.op)
    found = {use.what for use, node in uses if _concerns(use, node) and _applies(use, node, set)}
    return tuple(sorted(found | {node.op for node in nodes if _is_plugin(node, target)}))


def _is_plugin(node: Node, target: Target) -> bool:
    """By its name, or by the attributes with which TensorRT's parser picks a plugin."""
    if not target.plugins or standard_signature(node.domain, node.op, node.version):
        return False
    return Globs(target.plugins).match([node.kind]) or bool(
        node.attributes.keys() & {"plugin_version", "plugin_namespace"}
    )


def moved_to_cpu(model: Model, opset_before: int, target: Target, format: Format) -> tuple[str, ...]:
    """Lists the ops that the device ran in the original, and now leaves to its fallback."""
    found = set()
    for node in model.graph.walk() if target.fallback else ():
        new, old = model.signature(node), standard_signature(node.domain, node.op, opset_before)
        if (
            new
            and not node.inserted
            and not target.has_kernel(node.kind, new.since, types := kernel_types(node, new, format))
        ):
            found.update([node.op] * target.has_kernel(node.kind, (old or new).since, dict.fromkeys(types, "float")))
    return tuple(sorted(found))


def can_reshape(target: Target, opset: int, value: Value) -> bool:
    types = {"T": value.format.name if value.format else "float"}
    signatures = {op: standard_signature("", op, opset) for op in ("Shape", "Reshape")}
    return all(signature and target.runs(op, signature.since, types) for op, signature in signatures.items())


def _stops(model: Model, nodes: list[Node], opset_before: int, target: Target, format: Format) -> Iterator[Stop]:
    if model.opset > target.max_opset:
        yield Stop(f"opset {model.opset}", opset_before <= target.max_opset)
    for node in nodes:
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


def _fixed_values(model: Model) -> set[Value]:
    """Those that a runtime may know before it runs: they follow from constants and shapes."""
    fixed = {value for value in model.values() if value.constant}
    for node in model.graph.walk():
        if node.kind in SHAPE_READERS or fixed.issuperset(node.reads()):
            fixed.update(present(node.outputs))
    return fixed


def _concerns(refusal: Refusal, node: Node) -> bool:
    """By what all nodes of one op and the same types share."""
    types = (str(value.type)[len("tensor(") : -1] for value in present((*node.inputs, *node.outputs)))
    return (
        (not refusal.op or node.kind in refusal.op)
        and (not refusal.types or any(name in refusal.types for name in types))
        and (refusal.input is None or bool(node.input(refusal.input)))
        and refusal.holds_at(node.version)
        and (refusal.output is None or bool(node.output(refusal.output)))
    )


def _applies(refusal: Refusal, node: Node, fixed: Callable[[], set[Value]]) -> bool:
    if refusal.attribute is not None and str(node.get(refusal.attribute)) not in refusal.values:
        return False
    if refusal.unstored_input is not None and not _is_unstored(node.input(refusal.unstored_input)):
        return False
    if refusal.computed_input is None:
        return True
    value = node.input(refusal.computed_input)
    return value is not None and not value.constant and value not in fixed()


def _is_unstored(value: Value | None) -> bool:
    while value and value.producer and value.producer.kind in {"Cast", "Identity"}:
        value = value.producer.inputs[0]
    return value is not None and not value.weight
