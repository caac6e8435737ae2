"""Parts whose faults would hardly show in a whole conversion."""

import math
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest
from helpers import between_matmuls, convert, mlp, ops, parse, precisions, randn, weight
from onnx import defs

import bf16conv
from bf16conv.blame.effects import Suspect, split
from bf16conv.conversion.rewrite.casts import rewrite
from bf16conv.ir.io.load import load
from bf16conv.ir.shapes import infer_shapes
from bf16conv.ir.work import estimated_multiply_adds
from bf16conv.passes import opset


def forgets_the_casts(model, types):
    return rewrite(model, replace(types, uses=frozenset(use for use in types.uses if use[1] != 0)))


def mistypes_a_value(model, types):
    converted = rewrite(model, types)
    converted.graph.nodes[2].outputs[0].type = "tensor(float)"
    return converted


@pytest.mark.parametrize(
    ("fault", "message"), [(forgets_the_casts, "breaks a schema"), (mistypes_a_value, "meant to be")]
)
def test_a_faulty_rewrite_is_never_handed_over(fault, message, monkeypatch):
    monkeypatch.setattr("bf16conv.conversion.build.rewrite", fault)
    with pytest.raises(AssertionError, match=message):
        bf16conv.convert(mlp())


def test_data_that_only_float32_waits_for_is_joined_in_float32():
    text = "(float[4, 32] x, float[4, 32] z) => (float[8, 32] y) { a = MatMul (x, w) y = Concat <axis = 0> (a, z) }"
    result = convert(parse(text, w=weight(32, 32)))
    assert precisions(result)["y"] == "float32"
    z = randn(4, 32)
    np.testing.assert_array_equal(bf16conv.run(result, {"x": z, "z": z})["y"][4:], z)


@pytest.mark.parametrize(
    ("body", "precision"),
    [("y, z = Split (a)", "float32"), ("y = Transpose (a) z = Relu (a)", "bfloat16")],
)
def test_a_move_is_widened_only_if_that_saves_a_cast(body, precision):
    text = f"(float[4, 32] x) => (float[?, ?] y, float[?, ?] z) {{ a = MatMul (x, w) {body} }}"
    assert precisions(convert(parse(text, w=weight(32, 32))))["y"] == precision


def test_a_value_that_the_model_widens_is_not_narrowed_again():
    text = "(bfloat16[4, 32] x) => (float[4, 32] y) { wide = Cast <to = 1> (x) y = MatMul (wide, w) }"
    result = convert(parse(text, w=weight(32, 32)))
    assert [(node.op_type, node.input[0]) for node in result.model.graph.node] == [("MatMul", "x"), ("Cast", "y_bf16")]


def test_the_models_own_cast_stays_for_its_float32_readers():
    body = "n = Cast <to = 16> (a) wide = Cast <to = 1> (n) t = Atan (wide) m = MatMul (wide, w1) b = Add (t, m)"
    nodes = {node.name: node for node in convert(between_matmuls(body)).model.graph.node}
    assert (nodes["t"].input[0], nodes["m"].input[0]) == ("wide", "n")
    assert ops(convert(between_matmuls(body)).model)["Cast"] == 6


@pytest.mark.parametrize(
    ("priors", "groups"),
    [
        ([1] * 8, [[0, 1], [2, 3], [4, 5], [6, 7]]),
        ([1, 1, 1, 100, 1, 1, 1], [[3], [0, 1], [2, 4], [5, 6]]),
        ([1, 7, 1, 1, 1, 1, 1, 1], [[0, 1], [2, 3], [4, 5], [6, 7]]),
        ([math.inf, 1, math.inf, 1, math.inf, 1], [[0], [2], [1, 3], [4, 5]]),
        ([1, 1], [[0], [1]]),
    ],
)
def test_suspects_are_probed_with_their_neighbours_unless_they_stand_out(priors, groups):
    suspects = [Suspect({}, prior) for prior in priors]
    assert [[suspects.index(suspect) for suspect in group] for group in split(suspects, 4)] == groups


