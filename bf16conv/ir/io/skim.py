"""Parses a model's file without its large initializers' bytes, and says where those lie."""

import mmap
from collections.abc import Iterator
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError

from bf16conv.ir.weights import Extent

_WORTH_SKIPPING = 1 << 14  # bytes
_FIXED_SIZES = {1: 8, 5: 4}  # by wire type
_GRAPH = onnx.ModelProto.GRAPH_FIELD_NUMBER
_INITIALIZER = onnx.GraphProto.INITIALIZER_FIELD_NUMBER
_RAW_DATA = onnx.TensorProto.RAW_DATA_FIELD_NUMBER


def skim(path: Path) -> tuple[onnx.ModelProto, dict[int, Extent]]:
    """The model with no raw_data in its large initializers, and where those bytes lie, by index in the main graph."""
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        skimmer = _Skimmer(data)
        stripped = skimmer.without(0, len(data), (_GRAPH, _INITIALIZER, _RAW_DATA))
    return onnx.ModelProto.FromString(stripped), skimmer.extents


class _Skimmer:
    def __init__(self, data: mmap.mmap) -> None:
        self._data, self._tensors = data, 0
        self.extents: dict[int, Extent] = {}

    def without(self, start: int, end: int, way: tuple[int, ...]) -> bytes:
        """A message's bytes, less the large field that these field numbers lead to."""
        pieces, copied = [], start
        for first, content, last in self._fields(start, end, way[0]):
            pieces.append(self._data[copied:first])
            copied = last
            if way[1:]:
                self._tensors += len(way) == 2
                inner = self.without(content, last, way[1:])
                pieces += [header(way[0], len(inner)), inner]
            elif last - content >= _WORTH_SKIPPING:
                self.extents[self._tensors - 1] = Extent(content, last - content)
            else:
                copied = first
        return b"".join([*pieces, self._data[copied:end]])

    def _fields(self, position: int, end: int, number: int) -> Iterator[tuple[int, int, int]]:
        """Where each field of that number starts, where its content does, and where it ends."""
        while position < end:
            first = position
            tag, content = self._varint(position, end)
            if tag & 7 in _FIXED_SIZES:
                position = content + _FIXED_SIZES[tag & 7]
            elif tag & 7 in {0, LENGTH_DELIMITED}:
                length, content = self._varint(content, end)
                position = content + length * (tag & 7 == LENGTH_DELIMITED)
            else:
                raise DecodeError("an unknown wire type")
            if position > end:
                raise DecodeError("a field runs past its message")
            if tag == number << 3 | LENGTH_DELIMITED:
                yield first, content, position

    def _varint(self, start: int, end: int) -> tuple[int, int]:
        value = 0
        for position in range(start, min(start + 10, end)):
            value |= (self._data[position] & 0x7F) << 7 * (position - start)
            if self._data[position] < 0x80:
                return value, position + 1
        raise DecodeError("a number has no end")


LENGTH_DELIMITED = 2


def header(field_number: int, length: int) -> bytes:
    return _varint(field_number << 3 | LENGTH_DELIMITED) + _varint(length)


def _varint(number: int) -> bytes:
    return bytes([number]) if number < 0x80 else bytes([number & 0x7F | 0x80]) + _varint(number >> 7)
