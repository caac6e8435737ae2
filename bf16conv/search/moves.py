"""The moves that a search can make, each one heavy node or one region of light nodes to float32, and their plans."""

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from bf16conv.backends.emulator.runner import Emulator
from bf16conv.backends.interface import Feed
from bf16conv.blame.effects import Suspect
from bf16conv.blame.local import Survey, survey
from bf16conv.blame.pairing import pair_nodes
from bf16conv.blame.rounding import Rounding, Sites, find_roundings
from bf16conv.config.rules import RuleFile
from bf16conv.conversion.build import Candidate
from bf16conv.conversion.plan.hazards.lengths import made_from, rounds_to_whole
from bf16conv.conversion.saved_rules import keeping
from bf16conv.ir.graph import Node, Value, present
from bf16conv.ir.ops import COMPARISONS, HEAVY, MOVERS
from bf16conv.ir.work import cost
from bf16conv.verify.comparison import Comparison


@dataclass(eq=False)
class Move:
    nodes: list[Node]
    suspect: Suspect
    work: int  # multiply-adds that leave 16 bits
    weights: int  # elements stored wide again
    cast_elements: int  # that more Casts then pass over
    seconds: float | None = None  # that it adds to a run, if the runtime was profiled

    @property
    def is_light(self) -> bool:
        return not self.work and not self.weights

    @property
    def cost(self) -> float:
        """All of a search's moves are profiled, or none, so the unit does not matter."""
        if self.seconds is not None:
            return self.seconds + 1e-7  # a profile counts whole microseconds
        return cost(multiply_adds=self.work, weights=self.weights, passed=self.cast_elements) + 1

    @property
    def what(self) -> str:
        if len(self.nodes) == 1:
            return f"{self.nodes[0].op} {self.nodes[0].id}"
        ops = ", ".join(op for op, _ in Counter(node.op for node in self.nodes).most_common(3))
        return f"{len(self.nodes)} nodes ({ops}), starting at {self.nodes[0].id}"


class Plans:
    """The plans that a search can make from one conversion. Each is built as the file that ships would be."""

    def __init__(self, base: Candidate, emulator: Emulator, feeds: Sequence[Feed], reasons: tuple[str, str]) -> None:
        """Each node's own error is measured on the `feeds`. `reasons` are for a heavy move and for a light one."""
        self.base, self._reasons = base, reasons
        self.exact = emulator.open(base.analysis.model)
        roundings = find_roundings(pair_nodes(base.analysis.model, base.model), emulator.open(base.model))
        surveyed = survey(self.exact, roundings, feeds)
        self.moves = _find_moves(base, roundings, surveyed)
        self.shares = _shares(self.moves, surveyed.multiply_adds.total())

    def taking(self, chosen: Collection[Move]) -> Candidate:
        rules = []
        for is_light in (True, False):
            nodes = (node for move in self.moves if move in chosen and move.is_light == is_light for node in move.nodes)
            rules += keeping(nodes, self._reasons[is_light], "the search").rules
        return self.base.rebuilt(RuleFile(rules)) if rules else self.base


def _shares(moves: Sequence[Move], multiply_adds: int) -> dict[Move, float]:
    """Of the work. Where none of that is in 16 bits, of the weights that are, or else of the light nodes' elements."""
    if any(move.work for move in moves):
        return {move: move.work / multiply_adds for move in moves}
    in_weights = any(move.weights for move in moves)
    amounts = {move: move.weights if in_weights else move.cast_elements for move in moves}
    total = sum(amounts.values()) or 1
    return {move: amount / total for move, amount in amounts.items()}


