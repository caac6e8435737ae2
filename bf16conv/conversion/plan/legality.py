"""Whether the schema and the target let a vertex run in 16 bits, and which of its operands then change."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial

from bf16conv.config.targets import Target
from bf16conv.conversion.plan.flow import Vertex
from bf16conv.conversion.plan.plan import Reason
from bf16conv.ir.graph import FLOAT, Model, Node, Value
from bf16conv.ir.ops import CASTS, HEAVY, TYPED_BY_ATTRIBUTE, facts
from bf16conv.ir.signatures import Signature
from bf16conv.ir.work import Estimate
from bf16conv.numerics.formats import Format

LITTLE_WORK = 0.05  # the share that may stay float32 so that the file loads on more runtimes
PORTABLE_OPSET = 22  # after it, runtimes lack kernels or cannot load the model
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
        self.loads_on = target.loads_on
        self._known: dict[object, Switch | Reason] = {}

    def switch(self, vertex: Vertex, opset: int, *, forced: bool = False) -> Switch | Reason:
        """The switch at that opset, or the reason why there is none. A `forced` one need only suit the target."""
        key = (
            vertex.node.kind,
            opset,
            forced,
            _types(vertex.inputs),
            _types(vertex.outputs),
            self._refusal(vertex.node, opset, forced),
        )
        if key not in self._known:
            self._known[key] = key[-1] or self._decide(vertex, opset, () if forced else self._target.loads_on)
        return self._known[key]

    def _refusal(self, node: Node, opset: int, forced: bool) -> Reason | None:
        for runtime in (self._target.at_worst, *(() if forced else self._target.loads_on)):
            for use in runtime.refuses:
                if node.kind in use.op and self._format.name in use.types and use.holds_at(opset):
                    has_value = use.attribute is None or str(node.get(use.attribute)) in use.values
                    if has_value and (use.input is None or node.input(use.input)):
                        return Reason("target_refuses", about=(runtime.name, use.what))
        return None

    def _decide(self, vertex: Vertex, opset: int, others: Sequence[Target]) -> Switch | Reason:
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
        with_sides, wide = able & {*wanted, *parameters.inputs.values()}, dict.fromkeys(parameters.names, "float")
        others = [other for other in others if other.runs(node.kind, signature.since, wide)]
        needs_one_type, lacking = any(node.kind in each.one_type for each in (self._target, *others)), self._target
        for chosen in [with_sides] if needs_one_type else [wanted & able, with_sides]:
            types = {parameter: name if parameter in chosen else "float" for parameter in parameters.names}
            if self._target.takes(node.kind, signature.since, types):
                if not (refusing := [each for each in others if not each.runs(node.kind, signature.since, types)]):
                    return _switch(vertex, parameters, chosen)
                lacking = refusing[0]
        return Reason("no_kernel", node.op, about=(lacking.name, name))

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


def affordable_runtimes(
    model: Model, vertices: Iterable[Vertex], fused: list[list[Vertex]], target: Target, format: Format
) -> tuple[Target, ...]:
    """Lists those of the target's `loads_on` whose kernels together keep little of the work in float32."""
    heavy, chosen = [vertex for vertex in vertices if vertex.kind in HEAVY], tuple[Target, ...]()
    opset, estimate = max(model.opset, PORTABLE_OPSET), cache(partial(Estimate, model))
    groups = {vertex: group for group in fused for vertex in group}

    def converts(legality: Legality, vertex: Vertex, *, forced: bool = False) -> bool:
        return all(isinstance(legality.switch(v, opset, forced=forced), Switch) for v in groups.get(vertex, [vertex]))

    for runtime in target.loads_on:
        legality = Legality(model, replace(target, loads_on=(*chosen, runtime)), format)
        lost = [v.node for v in heavy if converts(legality, v, forced=True) and not converts(legality, v)]
        if not lost or estimate().share(lost, model) <= LITTLE_WORK:
            chosen += (runtime,)
    return chosen


def kernel_types(node: Node, signature: Signature, format: Format) -> dict[str, str]:
    """The type parameters of a node that hold float32 or the format, as a target table spells them."""
    names: dict[str | None, str] = {FLOAT: "float", format.tensor_type: format.name}
    pairs = [(signature.input(i), value) for i, value in enumerate(node.inputs) if value]
    pairs += [(signature.output(i), value) for i, value in enumerate(node.outputs) if value]
    return {parameter: names[value.type] for parameter, value in pairs if value.type in names}


def _types(values: list[Value | None]) -> tuple[str | None, ...]:
    return tuple([value.type if value else "" for value in values])
