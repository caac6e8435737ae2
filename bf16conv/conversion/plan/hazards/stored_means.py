"""A normalisation whose stored mean is large beside its standard deviation.

Its input is something like 1,000 ± 1. Rounding that would erase the variation before the mean is subtracted, so the
normalisation and the layer before it stay float32.
"""

from collections.abc import Iterator

import numpy as np

from bf16conv.conversion.plan.hazards.context import Context, Pin
from bf16conv.conversion.plan.plan import Reason
from bf16conv.ir.affine import LARGE_LEVEL, Affine, affine, rms
from bf16conv.ir.graph import Node
from bf16conv.ir.ops import AFFINE, Reach
from bf16conv.ir.origins import made_by


def find(context: Context) -> Iterator[Pin]:
    flow = context.flow
    for vertex in flow.of_kind(*AFFINE):
        if not any(value in context.data for value in vertex.operands()) or not (step := affine(vertex.node)):
            continue
        nodes, first = [vertex.node], step
        if step.gain is None:
            # Two separate ops: (x - mean) / deviation, or x * scale + shift. Near an output, the second form is more
            # likely to add an offset than to remove one.
            before = made_by(step.operand, *AFFINE)
            earlier = affine(before) if before else None
            if not before or not earlier or not _is_large(earlier, step, context.feeds_heavy(vertex)):
                continue
            nodes, first = [vertex.node, before], earlier
        elif not _mean_is_large(vertex.node, step):
            continue
        vertices = [flow.maker[node.outputs[0] or first.operand] for node in nodes]
        yield Pin(Reason.at("stored_mean", vertex.node), vertices, [first.operand], Reach.WITH_HEAVY)


def _mean_is_large(node: Node, step: Affine) -> bool:
    """For a BatchNormalization. It is measured at the output, so that a channel with no variance does not count."""
    assert step.gain is not None
    bias = node.inputs[2].small_constant() if node.inputs[2] else None
    return rms(step.shift - (0 if bias is None else bias.astype(np.float64))) > LARGE_LEVEL * rms(step.gain)


def _is_large(first: Affine, second: Affine, is_inside: bool) -> bool:
    """Whether two steps remove a large mean, assuming that their result has a standard deviation of about 1."""
    if first.gain is not None:
        return False
    if first.shift.any() and not second.shift.any():
        return rms(first.shift) * rms(second.scale) > LARGE_LEVEL and (is_inside or rms(first.shift) > LARGE_LEVEL)
    return is_inside and not first.shift.any() and LARGE_LEVEL < rms(second.shift) < 1e4  # a larger one is a mask
