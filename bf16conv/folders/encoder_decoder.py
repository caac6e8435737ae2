"""Feeds an encoder-decoder's models as they are fed in use: from the encoder, and from the first decoding step.

A model's own figures come from float32 inputs. Its generated tokens come from the whole pipeline, with the converted
models before it and the float32 ones after it. So the last decoder is judged on what the converted folder gives.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np

from bf16conv.backends.interface import Outputs, Session
from bf16conv.config.rules import Globs
from bf16conv.data.batches import Batch, fitted_batches, required_inputs
from bf16conv.data.export import Export
from bf16conv.data.prompts import QUEUED
from bf16conv.data.replay import Replay
from bf16conv.data.sources import OURS
from bf16conv.ir.graph import Model, Value
from bf16conv.ir.state import alike, find_decoder
from bf16conv.numerics.formats import Array
from bf16conv.steps.continuation import ENCODER_MASK, PROMPT, STATES, Continuation, Decoders, TokenRules, token_rules
from bf16conv.support.errors import Error, ExecutionError
from bf16conv.verify.check import Check
from bf16conv.verify.evaluator import Evaluator, open_reference
from bf16conv.verify.generation import Rivals

_CONVERTED_STATES, _FIRST_STEP = f"{OURS}converted states", f"{OURS}first step"
_Stored = tuple[str, dict[str, Any]]
_Sessions = tuple[Session, Session | None]  # for the first step, and for the later ones


def running_order(models: Mapping[Path, Model]) -> list[Path]:
    """A model comes after those that feed it."""
    return sorted(models, key=lambda name: 2 if _is_later(models[name]) else _is_first(models[name]))


class EncoderDecoder:
    """The models of one folder. Ask for their evaluators in `running_order`, and add each result."""

    def __init__(self, models: list[Model], check: Check) -> None:
        self._check = check
        by_size = sorted(models, key=lambda model: len(model.label))  # encoder_model before encoder_model_quantized
        self._first, self._later = (next(filter(role, by_size), None) for role in (_is_first, _is_later))
        states = self._first and _input(self._first, STATES)
        encoders = (m for m in by_size if "encoder" in Path(m.label).name and not _input(m, STATES))
        self._encoders = [m for m in encoders if states and alike(m.graph.outputs[0], states)]
        self._merged = next((m for m in by_size if _is_first(m) and find_decoder(m)), None)
        self._results: dict[str, Callable[[], Model]] = {}
        self._sessions: dict[tuple[str, bool], Session] = {}

    def add_converted(self, original: Model, load: Callable[[], Model]) -> None:
        self._results[original.label] = load

    def holds(self, model: Model) -> bool:
        """Whether the model is one of an encoder and its decoders."""
        is_part = _is_later(model) or _is_first(model) or any(model is encoder for encoder in self._encoders)
        return bool(self._first and self._encoders) and is_part

    def feeds(self, model: Model) -> bool:
        """Whether the model's inputs can come from the encoder."""
        return self.holds(model) and (_is_first(model) or _is_later(model))

    def evaluator_for(self, model: Model, check: Check, has_own_data: bool = False) -> Evaluator:
        self._sessions.clear()
        if has_own_data and self._encoders and model is self._encoders[0]:
            self._check = replace(self._check, sources=check.sources, labels=check.labels)
        if not (self._first and self.holds(model)) or (has_own_data and not check.generates):
            return Evaluator(model, check)
        if _is_later(model):
            decoders = Decoders(self._first, model)
            read, route = partial(self._after_the_first_step, decoders), partial(self._through_later, decoders)
            return Evaluator(model, check, read, route)
        if _is_first(model):
            route = partial(self._through_first, self._starting_at(model))
            return Evaluator(model, check, lambda: self._fitted(model, self._encoded), route)
        return Evaluator(
            model, check, None, partial(self._through_encoder, self._starting_at(self._merged or self._first))
        )

    def _starting_at(self, first: Model) -> Decoders:
        return Decoders(first, first if find_decoder(first) else self._later)

    def _through_encoder(
        self, decoders: Decoders, batch: Batch, sessions: tuple[Session, Session], outputs: tuple[Outputs, Outputs]
    ) -> Iterator[Rivals]:
        exact = self._float32(decoders.first), self._float32(decoders.later) if decoders.later else None
        states, converted = (side[sessions[0].model.graph.outputs[0].name] for side in outputs)
        for prompt in self._fitted(decoders.first, [self._stored(batch, states, converted)]):
            yield self._rivals(decoders, prompt, exact, exact)

    def _through_first(
        self, decoders: Decoders, batch: Batch, sessions: tuple[Session, Session], outputs: object
    ) -> Iterator[Rivals]:
        is_merged = decoders.later is decoders.first
        later = self._float32(decoders.later) if decoders.later and not is_merged else None
        sides = [(own, own if is_merged else later) for own in sessions]
        yield self._rivals(decoders, batch, *sides)

    def _through_later(
        self, decoders: Decoders, batch: Batch, sessions: tuple[Session, Session], outputs: object
    ) -> Iterator[Rivals]:
        sides = zip((self._float32(decoders.first), self._converted(decoders.first)), sessions, strict=True)
        yield self._rivals(decoders, batch.extras[_FIRST_STEP], *sides)

    def _rivals(self, decoders: Decoders, prompt: Batch, original: _Sessions, converted: _Sessions) -> Rivals:
        own = replace(prompt, feed=prompt.feed | {STATES: prompt.extras[_CONVERTED_STATES]})
        return Rivals(
            prompt,
            partial(Continuation, decoders, *original, prompt, self._rules),
            partial(Continuation, decoders, *converted, own, self._rules),
        )

    def _float32(self, model: Model) -> Session:
        if (model.label, False) not in self._sessions:
            self._sessions[model.label, False] = open_reference(model, self._check)
        return self._sessions[model.label, False]

    def _converted(self, model: Model) -> Session:
        if (model.label, True) not in self._sessions:
            self._sessions[model.label, True] = self._check.engine.open(self._results[model.label]())
        return self._sessions[model.label, True]

    @cached_property
    def _rules(self) -> TokenRules:
        """Without generation, only the start token counts, and any will do."""
        with suppress(*() if self._check.generates else (Error,)):
            return token_rules(Export.of(self._encoders[0]))
        return TokenRules()

    @cached_property
    def _encoded(self) -> Replay[_Stored]:
        model = self._encoders[0]
        names, output = [value.name for value in required_inputs(model)], model.graph.outputs[0].name
        shapes = {glob: dims for glob, dims in self._check.request.shapes.items() if Globs(glob).match(names)}
        encoder = open_reference(model, self._check)

        def encode(batch: Batch) -> _Stored:
            states, converted = encoder.run(batch.feed)[output], None
            if self._check.generates:
                with suppress(ExecutionError):  # which the encoder's own report has
                    converted = self._converted(model).run(batch.feed)[output]
            return self._stored(batch, states, converted)

        return Replay(map(encode, self._check.asking(shapes=shapes).read(encoder)))

    def _stored(self, batch: Batch, states: Array, converted: Array | None) -> _Stored:
        """A first decoder's inputs, from the encoder's batch and its outputs."""
        stored = {PROMPT: np.full((len(states), 1), self._rules.start), **batch.extras, STATES: states}
        if self._check.generates:
            fits = converted is not None and converted.shape == states.shape
            stored[_CONVERTED_STATES] = converted if fits else states * np.nan
        mask = {ENCODER_MASK: batch.feed["attention_mask"]} if "attention_mask" in batch.feed else {}
        return batch.label, {"input_ids": stored[PROMPT]} | stored | mask

    def _fitted(self, model: Model, stored: Iterable[_Stored]) -> Iterator[Batch]:
        return fitted_batches(model, stored, self._check.request.dims)

    def _after_the_first_step(self, decoders: Decoders) -> Iterator[Batch]:
        for batch in self._fitted(decoders.first, self._encoded):
            outputs = self._float32(decoders.first).run(batch.feed)
            tokens = decoders.first_scores(outputs).argmax(-1, keepdims=True)
            second = decoders.second_step(batch.label, batch.feed, outputs, tokens)
            extras = {key: held for key, held in batch.extras.items() if key != QUEUED}
            yield replace(second, extras=extras | {_FIRST_STEP: batch})


def _is_first(model: Model) -> bool:
    return bool(_input(model, STATES) and _input(model, "input_ids", PROMPT)) and not _is_later(model)


def _is_later(model: Model) -> bool:
    """It takes a cross-attention cache that it cannot make."""
    decoder = find_decoder(model)
    return bool(decoder and any(slot.present is None for slot in decoder.slots))


def _input(model: Model, *names: str) -> Value | None:
    return next((value for value in model.graph.inputs if value.name in names), None)
