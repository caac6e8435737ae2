"""Pairs the rows of two lists that hold nearly the same things, in time and memory that grow only with their length."""

from collections.abc import Callable

import numpy as np

from bf16conv.numerics.formats import Array

Cost = Callable[[Array, Array], Array]  # from row numbers of each list to a matrix, with inf where two cannot pair
_PAIRS, _LEAST_REACH = 1 << 25, 128  # past about 6,000 rows, a row's partner is sought only near its own place
_NEAR = 0.25  # unrelated rows lie about 1.4 apart
_BLOCK, _ROUNDS, _PROBED = 256, 8, 32
_DISTINCT = 2  # times as far as a row's partner, the next best row should be
_ORDER = 0.1  # the cost of moving from one end of the list to the other, which decides among rows that are alike


def pair_rows(cost: Cost, partners: Array, count: int) -> Array:
    """Fills in `partners`: for each row, one of the other list's `count` rows, or -1. The cheapest pairs come first."""
    partners, rows = partners.copy(), np.flatnonzero(partners < 0)
    for _ in range(_ROUNDS):
        free = np.setdiff1d(np.arange(count), partners)
        if not (len(rows) and len(free)):
            break
        reach = max(_PAIRS // len(rows), _LEAST_REACH)
        nearest, least = np.zeros(len(rows), int), np.zeros(len(rows))
        for start in range(0, len(rows), _BLOCK):
            block = rows[at := slice(start, start + _BLOCK)]
            first, last = (place * len(free) // len(rows) for place in (start, start + len(block)))
            window = free[max(first - reach, 0) : last + reach][: 2 * (reach + _BLOCK)]
            costs = cost(block, window) + _ORDER * np.abs(block[:, None] / len(partners) - window / count)
            nearest[at], least[at] = window[costs.argmin(1)], costs.min(1)
        asking = np.argsort(least, kind="stable")[: np.count_nonzero(np.isfinite(least))]
        taken, winners = np.unique(nearest[asking], return_index=True)
        partners[rows[asking[winners]]] = taken
        rows = np.sort(rows[np.delete(asking, winners)])
    return partners


def pair_alike(reals: tuple[Array, Array], ids: tuple[Array, Array], *, is_ranked: bool) -> Array:
    """Pairs rows whose `ids` are equal and whose `reals` are near, in units of their spread.

    Rows that their ids tell apart are paired however far they differ, so that the difference counts as an error.
    """
    (a, b), (own, other) = reals, ids
    partners, shared = np.full(len(a), -1), min(len(a), len(b))
    if not shared:
        return partners
    if min(len(a), len(b)) > 1 and all(len(np.unique(side)) == len(side) for side in ids):
        _, rows, found = np.intersect1d(own, other, return_indices=True)
        partners[rows] = found
        return partners
    # Among many close rows, some other row always fits a wrong one. So a row that fits its own place stays there.
    in_place = np.where(own[:shared] == other[:shared], np.linalg.norm(a[:shared] - b[:shared], axis=1), np.inf)
    if (typical := np.median(in_place)) <= _NEAR:
        stay = np.flatnonzero(in_place <= 3 * typical)
        partners[stay] = stay

    def distances(rows: Array, columns: Array) -> Array:
        first, second = a[rows], b[columns]
        squares = np.vecdot(first, first)[:, None] + np.vecdot(second, second) - 2 * first @ second.T
        return np.where(own[rows, None] == other[columns], np.sqrt(np.maximum(squares, 0)), np.inf)

    partners = pair_rows(distances, partners, len(b))
    if not len(rows := np.flatnonzero(partners >= 0)):
        return partners
    found = partners[rows]
    apart = np.linalg.norm(a[rows] - b[found], axis=1)
    # Where all rows are far off, that is an error to measure, and no exchange of rows.
    typical = np.median(apart) if len(rows) > 2 else 0
    partners[rows[apart > max(_NEAR, 3 * typical)]] = -1
    if is_ranked:  # at the cut, one row often gives way to its neighbour
        partners[rows[(apart > max(_NEAR / 5, 8 * typical)) & (np.minimum(rows, found) >= len(a) / 2)]] = -1
    # Where the next best row fits about as well, any list would fit. Then only the order shows that a pair is real.
    some, everything = np.unique(np.linspace(0, len(rows) - 1, _PROBED).astype(int)), np.arange(len(b))
    rivals = [distances(rows[[at]], everything)[0, everything != found[at]].min(initial=np.inf) for at in some]
    if np.median(apart[some]) * _DISTINCT > np.median(rivals):
        return _in_order(partners, len(b))
    return partners


def _in_order(partners: Array, count: int) -> Array:
    """Keeps the pairs that follow each other in both lists, and fills each gap that is equally long in both."""
    shifts = np.r_[0, np.where(partners < 0, np.nan, partners - np.arange(len(partners))), count - len(partners)]
    agrees = np.diff(shifts) == 0
    anchors = np.flatnonzero(np.r_[True, agrees[1:] & agrees[:-1], True])
    places = np.arange(1, len(partners) + 1)
    before, after = anchors[np.searchsorted(anchors, places, "right") - 1], anchors[np.searchsorted(anchors, places)]
    follows = (shifts[places] == shifts[before]) | (shifts[places] == shifts[after])
    filled = np.where(shifts[before] == shifts[after], places - 1 + shifts[before], np.where(follows, partners, -1))
    filled[1:][filled[1:] <= np.maximum.accumulate(filled)[:-1]] = -1
    return filled.astype(int)
