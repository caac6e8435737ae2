"""The `tuning` table of a report."""

import math
from typing import Any

from bf16conv.execute.batches import Batch
from bf16conv.tuning.objective import Objective, Result
from bf16conv.tuning.search import Search, Trial


def unsearched(objective: Objective, result: Result, share: float | None) -> dict[str, Any]:
    return {
        "outcome": "The rules alone meet the tolerance, so nothing was searched.",
        "metric": objective.metric,
        "tolerance": objective.tolerance,
        "trials": 0,
        "search_error": result.error,
        "held_out_error": None,
        "held_out_batches": 0,
        "held_out_used": False,
        "moved": [],
        "curve": [{"bf16_share": 1.0 if share is None else share, "error": result.error}],
    }


def findings(search: Search, chosen: Trial | None, unseen: list[Batch], *, interrupted: bool) -> dict[str, Any]:
    if chosen is None:
        return {}
    in_work = any(move.work for move in search.moves)
    amount = {move: move.work if in_work else move.weights for move in search.moves}
    total = sum(amount.values()) or 1
    curve: list[dict[str, float]] = []
    lowest = math.inf
    for trial in sorted(
        search.trials.values(), key=lambda trial: (sum(map(amount.__getitem__, trial.moves)), trial.cost)
    ):
        if not curve or trial.result.excess < lowest:  # the plans that no cheaper one beats
            lowest = trial.result.excess
            curve.append(
                {"bf16_share": 1 - sum(map(amount.__getitem__, trial.moves)) / total, "error": trial.result.error}
            )
    moved = sorted((move for move in search.moves if move in chosen.moves), key=lambda move: -move.suspect.effect)
    held_out = search.held_out.get(chosen.moves) if interrupted or not unseen else search.on_unseen(chosen.moves)
    return {
        "trials": len(search.trials),
        "search_error": chosen.result.error,
        "held_out_error": held_out and held_out.error,
        "held_out_batches": len(unseen) if held_out else 0,
        "held_out_used": search.held_out_used,
        "moved": [
            {
                "what": m.what,
                "nodes": [node.id for node in m.nodes],
                "effect": m.suspect.effect,
                "share": amount[m] / total,
            }
            for m in moved
        ],
        "curve": curve,
    }
