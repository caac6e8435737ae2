"""The passes that change which nodes a model has, in their order.

A conversion chooses what each one does. A comparison reads those choices back from the converted model and applies the
same passes to the original, so that the two match node for node.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from bf16conv.ir.graph import Model
from bf16conv.passes.expand import expand, recorded_expansions
from bf16conv.passes.fold import fold, recorded_folds
from bf16conv.passes.rescale import recorded_scales, rescaled

Choice = frozenset[Any]  # plain data, so that an equal choice need not be applied twice


class Pass(NamedTuple):
    name: str
    apply: Callable[[Model, Choice], Model]  # gives the same model if it changes nothing
    recorded: Callable[[Model, Model], Choice]  # from the pass's input, and the converted model


PASSES = (
    Pass("expand", expand, recorded_expansions),
    Pass("fold", fold, recorded_folds),
    Pass("rescale", rescaled, recorded_scales),
)


def replayed(original: Model, converted: Model) -> Model:
    model = original
    for step in PASSES:
        model = step.apply(model, step.recorded(model, converted))
    return model
