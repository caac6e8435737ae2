"""Cancellation: subtracting nearly equal numbers leaves only their low bits, which are the ones that rounding loses.

It happens in E[xy] - E[x]E[y], as in a variance or SSIM, and in |a|² + |b|² - 2ab, as in a squared distance. Exporters
write those in many ways, so no fixed pattern is matched. Instead, each value gets a list of terms: the products of
which it is a weighted sum. Where an Add or a Sub combines two such lists, their terms are checked in pairs.

This module also keeps x - mean(x), exp(x) - 1 and the statistics of a decomposed norm in float32.
"""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from bf16conv.conversion.plan.flow import Vertex
from bf16conv.conversion.plan.hazards.context import Context, Pin
from bf16conv.conversion.plan.idioms import squared
from bf16conv.conversion.plan.plan import Reason
from bf16conv.ir.graph import Node, Value, present
from bf16conv.ir.ops import (
    AVERAGES,
    BILINEAR,
    COPIERS,
    HEAVY,
    KEEPING_SIZE,
    PICKERS,
    SCALINGS,
    SUMS,
    Reach,
)
from bf16conv.ir.origins import filled_with, made_by, rearranged, scalar, source

# Limits that keep the analysis linear in the graph's size: the most terms that a value holds, and the most computing
# vertices through which a term is followed.
_MOST_TERMS, _FURTHEST = 8, 10


@dataclass(frozen=True)
class _Term:
    """A product that contributes to a value, such as the x * x in mean(x * x)."""

    factors: tuple[Value, ...]  # traced back through reshapes and constant factors
    sign: int = 1  # with which it enters the value; 0 if a weight makes that unknown
    summed: bool = False  # over an axis or a window
    heavy: tuple[Vertex, ...] = ()  # the heavy vertices that compute or sum it
    age: int = 0

    @property
    def is_energy(self) -> bool:
        """Whether it is a sum of squares, such as |a|²."""
        return self.summed and len(set(self.factors)) == 1


def find(context: Context) -> Iterator[Pin]:
    flow, terms = context.flow, dict[Value, list[_Term]]()
    exps = (value for vertex in flow.of_kind("Exp") for value in vertex.results())
    exponentials = flow.downstream(exps, lambda vertex, _: vertex.kind in KEEPING_SIZE)
    for vertex in flow.vertices:
        node, operands = vertex.node, vertex.operands()
        if node in context.idioms.statistics:
            name, root = context.idioms.statistics[node]
            yield Pin(Reason("norm_statistics", node=root.id, about=(name,)), [vertex])
        elif mean := _own_mean(vertex):
            yield Pin(Reason.at("cancellation", node), [vertex, flow.maker[mean]])
        elif any(value in exponentials for value in operands) and subtracts(node) and any(map(is_one, operands)):
            yield Pin(Reason.at("cancellation", node), [vertex], operands, Reach.TO_HEAVY)
        sides = list(_sides(context, vertex, terms))
        if len(sides) > 1 and (vertex.kind in SUMS or vertex.kind == "Gemm"):
            pairs = (pair for two in itertools.permutations(sides[:4], 2) for pair in itertools.product(*two))
            for kept in ([vertex, *heavy] for pair in pairs if (heavy := _cancelling(context, *pair)) is not None):
                yield Pin(
                    Reason.at("cancellation", node), kept, [x for v in kept for x in v.operands()], Reach.TO_HEAVY
                )
        if sides:
            young = sorted((term for side in sides for term in side if term.age < _FURTHEST), key=lambda term: term.age)
            older = [replace(term, age=term.age + (vertex.kind not in COPIERS)) for term in young[:_MOST_TERMS]]
            terms |= dict.fromkeys(vertex.results(), older)


def subtracts(node: Node) -> bool:
    """Whether it is a Sub, or a sum in which an operand is negated, negative or multiplied by a negative number."""
    products = filter(None, (made_by(value, "Mul") for value in node.inputs))
    factors = [*node.inputs, *(value for product in products for value in product.inputs)]
    return node.kind == "Sub" or (node.kind in SUMS and any(made_by(x, "Neg") or (scalar(x) or 0) < 0 for x in factors))


def is_one(value: Value) -> bool:
    """Whether it is a constant of 1 or -1, give or take a small epsilon."""
    return abs(abs(filled_with(value) or 0) - 1) < 0.01


def _own_mean(vertex: Vertex) -> Value | None:
    """If the vertex computes x - mean(x), the value mean(x)."""
    mean = made_by(vertex.inputs[1], "ReduceMean") if vertex.kind == "Sub" else None
    return mean.outputs[0] if mean and source(mean.inputs[0]) is source(vertex.inputs[0]) else None


