"""Labels from a file of their own, and labels that are the names of classes."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from bf16conv.data.batches import Batch
from bf16conv.data.export import Export
from bf16conv.data.raw.tables import lines, opened
from bf16conv.data.sources import NUMBERS, prefixed, reading
from bf16conv.numerics.formats import Array
from bf16conv.support.errors import Error, suggest


def is_label_file(labels: str) -> bool:
    return labels.lower().endswith((".npy", ".txt"))


def numbered(sources: Iterable[Iterable[Batch]]) -> Iterator[tuple[Batch, Array]]:
    """Gives each batch with its samples' places in all the data."""
    count = 0
    for batches in sources:
        start = count
        for batch in batches:
            size = next((len(array) for array in batch.feed.values() if getattr(array, "ndim", 0)), 1)
            numbers = np.arange(count, count + size)
            if (own := batch.extras.get(NUMBERS)) is not None:
                numbers = np.where(own < 0, own, start + own)
                batch = replace(batch, extras=batch.extras | {NUMBERS: numbers})
            count += len(numbers)
            yield batch, numbers


def with_labels(batches: Iterable[tuple[Batch, Array]], file: str, classes: "ClassNames | None") -> Iterator[Batch]:
    """The file has one label for each sample, in the order of the data. Its name is their key."""
    (labels, doubt), count = _read(Path(file), classes), 0
    for batch, numbers in batches:
        if numbers.min(initial=0) < 0:
            raise Error(f"{batch.label}: its texts were saved out of order, so {file} does not fit; save them again")
        if numbers.max(initial=0) >= len(labels):
            raise Error(f"{file}: holds {len(labels)} labels, and the data has more samples{doubt}")
        count += len(numbers)
        yield replace(batch, extras=batch.extras | {file: labels[numbers]})
    if count != len(labels):
        doubt = f". Is the first, {str(labels[0])[:40]!r}, a heading?" if count == len(labels) - 1 else ""
        raise Error(f"{file}: holds {len(labels)} labels, and the data has {count} samples{doubt}")


def _read(path: Path, classes: "ClassNames | None") -> tuple[Array, str]:
    """Gives the labels, and what to say if they are too few."""
    if is_text := path.suffix.lower() == ".txt":
        with opened(path) as file:
            labels = np.array([line.strip() for line in lines(file)], str)
    else:
        with reading(path), path.open("rb") as stored:
            labels = np.atleast_1d(np.lib.format.read_array(stored, allow_pickle=False))
    for number, label in enumerate(labels.tolist(), 1):
        place = f"line {number}{' (there must be no heading)' * (number == 1)}" if is_text else f"entry {number - 1}"
        with prefixed(f"{path}, {place}: "):
            if classes and isinstance(label, str | int) and labels.dtype.kind != "b":
                classes.number(str(label))
    if is_text and len(blank := np.flatnonzero(labels == "")):
        return labels[labels != ""], f". Line {blank[0] + 1} is blank, and was skipped; -1 stands for no class"
    return labels, ""


class ClassNames:
    """As config.json has them. Case does not matter, and one of ImageNet's "tabby, tabby cat" will do."""

    def __init__(self, export: Export) -> None:
        table = export.settings().get("id2label")
        entries = table.items() if isinstance(table, dict) else ()
        self._names = {int(number): str(name) for number, name in entries if number.isdecimal()}
        self._whole: defaultdict[str, set[int]] = defaultdict(set)
        self._parts: defaultdict[str, set[int]] = defaultdict(set)
        for number, name in self._names.items():
            self._whole[_plain(name)].add(number)
            for part in name.split(","):
                self._parts[_plain(part)].add(number)

    def number(self, label: str) -> int:
        """A label that names no class may be its number. An empty one is -1, which is left out."""
        found = self._whole.get(_plain(label)) or self._parts.get(_plain(label), set())
        if len(found) > 1:
            raise Error(f"the label {label!r} names the classes {sorted(found)}; give the number")
        if found or not label.strip():
            return min(found, default=-1)
        with suppress(ValueError):
            if (number := float(label.replace(",", "."))).is_integer() and abs(number) < 2**31:
                if len(self._names) > 1 and number > max(self._names):
                    raise Error(f"the label {label!r} is past the last class in config.json, {max(self._names)}")
                return int(number)
        if not self._names:
            raise Error(f"the label {label!r} is no number, and no config.json beside the model names its classes")
        known = [name.partition(",")[0] for name in self._names.values()]
        hint = suggest(label, known) or f" They are: {', '.join(known[:8])}{', ...' * (len(known) > 8)}"
        raise Error(f"the label {label!r} is no class in config.json.{hint}")


def _plain(name: str) -> str:
    return " ".join(name.casefold().replace("_", " ").split())
