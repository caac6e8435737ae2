"""Turns a linked model back into protos."""

import json
from collections.abc import Callable, Mapping
from typing import Any

import onnx
from google.protobuf.message import Message
from onnx import AttributeProto, TensorProto, helper

from bf16conv.ir.graph import Graph, Model, Node, Value
from bf16conv.ir.inference import declared_type
from bf16conv.ir.io.read import FOLDED_KEY, ORIGINS_KEY
from bf16conv.ir.types import type_proto
from bf16conv.ir.weights import Weight

# Puts a weight's data, or a reference to it, into a tensor that has its name, dims and type already.
Store = Callable[[Weight, TensorProto], None]
SEAL = "bf16conv.sha256"


def store_inline(weight: Weight, tensor: TensorProto) -> None:
    if weight.data_type == TensorProto.STRING:
        tensor.string_data.extend(weight.proto.string_data)
    else:
        tensor.raw_data = b"".join(chunk.data for chunk in weight.chunks())


def to_proto(model: Model, store: Store = store_inline) -> onnx.ModelProto:
    proto = onnx.ModelProto()
    copy_fields(model.source, proto, but={"graph", "functions", "opset_import"})
    proto.opset_import.extend(helper.make_opsetid(domain, version) for domain, version in model.opsets.items())
    needed = helper.find_min_ir_version_for(proto.opset_import, ignore_unknown=True)
    proto.ir_version = max(proto.ir_version, needed, 4)  # before IR 4, every initializer had to be an input
    if model.metadata:  # a new conversion, which the source's seal does not speak for
        kept = [entry for entry in model.source.metadata_props if entry.key != SEAL]
        del proto.metadata_props[:]
        proto.metadata_props.extend(kept)
    for key, text in model.metadata.items():
        set_metadata(proto, key, text)
    write_graph(model.graph, proto.graph, store)
    return proto


def write_graph(graph: Graph, proto: onnx.GraphProto, store: Store) -> None:
    if graph.source:
        structure = {"node", "initializer", "sparse_initializer", "input", "output", "value_info"}
        copy_fields(graph.source, proto, but=structure)
    proto.name = proto.name or "graph"
    for value in graph.inputs:
        _describe(value, value.info, proto.input.add())
    for index, value in enumerate(graph.outputs):
        _describe(value, output_info(graph, index), proto.output.add())
    for value in graph.initializers:
        if value.weight:
            _write_tensor(value.weight, value.name, proto.initializer.add(), store)
        elif value.sparse:
            proto.sparse_initializer.append(value.sparse)
            proto.sparse_initializer[-1].values.name = value.name
    for node in graph.nodes:
        write_node(node, proto.node.add(), store)
    interface = {*graph.inputs, *graph.outputs}
    for value in graph.values():
        # ONNX infers nothing behind a foreign op, so other tools need its types written down.
        foreign = value.producer and value.producer.domain and value.type and "tensor(" in value.type
        if value not in interface and (value.info or foreign):
            _describe(value, value.info, proto.value_info.add())


def output_info(graph: Graph, index: int) -> onnx.ValueInfoProto | None:
    """An output's declaration. One that passes an input through has a declaration of its own."""
    value = graph.outputs[index]
    if graph.source and not value.producer and graph.source.output[index].name == value.name:
        return graph.source.output[index]
    return value.info


def write_node(node: Node, proto: onnx.NodeProto, store: Store) -> None:
    proto.name, proto.op_type = node.id, node.op
    if node.domain:
        proto.domain = node.domain
    proto.input.extend([value.name if value else "" for value in node.inputs])
    proto.output.extend([value.name if value else "" for value in node.outputs])
    if node.attributes:
        proto.attribute.extend(node.attributes.values())
    if node.op == "Constant" and (made := node.output(0)) and made.weight:
        attribute = proto.attribute.add(name="value", type=AttributeProto.TENSOR)
        _write_tensor(made.weight, made.weight.proto.name, attribute.t, store)
    for key, body in node.bodies.items():
        name, listed, position = key.partition("#")
        if not listed:
            proto.attribute.add(name=name, type=AttributeProto.GRAPH)
        elif position == "0":
            proto.attribute.add(name=name, type=AttributeProto.GRAPHS)
        write_graph(body, written := proto.attribute[-1].graphs.add() if listed else proto.attribute[-1].g, store)
        if node.domain:
            _restore_interface(body, written)
    if source := node.source:
        _copy_notes(source, proto)
        if source.device_configurations:
            proto.device_configurations.extend(source.device_configurations)
    for key, record in ((ORIGINS_KEY, node.origins), (FOLDED_KEY, node.folded)):
        if record:
            set_metadata(proto, key, json.dumps(record))


def _restore_interface(body: Graph, proto: onnx.GraphProto) -> None:
    """A foreign op may find its body's inputs and outputs by name, so they get back those that they were read with."""
    wanted = [(value, value.info.name) for value in body.inputs if value.info]
    wanted += zip(body.outputs, (info.name for info in body.source.output), strict=True) if body.source else ()
    own, swaps = set(body.values()), dict[str, str]()
    for value, name in wanted:
        if value in own and swaps.keys().isdisjoint((value.name, name)):
            swaps |= {value.name: name, name: value.name}
    _rename(proto, swaps)


def _rename(graph: onnx.GraphProto, names: Mapping[str, str]) -> None:
    named: list[Any] = [*graph.input, *graph.output, *graph.value_info, *graph.initializer]
    for each in (*named, *(sparse.values for sparse in graph.sparse_initializer)):
        each.name = names.get(each.name, each.name)
    for node in graph.node:
        for listed in (node.input, node.output):
            listed[:] = [names.get(name, name) for name in listed]
        for attribute in node.attribute:
            for body in [attribute.g] if attribute.HasField("g") else attribute.graphs:
                _rename(body, names)


def set_metadata(holder: onnx.NodeProto | onnx.ModelProto, key: str, text: str) -> None:
    entry = next((entry for entry in holder.metadata_props if entry.key == key), None)
    (entry or holder.metadata_props.add(key=key)).value = text


def _write_tensor(weight: Weight, name: str, tensor: TensorProto, store: Store) -> None:
    if name and isinstance(name, str):
        tensor.name = name
    tensor.data_type = weight.data_type
    tensor.dims.extend(weight.proto.dims)
    _copy_notes(weight.proto, tensor)
    store(weight, tensor)


def _describe(value: Value, info: onnx.ValueInfoProto | None, proto: onnx.ValueInfoProto) -> None:
    if info:
        proto.CopyFrom(info)
    proto.name = value.name
    if value.type and (info is not value.info or value.type != declared_type(value)):
        made = type_proto(value.type)
        if made.HasField("tensor_type"):
            proto.type.tensor_type.elem_type = made.tensor_type.elem_type
        elif not info or info is value.info:
            proto.type.CopyFrom(made)


def _copy_notes(source: Any, target: Any) -> None:
    if source.doc_string and isinstance(source.doc_string, str):
        target.doc_string = source.doc_string
    if source.metadata_props:
        target.metadata_props.extend(source.metadata_props)


def copy_fields(source: Message, target: Message, *, but: set[str]) -> None:
    for descriptor, content in source.ListFields():
        if descriptor.name in but:
            continue
        if hasattr(content, "extend"):  # repeated; protobuf's versions share no other way to ask
            getattr(target, descriptor.name).extend(content)
        else:
            setattr(
                target, descriptor.name, content.decode(errors="replace") if isinstance(content, bytes) else content
            )
