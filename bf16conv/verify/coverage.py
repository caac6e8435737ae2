"""Counts the converted nodes that no batch ran. What a conversion did to them is unverified."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass

from bf16conv.backends.interface import Session
from bf16conv.blame.pairing import pair_nodes
from bf16conv.ir.graph import Graph, Model, Node, present
from bf16conv.ir.ops import CASTS, RUNNING_BODIES
from bf16conv.ir.origins import deciders
from bf16conv.passes.replay import replayed


@dataclass(frozen=True, kw_only=True)
class Coverage:
    never_ran: int
    first: str  # the body that holds the first of them
    # Only the inputs' shapes and integer settings, such as a sample rate, keep them from running, and each is its
    # original's op. A deployment whose data never varies those never runs them either.
    ruled_out: bool


def coverage(original: Model, converted: Model, entered: Collection[Graph]) -> Coverage | None:
    skipped = list(_skipped(converted.graph, entered))
    pairs = pair_nodes(replayed(original, converted), converted) if skipped else {}
    twins = {after: before for before, after in pairs.items()}
    never_ran, first, ruled_out = 0, "", True
    for owner, name in skipped:
        nodes = [
            node for node in owner.bodies[name].walk() if node.kind not in {"Constant", *CASTS} and not node.inserted
        ]
        altered = {node for node in nodes if not node.origins and not _is_twin(node, twins.get(node))}
        narrow = {node for node in nodes if any(value.format for value in present((*node.inputs, *node.outputs)))}
        if count := len(altered | narrow):
            never_ran, first = never_ran + count, first or f"the {name} of {owner.id}"
            settings = all("int" in (value.type or "") for value in deciders(converted, owner))
            ruled_out = ruled_out and owner.kind == "If" and settings and not altered
    return Coverage(never_ran=never_ran, first=first, ruled_out=ruled_out) if never_ran else None


def like_branches(reference: Session, converted: Model) -> set[Graph]:
    """The bodies that would have run if each branch went as in the reference, for a backend that does not show them."""
    entered, nodes = reference.entered or (), reference.model.graph.walk()
    idle = {(node.id, name) for node in nodes for name, body in node.bodies.items() if body not in entered}
    return {
        body for node in converted.graph.walk() for name, body in node.bodies.items() if (node.id, name) not in idle
    }


def _skipped(graph: Graph, entered: Collection[Graph]) -> Iterator[tuple[Node, str]]:
    for node in graph.nodes:
        for name, body in node.bodies.items():
            if body in entered:
                yield from _skipped(body, entered)
            elif node.kind in RUNNING_BODIES:  # a kernel runs any other body unseen
                yield node, name


def _is_twin(node: Node, twin: Node | None) -> bool:
    comparable = twin is not None and twin.version == node.version and node.kind != "ConstantOfShape"
    return twin is not None and (not comparable or twin.attributes == node.attributes)
