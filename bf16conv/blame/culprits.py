"""Names the nodes that cost the outputs their accuracy, why, and what fixes each."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from bf16conv.backends.interface import Emulation, Feed, Outputs
from bf16conv.blame.effects import Prober, Suspect
from bf16conv.blame.layers import Layers
from bf16conv.blame.local import Local, survey
from bf16conv.blame.rounding import Rounding, find_roundings
from bf16conv.blame.smaller import FEW_NODES, smaller
from bf16conv.ir.graph import Node
from bf16conv.ir.ops import CASTS, MOVERS
from bf16conv.ir.selectors import selector_for
from bf16conv.metrics.rows import Lists

_LISTED = 10
_GROUPS, _CONFIRMED = 8, 5  # of a larger model's nodes
_MAGNIFIED_RUNS = 24
_MOSTLY, _ALIKE = 0.8, 0.6  # as shares of an error
_AMPLIFIED = 0.02  # over ten times the error that rounding to bfloat16 makes


@dataclass(frozen=True, kw_only=True)
class Culprit:
    """`effect` is the outputs' relative L2 error when this node's rounding is the only one; see docs/report.md."""

    node: str
    op: str
    effect: float
    local_rel_l2: float
    cause: str
    detail: str
    keep_fp32: tuple[str, ...]
    rel_l2_after: float | None = None  # of the plan with its fix and those before it; None if that was not run
    undoes_conversion: bool = False  # with the fixes before it, it leaves none of the work in 16 bits


class Blame(NamedTuple):
    local: dict[Node, float]  # each node's own error
    culprits: Sequence[Culprit] = ()  # the worst first
    spread_over: int = 0  # this many nodes, if none of them stands out


def own_errors(traced: Layers, feed: Feed) -> Blame:
    """With no search for culprits."""
    errors = survey(traced.original, find_roundings(traced.pairs, traced.converted), [feed]).errors
    return Blame({node: local.own for node, local in errors.items()})


def blame(traced: Layers, whole: Feed, outputs: list[str], error: float, first_non_finite: Node | None) -> Blame:
    """Finds the culprits on the worst batch, whose `error` is given.

    `first_non_finite` is given if it broke an output. In a large model, a part of the batch finds the suspects, and
    only those that are listed run on the whole of it.
    """
    original, scales = traced.original, dict.fromkeys(outputs, 1.0)
    roundings = find_roundings(traced.pairs, traced.converted)

    def run_both(feed: Feed) -> tuple[Outputs, Outputs]:
        expected, actual = (each.finish(each.start(feed)) for each in (original, traced.converted))
        return Lists(original.model, outputs).add(expected, actual)[:2]

    prober = Prober(original, [whole], scales)
    part = smaller(whole, run_both, outputs, error) if len(roundings) > FEW_NODES else whole
    for feed in [part, whole]:
        errors = survey(original, roundings, [feed]).errors
        own = {node: local.own for node, local in errors.items()}
        suspects = {
            Suspect({node: roundings[node].override(roundings[node].own)}, max(local.own, local.amplified)): node
            for node, local in errors.items()
            if local.own
        }
        listed, explained = list(suspects), 1.0
        if len(suspects) > FEW_NODES:
            listed, explained = _shortlist(listed, prober if feed is whole else Prober(original, [feed], scales))
            if not explained and math.isfinite(error):
                return Blame(own, spread_over=len(suspects))
        prober.measure(listed, len(listed))
        effects = {suspects[suspect]: suspect.effect for suspect in listed if suspect.effect}
        # If they explain much less of the whole than of the part, the other samples have faults of their own.
        if feed is whole or math.hypot(*effects.values()) >= _MOSTLY * explained * error:
            break
    if breaker := math.inf not in effects.values() and first_non_finite:  # no one node does it alone
        effects[breaker] = math.inf
    consumers = defaultdict(list)
    for rounding in roundings.values():
        for value in rounding.values(rounding.inherited.inputs):
            consumers[value.producer].append(rounding)
    causes, fixes = {}, {}
    for node in sorted(effects, key=lambda node: -effects[node]):
        causes[node] = _cause(original, roundings.get(node), errors.get(node, Local()), broke=node is breaker)
        # A consumer that stays narrow would round the exact output again.
        at_output = causes[node][0] in {"output rounding", "cancellation", "overflow"}
        fixes[node] = [node, *(_rounding_again(node, consumers) if at_output else ())]
    op_names = {name for node in original.model.graph.walk() for name in (node.op, *node.origin_ops)}
    culprits = [
        Culprit(
            node=node.id,
            op=node.op,
            effect=effects[node],
            local_rel_l2=errors.get(node, Local()).own,
            cause=causes[node][0],
            detail=causes[node][1],
            keep_fp32=tuple(selector_for(kept.id, op_names) for kept in fixes[node]),
        )
        for node in list(fixes)[:_LISTED]
    ]
    return Blame(own, culprits)


def _shortlist(suspects: list[Suspect], prober: Prober) -> tuple[list[Suspect], float]:
    """The worst few of many, and the share of the error that they explain. That is 0 if none stands out."""
    standing_out = prober.standing_out(suspects, _GROUPS)
    total = prober.total
    # The same fault in every layer makes all the groups alike. Its local error still gives it away.
    if magnified := [suspect for suspect in suspects if suspect.prior > _AMPLIFIED]:
        (together,) = prober.run([{node: o for suspect in magnified for node, o in suspect.overrides.items()}])
        if together > _MOSTLY * total:
            prober.measure(magnified, _MAGNIFIED_RUNS)
            standing_out += magnified
    ranked = sorted(suspects, key=lambda suspect: -suspect.effect)
    alike = [suspect for suspect in ranked[_CONFIRMED:_LISTED] if suspect.effect > _ALIKE * ranked[0].effect]
    listed = [*ranked[:_CONFIRMED], *alike]
    return listed, min(math.hypot(*(suspect.effect for suspect in listed)) / total, 1.0) if standing_out else 0.0


def _rounding_again(node: Node, consumers: dict[Node | None, list[Rounding]]) -> list[Node]:
    found = [node]
    for current in found:
        if (current is node or current.kind in MOVERS | CASTS) and len(found) < 8:
            found += [r.node for r in consumers.get(current, ()) if r.outputs and r.node not in found]
    return found[1:8]


def _cause(original: Emulation, rounding: Rounding | None, local: Local, *, broke: bool) -> tuple[str, str]:
    """`broke`: the node made the first NaN or Inf, although its rounding alone makes none."""
    for index in sorted(rounding.weights.inputs) if rounding else ():
        if rounding and not rounding.arrivals[index].through and (value := rounding.node.inputs[index]):
            return "changed constant", f"{value.name!r} is still float32, but holds other values than the original"
    if rounding and math.isinf(local.weights):
        for index in rounding.weights.inputs:
            value = rounding.node.inputs[index]
            exact = original.constant(value) if value and value.constant else None
            if (
                value
                and exact is not None
                and (lost := np.isfinite(exact) & ~np.isfinite(rounding.arrived(index, exact))).any()
            ):
                number = float(exact[lost].flat[0])
                role = "the mask constant" if number < -1e30 else "the constant"
                return "overflow", f"{role} {value.name!r} holds {number:.3g}, which rounds to infinity"
    if math.isinf(local.inputs) and rounding:
        names = ", ".join(repr(value.name) for value in rounding.values(rounding.inputs.inputs))
        return "overflow", f"rounding its input {names} makes a NaN or Inf: it is beyond the type's range"
    if math.isinf(local.own) or broke:
        return "overflow", "it makes a NaN or Inf where float32 has a number"
    if local.amplifier and local.amplified > max(_AMPLIFIED, local.own):
        growth = "a NaN or Inf" if math.isinf(local.amplified) else f"an error of {local.amplified:.1%}"
        return "cancellation", f"{local.amplifier.op} at {local.amplifier.id} turns its rounding into {growth}"
    if local.inputs > max(_AMPLIFIED, local.weights):
        return "cancellation", f"it turns the rounding of its inputs into an error of {local.inputs:.1%}"
    inside = "output rounding" if not rounding or rounding.arithmetic.is_plain else "16-bit arithmetic"
    causes = {"weight rounding": local.weights, "input rounding": local.inputs, inside: local.outputs}
    cause = max(causes, key=causes.__getitem__)
    return cause, f"it changes the node's own result by {causes[cause]:.2%}"
