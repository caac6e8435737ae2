"""How far one tensor is from its reference, accumulated in float64 over any number of batches."""

import math
import textwrap
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from bf16conv.metrics.classes import Classes
from bf16conv.metrics.parts import Part, Parts
from bf16conv.numerics.formats import BFLOAT16, FLOAT16, SURELY_A_MASK, Array, is_real, widen
from bf16conv.support.diagnostics import FrozenDict

_CHUNK = 1 << 13  # elements; float64 copies of this size stay in the cache, and BLAS starts no threads for them
_LONG_CHUNK, _ROW = 1 << 16, 512
_ONES = np.ones(_ROW, np.float32)


@dataclass(frozen=True, kw_only=True)
class OutputError:
    """One output's error over all batches. A figure that does not apply is None; see docs/report.md."""

    name: str
    rel_l2: float | None
    snr_db: float | None
    cosine: float | None
    max_abs: float | None
    mean_abs: float | None
    top1: float | None
    top5: float | None
    mismatches: int | None
    not_close: int | None
    elements: int
    new_nan: int
    new_inf: int
    lost_inf: int
    lost_nan: int
    old_non_finite: int
    uncompared: int  # of those, all but -Inf, which is a mask
    shape_change: str | None
    type_change: str | None
    worst_batch: str | None
    worst_rel_l2: float | None
    spread: float | None
    parts: tuple[Part, ...]
    histogram: dict[int, int] = field(repr=False)

    @property
    def faults(self) -> str:
        """The changes that fail the check whatever the tolerance, in words."""
        changes = {"the type": self.type_change, "the shape": self.shape_change}
        counts = {
            "new NaN": self.new_nan,
            "new Inf": self.new_inf,
            "Inf lost": self.lost_inf,
            "NaN lost": self.lost_nan,
        }
        found = [f"{what} {change}" for what, change in changes.items() if change]
        return ", ".join([*found, *(f"{count:,} {what}" for what, count in counts.items() if count)])


@dataclass(slots=True)
class Moments:
    """Of one run's finite values."""

    total: float = 0.0
    squares: float = 0.0
    low: float = math.inf
    high: float = -math.inf

    def summary(self, count: int) -> dict[str, float | None]:
        if not count:
            return dict.fromkeys(("mean", "std", "min", "max"))
        mean = self.total / count
        return {
            "mean": mean,
            "std": math.sqrt(max(self.squares / count - mean * mean, 0)),
            "min": self.low,
            "max": self.high,
        }


