"""Finite values that the 16-bit format would make infinite, such as the -3.4e38 of an attention mask.

A mask is no reason to stay float32: before a softmax, a value that is clamped to the format's range does the same job.
So this analysis mainly tells the rewrite which values to clamp, or saturate. It pins nodes only where such a value
reaches an output of the model, since clamping would change that output.

The standard Attention is special. ONNX Runtime takes its type's lowest value, and no other finite one, to mark a masked
key, and gives zeros for a row with no other key. Its mask is therefore built in float32, and keeps that mark.
"""

from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple

from bf16conv.conversion.plan.flow import Flow, Vertex
from bf16conv.conversion.plan.hazards.context import Context, Pin
from bf16conv.conversion.plan.plan import Reason
from bf16conv.ir.contents import extremes
from bf16conv.ir.graph import FLOAT, Value
from bf16conv.ir.ops import ATTENTION, BOUNDS, EXPONENTIALS, HEAVY, KEEPING_A_MASK, RELOCATING, SCALINGS, SUMS, facts
from bf16conv.ir.origins import constant_of, source
from bf16conv.numerics.formats import FLOAT16, Format


class Masks(NamedTuple):
    inputs: set[Value]  # inputs that look like additive masks
    constants: set[Value]  # constants beyond the format's range that are masks
    huge: set[Value]  # may be finite in float32, yet beyond the format's range
    masked: set[Value]  # scores to which a mask has been added, and which may therefore be clamped
    shown: list[tuple[Value, set[Value]]]  # outputs that hold a huge value, each with the set of huge values
    marking: set[Value]  # the huge masks of standard Attention nodes


def find(context: Context, masks: Masks) -> Iterator[Pin]:
    """Pins the path from a huge value to an output of the model or to an Attention, which clamping would change."""
    flow = context.flow

    def pin_way(reason: Reason, ends: Iterable[Value], huge: set[Value]) -> Pin:
        way = flow.upstream(ends, {flow.maker.get(value) for value in huge}.__contains__).keys() & huge
        return Pin(reason, filter(None, map(flow.maker.get, way)), way)

    for output, huge in masks.shown:
        yield pin_way(
            Reason("huge_output", about=((output.format or context.format).name, output.name)), [output], huge
        )
    yield pin_way(Reason("attention_mask"), masks.marking, masks.huge)


def analyse(context: Context) -> Masks:
    flow = context.flow

    # 1. Find the scores: the values from which a huge element would reach a softmax or an Exp and still be huge.
    exponents = [value for vertex in flow.of_kind(*EXPONENTIALS) for value in vertex.operands()]
    operands = _mask_operands(flow, exponents)
    scores = flow.upstream([*operands, *exponents], _keeps_huge)

    # 2. The graph does not tell what an input or an unknown op's result holds, so any among the scores may be huge.
    unseen = _unseen(flow, scores)
    maybe = flow.downstream(unseen, lambda vertex, v: _passes(vertex, v) and any(r in scores for r in vertex.results()))

    # 3. Those of them that are added to the scores look like masks.
    sums = (vertex for value in scores if (vertex := flow.maker.get(value)) and _adds(vertex))
    added = flow.upstream([*operands, *(value for vertex in sums for value in vertex.operands())], _keeps_huge)
    masks = [value for value in unseen if value in added]

    # 4. For a constant, we can see whether it is huge. Among the scores, a huge bound of a Max or a Clip counts as a
    # mask too, since models use one to make a mask of -inf finite.
    bounds = {vertex for value in scores if (vertex := flow.maker.get(value)) and vertex.kind in BOUNDS}

    def stays_huge(vertex: Vertex, value: Value) -> bool:
        ends = vertex.outputs[0] not in scores and context.standardizes(vertex)
        return vertex in bounds or (_passes(vertex, value) and not ends)

    def spread(constants: Iterable[Value]) -> set[Value]:
        return set(flow.downstream(constants, stays_huge))

    def beyond(format: Format) -> list[Value]:
        return [value for value in flow.model.values() if _is_huge(flow, value, format, value in scores)]

    certain = spread(constants := beyond(context.format))
    # A huge constant that multiplies the scores themselves is a temperature, not a mask, and must not be clamped.
    mask_constants = {value for value in constants if value in scores and not _scales_learned_values(context, value)}
    from_inputs = flow.downstream(masks, _passes).keys() & maybe.keys()

    # 5. Find the outputs that hold a huge value. For a float16 output of a bfloat16 model, float16's own limit counts
    # as huge: bfloat16 rounds -65,504 to -65,536, which would be -inf there.
    shown = [(flow.model.graph.outputs, certain | from_inputs)]
    if context.format is not FLOAT16 and (halves := [v for v in flow.model.graph.outputs if v.format is FLOAT16]):
        shown.append((halves, spread(beyond(FLOAT16))))
    outputs = [(output, huge) for values, huge in shown for output in values if output in huge]
    huge = certain.union(maybe)
    marking = huge.intersection(vertex.node.input(3) for vertex in flow.of_kind("Attention"))
    return Masks(set(masks), mask_constants, huge, spread(mask_constants) | from_inputs, outputs, marking)