def _multiplies_data(context: Context, vertex: Vertex) -> bool:
    """Whether it is a square, or a product of two values that both depend on the inputs. Only those can cancel."""
    if vertex.kind == "Mul" or vertex.kind in BILINEAR:
        operands = vertex.inputs[:2]
        return all(value in context.data for value in operands) or squared(vertex.node) is not None
    return vertex.kind == "ReduceSumSquare" or squared(vertex.node) is not None


def _sides(context: Context, vertex: Vertex, terms: dict[Value, list[_Term]]) -> Iterator[list[_Term]]:
    """The terms of the vertex's result, as one list for each operand that contributes any."""
    node, kind, operands = vertex.node, vertex.kind, vertex.operands()

    def passed_on(value: Value, sign: int = 1, **changes: object) -> Iterator[list[_Term]]:
        if value in terms:
            yield [replace(term, sign=term.sign * sign, **changes) for term in terms[value]]  # type: ignore[arg-type]

    if not operands:
        return
    if kind in BILINEAR:
        both = _multiplies_data(context, vertex)
        made = [_Term(_roots(operands[:2]), int(np.sign(node.get("alpha", 1))) if both else 0, True, (vertex,))]
        for term in () if both else (term for value in operands[:2] for term in terms.get(value, ())):
            made.append(replace(term, summed=True, heavy=(*term.heavy, vertex)))  # a constant filter or matrix sums it
        yield made
        for bias in operands[2:3]:
            yield from passed_on(bias, int(np.sign(node.get("beta", 1))))
    elif kind == "ReduceSumSquare":
        yield [_Term(_roots(operands), summed=True)]
    elif norm := made_by(rearranged(squared(node)), "ReduceL2"):
        yield [_Term(_roots(present(norm.inputs[:1])), summed=True)]
    elif _multiplies_data(context, vertex):
        yield [_Term(_roots(present([squared(node)]) or operands))]
    elif kind in AVERAGES:
        yield from passed_on(operands[0], summed=True)
    elif kind in SCALINGS:
        negative = any((scalar(value) or 0) < 0 for value in operands)
        for value in operands[: 1 if kind == "Div" else 2]:
            yield from passed_on(value, -1 if negative else 1)
    elif kind in SUMS or kind in COPIERS or kind in PICKERS:
        for index, value in enumerate(operands):
            yield from passed_on(value, -1 if kind == "Neg" or (kind == "Sub" and index) else 1)


def _roots(values: list[Value]) -> tuple[Value, ...]:
    return tuple(present(map(_unscaled, values)))


def _unscaled(value: Value) -> Value | None:
    """The value without its reshapes and its constant factor: x for Transpose(-2 * x)."""
    origin = rearranged(value)
    scaling = made_by(origin, "Mul", "Div", "Neg")
    variables = [operand for operand in scaling.inputs if scalar(operand) is None] if scaling else []
    return rearranged(variables[0]) if len(variables) == 1 else origin


def _cancelling(context: Context, first: _Term, second: _Term) -> list[Vertex] | None:
    """If `first` is a sum of products that `second` nearly cancels, the heavy vertices involved. Otherwise None."""
    # |a|² with ab. The minus sign may be hidden in a factor of a MatMul, so the two are taken to cancel unless they
    # have the same sign and the second comes from light ops alone.
    if first.is_energy and second.summed and first.factors[0] in second.factors:
        # As where a norm subtracts the mean of the same values.
        itself = second.is_energy and first.heavy == second.heavy
        light_and_alike = not second.heavy and first.sign == second.sign
        return None if itself or light_and_alike else [*first.heavy, *second.heavy]
    # E[xy] with E[x]E[y].
    if first.summed and first.sign * second.sign < 0:
        ways = [_way_back(context, factor, first.factors) for factor in second.factors]
        if all(way is not None for way in ways):
            return [*first.heavy, *second.heavy, *(vertex for way in ways for vertex in way or ())]
    return None


def _way_back(context: Context, value: Value, goals: tuple[Value, ...]) -> list[Vertex] | None:
    """If the value is an average of one of the goals, the heavy vertices between the two. Otherwise None."""
    pending: list[tuple[Value | None, bool, list[Vertex]]] = [(value, False, [])]
    for current, averaged, heavy in itertools.islice(pending, 4 * _FURTHEST):
        if averaged and current and (source(current) in goals or _unscaled(current) in goals):
            return heavy
        if not current or not (vertex := context.flow.maker.get(current)):
            continue
        is_heavy = vertex.kind in HEAVY
        if is_heavy or vertex.kind in AVERAGES or vertex.kind in COPIERS or vertex.kind in SCALINGS:
            sums = averaged or is_heavy or vertex.kind in AVERAGES
            pending += ((operand, sums, [*heavy, vertex] if is_heavy else heavy) for operand in vertex.operands()[:8])
    return None
