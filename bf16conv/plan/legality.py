"""Whether the schema and the target let a step run in bfloat16, and which of its operands then change."""

from dataclasses import dataclass

from bf16conv.model.graph import BF16, FLOAT, Model, Node, Value
from bf16conv.model.ops import CASTS
from bf16conv.model.signatures import Signature
from bf16conv.plan.flow import Step
from bf16conv.rulebook.targets import Target

FIRST_OPSET = 13  # the first whose Cast knows bfloat16

# Operands with a type parameter of their own that are better left exact: statistics, exponents, coordinates.
_SIDE_OPERANDS = {
    "BatchNormalization": {1, 2, 3, 4},
    "Dropout": {1},
    "GridSample": {1},
    "OneHot": {0, 1},
    "Pow": {1},
    "Resize": {1, 2},
}
_TYPED_BY_ATTRIBUTE = {"Cast", "ConstantOfShape"}  # the rewrite sets it


@dataclass(frozen=True, slots=True)
class Switch:
    """The inputs and outputs, by position, that become bfloat16 together."""

    inputs: tuple[int, ...]
    outputs: tuple[int, ...]


class Legality:
    def __init__(self, model: Model, target: Target) -> None:
        self._model, self._target = model, target
        self._known: dict[object, Switch | str] = {}

    def switch(self, step: Step, opset: int) -> Switch | str:
        """The switch at that opset, or the reason why there is none."""
        key = (step.node.kind, opset, _types(step.inputs), _types(step.outputs))
        if key not in self._known:
            self._known[key] = self._decide(step, opset)
        return self._known[key]

    def _decide(self, step: Step, opset: int) -> Switch | str:
        node, target = step.node, self._target
        signature = self._model.signature(node, opset)
        types = [value.type for value in (*step.inputs, *step.outputs) if value]
        if signature is None:
            return f"nothing is known of the op {node.kind}"
        if None in types:
            return "its types are unknown, since it follows an unknown op"
        if any(name and FLOAT in name and name != FLOAT for name in types):
            return "sequences and optionals stay float32"
        if step.kind in CASTS and (BF16 in types or "tensor(string)" in types):
            return "the model's own Cast"
        if target.weights_only:
            return f"{target.name} computes in float32"
        inputs, outputs = _parameters(step, signature)
        floats = list(dict.fromkeys((*inputs.values(), *outputs.values())))
        wanted = {p for i, p in inputs.items() if i not in _SIDE_OPERANDS.get(step.kind, ())}
        if step.kind in _TYPED_BY_ATTRIBUTE or step.port or not signature.schema:
            wanted |= {p for p in outputs.values() if BF16 in signature.allowed[p]}
        elif (node.bodies or not wanted.issuperset(outputs.values())) and "Normalization" not in node.op:
            return f"the output type of {node.op} does not follow its inputs"
        able = {parameter for parameter in floats if BF16 in signature.allowed[parameter]}
        leading = next((parameter for parameter in floats if parameter in wanted), None)
        if opset < FIRST_OPSET or leading not in able:
            return f"{node.op} takes no bfloat16" + (f" at opset {opset}" if signature.schema or able else "")
        with_sides = able & {*wanted, *inputs.values()}
        for chosen in [with_sides] if node.kind in target.one_type else [wanted & able, with_sides]:
            if target.has_kernel(
                node.kind, signature.since, {p: "bfloat16" if p in chosen else "float" for p in floats}
            ):
                like = 1 if step.kind == "CastLike" else None  # gives only its type, and needs no Cast
                switched = tuple(i for i, p in inputs.items() if p in chosen and i != like)
                return Switch(switched, tuple(i for i, p in outputs.items() if p in chosen))
        return f"{target.name} has no bfloat16 {node.op}"


def kernel_types(node: Node, signature: Signature) -> dict[str, str]:
    """The float32 and bfloat16 type parameters of a node, as a target table spells them."""
    pairs = [(signature.input(i), value) for i, value in enumerate(node.inputs) if value]
    pairs += [(signature.output(i), value) for i, value in enumerate(node.outputs) if value]
    return {parameter: value.type[7:-1] for parameter, value in pairs if value.type in (FLOAT, BF16) and value.type}


def _types(values: list[Value | None]) -> tuple[str | None, ...]:
    return tuple([value.type if value else "" for value in values])


def _parameters(step: Step, signature: Signature) -> tuple[dict[int, str], dict[int, str]]:
    """The type parameter of each float32 input and output."""
    shared = signature.output(0) if step.port else None
    return (
        {i: shared or signature.input(i) for i, value in enumerate(step.inputs) if value and value.type == FLOAT},
        {i: shared or signature.output(i) for i, value in enumerate(step.outputs) if value and value.type == FLOAT},
    )
