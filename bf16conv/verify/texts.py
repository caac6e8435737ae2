"""The texts that two models generate, and their word error rate."""

from contextlib import suppress
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import numpy as np

from bf16conv.data.batches import Batch
from bf16conv.data.export import Export, library
from bf16conv.numerics.formats import Array
from bf16conv.support.errors import Error
from bf16conv.verify.task import labels_of

_LISTED = 100
_SHOWN = 5  # texts that differ; each costs a run for every token


@dataclass(frozen=True, kw_only=True)
class Texts:
    batch: str  # in raw data, the sample's line or file
    row: int
    original: str
    converted: str


@dataclass(frozen=True, kw_only=True)
class Words:
    """Word error rates, against the transcripts if there are any, and else against the original's text."""

    count: int  # in what they are measured against
    transcribed: bool
    original: float
    converted: float

    @property
    def loss(self) -> float:
        return self.converted - self.original


@dataclass(frozen=True)
class Wording:
    tokenizer: Any
    counts_words: bool
    transcripts: str | None  # their key in the data

    @classmethod
    def of(cls, export: Export, counts_words: bool, transcripts: str | None) -> "Wording | None":
        """Only the word error rate cannot do without a tokenizer."""
        if counts_words and not export.has_tokenizer:
            raise Error("--metric wer needs the model's tokenizer in its folder, to turn tokens into words")
        if counts_words:
            library("jiwer")
        with suppress(*() if counts_words else (Error,)):
            return cls(export.tokenizer(), counts_words, transcripts) if export.has_tokenizer else None
        return None


class TextWatch:
    def __init__(self, wording: Wording) -> None:
        self._wording = wording
        self._listed: list[Texts] = []
        self._errors, self._words = np.zeros(2), 0

    def add_frames(self, batch: Batch, before: Array, after: Array) -> None:
        """In CTC, a run of one token is one token. The blank that parts two runs is the padding token."""
        dropped = {-1, self._wording.tokenizer.pad_token_id}
        first, second = (
            [[token for token, _ in groupby(row) if token not in dropped] for row in side.tolist()]
            for side in (before, after)
        )
        self.add(batch, first, second, group_tokens=False)

    def add(self, batch: Batch, before: list[list[int]], after: list[list[int]], **options: bool) -> None:
        decode = self._wording.tokenizer.decode
        sides = [[decode(row, skip_special_tokens=True, **options) for row in rows] for rows in (before, after)]
        for row, (original, converted) in enumerate(zip(*sides, strict=True)):
            self._listed.append(
                Texts(batch=batch.sample_name(row) or batch.label, row=row, original=original, converted=converted)
            )
        self._listed = sorted(self._listed, key=lambda texts: texts.original == texts.converted)[:_LISTED]
        if self._wording.counts_words:
            truth = self._transcripts(batch, len(before)) or sides[0]
            aligned = [_aligned(truth, side) for side in sides]
            self._errors += [each.substitutions + each.deletions + each.insertions for each in aligned]
            self._words += sum(map(len, aligned[0].references))

    def wants_more(self) -> bool:
        """Whether another text that differs is worth generating."""
        return self._wording.counts_words or sum(each.original != each.converted for each in self._listed) < _SHOWN

    def listed(self) -> tuple[Texts, ...]:
        return tuple(self._listed)

    def words(self) -> Words | None:
        if not self._wording.counts_words:
            return None
        original, converted = (self._errors / max(self._words, 1)).tolist()
        transcribed = self._wording.transcripts is not None
        return Words(count=self._words, transcribed=transcribed, original=original, converted=converted)

    def _transcripts(self, batch: Batch, rows: int) -> list[str] | None:
        if (key := self._wording.transcripts) is None:
            return None
        given = labels_of(batch, key)
        if given.size != rows or not all(isinstance(text, str) for text in given.flat):
            raise Error(
                f"{batch.label}: --metric wer needs a transcript for each of {rows} sample(s), and the labels {key!r} "
                f"are {given.dtype} {list(given.shape)}"
            )
        return list(map(str, given.flat))


def _aligned(truth: list[str], heard: list[str]) -> Any:
    """Case and punctuation are no errors in a word."""
    jiwer = library("jiwer")
    plain = jiwer.Compose([jiwer.ToLowerCase(), jiwer.RemovePunctuation()])
    return jiwer.process_words(*([" ".join(plain(text).split()) for text in side] for side in (truth, heard)))
