"""Facts about data flow that keep values in float32, found with no data at hand."""

import logging

from bf16conv.numerics import Format
from bf16conv.plan.flow import Flow
from bf16conv.plan.hazards import cancellation, counts, exact_uses, masks, totals
from bf16conv.plan.hazards.record import Hazards
from bf16conv.plan.idioms import Idioms

__all__ = ["Hazards", "find_hazards"]
_log = logging.getLogger(__name__)


def find_hazards(flow: Flow, idioms: Idioms, format: Format) -> Hazards:
    hazards = Hazards(flow, idioms, format)
    for analysis in (exact_uses, cancellation, totals, counts, masks):  # the first to reach a vertex names the reason
        before = len(hazards.vertices)
        analysis.find(hazards)
        _log.info("hazards, %s: %d pinned", analysis.__name__.rpartition(".")[2], len(hazards.vertices) - before)
    return hazards
