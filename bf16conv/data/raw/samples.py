"""What the kinds of raw data share."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from bf16conv.data.batches import CUT, NAMES, ORIGIN, Batch
from bf16conv.data.export import Export
from bf16conv.data.sources import NUMBERS
from bf16conv.ir.graph import Model
from bf16conv.support.diagnostics import Diagnostic, FrozenDict, note
from bf16conv.support.errors import Error

BATCH = 8  # samples
Stored = tuple[str, Mapping[str, Any]]  # a batch's label, and its arrays


@dataclass(frozen=True)
class Sample:
    number: int  # from 0, in the order of the data
    name: str  # where the user finds it
    fields: Mapping[str, Any]  # by column
    inputs: Mapping[str, Any]
    is_cut: bool = False


@dataclass(frozen=True)
class Origin:
    """How samples were read, for the report."""

    path: Path
    kind: str  # of one sample
    columns: tuple[str, ...] = ()
    prompt: str = ""  # that each text was put after
    skipped: tuple[Path, ...] = ()


class Tally:
    """Counts the samples of raw data as their batches go by, however often those are read."""

    def __init__(self) -> None:
        self._seen: dict[int, tuple[Origin, int]] = {}

    def counting(self, batches: Iterable[Batch]) -> Iterator[Batch]:
        for index, batch in enumerate(batches):
            if ORIGIN in batch.extras:
                self._seen[index] = batch.extras[ORIGIN], len(batch.extras[NAMES])
            yield batch

    def notes(self, batches: int) -> Iterator[Diagnostic]:
        """Describes the data of the first so many batches."""
        counts = Counter[Origin]()
        for origin, count in (seen for index, seen in self._seen.items() if index < batches):
            counts[origin] += count
        if sources := tuple(
            FrozenDict(path=str(each.path), kind=each.kind, columns=each.columns, prompt=each.prompt, count=count)
            for each, count in counts.items()
        ):
            yield note("data_read", count=counts.total(), sources=sources)
        if skipped := tuple(str(file) for origin in counts for file in origin.skipped):
            yield note("data_skipped", files=skipped)


@dataclass(frozen=True)
class RawData(ABC):
    path: Path
    labels: str | None  # their column
    kind: ClassVar[str]  # selects the loader in examples/loaders that an error message suggests

    @abstractmethod
    def files(self) -> list[Path]: ...

    @abstractmethod
    def batches(self, model: Model) -> Iterator[Stored]: ...

    def refuse_bare(self, model: Model, lacking: str) -> Error:
        place = "beside the model" if Export.of(model).folder else "with a model in memory"
        return Error(
            f"{self.path}: holds {self.kind}, and there is no {lacking} {place} to prepare that. Adapt "
            f"examples/loaders/{self.kind}.py, and give it as --data FILE.py:FUNCTION"
        )

    def stored(self, origin: Origin, samples: Sequence[Sample], inputs: Mapping[str, Any]) -> Stored:
        """The samples' other columns go along, for --labels and the user's metric."""
        texts = [{name: cell for name, cell in sample.fields.items() if isinstance(cell, str)} for sample in samples]
        columns = dict.fromkeys(column for cells in texts for column in cells)
        held: dict[str, Any] = {column: np.array([cells.get(column, "") for cells in texts]) for column in columns}
        for sample in samples:
            if not isinstance(sample.fields.get(column_named(self.labels or "", list(sample.fields)) or "", ""), str):
                raise Error(f"{sample.name}: {self.labels!r} holds a list or an object, where one label is expected")
        if self.labels and (column := column_named(self.labels, list(columns))):
            held[self.labels] = np.char.strip(held[column])
        about = {
            NUMBERS: np.array([sample.number for sample in samples]),
            NAMES: np.array([sample.name for sample in samples]),
            CUT: np.array([sample.is_cut for sample in samples]),
            ORIGIN: origin,
        }
        return samples[0].name + f" and {len(samples) - 1} more" * (len(samples) > 1), held | dict(inputs) | about


def column_named(name: str, columns: Sequence[str]) -> str | None:
    """A heading's case does not matter."""
    return name if name in columns else next((c for c in columns if c.casefold() == name.casefold()), None)
