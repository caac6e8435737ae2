"""Finds the float32 kernel of one node."""

import warnings
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any, Protocol

import numpy as np

from bf16conv.backends.emulator.fragment import Fragment, alone, fragment, has_onnxruntime, operands
from bf16conv.backends.emulator.kernels import KERNELS
from bf16conv.backends.interface import Kernel
from bf16conv.ir.graph import Node, Value, present
from bf16conv.ir.ops import HEAVY, RANDOM, RECURRENT, SKIP_NORMS, TENSORFLOW
from bf16conv.ir.signatures import standard_signature
from bf16conv.ir.types import numpy_type
from bf16conv.numerics.formats import widen, widened_type
from bf16conv.passes.expand import EXPANSIONS
from bf16conv.support.errors import Error, ExecutionError, NoKernelError, brief

KERNEL_SOURCES = ("onnxruntime", "numpy")
UserKernels = Mapping[str, Callable[..., Any]]

# What ONNX Runtime can give to NumPy, or what is held as such. It can be handed any type.
_PLAIN_TYPES = {"float", "bfloat16", "float16", "double", "bool", "string"} | {
    f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)
}


class _Evaluator(Protocol):
    def run(self, names: None, feed: dict[str, Any], /) -> Any: ...


class Engine:
    """Kernels are kept by what a node looks like, so every model that an engine runs shares them."""

    def __init__(self, name: str | None = None, user_kernels: UserKernels | None = None) -> None:
        self.name = name or ("onnxruntime" if has_onnxruntime() else "numpy")
        if self.name == "onnxruntime" and not has_onnxruntime():
            raise Error("the onnxruntime engine is not installed; run pip install '.[cpu]' in a clone of bf16conv")
        self._user_kernels = dict(user_kernels or {})
        self._kernels: dict[object, Kernel] = {}
        self._lacking: dict[str, bool] = {}

    def uses_runtime(self, node: Node) -> bool:
        """Whether ONNX Runtime is asked first."""
        types = (value.type for value in present(node.outputs) if value.type)
        return (
            self.name == "onnxruntime"
            and not (self._user_kernel(node) or node.kind in RANDOM or node.kind.startswith(TENSORFLOW))
            and node.kind not in {"BitCast", "Constant", "Optional", "OptionalHasElement"}
            and not (node.kind in SKIP_NORMS and any(node.outputs[1:3]))  # its CPU kernel leaves those unwritten
            and (node.op != "MultiHeadAttention" or bool(node.input(2)))  # it takes no packed operands on a CPU
            and all(name.rpartition("(")[2].rstrip(")") in _PLAIN_TYPES or "map(" in name for name in types)
            and not any(value.type and value.type.startswith("optional") for value in present(node.inputs))
        )

    def kernel(self, node: Node, as_graph: Callable[[Node], Kernel]) -> Kernel:
        """`as_graph` runs a node by its definition in standard ops."""
        if node.kind == "BitCast":
            return _bit_cast(node)
        single = alone(node)
        attributes = tuple(attribute.SerializeToString() for attribute in single.attributes.values())
        types = tuple(value and value.type for value in (*single.inputs, None, *single.outputs))
        typed = all(value.type for value in present(node.inputs))
        key = (node.kind, node.version, attributes, types, len(node.inputs)) if typed and not node.bodies else node
        if key not in self._kernels:
            self._kernels[key] = self._lazy(single, as_graph)
        return self._kernels[key]

    def lacks_kernel(self, node: Node) -> bool:
        """Whether it is certain, before any run, that nothing computes a node that ONNX does not define."""
        is_defined = node.kind in KERNELS or node.kind in EXPANSIONS or self._user_kernel(node)
        if is_defined or standard_signature(node.domain, node.op, node.version):
            return False
        if node.bodies or not all(value.type for value in present(node.inputs)):
            return node.domain != "com.microsoft"
        if node.kind not in self._lacking:
            single, self._lacking[node.kind] = alone(node), True
            if self.uses_runtime(node):
                with suppress(NoKernelError):
                    _evaluated(single, [None] * len(operands(single)), node.version, Fragment)
                    self._lacking[node.kind] = False
        return self._lacking[node.kind]

    def _user_kernel(self, node: Node) -> Callable[..., Any] | None:
        return self._user_kernels.get(node.kind)

    def _lazy(self, node: Node, as_graph: Callable[[Node], Kernel]) -> Kernel:
        """Built at its first call, when the types behind unknown ops can be seen."""
        built: list[Kernel] = []

        def call(inputs: list[Any]) -> list[Any]:
            if not built:
                built.append(self._build(node, inputs, as_graph))
            return built[0](inputs)

        return call

    def _build(self, node: Node, sample: list[Any], as_graph: Callable[[Node], Kernel]) -> Kernel:
        if user := self._user_kernel(node):
            attributes = {name: node.get(name) for name in node.attributes}
            return lambda inputs: conform(node, user(*inputs, **attributes))
        if self.uses_runtime(node):
            threaded = node.kind in HEAVY - RECURRENT or node.op in {"Softmax", "Transpose"}
            for opset in _runtime_opsets(node):
                try:
                    return _evaluated(node, sample, opset, lambda model: Fragment(model, threaded=threaded))
                except NoKernelError:
                    continue
        if node.kind in EXPANSIONS:
            return as_graph(node)
        reference: list[Kernel] = []

        def compute(inputs: list[Any]) -> list[Any]:
            with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
                result = KERNELS[node.kind](node, *inputs) if node.kind in KERNELS else NotImplemented
                if result is NotImplemented:
                    if not reference:
                        reference.append(self._reference(node, sample=inputs))
                    result = tuple(reference[0](inputs))
                return conform(node, result)

        return compute

    def _reference(self, node: Node, sample: list[Any]) -> Kernel:
        from onnx.reference import ReferenceEvaluator

        if node.kind == "RoiAlign" and node.version < 16:  # onnx.reference would apply opset 16's default
            node = replace(node, version=16, attributes=dict(node.attributes))
            node.set("coordinate_transformation_mode", "output_half_pixel")
        if node.kind == "GridSample" and node.get("mode", "").startswith("bi"):  # older ones know only the new names
            node = replace(node, version=20, attributes=dict(node.attributes))
            node.set("mode", node.get("mode").removeprefix("bi"))
        # It has no DequantizeLinear before opset 19, which only added types.
        opset = max(node.version, 19) if node.kind == "DequantizeLinear" else node.version
        try:
            return _evaluated(node, sample, opset, ReferenceEvaluator)
        except RuntimeError as error:  # NotImplementedError for an unknown op, the base class for an unknown version
            runtime = (
                "use the onnxruntime engine, or " if self.name == "numpy" and node.domain == "com.microsoft" else ""
            )
            raise NoKernelError(f"no kernel computes {node.kind}; {runtime}give one with kernels= in Python") from error


