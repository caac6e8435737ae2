"""Differences of nearly equal numbers, which leave only the bits that bfloat16 drops."""

from bf16conv.model.graph import Node, Value
from bf16conv.model.ops import MOVERS, TENSORFLOW
from bf16conv.plan.flow import made_by, scalar, source
from bf16conv.plan.hazards.findings import Back, Hazards, at
from bf16conv.plan.idioms import squared

_AVERAGES = ("ReduceMean", "ReduceSum", "ReduceSumSquare", "AveragePool", "GlobalAveragePool", f"{TENSORFLOW}Sum")
_PRODUCTS = ("Mul", "Pow", f"{TENSORFLOW}Square")
_SCALINGS = ("Add", "Sub", "Mul", "Div", "Max", "Min")
_PLAIN = (*sorted(MOVERS - {"Where", "Concat"}), "Clip", "Neg", "Relu", "Abs")


def find(hazards: Hazards) -> None:
    for step in hazards.flow.steps:
        node = step.node
        if node in hazards.idioms.statistics:
            name, root = hazards.idioms.statistics[node]
            hazards.pin(step, f"statistics of the {name} at {root.id}")
        elif step.kind == "Sub" and (_is_variance(node) or _is_exp_minus_one(node)):
            hazards.pin(step, reason := f"cancellation in {at(node)}")
            hazards.keep_exact(step.inputs, reason, Back.TO_HEAVY)
        elif step.kind == "Log1p" or (
            step.kind in {"Log", "Reciprocal", "Sqrt", "Div"} and _near_one(step.inputs[-1], step.kind == "Log")
        ):
            hazards.pin(step, reason := f"cancellation before {at(node)}")
            hazards.keep_exact(step.inputs[-1:], reason, Back.TO_HEAVY)
        elif step.kind == "Sub" and (centre := _own_mean(node)):
            for member in (step, hazards.flow.maker[centre]):
                hazards.pin(member, f"cancellation in {at(node)}")


def _is_exp_minus_one(difference: Node) -> bool:
    return bool(_behind_scaling(difference.inputs[0], "Exp")) and scalar(difference.inputs[1]) == 1


def _own_mean(difference: Node) -> Value | None:
    """The mean in x - mean(x)."""
    mean = made_by(difference.inputs[1], "ReduceMean")
    return mean.outputs[0] if mean and source(mean.inputs[0]) is source(difference.inputs[0]) else None


def _variable(node: Node) -> Value | None:
    """The one operand of a node that only moves, shifts or scales it."""
    if node.kind in _PLAIN:
        return node.inputs[0]
    variables = [value for value in node.inputs if scalar(value) is None] if node.kind in _SCALINGS else []
    return variables[0] if len(variables) == 1 else None


def _behind_scaling(value: Value | None, *kinds: str) -> Node | None:
    for _ in range(6):
        node = made_by(value, *kinds, *_PLAIN, *_SCALINGS)
        if node is None or (value := _variable(node)) is None:
            return node if node and node.kind in kinds else None
    return None


def _is_variance(difference: Node) -> bool:
    """E[xy] - E[x]E[y], or |x|² - 2xy as in a distance matrix."""
    for first, second in (difference.inputs, difference.inputs[::-1]):
        product = _behind_scaling(second, *_PRODUCTS)
        factors = [squared(product)] if squared(product) else product.inputs if product else []
        if _behind_scaling(first, *_AVERAGES) and factors and all(_behind_scaling(f, *_AVERAGES) for f in factors):
            return True
        total = _behind_scaling(first, "Add")
        if _behind_scaling(second, "MatMul", "Gemm") and any(map(_is_energy, total.inputs if total else [first])):
            return True
    return False


def _is_energy(value: Value | None) -> bool:
    total = _behind_scaling(value, *_AVERAGES)
    return bool(total and (total.op == "ReduceSumSquare" or squared(made_by(total.inputs[0], *_PRODUCTS))))


def _near_one(value: Value | None, logarithm: bool) -> bool:
    """1 - p, perhaps with an epsilon; under a logarithm also 1 + x, whose result is about x."""
    for _ in range(6):
        node = made_by(value, *_PLAIN, *_SCALINGS)
        if node is None:
            return False
        numbers = [scalar(operand) for operand in node.inputs] if node.kind in {"Add", "Sub"} else []
        if any(number is not None and abs(abs(number) - 1) < 0.01 for number in numbers):
            negated = any(made_by(operand, "Neg") for operand in node.inputs)
            return logarithm or negated or node.kind == "Sub"
        if logarithm and node.kind == "Div" and scalar(node.inputs[1]) is None:
            value = node.inputs[1]
        else:
            value = _variable(node)
    return False
