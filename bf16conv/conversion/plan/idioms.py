"""Recognises the groups of nodes that a rule can name as if they were one op."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from bf16conv.config.rules import IDIOMS_BY_OP
from bf16conv.conversion.plan.flow import Flow, Vertex
from bf16conv.ir.graph import Node, Value, present
from bf16conv.ir.ops import COPIERS, PRODUCTS, SPARSE_SEGMENT
from bf16conv.ir.origins import made_by, rearranged, scalar, source


@dataclass
class Idioms:
    names: dict[Node, tuple[str, ...]] = field(default_factory=dict)
    # For each node in a decomposed norm's statistics: the norm's idiom, and its square root node.
    statistics: dict[Node, tuple[str, Node]] = field(default_factory=dict)

    def add(self, name: str, nodes: Iterable[Node | None]) -> None:
        for node in nodes:
            if node and name not in self.of(node):
                self.names[node] = (*self.of(node), name)

    def of(self, node: Node) -> tuple[str, ...]:
        return self.names.get(node, ())

    def norms(self, order: Iterable[Node]) -> list[list[str]]:
        """The ids of each decomposed norm's statistics."""
        by_root: dict[Node, list[str]] = {}
        for node in order if self.statistics else ():
            if node in self.statistics:
                by_root.setdefault(self.statistics[node][1], []).append(node.id)
        return list(by_root.values())

    def normalises(self, node: Node) -> bool:
        return "Norm" in node.op.removeprefix("RandomNormal") or node in self.statistics


def find_idioms(flow: Flow) -> Idioms:
    idioms = Idioms()
    for node in flow.model.graph.walk():
        kind = node.kind
        if node.op in IDIOMS_BY_OP and flow.model.signature(node):
            idioms.add(IDIOMS_BY_OP[node.op], [node])
        if squared(node):
            idioms.add("Square", [node])
        if (kind == "Gather" or kind in SPARSE_SEGMENT) and (table := source(node.inputs[0])) and _is_table(table):
            idioms.add("Lookup", [node])
        if kind == "ReduceSum":
            _sparse_segment(flow, node, idioms)
        elif kind in {"Erf", "Tanh"}:
            idioms.add("GELU", _gelu(flow, node))
        elif kind == "Div":
            idioms.add("Softmax", _softmax(node))
        elif kind == "Sqrt" or (kind == "Pow" and scalar(node.inputs[1]) in {0.5, -0.5}):
            _norm(flow, node, idioms)
    idioms.add("Residual", _residual_sums(flow, idioms))
    return idioms


def _residual_sums(flow: Flow, idioms: Idioms) -> list[Node]:
    """The sums of computed tensors that lead straight to a LayerNorm or an RMSNorm, as in a transformer."""

    def adds(vertex: Vertex) -> bool:
        if vertex.kind not in {"Add", "Sum"} or idioms.normalises(vertex.node):
            return False
        return not any(value.constant for value in present(map(rearranged, vertex.inputs)))

    norms = (node for node, names in idioms.names.items() if "LayerNorm" in names or "RMSNorm" in names)
    read = (value for node in norms for value in present(node.inputs[:2]))
    stream = flow.upstream(read, lambda vertex: vertex.kind in COPIERS or adds(vertex))
    return [vertex.node for value in stream if (vertex := flow.maker.get(value)) and adds(vertex)]


def squared(node: Node | None) -> Value | None:
    """The value that a node squares, if it does."""
    if node is None or node.kind not in PRODUCTS:
        return None
    first = source(node.input(0))
    if node.kind == "Mul":
        return first if first is source(node.inputs[1]) else None
    return first if node.kind != "Pow" or scalar(node.inputs[1]) == 2 else None


def _is_table(value: Value) -> bool:
    return bool(value.constant and value.constant.is_large and value.is_real)


def _next(flow: Flow, node: Node, *kinds: str) -> Node | None:
    return next((reader for reader in flow.consumers(node.outputs[0]) if reader.kind in kinds), None)


def _other(node: Node, previous: Node) -> Value | None:
    """The operand of a binary node that does not come from `previous`."""
    return source(node.inputs[source(node.inputs[0]) is previous.outputs[0]])


