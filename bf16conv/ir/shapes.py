"""Shapes from ONNX's inference, run on a copy of the model that holds no weights."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import chain

import onnx
from onnx import shape_inference

from bf16conv.ir.graph import Model, Value
from bf16conv.ir.io.write import store_inline, to_proto
from bf16conv.ir.weights import Weight

Shape = tuple[int | None, ...]
TYPICAL_AXIS = 128  # stands in for a dynamic axis, other than the batch, when work is estimated


def declared_shape(info: onnx.ValueInfoProto | None) -> Shape | None:
    if info is None or not info.type.tensor_type.HasField("shape"):
        return None
    dims = info.type.tensor_type.shape.dim
    return tuple(dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else None for dim in dims)


def axis_names(info: onnx.ValueInfoProto | None) -> list[str]:
    """An axis with no name has an empty one."""
    return [str(dim.dim_param) for dim in info.type.tensor_type.shape.dim] if info else []


def infer_shapes(
    model: Model,
    *,
    typical: bool = False,
    sizes: Mapping[str, Sequence[int]] | None = None,
    of: Iterable[Value] | None = None,
) -> dict[Value, Shape]:
    """What follows from the inputs alone; other declared shapes may be stale.

    The dynamic axes stay unknown, unless `typical` or the inputs' `sizes` fix them. `of` are the values wanted,
    if not all.
    """
    proto = to_proto(model, _store_if_small)
    is_nested = any(node.bodies for node in model.graph.nodes)
    for graph in _graphs(proto.graph) if is_nested else [proto.graph]:
        del graph.sparse_initializer[:]
        passed_through = {info.name for info in graph.input} | {tensor.name for tensor in graph.initializer}
        for infos in (graph.output, graph.value_info):
            for index in reversed(range(len(infos))):
                if infos[index].name in passed_through and (infos is graph.value_info or graph is proto.graph):
                    del infos[index]
                elif infos[index].type.HasField("tensor_type"):
                    infos[index].type.tensor_type.ClearField("shape")
    for info in proto.graph.input:
        for axis, dim in enumerate(info.type.tensor_type.shape.dim):
            if not dim.HasField("dim_value") or dim.dim_value < 0:
                dim.ClearField("dim_value")
                if sizes and info.name in sizes:
                    dim.dim_value = sizes[info.name][axis]
                elif typical:
                    dim.dim_value = TYPICAL_AXIS if axis else 1
    # Shapes only refine estimates and declarations; types do not depend on them.
    with suppress(shape_inference.InferenceError, onnx.checker.ValidationError, ValueError, RuntimeError, IndexError):
        proto = shape_inference.infer_shapes(proto, data_prop=True)
    wanted = {value.name: value for value in (model.values() if of is None else of)}
    graphs = _graphs(proto.graph) if is_nested else [proto.graph]
    described = (info for graph in graphs for info in chain(graph.output, graph.value_info, graph.input))
    named = {info.name: info for info in described if info.name in wanted}
    found: dict[Value, Shape] = {}
    for value in wanted.values():
        shape = tuple(value.constant.proto.dims) if value.constant else declared_shape(named.get(value.name))
        if shape is not None:
            found[value] = shape
    return found


def _store_if_small(weight: Weight, tensor: onnx.TensorProto) -> None:
    if weight.is_large:
        tensor.data_location = onnx.TensorProto.EXTERNAL
    else:
        store_inline(weight, tensor)


def _graphs(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    yield graph
    for node in graph.node:
        for attribute in () if node.domain else node.attribute:  # ONNX infers nothing there, and its names may repeat
            if attribute.type == onnx.AttributeProto.GRAPH:
                yield from _graphs(attribute.g)
