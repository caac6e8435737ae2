"""Teacher forcing in one run: a prompt is made longer by the tokens that the original generates from it."""

from collections.abc import Callable, Generator
from contextlib import suppress
from dataclasses import replace

import numpy as np

from bf16conv.backends.interface import Feed, Outputs, Session
from bf16conv.data.batches import Batch
from bf16conv.ir.graph import present
from bf16conv.numerics.formats import Array
from bf16conv.steps.lockstep import Task, Wanted
from bf16conv.steps.stepping import FORCED, SHORTER, STEPS, Decoding
from bf16conv.support.errors import ExecutionError

# Gives the original's outputs for a batch, the number of a step, and the feed there.
Expected = Callable[[Batch, int, Feed], Generator[Wanted, Outputs, Outputs]]


def can_force(decoding: Decoding) -> bool:
    """A state of fixed size is rounded anew at every step, which one run would not show."""
    decoder = decoding.decoder
    only_grows = all(slot.grows or slot.is_cross for slot in decoder.slots)
    return only_grows and not decoder.takes_one_token and (decoding.generate or 0) > 2 * STEPS


def lengthen(
    batch: Batch, decoding: Decoding, ends: tuple[int, ...], original: Session, expected: Expected
) -> Task[Batch]:
    """Leaves the last few tokens to real steps, which then read the longest cache.

    The batch stays as it is unless the original, in one run, chooses the tokens that it chose step by step.
    """
    decoder, feed, longer = decoding.decoder, batch.feed, batch
    joined = {value.name: 1 for value in present((decoder.tokens, decoder.token_types))}
    joined |= {value.name: -1 for value in present((decoder.positions, decoder.cache_positions))}
    masks = [value.name for value in present([decoder.mask])]
    fed, chosen = list[Feed](), list[Array]()
    with suppress(ExecutionError):  # the comparison meets it again, and says who is to blame
        while len(chosen) != decoding.generate and not (chosen and np.isin(chosen, ends).any(0).all()):
            outputs = yield Wanted(original, feed)
            fed.append({name: feed[name] for name in (*joined, *masks)})
            chosen.append(decoding.next_scores(feed, outputs).argmax(-1))
            feed = decoding.extended(feed, outputs, chosen[-1][:, None])
        if (count := len(chosen) - STEPS) > 0:
            feed = batch.feed | {name: fed[count][name] for name in masks}
            feed |= {name: np.concatenate([each[name] for each in fed[: count + 1]], at) for name, at in joined.items()}
            feed |= {v.name: np.asarray(feed[v.name] + count) for v in present([decoder.kept_logits])}
            tried = replace(batch, feed=feed, extras=batch.extras | {FORCED: count, SHORTER: batch})
            outputs = yield from expected(tried, 0, feed)
            if decoding.scores_every_token(feed, outputs):
                again = [decoding.next_scores(feed, outputs, back).argmax(-1) for back in range(count, -1, -1)]
                longer = tried if np.array_equal(again, chosen[: count + 1]) else batch
    yield longer
