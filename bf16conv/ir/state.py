"""Finds state that the caller feeds back: outputs that look like an input's next value, and a decoder's cache."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from bf16conv.ir.graph import Model, Value, present
from bf16conv.ir.origins import made_by, source
from bf16conv.ir.shapes import axis_names, declared_shape

_TIME = r"new|next|updated|out|outputs?|in|inputs?|prev|previous|old|last|initial|init|past|present|final"


def state_pairs(model: Model) -> Iterator[tuple[Value, Value]]:
    """Each such output with its input: of one type and shape, and named alike or else the only two of that shape."""
    inputs = [value for value in model.graph.inputs if value.is_real and not value.overridable]
    outputs = [value for value in model.graph.outputs if value.is_real and value.producer]
    by_stem = {stem(value.name): value for value in inputs}
    for output in outputs:
        key = stem(output.name)
        namesake = by_stem.get(key) or by_stem.get(key.removesuffix("n")) or by_stem.get(f"{key.removesuffix('n')}0")
        if key and namesake and alike(output, namesake):
            yield output, namesake
        elif len(inputs) > 1 and len(outputs) > 1 and output is not outputs[0] and declared_shape(output.info):
            fitting = [value for value in inputs[1:] if alike(output, value)]
            if len(fitting) == 1 and sum(alike(other, fitting[0]) for other in outputs[1:]) == 1:
                yield output, fitting[0]


def stem(name: str) -> str:
    """The name without words that only tell the old state from the new."""
    words = re.findall(r"[a-z]+|\d+", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower())
    return "".join(word for word in words if not re.fullmatch(_TIME, word))


def alike(first: Value, second: Value) -> bool:
    """Whether one could be fed as the other, by their declared shapes."""
    one, other = declared_shape(first.info), declared_shape(second.info)
    if one is None or other is None:
        return True
    return len(one) == len(other) and all(a is None or b is None or a == b for a, b in zip(one, other, strict=True))


_CACHED = re.compile("past|cache|kv|key|value", re.IGNORECASE)
_CROSS = re.compile("encoder|cross", re.IGNORECASE)
_SEQUENCE = re.compile("past|seq|len|pos|time", re.IGNORECASE)


@dataclass(frozen=True)
class Slot:
    """One tensor of the cache."""

    past: Value
    present: Value | None  # a decoder for later steps does not return the cross-attention cache
    axis: int | None  # along which it holds the positions; None for a state of fixed size

    @property
    def is_cross(self) -> bool:
        """It holds the encoder's positions, and so does not grow."""
        return bool(_CROSS.search(self.past.name))

    @property
    def grows(self) -> bool:
        return self.axis is not None and self.present is not None and not self.is_cross


@dataclass(frozen=True, kw_only=True)
class Decoder:
    slots: tuple[Slot, ...]
    tokens: Value  # ids, or their embeddings
    logits: Value | None
    mask: Value | None
    positions: Value | None
    cache_positions: Value | None
    kept_logits: Value | None  # for how many of the last tokens it gives logits
    token_types: Value | None
    branch: Value | None  # with which a merged decoder is told that its cache is filled
    encoder_states: Value | None
    encoder_mask: Value | None

    @property
    def takes_one_token(self) -> bool:
        """Whether it takes one token a step. A decoder exported only for later steps does, whatever it declares."""
        for_later_steps = any(slot.present is None for slot in self.slots)
        return for_later_steps or (declared_shape(self.tokens.info) or (None, None))[1] == 1

    @property
    def derived(self) -> set[str]:
        """The inputs that follow from a prompt. A cross-attention cache does only if the model fills it."""
        empty = (slot.past for slot in self.slots if not slot.is_cross or (slot.present and self.encoder_states))
        others = (self.mask, self.positions, self.cache_positions, self.token_types, self.branch, self.encoder_mask)
        return {value.name for value in (*empty, *present((*others, self.kept_logits)))}


def find_decoder(model: Model) -> Decoder | None:
    inputs = [value for value in model.graph.inputs if not value.overridable]
    slots = tuple(_slots(inputs, model.graph.outputs))
    if not any(slot.grows for slot in slots):
        return None
    others = [value for value in inputs if all(value is not slot.past for slot in slots)]

    def take(pattern: str, kind: str, *ranks: int) -> Value | None:
        for value in others:
            shape = declared_shape(value.info)
            fits = kind in (value.type or "") and (shape is None or len(shape) in ranks)
            if fits and re.search(pattern, value.name, re.IGNORECASE):
                others.remove(value)
                return value
        return None

    roles = {
        "encoder_mask": take("(encoder|cross).*mask", "", 2),
        "encoder_states": take("encoder|memory", "float", 3),
        "mask": take("mask", "", 2),
        "cache_positions": take("cache_pos", "int", 1),
        "positions": take("pos", "int", 2, 3),  # a model that also sees pictures has some for each direction
        "kept_logits": take("logits_?to_?keep", "int", 0, 1),
        "token_types": take("type|segment", "int", 2),
        "branch": take("cache", "bool", 0, 1),
    }
    tokens = take("ids|tok", "int", 2) or take("", "int", 2) or take("embed", "float", 3)
    if not tokens or take("mask", "", 3, 4):  # the layout of such a mask cannot be guessed
        return None
    outputs = [value for value in model.graph.outputs if all(value is not slot.present for slot in slots)]
    scores = [value for value in outputs if re.search("logit|score|prob", value.name.lower())]
    scores += [value for value in outputs if made_by(value, "MatMul", "Gemm") and "hidden" not in value.name]
    return Decoder(slots=slots, tokens=tokens, logits=next(iter(scores), None), **roles)


def cache_key(name: str) -> str:
    """What `past_key_values.0.key` and `present.0.key` have in common."""
    return stem(re.sub("key_?values?(?=.)|cached?|kv", "_", name, flags=re.IGNORECASE))


def _slots(inputs: list[Value], outputs: list[Value]) -> Iterator[Slot]:
    """Paired by name or, whatever the names, where an output is an input with something appended."""
    by_key = {cache_key(value.name): value for value in outputs if value.is_real}
    appended = {
        source(concat.inputs[0]): (value, concat.get("axis"))
        for value in outputs
        if (concat := made_by(value, "Concat"))
    }
    for past in inputs:
        shape, named = declared_shape(past.info), by_key.get(cache_key(past.name))
        if not past.is_real or shape is None or len(shape) < 3:
            continue
        if past in appended and shape[axis := appended[past][1] % len(shape)] is None:
            yield Slot(past, appended[past][0], axis)
        elif _CACHED.search(past.name) and "mask" not in past.name:
            paired = named if named and alike(past, named) else None
            if paired or _CROSS.search(past.name):
                yield Slot(past, paired, _sequence_axis(past))


def _sequence_axis(past: Value) -> int | None:
    names, shape = axis_names(past.info), declared_shape(past.info) or ()
    free = [axis for axis, size in enumerate(shape) if size is None and "batch" not in names[axis].lower()]
    named = [axis for axis in free if _SEQUENCE.search(names[axis])]
    return next(iter(named or [axis for axis in free if axis == len(shape) - 2] or [a for a in free if a]), None)
