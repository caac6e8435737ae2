"""Fits stored batches to a model's inputs: names, types and shapes."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from bf16conv.data.prompts import as_prompt, completed, configured_sizes, has_cache
from bf16conv.data.replay import size_of
from bf16conv.data.sources import OURS, UNNAMED, Data, as_array, own_copy, prefixed, read_batches
from bf16conv.ir.graph import Model, Value
from bf16conv.ir.shapes import declared_shape
from bf16conv.ir.state import find_decoder
from bf16conv.ir.types import numpy_type
from bf16conv.numerics.formats import Array, is_real, widen
from bf16conv.support.errors import Error, suggest

# Among the extras of raw data: each sample's name, whether it was cut short, and the Origin of them all.
NAMES, CUT, ORIGIN = (f"{OURS}{key}" for key in ("names", "cut", "origin"))
BUILT_IN = f"{OURS}built in"  # marks our own sentences


@dataclass(frozen=True)
class Batch:
    label: str
    feed: dict[str, Any]
    extras: dict[str, Any]  # such as labels
    is_prompt: bool = False  # for a decoder, which is to fill its cache itself

    @property
    def held(self) -> dict[str, Any]:
        """The inputs, and the user's other keys."""
        return self.feed | {key: item for key, item in self.extras.items() if not str(key).startswith(OURS)}

    @property
    def nbytes(self) -> int:
        return size_of((self.feed, self.extras))

    def sample_name(self, row: int) -> str | None:
        """Its line or its file, in raw data."""
        return str(self.extras[NAMES][row]) if row < len(self.extras.get(NAMES, ())) else None


def required_inputs(model: Model) -> list[Value]:
    return [value for value in model.graph.inputs if not value.overridable]


def batches(model: Model, data: Data, dims: Mapping[str, int] | None = None) -> Iterator[Batch]:
    decoder = find_decoder(model)
    names = [value.name for value in required_inputs(model) if not decoder or value.name not in decoder.derived]
    return fitted_batches(model, read_batches(data, [value.name for value in required_inputs(model)], names), dims)


def fitted_batches(
    model: Model, labelled: Iterable[tuple[str, Mapping[str, Any]]], dims: Mapping[str, int] | None = None
) -> Iterator[Batch]:
    empty, decoder = True, find_decoder(model)
    dims = (configured_sizes(model, decoder) if decoder else {}) | dict(dims or {})
    for label, stored in labelled:
        empty = False
        if not decoder:
            yield from _split(model, fit(model, label, stored, samples=True))
            continue
        stored = {decoder.tokens.name if name == UNNAMED else name: array for name, array in stored.items()}
        with prefixed(f"{label}: "):
            prompt = as_prompt(decoder, stored)
        for batch in _split(model, fit(model, label, prompt, samples=True, derived=decoder.derived)):
            with prefixed(f"{label}: "):
                feed = completed(decoder, batch.feed, dims)
            yield replace(batch, feed=feed, is_prompt=not has_cache(decoder, batch.feed))
    if empty:
        raise Error("the data holds no batch; an iterator may have been used up already")


def fit(
    model: Model, label: str, stored: Mapping[str, Any], *, samples: bool = False, derived: Collection[str] = ()
) -> Batch:
    """With `samples`, an input fixed at batch 1 may hold many. The inputs in `derived` may be missing."""
    extras, feed, required = dict(stored), {}, required_inputs(model)
    if len(required) == 1 and required[0].name not in extras and UNNAMED in extras:
        extras[required[0].name] = extras.pop(UNNAMED)
    for value in model.graph.inputs:
        if value.name in extras:
            with prefixed(f"{label}: the input {value.name!r} "):
                feed[value.name] = _fitted(value, extras.pop(value.name), samples)
        elif not (value.overridable or value.name in derived or (value.type or "").startswith("optional")):
            keys = ", ".join(key for key in map(str, stored) if not key.startswith(OURS))
            hint = suggest(value.name, map(str, extras)) or f" It holds: {keys or 'nothing'}."
            raise Error(f"{label}: the input {value.name!r}, {described(value)}, is missing.{hint}")
    return Batch(label, feed, {key: own_copy(held) for key, held in extras.items()})


