"""Turns texts into a model's inputs with its own tokenizer."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import pairwise
from typing import Any

import numpy as np

from bf16conv.data.batches import required_inputs
from bf16conv.data.export import Export
from bf16conv.data.raw.chats import Chat
from bf16conv.data.raw.samples import BATCH, Sample
from bf16conv.ir.graph import Model
from bf16conv.ir.shapes import declared_shape
from bf16conv.ir.state import find_decoder
from bf16conv.support.errors import Error, brief

_MADE = {"input_ids", "attention_mask", "token_type_ids", "position_ids"}
_NO_LIMIT = 1_000_000  # a tokenizer that has none says 1e30
_MOST_TOKENS = 32_768  # of one text; attention or logits for more fit in no memory


def takes_text(model: Model) -> bool:
    """Tokens are all that it needs."""
    decoder = find_decoder(model)
    names = {value.name for value in required_inputs(model)} - (decoder.derived if decoder else set())
    return names == {decoder.tokens.name} and not decoder.tokens.is_real if decoder else {"input_ids"} <= names <= _MADE


class Tokens:
    def __init__(self, model: Model, room: int = 0) -> None:
        export, self._decoder = Export.of(model), find_decoder(model)
        self._tokenizer, self._inputs = export.tokenizer(), {value.name: value for value in required_inputs(model)}
        ids = self._decoder.tokens if self._decoder else self._inputs["input_ids"]
        shape = declared_shape(ids.info) or (None, None)
        self._ids, self._fixed = ids.name, None if self._decoder else shape[-1]
        limits = (
            self._fixed,
            export.settings("sentence_bert_config.json").get("max_seq_length"),
            self._tokenizer.model_max_length,
            export.genai("context_length"),
            *map(export.settings().get, ("max_position_embeddings", "n_positions")),
        )
        self._longest = min((n for n in limits if isinstance(n, int) and 0 < n < _NO_LIMIT), default=None)
        if self._decoder and self._longest and room < self._longest:
            self._longest -= room
        # Padding would change what a decoder generates, and what a model without a mask sees.
        pads = not self._decoder and "attention_mask" in self._inputs and self._tokenizer.pad_token_id is not None
        self._rows = BATCH if pads else 1
        settings = export.settings("config_sentence_transformers.json")
        prompts, default = settings.get("prompts"), str(settings.get("default_prompt_name"))
        self.prompt = str(prompts.get(default) or "") if isinstance(prompts, dict) else ""

    def encoded(self, texts: Sequence[str]) -> tuple[dict[str, list[int]], bool]:
        """Of one text or a pair, and whether it was cut short."""
        options = {"return_attention_mask": True, "return_token_type_ids": "token_type_ids" in self._inputs}
        texts = [self.prompt + texts[0], *texts[1:]]
        with _tokenizing():
            made = self._tokenizer(*texts, **options, verbose=False)
            if is_cut := self._longest is not None and len(made["input_ids"]) > self._longest:
                made = self._tokenizer(*texts, **options, truncation=True, max_length=self._longest)
        return _within_limit(dict(made)), is_cut

    def encoded_chat(self, chat: Chat) -> tuple[dict[str, list[int]], bool]:
        """Ready for the reply, so a long one loses its start. transformers renders the template in its sandbox."""
        if not self._tokenizer.chat_template:
            raise Error("is a chat, and the model's tokenizer has no chat template; give texts, as --data FILE:COLUMN")
        with _tokenizing("the model's chat template"):
            whole = self._tokenizer.apply_chat_template(
                chat.messages, tools=chat.tools, add_generation_prompt=True, return_dict=True
            )["input_ids"]
        ids = whole[-(self._longest or len(whole)) :]
        made = {"input_ids": ids, "attention_mask": [1] * len(ids), "token_type_ids": [0] * len(ids)}
        return _within_limit(made), len(ids) < len(whole)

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


def _within_limit(made: dict[str, list[int]]) -> dict[str, list[int]]:
    if len(made["input_ids"]) > _MOST_TOKENS:
        raise Error(f"is longer than the limit of {_MOST_TOKENS:,} tokens; split it")
    return made


@contextmanager
def _tokenizing(what: str = "the tokenizer") -> Iterator[None]:
    try:
        yield
    except Exception as error:  # tokenizers raises the plain class
        raise Error(f"{what} refuses it: {brief(error)}") from error
