"""How far a language model's next-token distributions move. That is all that its logits and its cache are for."""

import math
from dataclasses import dataclass

import numpy as np

from bf16conv.backends.interface import Feed, Outputs
from bf16conv.ir.graph import Model
from bf16conv.ir.state import find_decoder
from bf16conv.numerics.formats import Array

_POSITIONS = 256  # of one run; more would cost as much as the run, and not change the mean


@dataclass(frozen=True, kw_only=True)
class NextTokens:
    output: str
    tokens: int
    kl: float  # the mean, in nats: of the prompts or of the steps that read the cache, whichever is worse
    reads_cache: bool  # whether there were such steps


class NextTokenWatch:
    def __init__(self, output: str, mask: str | None) -> None:
        self.output, self._mask = output, mask
        self._sums, self._counts = np.zeros(2), np.zeros(2, int)  # for the prompts, and for the later steps

    @classmethod
    def of(cls, model: Model, outputs: list[str]) -> "NextTokenWatch | None":
        decoder = find_decoder(model)
        if not (decoder and decoder.logits and decoder.logits.name in outputs):
            return None
        return cls(decoder.logits.name, decoder.mask.name if decoder.mask else None)

    def add(self, step: int, feed: Feed, expected: Outputs, actual: Outputs) -> None:
        before, after = expected[self.output], actual[self.output]
        if np.shape(before) != np.shape(after) or np.ndim(before) not in {2, 3} or not np.size(before):
            return  # a changed shape fails on its own
        is_real = np.ones(before.shape[:-1], bool)
        if (
            self._mask
            and before.ndim == 3
            and np.shape(mask := feed[self._mask][:, -before.shape[1] :]) == is_real.shape
        ):
            is_real = mask != 0
        places = np.flatnonzero(is_real)
        places = places[:: math.ceil(len(places) / _POSITIONS) or 1]
        before, after = (side.reshape(-1, side.shape[-1])[places] for side in (before, after))
        usable = np.isfinite(before.max(-1, initial=-math.inf))
        self._sums[min(step, 1)] += divergence(*_as_logits(before[usable], after[usable]))
        self._counts[min(step, 1)] += np.count_nonzero(usable)

    def result(self) -> NextTokens | None:
        if not self._counts.any():
            return None
        kl = float((self._sums / np.maximum(self._counts, 1)).max())
        return NextTokens(output=self.output, tokens=int(self._counts.sum()), kl=kl, reads_cache=bool(self._counts[1]))


def divergence(before: Array, after: Array) -> float:
    """Gives the Kullback-Leibler divergence between the softmaxes of two sets of logits, summed over the rows."""
    total = 0.0
    with np.errstate(all="ignore"):
        for rows in zip(before, after, strict=True):
            first, second = (_log_softmax(row.astype(np.float64)) for row in rows)
            total += float(np.where(first > -math.inf, np.exp(first) * (first - second), 0).sum())
    return math.inf if math.isnan(total) or np.isnan(after).any() else max(total, 0.0)


def _log_softmax(row: Array) -> Array:
    row = row - row.max()
    return np.asarray(row - np.log(np.exp(row).sum()))


def _as_logits(before: Array, after: Array) -> tuple[Array, Array]:
    """Logits that hardly differ give one flat distribution, however wrong they are. So those are spread out first."""
    with np.errstate(all="ignore"):
        if before.size and before.min() >= 0 and np.allclose(before.sum(-1), 1, atol=0.01):  # probabilities
            before, after = (np.log(np.maximum(side, np.finfo(np.float32).tiny)) for side in (before, after))
        spread = np.std(before, -1, keepdims=True, where=np.isfinite(before))
        scale = np.where((spread > 0) & (spread < 1), 1 / spread, 1)
        return before * scale, after * scale
