"""Derives a decoder's other inputs from a prompt: the mask, the positions and an empty cache."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from bf16conv.data.export import Export
from bf16conv.data.sources import OURS, as_array, prefixed
from bf16conv.ir.graph import Model, Value, present
from bf16conv.ir.shapes import axis_names, declared_shape
from bf16conv.ir.state import Decoder, Slot
from bf16conv.ir.types import numpy_type
from bf16conv.numerics.formats import Array
from bf16conv.support.errors import Error

QUEUED = f"{OURS}queued"  # the rest of the prompt, for a model that takes one token a step


def as_prompt(decoder: Decoder, stored: Mapping[str, Any]) -> dict[str, Any]:
    """One list of ids is a batch of one."""
    batch, tokens = dict(stored), decoder.tokens.name
    for name in (value.name for value in present((decoder.tokens, decoder.mask, decoder.positions))):
        if name in batch:
            with prefixed(f"the input {name!r} "):
                array = as_array(batch[name])
            batch[name] = array[None] if array.ndim == 1 else array
    if decoder.takes_one_token and np.ndim(batch.get(tokens, 0)) > 1 and not has_cache(decoder, batch):
        batch[tokens], batch[QUEUED] = np.split(batch[tokens], [1], axis=1)
        for value in filter(None, (decoder.mask, decoder.positions, decoder.token_types)):
            batch.pop(value.name, None)
    return batch


def has_cache(decoder: Decoder, feed: Mapping[str, Any]) -> bool:
    return any(slot.past.name in feed for slot in decoder.slots if slot.grows)


def configured_sizes(model: Model, decoder: Decoder) -> dict[str, int]:
    """onnxruntime-genai's builder leaves the size of a head open in the graph, and gives it in its configuration."""
    size, growing = Export.of(model).genai("decoder", "head_size"), (slot for slot in decoder.slots if slot.grows)
    last = {names[-1] for slot in growing if (names := axis_names(slot.past.info))[slot.axis or 0] != names[-1]}
    return dict.fromkeys(last, size) if isinstance(size, int) and size > 0 else {}


def completed(decoder: Decoder, given: Mapping[str, Any], dims: Mapping[str, int] | None = None) -> dict[str, Any]:
    """Adds the inputs that are missing. `dims` sizes the axes of the cache that the model leaves open."""
    feed = dict(given)
    _check_prompt(decoder, feed)
    rows, length = feed[decoder.tokens.name].shape[:2]
    if has_cache(decoder, feed) and (missing := [s.past.name for s in decoder.slots if s.past.name not in feed]):
        raise Error(f"the input {missing[0]!r} is missing; give the whole cache, or none of it")
    for slot in decoder.slots:
        if slot.past.name not in feed:
            feed[slot.past.name] = _empty(slot, rows, dims or {})
    past = next(feed[slot.past.name].shape[slot.axis] for slot in decoder.slots if slot.grows)

    def derive(value: Value | None, array: Array) -> None:
        if value and value.name not in feed:
            feed[value.name] = array.astype(numpy_type(value.type))

    derive(decoder.mask, np.ones((rows, past + length)))
    seen = np.cumsum(feed[decoder.mask.name] != 0, 1) if decoder.mask else np.arange(1, past + length + 1)[None]
    if decoder.positions:  # a text has the same positions in each direction
        directions = [size or 3 for size in (declared_shape(decoder.positions.info) or ())[:-2]]
        derive(decoder.positions, np.broadcast_to(np.maximum(seen[:, -length:] - 1, 0), (*directions, rows, length)))
    derive(decoder.cache_positions, np.arange(past, past + length))
    derive(decoder.token_types, np.zeros((rows, length)))
    for value, setting in ((decoder.branch, past > 0), (decoder.kept_logits, length)):
        if value:
            derive(value, np.full([1] * len(declared_shape(value.info) or ()), setting))
    if decoder.encoder_mask:
        derive(decoder.encoder_mask, np.ones((rows, _encoder_length(decoder, feed))))
    return feed


def _check_prompt(decoder: Decoder, feed: Mapping[str, Any]) -> None:
    shape = list(feed[decoder.tokens.name].shape[:2])
    if len(shape) < 2 or 0 in shape:
        raise Error(f"the prompt is empty: {decoder.tokens.name!r} has the shape {shape}")
    if not decoder.mask or decoder.mask.name not in feed:
        return
    given = list(feed[decoder.mask.name].shape)
    # A mask also covers a given cache, and one of fixed size covers the steps to come.
    may_be_longer = has_cache(decoder, feed) or (declared_shape(decoder.mask.info) or (None,))[-1] is not None
    if given != shape and not (may_be_longer and len(given) == 2 and given[0] == shape[0] and given[1] > shape[1]):
        raise Error(f"the input {decoder.mask.name!r} has the shape {given}, but {decoder.tokens.name!r} has {shape}")


def _empty(slot: Slot, rows: int, dims: Mapping[str, int]) -> Array:
    names, shape = axis_names(slot.past.info), list(declared_shape(slot.past.info) or ())
    free = [axis for axis, size in enumerate(shape) if size is None and axis != slot.axis]
    batch = next((axis for axis in free if "batch" in names[axis].lower()), next(iter(free), None))
    for axis in free:
        if axis != batch and names[axis] not in dims:
            what = f"the cache {slot.past.name!r} leaves the size of its axis {names[axis] or axis!r} open"
            raise Error(f"{what}; give it with --dim NAME=N, or put an empty cache in the data")
        shape[axis] = rows if axis == batch else dims[names[axis]]
    return np.zeros([size or 0 for size in shape], numpy_type(slot.past.type))


def _encoder_length(decoder: Decoder, feed: Mapping[str, Any]) -> int:
    if decoder.encoder_states:
        return int(feed[decoder.encoder_states.name].shape[1])
    lengths = (feed[slot.past.name].shape[slot.axis] for slot in decoder.slots if slot.is_cross and slot.axis)
    return int(next(lengths, 1))
