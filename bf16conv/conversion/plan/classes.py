"""Gives each float32 vertex its class, from the schema, the target, the flags, the hazards and the rules."""

from collections.abc import Callable
from dataclasses import dataclass

from bf16conv.config.options import Options
from bf16conv.config.rules import Class
from bf16conv.conversion.plan.analysis import Analysis
from bf16conv.conversion.plan.flow import Vertex
from bf16conv.conversion.plan.legality import Switch
from bf16conv.conversion.plan.plan import Reason
from bf16conv.conversion.plan.policy import Policy
from bf16conv.ir.graph import FLOAT
from bf16conv.ir.ops import DEQUANTIZERS, HEAVY, INTEGER_HEAVY


@dataclass(slots=True)
class Classed:
    class_: Class
    reason: Reason
    switch: Switch | None = None  # set unless the class is fp32
    by_user: bool = False
    heavy: bool = False
    is_refused: bool = False  # the rules want it narrow, and the schema or the target does not allow that


# The opset at which to judge a vertex, from the vertex and what the rules make of it.
OpsetFor = Callable[[Vertex, Classed], int]


def classify(analysis: Analysis, policy: Policy, options: Options, opset_for: OpsetFor) -> dict[Vertex, Classed]:
    legality, vertices = analysis.legality, analysis.flow.vertices
    has_heavy = any(v.kind in HEAVY or v.kind in INTEGER_HEAVY or policy.is_heavy(v.node) for v in vertices)
    classes = {}
    for vertex in filter(_may_touch_float32, vertices):
        classed = by_policy(analysis, policy, vertex)
        classed.heavy = policy.is_heavy(vertex.node)
        if classed.class_ == "safe" and (classed.heavy or not has_heavy):
            classed.class_ = "bf16"  # no heavy op comes before it, so it would never be converted
        kept_by_user = classed.by_user and classed.class_ == "fp32"
        if vertex.kind == "Constant":  # its readers decide how it is stored
            classed.class_, classed.by_user = "fp32", kept_by_user
        elif isinstance(switch := legality.switch(vertex, opset_for(vertex, classed), forced=classed.by_user), Switch):
            classed.switch = None if classed.class_ == "fp32" else switch
        else:
            # If a hazard applies too, give that as the reason: unlike "not at this opset", it holds at any opset.
            is_hazard = classed.class_ == "fp32" and vertex in analysis.hazards.vertices
            reason, is_refused = classed.reason if is_hazard else switch, classed.class_ != "fp32"
            classed = Classed("fp32", reason, None, kept_by_user, classed.heavy, is_refused)
        classes[vertex] = classed
    for group in analysis.fused:
        quantizer = next(vertex.node for vertex in group if vertex.kind in DEQUANTIZERS)
        _give_one_type([classes[vertex] for vertex in group if vertex in classes], Reason.at("quantized", quantizer))
    return classes


def _give_one_type(members: list[Classed], reason: Reason) -> None:
    """All are converted, or else only those that the user forces."""
    kept = next((classed for classed in members if classed.class_ == "fp32"), None)
    for classed in members:
        if not kept:
            classed.class_ = "bf16"
        elif classed.class_ != "fp32" and not classed.by_user:
            classed.class_, classed.switch, classed.is_refused = "fp32", None, kept.is_refused
            classed.reason = kept.reason if kept.is_refused else reason


def _may_touch_float32(vertex: Vertex) -> bool:
    return any(value and (value.type is None or FLOAT in value.type) for value in (*vertex.inputs, *vertex.outputs))


def by_policy(analysis: Analysis, policy: Policy, vertex: Vertex) -> Classed:
    """The class that the flags, hazards and rules ask for, whether or not it is legal. The first that applies wins."""
    node = vertex.node
    if node in analysis.sealed:
        return Classed("fp32", Reason("unknown_body", analysis.sealed[node].op))
    if node in policy.kept:
        return Classed("fp32", Reason("kept"), by_user=True)
    if node in policy.forced:
        return Classed("bf16", Reason("forced"), by_user=True)
    placed = policy.users_rule(node)
    if hazard := analysis.hazards.vertices.get(vertex):
        # That 16 bits would merely gain nothing is a weaker reason than any rule's, such as a measured overflow.
        is_outranked = placed and placed.rule.class_ == "fp32" and hazard.code == "before_output"
        return Classed("fp32", Reason("rule", about=(placed.reason,)) if placed and is_outranked else hazard)
    if placed:
        return Classed(placed.rule.class_, Reason("rule", about=(placed.reason,)), by_user=True)
    if placed := policy.our_rule(node):
        return Classed(placed.rule.class_, Reason("rule", about=(placed.reason,)))
    return Classed("fp32", Reason("no_rule", node.op))
