"""Builds the converted model: new types where the plan says, and a Cast wherever a value and its use differ."""

from dataclasses import replace

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from bf16conv.conversion.plan.plan import TypeAssignment
from bf16conv.ir.graph import FLOAT, Graph, Model, Names, Node, Value, inserted_node
from bf16conv.ir.ports import Use
from bf16conv.ir.weights import Weight
from bf16conv.numerics.formats import FLOAT32_MAX
from bf16conv.passes.builder import drop_unread


def rewrite(model: Model, types: TypeAssignment) -> Model:
    """A new model. `model` stays as it is, and the two share their weights' storage."""
    rewriter = _Rewriter(model, types)
    graph = rewriter.convert(model.graph)
    converted = replace(model, graph=graph, opsets=dict(model.opsets), path=None, made_from=tuple(model.files()))
    if rewriter.bypassed:
        drop_unread(converted, rewriter.bypassed)
    return converted


class _Rewriter:
    def __init__(self, model: Model, types: TypeAssignment) -> None:
        self._model, self._types, self._format = model, types, types.format
        self._tensor_names = Names(value.name for value in model.values())
        self._ids = Names(node.id for node in model.graph.walk())
        self._made: dict[Value, Value] = {}  # as its producer makes it
        self._other: dict[tuple[Value, Graph], Value] = {}  # in the other precision, by the scope of its Cast
        self._open: list[tuple[Graph, bool]] = []  # the scopes being converted, and whether each is an If's branch
        self._home: dict[Value, Graph] = {}
        self._to = [helper.make_attribute("to", to) for to in (TensorProto.FLOAT, self._format.onnx_type)]
        self.bypassed: set[Value] = set()

    def convert(self, old: Graph, *, is_branch: bool = False) -> Graph:
        graph = Graph([], [], [], source=old.source)
        self._open.append((graph, is_branch))
        for value in old.values():
            self._made[value], self._home[value] = self._retyped(value), graph
        graph.inputs = [self._made[value] for value in old.inputs]
        graph.initializers = [self._made[value] for value in old.initializers]
        for node in old.nodes:
            graph.nodes.append(self._node(node))
        for index, value in enumerate(old.outputs):
            output = self._read(value, (old, index))
            if output is not (made := self._made[value]):
                output.info = value.info
                if old is self._model.graph and made.name == value.name:  # the interface keeps the name
                    output.name, made.info = value.name, None
                    made.name = self._tensor_names.fresh(self._suffixed(value, narrow=made.format is self._format))
            graph.outputs.append(output)
        self._open.pop()
        return graph

    def _retyped(self, value: Value) -> Value:
        if value not in self._types.values:
            return Value(value.name, value.type, value.info, value.weight, value.sparse, value.overridable)
        return Value(value.name, self._format.tensor_type, value.info, self._narrowed(value))

    def _narrowed(self, value: Value) -> Weight | None:
        return value.weight and value.weight.to(self._format, self._types.filters.get(value))

    def _node(self, old: Node) -> Node:
        inputs = [value and self._read(value, (old, index)) for index, value in enumerate(old.inputs[: _reads(old)])]
        outputs = [value and self._made[value] for value in old.outputs]
        bodies = {name: self.convert(body, is_branch=old.kind == "If") for name, body in old.bodies.items()}
        node = old.rewired(inputs, outputs, bodies)
        narrowed = old.output(0) in self._types.values
        if old.kind == "CastLike" and (like := old.inputs[1]):
            if like.type != FLOAT or (like in self._types.values) == narrowed:
                node.inputs.append(self._made[like])
            else:  # casting a tensor only to name its type would be waste
                node.op = "Cast"
                node.set("to", TensorProto.FLOAT)
        if narrowed and node.kind == "Cast":
            node.set("to", self._format.onnx_type)
        elif narrowed and node.kind == "DequantizeLinear" and node.get("output_dtype"):
            node.set("output_dtype", self._format.onnx_type)
        elif narrowed and node.kind == "ConstantOfShape":
            fill = Weight(node.get("value")).array() if "value" in node.attributes else np.zeros(1, np.float32)
            node.set("value", numpy_helper.from_array(self._format.narrow(fill)))
        return node

    def _read(self, value: Value, use: Use) -> Value:
        wanted = use in self._types.uses
        if wanted == (value in self._types.values):
            return self._made[value]
        cast = value.producer if value.producer and value.producer.kind == "Cast" else None
        if cast and (before := cast.inputs[0]) and before.format is self._format and isinstance(use[0], Node):
            # The model widens this value itself, and narrowing it again would give back what it had.
            self.bypassed.add(self._made[value])
            return self._made[before]
        place = (value, self._scope_of_cast(value))
        if place not in self._other:
            self._other[place] = self._in_other_precision(*place, wanted)
        return self._other[place]

    def _scope_of_cast(self, value: Value) -> Graph:
        """The value's own, so that a loop casts an outer tensor once; but a model's input is cast in an If's branch.

        Where a branch reads both an input and an outer Cast of it, ONNX Runtime cannot drop that Cast, and warns.
        """
        (top, _), *inner = self._open
        is_input = self._home[value] is top and not value.producer and not value.weight and not value.sparse
        return inner[0][0] if is_input and inner and inner[0][1] else self._home[value]

    def _in_other_precision(self, value: Value, graph: Graph, narrow: bool) -> Value:
        made = self._made[value]
        name = self._suffixed(value, narrow=narrow)
        if value in self._types.copied and value.weight:
            return self._add(graph, "Constant", [], name, self._format.tensor_type, self._narrowed(value))
        if value in self._types.clamped:
            made = self._clamp(graph, made, keeps_lowest=value in self._types.marking)
        result = self._add(graph, "Cast", [made], name, self._format.tensor_type if narrow else FLOAT)
        graph.nodes[-1].attributes["to"] = self._to[narrow]
        return result

    def _suffixed(self, value: Value, *, narrow: bool) -> str:
        return f"{value.name}_{self._format.suffix if narrow else 'fp32'}"

    def _clamp(self, graph: Graph, value: Value, *, keeps_lowest: bool) -> Value:
        """Saturate at run time. Infinities stay, since a model may test for the NaN that they make.

        With `keeps_lowest`, float32's lowest value becomes the format's.
        """
        if self._model.opset < 11:  # its Clip has attributes, and its Equal takes no floats
            clipped = self._add(graph, "Clip", [value], f"{value.name}_saturated", FLOAT)
            graph.nodes[-1].set("min", -self._format.saturation)
            graph.nodes[-1].set("max", self._format.saturation)
            return clipped

        def constant(role: str, number: float) -> Value:
            return self._add(graph, "Constant", [], f"{value.name}_{role}", FLOAT, Weight.of(np.array(number, "f4")))

        low, high = constant("low", -self._format.saturation), constant("high", self._format.saturation)
        end = constant("inf", FLOAT32_MAX if keeps_lowest else np.inf)
        clipped = self._add(graph, "Clip", [value, low, high], f"{value.name}_clipped", FLOAT)
        # Not IsInf: on an AVX2 CPU, OpenVINO 2026.5 lets it overwrite its input, which wipes the mask.
        magnitude = self._add(graph, "Abs", [value], f"{value.name}_magnitude", FLOAT)
        test, kept = "Equal", value
        if keeps_lowest:
            ratio = constant("ratio", self._format.largest / FLOAT32_MAX)
            test, kept = "GreaterOrEqual", self._add(graph, "Mul", [value, ratio], f"{value.name}_lowest", FLOAT)
        infinite = self._add(graph, test, [magnitude, end], f"{value.name}_infinite", "tensor(bool)")
        return self._add(graph, "Where", [infinite, kept, clipped], f"{value.name}_saturated", FLOAT)

    def _add(
        self, graph: Graph, op: str, inputs: list[Value], name: str, type_name: str, weight: Weight | None = None
    ) -> Value:
        made = Value(self._tensor_names.fresh(name), type_name, weight=weight)
        graph.nodes.append(inserted_node(self._ids.fresh(f"{name}/{op}"), op, self._model.opset, inputs, made))
        return made


def _reads(node: Node) -> int:
    """How many of its inputs a node reads for their values."""
    return 1 if node.kind == "CastLike" else len(node.inputs)
