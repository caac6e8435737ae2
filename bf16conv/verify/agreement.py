"""Gates that need no labels: whether a detector's boxes, and a token classifier's entities, stay."""

from collections import Counter
from contextlib import suppress

import numpy as np

from bf16conv.backends.interface import Outputs
from bf16conv.data.batches import Batch
from bf16conv.data.export import Export
from bf16conv.metrics.boxes import Boxes, box_reader, match_boxes
from bf16conv.numerics.formats import is_real
from bf16conv.support.errors import Error
from bf16conv.verify.task import Figure, TaskScore, best_classes, real_tokens


class BoxWatch:
    def __init__(self, names: list[str], export: Export) -> None:
        self._names, self._classes = names, len(export.settings().get("id2label") or ())
        self._counts, self._overlap = np.zeros(3, int), 0.0

    def add(self, batch: Batch, expected: Outputs, actual: Outputs) -> None:
        read = box_reader({name: expected[name] for name in self._names}, self._classes)
        with np.errstate(all="ignore"):
            before = list(read(expected))
            after = [Boxes(*(part[:0] for part in boxes)) for boxes in before]
            with suppress(ValueError, IndexError):  # outputs of another form hold none of the boxes
                after = [found for _, found in zip(before, read(actual), strict=True)]
            for wanted, found in zip(before, after, strict=True):
                overlaps, lost, new = match_boxes(wanted, found)
                self._counts += len(overlaps), lost, new
                self._overlap += float(overlaps.sum())

    def result(self) -> TaskScore:
        matched, lost, new = self._counts.tolist()
        overlap = Figure(name="mean IoU", original=1.0, converted=self._overlap / max(matched, 1))
        return _agreement("boxes", matched, lost, new, overlap)


class EntityWatch:
    """Counts the tokens that either model puts outside the background class."""

    def __init__(self, names: list[str], export: Export) -> None:
        """The first of the outputs `names` with scores or a class for each token is read."""
        table = export.settings().get("id2label")
        self._outside = [key for key, name in table.items() if name == "O"] if isinstance(table, dict) else []
        self._names, self._pairs = names, Counter[tuple[int, int]]()

    def add(self, batch: Batch, expected: Outputs, actual: Outputs) -> None:
        arrays = {name: held for name in self._names if isinstance(held := expected[name], np.ndarray)}
        fits = (name for name, a in arrays.items() if (a.ndim == 3 if is_real(a.dtype) else a.ndim == 2))
        if not (name := next(fits, None)):
            raise Error(f"--metric entities needs an output of [batch, tokens, classes], not {self._names[0]!r}")
        if np.shape(actual[name]) == arrays[name].shape:  # a changed shape fails on its own
            sides = (best_classes(a, -1) if a.ndim == 3 else a for a in (expected[name], actual[name]))
            is_token = real_tokens(batch, arrays[name].shape[:2])
            self._pairs.update(zip(*(side[is_token].tolist() for side in sides), strict=True))

    def result(self) -> TaskScore:
        """Without a class named O, the background is float32's commonest."""
        totals = Counter[int]()
        for (before, _), count in self._pairs.items():
            totals[before] += count
        background = self._outside[0] if self._outside else str(max(totals, key=totals.__getitem__, default=0))
        counts = Counter[tuple[bool, bool]]()
        for (before, after), count in self._pairs.items():
            counts[str(before) == background, before == after] += count
        return _agreement("entities", counts[False, True], counts[False, False], counts[True, False])


def _agreement(name: str, matched: int, lost: int, new: int, *more: Figure) -> TaskScore:
    counts = {"matched": (matched + lost, matched), "lost": (0, lost), "new": (0, new)}
    figures = (*(Figure(name=key, original=a, converted=b) for key, (a, b) in counts.items()), *more)
    total = matched + lost + new
    return TaskScore(
        name=name, original=1.0, converted=matched / total if total else 1.0, figures=figures, samples=total
    )