def described(value: Value) -> str:
    dtype = numpy_type(value.type)
    if dtype is None or not value.info or declared_shape(value.info) is None:
        return str(dtype or value.type)
    dims = value.info.type.tensor_type.shape.dim
    return f"{dtype} [{', '.join(str(d.dim_value) if d.dim_value > 0 else str(d.dim_param or '?') for d in dims)}]"


def _fitted(value: Value, given: Any, samples: bool) -> Any:
    type_name = value.type or ""
    if type_name.startswith("optional("):
        if given is None:
            return None
        type_name = type_name.removeprefix("optional(")[:-1]
    if type_name.startswith("seq(tensor"):
        return [_converted(item, numpy_type(type_name[4:-1])) for item in given]
    if not type_name.startswith("tensor("):
        return given
    array, shape = _converted(given, numpy_type(type_name)), declared_shape(value.info)
    if shape is None:
        return array
    if shape == () and array.shape == (1,):
        return array.reshape(())
    expected = (None, *shape[1:]) if samples and shape[:1] == (1,) and array.size else shape
    if array.ndim != len(shape) or any(
        size not in (None, got) for size, got in zip(expected, array.shape, strict=True)
    ):
        raise Error(f"has the shape {list(array.shape)}; expected {described(value)}")
    return array


def _converted(given: Any, dtype: np.dtype[Any] | None) -> Array:
    array = as_array(given)
    if dtype is None or array.dtype == dtype:
        return np.array(array, order="C")  # a copy, since a data loader may fill the same buffer again
    if dtype.kind == "O" and array.dtype.kind in "US":
        return array.astype(str).astype(object)
    if dtype.kind == "O" or not (array.dtype.kind in "biu" or is_real(array.dtype)):
        raise Error(f"is {array.dtype}; expected {'strings' if dtype.kind == 'O' else dtype}")
    with np.errstate(all="ignore"):
        converted = array.astype(dtype, order="C")
        if is_real(dtype) and is_real(array.dtype):  # rounding is expected of floats; overflow is not
            lost = np.isfinite(array) & ~np.isfinite(converted)
        else:
            lost = (converted.astype(array.dtype) != array) | ((widen(converted) < 0) != (array < 0))
    if lost.any():
        raise Error(f"is {array.dtype} and holds {array[lost].flat[0]}, which the expected {dtype} cannot hold")
    return converted


def _split(model: Model, batch: Batch) -> Iterator[Batch]:
    """N samples for a model that is fixed at batch 1 become N batches."""
    tensors = [v for v in model.graph.inputs if v.name in batch.feed and numpy_type(v.type)]
    leading = {value.name: (declared_shape(value.info) or (0,))[0] for value in tensors}
    counts = {name: len(batch.feed[name]) for name, size in leading.items() if size == 1 and len(batch.feed[name]) > 1}
    if not counts:
        yield batch
        return
    if len(set(counts.values())) > 1:
        raise Error(f"{batch.label}: the inputs hold different numbers of samples: {counts}")
    count = max(counts.values())

    def sample(arrays: dict[str, Any], index: int) -> dict[str, Any]:
        split = (n for n, a in arrays.items() if leading.get(n) in (1, None) and _rows(a) == count)
        return arrays | {name: arrays[name][index : index + 1] for name in split}

    for index in range(count):
        yield Batch(f"{batch.label}, sample {index}", sample(batch.feed, index), sample(batch.extras, index))


def _rows(held: Any) -> int | None:
    """Of an array or a list, which may be ragged."""
    return len(held) if isinstance(held, list | tuple) or len(getattr(held, "shape", ())) else None
