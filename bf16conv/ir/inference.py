"""Gives every value its type, and refuses a node that breaks its schema.

ONNX's own inference stops at the first contrib op, so types follow the signatures here.
"""

from functools import cache
from typing import Any

import onnx
from onnx import defs, helper, shape_inference

from bf16conv.ir.graph import Graph, Model, Node, Value, present
from bf16conv.ir.ops import CONTROL_FLOW
from bf16conv.ir.ports import Port, ports, used
from bf16conv.ir.signatures import Signature
from bf16conv.ir.types import tensor_type, type_proto, type_string
from bf16conv.support.errors import Error

_PASSES = 4


def infer_types(model: Model) -> None:
    """Sets `type` on every value that a node makes."""
    before = None
    for _ in range(_PASSES):  # a later reader may tell an unknown op's type, which earlier readers then pass on
        _infer_graph(model, model.graph)
        untyped = sum(value.type is None for value in model.values())
        if untyped in {0, before}:
            break
        before = untyped


def bind(node: Node, signature: Signature) -> dict[str, str]:
    """The type that each type parameter has, going by the node's inputs."""
    bound: dict[str, str] = {}
    for index, value in enumerate(node.inputs):
        if value is None or value.type is None:
            continue
        parameter = signature.input(index)
        if not _fits(value.type, signature.allowed[parameter]):
            raise Error(f"node {node.id!r}: {node.op} at opset {node.version} takes no {value.type} as input {index}")
        if parameter not in signature.mixed and bound.setdefault(parameter, value.type) != value.type:
            raise Error(f"node {node.id!r}: {node.op} needs one type, but gets {bound[parameter]} and {value.type}")
    return bound


def declared_type(value: Value) -> str | None:
    return type_string(value.info.type) if value.info else None


def _fits(type_name: str, allowed: frozenset[str]) -> bool:
    return type_name in allowed or "map(" in type_name  # schemas spell maps in more than one way


def _infer_graph(model: Model, graph: Graph) -> None:
    known: dict[object, list[str | None]] = {}  # most nodes look like an earlier one
    for node in graph.nodes:
        look = _look(node)
        if look in known:
            for value, type_name in zip(node.outputs, known[look], strict=True):
                if value:
                    value.type = type_name
            continue
        _infer_node(model, node)
        if look and (signature := model.signature(node)) and signature.schema and _follows_inputs(node, signature):
            known[look] = [value.type if value else None for value in node.outputs]


def _look(node: Node) -> object:
    """A cache key with all that decides a standard node's types, or None if too much does."""
    inputs = [value.type if value else "" for value in node.inputs]
    if node.bodies or node.domain or not inputs or None in inputs or node.attributes.keys() - {"to"}:
        return None
    to = node.attributes.get("to")
    return node.op, node.version, to and (to.type, to.i), tuple(inputs), tuple(map(bool, node.outputs))


def _follows_inputs(node: Node, signature: Signature) -> bool:
    """Whether the outputs' types follow from the inputs'. If not, they may depend on what the model declares."""
    given = {signature.input(index) for index, value in enumerate(node.inputs) if value}
    return node.op == "Cast" or given.issuperset(map(signature.output, range(len(node.outputs))))


def _infer_node(model: Model, node: Node) -> None:
    signature = model.signature(node)
    if signature:
        _check_form(node, signature)
    bound = bind(node, signature) if signature else {}
    crossing = ports(node) if node.kind in CONTROL_FLOW else []
    _enter_bodies(node, crossing)
    for body in node.bodies.values():
        _infer_graph(model, body)
    for port in crossing:
        _leave_body(node, port)
    if node.kind == "SequenceMap":
        for value, made in zip(node.outputs, node.bodies["body"].outputs, strict=False):
            if value:
                value.type = made.type and f"seq({made.type})"
    elif not crossing:
        _type_outputs(node, signature, bound)
    if signature:
        for index, value in enumerate(node.outputs):
            if value and value.type and not _fits(value.type, signature.allowed[signature.output(index)]):
                raise Error(f"node {node.id!r}: {node.op} at opset {node.version} cannot make {value.type}")


def _enter_bodies(node: Node, crossing: list[Port]) -> None:
    for port in crossing:
        if port.enters and (inner := port.outputs[0]) and (outer := used(port.uses[0])):
            inner.type = inner.type or outer.type
    if node.kind == "Loop":
        for value, type_name in zip(node.bodies["body"].inputs, ("tensor(int64)", "tensor(bool)"), strict=False):
            value.type = value.type or type_name


