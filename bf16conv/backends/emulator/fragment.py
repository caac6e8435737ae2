"""Cuts some nodes out of a model as a small float32 model, and runs that in ONNX Runtime."""

import ctypes
import importlib.util
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from bf16conv.backends.emulator.arithmetic import Arithmetic
from bf16conv.backends.emulator.carrier import carrier_type
from bf16conv.backends.onnxruntime import import_onnxruntime
from bf16conv.ir.attributes import widened_attributes
from bf16conv.ir.graph import Graph, Node, Value
from bf16conv.ir.io.write import store_inline, write_node
from bf16conv.numerics.formats import Array, widened_type
from bf16conv.support.errors import NoKernelError, brief

_ADDED_TO_NUMPY = 2  # as `dtype.isbuiltin` says it
_PACKED: dict[int, Any] = {}  # by the id of the array, for as long as that lives


def fragment(
    nodes: Sequence[Node],
    inputs: Mapping[Value, Any],
    outputs: Sequence[Value],
    opsets: Mapping[str, int],
    *,
    constants: Mapping[Value, Array] | None = None,
    arithmetic: Callable[[Node], Arithmetic] | None = None,
) -> onnx.ModelProto:
    """With `arithmetic`, a pair of Casts follows each 16-bit result."""
    model = onnx.ModelProto(opset_import=[helper.make_opsetid(*entry) for entry in opsets.items()])
    model.ir_version = max(helper.find_min_ir_version_for(model.opset_import, ignore_unknown=True), 7)
    graph = model.graph
    graph.name = "fragment"
    graph.input.extend(helper.make_value_info(value.name, carrier_type(value, held)) for value, held in inputs.items())
    graph.initializer.extend(numpy_helper.from_array(array, value.name) for value, array in (constants or {}).items())
    for value in outputs:
        known = value.type and "map(" not in value.type
        graph.output.add(name=value.name, type=carrier_type(value) if known else None)
    for node in nodes:
        proto = graph.node.add()
        bare = replace(node, outputs=[], attributes=widened_attributes(node), origins=(), source=None, folded=())
        bare.bodies = {name: _as_carried(body, {}) for name, body in node.bodies.items()}
        write_node(bare, proto, store_inline)
        for index, made in enumerate(node.outputs):
            casts = arithmetic(node).as_casts(index, made.name) if arithmetic and made else []
            proto.output.append(casts[0].input[0] if casts else made.name if made else "")
            graph.node.extend(casts)
    return model


def _as_carried(body: Graph, twins: dict[Value | None, Value]) -> Graph:
    """Copies a body that a kernel runs by itself: in float32, with a pair of Casts behind each 16-bit result."""
    for value in body.values():
        weight = value.weight.widened() if value.weight and value.format else value.weight
        twins[value] = Value(value.name, value.type and widened_type(value.type), value.info, weight, value.sparse)
    nodes = []
    for node in body.nodes:
        inputs, outputs = ([twins.get(value, value) for value in side] for side in (node.inputs, node.outputs))
        nodes.append(twin := node.rewired(inputs, outputs, {k: _as_carried(b, twins) for k, b in node.bodies.items()}))
        twin.attributes = widened_attributes(node)
        for index, made in enumerate(node.outputs):
            casts = Arithmetic.of(node).as_casts(index, made.name) if made else []
            if casts:
                twin.outputs[index] = Value(casts[0].input[0])
            for cast in casts:
                ends = Value(cast.input[0]), twins[made] if cast is casts[-1] else Value(cast.output[0])
                nodes.append(
                    Node(cast.output[0], "Cast", "", node.version, [ends[0]], [ends[1]], {"to": cast.attribute[0]})
                )
    sides = (body.inputs, body.outputs, body.initializers)
    ins, outs, stored = ([twins.get(value, value) for value in side] for side in sides)
    return Graph(ins, outs, nodes, stored, body.source)


def with_shapes(model: onnx.ModelProto, values: Sequence[Value]) -> onnx.ModelProto:
    """Adds these tensors' shapes to the outputs."""
    for value in values:
        model.graph.node.add(op_type="Shape", input=[value.name], output=[name := f"{value.name}\x1fshape"])
        model.graph.output.add(name=name)
    return model


def alone(node: Node) -> Node:
    """The node with values of its own, named by position, so that one kernel serves all nodes like it."""
    if node.bodies:  # they read outer values by name
        return node

    def renamed(values: list[Value | None], prefix: str) -> list[Value | None]:
        return [v and Value(f"{prefix}{i}", v.type and widened_type(v.type)) for i, v in enumerate(values)]

    inputs, outputs = renamed(node.inputs, "input"), renamed(node.outputs, "output")
    return Node(node.op, node.op, node.domain, node.version, inputs, outputs, widened_attributes(node))


def operands(node: Node) -> list[Value | None]:
    """What a kernel is given: the inputs, then whatever the node's bodies read from outside."""
    return [*node.inputs, *node.reads()[sum(map(bool, node.inputs)) :]] if node.bodies else node.inputs


def has_onnxruntime() -> bool:
    return importlib.util.find_spec("onnxruntime") is not None


@cache
def _share_one_arena() -> None:
    # Otherwise each session keeps an arena of its own, and they add up.
    ort = import_onnxruntime()
    memory = ort.OrtMemoryInfo("Cpu", ort.OrtAllocatorType.ORT_ARENA_ALLOCATOR, 0, ort.OrtMemType.DEFAULT)
    ort.create_and_register_allocator(memory, None)


class Fragment:
    def __init__(self, model: onnx.ModelProto, *, threaded: bool = True) -> None:
        ort = import_onnxruntime()
        _share_one_arena()
        options = ort.SessionOptions()
        # The optimiser would fuse across the Casts that do the rounding.
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        # This order takes a tensor's Shape at once. The default may do that last, and hold the tensor until then.
        options.execution_order = ort.ExecutionOrder.PRIORITY_BASED
        options.log_severity_level = 4
        options.enable_mem_pattern = False
        options.intra_op_num_threads = 0 if threaded else 1
        options.add_session_config_entry("session.use_env_allocators", "1")
        options.add_session_config_entry("session.force_spinning_stop", "1")
        try:
            self._session = ort.InferenceSession(
                model.SerializeToString(), options, providers=["CPUExecutionProvider"], enable_fallback=False
            )
        except Exception as error:  # its exceptions share no base class
            raise NoKernelError(brief(error)) from error

    def run(self, names: None, feed: dict[str, Any]) -> list[Any]:
        return list(self._session.run(names, {name: _handed_over(held) for name, held in feed.items()}))


def _handed_over(held: Any) -> Any:
    """An array of a type that NumPy itself lacks, such as int4, packed as ONNX stores it. A weight is packed once."""
    if not isinstance(held, np.ndarray) or held.dtype.isbuiltin != _ADDED_TO_NUMPY:
        return held
    if (value := _PACKED.get(id(held))) is None:
        tensor = numpy_helper.from_array(held)
        value = import_onnxruntime().OrtValue.ortvalue_from_shape_and_type(held.shape, tensor.data_type)
        ctypes.memmove(value.data_ptr(), tensor.raw_data, value.tensor_size_in_bytes())
        if not held.flags.writeable:
            _PACKED[id(held)] = value
            weakref.finalize(held, _PACKED.pop, id(held))
    return value
