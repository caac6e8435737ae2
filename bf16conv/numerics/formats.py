"""The 16-bit formats, and rounding to them."""

import re
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray
from onnx import TensorProto

Array = NDArray[Any]
CACHED_ELEMENTS = 1 << 15  # a few float32 arrays of this size stay in the processor's cache
FLOAT32_MAX = float(np.finfo(np.float32).max)
SURELY_A_MASK = 1e8  # no activation gets this large


@dataclass(frozen=True, eq=False, repr=False)
class Format:
    """A 16-bit floating type. A conversion has one, and passes it down."""

    name: str
    suffix: str  # in the names of tensors and files
    onnx_type: int
    dtype: np.dtype[Any]
    largest: float
    smallest: float  # that still has all its significant bits
    significant_bits: int
    first_opset: int  # the first in which Cast makes it
    huge: float  # a finite value from here on is taken for a mask
    saturation: float  # what a mask becomes: a quarter of the range, so that masks can still be added

    def __repr__(self) -> str:
        return self.name

    @cached_property
    def tensor_type(self) -> str:
        """As schemas spell it."""
        return f"tensor({self.name})"

    @property
    def has_full_range(self) -> bool:
        """Whether it has float32's range, so that only masks can overflow."""
        return self.largest > 1e38

    def round(self, values: Array) -> Array:
        """What a Cast leaves of each value, as float32: nearest even, and infinity on overflow."""
        with np.errstate(over="ignore", invalid="ignore"):
            if self.dtype == np.float16 and values.dtype == np.float32 and values.size > 1024:
                return _rounded_to_float16(values)
            return values.astype(self.dtype).astype(np.float32)

    def saturate(self, values: Array) -> Array:
        """Huge finite values become ±saturation. Infinities and NaNs stay."""
        if not values.size or (-self.huge < values.min() and values.max() < self.huge):
            return values
        return np.where(np.isfinite(values) & (np.abs(values) >= self.huge), np.sign(values) * self.saturation, values)

    def narrow(self, values: Array) -> Array:
        """How a constant is stored: saturated, then rounded."""
        with np.errstate(invalid="ignore"):
            return self.saturate(values).astype(self.dtype)


BFLOAT16 = Format(
    name="bfloat16",
    suffix="bf16",
    onnx_type=TensorProto.BFLOAT16,
    dtype=np.dtype(ml_dtypes.bfloat16),
    largest=float(ml_dtypes.finfo(ml_dtypes.bfloat16).max),
    smallest=2.0**-126,
    significant_bits=8,
    first_opset=13,
    huge=2.0**126,
    saturation=2.0**126,
)
FLOAT16 = Format(
    name="float16",
    suffix="fp16",
    onnx_type=TensorProto.FLOAT16,
    dtype=np.dtype(np.float16),
    largest=65504.0,
    smallest=2.0**-14,
    significant_bits=11,
    first_opset=7,
    huge=65504.0,
    saturation=2.0**14,
)
FORMATS = {format.name: format for format in (BFLOAT16, FLOAT16)}
ONNX_TYPES = {format.onnx_type: format for format in FORMATS.values()}
_TENSOR_TYPES: dict[str | None, Format] = {format.tensor_type: format for format in FORMATS.values()}
_DTYPES = {format.dtype for format in FORMATS.values()}


def format_of(type_name: str | None) -> Format | None:
    """The format of a 16-bit tensor type, and None for any other type."""
    return _TENSOR_TYPES.get(type_name)


@cache
def widened_type(type_name: str) -> str:
    """The type with float32 in place of either format, also inside a container."""
    return re.sub("b?float16", "float", type_name)


def widen(values: Array) -> Array:
    """Either format as float32, which is exact. Other types pass through."""
    return values.astype(np.float32) if values.dtype in _DTYPES else values


def is_real(dtype: np.dtype[Any]) -> bool:
    """True for every floating type; NumPy gives those of ml_dtypes no kind."""
    return dtype.kind == "f" or (dtype.kind == "V" and "float" in dtype.name)


def to_tf32(values: Array) -> Array:
    """float32's range, with float16's 11 significant bits."""
    bits = np.asarray(values, np.float32).view(np.uint32)
    rounded = (bits + np.uint32(0xFFF) + ((bits >> 13) & 1)) & np.uint32(0xFFFFE000)  # to nearest, ties to even
    return np.where(np.isnan(values), values, rounded.view(np.float32))


def _rounded_to_float16(values: Array) -> Array:
    """Several times faster than NumPy's own cast. Adding a large number makes float32 itself drop the low bits."""
    flat = np.ascontiguousarray(values).reshape(-1)
    result = np.empty_like(flat)
    for start in range(0, flat.size, CACHED_ELEMENTS):
        x, y = flat[start : start + CACHED_ELEMENTS], result[start : start + CACHED_ELEMENTS]
        large = (x.view(np.uint32) & 0x7F800000).view(np.float32)  # each value's power of two
        large.clip(FLOAT16.smallest, 2.0**16, out=large)
        large *= 1.5 * 2**13
        np.add(x, large, out=y)
        y -= large
        if not large.max() < 1.5 * 2**28:
            y *= 2.0**112  # what is beyond float16 now overflows float32
            y *= 2.0**-112
        np.copysign(y, x, out=y)
    return result.reshape(values.shape)
