"""Fused and foreign ops as standard ONNX ops. One definition serves execution and the targets that lack the op."""

import math
from collections.abc import Callable
from functools import partial

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from bf16conv.ir.graph import Value
from bf16conv.ir.ops import FUSED_GELUS, MICROSOFT, SKIP_NORMS, SPARSE_SEGMENT, TENSORFLOW
from bf16conv.passes.builder import Builder, Operand

EXPANSION_OPSET = 17
Definition = Callable[[Builder], None]
_PerBag = Callable[[Value | None], Value]  # sums the given rows of each bag or, given None, counts them


def _skip_norm(b: Builder) -> None:
    node = b.node
    simplified = "Simplified" in node.op
    x, skip, gamma = (node.input(i) for i in range(3))
    bias, epsilon = node.input(3 if simplified else 4), node.get("epsilon", 1e-12)
    total = b("Add", b("Add", x, skip), bias, into=node.output(3)) if bias else b("Add", x, skip, into=node.output(3))
    if simplified:
        inverse = _rms_norm(b, total, gamma, [-1], epsilon, node.output(2))
        if node.output(1):  # it subtracts no mean
            b("ConstantOfShape", b("Shape", inverse), into=node.output(1))
        return
    outputs = [node.output(0) or b.value("normalised"), *node.outputs[1:3]]
    while outputs[-1] is None:
        outputs.pop()
    b.add("LayerNormalization", [total, gamma, *filter(None, [node.input(3)])], outputs, epsilon=epsilon)


def _simplified_norm(b: Builder) -> None:
    node = b.node
    x, axis = node.input(0), node.get("axis", -1)
    _rms_norm(b, x, node.input(1), list(range(axis, 0)) or axis, node.get("epsilon", 1e-5), node.output(1))


def _rms_norm(
    b: Builder, x: Value | None, gamma: Value | None, axes: list[int] | int, epsilon: float, inverse: Value | None
) -> Value:
    squares = b("Mul", x, x)
    if isinstance(axes, list):
        mean = b("ReduceMean", squares, axes=axes)
    else:  # all the axes from this one on, of a rank that is not known
        shape = b("Shape", x)
        ones = b("Expand", [1], b("Shape", b("Shape", x, start=axes)))
        kept = b("Concat", b("Slice", shape, [0], [axes]), ones, axis=0)
        mean = b("Reshape", b("ReduceMean", b("Flatten", squares, axis=axes), axes=[-1]), kept)
    inverse = b("Reciprocal", b("Sqrt", b("Add", mean, epsilon)), into=inverse)
    b("Mul", b("Mul", x, inverse), gamma, into=b.node.output(0))
    return inverse


def _gelu(b: Builder) -> None:
    node = b.node
    x = b("Add", node.input(0), node.input(1)) if node.input(1) else node.input(0)
    if node.op == "QuickGelu":
        b("Mul", x, b("Sigmoid", b("Mul", x, node.get("alpha", 1.702))), into=node.output(0))
    else:
        _gelu_of(b, x, node.output(0), by_tanh=node.op == "FastGelu" or node.get("approximate") == "tanh")


def _gelu_of(b: Builder, x: Value | None, into: Value | None, *, by_tanh: bool) -> Value:
    if by_tanh:
        cubic = b("Add", x, b("Mul", b("Mul", b("Mul", x, x), x), 0.044715))
        gate = b("Tanh", b("Mul", cubic, math.sqrt(2 / math.pi)))
    else:
        gate = b("Erf", b("Div", x, math.sqrt(2)))
    return b("Mul", b("Mul", x, b("Add", gate, 1.0)), 0.5, into=into)


def _gemm_gelu(b: Builder) -> None:
    x, bias = b("MatMul", *b.node.inputs[:2]), b.node.input(2)
    _gelu_of(b, b("Add", x, bias) if bias else x, b.node.output(0), by_tanh=True)


def _split_gelu(b: Builder) -> None:
    halves = [b.value("left"), b.value("right")]
    b.add("Split", [b("Add", *b.node.inputs)], halves, axis=-1)
    b("Mul", halves[0], _gelu_of(b, halves[1], None, by_tanh=False), into=b.node.output(0))


def _bias_add(b: Builder) -> None:
    b("Add", b("Add", *b.node.inputs[:2]), b.node.input(2), into=b.node.output(0))


def _channels_last_conv(b: Builder) -> None:
    node = b.node
    last = len(node.get("kernel_shape") or node.get("strides") or (1, 1)) + 1
    x, w = (b("Transpose", value, perm=[0, last, *range(1, last)]) for value in node.inputs[:2])
    y = b("Conv", x, w, *filter(None, node.inputs[2:]), **{name: node.get(name) for name in node.attributes})
    b("Transpose", y, perm=[0, *range(2, last + 1), 1], into=node.output(0))


