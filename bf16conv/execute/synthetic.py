"""Seeded inputs that are valid for a model, for when the user has no data."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from bf16conv.errors import Error, ExecutionError, suggest
from bf16conv.execute.batches import Batch, described, required_inputs
from bf16conv.model.casts import source
from bf16conv.model.graph import Model, Node, Value, present
from bf16conv.model.ops import CASTS, MICROSOFT, MOVERS, RECURRENT, SPARSE_SEGMENT
from bf16conv.model.shapes import declared_shape
from bf16conv.model.types import numpy_type
from bf16conv.numerics import is_real

MAX_ELEMENTS = 1 << 28
Shapes = Mapping[str, Sequence[int]]

# Sizes to try for the dynamic axes: the first axis, and the others.
_GUESSES = ((2, 64), (1, 48), (1, 32), (1, 224), (1, 512), (2, 2), (1, 1))


def candidates(model: Model, shapes: Shapes) -> Iterator[Batch]:
    """Batches to try in turn, since only running tells which sizes a model accepts."""
    check_shapes(model, shapes)
    inputs, readers = required_inputs(model), defaultdict(list)
    for node in model.graph.walk():
        for value in present(node.inputs):
            readers[value].append(node)
    tried = []
    for guess in _GUESSES:
        named = _named_axes(inputs, shapes)
        sizes = {value: _sized(value, shapes, named, *guess) for value in inputs}
        if sizes in tried:
            continue
        tried.append(sizes)
        if sum(map(math.prod, sizes.values())) > MAX_ELEMENTS:
            if len(tried) > 1:
                continue
            raise ExecutionError(f"synthetic inputs would pass the limit of {MAX_ELEMENTS:,} elements")
        rng = np.random.default_rng(0)
        yield Batch("synthetic", {v.name: _values(v, sizes[v], _uses(v, readers), rng) for v in inputs}, {})


def check_shapes(model: Model, shapes: Shapes) -> None:
    inputs = {value.name: value for value in required_inputs(model)}
    for name, dims in shapes.items():
        if name not in inputs:
            raise Error(f"--shape: {name!r} is no input.{suggest(name, inputs) or ' They are: ' + ', '.join(inputs)}")
        shape = declared_shape(inputs[name].info)
        differs = shape is not None and (
            len(shape) != len(dims) or any(s not in (None, d) for s, d in zip(shape, dims, strict=True))
        )
        if differs or min(dims, default=0) < 0:
            raise Error(f"--shape: {list(dims)} does not fit the input {name!r}, {described(inputs[name])}")
    if sum(map(math.prod, shapes.values())) > MAX_ELEMENTS:
        raise Error(f"--shape: synthetic inputs would pass the limit of {MAX_ELEMENTS:,} elements")


def _dims(value: Value) -> Sequence[Any]:
    return value.info.type.tensor_type.shape.dim if value.info else ()


def _named_axes(inputs: list[Value], shapes: Shapes) -> dict[str, int]:
    """A size given for one input holds for the axes of the same name in the others."""
    pairs = (pair for v in inputs for pair in zip(_dims(v), shapes.get(v.name, ()), strict=False))
    return {dim.dim_param: size for dim, size in pairs if dim.dim_param}


def _sized(value: Value, shapes: Shapes, named: dict[str, int], first: int, other: int) -> tuple[int, ...]:
    if value.name in shapes:
        return tuple(shapes[value.name])
    shape = declared_shape(value.info)
    if shape is None:
        return (first, other)
    sizes = []
    for axis, (dim, size) in enumerate(zip(_dims(value), shape, strict=True)):
        batch = "batch" in str(dim.dim_param).lower() or (axis == 0 and len(shape) > 1)
        guess = first if batch else other
        sizes.append(size if size is not None else named.setdefault(dim.dim_param, guess) if dim.dim_param else guess)
    return tuple(sizes)


@dataclass(frozen=True)
class _Use:
    node: Node
    index: int


def _uses(value: Value, readers: Mapping[Value, list[Node]]) -> list[_Use]:
    """Where an input ends up, behind Casts and reshaping."""
    uses, pending, seen = [], [value], {value}
    for current in pending:
        for node in readers.get(current, ()):
            uses.append(_Use(node, index := node.inputs.index(current)))
            if index == 0 and node.kind in MOVERS | CASTS:
                pending += (fresh := [made for made in present(node.outputs) if made not in seen])
                seen.update(fresh)
    return uses


def _values(value: Value, shape: tuple[int, ...], uses: list[_Use], rng: np.random.Generator) -> Any:
    type_name = (value.type or "").removeprefix("optional(").removeprefix("seq(")
    dtype = numpy_type(type_name.partition(")")[0] + ")")
    if dtype is None or dtype.kind == "O":
        raise ExecutionError(f"no synthetic values can be made for the input {value.name!r}, {described(value)}")
    if "seq(" in (value.type or ""):
        raise ExecutionError(f"no synthetic values can be made for the sequence {value.name!r}")
    array: Any
    if "mask" in value.name.lower() or (dtype.kind == "b" and shape):
        array = np.ones(shape)
        if shape and shape[-1] > 1:  # as padding does, hide the end of the last row
            array.reshape(-1, shape[-1])[-1:, -max(shape[-1] // 4, 1) :] = 0
    elif dtype.kind == "b":
        array = np.ones(shape)
    elif not is_real(dtype):
        array = _integers(shape, uses, rng)
    elif any(use.node.kind in {"Log", "Sqrt"} for use in uses):
        array = rng.uniform(0.1, 1, shape)
    else:
        array = rng.standard_normal(shape, np.float32)
    return np.asarray(array).astype(dtype)


def _integers(shape: tuple[int, ...], uses: list[_Use], rng: np.random.Generator) -> Any:
    rows = [size for use in uses if (size := _table_rows(use))]
    if rows:
        return rng.integers(0, min(rows), shape)
    for use in uses:
        node = use.node
        if (node.kind in SPARSE_SEGMENT and use.index == 2) or node.kind in {"TopK", "Unique"}:
            return np.arange(math.prod(shape)).reshape(shape) // 4  # sorted, with no segment empty
        if node.kind in RECURRENT and node.inputs[0] and (steps := declared_shape(node.inputs[0].info)):
            return rng.integers(1, (steps[node.get("layout", 0)] or 2) + 1, shape)
        other = node.inputs[1 - use.index] if node.kind == "Equal" and math.prod(shape) == 1 else None
        if other and (compared := other.small_constant()) is not None and compared.size == 1:
            return np.full(shape, compared.item())  # a setting, such as a sample rate
    if math.prod(shape) == 1 or any(use.node.kind in RECURRENT for use in uses):
        return np.ones(shape)
    return rng.integers(0, 2, shape)


def _table_rows(use: _Use) -> int | None:
    node, axis = use.node, 0
    if node.kind == f"{MICROSOFT}EmbedLayerNormalization":
        table = node.input({0: 2, 1: 4, 8: 3}.get(use.index, len(node.inputs)))
    elif use.index == 1 and (node.kind in {"Gather", "GatherElements"} or node.kind in SPARSE_SEGMENT):
        table, axis = node.inputs[0], node.get("axis", 0)
    else:
        return None
    table = source(table)
    dims = None if table is None else tuple(table.weight.proto.dims) if table.weight else declared_shape(table.info)
    return dims[axis] if dims and -len(dims) <= axis < len(dims) else None
