"""Chooses the opset: the lowest at which the nodes worth converting accept the format, and no node loses its kernel."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from bf16conv.config.options import Options
from bf16conv.config.targets import Target
from bf16conv.conversion.plan.analysis import Analysis
from bf16conv.conversion.plan.classes import Classed
from bf16conv.conversion.plan.flow import Vertex
from bf16conv.conversion.plan.legality import LITTLE_WORK, PORTABLE_OPSET, Switch, kernel_types
from bf16conv.conversion.plan.planner import Planner
from bf16conv.ir.graph import Model, Node, present
from bf16conv.ir.ops import RESIZERS
from bf16conv.ir.signatures import standard_signature
from bf16conv.ir.work import Estimate, cost
from bf16conv.numerics.formats import Format
from bf16conv.passes.opset import NEWEST, flattens_a_softmax, name_at, obstacle
from bf16conv.support.diagnostics import Diagnostic, FrozenDict, note, warning

# How far an op may raise the opset if it is converted only because its neighbours are. Runtimes implement all of it.
_FOLLOWER_LIMIT = 16


@dataclass(frozen=True)
class OpsetChoice:
    opset: int
    diagnostics: list[Diagnostic]
    planner: Planner | None = None  # the trial plan, if it needed no newer opset and so can be used as it is


def choose_opset(analysis: Analysis, options: Options) -> OpsetChoice:
    model, target, format = analysis.model, options.target, options.format
    legality, needs = analysis.legality, {}
    current = max(model.opset, 1)

    def first_legal(vertex: Vertex, classed: Classed) -> int:
        limit = PORTABLE_OPSET if classed.heavy or classed.class_ == "bf16" else _FOLLOWER_LIMIT
        if classed.by_user or (classed.heavy and target.kernels is not None):
            limit = NEWEST
        for opset in range(current, min(limit, target.max_opset) + 1) if classed.class_ != "fp32" else ():
            if isinstance(legality.switch(vertex, opset, forced=classed.by_user), Switch):
                if opset > current:
                    needs[vertex] = opset
                return opset
        return current

    trial = Planner(analysis, options, first_legal)
    if not needs and model.opset >= format.first_opset:
        return OpsetChoice(model.opset, [], trial)
    gains = {vertex: opset for vertex, opset in needs.items() if vertex in trial.painting.narrow}
    wanted = set(gains.values())
    if current < format.first_opset and (trial.assignment.values or trial.assignment.uses):
        wanted.add(format.first_opset)
    notes = []
    for opset in sorted(wanted, reverse=True):
        vertices = [vertex for vertex, needed in gains.items() if needed == opset]
        moved = _losing_kernels(model, target, format, opset, fallback=False)
        stay = _counted([vertex.node for vertex in vertices])
        if problem := obstacle(model, opset):
            notes.append(note("opset_obstacle", opset=opset, stay=stay, obstacle=problem))
        elif loser := _first_loser(analysis, options, opset, [vertex.node for vertex in vertices]):
            name, node = loser
            notes.append(note("opset_loses_kernel", node.id, opset=opset, stay=stay, target=name, op=node.op))
        elif moved and target.fallback:
            figures: dict[str, Any] = {"opset": opset, "moved": _counted(moved), "fallback": target.fallback.name}
            ratio = _cost_of_moving(model, moved, [vertex.node for vertex in vertices])
            if ratio < 1 or any(trial.classes[vertex].by_user for vertex in vertices):
                notes.append(warning("opset_moves_nodes", moved[0].id, target=target.name, **figures))
                return OpsetChoice(_keeping_empty_tensors(model, options, opset), notes)
            op = vertices[0].node.op if vertices else "MatMul"
            notes.append(
                note(
                    "opset_not_worth_it",
                    moved[0].id,
                    stay=stay,
                    ratio=ratio,
                    op=op,
                    flag="--force-narrow",
                    **figures,
                )
            )
        else:
            return OpsetChoice(_keeping_empty_tensors(model, options, opset), notes)
    return OpsetChoice(model.opset, notes)


def _keeping_empty_tensors(model: Model, options: Options, opset: int) -> int:
    """Prefers opset 14 to 13 if an old Softmax needs a Reshape, which can give an empty tensor only from 14 on."""
    if opset != 13 or options.target.max_opset < 14 or not flattens_a_softmax(model):
        return opset
    return (
        13 if obstacle(model, 14) or _losing_kernels(model, options.target, options.format, 14, fallback=False) else 14
    )


def _first_loser(analysis: Analysis, options: Options, opset: int, gained: list[Node]) -> tuple[str, Node] | None:
    """Finds a runtime that could no longer run a node. Any but the target counts only if the opset gains little."""
    model = analysis.model
    for runtime in (options.target, *analysis.legality.loads_on):
        lost = _losing_kernels(model, runtime, options.format, opset, fallback=True)
        if lost and (runtime is options.target or (gained and Estimate(model).share(gained, model) <= LITTLE_WORK)):
            return runtime.name, lost[0]
    return None


def _losing_kernels(model: Model, target: Target, format: Format, opset: int, *, fallback: bool) -> list[Node]:
    if target.kernels is None:
        return []
    runs = target.runs if fallback else target.has_kernel
    lost = []
    for node in model.graph.walk():
        old, new = model.signature(node), standard_signature(node.domain, name_at(node, opset), opset)
        if node.domain or not old or not new:
            continue
        before = kernel_types(node, old, format)
        after = kernel_types(node, new, format) if node.op not in RESIZERS else {}
        if runs(node.kind, old.since, before) and not runs(name_at(node, opset), new.since, after):
            lost.append(node)
    return lost


def _cost_of_moving(model: Model, moved: list[Node], gained: list[Node]) -> float:
    """The time that it takes to run some nodes off the device, over the time that 16 bits save on others."""
    estimate = Estimate(model)
    crossing = (value for node in moved for value in present((*node.inputs, *node.outputs)) if not value.constant)
    return cost(transferred=estimate.elements(crossing)) / max(cost(multiply_adds=estimate.multiply_adds(gained)), 1)


def _counted(nodes: list[Node]) -> Mapping[str, int]:
    return FrozenDict(Counter(node.op for node in dict.fromkeys(nodes)).most_common())
