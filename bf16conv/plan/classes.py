"""Puts each float32 step in a class, by what wins over what."""

from collections.abc import Callable
from dataclasses import dataclass

from bf16conv.model.graph import FLOAT, Model, Node
from bf16conv.model.ops import CONTROL_FLOW, HEAVY, INTEGER_HEAVY
from bf16conv.plan.flow import Flow, Step
from bf16conv.plan.hazards import find_hazards
from bf16conv.plan.idioms import find_idioms
from bf16conv.plan.legality import Legality, Switch
from bf16conv.plan.options import Options
from bf16conv.plan.policy import Policy
from bf16conv.rulebook.rules import Class


class Analysis:
    """What is true of a model whatever the rules say. A search plans many times from one."""

    def __init__(self, model: Model) -> None:
        self.model = model
        self.flow = Flow(model)
        self.idioms = find_idioms(self.flow)
        self.hazards = find_hazards(self.flow, self.idioms)
        opaque = (node for node in model.graph.walk() if node.kind not in {*CONTROL_FLOW, "SequenceMap"})
        self.sealed: dict[Node, Node] = {n: owner for owner in opaque for b in owner.bodies.values() for n in b.walk()}


@dataclass(slots=True)
class Classed:
    class_: Class
    reason: str
    switch: Switch | None = None  # set unless the class is fp32
    by_user: bool = False
    heavy: bool = False


# The opset at which to judge a step, from the step and what the rules make of it.
OpsetFor = Callable[[Step, Classed], int]


def classify(analysis: Analysis, policy: Policy, options: Options, opset_for: OpsetFor) -> dict[Step, Classed]:
    legality = Legality(analysis.model, options.target)
    steps = analysis.flow.steps
    has_heavy = any(policy.is_heavy(step.node) or step.kind in HEAVY or step.kind in INTEGER_HEAVY for step in steps)
    classes = {}
    for step in steps:
        if not any(v and (v.type is None or FLOAT in v.type) for v in (*step.inputs, *step.outputs)):
            continue
        classed = _by_policy(analysis, policy, step)
        classed.heavy = policy.is_heavy(step.node)
        if classed.class_ == "safe" and (classed.heavy or not has_heavy):
            classed.class_ = "bf16"  # there is nothing for it to follow
        if step.kind == "Constant":
            classed.class_, classed.by_user = "fp32", classed.by_user and classed.class_ == "fp32"
        elif isinstance(switch := legality.switch(step, opset_for(step, classed)), Switch):
            classed.switch = None if classed.class_ == "fp32" else switch
        else:
            kept = classed.by_user and classed.class_ == "fp32"
            # A hazard says more than "it takes no bfloat16 at this opset", and would hold at any.
            reason = classed.reason if classed.class_ == "fp32" and step in analysis.hazards.steps else switch
            classed = Classed("fp32", reason, by_user=kept, heavy=classed.heavy)
        classes[step] = classed
    return classes


def _by_policy(analysis: Analysis, policy: Policy, step: Step) -> Classed:
    node = step.node
    if node in analysis.sealed:
        return Classed("fp32", f"inside the body of {analysis.sealed[node].op}")
    if node in policy.kept:
        return Classed("fp32", "--keep-fp32", by_user=True)
    if node in policy.forced:
        return Classed("bf16", "--force-bf16", by_user=True)
    if hazard := analysis.hazards.steps.get(step):
        return Classed("fp32", hazard)
    if placed := policy.users_rule(node):
        return Classed(placed.rule.class_, placed.reason, by_user=True)
    if placed := policy.our_rule(node):
        return Classed(placed.rule.class_, placed.reason)
    return Classed("fp32", f"no rule covers {node.op}")
