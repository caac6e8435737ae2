"""One pass over the float32 model that measures each node's own error, and its work."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from bf16conv.backends.interface import Emulation, Event, Feed
from bf16conv.blame.rounding import Rounding, Sites
from bf16conv.ir.graph import Node
from bf16conv.ir.ops import CASTS, HEAVY, MOVERS, RANDOM
from bf16conv.ir.work import multiply_adds
from bf16conv.metrics.difference import relative_error
from bf16conv.support import progress
from bf16conv.support.errors import ExecutionError


@dataclass
class Local:
    """Relative L2 errors at a node's outputs, by where the rounding happens."""

    weights: float = 0.0
    inputs: float = 0.0
    outputs: float = 0.0
    passed_on: float = 0.0  # what it makes of the rounding that its producers did
    amplified: float = 0.0  # the largest `passed_on` among its consumers
    amplifier: Node | None = None

    @property
    def own(self) -> float:
        return float(np.linalg.norm([self.weights, self.inputs, self.outputs]))


@dataclass
class Survey:
    errors: dict[Node, Local] = field(default_factory=dict)  # in running order
    multiply_adds: Counter[Node] = field(default_factory=Counter)
    elements: Counter[Node] = field(default_factory=Counter)  # that a node makes


def survey(runner: Emulation, roundings: dict[Node, Rounding], feeds: Sequence[Feed]) -> Survey:
    found, visits = Survey(), Counter[Node]()
    for event in (event for feed in feeds for event in runner.events(runner.start(feed))):
        node = event.node
        progress.advance("Measuring each node's error", len(found.errors), len(roundings))
        if node.kind in HEAVY:
            shapes = [np.shape(held) for held in event.inputs]
            found.multiply_adds[node] += multiply_adds(node, shapes, np.shape(event.outputs[0]))
        found.elements[node] += sum(held.size for held in event.outputs if isinstance(held, np.ndarray))
        visits[node] += 1
        if node in roundings and visits[node].bit_count() == 1:  # ever more rarely, in a long loop
            _measure(runner, roundings[node], event, found.errors.setdefault(node, Local()))
    for node, local in reversed(found.errors.items()):
        moves = node.kind in MOVERS or node.kind in CASTS
        error, amplifier = (local.amplified, local.amplifier) if moves else (local.passed_on, node)
        for value in roundings[node].values(roundings[node].inherited.inputs):
            maker = found.errors.get(value.producer) if value.producer else None
            if maker and error > maker.amplified:
                maker.amplified, maker.amplifier = error, amplifier
    return found


def _measure(runner: Emulation, rounding: Rounding, event: Event, local: Local) -> None:
    node = event.node

    def error(changed: list[Any]) -> float:
        return max(relative_error(a, b) for a, b in zip(event.outputs, changed, strict=False))

    def rerun(sites: Sites) -> float:
        if not sites or node.kind in RANDOM:
            return 0.0
        try:
            return error(rounding.override(sites)(runner.kernel(node), event.inputs))
        except ExecutionError:
            return np.inf

    local.weights = max(local.weights, rerun(rounding.weights))
    local.inputs = max(local.inputs, rerun(rounding.inputs))
    if not (node.kind in MOVERS or (node.kind in CASTS and rounding.arrivals)):  # those round nothing themselves
        local.passed_on = max(local.passed_on, rerun(rounding.inherited))
        if rounding.outputs and np.isfinite(local.weights + local.inputs):
            plain = rounding.arithmetic.is_plain  # then the exact outputs in hand only need rounding
            again = rounding.override(rounding.outputs)(lambda _: event.outputs, event.inputs) if plain else None
            local.outputs = max(local.outputs, error(again) if again else rerun(rounding.outputs))
