"""Long pools, reductions and softmaxes on a target that accumulates them in 16 bits.

The running sum can overflow, or stop growing, even where the final mean would fit.
"""

import math
from collections.abc import Iterator, Mapping

from bf16conv.conversion.plan.flow import Vertex
from bf16conv.conversion.plan.hazards.context import Context, Pin
from bf16conv.conversion.plan.plan import Reason
from bf16conv.ir.attributes import summed_axes
from bf16conv.ir.graph import Node, Value, present
from bf16conv.ir.ops import BILINEAR, RELOCATING, SCALINGS, SUMMING
from bf16conv.ir.origins import source
from bf16conv.ir.shapes import Shape, infer_shapes

_MOST_TERMS = 64  # so many values of up to 1,000 fit float16, and their error stays below a small Conv's


def find(context: Context) -> Iterator[Pin]:
    flow, format = context.flow, context.format
    methods = ((kind, context.target.method(kind, format.name)) for kind in sorted(SUMMING))
    if not (sums := flow.of_kind(*(kind for kind, method in methods if method and method.accumulator == format.name))):
        return
    shapes = infer_shapes(flow.model, of=present(vertex.inputs[0] for vertex in sums))
    for vertex in sums:
        count, most = _terms(vertex.node, shapes), _MOST_TERMS
        if vertex.kind.endswith("Softmax"):
            most = 2**format.significant_bits  # its terms are at most 1, and the format counts exactly up to here
            if count is None and _weighs_values(context, vertex):
                continue  # a Cast would keep runtimes from fusing the attention
        if count is None or count > most:
            yield Pin(Reason("narrow_sum", about=(format.name,)), [vertex])


def _terms(node: Node, shapes: Mapping[Value, Shape]) -> int | None:
    """How many values the node adds up for each result, or None if that is not known."""
    if node.op == "AveragePool":
        return int(math.prod(node.get("kernel_shape")))
    x, axes = node.inputs[0], source(node.input(1))
    given = axes.small_constant() if axes else None
    if not x or x not in shapes or (axes and given is None):
        return None
    sizes = [shapes[x][axis] for axis in summed_axes(node, len(shapes[x]), given)]
    return None if None in sizes else math.prod(size or 0 for size in sizes)


def _weighs_values(context: Context, softmax: Vertex) -> bool:
    """Whether the softmax's result goes into a product, as in an attention."""
    weights = context.flow.downstream(softmax.results(), lambda vertex, _: vertex.kind in RELOCATING | SCALINGS)
    return any(reader.kind in BILINEAR for value in weights for reader in context.flow.readers[value])
