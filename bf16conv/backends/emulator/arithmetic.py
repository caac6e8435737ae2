"""How a node computes in 16 bits. Runs, segments and blame all take it from here."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto

from bf16conv.backends.emulator import products, reductions
from bf16conv.backends.emulator.activations import STEPWISE, stepwise
from bf16conv.backends.interface import Kernel
from bf16conv.config.targets import Method, Target
from bf16conv.ir.graph import FLOAT, Model, Node, Value, present
from bf16conv.ir.ops import BILINEAR, HEAVY, MICROSOFT, MOVERS, PICKERS, SUMMING, kinds
from bf16conv.ir.shapes import Shape, infer_shapes
from bf16conv.ir.weights import Weight
from bf16conv.numerics.formats import BFLOAT16, FLOAT32_MAX, Array, Format, to_tf32, widen

_ROUND_NOTHING = MOVERS | PICKERS | {"Constant"}
_ELEMENT_WISE = kinds("Add Sub Mul Div Pow Sqrt Exp Erf Relu LeakyRelu Clip Sigmoid Tanh HardSwish Gelu")


@dataclass(frozen=True, slots=True)
class Arithmetic:
    """Compute in float32 and round each output once, unless the target's table gives the op another method."""

    node: Node
    formats: tuple[Format | None, ...]  # of the outputs
    method: Method | None = None
    operands: Callable[[Array], Array] | None = None  # rounds both factors of a float32 product
    bias: Weight | None = None  # of the Add after a MatMul, where the runtime fuses the two and starts at it

    @classmethod
    def of(cls, node: Node, target: Target | None = None) -> "Arithmetic":
        """Gives what the node alone decides. `Arithmetics` adds what its neighbours do."""
        formats = tuple(value.format if value else None for value in node.outputs)
        method = target.method(node.kind, formats[0].name) if target and formats and formats[0] else None
        if method and method.starts_at_bias and node.get("transB"):  # that kernel adds its bias last
            method = replace(method, starts_at_bias=False)
        return cls(node, formats, method if method and can_emulate(node.kind, method) else None)

    @property
    def is_plain(self) -> bool:
        """So that `as_casts` says it all."""
        return not (self.method or self.operands or self._mask_format)

    @property
    def _mask_format(self) -> Format | None:
        """Of a standard Attention's mask, where the lowest value of each type means the same."""
        return mask.format if self.node.kind == "Attention" and (mask := self.node.input(3)) else None

    @property
    def only_picks(self) -> bool:
        """Among its inputs, so that from rounded inputs there is nothing to round."""
        return self.node.kind in _ROUND_NOTHING

    def compute(self, kernel: Kernel, inputs: list[Any]) -> list[Any]:
        """From inputs that are rounded already."""
        if masks := self._mask_format:
            inputs = [*inputs[:3], np.where(inputs[3] == -masks.largest, -FLOAT32_MAX, inputs[3]), *inputs[4:]]
        if self.operands:
            return self.round(kernel([*map(self.operands, inputs[:2]), *inputs[2:]]))
        if not (method := self.method) or not (format := self.formats[0]):
            return kernel(inputs) if self.only_picks else self.round(kernel(inputs))
        if method.accumulator == "float":
            return [stepwise(self.node, inputs[0], format)]
        if self.bias:  # the Add that follows gives back just this sum
            bias = widen(self.bias.array())
            fused = products.accumulated(
                self.node, lambda x: [kernel(x[:2])[0] + bias], [*inputs, bias], format, method
            )
            return [fused - bias]
        family = reductions if self.node.kind in SUMMING else products
        return [family.accumulated(self.node, kernel, inputs, format, method)]

    def largest_partial_sum(self, kernel: Kernel, inputs: list[Any], outputs: list[Any], limit: float) -> float:
        """That a 16-bit accumulator must hold for these exact outputs. It may be 0 for one that is under `limit`."""
        if not self.method or self.method.accumulator == "float":
            return 0.0
        if self.node.kind in SUMMING:
            return reductions.largest_partial_sum(self.node, inputs)
        bias = [widen(self.bias.array())] if self.bias else []
        return products.largest_partial_sum(
            self.node, kernel, [*inputs, *bias], outputs[0] + sum(bias), self.method, limit
        )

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


