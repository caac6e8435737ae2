"""How near the tensors that stay in float16 come to overflow, and what was done about those that came too near."""

from dataclasses import dataclass, replace

from bf16conv.conversion.build import Candidate, Range
from bf16conv.passes.rescale import scalings

_LISTED = 10


@dataclass(frozen=True, kw_only=True)
class Held:
    """A tensor that the converted model holds in 16 bits."""

    tensor: str
    node: str | None  # None for an input
    op: str | None
    largest: float  # as it is held, so after any scaling
    scaled_by: int  # what its node's weights were divided by


@dataclass(frozen=True, kw_only=True)
class Headroom:
    limit: float  # the format's largest value
    nearest: tuple[Held, ...]  # the few largest
    scaled: tuple[Held, ...]
    kept: tuple[Range, ...]  # that the measurement moved to float32
    never_at_risk: int  # tensors beyond the limit that were float32 anyway


def headroom(converted: Candidate) -> Headroom | None:
    """By the final plan: mending and tuning change it after the ranges are measured."""
    if converted.ranges is None:
        return None
    plan, limit = converted.plan, converted.options.format.largest
    rounded = {value.name for value in plan.rounded}
    scaled = {node: each for node, each in scalings(converted.analysis.model).items() if node in plan.narrow}
    by_result = {each.restored.name: (node, 2**each.exponent) for node, each in scaled.items()}
    # Where saved rules scaled a weight before the measurement, the small result was measured too.
    repeats = {value.name for node in scaled for value in node.outputs if value}
    held, others = [], []
    for each in (each for each in converted.ranges if each.tensor not in repeats):
        found = Held(tensor=each.tensor, node=each.node, op=each.op, largest=each.largest, scaled_by=1)
        if each.tensor in rounded:
            held.append(found)
        elif each.tensor in by_result:
            node, factor = by_result[each.tensor]
            held.append(replace(found, node=node.id, op=node.op, largest=each.largest / factor, scaled_by=factor))
        else:
            others.append(each)
    return Headroom(
        limit=limit,
        nearest=tuple(sorted(held, key=lambda each: -each.largest)[:_LISTED]),
        scaled=tuple(each for each in held if each.scaled_by > 1),
        kept=tuple(each for each in others if each.unfit),
        never_at_risk=sum(each.largest > limit and not each.unfit for each in others),
    )
