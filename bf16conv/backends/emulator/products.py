"""MatMul, Conv and their kin with a 16-bit accumulator.

Most sums only gather rounding noise, whose size is known. A sum of like terms may stop growing, or never start to if it
begins at a large bias. One of large terms may overflow on the way to a small result. Those are added term by term.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from bf16conv.backends.emulator import spatial
from bf16conv.backends.interface import Kernel
from bf16conv.config.targets import Method
from bf16conv.ir.graph import Node
from bf16conv.ir.ops import Work, facts
from bf16conv.ir.work import multiply_adds
from bf16conv.numerics.formats import CACHED_ELEMENTS, Array, Format
from bf16conv.numerics.sums import rounding_noise, running_sum

_LIKE_TERMS = 128  # in a shorter sum, the roundings of like terms cannot add up to much
_REPLAYED_TERMS = 1 << 16  # of one node; further sums get the error of the nearest one that was replayed


@dataclass(frozen=True)
class Terms:
    """What is known of the terms of each result. The arrays broadcast to the result."""

    count: float  # that are not zero, on average
    norm: Array  # the root of the sum of their squares, estimated
    bias: Array | float = 0.0
    at: Callable[[tuple[Array, ...]], Array] | None = None  # the terms of some results, one row each
    start: Array | None = None  # the bias, if the sums begin there; otherwise it is added afterwards

    def rows(self, places: Array, shape: tuple[int, ...]) -> Array:
        """All that the accumulators of these results get, in order."""
        assert self.at
        rows = self.at(index := np.unravel_index(places, shape))
        return rows if self.start is None else np.column_stack([np.broadcast_to(self.start, shape)[index], rows])


def accumulated(node: Node, kernel: Kernel, inputs: list[Any], format: Format, method: Method) -> Array:
    (exact,) = kernel(inputs)
    if not exact.size or not all(held.size for held in inputs[:2]):
        return format.round(np.asarray(exact))
    with np.errstate(all="ignore"):
        terms, partial_sums = _terms(node, kernel, inputs, exact, method), method.partial_sums
        result = np.require(np.atleast_1d(exact), requirements="W")
        norms, biases = (np.broadcast_to(np.asarray(x, np.float32), result.shape) for x in (terms.norm, terms.bias))
        root = np.float32(math.sqrt(terms.count))  # times the norm, this bounds the sum of the terms' sizes
        is_long = bool(terms.at) and terms.count >= _LIKE_TERMS * partial_sums
        may_overflow = bool(terms.at) and root * terms.norm.max() + _largest(terms.start) > format.largest
        may_replay = is_long or may_overflow or terms.start is not None
        suspects = np.zeros(result.shape, bool)
        for part in _parts(result.shape):
            sums, starts = result[part] - biases[part], None if terms.start is None else biases[part]
            if is_long or starts is not None:
                may_stall = is_long or np.abs(biases[part]) * root > _LIKE_TERMS * norms[part]
                suspects[part] = (np.abs(sums) > norms[part] * (root / 2)) & may_stall
            if may_overflow:
                suspects[part] |= _reach(sums, norms[part], root, starts) > format.largest
            noise = rounding_noise(sums, norms[part], max(terms.count / partial_sums - 1, 0), format, starts)
            if (may_replay and suspects[part].any()) or not np.isfinite(noise.sum()):
                noise[suspects[part] | ~np.isfinite(noise)] = 0
            noise += result[part]
            result[part] = format.round(noise)  # while it is in the cache
        if may_replay and suspects.any():
            _replay(result, np.flatnonzero(suspects), terms, format, partial_sums)
    return result.reshape(exact.shape)


def largest_partial_sum(
    node: Node, kernel: Kernel, inputs: list[Any], exact: Array, method: Method, limit: float
) -> float:
    """Of the sums that might pass `limit` on their way; 0 if there are none."""
    if not exact.size or not all(held.size for held in inputs[:2]):
        return 0.0
    with np.errstate(all="ignore"):
        count = multiply_adds(node, [np.shape(held) for held in inputs], exact.shape) / exact.size
        most = count * _largest(inputs[0]) * _largest(inputs[1]) * abs(node.get("alpha", 1.0))
        if method.starts_at_bias:
            most += _largest(exact)
        if most <= limit:  # then the costly look at each sum is needless
            return 0.0
        terms = _terms(node, kernel, inputs, exact, method)
        if not terms.at:
            return 0.0
        reach = np.nan_to_num(
            _reach(exact - terms.bias, terms.norm, math.sqrt(terms.count), terms.start), posinf=0
        ).ravel()
        found = np.flatnonzero(reach > limit)
        if not found.size:
            return 0.0
        chosen = _some(found[np.argsort(reach[found])], terms)
        return float(np.abs(np.cumsum(terms.rows(chosen, exact.shape), -1)).max())


def _reach(sums: Array, norms: Array, root: float | np.float32, starts: Array | None) -> Array:
    """How large each accumulator can get, if all its terms of one sign come first."""
    return np.asarray((np.abs(sums) + norms * root) / 2 + (0 if starts is None else np.abs(starts)))


def _largest(x: Array | None) -> float:
    return 0.0 if x is None else max(float(x.max()), -float(x.min()))


def _terms(node: Node, kernel: Kernel, inputs: list[Any], exact: Array, method: Method) -> Terms:
    terms = _products(node, kernel, inputs, exact)
    return replace(terms, start=np.asarray(terms.bias)) if method.starts_at_bias and np.any(terms.bias) else terms


def _products(node: Node, kernel: Kernel, inputs: list[Any], exact: Array) -> Terms:
    a, b, bias = inputs[0], inputs[1], inputs[2] if len(inputs) > 2 else None
    work = facts(node.kind).work
    if work is Work.PRODUCT and min(a.ndim, b.ndim) > 1:
        a, b = (x.swapaxes(-1, -2) if node.get(name) else x for x, name in ((a, "transA"), (b, "transB")))
        return _of_matrices(a, b, node.get("alpha", 1.0), 0.0 if bias is None else node.get("beta", 1.0) * bias)
    if node.op in {"Conv", "FusedConv"}:
        return _of_convolution(node, a, b, bias)
    if node.op == "MatMulNBits":
        return _of_blocks(node, *inputs)
    # Any other product, such as an Einsum, gives its squares when it runs on squares.
    factors = inputs if work is Work.EINSUM else inputs[:2]
    (squares,) = kernel([*map(np.square, factors), *(x if x is None else 0 * x for x in inputs[len(factors) :])])
    count = multiply_adds(node, [np.shape(x) for x in inputs], exact.shape) / exact.size
    return Terms(count * _density(a), np.sqrt(np.abs(squares)))


def _of_matrices(a: Array, b: Array, alpha: float, bias: Array | float) -> Terms:
    """Each row of `a` is taken to be as large as it is, and spread over the columns as all rows are."""
    squared = np.square(a)
    by_row, by_column = squared.sum(-1, keepdims=True), squared.sum(-2, keepdims=True)
    spread = by_column / np.maximum(by_column.sum(-1, keepdims=True), np.finfo(np.float32).tiny)
    step = max(CACHED_ELEMENTS * b.shape[-2] // b.size, 1)
    blocks = (slice(start, start + step) for start in range(0, b.shape[-2], step))
    weights = sum(spread[..., block] @ np.square(b[..., block, :]) for block in blocks)
    batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])

    def at(index: tuple[Array, ...]) -> Array:
        rows, columns = (np.broadcast_to(x, (*batch, *x.shape[-2:])) for x in (a, b.swapaxes(-1, -2)))
        return np.asarray(alpha * rows[(*index[:-2], index[-2])] * columns[(*index[:-2], index[-1])])

    return Terms(a.shape[-1] * _density(a), np.sqrt(by_row) * (abs(alpha) * np.sqrt(weights)), bias, at)


def _of_blocks(node: Node, a: Array, packed: Array, scales: Array, *optional: Array | None) -> Terms:
    """Each block of weights is taken to be as large, beside its scale, as those of the first columns are."""
    zeros, _, bias = (*optional, None, None, None)[:3]
    count, columns, bits, block = node.get("K"), node.get("N"), node.get("bits", 4), node.get("block_size")
    scales = scales.reshape(columns, -1)

    def unpacked(stored: Array, chosen: Array) -> Array:
        rows = stored.reshape(columns, -1)[chosen]
        if rows.dtype == np.uint8:  # the low bits come first
            rows = (rows[..., None] >> np.arange(0, 8, bits, dtype=np.uint8)) & ((1 << bits) - 1)
        return rows.reshape(len(chosen), -1).astype(np.float32)

    def steps(chosen: Array) -> Array:
        middle = 1 << (bits - 1) if zeros is None else unpacked(zeros, chosen)[:, : scales.shape[1], None]
        return np.asarray(unpacked(packed, chosen).reshape(len(chosen), -1, block) - middle)

    def at(index: tuple[Array, ...]) -> Array:
        weights = steps(index[-1]) * scales[index[-1], :, None]
        return np.asarray(a[index[:-1]] * weights.reshape(len(weights), -1)[:, :count])

    by_block = np.add.reduceat(np.square(a), np.arange(0, count, block), -1)
    squares = by_block @ np.square(scales).T * np.square(steps(np.arange(min(columns, 16)))).mean()
    return Terms(count * _density(a), np.sqrt(squares), 0.0 if bias is None else bias, at)


def _of_convolution(node: Node, x: Array, w: Array, bias: Array | None) -> Terms:
    """Each channel of a sample is taken to be equally large everywhere."""
    groups, places = node.get("group", 1), [1] * (x.ndim - 2)
    flat = x.reshape(len(x), groups, w.shape[1], -1)
    some = flat[..., :: flat.shape[-1] // 256 | 1]  # an odd stride does not fall in step with the rows
    by_channel = np.einsum("ngcp,ngcp->gcn", some, some) / some.shape[-1]
    filters = w.reshape(groups, -1, w.shape[1], math.prod(w.shape[2:]))
    weights = np.square(filters[..., 0]) if filters.shape[-1] == 1 else np.einsum("goct,goct->goc", filters, filters)
    squares = (weights @ by_channel).reshape(len(w), -1).T.reshape(len(x), -1, *places)

    def at(index: tuple[Array, ...]) -> Array:
        sample, output, *place = (part[:, None] for part in index)
        channels = output // (len(w) // groups) * w.shape[1] + np.arange(w.shape[1])
        taps = spatial.windows(node, x, list(w.shape[2:]))
        return np.concatenate(
            [
                window[(sample, channels, *place)] * np.moveaxis(w, (0, 1), (-2, -1))[tap][index[1]]
                for tap, window in taps
            ],
            1,
        )

    return Terms(w[0].size * _density(some), np.sqrt(squares), 0.0 if bias is None else bias.reshape(-1, *places), at)


def _density(x: Array) -> float:
    """Adding a zero rounds nothing, and behind a Relu many terms are zero."""
    some = x.flat[:: x.size // 2048 | 1]
    return float(np.count_nonzero(some) / some.size)


def _replay(exact: Array, places: Array, terms: Terms, format: Format, partial_sums: int) -> None:
    """Gives the sums at these places the error of adding term by term. Edits `exact`."""
    places = places[np.argsort(exact.flat[places], kind="stable")]
    rows = terms.rows(chosen := _some(places, terms), exact.shape)
    errors = running_sum(rows, format, partial_sums) - format.round(rows.sum(-1))
    nearest = np.rint(np.linspace(0, len(chosen) - 1, len(places))).astype(np.intp)
    exact.flat[places] = format.round(exact.flat[places] + errors[nearest])


def _some(places: Array, terms: Terms) -> Array:
    """As many as can be replayed, evenly spread."""
    count = min(len(places), max(int(_REPLAYED_TERMS / max(terms.count, 1)), 2))
    return np.asarray(places[np.rint(np.linspace(0, len(places) - 1, count)).astype(np.intp)])


def _parts(shape: tuple[int, ...]) -> Iterator[tuple[Any, ...]]:
    """Indices of pieces that stay in the cache over several passes."""
    axis = next(axis for axis in range(len(shape)) if math.prod(shape[axis + 1 :]) <= CACHED_ELEMENTS)
    step = CACHED_ELEMENTS // math.prod(shape[axis + 1 :])
    for leading in np.ndindex(*shape[:axis]):
        for start in range(0, shape[axis], step):
            yield (*leading, slice(start, start + step))