def run_kernel(node: Node, kernel: Kernel, inputs: list[Any]) -> list[Any]:
    """Any failure names the node."""
    try:
        return kernel(inputs)
    except NoKernelError as error:
        raise NoKernelError(f"node {node.id!r}: {error}") from error
    except Exception as error:  # kernels of three libraries and of the user raise what they like
        raise ExecutionError(f"node {node.id!r} ({node.op}) failed: {brief(error)}") from error


def conform(node: Node, result: Any) -> list[Any]:
    """One array for each output, in that output's type; NumPy promotes freely and returns scalars."""
    results = list(result) if isinstance(result, tuple) else [result]
    if any(node.outputs[len(results) :]):
        raise ValueError(f"its kernel returned {len(results)} outputs of {len(node.outputs)}")
    outputs = []
    for value, held in zip(node.outputs, results, strict=False):
        dtype = numpy_type(widened_type(value.type)) if value and value.type else None
        outputs.append(held if dtype is None else np.asarray(held).astype(dtype, copy=False))
    return outputs


def _runtime_opsets(node: Node) -> list[int]:
    signature = standard_signature(node.domain, node.op, node.version)
    since = max(signature.since, 7) if signature and not node.domain else node.version
    # Opset 22 only added bfloat16, and some ops have no kernel there.
    return list(dict.fromkeys([node.version, since, 21 if since == 22 else since]))


def _evaluated(node: Node, sample: list[Any], opset: int, evaluator: Callable[[Any], _Evaluator]) -> Kernel:
    values = operands(node)
    inputs: dict[Value, Any] = {value: held for value, held in zip(values, sample, strict=True) if value}
    runner = evaluator(fragment([node], inputs, present(node.outputs), {"": 21, node.domain: opset}))

    def compute(given: list[Any]) -> list[Any]:
        results = iter(runner.run(None, {value.name: held for value, held in zip(values, given, strict=True) if value}))
        return [value and next(results) for value in node.outputs]

    return compute


def _bit_cast(node: Node) -> Kernel:
    before, after = node.inputs[0], node.outputs[0]
    assert before and after
    return lambda inputs: [
        widen((inputs[0].astype(before.format.dtype) if before.format else inputs[0]).view(numpy_type(after.type)))
    ]
