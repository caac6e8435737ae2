"""Brings a heavy op's result into float16's range: its weights are divided by a power of two, which a Mul then undoes.

A power of two changes no significant bit, so in float32 the results stay the same.
"""

import math
from collections import Counter
from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from bf16conv.ir.graph import FLOAT, UNSCALING, Model, Names, Node, Value, present
from bf16conv.ir.ops import WEIGHTED_SUMS
from bf16conv.ir.origins import made_by, scalar
from bf16conv.ir.weights import Weight


class Scaling(NamedTuple):
    exponent: int
    restored: Value  # the node's result at its true size, which the Mul makes


def scalable(model: Model) -> dict[Node, Weight]:
    """The nodes whose weight and bias are theirs alone, each with its weight."""
    reads = Counter(value for node in model.graph.walk() for value in present(node.inputs))
    reads.update(value for scope in model.graph.scopes() for value in scope.outputs)
    done = _scaled_already(model)
    return {
        node: weight
        for node in model.graph.walk()
        if node.kind in WEIGHTED_SUMS and node.id not in done
        if node.inputs[1] and (weight := node.inputs[1].constant)
        if all(value.constant and value.type == FLOAT and reads[value] == 1 for value in present(node.inputs[1:]))
    }


def rescaled(original: Model, scales: Collection[tuple[str, int]]) -> Model:
    """A new model, or the same if no node can be scaled. `scales` are node ids with their exponents."""
    exponents = dict(scales)
    chosen = {node.id for node in scalable(original) if node.id in exponents} if exponents else set()
    if not chosen:
        return original
    model = original.copy()
    names, ids = Names(value.name for value in model.values()), Names(node.id for node in model.graph.walk())
    for scope in model.graph.scopes():
        old, scope.nodes = scope.nodes, []
        for node in old:
            scope.nodes.append(node)
            if node.id not in chosen:
                continue
            factor = 2.0 ** exponents[node.id]
            for value in present(node.inputs[1:]):
                assert value.weight
                value.weight = value.weight.scaled(np.full([1] * len(value.weight.proto.dims), 1 / factor))
            small = Value(names.fresh(f"{node.id}/scaled"), FLOAT, producer=node)
            back = Value(names.fresh(f"{node.id}/scale"), FLOAT, weight=Weight.of(np.array(factor, np.float32)))
            scope.initializers.append(back)
            name = ids.fresh(f"{node.id}/unscale")
            scope.nodes.append(Node(name, "Mul", "", node.version, [small, back], node.outputs, source=UNSCALING))
            node.outputs = [small]
    return model


def recorded_scales(original: Model, converted: Model) -> frozenset[tuple[str, int]]:
    return frozenset(_scaled_already(converted).items())


def scalings(model: Model) -> dict[Node, Scaling]:
    """The nodes whose weights were scaled."""
    found = {}
    for node in (node for node in model.graph.walk() if node.unscales):
        host, factor = made_by(node.inputs[0], *WEIGHTED_SUMS), scalar(node.inputs[1])
        if host and factor and (restored := node.outputs[0]):
            found[host] = Scaling(math.frexp(factor)[1] - 1, restored)
    return found


def _scaled_already(model: Model) -> dict[str, int]:
    """The exponents, by node id."""
    return {node.id: scaling.exponent for node, scaling in scalings(model).items()}
