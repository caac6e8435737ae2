"""Columns with large values hide the error in a small one, and batches with large values do the same.

A slice is the part of an output at one index of an axis, or one batch. Its signal and noise are the sums of squares of
its reference values and of their errors.
"""

import heapq
import math
from dataclasses import dataclass, replace

import numpy as np

from bf16conv.metrics.classes import Classes
from bf16conv.metrics.parts.part import FLOAT32_NOISE, Pair, Part, per_index, worst_of
from bf16conv.numerics.formats import Array

# The accepted probability that a slice is small only by luck, so that ordinary rounding looks large in it.
_CHANCE = 1e-4
_STANDS_OUT = 20  # times the noise of the other slices
_SMALLEST_PROBABILITY = 0.02  # an error in a probability that anyone would notice
_READ_SINGLY = 128  # more columns than this are taken for one vector, in which a tiny one does not matter
_FAINTEST_FEATURE = 0.01
_FAINT = 32  # a value is faint if it is so many times smaller than its batch's typical one
_MOSTLY_SHIFT = 1.1  # times the error without the shift
_KEPT_BATCHES = 16
_WINDOW = 65  # neighbouring slices that are judged together with the one in their middle


@dataclass
class _Slices:
    signal: Array
    noise: Array
    values: Array  # how many of each are not zero
    faint: Array  # and how many of those are far below their batch's typical size

    def worst(
        self, whole: "_Slices", count: int, probabilities: bool, *, only_small: bool = False
    ) -> tuple[int, float]:
        """The index and the error of the worst of these, which are among `count` slices that sum to `whole`."""
        size, typical = np.sqrt(self.signal / self.values), np.sqrt(whole.signal / whole.values)
        others_noise = np.maximum(whole.noise - self.noise, 0) / (whole.values - self.values)
        # Behind a gate such as SiLU, tiny values are common everywhere.
        chance_of_one = np.maximum(size / typical, (whole.faint - self.faint) / (whole.values - self.values))
        small_by_nature = self.values * np.log(chance_of_one) < math.log(_CHANCE / count)
        ample = self.values >= 16
        noisiest = self.noise / self.values > _STANDS_OUT**2 * others_noise
        real = size > (FLOAT32_NOISE if count <= _READ_SINGLY else _FAINTEST_FEATURE) * np.minimum(typical, 1)
        if only_small:
            real &= size < typical / 8
        if probabilities:
            real &= self.noise / self.values > _SMALLEST_PROBABILITY**2
        alone = np.sqrt(self.noise / self.signal)
        errors = np.where(real & (small_by_nature | ample), alone, 0)
        if (by_noise_only := real & noisiest & ~(small_by_nature | ample)).any():
            errors = np.where(by_noise_only, self._among_neighbours(alone), errors)
        return int(errors.argmax()), float(errors.max())

    def _among_neighbours(self, alone: Array) -> Array:
        """A waveform's value at a zero crossing is tiny beside its noise. So shared noise is judged over a window."""
        if len(alone) <= _READ_SINGLY:
            return alone
        signal, noise = (np.convolve(sums, np.ones(_WINDOW), "same") for sums in (self.signal, self.noise))
        shared = self.noise < _STANDS_OUT**2 * (noise - self.noise) / (_WINDOW - 1)
        return np.where(shared, np.sqrt(noise / signal), alone)

    def total(self) -> "_Slices":
        return _Slices(*(sums.sum() for sums in vars(self).values()))

    def __add__(self, other: "_Slices") -> "_Slices":
        return _Slices(*map(np.add, vars(self).values(), vars(other).values()))


def _sliced(pair: Pair, axis: int, class_axis: int | None = None) -> _Slices:
    values, error = pair.along(axis)
    if class_axis and class_axis != axis:
        error = _without_shift(values, error, class_axis)
    squares, nonzero = values * values, values != 0
    faint = nonzero & (squares < squares.mean() / _FAINT**2)
    return _Slices(*(per_index(array, axis) for array in (squares, error * error, nonzero, faint)))


def _vocabulary_axis(pair: Pair) -> int | None:
    """The axis that could hold a language model's logits, going by the shape. Shifting all of those is harmless."""
    axis = Classes.YES.axis(len(pair.shape))
    return axis if axis and pair.shape[axis] > _READ_SINGLY else None


def _without_shift(values: Array, error: Array, axis: int) -> Array:
    """Each row's error, scaled down to that of the differences within the row if those are more accurate."""
    signal, noise = (np.square(array).mean(axis, keepdims=True) for array in (values, error))
    of_differences = error.var(axis, keepdims=True) / values.var(axis, keepdims=True)
    scaled: Array = error * np.sqrt(np.fmin(of_differences * signal / noise, 1))
    return scaled


