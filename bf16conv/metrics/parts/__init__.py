"""Finds damage that one relative L2 error over a whole output hides, such as a small column that is entirely wrong.

Each check looks for one kind of part. It sees only the two models' outputs, uses the same memory whatever the number of
batches, and returns its worst part. `verify/` decides whether that is a warning or a failure.
"""

from typing import Protocol

import numpy as np

from bf16conv.metrics.classes import Classes
from bf16conv.metrics.parts.huge import OrdinaryValues
from bf16conv.metrics.parts.level import Movement
from bf16conv.metrics.parts.part import Pair, Part
from bf16conv.metrics.parts.ranking import Ranking
from bf16conv.metrics.parts.rare import RareValues
from bf16conv.metrics.parts.slices import Batches, Columns, Logits, ShiftedColumns
from bf16conv.metrics.parts.spread import Spread
from bf16conv.numerics.formats import Array, is_real

__all__ = ["Part", "Parts"]


class _Check(Protocol):
    def add(self, pair: Pair) -> None: ...


class Parts:
    def __init__(self, classes: Classes, *, are_logits: bool = False) -> None:
        """`classes` may be a guess from the output's name, so it only turns off checks that can at most warn."""
        self._plain = (OrdinaryValues(), Batches(), Ranking())
        self._columns, self._movement = Columns(slice(-1 if are_logits else None)), Movement(classes)
        self._logits = (Logits(),) if are_logits else ()
        self._shifted = () if are_logits or classes is Classes.YES else (ShiftedColumns(),)
        self.spread = Spread()
        slices = (self._columns, *self._logits, *self._shifted)
        self._of_floats: list[_Check] = [*self._plain, *slices, self._movement, self.spread]
        self._of_integers = RareValues()
        self._probabilities = True  # all that was seen lies in [0, 1]

    def add(self, reference: Array, other: Array, label: str) -> None:
        if not reference.size:
            return
        if is_real(reference.dtype):
            self._probabilities &= bool(reference.min() >= 0 and reference.max() <= 1)
            pair = Pair(reference, other, label)
            with np.errstate(all="ignore"):
                for check in self._of_floats:
                    check.add(pair)
        elif reference.dtype.kind in "biu":
            self._of_integers.add(reference, other)

    def worst(self) -> tuple[Part, ...]:
        with np.errstate(all="ignore"):
            ordinary, batch, ranking = (check.worst(self._probabilities) for check in self._plain)
            column = self._columns.worst(self._probabilities)
            logits = (check.worst(self._probabilities) for check in self._logits)
            shifted = (check.worst(self._probabilities, column) for check in self._shifted)
            found = [ordinary, batch, column, *logits, *shifted, *self._movement.worst(self._probabilities), ranking]
        return tuple(part for part in (*found, self._of_integers.worst()) if part and part.error)
