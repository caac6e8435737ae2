"""Handles to constant tensors. Nothing is read until it is converted, run or saved."""

import math
import mmap
import os
import posixpath
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from bf16conv.numerics.filters import Filters
from bf16conv.numerics.formats import Array, Format, widen
from bf16conv.support.errors import Error, brief
from bf16conv.support.files import stamp_of

# A constant of this many elements is a weight: it is stored once, and kept out of onnx's C++ calls.
WEIGHT_ELEMENTS = 1024
_CHUNK_BYTES = 1 << 20  # stays in the processor's cache between the passes over it
_MAPPED_BYTES = 1 << 20  # a smaller tensor is quicker to copy
_PACKED_BITS = {"INT4": 4, "UINT4": 4, "FLOAT4E2M1": 4, "INT2": 2, "UINT2": 2, "FLOAT6E2M3": 6, "FLOAT6E3M2": 6}


class Extent(NamedTuple):
    offset: int
    length: int


@dataclass(frozen=True, eq=False, slots=True)
class Weight:
    """A stored tensor, and what is done to it as it is read: widening, then the scale, then the rounding."""

    proto: TensorProto
    file: Path | None = None
    offset: int = 0
    stamp: tuple[int, ...] = ()  # of the file when the model was loaded
    is_widened: bool = False  # it is stored in 16 bits, and stands for float32
    scale: Array | None = None  # of the tensor's rank, and broadcast over it
    narrowed: Format | None = None
    filters: Filters | None = None
    size: int = field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "size", math.prod(self.proto.dims))

    @classmethod
    def of(cls, array: Array) -> "Weight":
        return cls(numpy_helper.from_array(array))

    @property
    def data_type(self) -> int:
        if self.narrowed:
            return self.narrowed.onnx_type
        return TensorProto.FLOAT if self.is_widened else self.proto.data_type

    @property
    def is_large(self) -> bool:
        return self.size >= WEIGHT_ELEMENTS

    @property
    def is_external(self) -> bool:
        return self.proto.data_location == TensorProto.EXTERNAL

    @property
    def location(self) -> str:
        """The name of its data file, relative to its model's folder. Empty if it has none."""
        entries = {entry.key: entry.value for entry in self.proto.external_data}
        return posixpath.normpath(entries["location"]) if self.is_external else ""

    @property
    def is_streamed(self) -> bool:
        """It is saved chunk by chunk, and may go into a data file."""
        return self.is_large and self.data_type != TensorProto.STRING

    @property
    def nbytes(self) -> int:
        return _byte_length(self.data_type, self.size)

    def widened(self) -> "Weight":
        if self._is_derived:  # by a conversion that has not been saved; what it would save is what counts
            return Weight.of(widen(self.array()))
        return replace(self, is_widened=True)

    def scaled(self, scale: Array) -> "Weight":
        return replace(self, scale=scale if self.scale is None else self.scale * scale)

    def to(self, format: Format, filters: Filters | None = None) -> "Weight":
        return replace(self, narrowed=format, filters=filters)

    @property
    def is_mappable(self) -> bool:
        """Whether it can be used where it lies in its file, so that the system's file cache is all that holds it."""
        is_aligned = bool(self.file) and self.offset % 4 == 0 and self.nbytes >= _MAPPED_BYTES
        return is_aligned and self.data_type == self.proto.data_type == TensorProto.FLOAT and not self._is_derived

    def array(self, *, mapped: bool = False) -> Array:
        """A `mapped` array may be a view of the file, which it keeps open: it is for one use."""
        stored = self._stored(mapped=mapped)
        return self._derived(stored, 0) if self._is_derived else stored

    def chunks(self) -> Iterator[Array]:
        """The bytes to save, piece by piece, so that memory does not depend on the tensor's size."""
        if not self._is_derived:
            yield from self._stored_chunks(_CHUNK_BYTES)
            return
        # A scale and a filter's rounding need whole rows.
        row = tuple(self.proto.dims[1:]) if self.scale is not None or self.filters else ()
        dtype = helper.tensor_dtype_to_np_dtype(self.proto.data_type)
        rows = max(_CHUNK_BYTES // (row_bytes := dtype.itemsize * max(math.prod(row), 1)), 1)
        for number, chunk in enumerate(self._stored_chunks(rows * row_bytes)):
            yield self._derived(chunk.view(dtype).reshape(-1, *row), number * rows).reshape(-1).view(np.uint8)

    @property
    def _is_derived(self) -> bool:
        return self.is_widened or self.scale is not None or self.narrowed is not None

    def _derived(self, rows: Array, first: int) -> Array:
        rows = widen(rows)
        if self.scale is not None:
            scale = self.scale[first : first + len(rows)] if self.scale.shape[:1] > (1,) else self.scale
            with np.errstate(all="ignore"):
                rows = np.asarray(rows * scale, np.float32)
        if self.narrowed and self.filters and rows.size:
            return self.filters.round(rows, first, self.proto.dims[0], self.narrowed)
        return self.narrowed.narrow(rows) if self.narrowed else rows

    def real_chunks(self) -> Iterator[Array]:
        """The values of a floating tensor, piece by piece."""
        dtype = helper.tensor_dtype_to_np_dtype(self.data_type)
        return (widen(chunk.view(dtype)) for chunk in self.chunks())

    def _stored(self, *, mapped: bool = False) -> Array:
        proto = self.proto
        if self.file:
            raw = self._read(0, _byte_length(proto.data_type, self.size), mapped=mapped and self.offset % 4 == 0)
            if TensorProto.DataType.Name(proto.data_type) not in _PACKED_BITS:
                return raw.view(helper.tensor_dtype_to_np_dtype(proto.data_type)).reshape(proto.dims)
            proto = TensorProto(dims=proto.dims, data_type=proto.data_type, raw_data=raw.tobytes())
        return _decode(proto)

    def _stored_chunks(self, size: int) -> Iterator[Array]:
        length = _byte_length(self.proto.data_type, self.size)
        if self.file:
            for start in range(0, length, size):
                yield self._read(start, min(size, length - start))
            return
        proto = self.proto if self.proto.HasField("raw_data") else numpy_helper.from_array(self._stored())
        raw = np.frombuffer(proto.raw_data, np.uint8)
        for start in range(0, length, size):
            yield raw[start : start + size]

    def _read(self, start: int, count: int, *, mapped: bool = False) -> Array:
        assert self.file
        raw, start = np.zeros(0, np.uint8), self.offset + start
        try:
            with self.file.open("rb") as file:
                if not mapped or count < _MAPPED_BYTES:
                    raw = np.fromfile(file, np.uint8, count, offset=start)
                is_same = stamp_of(os.fstat(file.fileno())) == self.stamp
                if mapped and is_same and count >= _MAPPED_BYTES:
                    before = start % mmap.ALLOCATIONGRANULARITY
                    view = mmap.mmap(file.fileno(), before + count, access=mmap.ACCESS_READ, offset=start - before)
                    raw = np.frombuffer(view, np.uint8, offset=before)
        except OSError as error:
            raise Error(f"{self.file}: cannot be read: {error.strerror}") from error
        if len(raw) != count or not is_same:
            raise Error(f"{self.file}: has changed since its model was loaded")
        return raw


def open_weight(proto: TensorProto, model_path: Path | None, inside: Extent | None = None) -> Weight:
    """A handle to `proto`, once it is known to hold what its dims claim. `inside` is where its bytes were left."""
    if proto.data_type not in helper.get_all_tensor_dtypes():
        raise Error(f"tensor {proto.name!r} has the unknown data type {proto.data_type}")
    if min(proto.dims, default=0) < 0 or len(proto.dims) > 64 or math.prod(d or 1 for d in proto.dims) >= 2**59:
        raise Error(f"tensor {proto.name!r} has the impossible dims {list(proto.dims)[:8]}")
    needed = _byte_length(proto.data_type, math.prod(proto.dims))
    if proto.data_location == TensorProto.EXTERNAL:
        return _open_external(proto, model_path, needed)
    if not (inside or proto.HasField("raw_data")) or proto.data_type == TensorProto.STRING or proto.HasField("segment"):
        _decode(proto)
        return Weight(proto)
    if (held := inside.length if inside else len(proto.raw_data)) != needed:
        raise Error(f"tensor {proto.name!r} has dims {list(proto.dims)}, which need {needed} bytes, but holds {held}")
    if inside and model_path:
        return Weight(proto, model_path, inside.offset, stamp_of(model_path.stat()))
    return Weight(proto)


def _decode(proto: TensorProto) -> Array:
    try:
        if proto.data_type == TensorProto.STRING:  # ONNX strings need not be UTF-8
            texts = [text.decode(errors="replace") for text in proto.string_data]
            return np.array(texts, dtype=object).reshape(proto.dims)
        return numpy_helper.to_array(proto)
    except (ValueError, TypeError) as error:
        claim = f"tensor {proto.name!r} does not hold what its dims {list(proto.dims)} claim"
        raise Error(f"{claim}: {brief(error)}") from error


def _byte_length(data_type: int, elements: int) -> int:
    packed = _PACKED_BITS.get(TensorProto.DataType.Name(data_type))
    return (elements * (packed or 8 * helper.tensor_dtype_to_np_dtype(data_type).itemsize) + 7) // 8


def _open_external(proto: TensorProto, model_path: Path | None, needed: int) -> Weight:
    if model_path is None:
        raise Error(f"tensor {proto.name!r} lies in an external file that was not loaded; pass the model's path")
    entries = {entry.key: entry.value for entry in proto.external_data}
    location = entries.get("location", "")
    if not isinstance(location, str) or not location or "\0" in location or proto.data_type == TensorProto.STRING:
        raise Error(f"tensor {proto.name!r} has no usable external data location")
    try:
        offset, length = int(entries.get("offset", 0)), int(entries.get("length", needed))
    except ValueError as error:
        raise Error(f"tensor {proto.name!r} has an external offset or length that is no number") from error
    file = Path(os.path.realpath(model_path.parent / location))
    inside = _belongs_to(model_path, file)
    if os.path.isabs(location) or Path(os.path.normpath(location)).parts[:1] == ("..",) or not inside:
        raise Error(f"the external data path {location!r} leaves the model's folder")
    if not os.path.isfile(file):
        raise Error(f"the external data file {location!r} is missing")
    if offset < 0 or length < needed or file.stat().st_size < offset + needed:
        raise Error(f"the external data in {location!r} is too short for tensor {proto.name!r} ({needed} bytes)")
    return Weight(proto, file, offset, stamp_of(file.stat()))


def _belongs_to(model_path: Path, file: Path) -> bool:
    """Whether the file that a data path really leads to lies with the model, or in the Hugging Face cache with it.

    There, REPOSITORY/snapshots/ links to REPOSITORY/blobs/, which may link on to blobs/XX/HASH beside REPOSITORY.
    """
    folder = model_path.parent.resolve()
    if file.is_relative_to(folder) or file.parent == model_path.resolve().parent:
        return True
    repositories = (each.parent for each in folder.parents if each.name == "snapshots" and "--" in each.parent.name)
    return any(file.parent in (each / "blobs", each.parent / "blobs" / file.name[:2]) for each in repositories)
