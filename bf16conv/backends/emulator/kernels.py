"""NumPy kernels for the ops that onnx.reference lacks, gets wrong or computes slowly.

Each takes the node and its inputs. It may return NotImplemented to leave a case to onnx.reference.
"""

import math
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from bf16conv.backends.emulator import spatial
from bf16conv.backends.emulator.carrier import dense
from bf16conv.ir.graph import Node
from bf16conv.numerics.formats import Array, widen

_ERF_STEPS = 4096  # per unit; a straight line between them is within 1e-8


@cache
def _erf_table() -> Array:
    return np.array([math.erf(i / _ERF_STEPS) for i in range(4 * _ERF_STEPS + 2)], np.float32)


def _erf(node: Node, x: Array) -> Any:
    if x.dtype != np.float32:
        return NotImplemented
    table, position = _erf_table(), np.minimum(np.abs(x), 4) * _ERF_STEPS
    index = np.nan_to_num(position).astype(np.intp)
    below = table[index]
    return np.copysign(below + (table[index + 1] - below) * (position - index.astype(np.float32)), x)


def _softmax(node: Node, x: Array) -> Any:
    if not x.size:
        return x
    flat, axis = x, node.get("axis", -1)
    if node.version < 13:  # over all the axes from `axis` on
        flat, axis = x.reshape(math.prod(x.shape[: node.get("axis", 1)]), -1), -1
    if node.op == "Hardmax":
        y = np.zeros_like(flat)
        np.put_along_axis(y, flat.argmax(axis, keepdims=True), 1, axis)
        return y.reshape(x.shape)
    shifted = flat - flat.max(axis, keepdims=True)
    total = (powers := np.exp(shifted)).sum(axis, keepdims=True)
    return (powers / total if node.op == "Softmax" else shifted - np.log(total)).reshape(x.shape)


def _batch_norm(node: Node, x: Array, *parameters: Array) -> Any:
    if node.get("training_mode") or any(node.outputs[1:]):
        return NotImplemented
    scale, bias, mean, variance = (p.reshape(*p.shape, *[1] * (x.ndim - 1 - p.ndim)) for p in parameters)
    return (x - mean) * (scale / np.sqrt(variance + node.get("epsilon", 1e-5))) + bias


