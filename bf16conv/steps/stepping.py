"""A step is one run of a model whose outputs feed its next run. Each model of a comparison keeps its own state."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from bf16conv.backends.interface import Feed, Outputs
from bf16conv.data.batches import Batch
from bf16conv.data.prompts import QUEUED, completed
from bf16conv.data.sources import OURS
from bf16conv.ir.graph import Model
from bf16conv.ir.state import Decoder
from bf16conv.numerics.formats import Array, widened_type
from bf16conv.support.errors import Error, Unmatched, suggest


@dataclass(frozen=True, kw_only=True)
class Step:
    number: int  # from 0
    is_reported: bool  # its outputs count as the model's outputs
    is_scored: bool  # the labels and the user's metric are about this one
    is_traced: bool  # if layers are compared
    is_optional: bool = False  # nobody asked for it, so the original may refuse it


class Stepping(Protocol):
    def steps(self, batch: Batch) -> Iterator[Step]: ...

    def next_feed(self, batch: Batch, step: Step, feed: Feed, own: Outputs, reference: Outputs) -> Feed:
        """For the step after `step`: from a model's feed and outputs there, and from the original's outputs."""


@dataclass(frozen=True)
class Carry:
    """Some outputs become inputs, and the other inputs repeat. The last step's outputs are the result."""

    inputs: Mapping[str, str]  # by output
    count: int

    def steps(self, batch: Batch) -> Iterator[Step]:
        for number in range(self.count):
            is_last = number == self.count - 1
            yield Step(number=number, is_reported=is_last, is_scored=is_last, is_traced=is_last)

    def next_feed(self, batch: Batch, step: Step, feed: Feed, own: Outputs, reference: Outputs) -> Feed:
        return {**feed, **{into: own[name] for name, into in self.inputs.items()}}

    def unmatched(self, model: Model) -> Iterator[Unmatched]:
        """Finds the outputs that the model lacks. One that it has and that cannot be fed back is an error."""
        outputs, inputs = ({value.name: value for value in side} for side in (model.graph.outputs, model.graph.inputs))
        for name, into in self.inputs.items():
            if name not in outputs:
                swapped = f" Write the output first: {into}={name}." if into in outputs and name in inputs else ""
                yield Unmatched("carry", name, f"--carry: {name!r} is no output.{swapped or suggest(name, outputs)}")
                continue
            if into not in inputs:
                raise Error(f"--carry: {into!r} is no input.{suggest(into, inputs)}")
            if widened_type(outputs[name].type or "") != widened_type(inputs[into].type or ""):
                raise Error(f"--carry: {name!r} is a {outputs[name].type}, but {into!r} takes a {inputs[into].type}")


ONCE = Carry({}, 1)


# Among a batch's extras: how many of its prompt's last tokens the original generated, and the batch without those.
FORCED, SHORTER = f"{OURS}forced", f"{OURS}shorter"
STEPS = 4  # the prompt, and enough more for a step to read what a step has written
_TRACED = 2  # later steps run the same nodes


@dataclass(frozen=True)
class Decoding:
    decoder: Decoder
    generate: int | None = None  # tokens

    def steps(self, batch: Batch) -> Iterator[Step]:
        count = queued(batch) + ((self.generate and self.generate - forced(batch)) or (STEPS if batch.is_prompt else 1))
        for number in range(count):
            yield Step(
                number=number,
                is_reported=True,
                is_scored=number == queued(batch),
                is_traced=number < _TRACED,
                is_optional=number > queued(batch) and not self.generate,
            )

    def next_feed(self, batch: Batch, step: Step, feed: Feed, own: Outputs, reference: Outputs) -> Feed:
        last = feed[self.decoder.tokens.name][:, -1:]
        if step.number < queued(batch):
            last = batch.extras[QUEUED][:, step.number, None]
        elif self.decoder.logits and last.dtype.kind in "iu":
            last = self.next_scores(feed, reference).argmax(-1, keepdims=True)
        return self.extended(feed, own, last)

    def extended(self, feed: Feed, own: Outputs, tokens: Array) -> dict[str, Any]:
        """The feed for the next token of each row. `own` are the outputs that this model gave for `feed`."""
        decoder, following = self.decoder, dict(feed)
        following[decoder.tokens.name] = tokens.astype(feed[decoder.tokens.name].dtype)
        for slot in decoder.slots:
            # A merged decoder returns its cross-attention cache once, and empty tensors after that.
            if slot.present and not (slot.is_cross and feed[slot.past.name].size):
                following[slot.past.name] = own[slot.present.name]
        if decoder.mask:
            mask = feed[decoder.mask.name]
            following[decoder.mask.name] = np.concatenate([mask, np.ones_like(mask[:, :1])], 1)
        if decoder.positions:
            following[decoder.positions.name] = feed[decoder.positions.name].max(-1, keepdims=True) + 1
        for value in filter(None, (decoder.cache_positions, decoder.token_types, decoder.branch, decoder.kept_logits)):
            del following[value.name]
        return completed(decoder, following)

    def scores_every_token(self, feed: Feed, outputs: Outputs) -> bool:
        assert self.decoder.logits
        return np.shape(outputs[self.decoder.logits.name])[:-1] == np.shape(feed[self.decoder.tokens.name])

    def next_scores(self, feed: Feed, outputs: Outputs, back: int = 0) -> Array:
        """The logits at each row's last token that is no padding, were the last `back` tokens not there."""
        decoder = self.decoder
        assert decoder.logits
        logits: Array = outputs[decoder.logits.name]
        if logits.ndim == 2:
            return logits
        rows, length = len(logits), logits.shape[1] - back
        padding = (feed[decoder.mask.name][:, ::-1][:, back : back + length] != 0).argmax(1) if decoder.mask else 0
        return np.reshape(logits[np.arange(rows), length - 1 - padding], (rows, -1))


def forced(batch: Batch) -> int:
    return int(batch.extras.get(FORCED, 0))


def as_given(batch: Batch) -> Batch:
    """Gives the batch with the user's own prompt."""
    given: Batch = batch.extras.get(SHORTER, batch)
    return given


def queued(batch: Batch) -> int:
    """How many steps only feed the prompt."""
    return int(batch.extras[QUEUED].shape[1]) if QUEUED in batch.extras else 0