def _leave_body(node: Node, port: Port) -> None:
    values = [*present(map(used, port.uses)), *present(port.outputs[:1] if port.enters else ())]
    types = [value.type for value in values if value.type]
    if len({name.removeprefix("optional(").rstrip(")") for name in types}) > 1:
        raise Error(f"node {node.id!r}: {' and '.join(sorted(set(types)))} meet at the edge of its body")
    last = used(port.uses[-1])
    for value in present(port.outputs):
        if value.producer is node:
            value.type = (last and last.type) or next(iter(types), None) or declared_type(value)


def _type_outputs(node: Node, signature: Signature | None, bound: dict[str, str]) -> None:
    if signature:  # an untyped operand must have the type of the operands that share its parameter
        for index, value in enumerate(node.inputs):
            if value and value.type is None:
                value.type = bound.get(signature.input(index))
    for index, value in enumerate(node.outputs):
        if value is None:
            continue
        if value.weight:
            value.type = tensor_type(value.weight.data_type)
        elif signature is None:
            value.type = declared_type(value) or value.type
        elif (parameter := signature.output(index)) in bound:
            value.type = bound[parameter]
        elif len(allowed := signature.allowed[parameter]) == 1 and "map(" not in min(allowed):
            value.type = min(allowed)
        elif signature.schema:
            value.type = _ask_onnx(node, signature.schema, index) or value.type or declared_type(value)
        else:  # a declared op's free output follows its first input, unless that is quantized or an attribute decides
            first = node.input(0)
            follows = first and first.is_real and first.type in allowed and "dtype" not in node.attributes
            value.type = value.type or declared_type(value) or (first.type if first and follows else None)


def _ask_onnx(node: Node, schema: defs.OpSchema, index: int) -> str | None:
    """The type of an output that an attribute or a container decides."""
    if node.kind == "Cast":
        if not (made := tensor_type(node.get("to"))):
            raise Error(f"node {node.id!r} casts to the unknown type {node.get('to')}")
        return made
    names = [f"i{i}" if value else "" for i, value in enumerate(node.inputs)]
    proto = helper.make_node(node.op, names, [f"o{i}" for i in range(len(node.outputs))], domain=node.domain)
    proto.attribute.extend(node.attributes.values())
    types = {f"i{i}": type_proto(v.type) if v.type else onnx.TypeProto() for i, v in enumerate(node.inputs) if v}
    try:
        found = shape_inference.infer_node_outputs(schema, proto, types).get(f"o{index}")
    except (shape_inference.InferenceError, onnx.checker.ValidationError, ValueError, RuntimeError):
        return None
    return type_string(found) if found else None


@cache
def _form(signature: Signature) -> tuple[list[int], dict[str, int], set[str]]:
    assert signature.schema
    single = defs.OpSchema.FormalParameterOption.Single
    needed = [i for i, formal in enumerate(signature.schema.inputs) if formal.option == single]
    attributes: dict[str, Any] = signature.schema.attributes
    return needed, {n: int(a.type) for n, a in attributes.items()}, {n for n, a in attributes.items() if a.required}


def _check_form(node: Node, signature: Signature) -> None:
    schema = signature.schema
    if schema is None:
        if len(node.inputs) > len(signature.inputs) or len(node.outputs) > len(signature.outputs):
            raise Error(f"node {node.id!r} has more inputs or outputs than {node.kind} is declared with")
        if not node.outputs or (signature.inputs and not node.input(0)):
            raise Error(f"node {node.id!r}: {node.op} lacks its first input or output")
        return
    needed, attribute_types, required = _form(signature)
    if not schema.min_input <= len(node.inputs) <= schema.max_input or not all(node.input(i) for i in needed):
        raise Error(f"node {node.id!r}: {node.op} cannot take {len(present(node.inputs))} inputs")
    if not schema.min_output <= len(node.outputs) <= schema.max_output:
        raise Error(f"node {node.id!r}: {node.op} cannot have {len(node.outputs)} outputs")
    given = {name: int(a.type) for name, a in node.attributes.items()}
    given |= dict.fromkeys(node.bodies, onnx.AttributeProto.GRAPH)
    for name, kind in given.items():
        if not kind or attribute_types.get(name, None if name in node.bodies else kind) != kind:
            raise Error(f"node {node.id!r}: the attribute {name!r} has the wrong type for {node.op}")
    if node.kind != "Constant" and (missing := required - given.keys()):
        raise Error(f"node {node.id!r}: {node.op} lacks the attribute {min(missing)!r}")
