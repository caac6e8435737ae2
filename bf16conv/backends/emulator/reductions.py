"""Pools, reductions and softmaxes with a 16-bit accumulator. They have few terms in all, so each one is added."""

from typing import Any

import numpy as np

from bf16conv.backends.emulator import spatial
from bf16conv.backends.interface import Kernel
from bf16conv.config.targets import Method
from bf16conv.ir.attributes import summed_axes
from bf16conv.ir.graph import Node
from bf16conv.numerics.formats import Array, Format
from bf16conv.numerics.sums import running_sum

_SOFTMAXES = {"Softmax", "LogSoftmax"}


def accumulated(node: Node, kernel: Kernel, inputs: list[Any], format: Format, method: Method) -> Array:
    """The exact result, changed as its sum is."""
    (exact,) = kernel(inputs)
    if not inputs[0].size or not (axes := summed_axes(node, inputs[0].ndim, (*inputs, None)[1])):
        return format.round(np.asarray(exact))
    with np.errstate(all="ignore"):
        terms = _terms(node, inputs[0], axes)
        true, rounded = terms.sum(-1), running_sum(terms, format, method.partial_sums)
        ratio = np.where(true != 0, rounded / true, 1).astype(np.float32)
        if node.op in _SOFTMAXES:
            ratio = np.expand_dims(ratio, axes)
            return format.round(np.asarray(exact / ratio if node.op == "Softmax" else exact - np.log(ratio)))
        ratio = np.sqrt(ratio) if node.op == "ReduceL2" else ratio
        return format.round(np.asarray(exact * ratio.reshape(np.shape(exact))))


def largest_partial_sum(node: Node, inputs: list[Any]) -> float:
    if not inputs[0].size or not (axes := summed_axes(node, inputs[0].ndim, (*inputs, None)[1])):
        return 0.0
    with np.errstate(all="ignore"):
        sums = np.abs(np.cumsum(_terms(node, inputs[0], axes), -1))
    return float(sums[np.isfinite(sums)].max(initial=0))


def _terms(node: Node, x: Array, axes: tuple[int, ...]) -> Array:
    """Of each sum, along the last axis."""
    if node.op == "AveragePool":
        return np.stack([window for _, window in spatial.windows(node, x, node.get("kernel_shape"))], -1)
    if node.op in _SOFTMAXES:
        x = np.exp(x - x.max(axes, keepdims=True))
    elif node.op in {"ReduceL1", "ReduceL2", "ReduceSumSquare"}:
        x = np.abs(x) if node.op == "ReduceL1" else np.square(x)
    moved = np.moveaxis(x, axes, range(-len(axes), 0))
    return moved.reshape(*moved.shape[: x.ndim - len(axes)], -1)
