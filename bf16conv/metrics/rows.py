"""Lines up the rows of outputs that are lists, so that two close scores that change places are no error.

A row that only one model lists is lost or new. Close calls make a few of those, so they are counted apart.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from bf16conv.backends.interface import Outputs
from bf16conv.ir.graph import Model
from bf16conv.ir.lists import Listing, find_listings
from bf16conv.metrics.difference import relative_error
from bf16conv.metrics.matching import pair_alike
from bf16conv.numerics.formats import Array, is_real, widen

ROW_SLACK = 4  # so many times the tolerated error is the share of rows that may change
_MOST_LISTS = 4096  # in one batch; more are compared in place
_COLUMNS = 64  # of an output's floats, by which rows are told apart
_FEW = 4  # rows; in fewer, even one close call matters
_SURELY_SORTED = 8  # so many different values are not in order by chance
_LEVEL = 0.1  # of a column's size: its least spread, so that rounding cannot make a constant column look new


@dataclass(frozen=True, kw_only=True)
class Rows:
    """How the rows of a list fared, over all batches."""

    outputs: tuple[str, ...]  # that share them
    matched: int
    lost: int
    new: int
    reordered: int  # of those matched, in a way that close scores do not explain
    changed: float  # the share that is judged


class _Tally(NamedTuple):
    """Of one list, or the sums of several."""

    matched: float = 0
    lost: float = 0
    new: float = 0
    reordered: float = 0
    rows: float = 0
    changed: float = 0
    best_lost: float = 0  # in rows, where the nth counts 1/n as much as the first


class Lists:
    def __init__(self, model: Model, names: Sequence[str]) -> None:
        self._names, self._listings = names, find_listings(model, list(names))
        self._tallies: defaultdict[str, Array] = defaultdict(lambda: np.zeros(len(_Tally._fields)))
        self._ruined: defaultdict[str, float] = defaultdict(float)  # the share, of a list that changed in most rows

    def add(self, expected: Outputs, actual: Outputs) -> tuple[Outputs, Outputs, dict[str, float]]:
        """Counts one batch. Returns both models' outputs with only the matched rows, and what the others equal."""
        before, after, tallies = self._aligned(expected, actual)
        for name, listed in tallies.items():
            self._tallies[name] += np.sum(listed, 0)
            ruined = (each.changed / each.rows for each in listed if _FEW <= each.changed > each.rows / 2)
            self._ruined[name] = max([self._ruined[name], *ruined])
        return before, after, _as_errors(tallies)

    def errors(self, expected: Outputs, actual: Outputs) -> dict[str, float]:
        """Each output's relative error in one run. For a list, that of its matched rows, or what its changes equal."""
        before, after, tallies = self._aligned(expected, actual)
        changed = _as_errors(tallies)
        return {name: max(relative_error(before[name], after[name]), changed.get(name, 0)) for name in self._names}

    def result(self) -> tuple[Rows, ...]:
        sharing = defaultdict(list)
        for name, sums in self._tallies.items():
            matched, lost, new, reordered = map(int, sums[:4])
            changed = max(_share(_Tally(*sums)), float(self._ruined[name]))
            rows = Rows(outputs=(), matched=matched, lost=lost, new=new, reordered=reordered, changed=changed)
            sharing[rows].append(name)
        return tuple(replace(rows, outputs=tuple(names)) for rows, names in sharing.items())

    def _aligned(self, expected: Outputs, actual: Outputs) -> tuple[Outputs, Outputs, dict[str, list[_Tally]]]:
        before, after, tallies = dict(expected), dict(actual), dict[str, list[_Tally]]()
        for listing in self._listings:
            for axes in _sharing_rows(listing, expected, actual).values():
                is_list = _have_one_length(listing, axes, expected, actual)
                if not (listed := _align(listing, axes, before, after) if is_list else []):
                    continue
                tallies |= dict.fromkeys(axes, listed)
                counts = [[each.matched + each.lost for each in listed], [each.matched + each.new for each in listed]]
                for name in listing.fixed_axes.keys() - axes.keys():  # an output that counts the rows
                    held = [side[name] for side in (expected, actual) if isinstance(side[name], np.ndarray)]
                    if [each.ravel().tolist() for each in held if each.size == len(listed)] == counts:
                        after[name] = held[0].astype(held[1].dtype).reshape(held[1].shape)
        return before, after, tallies


