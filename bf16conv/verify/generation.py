"""Whether two decoders, or two whole pipelines, generate the same tokens and the same text."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial
from typing import TypeVar

import numpy as np

from bf16conv.backends.interface import Feed, Outputs, Session
from bf16conv.data.batches import Batch
from bf16conv.numerics.formats import Array
from bf16conv.steps.continuation import Continuation, Decoders, TokenRules
from bf16conv.steps.stepping import Decoding, Step, Stepping, as_given, forced, queued
from bf16conv.support.errors import Error, ExecutionError, NoKernelError
from bf16conv.verify.next_tokens import divergence
from bf16conv.verify.task import best_classes
from bf16conv.verify.texts import Texts, TextWatch, Wording, Words

Result = TypeVar("Result")
_SLACK = 16  # tokens; a text that is longer than twice the original's by this many is wrong enough


@dataclass(frozen=True, kw_only=True)
class Generation:
    """Both models were fed the original's tokens. Until they first differ, that is also what free running gives."""

    tokens: int
    agreeing: int
    kl: float  # of the converted model's next token from the original's: the mean, in nats
    first_difference: int | None  # the earliest token, from 1
    first_difference_in: str | None  # the batch
    end_to_end: bool = False  # through the other models of an encoder-decoder
    by_frames: bool = False  # of a CTC model, whose tokens are those of its frames
    texts: tuple[Texts, ...] = ()  # of free running, those that differ first
    words: Words | None = None

    @property
    def disagreement(self) -> float:
        return 1 - self.agreeing / self.tokens

    @property
    def wer(self) -> float:
        return self.words.loss if self.words else math.inf


@dataclass(frozen=True)
class Rivals:
    """A prompt, and how each side starts on it."""

    prompt: Batch
    original: Callable[[], Continuation]
    converted: Callable[[], Continuation]


# From one model's batch, and both its sessions and outputs, to the pipelines that it is a part of.
Route = Callable[[Batch, tuple[Session, Session], tuple[Outputs, Outputs]], Iterable[Rivals]]


@dataclass(frozen=True, kw_only=True)
class Generating:
    count: int  # the most tokens
    ends: tuple[int, ...] = ()
    route: Route | None = None  # without one, the model is a decoder that generates alone, or a CTC model
    wording: Wording | None = None


class ConvertedFailed(Exception):
    """The converted model failed where the original ran."""


@dataclass
class _Text:
    """The tokens so far of each row of one prompt."""

    ends: tuple[int, ...]
    rows: list[list[int]] = field(default_factory=list)
    differs: bool = False

    def add(self, tokens: Array) -> Array:
        """Returns which rows had not ended."""
        self.rows = self.rows or [[] for _ in tokens]
        going = np.array([not self._is_whole(row) for row in self.rows])
        for index in np.flatnonzero(going):
            self.rows[index].append(int(tokens[index]))
        return going

    @property
    def has_ended(self) -> bool:
        return bool(self.rows) and all(map(self._is_whole, self.rows))

    @property
    def length(self) -> int:
        return max(map(len, self.rows), default=0)

    def _is_whole(self, row: list[int]) -> bool:
        return bool(row) and row[-1] in self.ends