def _lrn(node: Node, x: Array) -> Any:
    size = node.get("size")
    squares = np.pad(x * x, [(0, 0), ((size - 1) // 2, size // 2), *[(0, 0)] * (x.ndim - 2)])
    total = np.lib.stride_tricks.sliding_window_view(squares, size, axis=1).sum(-1)
    return x / (node.get("bias", 1.0) + node.get("alpha", 1e-4) / size * total) ** node.get("beta", 0.75)


def _pad(node: Node, x: Array, pads: Any = None, fill: Any = None, axes: Any = None) -> Array:
    if node.version < 11:
        pads, fill = node.get("pads"), node.get("value")
    widths = np.zeros((x.ndim, 2), np.int64)
    widths[slice(None) if axes is None else axes] = np.reshape(pads, (2, -1)).T
    x = x[
        tuple(
            slice(max(-before, 0), size + min(after, 0)) for size, (before, after) in zip(x.shape, widths, strict=True)
        )
    ]
    if (mode := node.get("mode", "constant")) != "constant":
        return np.asarray(np.pad(x, np.maximum(widths, 0), mode))
    return np.pad(x, np.maximum(widths, 0), constant_values=0 if fill is None else np.ravel(fill)[0])


def _scatter_elements(node: Node, data: Array, indices: Array, updates: Array) -> Any:
    combine = {"add": np.add, "mul": np.multiply, "max": np.maximum, "min": np.minimum}.get(node.get("reduction"))
    if not combine and node.get("reduction", "none") != "none":
        return NotImplemented
    where: list[Array] = list(np.indices(indices.shape, sparse=True))
    where[node.get("axis", 0)] = indices
    y = data.copy()
    if combine:
        combine.at(y, tuple(where), updates)
    else:
        y[tuple(where)] = updates
    return y


def _packed_attention(node: Node, *inputs: Any) -> Any:
    """MultiHeadAttention with Q, K and V in one tensor, or K and V, as diffusion models have it for CUDA."""
    query, packed, *others = (*inputs, None)
    if any(other is not None for other in others) or (query if packed is None else packed).ndim != 5:
        return NotImplemented
    *_, keys, values = parts = (query if packed is None else packed).transpose(3, 0, 2, 1, 4)
    queries = parts[0] if packed is None else query.reshape(*query.shape[:2], keys.shape[1], -1).swapaxes(1, 2)
    scores = queries @ keys.swapaxes(2, 3) * np.float32(node.get("scale") or keys.shape[-1] ** -0.5)
    if node.get("unidirectional"):
        scores = np.where(np.tril(np.ones(scores.shape[2:], bool)), scores, -np.inf)
    powers = np.exp(scores - scores.max(-1, keepdims=True))
    return (powers @ values / powers.sum(-1, keepdims=True)).swapaxes(1, 2).reshape(*query.shape[:2], -1)


def _constant(node: Node) -> Any:
    return widen(dense(node.get("sparse_value"))) if "sparse_value" in node.attributes else NotImplemented


def _zip_map(node: Node, x: Array) -> Any:
    labels = node.get("classlabels_strings") or node.get("classlabels_int64s")
    return [dict(zip(labels, row.tolist(), strict=True)) for row in np.atleast_2d(x)]


KERNELS: dict[str, Callable[..., Any]] = {
    "AveragePool": spatial.average_pool,
    "BatchNormalization": _batch_norm,
    "Constant": _constant,
    "Conv": spatial.conv,
    "ConvTranspose": spatial.conv_transpose,
    "Erf": _erf,
    "Hardmax": _softmax,
    "Identity": lambda node, x: x,
    "LogSoftmax": _softmax,
    "LRN": _lrn,
    "MaxPool": spatial.max_pool,
    "Optional": lambda node, x=None: x,
    "OptionalGetElement": lambda node, x: x,
    "OptionalHasElement": lambda node, x=None: np.array(x is not None),
    "Pad": _pad,
    "Resize": spatial.old_resize,
    "Scatter": _scatter_elements,
    "ScatterElements": _scatter_elements,
    "Softmax": _softmax,
    "Upsample": spatial.old_resize,
    "ai.onnx.ml::ZipMap": _zip_map,
    "com.microsoft::MultiHeadAttention": _packed_attention,
}


def draw(node: Node, rng: np.random.Generator, inputs: list[Any]) -> list[Any]:
    """Computes a random op. Both runs of a comparison have equal generators, so that they get the same noise."""
    x, ratio, training = (inputs + [None] * 3)[:3]
    if node.op in {"RandomNormal", "RandomUniform"}:
        return [_random(node, rng, node.get("shape"))]
    assert x is not None
    if node.op == "Dropout":
        if training is None or not training:
            return [x, np.ones(x.shape, bool)]
        ratio = 0.5 if ratio is None else float(ratio)
        kept = rng.random(x.shape) >= ratio
        return [x * kept / (1 - ratio), kept]
    if node.op == "Bernoulli":
        return [rng.random(x.shape) < x]
    if node.op == "Multinomial":
        return [(x[:, None] + rng.gumbel(size=(len(x), node.get("sample_size", 1), x.shape[1]))).argmax(-1)]
    return [_random(node, rng, x.shape)]


def _random(node: Node, rng: np.random.Generator, shape: tuple[int, ...]) -> Any:
    if "Normal" in node.op:
        return rng.normal(node.get("mean", 0.0), node.get("scale", 1.0), shape)
    return rng.uniform(node.get("low", 0.0), node.get("high", 1.0), shape)