def _as_errors(tallies: dict[str, list[_Tally]]) -> dict[str, float]:
    return {name: _share(_Tally(*np.sum(listed, 0))) / ROW_SLACK for name, listed in tallies.items()}


def _share(tally: _Tally) -> float:
    excused = tally.rows >= _FEW  # one close call
    return float(max(tally.changed - excused, tally.best_lost, 0) / max(tally.rows, 1))


def _sharing_rows(listing: Listing, expected: Outputs, actual: Outputs) -> dict[int, dict[str, int]]:
    """The outputs with their axes of rows, by the original's length. Of several, it is that which most outputs have."""
    choices = {}
    for name, fixed in listing.fixed_axes.items():
        a, b = expected[name], actual[name]
        if isinstance(a, np.ndarray) and isinstance(b, np.ndarray) and a.ndim == b.ndim and a.dtype.kind != "c":
            free = {at for at in range(a.ndim) if listing.varies and at not in fixed}
            ranked = {at for at, size in enumerate(a.shape) if size in listing.lengths} - listing.input_axes[name]
            is_table = a.ndim < 3 or (a.ndim == 3 and a.shape[2] <= _COLUMNS)  # and no picture with a blank edge
            padded = {at for at in range(a.ndim)[:2] if listing.varies and is_table and _is_padded(a.swapaxes(at, 0))}
            axes = sorted(free | ranked or padded - listing.input_axes[name])
            choices[name] = [at for at in axes if (a.shape[at], b.shape[at]) != (1, 1)] or axes[-1:]
    votes = Counter(size for name, axes in choices.items() for size in {expected[name].shape[at] for at in axes})
    groups: defaultdict[int, dict[str, int]] = defaultdict(dict)
    for name, axes in choices.items():
        if sizes := [expected[name].shape[at] for at in axes]:
            length = max(sizes, key=votes.__getitem__)
            groups[length][name] = axes[sizes.index(length)]
    return groups


def _have_one_length(listing: Listing, axes: dict[str, int], expected: Outputs, actual: Outputs) -> bool:
    """Whether the converted model's outputs changed at most in a length that the data decides, and all alike."""
    length = next(actual[name].shape[axis] for name, axis in axes.items())
    for name, axis in axes.items():
        shape, is_free = list(expected[name].shape), listing.varies and axis not in listing.fixed_axes[name]
        shape[axis] = length if is_free else shape[axis]
        if list(actual[name].shape) != shape or shape[axis] != length:
            return False
    return True


def _is_padded(rows: Array) -> bool:
    """Whether it ends in rows of one constant, as a list does that is filled up to a fixed length."""
    return len(rows) > 2 and rows.size > 0 and bool((rows[-2:] == rows[-1:].flat[0]).all())


def _unpadded(a: list[Array], b: list[Array]) -> tuple[list[Array], list[Array]]:
    if len(a[0]) != len(b[0]) or not all(map(_is_padded, a)):
        return a, b
    differing = (
        np.any([(each != own[-1]).reshape(len(own), -1).any(1) for each, own in zip(side, a, strict=True)], 0)
        for side in (a, b)
    )
    first, second = (np.flatnonzero(rows).max(initial=-1) + 1 for rows in differing)
    return [each[:first] for each in a], [each[:second] for each in b]


