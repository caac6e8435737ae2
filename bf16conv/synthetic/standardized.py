"""Gives synthetic inputs the mean and standard deviation with which the graph normalises them.

A model that computes (x - 1000) / 5 expects values near 1,000, so values near 0 would test nothing real.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from bf16conv.backends.interface import Emulation, Event
from bf16conv.data.batches import Batch
from bf16conv.ir.affine import affine, parameter
from bf16conv.ir.graph import Model, Node, Value, present
from bf16conv.ir.ops import CASTS, HEAVY, MOVERS, RESHAPES
from bf16conv.numerics.formats import Array, is_real
from bf16conv.synthetic.values import readers_in

_RESHAPES = RESHAPES | CASTS
_MOVING = {*MOVERS, *CASTS, "ai.onnx.ml::ArrayFeatureExtractor"}
Readers = Mapping[Value, list[Node]]


class _Moments(NamedTuple):
    mean: Array
    deviation: Array
    by_channel: bool = False  # or they broadcast


def standardized(runner: Emulation, batch: Batch) -> Batch:
    """The batch, with new values for each element that reaches such a normalisation through copies and reshapes."""
    given = {v: batch.feed[v.name] for v in runner.model.graph.inputs if _is_a_measurement(v, batch.feed.get(v.name))}
    wanted = _normalised(runner.model, set(given))
    if not wanted:
        return batch
    # To see where each input element ends up, number the elements from 1, and send the numbers through the same nodes.
    starts = np.cumsum([1, *(array.size for array in given.values())])
    numbers = {
        value: np.arange(start, start + array.size, dtype=np.int32).reshape(array.shape)
        for (value, array), start in zip(given.items(), starts, strict=False)
    }
    for event in runner.events(runner.start(batch.feed)):
        if event.node.kind in _MOVING and not numbers.keys().isdisjoint(event.node.inputs):
            numbers |= _moved(runner, event, numbers)
        if wanted.keys() <= numbers.keys():
            break
    drawn, rng = np.full(starts[-1], np.nan), np.random.default_rng(0)
    for value in (value for value in wanted if value in numbers):
        places, (mean, deviation, by_channel) = numbers[value], wanted[value]
        if by_channel:
            mean, deviation = (array.reshape(-1, *[1] * (places.ndim - 2)) for array in (mean, deviation))
        places, values = np.broadcast_arrays(places, mean + deviation * rng.standard_normal(places.shape))
        is_an_element = (places > 0) & (places < len(drawn))  # padding is not
        drawn[places[is_an_element]] = values[is_an_element]
    parts = zip(given.items(), np.split(drawn, starts)[1:], strict=False)
    return replace(batch, feed=batch.feed | {value.name: _filled(array, new) for (value, array), new in parts})


def _is_a_measurement(value: Value, given: Any) -> bool:
    """Floats are, and so is uint8, which holds pixels. Other integers are ids and lengths, which must stay valid."""
    is_numeric = isinstance(given, np.ndarray) and (is_real(given.dtype) or given.dtype == np.uint8)
    return is_numeric and "mask" not in value.name.lower()


def _filled(old: Array, new: Array) -> Array:
    new = new.reshape(old.shape)
    with np.errstate(all="ignore"):
        fitted = (new.round().clip(0, 255) if old.dtype == np.uint8 else new).astype(old.dtype)
    return np.where(np.isfinite(new) & np.isfinite(fitted), fitted, old)


def _moved(runner: Emulation, event: Event, numbers: Mapping[Value, Array]) -> dict[Value, Array]:
    node, first = event.node, event.node.inputs[0]
    results: list[Any] = []
    if first and first in numbers and node.kind in _RESHAPES:
        results = [numbers[first].reshape(event.outputs[0].shape)]
    elif first and node.kind == "Transpose":
        results = [numbers[first].transpose(node.get("perm"))]
    elif all(held.dtype == np.float32 for held in event.outputs):  # the kernel only copies, so any bits will do
        pairs = zip(node.inputs, event.inputs, strict=False)
        inputs = [numbers[value].view(np.float32) if value and value in numbers else held for value, held in pairs]
        results = [held.view(np.int32) for held in runner.kernel(node)(inputs)]
    return {value: held for value, held in zip(node.outputs, results, strict=False) if value}


def _normalised(model: Model, inputs: set[Value]) -> dict[Value, _Moments]:
    """The values that are copies or reshapes of the inputs and that a normalisation reads, each with its moments."""
    readers, moved, found = readers_in(model), set(inputs), {}
    for node in model.graph.nodes:
        for value in (value for value in present(node.inputs) if value in moved):
            if node.kind in _MOVING:
                moved.update(present(node.outputs))
            elif moments := _moments(node, value, readers):
                found[value] = moments
    return found


@np.errstate(all="ignore")
def _moments(node: Node, value: Value, readers: Readers) -> _Moments | None:
    """Follows the constant scales and shifts from `node` on, until they have removed a mean and then a deviation."""
    scale, shift = np.ones(()), np.zeros(())
    while True:
        if (stored := _stored_moments(node)) and node.inputs[0] is value:
            mean, deviation, by_channel = stored
            if scale.size > 1 or shift.size > 1:
                break
            return _Moments((mean - shift.item()) / scale.item(), deviation / scale.item(), by_channel)
        if not (step := affine(node)) or step.operand is not value or step.gain is not None:
            break
        scale, shift, value = scale * step.scale, shift * step.scale + step.shift, present(node.outputs)[0]
        if shift.any() and not step.shift.any():
            return _undoing(scale, shift)
        if len(readers.get(value, ())) != 1:
            break
        (node,) = readers[value]
    # A shift with no division after it might add an offset, not remove one. Just before a layer, it removes one.
    return _undoing(scale, shift) if shift.any() and _feeds_a_layer(value, readers) else None


def _undoing(scale: Array, shift: Array) -> _Moments | None:
    """The moments that this scale and shift turn into 0 and 1.

    None for such as (x + 1) * 127.5 or (1 - x) * -10000, which do not normalise: their input is of an ordinary size
    already.
    """
    mean, deviation = -shift / scale, 1 / np.abs(scale)
    is_ordinary = mean.size == 1 and abs(mean.item()) <= 1 and deviation.item() < 1
    return None if is_ordinary else _Moments(mean, deviation)


def _stored_moments(node: Node) -> _Moments | None:
    if node.kind == "ai.onnx.ml::Scaler":
        return _Moments(np.array(node.get("offset", 0.0)), 1 / np.array(node.get("scale", 1.0)))
    if node.kind == "BatchNormalization" and affine(node):
        mean, variance = map(parameter, node.inputs[3:])
        assert mean is not None and variance is not None
        return _Moments(mean, np.sqrt(variance), by_channel=True)
    return None


def _feeds_a_layer(value: Value, readers: Readers) -> bool:
    pending = [value]
    for current in pending:
        for node in readers.get(current, ()):
            if node.kind in HEAVY:
                return True
            pending += [made for made in present(node.outputs) if node.kind in _MOVING and made not in pending]
    return False
