"""Keeps ONNX Runtime from fusing a decomposed norm across a Cast where that would mix two types.

Its LayerNorm fusions swallow the Cast before a norm and the one before its scale, and then hand the new node whatever
lay beyond them. A Reshape to the same shape costs nothing, and no fusion looks through it.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator

from bf16conv.ir.graph import Graph, Model, Names, Node, Value, inserted_node, present
from bf16conv.ir.ops import CASTS, SHAPE_READERS
from bf16conv.ir.origins import recasts
from bf16conv.numerics.formats import Format

Readers = defaultdict[Value, list[Node]]


def fence_norms(model: Model, norms: Iterable[list[str]], format: Format, may_fence: Callable[[Value], bool]) -> None:
    """`norms` hold the ids of each one's statistics, in running order. Edits `model`."""
    if not (norms := list(norms)):
        return
    nodes = {node.id: node for node in model.graph.walk()}
    readers: Readers = defaultdict(list)
    for node in nodes.values():
        for value in present(node.inputs):
            readers[value].append(node)
    found = (_misfused([nodes[name] for name in ids if name in nodes], readers, format) for ids in norms)
    if casts := {value.producer for values in found for value in values if may_fence(value)}:
        names, ids = Names(value.name for value in model.values()), Names(nodes)
        for scope in list(model.graph.scopes()):
            _fence(scope, casts, names, ids, model.opset)


def _misfused(members: list[Node], readers: Readers, format: Format) -> Iterator[Value]:
    """The results of the Casts that the fusion must not swallow."""
    x, normalised = members[0].inputs[0], members[-1].outputs[0]
    assert x and normalised
    outer = _before_casts(x)
    twins = [r for r in readers[x] if r.kind == "Sub" and r.outputs[0] and set(readers[r.outputs[0]]) <= set(members)]
    others = [reader for reader in readers[x] if reader not in (*members, *twins)]  # some exports centre x twice
    may_swallow = outer.type != x.type and all(reader.kind in SHAPE_READERS for reader in others)
    for scaled in _scaled(normalised, readers):
        if format not in {outer.format, x.format, scaled.format}:
            continue
        if scaled.type == x.type:
            if may_swallow:
                yield x
        elif others or outer.type != scaled.type:
            yield scaled


def _before_casts(value: Value) -> Value:
    for node, before in recasts(value):
        if node.kind == "Reshape":
            break
        value = before
    return value


def _scaled(value: Value, readers: Readers) -> Iterator[Value]:
    """The normalised value as each Mul reads it: itself, or behind Casts."""
    for reader in readers[value]:
        if reader.kind == "Mul":
            yield value
        elif reader.kind in {*CASTS, "Identity"} and reader.inputs[0] is value and reader.outputs[0]:
            yield from _scaled(reader.outputs[0], readers)


def _fence(graph: Graph, casts: set[Node | None], names: Names, ids: Names, opset: int) -> None:
    nodes = []
    for node in graph.nodes:
        nodes.append(node)
        if node in casts and (made := node.outputs[0]):
            cast = Value(names.fresh(f"{made.name}_unfenced"), made.type, producer=node)
            shape = Value(names.fresh(f"{made.name}_shape"), "tensor(int64)")
            node.outputs = [cast]
            nodes.append(inserted_node(ids.fresh(f"{made.name}/Shape"), "Shape", opset, [cast], shape))
            nodes.append(inserted_node(ids.fresh(f"{made.name}/Reshape"), "Reshape", opset, [cast, shape], made))
    graph.nodes = nodes
