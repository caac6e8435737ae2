"""Reads a detector's outputs as boxes, and matches those of two models."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from bf16conv.backends.interface import Outputs
from bf16conv.metrics.matching import pair_rows
from bf16conv.numerics.formats import Array, is_real
from bf16conv.support.errors import Error

CONFIDENT = 0.5
_SCORE_SLACK = 0.2  # a box's score may move so far, so one on the threshold is not lost
_SAME_BOX = 0.5  # an IoU
_Parts = tuple[Array, Array, Array]  # the four coordinates, the scores and the classes


class Boxes(NamedTuple):
    """Of one picture, the best first."""

    corners: Array
    scores: Array
    classes: Array


def box_reader(reference: Outputs, classes: int) -> Callable[[Outputs], Iterator[Boxes]]:
    """Works out from float32's outputs how to read either model's. `classes` is the number known, or 0."""
    arrays = {name: held for name, held in reference.items() if isinstance(held, np.ndarray) and held.ndim}
    parts = _apart(arrays, classes) or _in_one_table(arrays)
    places = parts(reference)[0] if parts else np.zeros(4)
    # Hugging Face's detectors give centres and sizes under this name.
    are_corners = "pred_boxes" not in arrays and np.sum(places[..., 2:] < places[..., :2]) <= places.size / 40
    if not parts or (not are_corners and (places[..., 2:] < 0).any()):
        shapes = ", ".join(f"{name!r} {list(held.shape)}" for name, held in list(arrays.items())[:4])
        raise Error(
            f"--metric boxes finds no decoded boxes with scores in {shapes}. It reads boxes [..., N, 4] beside scores "
            "or logits, or rows of four coordinates, a score and a class; for others, give a metric of your own"
        )

    def read(outputs: Outputs) -> Iterator[Boxes]:
        places, scores, labels = parts(outputs)
        if not are_corners:
            places = np.concatenate([places[..., :2] + half * places[..., 2:] for half in (-0.5, 0.5)], -1)
        for picture in np.ndindex(scores.shape[:-1]):
            own = scores[picture]
            best = np.argsort(-own, kind="stable")[: np.count_nonzero(own >= CONFIDENT - _SCORE_SLACK)]
            yield Boxes(places[picture][best].astype(np.float64), own[best], labels[picture][best])

    return read


def _apart(arrays: dict[str, Array], classes: int) -> Callable[[Outputs], _Parts] | None:
    """Boxes in one output, and in others their scores and classes, or a score for each class."""

    def find(words: tuple[str, ...], fits: Callable[[Array], bool], *but: str | None) -> str | None:
        names = [name for name, held in arrays.items() if name not in but and fits(held)]
        return max(names, key=lambda name: any(word in name.lower() for word in words), default=None)

    if not (boxes := find(("box",), lambda a: is_real(a.dtype) and a.ndim in {2, 3} and a.shape[-1] == 4)):
        return None
    rows = arrays[boxes].shape[:-1]
    if score := find(("score", "conf"), lambda a: is_real(a.dtype) and a.shape == rows and _are_shares(a)):
        label = find(("label", "class"), lambda a: a.shape == rows and _are_whole(a), score)
        return lambda held: (held[boxes], held[score], held[label] if label else np.zeros_like(held[score]))
    if table := find(("logit", "score", "prob", "class"), lambda a: is_real(a.dtype) and a.shape[:-1] == rows, boxes):
        shares = _class_shares(arrays[table], classes)
        return lambda held: (held[boxes], *_best(shares(held[table])))
    return None


def _class_shares(table: Array, classes: int) -> Callable[[Array], Array]:
    """How to get each class's probability, without the class that stands for no object."""
    rows, width = table.reshape(-1, table.shape[-1]), table.shape[-1]
    if _are_shares(table):
        has_background = width > 1 and len(rows) and np.allclose(rows.sum(-1), 1, atol=1e-3)
        return lambda held: np.delete(held, rows.sum(0).argmax(), -1) if has_background else held
    # DETR's last logit says "no object". Its successors have none, and score each class on its own.
    last_leads = width > 1 and np.sum(rows[:, -1] >= rows.max(-1, initial=0)) > len(rows) / 2
    if width == classes + 1 if classes else last_leads:
        return lambda held: np.exp(held - np.logaddexp.reduce(held, -1, keepdims=True))[..., :-1]
    return lambda held: (1 + np.tanh(held / 2)) / 2


def _in_one_table(arrays: dict[str, Array]) -> Callable[[Outputs], _Parts] | None:
    """Rows of coordinates and a score, then a class or each class's share. Or such columns, with no common score."""
    for name, table in arrays.items():
        if not (is_real(table.dtype) and table.ndim in {2, 3}):
            continue
        if table.ndim == 3 and 4 < table.shape[1] < table.shape[2] and _are_shares(table[:, 4:]):
            return lambda held: (held[name][:, :4].swapaxes(1, 2), *_best(held[name][:, 4:].swapaxes(1, 2)))
        if table.shape[-1] > 4 and _are_shares(table[..., 4]):
            if _are_whole(table[..., 5:6]):
                return lambda held: (held[name][..., :4], held[name][..., 4], held[name][..., 5:6].sum(-1))
            if _are_shares(table[..., 5:]):
                return lambda held: (held[name][..., :4], *_best(held[name][..., 4:5] * held[name][..., 5:]))
    return None


def _best(shares: Array) -> tuple[Array, Array]:
    return shares.max(-1), shares.argmax(-1)


def _are_shares(values: Array) -> bool:
    return bool(((values >= 0) & (values <= 1)).all())


def _are_whole(values: Array) -> bool:
    return not is_real(values.dtype) or bool((values == values.round()).all())


def match_boxes(wanted: Boxes, found: Boxes) -> tuple[Array, int, int]:
    """Gives the IoU of each pair that has a confident box, and how many confident boxes were lost and are new."""

    def cost(rows: Array, columns: Array) -> Array:
        overlap = _iou(wanted.corners[rows, None], found.corners[columns])
        moved = np.abs(wanted.scores[rows, None] - found.scores[columns])
        is_same = (
            (overlap >= _SAME_BOX) & (moved <= _SCORE_SLACK) & (wanted.classes[rows, None] == found.classes[columns])
        )
        return np.where(is_same, 1 - overlap + moved, np.inf)

    partners = pair_rows(cost, np.full(len(wanted.scores), -1), len(found.scores))
    rows = np.flatnonzero(partners >= 0)
    counted = rows[np.maximum(wanted.scores[rows], found.scores[partners[rows]]) >= CONFIDENT]
    lost, new = wanted.scores[partners < 0], np.delete(found.scores, partners[rows])
    overlaps = _iou(wanted.corners[counted], found.corners[partners[counted]])
    return overlaps, int(np.sum(lost >= CONFIDENT)), int(np.sum(new >= CONFIDENT))


def _iou(first: Array, second: Array) -> Array:
    def area(low: Array, high: Array) -> Array:
        return np.asarray(np.clip(high - low, 0, None).prod(-1))

    shared = area(np.maximum(first[..., :2], second[..., :2]), np.minimum(first[..., 2:], second[..., 2:]))
    union = area(first[..., :2], first[..., 2:]) + area(second[..., :2], second[..., 2:]) - shared
    return np.where(union > 0, shared / np.where(union > 0, union, 1), (first == second).all(-1))
