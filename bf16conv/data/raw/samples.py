"""What the kinds of raw data share."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from bf16conv.data.batches import CUT, NAMES, NUMBERS
from bf16conv.data.export import Export
from bf16conv.ir.graph import Model
from bf16conv.support.errors import Error

BATCH = 8  # samples
Stored = tuple[str, dict[str, Any]]  # a batch's label, and its arrays


@dataclass(frozen=True)
class Sample:
    number: int  # from 0, in the order of the data
    name: str  # where the user finds it
    fields: Mapping[str, str]  # by column
    inputs: Mapping[str, Any]
    is_cut: bool = False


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

    def stored(self, label: str, samples: Sequence[Sample], inputs: Mapping[str, Any]) -> Stored:
        """The samples' other columns go along, for --labels and the user's metric."""
        columns = dict.fromkeys(column for sample in samples for column in sample.fields)
        held = {column: np.array([sample.fields.get(column, "") for sample in samples]) for column in columns}
        if self.labels and (column := column_named(self.labels, list(columns))):
            held[self.labels] = held[column]
        return label, held | dict(inputs) | about(samples)


def about(samples: Sequence[Sample]) -> dict[str, Any]:
    return {
        NUMBERS: np.array([sample.number for sample in samples]),
        NAMES: np.array([sample.name for sample in samples]),
        CUT: np.array([sample.is_cut for sample in samples]),
    }


def column_named(name: str, columns: Sequence[str]) -> str | None:
    """A heading's case does not matter."""
    return name if name in columns else next((c for c in columns if c.casefold() == name.casefold()), None)