def _find_moves(converted: Candidate, roundings: dict[Node, Rounding], survey: Survey) -> list[Move]:
    """In running order. A forced node is no move, since no rule overrides `--force-narrow`."""
    plan, painted = converted.plan, converted.plan.narrow
    heavy: dict[Node, Move] = {}
    light = []
    fused = {v.node: group[0].node for group in converted.analysis.fused for v in group if v.node in painted}
    for node, local in survey.errors.items():
        rounding = roundings[node]
        stored = (found.origin.constant for found in rounding.arrivals.values())
        weights = sum(weight.size for weight in stored if weight and weight.is_large)
        if node in plan.forced:
            continue
        if node in fused or (node not in plan.only_moving and ((node in painted and node.kind in HEAVY) or weights)):
            # It would still round its inputs if its producers went to float32, so those count as its own.
            sites = rounding.own | rounding.inherited if node in painted else rounding.weights
            suspect = Suspect({node: rounding.override(sites)}, math.hypot(local.own, local.passed_on, local.amplified))
            work = survey.multiply_adds[node] if node in painted else 0
            heavy[node] = Move([node], suspect, work, weights, survey.elements[node] if node in painted else 0)
        elif node in painted:
            light.append(node)
    together: defaultdict[Node, list[Move]] = defaultdict(list)
    for node, move in heavy.items():  # the nodes around a quantized tensor change their type as one
        together[fused.get(node, node)].append(move)
    moves, readers = [*map(_joined, together.values())], converted.analysis.flow.readers
    for region in _regions(light):
        overrides, prior = {}, 0.0
        for node in region:
            rounding, local = roundings[node], survey.errors[node]
            reading = [vertex.node for value in present(node.outputs) for vertex in readers[value]]
            rounded_anyway = node.kind in MOVERS or (reading and all(reader in heavy for reader in reading))
            if sites := rounding.weights | rounding.inputs | (Sites() if rounded_anyway else rounding.outputs):
                overrides[node], prior = rounding.override(sites), math.hypot(prior, local.own, local.amplified)
        if kept := [node for node in region if node not in plan.only_moving or roundings[node].weights]:
            crossing = max(survey.elements[node] for node in region)
            moves.append(Move(kept, Suspect(overrides, prior), 0, 0, crossing))
    order = {node: index for index, node in enumerate(survey.errors)}
    return sorted(moves, key=lambda move: order[move.nodes[0]])


def _joined(moves: list[Move]) -> Move:
    overrides = {node: override for move in moves for node, override in move.suspect.overrides.items()}
    suspect = Suspect(overrides, math.hypot(*(move.suspect.prior for move in moves)))
    work, weights = sum(move.work for move in moves), sum(move.weights for move in moves)
    return Move([*overrides], suspect, work, weights, max(move.cast_elements for move in moves))


def _regions(nodes: list[Node]) -> list[list[Node]]:
    """Nodes that pass values to each other, such as an activation or the whole residual stream."""
    order = {node: index for index, node in enumerate(nodes)}
    neighbours: defaultdict[Node, list[Node]] = defaultdict(list)
    for node in nodes:
        inputs: list[Value] = present(node.inputs)
        for producer in (value.producer for value in inputs if value.producer in order):
            assert producer
            neighbours[node].append(producer)
            neighbours[producer].append(node)
    regions, waiting = [], set(nodes)
    for node in nodes:
        if node in waiting:
            waiting.remove(node)
            region = [node]
            for member in region:
                region += (fresh := waiting.intersection(neighbours[member]))
                waiting -= fresh
            regions.append(sorted(region, key=order.__getitem__))
    return regions


def deciding_nodes(converted: Candidate, found: Comparison) -> list[Node]:
    """All narrow nodes before the roundings and thresholds that decide the changed outputs; none if that is all work.

    A search would not find them: such a node is harmless on most inputs, and tips the count over on the next.
    """
    flow, narrow = converted.analysis.flow, converted.plan.narrow
    resized = {output.name for output in found.outputs if output.shape_change}
    changed = resized | {output.name for output in found.outputs if output.mismatches}
    cuts = []
    for output in (value for value in flow.model.graph.outputs if value.name in changed):
        for vertex in filter(None, map(flow.maker.get, made_from(flow, [output], through_heavy=True))):
            if rounds_to_whole(vertex) or (vertex.kind in COMPARISONS and output.name in resized):
                cuts += vertex.operands()
    makers = {flow.maker.get(value) for value in made_from(flow, present(cuts), through_heavy=True)}
    if all(vertex in makers for vertex in flow.of_kind(*HEAVY) if vertex.node in narrow):
        return []
    return list(dict.fromkeys(vertex.node for vertex in flow.vertices if vertex in makers and vertex.node in narrow))