def _sparse_segment(flow: Flow, total: Node, idioms: Idioms) -> None:
    """tf2onnx gathers the rows, appends a row of zeros, gathers them into a padded grid and sums that."""
    grid = made_by(total.inputs[0], "Gather")
    padded = grid and made_by(grid.inputs[1], "ScatterND") and made_by(grid.inputs[0], "Concat")
    if not padded:
        return
    divide = _next(flow, total, "Div")
    divisor = divide.inputs[1] if divide else None
    if reshaped := made_by(divisor, "Unsqueeze", "Reshape"):
        divisor = reshaped.inputs[0]
    root = made_by(divisor, "Sqrt")
    if not made_by(root.inputs[0] if root else divisor, "Cast"):
        divide = root = None
    reduction = "SqrtN" if root else "Mean" if divide else "Sum"
    idioms.add(f"SparseSegment{reduction}", [made_by(padded.inputs[0], "Gather"), padded, grid, total, divide])


def _softmax(divide: Node) -> list[Node | None]:
    exp, total = made_by(divide.inputs[0], "Exp"), made_by(divide.inputs[1], "ReduceSum")
    if not exp or not total or made_by(total.inputs[0], "Exp") is not exp:
        return []
    shift = made_by(exp.inputs[0], "Sub")
    peak = made_by(shift.inputs[1], "ReduceMax") if shift else None
    return [exp, total, divide, peak, shift if peak else None]


def _gelu(flow: Flow, gate: Node) -> list[Node]:
    """x * (1 + gate(a polynomial of x)) / 2, with the factors in any order."""
    end = _next(flow, gate, "Add")
    if not end or scalar(_other(end, gate)) != 1:
        return []
    x, halved = None, False
    while not (x and halved):
        product = _next(flow, end, "Mul")
        if not product:
            return []
        factor, end = _other(product, end), product
        if scalar(factor) == 0.5 and not halved:
            halved = True
        elif x:
            return []
        elif (half := made_by(factor, "Mul")) and not halved and 0.5 in (numbers := [*map(scalar, half.inputs)]):
            x, halved = source(half.inputs[numbers[0] == 0.5]), True
        else:
            x = factor
    members = [end]
    for node in members:
        for value in node.inputs:
            if source(value) is x or scalar(value) is not None:
                continue
            maker = made_by(value, "Add", "Mul", "Div", "Pow", gate.op)
            if not maker or len(members) > 12:
                return []
            if maker not in members:
                members.append(maker)
    return members


def _mean(value: Value | None) -> list[Node]:
    """The nodes that make a mean, the reduction first."""
    if direct := made_by(value, "ReduceMean", "GlobalAveragePool"):
        return [direct]
    scaling = made_by(value, "Div", "Mul")
    total = made_by(scaling.inputs[0], "ReduceSum") if scaling else None
    return [total, scaling] if total and scaling else []


def _norm(flow: Flow, root: Node, idioms: Idioms) -> None:
    """x / sqrt(mean(x²) + eps). It is a LayerNorm if x was centred first."""
    eps = made_by(root.inputs[0], "Add", "Max", "Clip")
    mean = next(filter(None, map(_mean, (eps or root).inputs)), [])
    square = made_by(mean[0].inputs[0], *PRODUCTS) if mean else None
    if not (x := squared(square)):
        return
    centre = made_by(x, "Sub")
    average = _mean(centre.inputs[1]) if centre else []
    members, end = [square, *mean, eps, root, *average, centre if average else None], root
    inverse = _next(flow, root, "Reciprocal", "Div")
    if inverse and (inverse.op == "Reciprocal" or scalar(inverse.inputs[0]) == 1):
        members.append(end := inverse)
    scale = _next(flow, end, "Div", "Mul")
    if not scale:
        return
    name = "LayerNorm" if average else "RMSNorm"
    members.append(end := scale)
    idioms.statistics |= {node: (name, root) for node in members if node}
    for op in ("Mul", "Add") if average else ("Mul",):
        if (affine := _next(flow, end, op)) and (operand := _other(affine, end)) and operand.constant:
            members.append(end := affine)
    idioms.add(name, members)
