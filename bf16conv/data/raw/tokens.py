"""Turns texts into a model's inputs with its own tokenizer."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import pairwise
from typing import Any

import numpy as np

from bf16conv.data.batches import required_inputs
from bf16conv.data.export import Export
from bf16conv.data.raw.samples import BATCH, Sample
from bf16conv.ir.graph import Model
from bf16conv.ir.shapes import declared_shape
from bf16conv.ir.state import find_decoder
from bf16conv.support.errors import Error, brief

_MADE = {"input_ids", "attention_mask", "token_type_ids", "position_ids"}
_NO_LIMIT = 1_000_000  # a tokenizer that has none says 1e30


def takes_text(model: Model) -> bool:
    """Tokens are all that it needs."""
    decoder = find_decoder(model)
    names = {value.name for value in required_inputs(model)} - (decoder.derived if decoder else set())
    return names == {decoder.tokens.name} and not decoder.tokens.is_real if decoder else {"input_ids"} <= names <= _MADE


class Tokens:
    def __init__(self, model: Model) -> None:
        export, self._decoder = Export.of(model), find_decoder(model)
        self._tokenizer, self._inputs = export.tokenizer(), {value.name: value for value in required_inputs(model)}
        ids = self._decoder.tokens if self._decoder else self._inputs["input_ids"]
        shape = declared_shape(ids.info) or (None, None)
        self._ids, self._fixed = ids.name, None if self._decoder else shape[-1]
        limits = (
            self._fixed,
            export.settings("sentence_bert_config.json").get("max_seq_length"),
            self._tokenizer.model_max_length,
            *map(export.settings().get, ("max_position_embeddings", "n_positions")),
        )
        self._longest = min((n for n in limits if isinstance(n, int) and 0 < n < _NO_LIMIT), default=None)
        # Padding would change what a decoder generates, and what a model without a mask sees.
        pads = not self._decoder and "attention_mask" in self._inputs and self._tokenizer.pad_token_id is not None
        self._rows = BATCH if pads else 1

    def encoded(self, texts: Sequence[str]) -> tuple[dict[str, list[int]], bool]:
        """Of one text or a pair, and whether it was cut short."""
        options = {"return_attention_mask": True, "return_token_type_ids": "token_type_ids" in self._inputs}
        with _tokenizing():
            whole = self._tokenizer(*texts, **options, verbose=False)
            if self._longest is None or len(whole["input_ids"]) <= self._longest:
                return dict(whole), False
            return dict(self._tokenizer(*texts, **options, truncation=True, max_length=self._longest)), True

    def batched(self, samples: list[Sample]) -> Iterator[tuple[list[Sample], dict[str, Any]]]:
        """Texts of like length go together, so that little is padding."""
        if self._rows > 1:
            samples = sorted(samples, key=lambda sample: len(sample.inputs["input_ids"]))
        count = -(-len(samples) // self._rows)
        for start, end in pairwise(len(samples) * index // count for index in range(count + 1)):
            yield samples[start:end], self._padded([sample.inputs for sample in samples[start:end]])

    def _padded(self, rows: list[Any]) -> dict[str, Any]:
        if self._decoder:
            return {self._ids: np.array([row["input_ids"] for row in rows])}
        if self._fixed and self._tokenizer.pad_token_id is None:
            raise Error(f"the model takes exactly {self._fixed} tokens, and its tokenizer has no token to pad with")
        padding = "max_length" if self._fixed else len(rows) > 1
        with _tokenizing():
            made = dict(self._tokenizer.pad(rows, padding=padding, max_length=self._fixed, return_tensors="np"))
            made["position_ids"] = np.maximum(np.cumsum(made["attention_mask"], 1) - 1, 0)
            return {name: made[name] for name in self._inputs}


@contextmanager
def _tokenizing() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # tokenizers raises the plain class
        raise Error(f"the tokenizer refuses it: {brief(error)}") from error
