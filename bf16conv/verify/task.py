"""Scores both models at the user's own task: accuracy on labels, or a function of theirs."""

import copy
import inspect
import math
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from numbers import Integral
from typing import Any

import numpy as np

from bf16conv.backends.interface import Outputs
from bf16conv.data.batches import NAMES, Batch
from bf16conv.data.export import Export
from bf16conv.data.labels import ClassNames
from bf16conv.data.sources import as_array, prefixed
from bf16conv.numerics.formats import Array, is_real
from bf16conv.support.errors import Error, suggest

# From a batch's outputs and the batch with its extra keys; higher is better. It may also take `reference`.
# Of several named figures, the first is the score.
Score = Callable[..., float | Mapping[str, float]]
_LISTED_FLIPS = 100
_STANDARD_ERRORS = 3
_NEARLY = 1e-3  # a score may miss its best by this much, as one with an epsilon in its divisor does


@dataclass(frozen=True, kw_only=True)
class Flip:
    """A sample on which the two models disagree."""

    batch: str
    index: tuple[int, ...]
    label: int | str
    original: int | str
    converted: int | str
    sample: str | None = None  # the line or the file, in raw data


@dataclass(frozen=True, kw_only=True)
class Figure:
    name: str
    original: float
    converted: float


@dataclass(frozen=True, kw_only=True)
class TaskScore:
    name: str
    original: float
    converted: float
    figures: tuple[Figure, ...] = ()  # if the metric names some
    suspect: bool = False  # it compares with the reference, and does not give that its best score
    samples: int | None = None  # that a built-in metric counted: labels, boxes or tokens
    chance: float | None = None  # of accuracy, as the rest are: what predictions unrelated to the labels would score
    flips: int | None = None
    flipped: tuple[Flip, ...] = ()

    @property
    def drop(self) -> float:
        return self.original - self.converted

    @property
    def is_by_chance(self) -> bool:
        """Luck can lift a few samples far above chance, so halfway from there to all right is always enough."""
        if self.chance is None or not self.samples:
            return False
        luck = _STANDARD_ERRORS * math.sqrt(self.chance * (1 - self.chance) / self.samples)
        return self.original <= self.chance + min(luck, (1 - self.chance) / 2)


class OwnScore:
    """The mean over the batches. Further figures that are whole numbers are counts, and are added up."""

    def __init__(self, function: Score, name: str) -> None:
        self._function, self._name = function, name
        self._takes_reference = "reference" in inspect.signature(function).parameters
        self._scored: list[list[dict[str, float]]] = []  # by batch, then by model

    def add(self, batch: Batch, expected: Outputs, actual: Outputs) -> None:
        self._scored.append([self._figures(outputs, batch, expected) for outputs in (expected, actual)])
        if any(list(figures) != list(self._scored[0][0]) for figures in self._scored[-1]):
            raise Error(
                f"{batch.label}: the metric {self._name} must return the same names in the same order each time"
            )

    def result(self) -> TaskScore:
        figures = []
        for at, name in enumerate(self._scored[0][0]):
            values = np.array([[side[name] for side in sides] for sides in self._scored])
            original, converted = (values.sum(0) if at and values.dtype.kind == "i" else values.mean(0)).tolist()
            figures.append(Figure(name=name, original=original, converted=converted))
        first = figures[0]
        named = tuple(figures) if first.name else ()
        suspect = self._takes_reference and not _is_best(first.original, first.converted)
        return TaskScore(
            name=self._name, original=first.original, converted=first.converted, figures=named, suspect=suspect
        )

    def _figures(self, outputs: Outputs, batch: Batch, expected: Outputs) -> dict[str, float]:
        """The function gets copies, since it may work in place."""
        reference = {"reference": copy.deepcopy(expected)} if self._takes_reference else {}
        score = self._function(copy.deepcopy(outputs), copy.deepcopy(batch.held), **reference)
        named: Mapping[Any, Any] = score if isinstance(score, Mapping) and score else {"": score}
        try:
            return {str(key): int(n) if isinstance(n, Integral) else float(n) for key, n in named.items()}
        except (TypeError, ValueError) as error:
            kinds = ", ".join(dict.fromkeys(type(figure).__name__ for figure in named.values()))
            raise Error(f"the metric {self._name} must return one number, or a dict of numbers, not {kinds}") from error


def _is_best(own: float, other: float) -> bool:
    """Whether a comparison of float32 with itself can have scored so: 1 as a share, or 0 as a negated distance."""
    return not (own < -_NEARLY or _NEARLY < own < 1 - _NEARLY or other > own + _NEARLY * max(abs(own), 1))


