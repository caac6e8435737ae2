"""Hazards: places where the graph alone, with no data, shows that 16 bits would do damage.

Each module here finds one kind, and docs/numerics.md describes them for users. The comments use these words:

- vertex: a node, or a place where a value enters or leaves the body of an If, Loop or Scan.
- pin: a hazard's request to keep some vertices in float32, or to leave some values unrounded.
- heavy op: one whose time goes into multiply-adds, such as MatMul, Conv, LSTM or Attention. All others are light.
- learned value: one that is computed from the result of a heavy op.
- data: a value that depends on the values of the model's inputs, and not only on their shapes or on constants.
"""

import logging
from collections.abc import Callable, Iterable, Mapping, Set
from functools import cache
from typing import NamedTuple

from bf16conv.conversion.plan.flow import Vertex
from bf16conv.conversion.plan.hazards import (
    cancellation,
    counts,
    exact_uses,
    lengths,
    levels,
    long_sums,
    magnifiers,
    masks,
    quantized,
    ranges,
    slivers,
    stored_means,
    tails,
    totals,
)
from bf16conv.conversion.plan.hazards.context import Context, Pin, resolve
from bf16conv.conversion.plan.plan import Reason
from bf16conv.ir.graph import Value

__all__ = ["Context", "Hazards", "find_hazards"]
_log = logging.getLogger(__name__)


class Hazard(NamedTuple):
    find: Callable[..., Iterable[Pin]]  # takes the context, and then the result of each analysis in `needs`
    needs: tuple[Callable[[Context], object], ...] = ()
    solved_by_folding: bool = False


# The hazards are independent of each other. Where several pin one vertex, the first in this order gives the reason.
HAZARDS = (
    Hazard(exact_uses.find),
    Hazard(quantized.find),
    Hazard(cancellation.find),
    Hazard(totals.find),
    Hazard(counts.find),
    Hazard(masks.find, needs=(masks.analyse,)),
    Hazard(lengths.find),
    Hazard(ranges.find, needs=(masks.analyse,)),
    Hazard(long_sums.find),
    Hazard(magnifiers.find),
    Hazard(slivers.find),
    Hazard(stored_means.find, solved_by_folding=True),
    Hazard(levels.find, needs=(masks.analyse,), solved_by_folding=True),
    Hazard(tails.find, solved_by_folding=True),
)


class Hazards(NamedTuple):
    vertices: Mapping[Vertex, Reason]  # stay float32, and why
    exact: Set[Value]  # are neither stored in 16 bits nor made 16-bit inputs or outputs
    solved_by_folding: Set[Vertex]  # may still be folded into a weight, since that removes their hazard
    huge: Set[Value]  # these four are described in `masks.Masks`
    masked: Set[Value]
    masks: Set[Value]
    marking: Set[Value]


def find_hazards(context: Context, hazards: Iterable[Hazard] = HAZARDS) -> Hazards:
    result = cache(lambda analysis: analysis(context))
    vertices, exact, firm = dict[Vertex, Reason](), set[Value](), set[Vertex]()
    for hazard in hazards:
        pinned, unrounded = resolve(context, hazard.find(context, *map(result, hazard.needs)))
        _log.info("hazards, %s: %d pinned", hazard.find.__module__.rpartition(".")[2], len(pinned))
        vertices = pinned | vertices
        exact |= unrounded
        firm.update(() if hazard.solved_by_folding else pinned)
    found = result(masks.analyse)
    return Hazards(vertices, exact, vertices.keys() - firm, found.huge, found.masked, found.inputs, found.marking)
