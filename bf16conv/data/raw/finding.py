"""Tells raw data from stored batches by its path, and has built-in sentences for want of any."""

import os
import re
from pathlib import Path

from bf16conv.data.batches import BUILT_IN, Batch, fitted_batches
from bf16conv.data.export import Export
from bf16conv.data.raw.media import Pictures, Sounds, files_under
from bf16conv.data.raw.samples import RawData, Sample
from bf16conv.data.raw.tables import SUFFIXES
from bf16conv.data.raw.texts import TextFile
from bf16conv.data.raw.tokens import Tokens, takes_text
from bf16conv.data.sources import holds_arrays
from bf16conv.ir.graph import Model
from bf16conv.ir.state import find_decoder
from bf16conv.support.errors import Error

_WITH_COLUMNS = re.compile(rf"(.+(?:{'|'.join(map(re.escape, SUFFIXES))})):(.+)", re.IGNORECASE)


def raw_data(data: object, labels: str | None, room: int = 0) -> RawData | None:
    if not isinstance(data, str | os.PathLike):
        return None
    path = Path(data)
    if not os.path.exists(path) and (match := _WITH_COLUMNS.fullmatch(str(path))):
        columns = tuple(name.strip() for name in match[2].split(","))
        if len(columns) > 2 or not all(columns):
            raise Error(f"{path}: name one column, or two for a pair")
        return TextFile(Path(match[1]), labels, columns, room)
    if path.suffix.lower() in SUFFIXES and not os.path.isdir(path):
        return TextFile(path, labels, room=room)
    files = [] if holds_arrays(path) or path.suffix.lower() in {".npy", ".npz"} else files_under(path)
    kinds = [kind(path, labels, found, tuple(files)) for kind in (Pictures, Sounds) if (found := kind.among(files))]
    if len(kinds) > 1:
        raise Error(f"{path}: holds both pictures and sound; give a folder with one kind")
    return next(iter(kinds), None)


_SENTENCES = (
    "The ferry left at 6:40, twenty minutes late, because the harbour was still",
    "To replace the filter, switch off the pump, loosen the four screws and",
    "Why do some birds fly south in autumn while others stay all winter?",
    "What a dreadful meal! The soup was cold and nobody brought the bill.",
    "She planted beans along the fence, and by July they had climbed over it.",
    "Sales rose by 3.5% in the second quarter, but the cost of shipping rose faster, so the board put off the new "
    "warehouse until spring and asked each branch for a list of what it could do without.",
    "Thanks, that fixed it.",
    "Der Zug nach Köln fährt heute von Gleis neun.",
)
_PROMPTS = 2  # each costs a decoder several runs


def has_sentences(model: Model) -> bool:
    return Export.of(model).has_tokenizer and takes_text(model)


def sentence_batches(model: Model) -> list[Batch]:
    tokens, texts = Tokens(model), _SENTENCES[:_PROMPTS] if find_decoder(model) else _SENTENCES
    samples = [Sample(number, "", {}, *tokens.encoded([text])) for number, text in enumerate(texts)]
    stored = (
        (
            f"built-in sentence {batch[0].number + 1}" if len(batch) == 1 else "built-in sentences",
            made | {BUILT_IN: True},
        )
        for batch, made in tokens.batched(samples)
    )
    return list(fitted_batches(model, stored))
