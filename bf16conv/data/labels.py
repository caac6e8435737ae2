"""Labels from a file of their own, and labels that are the names of classes."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from bf16conv.data.batches import NUMBERS, Batch
from bf16conv.data.export import Export
from bf16conv.data.raw.tables import TEXT, rows
from bf16conv.data.sources import reading
from bf16conv.numerics.formats import Array
from bf16conv.support.errors import Error, suggest


def is_label_file(labels: str) -> bool:
    return labels.lower().endswith((".npy", ".txt"))


def with_labels(sources: Iterable[Iterable[Batch]], file: str) -> Iterator[Batch]:
    """The file has one label for each sample, in the order of the data. Its name is their key."""
    labels, count = _read(Path(file)), 0
    for batches in sources:
        start = count
        for batch in batches:
            size = next((len(array) for array in batch.feed.values() if getattr(array, "ndim", 0)), 1)
            numbers = start + batch.extras[NUMBERS] if NUMBERS in batch.extras else np.arange(count, count + size)
            if numbers.max(initial=0) >= len(labels):
                raise Error(f"{file}: holds {len(labels)} labels, and the data has more samples")
            count += len(numbers)
            yield replace(batch, extras=batch.extras | {file: labels[numbers]})
    if count != len(labels):
        raise Error(f"{file}: holds {len(labels)} labels, and the data has {count} samples")


def _read(path: Path) -> Array:
    if path.suffix.lower() == ".txt":
        return np.array([cells[TEXT] for _, cells in rows(path)])
    with reading(path), path.open("rb") as file:
        return np.atleast_1d(np.lib.format.read_array(file, allow_pickle=False))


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
        if found or not label:
            return min(found, default=-1)
        with suppress(ValueError):
            if (number := float(label.replace(",", "."))).is_integer() and abs(number) < 2**31:
                return int(number)
        if not self._names:
            raise Error(f"the label {label!r} is no number, and no config.json beside the model names its classes")
        known = [name.partition(",")[0] for name in self._names.values()]
        hint = suggest(label, known) or f" They are: {', '.join(known[:8])}{', ...' * (len(known) > 8)}"
        raise Error(f"the label {label!r} is no class in config.json.{hint}")


def _plain(name: str) -> str:
    return " ".join(name.casefold().replace("_", " ").split())
