"""Small products with no trained weight, here called slivers. 16 bits save no time in them, and often do much damage.

Examples are a product with a camera matrix, a ramp of positions, a 0/1 selection matrix, a triangle of ones or a
Fourier or mel basis, and a cosine similarity.
"""

from collections import Counter
from collections.abc import Iterator

from bf16conv.conversion.plan.flow import Vertex
from bf16conv.conversion.plan.hazards.context import Context, Pin
from bf16conv.conversion.plan.plan import Reason
from bf16conv.ir.graph import Value, present
from bf16conv.ir.ops import HEAVY, KEEPING_SIZE, Reach
from bf16conv.ir.origins import made_by, source

_BUDGET = 0.05  # of the model's multiply-adds, for all of them together, so that wrong guesses cost little


def find(context: Context) -> Iterator[Pin]:
    flow, slivers = context.flow, set(_affordable(context))
    precise: dict[Value, Reason] = {}
    for vertex in flow.vertices if slivers else ():
        operands = vertex.operands()
        if vertex in slivers:
            yield Pin(reason := Reason.at("sliver", vertex.node), [vertex], operands, Reach.TO_HEAVY)
            precise |= dict.fromkeys(vertex.results(), reason)
        elif vertex.kind not in HEAVY and (reasons := [precise[value] for value in operands if value in precise]):
            # The light ops after the product stay float32 too. If no heavy op follows, that goes on to the output.
            # Otherwise it ends at a function such as Exp, or where the result of a 16-bit layer is mixed in.
            is_last = not context.feeds_heavy(vertex)
            if is_last or all(value in precise or value not in context.learned for value in operands):
                yield Pin(reasons[0], [vertex])
                precise |= dict.fromkeys(vertex.results() if is_last or vertex.kind in KEEPING_SIZE else (), reasons[0])
    yield from (Pin(precise[value], values=[value]) for value in flow.interface.intersection(precise))


def _affordable(context: Context) -> Iterator[Vertex]:
    """The products that fit the budget, taking the smallest first.

    Each subgraph has a budget of its own, since an If's other branch does not run along with it.
    """
    products = {vertex.node: vertex for vertex in _outside_attention(context)}
    for graph in context.flow.model.graph.scopes():
        if nodes := [node for node in graph.nodes if node in products]:
            work = {node: context.estimate.most_multiply_adds(node) for node in nodes}
            left = _BUDGET * context.estimate.multiply_adds(graph.walk())
            # Products of equal size are all kept or all converted: an exact cosine transform is no use without its
            # sine.
            sizes = {size for size, n in sorted(Counter(work.values()).items()) if (left := left - size * n) >= 0}
            yield from (products[node] for node in nodes if work[node] in sizes)


def _outside_attention(context: Context) -> Iterator[Vertex]:
    """The products with no trained weight, except the two of an attention, which runtimes fuse only in one type.

    Those are recognised because they feed a softmax, or read a softmax or a key-value cache.
    """
    flow = context.flow
    softmaxes = [vertex for vertex in flow.vertices if "Softmax" in context.idioms.of(vertex.node)]
    scores = flow.upstream((x for v in softmaxes for x in v.operands()), lambda vertex: vertex.kind not in HEAVY)
    caches = present(source(value) for value in flow.model.graph.outputs if made_by(value, "Concat"))
    read = flow.downstream([*caches, *(x for v in softmaxes for x in v.results())], lambda v, _: v.kind not in HEAVY)
    for vertex in context.untrained:
        factors = {*vertex.operands()[:2]}
        if not factors <= context.data.keys() or (vertex.outputs[0] not in scores and read.keys().isdisjoint(factors)):
            yield vertex