def _align(listing: Listing, axes: dict[str, int], before: dict[str, Any], after: dict[str, Any]) -> list[_Tally]:
    """Replaces these outputs by their matched rows, and gives each sample's tally. Else it leaves them as they are."""
    leading = [before[name].shape[:axis] for name, axis in axes.items()]
    # Only at a fixed length can each sample have a list of its own.
    is_fixed = not listing.varies or all(axis in listing.fixed_axes[name] for name, axis in axes.items())
    lead = next((n for n in range(min(axes.values()), 0, -1) if len({s[:n] for s in leading}) == 1), 0) * is_fixed
    samples, count = leading[0][:lead], math.prod(leading[0][:lead])
    if not 0 < count <= _MOST_LISTS:
        return []
    sides = [[np.moveaxis(widen(side[name]), axis, lead) for name, axis in axes.items()] for side in (before, after)]
    if any(a.dtype.kind != b.dtype.kind or _broke(a, b) for a, b in zip(*sides, strict=True)):
        return []  # compared in place, that is a fault
    tallies, kept = [], []
    for sample in np.ndindex(samples):
        a, b = _unpadded(*([each[sample] for each in side] for side in sides))
        partners, tally = _match(a, b, is_ranked=not listing.varies, is_ordered=listing.is_ordered)
        tallies.append(tally)
        kept.append([[each[partners >= 0] for each in a], [each[partners[partners >= 0]] for each in b]])
    samples = samples if len({tally.matched for tally in tallies}) == 1 else (1,) * lead
    for side, outputs in enumerate((before, after)):
        for at, (name, axis) in enumerate(axes.items()):
            rows = np.concatenate([each[side][at] for each in kept])
            rows = rows.reshape(*samples, len(rows) // math.prod(samples), *rows.shape[1:])
            outputs[name] = np.moveaxis(rows, lead, axis)
    return tallies


def _broke(a: Array, b: Array) -> bool:
    tests = (np.isnan, np.isposinf, np.isneginf) if is_real(a.dtype) else ()
    return any(test(b).any() and not test(a).any() for test in tests)


def _match(a: list[Array], b: list[Array], *, is_ranked: bool, is_ordered: bool) -> tuple[Array, _Tally]:
    """Gives each of the original's rows its partner, or -1."""
    count, other = len(a[0]), len(b[0])
    reals, ids, exact = _features(a, b)
    partners = pair_alike((reals[:count], reals[count:]), (ids[:count], ids[count:]), is_ranked=is_ranked)
    lost, new = np.flatnonzero(partners < 0), np.setdiff1d(np.arange(other), partners)
    keys = np.hstack([reals, exact])
    direction = _direction(keys[:count])
    is_ranked = is_ordered and (is_ranked or bool((direction[: reals.shape[1]] < 0).any()))
    if count == other and np.array_equal(lost, new):  # nothing moved up, so these rows are wrong, or near the cut
        wrong = lost[lost < count / 2] if is_ranked else lost
        partners[wrong] = wrong
    lost, rows = np.flatnonzero(partners < 0), np.flatnonzero(partners >= 0)
    places, own = np.argsort(np.argsort(partners[rows])), np.arange(len(rows))
    is_sorted = any(len(np.unique(column)) >= _SURELY_SORTED for column in keys[:count, direction != 0].T)
    stays_sorted = not is_ordered or (direction * _direction(keys[count:]) > 0).any()
    # Scores lie closer further down a ranking, so there a row may move further.
    allowed = 0 if is_sorted else (np.minimum(places, own) + 1) / 2
    reordered = 0 if stays_sorted else int(np.count_nonzero(np.abs(places - own) > allowed))
    order_tells = bool(direction.any()) or not reals.size  # or the rows hold all that a reader can use
    weights = 1 / np.arange(1, count + 1)
    best_lost = count * weights[lost[lost < count // 2]].sum() / weights.sum() if is_ranked and len(lost) else 0
    longest = max(count, other)
    changed = longest - len(rows) + reordered * order_tells
    return partners, _Tally(len(rows), len(lost), other - len(rows), reordered, longest, changed, best_lost)


def _features(a: list[Array], b: list[Array]) -> tuple[Array, Array, Array]:
    """Of both lists' rows: their floats in units of their spread, a number for their other values, and those values."""
    count, total = len(a[0]), len(a[0]) + len(b[0])
    reals, exact = [], list[Array]([np.zeros((total, 1), np.int64)])
    for pair in zip(a, b, strict=True):
        width = math.prod(pair[0].shape[1:])
        columns = np.concatenate([each.reshape(len(each), width)[:, :: width // _COLUMNS | 1] for each in pair])
        if not is_real(columns.dtype):
            if width <= _COLUMNS:  # a wider one, such as a mask, is not expected to be equal
                exact.append(np.unique(columns, return_inverse=True)[1].reshape(columns.shape))
        elif width and count:
            columns = np.nan_to_num(columns.astype(np.float64), posinf=0, neginf=0)
            mean, spread = columns[:count].mean(0), columns[:count].std(0)
            scale = np.hypot(spread, _LEVEL * mean) * math.sqrt(columns.shape[1])
            reals.append((columns - mean) / np.where(scale > 0, scale, 1))
    ids = np.unique(np.hstack(exact), axis=0, return_inverse=True)[1].ravel()
    return np.hstack([np.zeros((total, 0)), *reals]) / math.sqrt(len(reals) or 1), ids, np.hstack(exact)


def _direction(columns: Array) -> Array:
    """For each column, 1 if it rises, -1 if it falls, and 0 if it does both or neither."""
    steps = np.diff(columns, axis=0)
    return np.asarray((steps >= 0).all(0).astype(int) - (steps <= 0).all(0))
