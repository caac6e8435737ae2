"""Activations as a runtime computes them that rounds every step to 16 bits. Most lose what is small beside a 1."""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from bf16conv.ir.graph import Node
from bf16conv.numerics.formats import Array, Format, widen

Round = Callable[[Any], Array]
# Abramowitz and Stegun's formula 7.1.26 for erf, highest power first.
_ERF_SCALE, _ERF_POLYNOMIAL = 0.3275911, (1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592)


def _sigmoid(r: Round, x: Array) -> Any:
    upper = r(1 / r(1 + r(np.exp(-np.abs(x)))))
    return np.where(x > 0, upper, 1 - upper)


def _tanh(r: Round, x: Array) -> Any:
    small = r(np.exp(-2 * np.abs(x)))
    return np.sign(x) * r(1 - small) / r(1 + small)


def _erf(r: Round, x: Array) -> Any:
    t, total = r(1 / r(1 + r(r(_ERF_SCALE) * np.abs(x)))), np.zeros_like(x)
    for coefficient in _ERF_POLYNOMIAL:
        total = r(r(total + r(coefficient)) * t)
    return np.sign(x) * (1 - r(total * r(np.exp(-r(x * x)))))


def _hard_sigmoid(r: Round, x: Array, alpha: float = 0.2, beta: float = 0.5) -> Any:
    return np.clip(r(r(alpha) * x) + r(beta), 0, 1)


def _hard_swish(r: Round, x: Array) -> Any:
    return x * r(_hard_sigmoid(r, x, 1 / 6))


def _selu(r: Round, x: Array, alpha: float = 1.6732632, gamma: float = 1.050701) -> Any:
    return r(gamma) * r(_elu(r, x, alpha))


def _elu(r: Round, x: Array, alpha: float = 1.0) -> Any:
    return np.where(x >= 0, x, r(alpha) * r(r(np.exp(x)) - 1))


STEPWISE: dict[str, Callable[..., Any]] = {
    "Sigmoid": _sigmoid,
    "HardSigmoid": _hard_sigmoid,
    "Tanh": _tanh,
    "Erf": _erf,
    "Elu": _elu,
    "Selu": _selu,
    "HardSwish": _hard_swish,
}


def stepwise(node: Node, x: Array, format: Format) -> Array:
    """A 16-bit input has so few values that all their results are tabled."""
    table = _table(
        node.kind,
        format,
        tuple((name, node.get(name)) for name in ("alpha", "beta", "gamma") if name in node.attributes),
    )
    return np.asarray(table.take(bit_patterns(x, format)))


def bit_patterns(x: Array, format: Format) -> Array:
    with np.errstate(all="ignore"):
        return np.asarray(x).astype(format.dtype).view(np.uint16)


@cache
def _table(kind: str, format: Format, attributes: tuple[tuple[str, float], ...]) -> Array:
    def r(values: Any) -> Array:
        return format.round(np.asarray(values, np.float32))

    with np.errstate(all="ignore"):
        return r(STEPWISE[kind](r, widen(np.arange(1 << 16, dtype=np.uint16).view(format.dtype)), **dict(attributes)))