class ShiftedColumns:
    """Reports what `Columns` ignores as a harmless shift of all logits, for an output that may not hold logits."""

    def __init__(self) -> None:
        self._columns = Columns(forgives_shifts=False)

    def add(self, pair: Pair) -> None:
        if _vocabulary_axis(pair):
            self._columns.add(pair)

    def worst(self, probabilities: bool, forgiven: Part | None) -> Part | None:
        part = self._columns.worst(probabilities)
        is_shift = part and part.error > _MOSTLY_SHIFT * (forgiven.error if forgiven else 0)
        return replace(part, kind="shifted column") if part and is_shift else None


class Logits:
    """Finds a decoder's worst token. It is kept apart from the worst sample, since it is judged more mildly."""

    def __init__(self) -> None:
        self._columns = Columns(slice(-1, None))

    def add(self, pair: Pair) -> None:
        self._columns.add(pair)

    def worst(self, probabilities: bool) -> Part | None:
        return replace(part, kind="logit") if (part := self._columns.worst(probabilities)) else None


class Columns:
    """Finds the worst sample, channel or column. Channels and columns are summed over the batches, and samples not."""

    def __init__(self, axes: slice = slice(None), *, forgives_shifts: bool = True) -> None:
        self._axes, self._forgives_shifts = axes, forgives_shifts
        self._open: dict[tuple[int, int], _Slices] = {}  # by rank and axis
        self._closed: dict[bool, Part | None] = {False: None, True: None}  # by whether they are probabilities
        self._seen: set[tuple[float, float]] = set()

    def add(self, pair: Pair) -> None:
        # A repeated batch, such as the cache of a start token, is no new evidence that a value is always small.
        pair = pair.without_repeats()
        values, error = pair.along(-1)
        if (fingerprint := (float(values.sum()), float(np.vdot(values, error)))) in self._seen and fingerprint[1]:
            return
        self._seen.add(fingerprint)
        for axis, size in list(enumerate(pair.shape))[self._axes]:
            key = (len(pair.shape), axis)
            if size == 1 or 1 < axis < len(pair.shape) - 1:  # rows of an image
                continue
            slices = _sliced(pair, axis, _vocabulary_axis(pair) if self._forgives_shifts else None)
            if axis == 0 and len(pair.shape) > 1:
                self._close(key, slices, f" in {pair.label}")
            elif (earlier := self._open.get(key)) and len(earlier.signal) == size:
                self._open[key] = earlier + slices
            else:
                if earlier:
                    self._close(key, earlier)
                self._open[key] = slices

    def worst(self, probabilities: bool) -> Part | None:
        still_open = (_worst_column(key, slices, probabilities) for key, slices in self._open.items())
        return worst_of([self._closed[probabilities], *still_open])

    def _close(self, key: tuple[int, int], slices: _Slices, place: str = "") -> None:
        for probabilities, earlier in self._closed.items():
            self._closed[probabilities] = worst_of([earlier, _worst_column(key, slices, probabilities, place)])


def _worst_column(key: tuple[int, int], slices: _Slices, probabilities: bool, place: str = "") -> Part:
    rank, axis = key
    # In a tensor of rank 3 or more, axis 1 holds channels or positions. Single positions can be far off even in a good
    # sequence model, so there only slices with small values count.
    index, error = slices.worst(slices.total(), len(slices.signal), probabilities, only_small=0 < axis < rank - 1)
    subscript = ", ".join(str(index) if other == axis else ":" for other in range(rank))
    return Part("column", f"the slice [{subscript}]{place}", error)


class Batches:
    def __init__(self) -> None:
        self._whole, self._count = _Slices(*np.zeros(4)), 0
        self._worst: list[tuple[float, str, list[float]]] = []  # a heap

    def add(self, pair: Pair) -> None:
        batch = _sliced(pair, -1).total()
        self._whole, self._count = self._whole + batch, self._count + 1
        if batch.signal:
            sums = [float(total) for total in vars(batch).values()]
            keep = heapq.heappush if len(self._worst) < _KEPT_BATCHES else heapq.heappushpop
            keep(self._worst, (sums[1] / sums[0], pair.label, sums))

    def worst(self, probabilities: bool) -> Part | None:
        if self._count < 2 or not self._worst:
            return None
        kept = _Slices(*np.array([sums for _, _, sums in self._worst]).T)
        index, error = kept.worst(self._whole, self._count, probabilities)
        return Part("batch", self._worst[index][1], error)
