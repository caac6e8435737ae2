"""A part of an output with its error, and the sample of an output that the checks work on."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

import numpy as np

from bf16conv.numerics.formats import Array

Kind = Literal[
    "ordinary values",
    "small values",
    "batch",
    "column",
    "logit",
    "shifted column",
    "movement",
    "faint movement",
    "ranking",
    "rare value",
]
SAMPLE = 1 << 20  # elements of a larger output that a check looks at
FLOAT32_NOISE = 1e-6  # relative to an output's size: anything smaller is only float32's own rounding


@dataclass(frozen=True)
class Part:
    kind: Kind
    where: str
    error: float  # relative L2; for a ranking or a rare value, the share of it that was lost


def worst_of(parts: Iterable[Part | None]) -> Part | None:
    return max(filter(None, parts), key=lambda part: part.error, default=None)


class Pair:
    """One batch of one floating output."""

    def __init__(self, reference: Array, other: Array, label: str) -> None:
        self._reference, self._other = np.atleast_1d(reference), np.atleast_1d(other)
        self.shape, self.label = self._reference.shape, label
        self._whole = _cleaned(self._reference, self._other) if reference.size <= SAMPLE else None
        self._samples: dict[int, tuple[Array, Array]] = {}

    def without_repeats(self) -> "Pair":
        """Only its first sample if all its samples are equal, and otherwise itself."""
        sides = (self._reference, self._other)
        if len(self.shape) < 2 or len(self._reference) < 2 or not all((a[1] == a[0]).all() for a in sides):
            return self
        return Pair(sides[0][:1], sides[1][:1], self.label) if all((a == a[0]).all() for a in sides) else self

    def along(self, axis: int) -> tuple[Array, Array]:
        """The reference and its error in float64, whole along `axis` and thinned out along the others if large."""
        if self._whole:
            return self._whole
        axis %= len(self.shape)
        if axis not in self._samples:
            strides, sizes = [1] * len(self.shape), list(self.shape)
            sizes[axis] = 1
            while np.prod(sizes) * self.shape[axis] > SAMPLE and max(sizes) > 1:
                longest = int(np.argmax(sizes))
                strides[longest] = 2 * strides[longest] + 1  # odd, so as not to fall in step with a pattern
                sizes[longest] = -(-self.shape[longest] // strides[longest])
            index = tuple(slice(None, None, stride) for stride in strides)
            self._samples[axis] = _cleaned(self._reference[index], self._other[index])
        return self._samples[axis]


def _cleaned(reference: Array, other: Array) -> tuple[Array, Array]:
    """NaNs and infinities are counted elsewhere, and are zeros here."""
    values = reference.astype(np.float64)
    with np.errstate(all="ignore"):
        error = other - values
    if not (finite := np.isfinite(error)).all():
        values[~finite] = error[~finite] = 0
    return values, error


def per_index(values: Array, axis: int) -> Array:
    """The sum over all the other axes."""
    total: Array = values.sum(tuple(other for other in range(values.ndim) if other != axis % values.ndim))
    return total