class Difference:
    def __init__(
        self,
        *,
        interior: bool = False,
        closeness: tuple[float, float] | None = None,
        classes: Classes = Classes.NO,
        are_logits: bool = False,
    ) -> None:
        """`interior` is for an inner tensor, where a clamped mask is no error. `closeness` is (atol, rtol)."""
        self._interior, self._closeness, self._classes = interior, closeness, classes
        self._parts = None if interior else Parts(classes, are_logits=are_logits)
        self.reference, self.other = Moments(), Moments()
        self.elements = self.compared = self.old_non_finite = self._uncompared = 0
        self.new_nan = self.new_inf = self.lost_inf = self.lost_nan = 0
        self.noise = self._product = self._absolute = self._largest = 0.0
        self._not_close = self._rows = self._top1 = 0
        self.overflows = 0  # new infinities that were no mask
        self._top5: int | None = None
        self.mismatches: int | None = None
        self.shape_change: str | None = None
        self.type_change: str | None = None
        self._worst: tuple[float, str] | None = None
        self._exponents: Counter[int] = Counter()

    @property
    def broken(self) -> bool:
        return bool(self.new_nan or self.new_inf or self.lost_inf or self.shape_change or self.type_change)

    @property
    def rel_l2(self) -> float:
        return math.inf if self.broken else _ratio(self.noise, self.reference.squares)

    def add(self, reference: Any, other: Any, label: str = "") -> float:
        """Returns this batch's relative L2 error."""
        before = (self.noise, self.reference.squares, self.new_nan + self.new_inf + self.lost_inf)
        first, second = _tensors(reference), _tensors(other)
        shapes = [[list(tensor.shape) for tensor in side] for side in (first, second)]
        if (kinds := (_kind(reference), _kind(other)))[0] != kinds[1]:
            self.type_change = self.type_change or " became ".join(textwrap.shorten(kind, 80) for kind in kinds)
            error = math.inf
        elif shapes[0] != shapes[1]:
            was, now = (side[0] if len(side) == 1 else side[:4] for side in shapes)
            self.shape_change = self.shape_change or f"{was} became {now}"
            error = math.inf
        else:
            for a, b in zip(first, second, strict=True):
                self._add_tensor(a, b, label)
            error = _ratio(self.noise - before[0], self.reference.squares - before[1])
            error = math.inf if self.new_nan + self.new_inf + self.lost_inf > before[2] else error
        if self._worst is None or error > self._worst[0]:
            self._worst = (error, label)
        return error

    def _add_tensor(self, a: Array, b: Array, label: str) -> None:
        self.elements += a.size
        if self._parts:
            self._parts.add(a, b, label)
        if is_real(a.dtype):
            self._rank(a, b)
        else:
            self.mismatches = (self.mismatches or 0) + int(np.count_nonzero(a != b))
            if a.dtype.kind in "OUS":
                return
        a, b = a.reshape(-1), b.reshape(-1)
        with np.errstate(all="ignore"):
            if self._interior and a.dtype == b.dtype == np.float32:
                for start in range(0, a.size, _LONG_CHUNK):
                    self._add_layer_chunk(a[start : start + _LONG_CHUNK], b[start : start + _LONG_CHUNK])
                return
            for start in range(0, a.size, _CHUNK):
                self._add_chunk(a[start : start + _CHUNK], b[start : start + _CHUNK])

    def _add_layer_chunk(self, a: Array, b: Array) -> None:
        """The same in float32, which is exact enough for a table of layers. Rows of it are summed in float64."""
        low, high = (a.min(), b.min()), (a.max(), b.max())
        peak = max(-low[0], -low[1], *high)
        if a.size % _ROW or not (1e-10 < peak < FLOAT16.largest and np.isfinite([low, high]).all()):
            for start in range(0, a.size, _CHUNK):
                self._add_chunk(a[start : start + _CHUNK], b[start : start + _CHUNK])
            return
        a, b = a.reshape(-1, _ROW), b.reshape(-1, _ROW)
        error = a - b
        self.compared += a.size
        self.noise += _dot(error, error)
        self._product += _dot(a, b)
        self._largest = max(self._largest, float(error.max()), -float(error.min()))
        for moments, values, least, most in zip((self.reference, self.other), (a, b), low, high, strict=True):
            moments.squares += _dot(values, values)
            moments.total += _dot(values, _ONES)
            moments.low, moments.high = min(moments.low, float(least)), max(moments.high, float(most))

    def _add_chunk(self, a: Array, b: Array) -> None:
        # Past 2**53, integers that differ become one float64.
        exact = (
            np.maximum(a, b).astype(np.uint64) - np.minimum(a, b).astype(np.uint64) if a.dtype.kind in "iu" else None
        )
        a, b = a.astype(np.float64), b.astype(np.float64)
        squares = (a @ a, b @ b)
        if not squares[0] + squares[1] < (FLOAT16.largest if self._interior else BFLOAT16.saturation) ** 2:
            a, b = self._ordinary(a, b)
            squares = (a @ a, b @ b)
        if not a.size:
            return
        error = a - b if exact is None else exact.astype(np.float64)
        self.compared += a.size
        self.noise += float(error @ error)
        for moments, values, energy in zip((self.reference, self.other), (a, b), squares, strict=True):
            moments.squares += float(energy)
            if self._interior:
                moments.total += float(values.sum())
                moments.low, moments.high = (
                    min(moments.low, float(values.min())),
                    max(moments.high, float(values.max())),
                )
        np.abs(error, out=error)
        self._product += float(a @ b)
        self._absolute += float(error.sum())
        self._largest = max(self._largest, float(error.max()))
        if self._closeness:
            self._not_close += int(np.count_nonzero(error > self._closeness[0] + self._closeness[1] * np.abs(a)))
        if not self._interior:
            counts = np.bincount(error.view(np.int64) >> 52, minlength=1)[1:]  # by exponent; exact values aside
            filled = np.flatnonzero(counts)
            self._exponents.update(dict(zip((filled - 1022).tolist(), counts[filled].tolist(), strict=True)))

    def _ordinary(self, a: Array, b: Array) -> tuple[Array, Array]:
        """Count the NaNs and infinities, and leave the pairs of ordinary numbers."""
        finite, same_sign = np.isfinite(a), np.sign(a) == np.sign(b)
        masked = np.zeros_like(finite)
        if self._interior:
            is_mask = (np.abs(a) >= SURELY_A_MASK) | (a == -FLOAT16.largest)
            in_float16 = is_mask & (np.abs(b) >= FLOAT16.saturation / 2) & (np.abs(b) <= 2 * FLOAT16.largest)
            in_bfloat16 = (np.abs(a) >= BFLOAT16.saturation) & (np.abs(b) >= BFLOAT16.saturation / 2)
            masked = np.isfinite(b) & same_sign & (in_float16 | in_bfloat16)
            self.overflows += int(np.count_nonzero(np.isinf(b) & finite & ~is_mask))
        self.new_nan += int(np.count_nonzero(np.isnan(b) & ~np.isnan(a)))
        self.new_inf += int(np.count_nonzero(np.isinf(b) & finite))
        self.lost_inf += int(np.count_nonzero(np.isinf(a) & (a != b) & ~np.isnan(b) & ~masked))
        self.lost_nan += int(np.count_nonzero(np.isnan(a) & ~np.isnan(b)))
        self.old_non_finite += int(np.count_nonzero(~finite))
        self._uncompared += int(np.count_nonzero(~finite & ~np.isneginf(a)))
        kept = finite & np.isfinite(b) & ~masked
        return a[kept], b[kept]

    def _rank(self, a: Array, b: Array) -> None:
        axis = self._classes.axis(a.ndim)
        if axis is None or a.shape[axis] < 2 or not a.size:
            return
        best, found = a.argmax(axis, keepdims=True), b.argmax(axis, keepdims=True)
        names_a_class = ~np.isnan(np.take_along_axis(b, found, axis))  # argmax takes the first NaN for the best
        self._rows += best.size
        self._top1 += int(np.count_nonzero((best == found) & names_a_class))
        if a.shape[axis] > 5:
            score = np.take_along_axis(b, best, axis)
            classes: Array = np.indices(b.shape, sparse=True)[axis]
            ahead = (b > score) | ((b == score) & (classes < best))  # a tie goes to the first, as in argmax
            within = (ahead.sum(axis, keepdims=True) < 5) & names_a_class
            self._top5 = (self._top5 or 0) + int(np.count_nonzero(within))

    def result(self, name: str) -> OutputError:
        measured = bool(self.compared)
        rel_l2 = self.rel_l2 if measured or self.broken or not self.elements else None
        norms = math.sqrt(self.reference.squares) * math.sqrt(self.other.squares)
        return OutputError(
            name=name,
            rel_l2=rel_l2,
            snr_db=None if rel_l2 is None else -20 * math.log10(rel_l2) if rel_l2 else math.inf,
            cosine=None
            if not measured
            else 1.0
            if not self.noise
            else min(self._product / norms, 1.0)
            if norms
            else 0.0,
            max_abs=self._largest if measured else None,
            mean_abs=self._absolute / self.compared if measured else None,
            top1=self._top1 / self._rows if self._rows else None,
            top5=None if self._top5 is None else self._top5 / self._rows,
            mismatches=self.mismatches,
            not_close=self._not_close if self._closeness else None,
            elements=self.elements,
            new_nan=self.new_nan,
            new_inf=self.new_inf,
            lost_inf=self.lost_inf,
            lost_nan=self.lost_nan,
            old_non_finite=self.old_non_finite,
            uncompared=self._uncompared,
            shape_change=self.shape_change,
            type_change=self.type_change,
            parts=self._parts.worst() if self._parts else (),
            spread=self._parts.spread.standard_error() if self._parts else None,
            worst_batch=self._worst[1] if self._worst else None,
            worst_rel_l2=self._worst[0] if self._worst else None,
            histogram=FrozenDict(sorted(self._exponents.items())),
        )


