"""Greedy decoding by the original or the converted models, within the export's rules on tokens."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from bf16conv.backends.interface import Feed, Outputs, Session
from bf16conv.data.batches import Batch, fitted_batches
from bf16conv.data.export import Export, library
from bf16conv.data.prompts import QUEUED
from bf16conv.ir.graph import Model
from bf16conv.ir.state import Decoder, cache_key, find_decoder
from bf16conv.numerics.formats import Array
from bf16conv.steps.stepping import Decoding
from bf16conv.support.errors import Error, brief

Ids = tuple[int, ...]


@dataclass(frozen=True, kw_only=True)
class TokenRules:
    start: int = 0
    opening: tuple[Ids, ...] = ()  # the choices at each place after the start; a forced token is the only choice
    ends: Ids = ()
    banned: Ids = ()
    banned_first: Ids = ()  # right after the opening
    longest: int | None = None  # the most tokens after the opening


def token_rules(export: Export) -> TokenRules:
    """Older exports keep these settings in config.json."""
    given = export.settings() | export.settings("generation_config.json")
    try:
        starts = _ids(given.get("decoder_start_token_id")) or _ids(given.get("bos_token_id")) or (0,)
        bad_words = (word for word in given.get("bad_words_ids") or () if len(word) == 1)
        opening, length = _opening(given), given.get("max_length")
        longest = given.get("max_new_tokens") or (length and length - 1 - len(opening))
        return TokenRules(
            start=starts[0],
            opening=opening,
            ends=_ids(export.genai("eos_token_id")) or _ids(given.get("eos_token_id")),
            banned=_ids(given.get("suppress_tokens")) + _ids([word[0] for word in bad_words]),
            banned_first=_ids(given.get("begin_suppress_tokens")),
            longest=max(int(longest), 1) if longest else None,
        )
    except (TypeError, ValueError, AttributeError) as error:
        raise Error(f"{export.folder}: its settings for generation hold no token ids: {brief(error)}") from error


def _ids(given: Any) -> Ids:
    return () if given is None else tuple(map(int, given if isinstance(given, list) else [given]))


def _opening(given: Mapping[str, Any]) -> tuple[Ids, ...]:
    """The tokens that must follow the start token.

    For Whisper, those are the language, which the model picks if none is set, the task, and "no timestamps".
    """
    language, task, languages = given.get("language"), given.get("task"), given.get("lang_to_id") or {}
    forced = {} if language or task else dict(given.get("forced_decoder_ids") or ())
    opening = [_ids(forced[place]) for place in sorted(forced)] or [_ids(given.get("forced_bos_token_id"))]
    chosen = _language_token(language, languages) if language and languages else list(languages.values())
    opening[0] = opening[0] or _ids(chosen)
    if language or task:
        opening.append(_ids((given.get("task_to_id") or {}).get(task or "transcribe")))
    if (plain := _ids(given.get("no_timestamps_token_id"))) not in opening:
        opening.append(plain)
    return tuple(filter(None, opening))


def _language_token(language: str, tokens: Mapping[str, int]) -> int:
    """The language may be given as `<|hi|>`, `hi` or `Hindi`."""
    code = language.lower().strip("<|>")
    if f"<|{code}|>" not in tokens:
        code = library("transformers.models.whisper.tokenization_whisper").TO_LANGUAGE_CODE.get(code, code)
    if f"<|{code}|>" not in tokens:
        raise Error(f"generation_config.json sets the language {language!r}, which is not in its lang_to_id")
    return tokens[f"<|{code}|>"]


STATES, ENCODER_MASK, PROMPT = "encoder_hidden_states", "encoder_attention_mask", "decoder_input_ids"


@dataclass(frozen=True)
class Decoders:
    """The original models that decode together. Their conversions have the same inputs and outputs."""

    first: Model
    later: Model | None  # may be the first; without one, there is no cache

    @cached_property
    def cached(self) -> Decoder | None:
        return find_decoder(self.later) if self.later else None

    @cached_property
    def tokens(self) -> str:
        """The first model's input for token ids."""
        if self.cached and self.later is self.first:
            return self.cached.tokens.name
        return next(value.name for value in self.first.graph.inputs if value.name in {"input_ids", PROMPT})

    def first_scores(self, outputs: Outputs) -> Array:
        logits: Array = outputs.get("logits", outputs[self.first.graph.outputs[0].name])
        return logits if logits.ndim == 2 else logits[:, -1]

    def second_step(self, label: str, feed: Feed, outputs: Outputs, tokens: Array) -> Batch:
        """The later model's batch, made from the inputs and outputs of the first step."""
        assert self.later and self.cached
        made = {cache_key(name): array for name, array in outputs.items()}
        stored: dict[str, Any] = {name: feed[name] for name in feed.keys() & {STATES, ENCODER_MASK}}
        stored |= {s.past.name: made[key] for s in self.cached.slots if (key := cache_key(s.past.name)) in made}
        batch = next(fitted_batches(self.later, [(label, stored | {self.cached.tokens.name: tokens})]))
        return replace(batch, is_prompt=True)


class Continuation:
    """Gives the scores of a prompt's next token, and is then told which token came."""

    def __init__(
        self, decoders: Decoders, first: Session, later: Session | None, prompt: Batch, rules: TokenRules
    ) -> None:
        self._decoders, self._later, self._label, self._rules = decoders, later, prompt.label, rules
        self._session, self._feed = first, dict(prompt.feed)
        self._is_cached = decoders.later is decoders.first
        self._outputs: Outputs = first.run(self._feed)
        self._rows, length = self._feed[decoders.tokens].shape[:2]
        for column in np.transpose(prompt.extras.get(QUEUED, ())):
            self._step(column)
            length += 1
        self._opening, self._has_begun = list(rules.opening[length - 1 :]), False

    def scores(self) -> Array:
        """A token that the rules forbid scores -inf. Forced tokens are passed over, as no model chooses them."""
        while self._opening and len(self._opening[0]) == 1:
            self._step(np.full(self._rows, self._opening.pop(0)[0]))
        if self._is_cached:
            assert self._decoders.cached
            scores = Decoding(self._decoders.cached).next_scores(self._feed, self._outputs)
        else:
            scores = self._decoders.first_scores(self._outputs)
        ids, rules = np.arange(scores.shape[-1]), self._rules
        if self._opening:
            return np.where(np.isin(ids, self._opening[0]), scores, -np.inf)
        return np.where(np.isin(ids, rules.banned + (() if self._has_begun else rules.banned_first)), -np.inf, scores)

    def push(self, tokens: Array) -> None:
        self._has_begun = not self._opening
        del self._opening[:1]
        self._step(tokens)

    def _step(self, tokens: Array) -> None:
        decoders, column = self._decoders, tokens[:, None]
        if not (decoders.cached and self._later):
            earlier = self._feed[decoders.tokens]
            self._feed[decoders.tokens] = np.concatenate([earlier, column.astype(earlier.dtype)], 1)
        elif self._is_cached:
            self._feed = Decoding(decoders.cached).extended(self._feed, self._outputs, column)
        else:
            self._feed = decoders.second_step(self._label, self._feed, self._outputs, column).feed
            self._session, self._is_cached = self._later, True
        self._outputs = self._session.run(self._feed)
