"""Prices each move in seconds from a real runtime's own profile, and times finished plans there.

A few plans that take many moves at once are profiled beside the plan that takes none. A move is charged for the nodes
whose type it changed and for the Casts around them. A fusion that it broke shows as those nodes' own kernels.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from bf16conv.backends.interface import Backend, Feed, Session
from bf16conv.backends.timing import Timing, side_by_side
from bf16conv.ir.graph import Model, Node, present
from bf16conv.ir.ops import HEAVY
from bf16conv.search.moves import Move, Plans
from bf16conv.support import progress
from bf16conv.support.diagnostics import Diagnostic, note, warning
from bf16conv.verify.diagnosis import find_fallback

_NOISE = 0.02  # of a kernel's time: no move counts as cheaper than that


def set_seconds(plans: Plans, backend: Backend, feed: Feed) -> None:
    """Leaves the moves as they are if the runtime has no profile, or shows the whole model as one kernel."""
    moves, base = plans.moves, plans.base
    before = node_seconds(base.model, backend, feed)
    if sum(bool(before[node.id]) for node in base.model.graph.walk() if node.kind in HEAVY) < 2:
        return
    heavy, priced = [move for move in moves if not move.is_light], dict[Move, float]()
    # Every other heavy node stays in 16 bits, so that each one that moves gets Casts of its own.
    for count, taken in enumerate(filter(None, ([move for move in moves if move.is_light], heavy[::2], heavy[1::2]))):
        progress.advance("Profiling", count, 3)
        trial = plans.taking(taken)
        changed = {node.id for node in base.plan.narrow} - {node.id for node in trial.plan.narrow}
        was = _charged(taken, base.model, changed, before)
        now = _charged(taken, trial.model, changed, node_seconds(trial.model, backend, feed))
        priced |= {move: max(now[move] - was[move], _NOISE * now[move]) for move in taken}
    for move, seconds in priced.items():
        move.seconds = seconds


def node_seconds(model: Model, backend: Backend, feed: Feed) -> defaultdict[str, float]:
    """By id. A fused kernel's time goes to the MatMul or Conv in it, or else to all its nodes alike."""
    tagged, nodes = model.copy(), list(model.graph.walk())
    # A runtime names its kernels after nodes or tensors, with additions. Numbers can be found again in any such name.
    for number, node in enumerate(tagged.graph.walk()):
        node.id = f"NODE{number}_"
        for index, value in enumerate(present(node.outputs)):
            value.name = f"NODE{number}_{index}"
    with backend.open(tagged) as session:
        kernels = session.profile(feed)
    found: defaultdict[str, float] = defaultdict(float)
    for names, seconds, is_product in kernels:
        members = list(dict.fromkeys(nodes[int(number)] for number in re.findall(r"NODE(\d+)_", names)))
        for node in members if is_product else ():  # it grows, back to the product
            if node.kind in HEAVY:
                break
            members += [value.producer for value in present(node.inputs) if value.producer]
        for node in (charged := [node for node in members if node.kind in HEAVY][:1] or members):
            found[node.id] += seconds / len(charged)
    return found


def _charged(
    moves: Collection[Move], model: Model, changed: set[str], seconds: Mapping[str, float]
) -> dict[Move, float]:
    """Each changed or inserted node's time goes to the nearest move."""
    neighbours: defaultdict[Node, list[Node]] = defaultdict(list)
    for node in model.graph.walk():
        for producer in filter(None, (value.producer for value in present(node.inputs))):
            neighbours[node].append(producer)
            neighbours[producer].append(node)
    by_id = {node.id: move for move in moves for node in move.nodes}
    owners = {node: by_id[node.id] for node in model.graph.walk() if node.id in by_id}
    for node in (reached := list(owners)):
        for other in neighbours[node]:
            if other not in owners and (other.inserted or other.id in changed):
                owners[other] = owners[node]
                reached.append(other)
    total: dict[Move, float] = dict.fromkeys(moves, 0.0)
    for node, move in owners.items():
        total[move] += seconds.get(node.id, 0.0)
    return total


_ROUNDS = 15


@dataclass(frozen=True)
class PlanTiming(Timing):
    caveats: Sequence[Diagnostic] = ()  # of its baseline


def time_plans(original: Model, plans: Sequence[Model], backend: Backend, feed: Feed) -> list[PlanTiming]:
    """One for each plan. Raises ExecutionError."""
    with ExitStack() as stack:
        sessions = [stack.enter_context(backend.open(model)) for model in (original, *plans)]
        timings = side_by_side({str(i): partial(each.seconds, feed) for i, each in enumerate(sessions)}, _ROUNDS)
        # A slow baseline is no fault of the result.
        caveats = [replace(each, severity="note") for each in report_fallback(sessions[0], "float32")]
    return [PlanTiming(**vars(timing), caveats=caveats) for timing in timings[1:]]


def report_fallback(session: Session, title: str) -> Iterator[Diagnostic]:
    """Warns if the device left some of a timed model's work to the CPU."""
    if (fallback := find_fallback(session)) and fallback.share != 0:
        yield from (warning("timed_on_cpu", each.node, model=title, **each.figures) for each in fallback.diagnostics())


def report_speed(timing: PlanTiming, backend: Backend, dtype: str) -> Iterator[Diagnostic]:
    figures: dict[str, Any] = {"speed_up": timing.speed_up, "low": timing.speed_up_low, "high": timing.speed_up_high}
    if timing.speed_up < 1:
        yield warning("slower_than_float32", engine=backend.name, **figures)
    else:
        yield note("faster_than_float32", engine=backend.name, **figures)
    yield from timing.caveats
    yield from backend.speed_caveats(dtype)