@pytest.mark.parametrize(
    ("inputs", "node", "count"),
    [
        ("float[2, 3, 5] a, float[5, 7] b", "MatMul (a, b)", 2 * 3 * 5 * 7),
        ("float[5, 3] a, float[7, 5] b", "Gemm <transA = 1, transB = 1> (a, b)", 3 * 5 * 7),
        ("float[2, 4, 9, 9] a, float[6, 2, 3, 3] b", "Conv <group = 2> (a, b)", (2 * 6 * 7 * 7) * (2 * 3 * 3)),
        ("float[2, 4, 5] a, float[4, 6, 3] b", "ConvTranspose <strides = [2]> (a, b)", (2 * 4 * 5) * (6 * 3)),
        ("float[2, 3, 5] a, float[2, 5, 7] b", 'Einsum <equation = "...ij,...jk->...ik"> (a, b)', 2 * 3 * 5 * 7),
        ("float[9, 2, 5] a, float[1, 12, 5] b, float[1, 12, 3] c", "LSTM <hidden_size = 3> (a, b, c)", 18 * (60 + 36)),
        ("float[2, 3, 5, 8] a, float[2, 3, 7, 8] b", "Attention (a, b, b)", 2 * (2 * 3 * 5 * 7 * 8)),
        ("float[N, T, 5] a, float[5, 7] b", "MatMul (a, b)", 128 * 5 * 7),
        ("float[4, 4] a", "Relu (a)", 0),
    ],
)
def test_multiply_adds(inputs, node, count):
    model = load(parse(f"({inputs}) => (float[] y) {{ y = {node} }}", 23))
    assert estimated_multiply_adds(model.graph.nodes[0], infer_shapes(model, typical=True)) == count


@pytest.mark.parametrize(
    ("layout", "shape", "places"),
    [(0, (9, None, 5), 9), (0, (None, 2, 5), 256), (0, (None, None, 5), 128), (1, (None, 9, 5), 9)],
)
def test_a_recurrent_ops_unknown_batch_is_one_sample(layout, shape, places):
    text = "(float[] a, float[] b, float[] c) => (float[] y) { y = LSTM <hidden_size = 3, layout = %d> (a, b, c) }"
    node = load(parse(text % layout)).graph.nodes[0]
    shapes = dict(zip(node.inputs, [shape, (1, 12, 5), (1, 12, 3)], strict=True))
    assert estimated_multiply_adds(node, shapes) == places * (60 + 36)


def test_the_share_is_weighed_by_multiply_adds():
    text = "(float[4, 32] x) => (float[4, 8] y) { a = MatMul (x, w) y = MatMul (a, v) }"
    model = parse(text, w=weight(32, 24), v=weight(24, 8))
    conversion = bf16conv.diff(model, convert(model, keep_fp32="y")).to_dict()["conversion"]
    assert conversion["narrow_share"] == conversion["narrow_weight_share"] == 0.8


# What the raiser does beyond its table of attributes that became inputs, by op and the opset of the change.
ADAPTED_BY_HAND = {
    ("BatchNormalization", 9): {"spatial"},
    ("DFT", 20): {"axis"},
    ("GridSample", 20): {"mode"},
    ("Resize", 11): {"inputs"},
    ("Scan", 9): {"directions", "inputs"},
    ("Scatter", 11): {"deprecated"},
    ("TopK", 10): {"k"},
    ("Upsample", 9): {"scales"},
    ("Upsample", 10): {"deprecated"},
    **{(op, 13): {"axis"} for op in ("Softmax", "LogSoftmax", "Hardmax")},
}


def breaking_changes(old, new):
    """What a node that is valid under `old` cannot keep under `new`."""
    changed = {"deprecated"} if new.deprecated and not old.deprecated else set()
    for name, attribute in old.attributes.items():
        later = new.attributes.get(name)
        if later is None or (attribute.default_value.type and later.default_value != attribute.default_value):
            changed.add(name)
    required = {name for name, attribute in new.attributes.items() if attribute.required}
    changed |= required - {name for name, attribute in old.attributes.items() if attribute.required}
    before, after = ([formal.name.lower() for formal in schema.inputs] for schema in (old, new))
    if any(name in after and after.index(name) != index for index, name in enumerate(before)) or len(after) < len(
        before
    ):
        changed.add("inputs")
    return changed


def test_the_opset_raiser_covers_every_change_between_onnxs_schemas():
    schemas = sorted(
        (schema for schema in defs.get_all_schemas_with_history() if not schema.domain),
        key=lambda schema: (schema.name, schema.since_version),
    )
    found = {
        (new.name, new.since_version): changed
        for old, new in pairwise(schemas)
        if old.name == new.name and opset.OLDEST < new.since_version <= opset.NEWEST
        if (changed := breaking_changes(old, new))
    }
    tabled = {(op, since): set(names) for op, (since, names) in opset.BECAME_INPUTS.items()}
    assert found == tabled | ADAPTED_BY_HAND
    for op, (since, names) in opset.BECAME_INPUTS.items():
        inputs = [formal.name.removeprefix("constant_") for formal in defs.get_schema(op, since).inputs]
        assert inputs[1 : 1 + len(names)] == list(names)
