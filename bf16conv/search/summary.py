"""A conversion together with what running it has shown, and what a search did to it."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

from bf16conv.conversion.build import Candidate
from bf16conv.conversion.summary import MultiplyAdds
from bf16conv.search.moves import Move
from bf16conv.search.search import Search, Trial
from bf16conv.support.diagnostics import Diagnostic
from bf16conv.verify.comparison import Comparison
from bf16conv.verify.verification import Verification


@dataclass(frozen=True, kw_only=True)
class Moved:
    what: str
    nodes: tuple[str, ...]
    effect: float | None  # None if it was never probed
    gain: float | None  # likewise; its share of the error that all the moves removed
    share: float  # of the work


@dataclass(frozen=True, kw_only=True)
class CurvePoint:
    share: float
    error: float
    chosen: bool


@dataclass(frozen=True, kw_only=True)
class TuningSummary:
    outcome: Diagnostic  # a failure if the tolerance was not met
    metric: str
    tolerance: float | None
    margin: float
    search_error: float
    curve: tuple[CurvePoint, ...]
    error_before: float | None = None  # of the first plan, on all the batches
    trials: int = 0
    was_cut_short: bool = False
    held_out_error: float | None = None
    held_out_batches: int = 0
    held_out_used: bool = False
    moved: tuple[Moved, ...] = ()
    warnings: tuple[Diagnostic, ...] = ()  # and notes on its speed

    @property
    def met(self) -> bool:
        return self.outcome.severity != "fail"


@dataclass(frozen=True)
class Attempt:
    candidate: Candidate
    verification: Verification  # of `candidate`, on all the batches and with the user's gate
    tuning: TuningSummary | None = None
    work: MultiplyAdds | None = None  # if it was counted


Verify = Callable[[Candidate], Attempt]  # writes a draft and verifies that, or verifies in memory


def worst_batch_error(found: Comparison) -> float:
    """Culprits and their fixes are measured there, so the error of all the batches or steps is no match for them."""
    return math.inf if found.crash else max((output.worst_rel_l2 or 0 for output in found.outputs), default=0)


def list_moved(search: Search, chosen: Trial, shares: Mapping[Move, float]) -> tuple[Moved, ...]:
    """The worst first."""
    moves = sorted((move for move in search.moves if move in chosen.moves), key=lambda move: -move.suspect.effect)
    squares = {move: min(move.suspect.effect, 1e6) ** 2 for move in moves}  # as independent errors add
    total = sum(squares.values()) or 1
    return tuple(
        Moved(
            what=m.what,
            nodes=tuple(node.id for node in m.nodes),
            effect=m.suspect.effect if m.suspect.probed else None,
            gain=squares[m] / total if m.suspect.probed else None,
            share=shares[m],
        )
        for m in moves
    )


def trace_curve(search: Search, chosen: Trial, shares: Mapping[Move, float]) -> Iterator[CurvePoint]:
    """The plans that no cheaper one beats, and the chosen one."""
    lowest, whole = None, math.fsum(shares.values()) or 1

    def lost(trial: Trial) -> float:
        return math.fsum(shares[move] for move in trial.moves)

    for trial in sorted(search.trials.values(), key=lambda trial: (lost(trial), trial.cost)):
        if lowest is None or trial.score.excess < lowest or trial is chosen:
            lowest = min(trial.score.excess, math.inf if lowest is None else lowest)
            yield CurvePoint(share=max(whole - lost(trial), 0), error=trial.score.error, chosen=trial is chosen)
