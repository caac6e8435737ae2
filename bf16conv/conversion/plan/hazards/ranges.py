"""What could overflow or underflow float16: large or tiny constants, long sums, sums of squares, and exponentials.

This is what the graph alone shows. `tuning/ranges.py` measures the rest on data.
"""

from collections.abc import Iterable, Iterator
from math import prod

from bf16conv.conversion.plan.flow import Vertex
from bf16conv.conversion.plan.hazards.context import Context, Pin
from bf16conv.conversion.plan.hazards.masks import Masks
from bf16conv.conversion.plan.idioms import squared
from bf16conv.conversion.plan.plan import Reason
from bf16conv.ir.contents import extremes
from bf16conv.ir.graph import FLOAT, Value
from bf16conv.ir.ops import AVERAGES, COPIERS, HEAVY, KEEPING_SIZE, PRODUCTS, SCALINGS, TOTALS, Reach
from bf16conv.ir.origins import constant_of, made_by, rearranged
from bf16conv.ir.shapes import infer_shapes

_LONG = 1024  # terms; a sum of so many overflows float16 if their mean is 64


def find(context: Context, masks: Masks) -> Iterator[Pin]:
    if context.format.has_full_range:
        return
    flow, name = context.flow, context.format.name
    for value in flow.model.values():
        if value.type == FLOAT and (weight := constant_of(value)):
            yield from _constant(context, masks, value, *extremes(weight))
    for vertex in flow.vertices:
        if vertex.node.unscales:
            yield Pin(Reason("undoes_scaling"), [vertex])
        elif vertex.kind == "Exp" and not _is_at_most_zero(vertex.inputs[0]):
            yield from _pin_while_extreme(context, masks, vertex.results(), Reason.at("exponential", vertex.node, name))
        elif vertex.kind == "ReduceSumSquare" or (vertex.kind in AVERAGES and _is_a_square(vertex.inputs[0])):
            reason = Reason.at("sum_of_squares", vertex.node, name)
            yield from _pin_while_extreme(context, masks, vertex.results(), reason)
            squares = flow.upstream(vertex.operands()[:1] * (vertex.kind in AVERAGES), _only_moves)
            yield Pin(reason, [flow.maker[value] for value in squares])
    for vertex in _long_sums(context):
        yield from _pin_while_extreme(context, masks, vertex.results(), Reason.at("long_sum", vertex.node, name))


def _long_sums(context: Context) -> Iterator[Vertex]:
    """Sums over a long axis, or one of unknown length. A sum within an idiom, such as a softmax, stays small."""
    sums = [v for v in context.flow.of_kind(*TOTALS) if {*context.idioms.of(v.node)} <= {"Sum"} and v.results()]
    shapes = infer_shapes(context.flow.model) if sums else {}
    for vertex in sums:
        before, after = shapes.get(vertex.operands()[0]), shapes.get(vertex.results()[0])
        is_open = before is None or after is None or before.count(None) > after.count(None)
        if is_open or prod(filter(None, before or ())) >= _LONG * prod(filter(None, after or ())):
            yield vertex


def _constant(context: Context, masks: Masks, value: Value, largest: float, smallest: float) -> Iterator[Pin]:
    """Pins around a constant that is too large or too small. `largest` and `smallest` are its extreme magnitudes."""
    flow, format = context.flow, context.format
    reason = Reason("huge_constant", node=value.name, about=(format.name,))
    if largest >= format.huge and value not in masks.constants:
        yield from _pin_while_extreme(context, masks, [value], reason)
    elif smallest < format.smallest or 0 < largest < format.smallest:
        for alias in flow.downstream([value], lambda vertex, _: _only_moves(vertex)):
            for reader in flow.readers[alias]:
                # An epsilon that is only added, or used as a bound, matters only before a Log or the like, and
                # `magnifiers.py` finds those.
                multiplies = largest < format.smallest and (reader.kind in SCALINGS or reader.kind not in KEEPING_SIZE)
                if multiplies or (reader.kind == "Div" and reader.inputs[1] is alias):
                    yield Pin(reason._replace(code="tiny_constant"), [reader], [alias], Reach.UNLEARNED)


def _pin_while_extreme(context: Context, masks: Masks, start: Iterable[Value], reason: Reason) -> Iterator[Pin]:
    """Pins the nodes that make or read these values, and goes on downstream while the results may be as large."""

    def keeps(vertex: Vertex, value: Value) -> bool:
        if value in masks.huge and context.standardizes(vertex):
            return False
        if vertex.kind in {"Div", "Clip"}:  # a large divisor or a bound brings the result back to an ordinary size
            divisor = vertex.inputs[1] if vertex.kind == "Div" else None
            return value is vertex.inputs[0] and divisor not in context.data and divisor not in masks.huge
        return vertex.kind in KEEPING_SIZE and not (vertex.kind in {"Min", "Max"} and value.constant)

    flow = context.flow
    for value in flow.downstream(start, keeps):
        # A heavy op that reads a computed value is converted anyway, since keeping it would cost too much. The ranges
        # that are measured on data then show whether that is safe.
        is_computed = value in context.data and value not in masks.huge
        readers = (reader for reader in flow.readers[value] if not (is_computed and reader.kind in HEAVY))
        yield Pin(reason, filter(None, [flow.maker.get(value), *readers]), [value])


def _only_moves(vertex: Vertex) -> bool:
    return vertex.kind in COPIERS and vertex.kind != "Where"


def _is_a_square(value: Value | None) -> bool:
    return squared(made_by(rearranged(value), *PRODUCTS)) is not None


def _is_at_most_zero(value: Value | None) -> bool:
    """Whether it is x - max(x), -|x| or -x², whose Exp cannot overflow."""
    difference, negated = made_by(value, "Sub"), made_by(value, "Neg")
    less_its_peak = difference and made_by(rearranged(difference.inputs[1]), "ReduceMax")
    return bool(less_its_peak or (negated and (made_by(negated.inputs[0], "Abs") or _is_a_square(negated.inputs[0]))))
