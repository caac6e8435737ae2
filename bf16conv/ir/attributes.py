"""What a node's attributes say: the floating types that they name, and the axes that it sums over."""

import numpy as np
from onnx import AttributeProto, TensorProto, helper, numpy_helper

from bf16conv.ir.graph import Node
from bf16conv.ir.weights import Weight
from bf16conv.numerics.formats import ONNX_TYPES, Array, widen

_TYPE_ATTRIBUTES = {"to", "dtype", "output_datatype", "output_dtype", "stash_type", "precision", "softmax_precision"}


def widened_attributes(node: Node) -> dict[str, AttributeProto]:
    """With float32 in place of either 16-bit format."""
    attributes = dict(node.attributes)
    for name, attribute in node.attributes.items():
        if name in _TYPE_ATTRIBUTES and attribute.i in ONNX_TYPES:
            attributes[name] = helper.make_attribute(name, TensorProto.FLOAT)
        elif attribute.t.data_type in ONNX_TYPES:
            attributes[name] = helper.make_attribute(name, numpy_helper.from_array(widen(Weight(attribute.t).array())))
    return attributes


def summed_axes(node: Node, rank: int, given: Array | None) -> tuple[int, ...]:
    """`given` is the value of its `axes` input, if it has one."""
    if not rank:
        return ()
    if node.op.endswith("Pool"):
        return tuple(range(2, rank))
    if node.op.endswith("Softmax"):  # before opset 13, over all the axes from `axis` on
        return (node.get("axis", -1) % rank,) if node.version >= 13 else tuple(range(node.get("axis", 1) % rank, rank))
    axes = node.get("axes", ()) if given is None else np.ravel(given).tolist()
    return tuple(sorted({axis % rank for axis in axes})) or (
        () if node.get("noop_with_empty_axes") else tuple(range(rank))
    )
