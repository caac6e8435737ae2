"""Whether the schema and the target let a vertex run in 16 bits, and which of its operands then change."""

from dataclasses import dataclass

from bf16conv.config.targets import Target
from bf16conv.conversion.plan.flow import Vertex
from bf16conv.conversion.plan.plan import Reason
from bf16conv.ir.graph import FLOAT, Model, Node, Value
from bf16conv.ir.ops import CASTS, TYPED_BY_ATTRIBUTE, facts
from bf16conv.ir.signatures import Signature
from bf16conv.numerics.formats import Format

# Where ONNX Runtime has no kernel for an op, it inlines the op's function body. Before these opsets, that body contains
# an op that does not accept the type.
_FIRST_WORKING = {("Clip", "bfloat16"): 16}


@dataclass(frozen=True, slots=True)
class Switch:
    """The inputs and outputs, by position, that become 16-bit together."""

    inputs: tuple[int, ...]
    outputs: tuple[int, ...]


@dataclass(frozen=True)
class _Parameters:
    """The schema's type parameter, such as T, of each float32 input and output, by position."""

    inputs: dict[int, str]
    outputs: dict[int, str]

    @classmethod
    def of(cls, vertex: Vertex, signature: Signature) -> "_Parameters":
        shared = signature.output(0) if vertex.port else None  # all the values of a port have one type
        return cls(
            {i: shared or signature.input(i) for i, v in enumerate(vertex.inputs) if v and v.type == FLOAT},
            {i: shared or signature.output(i) for i, v in enumerate(vertex.outputs) if v and v.type == FLOAT},
        )

    @property
    def names(self) -> list[str]:
        return list(dict.fromkeys((*self.inputs.values(), *self.outputs.values())))


class Legality:
    def __init__(self, model: Model, target: Target, format: Format) -> None:
        self._model, self._target, self._format = model, target, format
        self._known: dict[object, Switch | Reason] = {}

    def switch(self, vertex: Vertex, opset: int) -> Switch | Reason:
        """The switch at that opset, or the reason why there is none."""
        key = (vertex.node.kind, opset, _types(vertex.inputs), _types(vertex.outputs))
        if key not in self._known:
            self._known[key] = self._decide(vertex, opset)
        return self._known[key]

    def _decide(self, vertex: Vertex, opset: int) -> Switch | Reason:
        node, name = vertex.node, self._format.name
        signature = self._model.signature(node, opset)

        # 1. Its types must be known, and be plain tensors.
        if signature is None:
            return Reason("unknown_op", node.kind)
        if refusal := self._refusal_by_types(vertex):
            return Reason(refusal)
        if self._target.weights_only:
            return Reason("weights_only", about=(self._target.name,))

        # 2. Choose the type parameters to change: those of its data inputs, and of outputs whose type we can set.
        parameters = _Parameters.of(vertex, signature)
        able = {p for p in parameters.names if self._format.tensor_type in signature.allowed[p]}
        side_inputs = facts(vertex.kind).side_inputs
        wanted = {parameter for index, parameter in parameters.inputs.items() if index not in side_inputs}
        if vertex.kind in TYPED_BY_ATTRIBUTE or vertex.port or not signature.schema:
            wanted |= able.intersection(parameters.outputs.values())
        elif (node.bodies or not wanted.issuperset(parameters.outputs.values())) and "Normalization" not in node.op:
            return Reason("fixed_output_type", about=(node.op,))  # a norm's statistics may stay float32

        # 3. The schema must allow the format for the first of them, which carries the data.
        leading = next((parameter for parameter in parameters.names if parameter in wanted), None)
        if opset < max(self._format.first_opset, _FIRST_WORKING.get((node.kind, name), 0)) or leading not in able:
            return Reason(
                "type_needs_opset" if signature.schema or able else "type_not_taken", about=(node.op, name, str(opset))
            )

        # 4. The target must have a kernel: with the side inputs left in float32 or, failing that, narrowed too.
        for use in self._target.at_worst.refuses:
            applies = (use.input is None or node.input(use.input)) and use.holds_at(opset)
            if name in use.types and node.kind in use.op and applies:
                return Reason("target_refuses", about=(self._target.name, use.what))
        with_sides = able & {*wanted, *parameters.inputs.values()}
        for chosen in [with_sides] if node.kind in self._target.one_type else [wanted & able, with_sides]:
            types = {parameter: name if parameter in chosen else "float" for parameter in parameters.names}
            if self._target.takes(node.kind, signature.since, types):
                return _switch(vertex, parameters, chosen)
        return Reason("no_kernel", node.op, about=(self._target.name, name))

    def _refusal_by_types(self, vertex: Vertex) -> str | None:
        types = [value.type for value in (*vertex.inputs, *vertex.outputs) if value]
        if None in types:
            return "unknown_types"
        if any(name and FLOAT in name and name != FLOAT for name in types):
            return "container"
        if vertex.kind in CASTS and (self._format.tensor_type in types or "tensor(string)" in types):
            return "own_cast"
        return None


def _switch(vertex: Vertex, parameters: _Parameters, chosen: set[str]) -> Switch:
    names_a_type = 1 if vertex.kind == "CastLike" else None  # that input's values are not read, so it needs no Cast
    return Switch(
        tuple(i for i, parameter in parameters.inputs.items() if parameter in chosen and i != names_a_type),
        tuple(i for i, parameter in parameters.outputs.items() if parameter in chosen),
    )


def kernel_types(node: Node, signature: Signature, format: Format) -> dict[str, str]:
    """The type parameters of a node that hold float32 or the format, as a target table spells them."""
    names: dict[str | None, str] = {FLOAT: "float", format.tensor_type: format.name}
    pairs = [(signature.input(i), value) for i, value in enumerate(node.inputs) if value]
    pairs += [(signature.output(i), value) for i, value in enumerate(node.outputs) if value]
    return {parameter: names[value.type] for parameter, value in pairs if value.type in names}


def _types(values: list[Value | None]) -> tuple[str | None, ...]:
    return tuple([value.type if value else "" for value in values])
