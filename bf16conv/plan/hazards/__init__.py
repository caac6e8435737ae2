"""Facts about data flow that keep values in float32, found with no data at hand."""

from bf16conv.plan.flow import Flow
from bf16conv.plan.hazards import cancellation, counts, exact_uses, masks, totals
from bf16conv.plan.hazards.findings import Hazards
from bf16conv.plan.idioms import Idioms

__all__ = ["Hazards", "find_hazards"]


def find_hazards(flow: Flow, idioms: Idioms) -> Hazards:
    hazards = Hazards(flow, idioms)
    for analysis in (exact_uses, cancellation, totals, counts, masks):  # the first to reach a step names the reason
        analysis.find(hazards)
    return hazards
