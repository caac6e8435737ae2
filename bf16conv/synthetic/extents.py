"""Finds the inputs whose values set a tensor's size, and chooses values that give it a real one."""

import math
from collections.abc import Mapping
from enum import Enum, auto

import numpy as np

from bf16conv.ir.graph import Node, Value, present
from bf16conv.ir.ops import HEAVY, SHAPE_READERS
from bf16conv.ir.origins import scalar
from bf16conv.ir.shapes import declared_shape
from bf16conv.numerics.formats import Array

_MOST_AXES = 5
_SIZES = {("Resize", 3), ("Reshape", 1), ("Expand", 1), ("ConstantOfShape", 0), ("Range", 1), ("AffineGrid", 1)}
_SCALES = {("Resize", 1), ("Resize", 2), ("Upsample", 1)}
_SMALLEST_SIDE = 16  # a smaller constant is a stride or a factor


class Extent(Enum):
    SIZE = auto()
    RATIO = auto()


def extent_of(given: Value, readers: Mapping[Value, list[Node]]) -> Extent | None:
    """Multiplying or dividing by another size turns a ratio into a size, and a size into a ratio."""
    shape = declared_shape(given.info)
    if shape is None or len(shape) > 2 or (shape and (shape[-1] or math.inf) > _MOST_AXES):
        return None  # it is data, and not a number for each axis
    found, pending = set(), [(given, False)]
    seen = set(pending)
    for value, is_turned in pending:
        for node in readers.get(value, ()):
            if (port := (node.kind, node.inputs.index(value))) in _SIZES | _SCALES:
                found.add(Extent.SIZE if (port in _SIZES) != is_turned else Extent.RATIO)
            elif node.kind not in HEAVY and node.kind not in SHAPE_READERS:
                factor = scalar(node.inputs[1 - port[1]]) if node.kind in {"Mul", "Div"} else 1
                turns = is_turned or factor is None or factor >= _SMALLEST_SIDE
                onward = {(made, turns) for made in present(node.outputs) if made.type != "tensor(bool)"}
                pending += onward - seen
                seen |= onward
    return Extent.SIZE if Extent.SIZE in found else Extent.RATIO if found and given.is_real else None


def extent_values(extent: Extent, shape: tuple[int, ...], side: int, ratio: float) -> Array:
    """Of several, the last two are for a height and a width, and any before them are 1."""
    values = np.full(shape, side if extent is Extent.SIZE else ratio, np.float64)
    if shape:
        values[..., :-2] = 1
    return values