def relative_error(reference: Any, other: Any) -> float:
    """Relative L2 error of one value, and nothing else; inf for a new NaN or Inf or a changed shape."""
    if isinstance(reference, np.ndarray) and isinstance(other, np.ndarray):
        if reference.dtype == other.dtype == np.float32 and reference.shape == other.shape:
            noise, signal, a, b = 0.0, 0.0, reference.reshape(-1), other.reshape(-1)
            with np.errstate(all="ignore"):
                for start in range(0, a.size, _LONG_CHUNK):
                    error = (part := a[start : start + _LONG_CHUNK]) - b[start : start + _LONG_CHUNK]
                    noise, signal = (
                        noise + float(np.einsum("i,i", error, error)),
                        signal + float(np.einsum("i,i", part, part)),
                    )
            if noise < 1e30 and 1e-20 < signal < 1e30:  # within what float32 sums well enough to rank by
                return _ratio(noise, signal)
        elif not is_real(reference.dtype) and reference.shape == other.shape:
            return _ratio(float(np.count_nonzero(reference != other)), reference.size)
    return Difference(interior=True).add(reference, other)


def _dot(rows: Array, other: Array) -> float:
    return float(np.vecdot(rows, other).sum(dtype=np.float64))


def _ratio(noise: float, signal: float) -> float:
    ratio = math.sqrt(noise / signal) if signal > 0 else math.inf if noise > 0 else 0.0
    return math.inf if math.isnan(ratio) else ratio


def _kind(value: Any) -> str:
    """What a caller gets, apart from shapes and the widths of floats."""
    if isinstance(value, list):
        return f"a sequence of {_kind(value[0])}" if value else "an empty sequence"
    if isinstance(value, dict):
        return f"a map with the labels {', '.join(map(str, sorted(value)))}"
    if value is None:
        return "nothing"
    dtype = np.asarray(value).dtype
    return "float" if is_real(dtype) else "string" if dtype.kind in "OUS" else dtype.name


def _tensors(value: Any) -> list[Array]:
    """A tensor, sequence, optional or map as a list of arrays."""
    if value is None:
        return []
    if isinstance(value, list):
        return [tensor for item in value for tensor in _tensors(item)]
    if isinstance(value, dict):
        return [np.array([[value[key] for key in sorted(value)]])]
    array = widen(np.asarray(value))
    return [np.stack([array.real, array.imag], -1) if array.dtype.kind == "c" else array]
