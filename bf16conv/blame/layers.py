"""Compares every intermediate tensor, running the two models side by side so that little is held."""

from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from bf16conv.backends.interface import Emulation, Feed
from bf16conv.blame.pairing import pair_nodes, pair_values
from bf16conv.ir.graph import Model, Node, Value
from bf16conv.ir.types import numpy_type
from bf16conv.metrics.difference import Difference
from bf16conv.metrics.rows import Lists
from bf16conv.passes.replay import replayed
from bf16conv.passes.rescale import scalings
from bf16conv.support.diagnostics import FrozenDict


@dataclass(frozen=True, kw_only=True)
class Layer:
    """One intermediate tensor. `node` and `tensor` are the original's names; see docs/report.md."""

    node: str
    op: str
    tensor: str
    precision: str
    rel_l2: float
    local_rel_l2: float | None
    cosine: float | None
    max_abs: float | None
    new_nan: int
    new_inf: int
    shape_change: str | None
    original: dict[str, float | None]
    converted: dict[str, float | None]
    emulated_rel_l2: float | None = None  # beside a real runtime's
    scaled_by: int = 1  # the converted node holds its result this many times smaller than the figures here say


class Layers:
    def __init__(self, original: Emulation, converted: Emulation, emulate: Callable[[Model], Emulation]) -> None:
        model = replayed(original.model, converted.model)
        self.reference, self._is_replayed = original, model is not original.model
        self.original, self.converted = emulate(model) if self._is_replayed else original, converted
        self.emulate = emulate
        self.pairs = pair_nodes(model, converted.model)
        self._twin = pair_values(model, converted.model, self.pairs)
        self._wanted = set(self._twin.values())
        self.differences: dict[Value, Difference] = {}
        self._first_infinite_mask: Node | None = None
        self._first_overflow: Node | None = None

    def run(
        self, feed: Feed, own_feed: Feed, measured: Callable[[Value], Any] | None = None
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        """Accumulates one batch, and returns both models' outputs. `own_feed` has the converted model's state.

        `measured` gives what a real runtime made of a tensor, or None for one that it does not show.
        """
        first, second = self.original.start(feed), self.converted.start(own_feed)
        ahead = self.original.events(first)
        waiting: defaultdict[Value, deque[Any]] = defaultdict(deque)  # a body makes a tensor once an iteration

        def reference(value: Value) -> bool:
            while not waiting[value] and (event := next(ahead, None)):
                for made, held in zip(event.node.outputs, event.outputs, strict=False):
                    if made and made in self._wanted:
                        waiting[made].append(held)
            return bool(waiting[value])

        for node, _, outputs in self.converted.events(second):
            for value, emulated in zip(node.outputs, outputs, strict=False):
                if value and (twin := self._twin.get(value)) and reference(twin):
                    expected = waiting[twin].popleft()
                    if (held := measured(value) if measured else emulated) is None and measured:
                        continue
                    if value not in self.differences:
                        self.differences[value] = Difference(interior=True)
                    difference = self.differences[value]
                    if not difference.elements or not self.converted.is_steady(node):
                        difference.add(expected, held)
                    self._note_non_finite(difference, twin.producer)
        deque(ahead, maxlen=0)
        # The verdict must not rest on our own folding.
        results = self.reference.run(feed) if self._is_replayed else self.original.finish(first)
        return results, self.converted.finish(second)

    def error_on(self, feed: Feed, outputs: list[str]) -> float:
        """Accumulates one batch, and returns the error of the worst of these outputs."""
        return max(Lists(self.reference.model, outputs).errors(*self.run(feed, feed)).values())

    def first_non_finite(self, *, broke_an_output: bool) -> Node | None:
        """A mask that became infinite does no harm, unless a NaN comes of it or it reaches an output."""
        return self._first_overflow or (self._first_infinite_mask if broke_an_output else None)

    def _note_non_finite(self, difference: Difference, node: Node | None) -> None:
        if not self._first_overflow and (difference.overflows or difference.new_nan):
            self._first_overflow = node if difference.overflows else self._first_infinite_mask or node
        elif difference.new_inf:
            self._first_infinite_mask = self._first_infinite_mask or node

    def results(self, local_errors: dict[Node, float]) -> list[Layer]:
        layers, scaled = [], scalings(self.original.model)
        scaled_before = {node.id for node in scalings(self.reference.model)}
        for value, difference in self.differences.items():
            twin = self._twin[value]
            assert twin.producer
            found = difference.result(twin.name)
            # The name may have moved on to a Cast, as it does at an output.
            made = (
                self.pairs[twin.producer].output(twin.producer.outputs.index(twin))
                if twin.producer in self.pairs
                else None
            )
            type_name = (made or value).type
            layer = Layer(
                node=twin.producer.id,
                op=twin.producer.op,
                tensor=twin.name,
                precision=str(numpy_type(type_name) or type_name or "unknown"),
                rel_l2=difference.rel_l2,
                local_rel_l2=local_errors.get(twin.producer),
                cosine=found.cosine,
                max_abs=found.max_abs,
                new_nan=found.new_nan,
                new_inf=found.new_inf,
                shape_change=found.shape_change,
                original=FrozenDict(difference.reference.summary(difference.compared)),
                converted=FrozenDict(difference.other.summary(difference.compared)),
            )
            if (scaling := scaled.get(twin.producer)) and layer.node not in scaled_before:
                layer = _at_true_size(layer, scaling.restored.name, 2**scaling.exponent)
            layers.append(layer)
        return layers


def _at_true_size(layer: Layer, tensor: str, factor: int) -> Layer:
    """Both runs had scaled weights, so that their nodes pair up. The user's original has none."""

    def restored(figure: float | None) -> float | None:
        return None if figure is None else figure * factor

    before, after = (FrozenDict({key: restored(run[key]) for key in run}) for run in (layer.original, layer.converted))
    return replace(
        layer, tensor=tensor, max_abs=restored(layer.max_abs), original=before, converted=after, scaled_by=factor
    )
