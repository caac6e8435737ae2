"""A plan as programs and `bf16conv explain` see it."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from bf16conv.conversion.build import Candidate
from bf16conv.conversion.plan.plan import Reason
from bf16conv.report.reasons import reason_text
from bf16conv.support.diagnostics import FrozenDict


@dataclass(frozen=True, kw_only=True, slots=True)
class Decision:
    """One node's precision, and why. That is the format's name, "float32", or "other" if it touches neither."""

    id: str
    op: str
    precision: str
    reason: str
    idioms: tuple[str, ...]
    reason_code: str = ""


@dataclass(frozen=True, kw_only=True)
class Plan:
    """Every node's precision, by id, and the opset of the converted model."""

    nodes: Mapping[str, Decision] = field(repr=False)
    opset: int


def public_plan(converted: Candidate) -> Plan:
    """A node that was folded away has its host's precision."""

    def decision(name: str, op: str, precision: str, reason: Reason, idioms: tuple[str, ...]) -> Decision:
        return Decision(
            id=name, op=op, precision=precision, reason=reason_text(reason), idioms=idioms, reason_code=reason.code
        )

    decisions = {}
    for node, (precision, reason) in converted.plan.rulings.items():
        decisions[node.id] = decision(node.id, node.op, precision, reason, converted.analysis.idioms.of(node))
        for name, op in node.folded:
            decisions.setdefault(name, decision(name, op, precision, Reason.at("folded", node), ()))
    return Plan(nodes=FrozenDict(decisions), opset=converted.model.opset)
