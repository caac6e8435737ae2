"""How a node computes in 16 bits. Runs, segments and blame all take it from here."""

from dataclasses import dataclass
from typing import Any

import onnx
from onnx import TensorProto

from bf16conv.backends.emulator import products, reductions
from bf16conv.backends.emulator.activations import STEPWISE, stepwise
from bf16conv.backends.interface import Kernel
from bf16conv.config.targets import Method, Target
from bf16conv.ir.graph import FLOAT, Node
from bf16conv.ir.ops import BILINEAR, MOVERS, PICKERS, SUMMING
from bf16conv.numerics.formats import Format, to_tf32

_ROUND_NOTHING = MOVERS | PICKERS | {"Constant"}


@dataclass(frozen=True, slots=True)
class Arithmetic:
    """Compute in float32 and round each output once, unless the target's table gives the op another method."""

    node: Node
    formats: tuple[Format | None, ...]  # of the outputs
    method: Method | None = None
    in_tf32: bool = False

    @classmethod
    def of(cls, node: Node, target: Target | None) -> "Arithmetic":
        formats = tuple(value.format if value else None for value in node.outputs)
        if not target or not (made := node.output(0)):
            return cls(node, formats)
        method = target.method(node.kind, made.format.name) if made.format else None
        in_tf32 = target.uses_tf32 and made.type == FLOAT and node.kind in BILINEAR
        return cls(node, formats, method if method and can_emulate(node.kind, method) else None, in_tf32)

    @property
    def is_plain(self) -> bool:
        """So that `as_casts` says it all."""
        return not (self.method or self.in_tf32)

    @property
    def only_picks(self) -> bool:
        """Among its inputs, so that from rounded inputs there is nothing to round."""
        return self.node.kind in _ROUND_NOTHING

    def compute(self, kernel: Kernel, inputs: list[Any]) -> list[Any]:
        """From inputs that are rounded already."""
        if self.in_tf32:
            return kernel([*map(to_tf32, inputs[:2]), *inputs[2:]])
        if not (method := self.method) or not (format := self.formats[0]):
            return kernel(inputs) if self.only_picks else self.round(kernel(inputs))
        if method.accumulator == "float":
            return [stepwise(self.node, inputs[0], format)]
        family = reductions if self.node.kind in SUMMING else products
        return [family.accumulated(self.node, kernel, inputs, format, method)]

    def largest_partial_sum(self, kernel: Kernel, inputs: list[Any], outputs: list[Any], limit: float) -> float:
        """That a 16-bit accumulator must hold for these exact outputs. It may be 0 for one that is under `limit`."""
        if not self.method or self.method.accumulator == "float":
            return 0.0
        if self.node.kind in SUMMING:
            return reductions.largest_partial_sum(self.node, inputs)
        return products.largest_partial_sum(self.node, kernel, inputs, outputs[0], self.method, limit)

    def round(self, outputs: list[Any]) -> list[Any]:
        return [format.round(held) if format else held for format, held in zip(self.formats, outputs, strict=False)]

    def as_casts(self, index: int, name: str) -> list[onnx.NodeProto]:
        """`round` as the nodes that make an output of this name. The first one's input is the float32 result."""
        if self.only_picks or not (format := self.formats[index]):
            return []
        wide, narrow = f"{name}\x1fwide", f"{name}\x1fnarrow"
        make = onnx.helper.make_node
        return [
            make("Cast", [wide], [narrow], to=format.onnx_type),
            make("Cast", [narrow], [name], to=TensorProto.FLOAT),
        ]


def can_emulate(kind: str, method: Method) -> bool:
    return kind in BILINEAR | SUMMING if method.accumulator != "float" else method.throughout and kind in STEPWISE
