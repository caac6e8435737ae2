"""Rounding to bfloat16."""

from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
BFLOAT16: np.dtype[Any] = np.dtype(ml_dtypes.bfloat16)

# A quarter of bfloat16's range, so that adding saturated masks stays finite.
SATURATION = 2.0**126


def saturate(values: Array) -> Array:
    """Pull finite values in to ±SATURATION. Infinities and NaNs stay."""
    if not values.size or (values.min() >= -SATURATION and values.max() <= SATURATION):
        return values
    return np.where(np.isinf(values), values, np.clip(values, -SATURATION, SATURATION))


def narrow(values: Array) -> Array:
    """How a constant is stored: saturated, then rounded to nearest even."""
    with np.errstate(invalid="ignore"):
        return saturate(values).astype(BFLOAT16)


def widen(values: Array) -> Array:
    """bfloat16 as float32, which is exact. Other types pass through."""
    return values.astype(np.float32) if values.dtype == BFLOAT16 else values


def rounded(values: Array, through: np.dtype[Any] = BFLOAT16) -> Array:
    """What a Cast to a 16-bit type leaves of each value, as float32. It overflows as a Cast does."""
    with np.errstate(over="ignore", invalid="ignore"):
        return values.astype(through).astype(np.float32)


def is_real(dtype: np.dtype[Any]) -> bool:
    """True for every floating type; NumPy gives those of ml_dtypes no kind."""
    return "float" in dtype.name
