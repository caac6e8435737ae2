"""Repeats on an original what a conversion did to its weights, so that the two match node for node."""

from bf16conv.model.graph import Model
from bf16conv.normalise.fold import folded_like
from bf16conv.normalise.rescale import rescaled_like


def normalised_like(original: Model, converted: Model) -> Model:
    """The same model, if the conversion folded and scaled nothing."""
    return rescaled_like(folded_like(original, converted), converted)
