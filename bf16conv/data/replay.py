"""Makes batches once and gives them many times, in bounded memory."""

import itertools
import os
import pickle
import tempfile
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import IO, Any, Generic, TypeVar

from bf16conv.support.errors import Error, brief

Item = TypeVar("Item")
HELD_BYTES = 512 << 20


class Replay(Generic[Item]):
    """Reads all the items now. Those that do not fit in memory come from `again`, or else wait in a temporary file."""

    def __init__(self, items: Iterable[Item], again: Callable[[], Iterable[Item]] | None = None) -> None:
        self._held: list[Item] = []
        self._again, self._count, self._offsets = again, 0, list[int]()
        self._file: IO[bytes] | None = None
        room = HELD_BYTES
        for item in items:
            self._count += 1
            if (room := room - size_of(item)) >= 0 or not self._held:
                self._held.append(item)
            elif not again:
                self._spill(item)

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[Item]:
        yield from self._held
        if self._again and self._count > len(self._held):
            yield from itertools.islice(self._again(), len(self._held), None)
        for offset in self._offsets:
            assert self._file
            self._file.seek(offset)
            yield pickle.load(self._file)  # only what `_spill` wrote, to a file that has no name

    def part(self, start: int, stop: int) -> "Replay[Item]":
        def read() -> Iterator[Item]:
            return itertools.islice(self, start, stop)

        return Replay(read(), again=read)

    def _spill(self, item: Item) -> None:
        try:
            if not self._file:
                self._file = tempfile.TemporaryFile()  # noqa: SIM115 (it lives as long as this object)
                weakref.finalize(self, self._file.close)
            self._offsets.append(self._file.seek(0, os.SEEK_END))
            pickle.dump(item, self._file, protocol=5)
        except (OSError, pickle.PicklingError, TypeError, AttributeError) as error:
            raise Error(f"the data is too large for memory, and cannot be kept in a file: {brief(error)}") from error


def size_of(held: Any) -> int:
    """Counts the bytes of the arrays in a batch, or in a model's outputs."""
    if isinstance(held, Mapping | list | tuple):
        return sum(map(size_of, held.values() if isinstance(held, Mapping) else held))
    return int(getattr(held, "nbytes", 64))
