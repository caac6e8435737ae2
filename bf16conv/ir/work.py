"""Counts a model's multiply-adds, and estimates its running time in that unit."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from bf16conv.config.rule_files import built_in
from bf16conv.config.rules import IDIOMS_BY_OP
from bf16conv.ir.graph import Model, Node, Value, present
from bf16conv.ir.ops import DEQUANTIZERS, HEAVY, INTEGER_HEAVY, QUANTIZERS, RECURRENT, Work, facts
from bf16conv.ir.origins import made_by, source
from bf16conv.ir.shapes import TYPICAL_AXIS, Shape, infer_shapes
from bf16conv.ir.weights import Weight

Dims = Sequence[int]


def multiply_adds(node: Node, inputs: Sequence[Dims], output: Dims) -> int:
    """From the shapes of the inputs and of the first output. An absent operand has the shape ()."""
    first, second, third = (*inputs, (), ())[:3]
    match facts(node.kind).work:
        case Work.PRODUCT:
            return math.prod(output) * math.prod(first[-2:-1] if node.get("transA") else first[-1:])
        case Work.CONVOLUTION:
            return math.prod(output) * math.prod(second[1:])
        case Work.TRANSPOSED_CONVOLUTION:
            return math.prod(first) * math.prod(second[1:])
        case Work.EINSUM:
            return _einsum(node.get("equation"), inputs)
        case Work.RECURRENT:
            return math.prod(first[:2]) * (math.prod(second) + math.prod(third))
        case Work.ATTENTION:  # the scores, and their weighted sum
            keys = second or first  # with five axes, they are packed with the values
            return 2 * math.prod(output) * math.prod(keys[1:2] if len(keys) == 5 else keys[-2:-1])
        case Work.PROJECTED_ATTENTION:
            return math.prod(first[:-1]) * math.prod(second) + 2 * math.prod(output) * math.prod(first[-2:-1])
        case Work.PACKED_PRODUCT:
            return math.prod(first[:-1]) * int(node.get("K", 0) * node.get("N", 0))
        case Work.EXPERTS:
            return _experts(node, inputs)
        case None:
            return 0


def _experts(node: Node, inputs: Sequence[Dims]) -> int:
    """Each token goes through k experts, whose weights lie along the first axis."""
    packed = node.op == "QMoE"
    weights = [inputs[i] for i in ((2, 5, 8) if packed else (2, 4, 6)) if i < len(inputs) and inputs[i]]
    each = sum(math.prod(dims[1:]) for dims in weights) * (8 // node.get("expert_weight_bits", 4) if packed else 1)
    return int(math.prod(inputs[0][:-1]) * node.get("k", 1) * each)


def _einsum(equation: str, inputs: Sequence[Dims]) -> int:
    """One for each combination of its labels."""
    sizes: dict[object, int] = {}
    for term, dims in zip(equation.replace(" ", "").partition("->")[0].split(","), inputs, strict=False):
        head, _, tail = term.partition("...")
        spread = range(len(dims) - len(head) - len(tail), 0, -1)
        for label, size in zip([*head, *spread, *tail], dims, strict=False):
            sizes[label] = max(size, sizes.get(label, 0))
    return math.prod(sizes.values())


def estimated_dims(
    value: Value | None, shapes: Mapping[Value, Shape], otherwise: Dims = (), *, batch_axis: int = 0
) -> Dims:
    if value is None or value not in shapes:
        return otherwise
    sizes = enumerate(shapes[value])
    return [(1 if axis == batch_axis else TYPICAL_AXIS) if size is None else size for axis, size in sizes]


def estimated_multiply_adds(node: Node, shapes: Mapping[Value, Shape]) -> int:
    """Without running the model. Where shapes are unknown, the node counts as applied at TYPICAL_AXIS positions."""
    if node.kind not in HEAVY:
        return 0
    inputs = [estimated_dims(value, shapes) for value in node.inputs]
    if node.kind in RECURRENT and not node.get("layout"):  # time comes first
        inputs[0] = estimated_dims(node.input(0), shapes, batch_axis=1)
    needs_no_output = facts(node.kind).work in {Work.RECURRENT, Work.PACKED_PRODUCT, Work.EXPERTS}
    if node.input(0) in shapes and (node.output(0) in shapes or needs_no_output):
        return multiply_adds(node, inputs, estimated_dims(node.output(0), shapes))
    if facts(node.kind).work in {Work.PACKED_PRODUCT, Work.EXPERTS}:
        return multiply_adds(node, [(TYPICAL_AXIS, 1), *inputs[1:]], ())
    if node.input(0) in shapes and node.input(1) in shapes and (output := _fused_output(node, *inputs[:2])):
        return multiply_adds(node, inputs, output)
    return TYPICAL_AXIS * max(sum(math.prod(dims) for dims in inputs[1:]), TYPICAL_AXIS**2)


def _fused_output(node: Node, first: Dims, second: Dims) -> Dims:
    """Roughly: ONNX infers no shapes for the ops that ONNX Runtime's optimizer writes."""
    if node.op == "FusedConv" and len(first) == len(second) > 2:
        places = math.prod(first[2:])
        if not any(node.get("pads", ())) and "SAME" not in node.get("auto_pad", ""):
            places = math.prod(max(size - window + 1, 1) for size, window in zip(first[2:], second[2:], strict=True))
        return [first[0], second[0], max(places // math.prod(node.get("strides", ())), 1)]
    if node.domain and facts(node.kind).work is Work.PRODUCT and min(len(first), len(second)) > 1:
        return [*first[:-2], first[-1 if node.get("transA") else -2], second[-2 if node.get("transB") else -1]]
    return ()


def uncounted_ops(model: Model) -> tuple[tuple[str, ...], bool]:
    """Lists the ops with large weights whose multiply-adds we cannot count: integer ops, and unknown ones.

    Also says whether they hold more weights than the counted ops, and so presumably do most of the work.
    """
    found, counted = Counter[str](), 0
    for node in model.graph.walk():
        if size := sum(weight.size for weight in map(_matrix_behind, node.inputs) if weight):
            if node.kind in HEAVY:
                counted += size
            elif node.kind in INTEGER_HEAVY or not _is_known(model, node):
                found[node.op] += size
    return tuple(op for op, _ in found.most_common()), found.total() > counted


def _matrix_behind(value: Value | None) -> Weight | None:
    while node := made_by(value, "Transpose", *QUANTIZERS, *DEQUANTIZERS):
        value = node.inputs[0]
    weight = held.weight if (held := source(value)) else None
    return weight if weight and weight.is_large and len(weight.proto.dims) > 1 else None


def _is_known(model: Model, node: Node) -> bool:
    """Whether it is standard, or our rules say what it does. A declaration gives only its types."""
    if not (signature := model.signature(node)):
        return False
    rules = (placed.matches_kind(node.op, node.domain, ()) for placed in built_in("default").rules)
    return bool(signature.schema) or node.op in {"EmbedLayerNormalization", *IDIOMS_BY_OP} or any(rules)


# An activation or a Cast reads and writes each element once, and so is limited by the memory's speed.
_PER_ELEMENT = 8
# A float crosses PCIe (12 GB/s) in the time that 16 bits save on about 5,000 multiply-adds (20 T/s).
_PER_TRANSFERRED_ELEMENT = 5000
# Where shapes are unknown, every layer is assumed to be applied at the same number of positions.
# That can be too low: in a network with two strides of 2, the first layer is applied at four times as many.
_GUESS_MARGIN = 4


def cost(*, multiply_adds: int = 0, weights: int = 0, passed: int = 0, transferred: int = 0) -> int:
    """The other arguments count elements: of weights to load, of passes over tensors, and moved to or from a GPU."""
    return multiply_adds + weights + _PER_ELEMENT * passed + _PER_TRANSFERRED_ELEMENT * transferred


class Estimate:
    """The sizes that `cost` needs, for a model that has not been run. Dynamic axes get typical sizes."""

    def __init__(self, model: Model) -> None:
        self._shapes = infer_shapes(model, typical=True)

    def multiply_adds(self, nodes: Iterable[Node]) -> int:
        return sum(estimated_multiply_adds(node, self._shapes) for node in nodes)

    def share(self, nodes: Iterable[Node], model: Model) -> float:
        """Of all the model's multiply-adds."""
        heavy = {node for node in model.graph.walk() if node.kind in HEAVY}
        return self.multiply_adds(heavy.intersection(nodes)) / max(self.multiply_adds(heavy), 1)

    def most_multiply_adds(self, node: Node) -> int:
        """With room for a wrong guess, if inference lost some of the node's sizes."""
        is_known = all(None not in self._shapes.get(value, (None,)) for value in present(node.outputs))
        return self.multiply_adds([node]) * (1 if is_known else _GUESS_MARGIN)

    def elements(self, values: Iterable[Value | None]) -> int:
        return sum(math.prod(estimated_dims(value, self._shapes)) for value in values)