class Arithmetics:
    """How each node of one model computes on its target, as the runtime opens the file."""

    def __init__(self, model: Model, target: Target | None) -> None:
        self._model, self._target = model, target
        self._known: dict[Node, Arithmetic] = {}

    def __call__(self, node: Node) -> Arithmetic:
        if node not in self._known:
            self._known[node] = self._decide(Arithmetic.of(node, self._target))
        return self._known[node]

    def _decide(self, plain: Arithmetic) -> Arithmetic:
        node, target, made = plain.node, self._target, plain.node.output(0)
        if not (target and made):
            return plain
        if made.format and node.kind == "MatMul":
            gemm = target.method("Gemm", made.format.name)
            bias = self._fused_bias(node, made) if gemm and gemm.starts_at_bias else None
            return replace(plain, method=gemm, bias=bias) if bias else plain
        if made.type != FLOAT or not target.float32_in:
            return plain
        if target.float32_in == "tf32":
            return replace(plain, operands=to_tf32) if node.kind in BILINEAR else plain
        readers = self._readers[made]
        # An element-wise op is fused into the node before it, and the tensor between them is never stored.
        is_fused = len(readers) == 1 and readers[0].kind in _ELEMENT_WISE and node.kind in _ELEMENT_WISE | BILINEAR
        if not (is_fused or node in self._tail or self._tail.issuperset(readers) or node in self._folded):
            plain = replace(plain, formats=tuple(BFLOAT16 if v and v.type == FLOAT else None for v in node.outputs))
        return replace(plain, operands=BFLOAT16.round) if node.kind in BILINEAR else plain

    def _fused_bias(self, node: Node, made: Value) -> Weight | None:
        """ONNX Runtime makes one Gemm of a MatMul and its Add, if the input is a matrix or has a fixed shape."""
        readers = self._readers[made]
        if len(readers) != 1 or readers[0].kind != "Add" or made in self._model.graph.outputs:
            return None
        bias = next((value.constant for value in present(readers[0].inputs) if value is not made), None)
        if not bias or list(bias.proto.dims) not in ([bias.size], [1, bias.size]):
            return None
        rows, matrix = (self._shapes.get(value) or () for value in present(node.inputs))
        if not rows or matrix[1:] != (bias.size,):
            return None
        return bias if len(rows) == 2 or (None not in rows and len(bias.proto.dims) == 1) else None

    @cached_property
    def _shapes(self) -> dict[Value, Shape]:
        return infer_shapes(self._model)

    @cached_property
    def _readers(self) -> defaultdict[Value, list[Node]]:
        readers = defaultdict(list)
        for node in self._model.graph.walk():
            for value in dict.fromkeys(present(node.inputs)):
                readers[value].append(node)
        return readers

    @cached_property
    def _tail(self) -> set[Node]:
        """The nodes that lead to a float32 output through no heavy op. OpenVINO leaves those alone."""
        tail, pending = set[Node](), [value for value in self._model.graph.outputs if not value.format]
        while pending:
            if (node := pending.pop().producer) and node not in tail and node.kind not in HEAVY:
                tail.add(node)
                pending += node.reads()
        return tail

    @cached_property
    def _folded(self) -> set[Node]:
        """The nodes that read only constants, which a runtime computes once, in float32."""
        found: set[Node] = set()
        for node in self._model.graph.walk():
            found.update([node] * all(value.constant or value.producer in found for value in node.reads()))
        return found


def can_emulate(kind: str, method: Method) -> bool:
    if method.accumulator == "float":
        return method.throughout and kind in STEPWISE
    return kind in BILINEAR | SUMMING or kind == f"{MICROSOFT}MatMulNBits"