class Accuracy:
    """Over all samples. A negative label, such as -100 for padding, is left out."""

    def __init__(self, key: str, names: list[str], export: Export) -> None:
        """The first of the outputs `names` that fits the labels is the prediction."""
        self._key, self._names, self._export = key, names, export
        self._counts: tuple[Counter[Any], Counter[Any]] = Counter(), Counter()  # of the labels, and of the predictions
        self._right, self._samples, self._flips = np.zeros(2), 0, 0
        self._flipped: list[Flip] = []

    def add(self, batch: Batch, expected: Outputs, actual: Outputs) -> None:
        given = labels_of(batch, self._key)
        if _holds_text(given) and not any(_holds_text(expected[name]) for name in self._names):
            given = self._numbered(batch, given)
        for name in self._names:
            if reading := _reading(expected[name], given):
                break
        else:
            shapes = ", ".join(f"{name!r} {list(np.shape(expected[name]))}" for name in self._names[:4])
            raise Error(
                f"{batch.label}: the labels {self._key!r}, {given.dtype} {list(given.shape)}, are no classes of any "
                f"output: {shapes}. The highest label is {max(given.ravel().tolist(), default=None)!r}"
            )
        labels, predict = reading
        counted = labels >= 0 if labels.dtype.kind == "i" else np.ones(labels.shape, bool)
        before = predict(expected[name])
        comparable = np.shape(actual[name]) == np.shape(expected[name])  # a changed shape fails on its own
        after = predict(actual[name]) if comparable else np.full_like(before, -1)
        self._samples += int(counted.sum())
        for counts, classes in zip(self._counts, (labels, before), strict=True):
            counts.update(dict(zip(*np.unique(classes[counted], return_counts=True), strict=True)))
        self._right += [np.count_nonzero((found == labels) & counted) for found in (before, after)]
        flipped = np.argwhere((before != after) & counted)
        self._flips += len(flipped)
        for index in map(tuple, flipped[: _LISTED_FLIPS - len(self._flipped)].tolist()):
            label, original, converted = (array[index].item() for array in (labels, before, after))
            sample = batch.sample_name(index[0]) if len(labels) == len(batch.extras.get(NAMES, ())) else None
            self._flipped.append(
                Flip(batch=batch.label, index=index, label=label, original=original, converted=converted, sample=sample)
            )

    def result(self) -> TaskScore:
        if not self._samples:
            raise Error(f"the labels {self._key!r} hold no class from 0 up")
        original, converted = (self._right / self._samples).tolist()
        return TaskScore(
            name="accuracy",
            original=original,
            converted=converted,
            samples=self._samples,
            chance=self._chance(),
            flips=self._flips,
            flipped=tuple(self._flipped),
        )

    def _chance(self) -> float:
        """Where all labels are one class, a model that always names it may well be right, so a coin is the rival."""
        labels, predictions = self._counts
        agreement = sum(int(count) * int(predictions[name]) for name, count in labels.items()) / self._samples**2
        return agreement if len(labels) > 1 else 1 / max(len(predictions), 2)

    @cached_property
    def _classes(self) -> ClassNames:
        return ClassNames(self._export)

    def _numbered(self, batch: Batch, labels: Array) -> Array:
        numbers = np.zeros(labels.shape, np.int64)
        for index, label in np.ndenumerate(labels):
            with prefixed(f"{batch.sample_name(index[0]) or batch.label}: "):
                numbers[index] = self._classes.number(str(label))
        return numbers


def _holds_text(given: Any) -> bool:
    return isinstance(given, np.ndarray) and given.size > 0 and isinstance(given.flat[0], str)


def real_tokens(batch: Batch, shape: tuple[int, ...]) -> Array:
    """Which of the [batch, length] places are no padding."""
    masks = (array for key, array in batch.feed.items() if "mask" in key and np.shape(array) == shape)
    return np.asarray(next(masks, np.ones(shape)) != 0)


def labels_of(batch: Batch, key: str) -> Array:
    held = batch.held
    if key not in held:
        hint = suggest(key, map(str, held)) or f" It holds: {', '.join(map(str, held))}."
        raise Error(f"{batch.label}: holds no labels {key!r}.{hint}")
    with prefixed(f"{batch.label}: the labels' entry {key!r} "):
        return np.atleast_1d(as_array(held[key]))


def _reading(output: Any, labels: Array) -> tuple[Array, Callable[[Array], Array]] | None:
    """The labels as classes, and how to read the same from this output; None if it does not fit them."""
    if not isinstance(output, np.ndarray) or (output.dtype.kind in "OUS") != (labels.dtype.kind in "OUS"):
        return None
    if output.dtype.kind in "OUS":
        fits = output.size == labels.size
        return (labels.astype(str).ravel(), lambda held: held.astype(str).ravel()) if fits else None
    if (labels != np.round(labels.astype(np.float64))).any():
        return None
    classes = labels.astype(np.int64)
    classes = classes[..., 0] if classes.ndim > 1 and classes.shape[-1] == 1 else classes
    if not is_real(output.dtype):  # it names the class itself
        return (
            (classes, lambda held: held.astype(np.int64).reshape(classes.shape)) if output.size == labels.size else None
        )
    if output.shape == classes.shape and output.ndim > 1 and (classes.sum(-1) == 1).all():  # one-hot
        return classes.argmax(-1), lambda held: best_classes(held, -1)
    if output.size == classes.size and classes.max() <= 1:  # yes or no, from a probability or from a logit
        threshold = 0.5 if output.min() >= 0 and output.max() <= 1 else 0
        return classes, lambda held: np.where(np.isnan(held), -1, held > threshold).reshape(classes.shape)
    for axis in (-1, 1)[: output.ndim]:
        rest = np.delete(output.shape, axis).tolist()
        if [n for n in rest if n != 1] == [n for n in classes.shape if n != 1] and classes.max() < output.shape[axis]:
            return classes, lambda held, axis=axis: best_classes(held, axis).reshape(classes.shape)
    return None


def best_classes(scores: Array, axis: int) -> Array:
    """A row with a NaN names no class."""
    return np.where(np.isnan(scores).any(axis), -1, scores.argmax(axis))
