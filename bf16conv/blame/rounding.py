"""What the conversion rounds at each node, replayed on the float32 model.

With exact inputs, whatever error a node then shows is its own and not inherited.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from bf16conv.backends.emulator.arithmetic import Arithmetic
from bf16conv.backends.interface import Emulation, Kernel, Override
from bf16conv.blame.pairing import Arrival, arrival
from bf16conv.ir.graph import Node, Value
from bf16conv.ir.ops import CASTS, RUNNING_BODIES, SHAPE_READERS
from bf16conv.ir.origins import source
from bf16conv.numerics.formats import SURELY_A_MASK, Array, Format, widen


@dataclass(frozen=True)
class Sites:
    """Positions among a node's inputs and outputs at which to round."""

    inputs: frozenset[int] = frozenset()
    outputs: frozenset[int] = frozenset()

    def __or__(self, other: "Sites") -> "Sites":
        return Sites(self.inputs | other.inputs, self.outputs | other.outputs)

    def __bool__(self) -> bool:
        return bool(self.inputs or self.outputs)


class Rounding:
    def __init__(self, node: Node, twin: Node, converted: Emulation) -> None:
        """`node` is in the original, and `twin` is what it became."""
        self.node, self.twin, self._converted = node, twin, converted
        read = 0 if node.kind in SHAPE_READERS else 1 if node.kind in CASTS else len(node.inputs)
        self.arrivals: dict[int, Arrival] = {}
        for index, (before, after) in enumerate(zip(node.inputs[:read], twin.inputs, strict=False)):
            is_exact = (node.kind, index) == ("Attention", 3)  # a mask, whose lowest value keeps its meaning
            found = arrival(after) if before and after and not before.format and not is_exact else None
            if found and (found.through or _were_changed(source(before), found.origin)):
                self.arrivals[index] = found
        self.arithmetic = Arithmetic.of(twin, converted.model.target)
        made = enumerate(zip(node.outputs, self.arithmetic.formats, strict=False))
        self.weights = Sites(frozenset(i for i, found in self.arrivals.items() if found.origin.constant))
        self.inherited = Sites(frozenset(i for i, found in self.arrivals.items() if found.inherited))
        self.inputs = Sites(frozenset(self.arrivals) - self.weights.inputs - self.inherited.inputs)
        self.outputs = Sites(
            outputs=frozenset(i for i, (before, format) in made if before and format and not before.format)
        )
        self.own = self.weights | self.inputs | self.outputs

    def override(self, sites: Sites) -> Override:
        def compute(kernel: Kernel, inputs: list[Any]) -> list[Any]:
            given = [self.arrived(i, held) if i in sites.inputs else held for i, held in enumerate(inputs)]
            if not sites.outputs:
                return kernel(given)
            return self._left(kernel(given)) if self.arithmetic.is_plain else self.arithmetic.compute(kernel, given)

        return compute

    def _left(self, outputs: list[Any]) -> list[Any]:
        """A mask that would round to infinity was saturated on its way here."""
        formats = zip(self.arithmetic.formats, outputs, strict=False)
        return self.arithmetic.round(
            [f.saturate(held) if f and _holds_a_mask(held, f) else held for f, held in formats]
        )

    def arrived(self, index: int, exact: Any) -> Any:
        found = self.arrivals[index]
        if found.origin.constant:  # as stored, which shows a saturated mask or a damaged weight
            stored = self._converted.constant(found.origin)
            if stored.shape == exact.shape:
                return found.through.round(stored) if found.through and not found.origin.format else stored
        if not found.through:
            return exact
        is_mask = found.clamped or (found.inherited and _holds_a_mask(exact, found.through))
        return found.through.round(found.through.saturate(exact) if is_mask else exact)

    def values(self, indices: Iterable[int]) -> list[Value]:
        return [value for index in sorted(indices) if (value := self.node.inputs[index])]


def _were_changed(before: Value | None, after: Value) -> bool:
    """Another tool may alter a constant that it leaves float32, as by clamping it."""
    first, second = before and before.constant, after.constant
    if not first or not second or first is second or not after.is_real or first.proto.dims != second.proto.dims:
        return False
    return not np.array_equal(widen(first.array()), widen(second.array()), equal_nan=True)


def _holds_a_mask(exact: Array, format: Format) -> bool:
    """Then the converted model saturated it on its way here. What merely overflows float16 is far smaller."""
    if not exact.size or (-format.huge < exact.min() and exact.max() < format.huge):
        return False
    sizes = np.abs(exact[np.isfinite(exact)])
    return bool(sizes.max(initial=0) >= SURELY_A_MASK)


def find_roundings(pairs: dict[Node, Node], converted: Emulation) -> dict[Node, Rounding]:
    found = (Rounding(node, twin, converted) for node, twin in pairs.items() if node.kind not in RUNNING_BODIES)
    return {rounding.node: rounding for rounding in found if rounding.own or rounding.inherited}
