"""While a model runs, a 16-bit tensor is held as the float32 array of the same values. Widening is exact."""

from typing import Any

import numpy as np
import onnx
from onnx import helper

from bf16conv.ir.graph import Value
from bf16conv.ir.types import element_format, numpy_type, type_proto
from bf16conv.ir.weights import Weight
from bf16conv.numerics.formats import widen, widened_type


def carrier_type(value: Value, held: Any = None) -> onnx.TypeProto:
    """The type that a float32 kernel sees. Behind an unknown op, only the value in hand tells it."""
    if value.type is None:
        sample = held[0] if isinstance(held, list) and held else held
        tensor = helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(np.asarray(sample).dtype), None)
        return helper.make_sequence_type_proto(tensor) if isinstance(held, list) else tensor
    return type_proto(widened_type(value.type))


def to_carrier(value: Value, given: Any) -> Any:
    """An input in the model's own type. Floats of another width are rounded to it."""
    if isinstance(given, list):
        return [widen(np.asarray(item)) for item in given]
    dtype = numpy_type(value.type)
    if dtype is None or given is None:
        return given
    with np.errstate(over="ignore"):
        return widen(np.asarray(given).astype(dtype, copy=False))


def from_carrier(value: Value, held: Any) -> Any:
    if held is None or not (format := element_format(value.type)):
        return held.copy() if isinstance(held, np.ndarray) and not held.flags.writeable else held  # a runner's own
    return [item.astype(format.dtype) for item in held] if isinstance(held, list) else held.astype(format.dtype)


def stored(value: Value, *, mapped: bool = False) -> Any:
    """The array of an initializer or a Constant."""
    return widen(value.weight.array(mapped=mapped) if value.weight else dense(value.sparse))


def dense(sparse: onnx.SparseTensorProto | None) -> Any:
    assert sparse
    values, indices = Weight(sparse.values).array(), Weight(sparse.indices).array()
    array = np.zeros(sparse.dims, values.dtype)
    array.flat[indices if indices.ndim == 1 else np.ravel_multi_index(tuple(indices.T), sparse.dims)] = values
    return array