def _scales_learned_values(context: Context, constant: Value) -> bool:
    products = (vertex for vertex in context.flow.readers[constant] if vertex.kind in SCALINGS)
    return any(value in context.learned for vertex in products for value in vertex.operands())


def _mask_operands(flow: Flow, exponents: list[Value]) -> list[Value]:
    """The inputs that heavy ops add to scores: an attention op's mask, and a Gemm's computed bias before a softmax."""
    attentions = [(vertex.node, facts(vertex.kind).mask_input) for vertex in flow.of_kind(*ATTENTION)]
    masks = [mask for node, index in attentions if index is not None and (mask := node.input(index))]
    makers = (flow.maker.get(value) for value in flow.upstream(exponents, _keeps_huge))
    biases = (vertex.node.input(2) for vertex in makers if vertex and vertex.kind == "Gemm")
    return masks + [bias for bias in biases if bias and not bias.constant]


def _unseen(flow: Flow, scores: Collection[Value]) -> list[Value]:
    """The scores that are inputs or results of unknown ops. One that a heavy op also multiplies is data, not a mask."""
    multiplied = (value for vertex in flow.of_kind(*HEAVY - ATTENTION) for value in vertex.operands()[:2])
    data = flow.upstream(multiplied, lambda vertex: vertex.kind in RELOCATING) if scores else {}
    inputs = set(flow.model.graph.inputs)
    return [
        v for v in scores if v not in data and (v in inputs or (v.producer and not flow.model.signature(v.producer)))
    ]


def _adds(vertex: Vertex) -> bool:
    return vertex.kind in SUMS or vertex.kind == "Where"  # a Where replaces scores by the mask


def _keeps_huge(vertex: Vertex) -> bool:
    return vertex.kind in KEEPING_A_MASK


def _passes(vertex: Vertex, value: Value) -> bool:
    """Whether a huge `value` makes the vertex's result huge."""
    if vertex.kind in {"Clip", "Div", "CastLike"}:  # a huge bound or divisor does not
        return value is vertex.inputs[0]
    if vertex.kind in {"Min", "Max"} and (stored := source(value)) and stored.constant:
        return False
    return vertex.kind in KEEPING_A_MASK


def _is_huge(flow: Flow, value: Value, format: Format, before_softmax: bool) -> bool:
    weight = constant_of(value)
    if not weight or not (value.format or value.type in {FLOAT, "tensor(double)"}):
        return False
    if weight.is_large and not before_softmax and not any(map(_adds, flow.readers[value])):
        return False  # not worth reading from disk; if it is converted, it is clamped anyway
    return extremes(weight)[0] >= format.huge
