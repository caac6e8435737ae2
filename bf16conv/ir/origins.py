"""Where a value comes from: through changes of precision, back to a constant, or from the inputs."""

from collections.abc import Iterator

from bf16conv.ir.graph import Model, Node, Value, present
from bf16conv.ir.ops import CASTS, REARRANGERS, SHAPE_READERS
from bf16conv.ir.weights import Weight

_LONGEST_CHAIN = 8  # unbounded, a long chain of Casts would cost quadratic time


def recast_input(node: Node) -> Value | None:
    """The input of a node that changes at most its precision: a float Cast, an Identity, or our clamp or Reshape."""
    if node.op in {"Where", "Clip", "Mul", "Reshape"}:
        return node.inputs[node.op == "Where"] if node.inserted else None
    if node.kind in CASTS or node.kind == "Identity":
        before, after = node.inputs[0], node.outputs[0]
        return before if before and after and before.is_real and after.is_real else None
    return None


def recasts(value: Value) -> Iterator[tuple[Node, Value]]:
    """Each such node on the way back from a value, with its input."""
    for _ in range(_LONGEST_CHAIN):
        if not (node := value.producer) or not (before := recast_input(node)):
            return
        yield node, before
        value = before


def source(value: Value | None) -> Value | None:
    """Where a value comes from, looking through nodes that change only its precision."""
    if value and value.producer and recast_input(value.producer):
        *_, (_, value) = recasts(value)
    return value


def made_by(value: Value | None, *kinds: str) -> Node | None:
    """The node that computes a value, looking through Casts, if it is of one of these kinds."""
    origin = source(value)
    return origin.producer if origin and origin.producer and origin.producer.kind in kinds else None


_NO_NUMBERS = {"tensor(string)", "tensor(complex64)", "tensor(complex128)"}


def scalar(value: Value | None) -> float | None:
    """The number, if the value is a constant that holds just one."""
    origin = source(value)
    if origin and (cast := made_by(origin, *CASTS)):  # from an integer
        origin = cast.inputs[0]
    weight = origin.constant if origin else None
    if not origin or not weight or weight.size != 1 or origin.type in _NO_NUMBERS:
        return None
    return float(weight.array().reshape(()))


def rearranged(value: Value | None) -> Value | None:
    """The value that this one is a reshaped, repeated or partial copy of."""
    for _ in range(4):
        if not (mover := made_by(value, *REARRANGERS)):
            break
        value = mover.inputs[0]
    return source(value)


def constant_of(value: Value) -> Weight | None:
    """Its stored tensor, or the element that a ConstantOfShape fills it with."""
    if value.producer and value.producer.kind == "ConstantOfShape" and (fill := value.producer.get("value")):
        return Weight(fill)
    return value.constant


def filled_with(value: Value | None) -> float | None:
    """The number, if every element of the value is known to be it."""
    origin = rearranged(value)
    if origin and (filler := made_by(origin, "ConstantOfShape")):
        return scalar(Value("", origin.type, weight=Weight(filler.get("value")))) if filler.get("value") else 0.0
    array = origin.small_constant() if origin and origin.is_real else None
    if array is not None and array.size and (array == array.flat[0]).all():
        return float(array.flat[0])
    return scalar(origin)


def deciders(model: Model, owner: Node) -> list[Value]:
    """The inputs whose values, not just shapes, reach an If's condition or a Loop's trip count and condition."""
    reached = dict.fromkeys(present(owner.inputs[: 2 if owner.kind == "Loop" else 1]))
    pending = list(reached)
    while pending:
        node = pending.pop().producer
        if node and node.kind not in SHAPE_READERS:
            pending += (fresh := [value for value in node.reads() if value not in reached])
            reached.update(dict.fromkeys(fresh))
    return [value for value in model.graph.inputs if value in reached and not value.overridable]
