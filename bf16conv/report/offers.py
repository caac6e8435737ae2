"""What to offer for each culprit: its flags, but only if they help."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from bf16conv.blame.culprits import Culprit
from bf16conv.report.data import ReportData
from bf16conv.report.numbers import how_far
from bf16conv.report.quoting import command_line
from bf16conv.search.summary import worst_batch_error

_HELPS = 0.9  # a fix must leave less than this share of the error before it
_LARGE_ENOUGH = math.sqrt(1 - _HELPS**2)  # of the error, for a node's own to do that: errors add in squares


class Offer(NamedTuple):
    culprit: Culprit
    flags: list[str]
    result: str


def offers(report: ReportData) -> Iterator[Offer]:
    """Each fix was tried on top of all those above it, so one that helps includes those that were not offered."""
    found = report.comparison
    if found.builds_up or report.verification.blames_the_runtime:
        yield from (Offer(culprit, [], "") for culprit in found.culprits)
        return
    left = worst_batch_error(found)
    offered: list[str] = []
    waiting: list[str] = []
    for culprit in found.culprits:
        flags = [command_line(["--keep-fp32", selector]) for selector in culprit.keep_fp32]
        after, own = culprit.rel_l2_after, [flag for flag in flags if flag not in offered]
        if not flags:
            yield Offer(culprit, [], "Keeping this node in float32 does not help.")
        elif offered and (not left or not own):
            yield Offer(culprit, [], "The flags above cover it.")
        elif after is None:
            is_promising = culprit.effect >= _LARGE_ENOUGH * left
            yield Offer(culprit, own, "This was not tried.") if is_promising else Offer(culprit, [], "")
        elif after < _HELPS * left:
            flags = list(dict.fromkeys([*waiting, *own]))
            start = "With the flags above too" if offered else "With that"
            undoing = ", but only because that undoes the conversion" * culprit.undoes_conversion
            change = f"{start}, the worst batch goes from {how_far(left)} to {how_far(after)}{undoing}."
            yield Offer(culprit, flags, change)
            left, offered, waiting = after, offered + flags, []
        else:
            waiting += own
            still = "leaves the outputs broken" if math.isinf(after) else "does not help"
            yield Offer(culprit, [], f"Keeping just this node in float32 {still}.")
