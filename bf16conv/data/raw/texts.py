"""Texts from a file: which columns hold them, and their batches."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, ClassVar

from bf16conv.data.batches import required_inputs
from bf16conv.data.export import Export
from bf16conv.data.raw.chats import chat_in, is_chat
from bf16conv.data.raw.samples import Origin, RawData, Sample, Stored, column_named
from bf16conv.data.raw.tables import LONGEST, TEXT, Row, is_number, rows
from bf16conv.data.raw.tokens import Tokens, takes_text
from bf16conv.data.sources import prefixed, read_batches
from bf16conv.ir.graph import Model
from bf16conv.support.errors import Error, suggest

_WINDOW = 512  # rows that are in memory, and sorted by length, at a time
_NO_TEXT = re.compile(r"(?i:labels?|(.*[_ -])?(u?u?id|guid|idx))|.*[a-z]I[dD]")
_WRITTEN_CHAT = re.compile(r"""\s*\[\s*\{\s*["'](role|content|from)["']\s*:""")


@dataclass(frozen=True)
class TextFile(RawData):
    columns: tuple[str, ...] = ()  # if the user chose them
    room: int = 0  # for the tokens that are to be generated
    kind: ClassVar[str] = "text"

    def files(self) -> list[Path]:
        return [self.path]

    def batches(self, model: Model) -> Iterator[Stored]:
        if self._holds_arrays(model):
            yield from read_batches(self.path, [], [])
            return
        stream, export = rows(self.path), Export.of(model)
        window = list(islice(stream, _WINDOW))
        if not export.has_tokenizer:
            raise self.refuse_bare(model, "tokenizer")
        if not takes_text(model):
            names = ", ".join(value.name for value in required_inputs(model)[:6])
            raise Error(f"{self.path}: holds text, and {model.label} needs more than tokens. It takes: {names}")
        if not window:
            raise Error(f"{self.path}: holds no text")
        columns = self._text_columns(window, _takes_pairs(export.settings()))
        tokens, count = Tokens(model, self.room), 0
        kind = "chat" if is_chat(window[0][1].get(columns[0])) else "text"
        named = () if self.path.suffix.lower() == ".txt" else tuple(columns)
        origin = Origin(self.path, kind, named, tokens.prompt if kind == "text" else "")
        while window:
            samples = [self._sample(count + at, row, columns, tokens) for at, row in enumerate(window)]
            for batch, inputs in tokens.batched(samples):
                yield self.stored(origin, batch, inputs)
            count, window = count + len(window), list(islice(stream, _WINDOW))

    def _holds_arrays(self, model: Model) -> bool:
        """Polygraphy's JSON is an array of objects too, but by the names of the model's inputs."""
        if self.path.suffix.lower() != ".json" or self.columns:
            return False
        names = {value.name for value in required_inputs(model)}
        return not takes_text(model) or not names.isdisjoint(next(rows(self.path), ("", {}))[1])

    def _sample(self, number: int, row: Row, columns: Sequence[str], tokens: Tokens) -> Sample:
        name, cells = f"{self.path}, {row[0]}", row[1]
        with prefixed(f"{name}: "):
            if len(columns) == 1 and is_chat(cells.get(columns[0])):
                return Sample(number, name, cells, *tokens.encoded_chat(chat_in(cells, columns[0], LONGEST)))
            for column in columns:
                if not isinstance(text := cells.get(column) or "", str):
                    raise Error(f"{column!r} holds a list or an object, where a text or a chat's messages are expected")
                if not text.strip():
                    raise Error(f"has no text in the column {column!r}")
                if _WRITTEN_CHAT.match(text):
                    raise Error(f"{column!r} holds a chat that was written as a text; save it as a list in JSON lines")
            return Sample(number, name, cells, *tokens.encoded([cells[column] for column in columns]))

    def _text_columns(self, window: list[Row], takes_pairs: bool) -> list[str]:
        known = list(dict.fromkeys(column for _, cells in window for column in cells))
        listed = f" Its columns are: {', '.join(map(repr, known)) or 'none that holds a text'}."
        for name in (name for name in (*self.columns, self.labels) if name and not column_named(name, known)):
            raise Error(f"{self.path}: has no column {name!r}.{suggest(name, known) or listed}")
        if self.columns:
            return [column_named(name, known) or name for name in self.columns]
        usable = [c for c in known if not _NO_TEXT.fullmatch(c) and c.casefold() != (self.labels or "").casefold()]
        # A list or an object counts, though it cannot be read: it may be what the user means.
        texts = [c for c in usable if not all(is_number(_cell(cells, c) or "0") for _, cells in window)]
        chats = [c for c in usable if any(is_chat(cells.get(c)) for _, cells in window)]
        if not column_named(TEXT, known) and (number := next(filter(is_number, known), None)):
            raise Error(
                f"{self.path}: has the heading {number!r}, so its first line seems to be data. Add headings, or choose "
                f"a column, as --data {self.path}:COLUMN"
            )
        plain = [c for c in texts if all(isinstance(cells.get(c, ""), str) for _, cells in window)]
        if takes_pairs and len(plain) == 2 and not chats:
            return plain
        named = column_named(TEXT, usable) or (chats[0] if len(chats) == 1 else None)
        if len(texts) != 1 and (not named or (takes_pairs and len(plain) > 1)):
            raise Error(
                f"{self.path}: has {'several columns' if texts else 'no column'} of text.{listed} Choose one, as "
                f"--data {self.path}:COLUMN, or a pair, as {self.path}:FIRST,SECOND"
            )
        return [named] if named else texts


def _cell(cells: Mapping[str, Any], column: str) -> Any:
    return cell.strip() if isinstance(cell := cells.get(column), str) else cell


def _takes_pairs(config: Mapping[str, Any]) -> bool:
    """A cross-encoder: it gives one score of relevance, judges entailment, or answers a question on a passage."""
    heads, classes = str(config.get("architectures")), config.get("id2label")
    names = [str(name).lower() for name in classes.values()] if isinstance(classes, dict) else []
    is_ranker = len(names) == 1 and "ForSequenceClassification" in heads
    return "ForQuestionAnswering" in heads or is_ranker or "entailment" in names