def _group_norm(b: Builder) -> None:
    """GroupNormalization needs opset 21, so each group is made one channel of an InstanceNormalization."""
    node, groups, is_last = b.node, b.node.get("groups"), b.node.get("channels_last", 1)
    x, layout = node.input(0), [1, 1, -1] if is_last else [-1, 1, 1]

    def by_channel(value: Value | None) -> Value:
        return b("Reshape", b("CastLike", value, node.input(0)), layout)

    if skip := node.input(3):  # it is as large as x, or has one value for each sample and channel
        given = b("Shape", skip, start=1, end=-1) if is_last else b("Shape", skip, start=2)
        places = b("Slice", b("Concat", given, [1, 1], axis=0), [0], [2])
        parts: list[Operand] = [[0], places, [-1]] if is_last else [[0, 0], places]
        x = b("Add", x, by_channel(node.input(4))) if node.input(4) else x
        x = b("Add", x, b("Reshape", skip, b("Concat", *parts, axis=0)), into=node.output(1))
    x = b("Transpose", x, perm=[0, 3, 1, 2]) if is_last else x
    neutral = np.ones(groups, b.dtype), np.zeros(groups, b.dtype)
    y = b("InstanceNormalization", b("Reshape", x, [0, groups, -1]), *neutral, epsilon=node.get("epsilon", 1e-5))
    y = b("Reshape", y, b("Shape", x))
    y = b("Mul", b("Transpose", y, perm=[0, 2, 3, 1]) if is_last else y, by_channel(node.input(1)))
    y = b("Add", y, by_channel(node.input(2)), into=None if node.get("activation") else node.output(0))
    if node.get("activation"):
        b("Mul", y, b("Sigmoid", y), into=node.output(0))


def _square(b: Builder) -> None:
    b("Mul", b.node.input(0), b.node.input(0), into=b.node.output(0))


def _sum(b: Builder) -> None:
    node = b.node
    given = node.input(1)
    known = given.small_constant() if given else None
    axes = _int64_list(b, given) if known is None else known.astype(np.int64).ravel()
    b("ReduceSum", node.input(0), axes, keepdims=node.get("keep_dims", 0), noop_with_empty_axes=1, into=node.output(0))


def _sparse_segment(b: Builder, totals: Callable[[Builder, Value, Value], _PerBag]) -> None:
    node = b.node
    data, segments = node.input(0), _int64_list(b, node.input(2))
    if node.input(3):
        bags = _int64_list(b, node.input(3))
    else:
        bags = b("Add", b("ReduceMax", b("Concat", segments, [-1], axis=0)), [1])
    rows = b("Flatten", b("Gather", data, node.input(1)))
    column = b("Unsqueeze", segments, [1])
    per_bag = totals(b, bags, column)
    result, reduction = per_bag(rows), SPARSE_SEGMENT[node.kind]
    if reduction != "Sum":
        counts = b("Max", per_bag(None), 1.0)  # an empty bag gives 0, not 0/0
        result = b("Div", result, b("Sqrt", counts) if reduction == "SqrtN" else counts)
    b("Reshape", result, b("Concat", bags, b("Shape", data, start=1), axis=0), allowzero=1, into=node.output(0))


def _by_scattering(b: Builder, bags: Value, column: Value) -> _PerBag:
    zero = numpy_helper.from_array(np.zeros(1, b.dtype))

    def per_bag(values: Value | None) -> Value:
        values = values or b("Expand", 1.0, b("Shape", column))
        zeros = b("ConstantOfShape", b("Concat", bags, b("Shape", values, start=1), axis=0), value=zero)
        return b("ScatterElements", zeros, b("Expand", column, b("Shape", values)), values, reduction="add")

    return per_bag


def _by_product(b: Builder, bags: Value, column: Value) -> _PerBag:
    """A matrix of bags by ids says which rows each bag sums. It costs more, and needs no scatter that adds."""
    numbers = b("Range", 0, b("Squeeze", bags, [0]), 1)
    belongs = b("Equal", b("Unsqueeze", numbers, [1]), b("Transpose", column, perm=[1, 0]))
    real = helper.np_dtype_to_tensor_dtype(b.dtype)

    def per_bag(values: Value | None) -> Value:
        if values:
            return b("MatMul", b("Cast", belongs, to=real), values)
        return b("Cast", b("ReduceSum", b("Cast", belongs, to=TensorProto.INT32), [1]), to=real)

    return per_bag


def _int64_list(b: Builder, value: Value | None) -> Value:
    return b("Reshape", b("Cast", value, to=TensorProto.INT64), [-1])


FUSED: dict[str, Definition] = {
    **dict.fromkeys(SKIP_NORMS, _skip_norm),
    "SimplifiedLayerNormalization": _simplified_norm,
    **dict.fromkeys({"Gelu", *FUSED_GELUS}, _gelu),
    **dict.fromkeys((f"{MICROSOFT}GroupNorm", f"{MICROSOFT}SkipGroupNorm"), _group_norm),
    f"{MICROSOFT}BiasAdd": _bias_add,
    f"{MICROSOFT}BiasSplitGelu": _split_gelu,
    f"{MICROSOFT}GemmFastGelu": _gemm_gelu,
    f"{MICROSOFT}NhwcConv": _channels_last_conv,
    f"{TENSORFLOW}Square": _square,
    f"{TENSORFLOW}Sum": _sum,
    **dict.fromkeys(SPARSE_SEGMENT, partial(_sparse_segment, totals=_by_scattering)),
}
sparse_segment_by_product: Definition = partial(_sparse_segment, totals=_by_product)
