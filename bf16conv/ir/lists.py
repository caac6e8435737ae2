"""Which outputs are lists, whose rows an op such as TopK chooses and orders by computed values."""

from collections import defaultdict
from dataclasses import dataclass

from bf16conv.ir.graph import Model, Node, Value, present
from bf16conv.ir.ops import SCATTERS, SHAPE_READERS, kinds
from bf16conv.ir.origins import rearranged, scalar
from bf16conv.ir.shapes import axis_names, declared_shape

_CHOOSERS = kinds("TopK NonMaxSuppression NonZero Compress Unique")


@dataclass(frozen=True)
class Listing:
    """Outputs that may share their rows."""

    fixed_axes: dict[str, set[int]]  # by output: those that are declared with a size, or with an input's
    input_axes: dict[str, set[int]]  # only the latter
    lengths: set[int]  # of its TopKs
    varies: bool  # the data decides a length
    is_ordered: bool


def find_listings(model: Model, names: list[str]) -> list[Listing]:
    if not any(node.kind in _CHOOSERS for node in model.graph.walk()):
        return []
    behind, families = _choosers_behind(model), list[tuple[set[Node], list[Value]]]()
    for output in (value for value in model.graph.outputs if value.name in names and behind[value]):
        choosers, members = set(behind[output]), [output]
        for family in [family for family in families if family[0] & choosers]:
            families.remove(family)
            choosers, members = choosers | family[0], family[1] + members
        families.append((choosers, members))
    given = {name for value in model.graph.inputs for name in axis_names(value.info) if name}
    found = []
    for choosers, members in families:
        lengths = [_length(node) for node in choosers]
        named = {v.name: {at for at, name in enumerate(axis_names(v.info)) if name in given} for v in members}
        sized = {v.name: {at for at, size in enumerate(declared_shape(v.info) or ()) if size} for v in members}
        fixed = {name: named[name] | sized[name] for name in named}
        is_ordered = all(node.get("sorted", 1) for node in choosers if node.kind == "TopK")
        found.append(Listing(fixed, named, set(filter(None, lengths)), None in lengths, is_ordered))
    return found


def _choosers_behind(model: Model) -> defaultdict[Value, frozenset[Node]]:
    behind: defaultdict[Value, frozenset[Node]] = defaultdict(frozenset)
    # Rounding may change these values, as it cannot change a shape or a mask that was given.
    inexact = {value for value in model.graph.inputs if value.is_real}
    for node in model.graph.nodes:
        reads = node.reads()
        is_inexact = node.kind not in SHAPE_READERS and any(value in inexact for value in reads)
        # A scatter by the chosen indices puts each row back in its own place, as after a mixture of experts.
        puts_back = node.kind in SCATTERS and behind[reads[1]]
        choosers = frozenset[Node]().union(*(behind[value] for value in reads[: 1 if puts_back else None]))
        cuts_a_list = node.kind == "Slice" and choosers and any(value in inexact for value in reads[1:])
        if cuts_a_list or (node.kind in _CHOOSERS and node.input(node.kind == "Compress") in inexact):
            choosers |= {node}
        choosers |= {inner for body in node.bodies.values() for inner in body.walk() if inner.kind in _CHOOSERS}
        for value in present(node.outputs):
            behind[value] = choosers
            if is_inexact or value.is_real:
                inexact.add(value)
    return behind


def _length(node: Node) -> int | None:
    length = node.get("k") or scalar(rearranged(node.input(1))) if node.kind == "TopK" else None
    return int(length) if length else None
