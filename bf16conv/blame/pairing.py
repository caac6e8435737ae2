"""Pairs the nodes of a converted model with those of its original, by name and then by structure."""

from collections import defaultdict
from dataclasses import dataclass

from bf16conv.ir.graph import FLOAT, Model, Node, Value, present
from bf16conv.ir.origins import recast_input, recasts
from bf16conv.numerics.formats import Format

_SAME_OP = {"CastLike": "Cast", "Upsample": "Resize", "Scatter": "ScatterElements"}


@dataclass(frozen=True, slots=True)
class Arrival:
    """How a value reaches a node in the converted model."""

    origin: Value  # behind the Casts and clamps on the way
    through: Format | None  # the format that rounded it, if one did
    inherited: bool  # its producer rounded it already
    clamped: bool


def arrival(value: Value) -> Arrival:
    through, clamped = value.format, False
    for node, before in recasts(value):
        if not _only_recasts(node):
            break
        value, through, clamped = before, through or before.format, clamped or node.op in {"Where", "Clip"}
    return Arrival(value, through, bool(value.producer and not value.constant and value.format), clamped)


def _only_recasts(node: Node) -> bool:
    """So a converter may have added it: a clamp, or a Cast among float32 and the 16-bit formats."""
    ends = present((recast_input(node), node.output(0)))
    return node.kind != "Identity" and len(ends) == 2 and all(value.format or value.type == FLOAT for value in ends)


def _op(node: Node) -> str:
    return _SAME_OP.get(node.kind, node.kind)


def pair_nodes(original: Model, converted: Model) -> dict[Node, Node]:
    """The converted node for each original node that has one."""
    nodes = [node for node in original.graph.walk() if node.kind != "Constant"]
    by_id = {node.id: node for node in nodes}
    by_output = {value.name: node for node in nodes for value in present(node.outputs)}
    readers: defaultdict[tuple[str, Value], list[Node]] = defaultdict(list)
    for node in reversed(nodes):
        for value in dict.fromkeys(arrival(value).origin for value in present(node.inputs)):
            readers[_op(node), value].append(node)
    named = {value.name: value for value in original.values() if not value.producer}
    same = {v: named[v.name] for v in converted.values() if not v.producer and v.name in named}
    pairs: dict[Node, Node] = {}
    candidates = [node for node in converted.graph.walk() if node.kind != "Constant" and not node.inserted]

    def pair(node: Node, twin: Node | None) -> bool:
        if twin is None or twin in pairs or _op(twin) != _op(node):
            return False
        pairs[twin] = node
        same.update((b, a) for a, b in zip(twin.outputs, node.outputs, strict=False) if a and b)
        return True

    def by_name(node: Node) -> bool:
        return pair(node, by_id.get(node.id)) or any(pair(node, by_output.get(v.name)) for v in present(node.outputs))

    for node in [node for node in candidates if not by_name(node)]:
        origins = [arrival(value).origin for value in present(node.inputs)]
        known = [same[value] for value in origins if value in same]
        if _only_recasts(node) or not known:
            continue
        waiting = min((readers[_op(node), value] for value in known), key=len)
        while waiting and waiting[-1] in pairs:
            waiting.pop()
        fitting = (n for n in reversed(waiting) if {arrival(v).origin for v in present(n.inputs)}.issuperset(known))
        any(pair(node, twin) for twin in fitting)
    return pairs


def pair_values(original: Model, converted: Model, pairs: dict[Node, Node]) -> dict[Value, Value]:
    """The original tensor for each converted one. Behind an expanded node, only the names still agree."""
    made = {v.name: v for node in original.graph.walk() for v in present(node.outputs) if not v.constant}
    # Raising the opset wraps some nodes in a Flatten and a Reshape; the Reshape has the original's tensor.
    wrappers = {origin for node in converted.graph.walk() if node.op == "Reshape" for origin in node.origins[-2:-1]}
    flattened = {node for node in pairs.values() if node.id in wrappers}
    found: dict[Value, Value] = {}
    for twin, node in pairs.items():
        if node not in flattened:
            found |= {b: a for a, b in zip(twin.outputs, node.outputs, strict=False) if a and b}
    taken = set(found.values())
    for node in converted.graph.walk():
        for value in present(node.outputs):
            if value not in found and (namesake := made.get(value.name)) and namesake not in taken:
                found[value] = namesake
    return found
