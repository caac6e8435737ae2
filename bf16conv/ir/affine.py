"""Nodes that only scale and shift a value by constants."""

from dataclasses import dataclass

import numpy as np

from bf16conv.ir.graph import Node, Value
from bf16conv.ir.ops import AFFINE
from bf16conv.ir.origins import made_by, source
from bf16conv.numerics.formats import Array, widen

# If a constant offset is so many times the standard deviation around it, bfloat16's rounding is about 2% of that
# deviation.
LARGE_LEVEL = 8
_LARGEST = 1 << 16  # elements; anything larger is not a per-channel parameter


@dataclass(frozen=True)
class Affine:
    """result = scale * operand + shift, in float64. A BatchNormalization's arrays are by channel; others broadcast."""

    operand: Value
    scale: Array
    shift: Array
    gain: Array | None = None  # of a BatchNormalization: the result's deviation


def affine(node: Node) -> Affine | None:
    if node.kind not in AFFINE or not (made := node.output(0)) or not made.is_real:
        return None
    with np.errstate(all="ignore"):
        return _batch_norm(node) if node.kind == "BatchNormalization" else _arithmetic(node)


def rms(values: Array) -> float:
    with np.errstate(all="ignore"):
        return float(np.sqrt(np.mean(np.square(values)))) if np.size(values) else 0.0


def parameter(value: Value | None) -> Array | None:
    """A small constant, also where an export reshapes it first."""
    origin = source(value)
    if origin and origin.constant and origin.is_real and 0 < origin.constant.size <= _LARGEST:
        return widen(origin.constant.array()).astype(np.float64)
    if not (mover := made_by(origin, "Reshape", "Unsqueeze")) or not (stored := source(mover.inputs[0])):
        return None
    given = mover.input(1)
    layout = given.small_constant() if given else mover.get("axes")
    if not stored.constant or layout is None or (array := parameter(stored)) is None:
        return None
    try:
        return array.reshape(layout) if mover.op == "Reshape" else np.expand_dims(array, tuple(np.ravel(layout)))
    except (ValueError, TypeError):  # a 0 that copies an axis, or an invalid model
        return None


def _arithmetic(node: Node) -> Affine | None:
    for position in (1, 0):
        constant, operand = parameter(node.inputs[position]), node.inputs[1 - position]
        if constant is None or operand is None or (node.kind == "Div" and position == 0):
            continue
        one = np.ones(())
        match node.kind:
            case "Add":
                return Affine(operand, one, constant)
            case "Sub":
                return Affine(operand, one, -constant) if position else Affine(operand, -one, constant)
            case _:
                return Affine(operand, constant if node.kind == "Mul" else 1 / constant, 0 * one)
    return None


def _batch_norm(node: Node) -> Affine | None:
    arrays = [array for value in node.inputs[1:] if (array := parameter(value)) is not None]
    if len(arrays) != 4 or node.get("training_mode") or any(node.outputs[1:]) or not node.inputs[0]:
        return None
    if len({array.shape for array in arrays}) > 1 or arrays[0].ndim != 1:
        return None
    gain, bias, mean, variance = arrays
    scale = gain / np.sqrt(variance + node.get("epsilon", 1e-5))
    return Affine(node.inputs[0], scale, bias - mean * scale, gain)