class TokenWatch:
    def __init__(self, generating: Generating, sessions: tuple[Session, Session]) -> None:
        self._generating, self._sessions = generating, sessions
        self._texts = TextWatch(generating.wording) if generating.wording else None
        self._text = _Text(generating.ends)
        self._tokens = self._agreeing = 0
        self._divergence, self._by_frames = 0.0, False
        self._first: tuple[int, str] | None = None

    def add(self, stepping: Stepping, batch: Batch, step: Step, feed: Feed, both: tuple[Outputs, Outputs]) -> bool:
        """Takes each compared step. Returns whether the text is done, so that the batch needs no more of them."""
        if self._generating.route:
            if step.is_scored:
                self._add_pipelines(self._generating.route(batch, self._sessions, both))
            return False
        if not isinstance(stepping, Decoding):
            self._add_frames(batch, both)
            return False
        backs = range(0 if step.number else forced(batch), -1, -1)
        return step.number >= queued(batch) and any(self._add_step(stepping, batch, feed, both, back) for back in backs)

    def result(self) -> Generation | None:
        if not self._tokens:
            return None
        token, label = self._first or (None, None)
        return Generation(
            tokens=self._tokens,
            agreeing=self._agreeing,
            kl=self._divergence / self._tokens,
            first_difference=token,
            first_difference_in=label,
            end_to_end=self._generating.route is not None,
            by_frames=self._by_frames,
            texts=self._texts.listed() if self._texts else (),
            words=self._texts.words() if self._texts else None,
        )

    def _add_step(self, decoding: Decoding, batch: Batch, feed: Feed, both: tuple[Outputs, Outputs], back: int) -> bool:
        logits = decoding.decoder.logits
        assert logits
        before = decoding.next_scores(feed, both[0], back)
        comparable = np.shape(both[0][logits.name]) == np.shape(both[1][logits.name])
        after = decoding.next_scores(feed, both[1], back) if comparable else np.zeros(0)
        if is_done := self._add_token(batch, before, after):
            original, converted = self._sessions
            decoders, rules = Decoders(original.model, original.model), TokenRules()
            self._finish(batch, partial(Continuation, decoders, converted, converted, as_given(batch), rules))
        return is_done

    def _add_frames(self, batch: Batch, both: tuple[Outputs, Outputs]) -> None:
        """A CTC model gives its whole text at once, as scores for each frame."""
        name = next((name for name in ("logits", *both[0]) if np.ndim(both[0].get(name, 0)) == 3), None)
        if not (name and self._texts):
            raise Error("--metric wer needs a CTC model's output of [batch, frames, tokens]")
        before, after = both[0][name], both[1][name]
        after = after if np.shape(after) == before.shape else np.full_like(before, np.nan)
        tokens = before.argmax(-1), best_classes(after, -1)
        self._tokens, self._by_frames = self._tokens + tokens[0].size, True
        self._agreeing += int(np.count_nonzero(tokens[0] == tokens[1]))
        self._divergence += sum(map(divergence, before, after))
        self._texts.add_frames(batch, *tokens)

    def _add_pipelines(self, pipelines: Iterable[Rivals]) -> None:
        for rivals in pipelines:
            original, converted = rivals.original(), _guarded(rivals.converted)
            while not self._add_token(rivals.prompt, before := original.scores(), _guarded(converted.scores)):
                original.push(tokens := before.argmax(-1))
                _guarded(partial(converted.push, tokens))
            self._finish(rivals.prompt, rivals.converted)

    def _add_token(self, prompt: Batch, before: Array, after: Array) -> bool:
        text = self._text
        going = text.add(before.argmax(-1))
        after = after if after.shape == before.shape else np.full_like(before, np.nan)
        before, after = before[going], after[going]
        agree = (before.argmax(-1) == after.argmax(-1)) & ~np.isnan(after).any(-1)
        self._tokens, self._agreeing = self._tokens + len(agree), self._agreeing + int(agree.sum())
        self._divergence += divergence(before, after)
        if not agree.all():
            text.differs = True
            if not self._first or text.length < self._first[0]:
                self._first = text.length, prompt.label
        return text.has_ended or text.length == self._generating.count

    def _finish(self, prompt: Batch, start: Callable[[], Continuation]) -> None:
        text, self._text = self._text, _Text(self._generating.ends)
        if self._texts:
            most = min(self._generating.count, 2 * text.length + _SLACK)
            if text.differs and not self._texts.wants_more():
                return
            own = _guarded(lambda: self._run_free(start(), most)) if text.differs else text
            self._texts.add(prompt, text.rows, own.rows)

    def _run_free(self, side: Continuation, most: int) -> _Text:
        text = _Text(self._generating.ends)
        while True:
            text.add(tokens := side.scores().argmax(-1))
            if text.has_ended or text.length == most:
                return text
            side.push(tokens)


def _guarded(step: Callable[[], Result]) -> Result:
    try:
        return step()
    except NoKernelError:
        raise
    except ExecutionError as error:
        raise ConvertedFailed(error) from error
