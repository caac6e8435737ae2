"""Operands whose low bits matter: sizes, coordinates, angles, ranked scores and quantized values."""

from bf16conv.model.graph import Node
from bf16conv.model.ops import CASTS, INTEGER_HEAVY, MOVERS
from bf16conv.plan.flow import made_by, rearranged, source
from bf16conv.plan.hazards.findings import Back, Hazards, at

_COMPARISONS = ("Equal", "Greater", "GreaterOrEqual", "IsInf", "Less", "LessOrEqual", "NonZero")

# op: the inputs, what they are to it, and how far back they stay exact
_USES: dict[str, tuple[tuple[int, ...], str, Back]] = {
    **dict.fromkeys(("Sin", "Cos", "Tan"), ((0,), "angle for", Back.THROUGH_HEAVY)),
    **dict.fromkeys(("Floor", "Ceil", "Round", "Mod"), ((0, 1), "count or position for", Back.TO_HEAVY)),
    **dict.fromkeys(("TopK", "ArgMax", "ArgMin", "Hardmax", "Unique"), ((0,), "scores ranked by", Back.TO_HEAVY)),
    **dict.fromkeys(("RoiAlign", "MaxRoiPool"), ((1,), "boxes for", Back.TO_HEAVY)),
    **dict.fromkeys(("Resize", "Upsample"), ((1, 2), "scales for", Back.TO_HEAVY)),
    **dict.fromkeys(_COMPARISONS, ((0, 1), "values compared by", Back.UNLEARNED)),
    "NonMaxSuppression": ((0, 1, 3, 4), "boxes and scores for", Back.TO_HEAVY),
    "GridSample": ((1,), "coordinates for", Back.THROUGH_HEAVY),
    "AffineGrid": ((0,), "coordinates for", Back.TO_HEAVY),
    "OneHot": ((0, 1), "positions for", Back.TO_HEAVY),
    "Range": ((0, 1, 2), "positions for", Back.TO_HEAVY),
    "BitCast": ((0,), "bits read by", Back.TO_HEAVY),
}
# These operands have type parameters of their own, so the op itself may still be bfloat16.
_SEPARATELY_TYPED = {"Resize", "Upsample", "GridSample", "OneHot"}


def find(hazards: Hazards) -> None:
    for step in hazards.flow.steps:
        node, use = step.node, _USES.get(step.kind)
        if step.kind in CASTS and step.operands() and (made := step.outputs[0]) and made.type and not made.is_real:
            back = Back.UNLEARNED if made.type == "tensor(bool)" else Back.TO_HEAVY
            use = ((0,), "count or position for", back)
        elif step.kind == "MaxPool" and node.output(1):  # its indices are an ArgMax
            use = _USES["ArgMax"]
        elif step.kind in _COMPARISONS and _finds_peaks(node):
            use = ((0, 1), "scores ranked by", Back.TO_HEAVY)
        elif _is_quantized(node) and not step.port:
            use = (tuple(range(len(step.inputs))), "quantized by", Back.UNLEARNED)
        if node.inserted and step.kind not in CASTS:
            hazards.pin(step, "a clamp that an earlier conversion added")
        elif use:
            indices, role, back = use
            reason = f"{role} {at(node)}"
            if step.kind not in _SEPARATELY_TYPED:
                hazards.pin(step, reason)
            hazards.keep_exact(map(node.input, indices), reason, back)
    _quantized_regions(hazards)


def _finds_peaks(comparison: Node) -> bool:
    """x == max(x), which is how a heat map's detector suppresses what is no maximum."""
    peaks = (made_by(rearranged(value), "MaxPool", "ReduceMax", "ReduceMin") for value in comparison.inputs)
    return any(peak and source(peak.inputs[0]) in map(source, comparison.inputs) for peak in peaks)


def _is_quantized(node: Node) -> bool:
    return node.kind in INTEGER_HEAVY or "uantize" in node.op or node.op.startswith("QLinear")


def _quantized_regions(hazards: Hazards) -> None:
    """Runtimes fuse DequantizeLinear, op, QuantizeLinear into one integer kernel; a Cast in between stops that."""
    flow = hazards.flow
    for step in flow.steps:
        if step.node.op == "QuantizeLinear":
            hazards.keep_exact(step.inputs[:1], f"quantized by {at(step.node)}", Back.TO_HEAVY)
    origin = {
        v: s.node for s in flow.steps if s.node.op in {"DequantizeLinear", "DynamicQuantizeLinear"} for v in s.results()
    }
    for step in flow.steps:
        quantizer = next((origin[value] for value in step.operands() if value in origin), None)
        if quantizer:
            hazards.pin(step, f"quantized by {at(quantizer)}")
            scales = quantizer.op == "DynamicQuantizeLinear" and step.kind == "Mul"
            if step.kind in MOVERS or scales:
                origin |= dict.fromkeys(step.results(), quantizer)
