"""Serialises a model with its weights inside, piece by piece.

The bytes are those of SerializeToString, which would hold three more copies of the weights to make them.
"""

from collections.abc import Iterable, Sequence
from itertools import chain
from typing import NamedTuple

from google.protobuf.message import Message
from onnx import TensorProto

from bf16conv.ir.graph import Model
from bf16conv.ir.io.skim import header
from bf16conv.ir.io.write import copy_fields, store_inline, to_proto
from bf16conv.ir.weights import Weight


class Encoded(NamedTuple):
    length: int
    pieces: Iterable[bytes | memoryview]


def encode(model: Model) -> Encoded:
    top = [value.weight for value in model.graph.initializers if value.weight]
    streamed = {weight for weight in top if weight.is_streamed}

    def store(weight: Weight, tensor: TensorProto) -> None:
        if weight not in streamed:
            store_inline(weight, tensor)

    def data(weight: Weight) -> list[Encoded]:
        return [Encoded(weight.nbytes, (chunk.data for chunk in weight.chunks()))]

    proto = to_proto(model, store)
    tensors = [
        _spliced(tensor, "raw_data", data(weight)) if weight in streamed else _whole(tensor.SerializeToString())
        for weight, tensor in zip(top, proto.graph.initializer, strict=True)
    ]
    return _spliced(proto, "graph", [_spliced(proto.graph, "initializer", tensors)])


def _spliced(message: Message, name: str, entries: Sequence[Encoded]) -> Encoded:
    """The message with `entries` in place of one field, which it loses."""
    number = message.DESCRIPTOR.fields_by_name[name].number
    message.ClearField(name)
    later, rest = type(message)(), message.SerializeToString()
    copy_fields(message, later, but={field.name for field in message.DESCRIPTOR.fields if field.number < number})
    cut = len(rest) - later.ByteSize()
    parts = [_whole(rest[:cut])]
    for entry in entries:
        parts += [_whole(header(number, entry.length)), entry]
    parts.append(_whole(rest[cut:]))
    return Encoded(sum(part.length for part in parts), chain.from_iterable(part.pieces for part in parts))


def _whole(content: bytes) -> Encoded:
    return Encoded(len(content), [content])
