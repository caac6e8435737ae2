"""Subgraphs, functions, containers, other types, old files and tolerated flaws."""

import ml_dtypes
import numpy as np
import pytest
from helpers import (
    ANY,
    ENGINES,
    assert_close,
    between_matmuls,
    convert,
    mlp,
    ops,
    parse,
    plain_run,
    precisions,
    randn,
    rel_l2,
    stored_types,
    weight,
)
from onnx import TensorProto, helper, numpy_helper

import bf16conv

X = {"x": randn(4, 32)}
W = weight(32, 32)


@pytest.mark.parametrize("taken", [True, False])
def test_nested_bodies_with_outer_weights_and_reused_names(taken):
    text = """(float[4, 32] x, bool c) => (float[4, 32] y) {
        y = If (c) <
            then_branch = a () => (float[4, 32] r) {
                r = Loop (three, c, x) <body = b (int64 i, bool go, float[4, 32] s) => (bool on, float[4, 32] next) {
                    on = Identity (go)  t = MatMul (s, w)  next = Tanh (t) }> },
            else_branch = e () => (float[4, 32] r) { t = MatMul (x, w)  r = Relu (t) }>
    }"""
    result = convert(model := parse(text, w=W, three=3))
    assert [d.precision for d in result.plan.nodes.values() if d.op == "MatMul"] == ["bfloat16"] * 2
    assert stored_types(result.model)["w"] == "bfloat16"
    assert ops(result.model)["Cast"] == 3  # of x in each branch, and of the result
    assert_close(model, result, X | {"c": np.array(taken)})


@pytest.mark.parametrize("opset", [11, 17])
def test_a_scan_whose_input_shadows_an_outer_name(opset):
    text = """(float[5, 4, 32] x, float[4, 32] h) => (float[4, 32] last, float[5, 4, 32] all) {
        last, all = Scan <num_scan_inputs = 1, scan_input_directions = [1],
            body = b (float[4, 32] s, float[4, 32] x) => (float[4, 32] n, float[4, 32] o) {
                m = MatMul (s, w)  p = Add (m, x)  n = Tanh (p)  o = Identity (n) }> (h, x)
    }"""
    result = convert(model := parse(text, opset, w=W))
    assert stored_types(result.model)["w"] == "bfloat16"
    assert_close(model, result, {"x": randn(5, 4, 32), "h": randn(4, 32)})


def test_local_functions_with_attribute_references():
    text = """(float[4, 32] x) => (float[4, 32] y) {
        [one] a = local.Block <slope = 0.5> (x, w)  [two] y = local.Block (a, w) }
    <domain: "local", opset_import: ["": 17]>
    Block <slope: float = 0.9> (x, w) => (y) { m = MatMul (x, w)  y = LeakyRelu <alpha: float = @slope> (m) }"""
    result = convert(model := parse(text, w=W), target=ANY)
    assert set(precisions(result).values()) == {"bfloat16"}
    assert_close(model, result, X)
    kept = precisions(convert(model, keep_fp32="two"))
    assert (kept["one/m"], kept["two/m"]) == ("bfloat16", "float32")


@pytest.mark.parametrize(
    "body",
    [
        "s = SplitToSequence (a)  b = ConcatFromSequence <axis = 0> (s)",
        "o = Optional (a)  b = OptionalGetElement (o)",
        "b = ai.onnx.ml.Scaler <offset = [1.0], scale = [2.0]> (a)",
        "d = Cast <to = 11> (a)  e = Mul (d, d)  b = Cast <to = 1> (e)",
        "h = Cast <to = 10> (a)  e = Add (h, h)  b = Cast <to = 1> (e)",
        """s = SplitToSequence (a)
        m = SequenceMap (s) <body = g (float[1, 32] i) => (float[1, 32] o) { o = MatMul (i, w1) }>
        b = ConcatFromSequence <axis = 0> (m)""",
    ],
)
def test_containers_and_other_types_survive(body):
    result = convert(model := between_matmuls(body))
    assert precisions(result)["a"] == precisions(result)["y"] == "bfloat16"
    assert ops(result.model) >= ops(model)
    assert_close(model, result, X)


def test_a_later_reader_tells_the_type_of_an_unknown_op():
    result = convert(
        between_matmuls("u = custom.Unknown (a)  r = Relu (u)  m = MatMul (r, w1)  s = Add (u, x) b = Add (m, s)")
    )
    assert (precisions(result)["u"], precisions(result)["m"]) == ("float32", "bfloat16")


def test_a_map_output_survives():
    text = """(float[4, 32] x) => (seq(map(int64, float)) y) {
        a = MatMul (x, w)  y = ai.onnx.ml.ZipMap <classlabels_int64s = [7, 9]> (a) }"""
    result = convert(model := parse(text, w=weight(32, 2)), checker=False)
    for engine in ENGINES:
        assert 0 < bf16conv.diff(model, result, data=X, engine=engine).outputs[0].rel_l2 < 0.01


def test_a_sparse_initializer_survives():
    model = between_matmuls("b = Add (a, s)")
    values, indices = numpy_helper.from_array(np.float32([1, 2]), "s"), numpy_helper.from_array(np.array([0, 5]))
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(values, indices, [32]))
    result = convert(model, checker=False)
    assert result.model.graph.sparse_initializer == model.graph.sparse_initializer
    assert_close(model, result, X)


@pytest.mark.parametrize("dtype", [np.int8, ml_dtypes.int4, ml_dtypes.float8_e4m3fn])
def test_quantized_weights_and_their_scales_are_untouched(dtype):
    body = "w = DequantizeLinear (q, scale)  b = MatMul (a, w)"
    model = between_matmuls(body, 21, q=randn(32, 32, scale=2).clip(-7, 7).astype(dtype), scale=np.float32(0.1001))
    result = convert(model, target=ANY)  # which does not say that it fuses them in 16 bits
    assert result.model.graph.initializer[2:] == model.graph.initializer[2:]
    assert result.plan.nodes["b"].reason.endswith("which a Cast would disturb, around DequantizeLinear at w")
    assert_close(model, result, X)


def test_ir_3_constants_leave_the_input_list():
    model = parse("(float[4, 32] x, float[32, 32] w) => (float[4, 32] y) { y = MatMul (x, w) }", 7, ir=3, w=W)
    result = convert(model)
    assert [info.name for info in result.model.graph.input] == ["x"]
    assert stored_types(result.model) == {"w": "bfloat16"}


def test_an_overridable_weight_stays_an_input():
    result = convert(parse("(float[4, 32] x, float[32, 32] w) => (float[4, 32] y) { y = MatMul (x, w) }", w=W))
    assert rel_l2(X["x"], bf16conv.run(result, X | {"w": np.eye(32)})["y"]) < 0.01
    assert "may override" in result.notes[0]


def test_flaws_that_runtimes_tolerate():
    model = mlp()
    model.graph.node.reverse()
    for node, name in zip(model.graph.node, ("same", "", "same"), strict=True):
        node.name = name
    model.graph.value_info.append(helper.make_tensor_value_info("a", TensorProto.FLOAT16, [9, 9]))
    model.graph.value_info.append(helper.make_tensor_value_info("gone", TensorProto.FLOAT, [1]))
    model.graph.output[0].type.tensor_type.shape.dim[1].dim_value = 5
    result = convert(model)
    assert list(result.plan.nodes) == ["a", "b", "y"]
    assert result.notes == ("The output 'y' was declared as [?, 5]; its shape is [?, 32], and now says so.",)
    assert_close(mlp(), result, X)


def test_an_output_that_is_also_read_or_is_an_input():
    text = (
        "(float[4, 32] x) => (float[4, 32] a, float[4, 32] y, float[4, 32] x) { a = MatMul (x, w) y = MatMul (a, w) }"
    )
    result = convert(model := parse(text, w=W))
    assert ops(result.model)["Cast"] == 3
    assert_close(model, result, X)


OLD_OPS = [
    (7, "y = Softmax (x)"),
    (9, "y = MeanVarianceNormalization <axes = [2, 3]> (x)"),
    (11, "y = LogSoftmax <axis = 2> (x)"),
    (7, "y = Upsample <scales = [1.0, 1.0, 1.5, 2.0]> (x)"),
    (9, 's = Constant <value = float[4] {1, 1, 2, 2}> () y = Upsample <mode = "linear"> (x, s)'),
    (10, "s = Constant <value = float[4] {1, 1, 0.6, 0.7}> () y = Resize (x, s)"),
    (7, "y = Clip <max = 0.5> (x)"),
    (7, "y = Pad <pads = [0, 0, 1, 0, 0, 0, 0, 2], value = 3.0> (x)"),
    (9, "y = Slice <starts = [1], ends = [3], axes = [2]> (x)"),
    (9, "y, i = TopK <k = 2> (x)"),
    (7, "y, m = Dropout <ratio = 0.3> (x)"),
    (11, "u = Unsqueeze <axes = [0]> (x) y = ReduceSum <axes = [2], keepdims = 0> (u)"),
    (13, "y = ReduceMean <axes = [1]> (x)"),
    (11, "y, z = Split <axis = 1> (x)"),
    (11, "y, z = Split <axis = 1, split = [1, 3]> (x)"),
    (
        11,
        """r = Constant <value = float[1, 4] {0, 1, 3, 4}> () i = Constant <value = int64[1] {0}> ()
        y = RoiAlign <output_height = 2, output_width = 2> (x, r, i)""",
    ),
    (16, 'g = Constant <value = float[1, 1, 1, 2] {0.3, -0.2}> () y = GridSample <mode = "bicubic"> (x, g)'),
    (18, "g = Constant <value = float[2] {2, 3}> () y = GroupNormalization <num_groups = 2> (x, g, g)"),
]


@pytest.mark.parametrize(("opset", "body"), OLD_OPS)
def test_raising_the_opset_changes_no_result(opset, body):
    text = f"(float[1, 4, 5, 6] x) => (float[?, ?, ?, ?] y, float[1, 4, 5, 6] c) {{ c = Conv (x, w) {body} }}"
    model, feed = parse(text, opset, w=randn(4, 4, 1, 1)), {"x": randn(1, 4, 5, 6)}
    result = convert(model, preset="weights", force_narrow="Conv")
    assert result.plan.opset == 22
    assert_close(model, result, feed, 0.01)
    for source, engine in ((result, "onnxruntime"), (model, "numpy")):
        assert rel_l2(plain_run(model, feed)["y"], bf16conv.run(source, feed, engine=engine)["y"]) < 1e-6


@pytest.mark.parametrize("preset", ["balanced", "all"])
def test_mean_variance_normalization_passes_the_checker(preset):
    text = "(float[1, 4, 5, 6] x) => (float[1, 4, 5, 6] y) { c = Conv (x, w)  y = MeanVarianceNormalization (c) }"
    assert precisions(convert(parse(text, 9, w=randn(4, 4, 1, 1)), preset=preset))["c"] == "bfloat16"


def test_an_opset_that_cannot_be_raised_says_what_that_cost():
    text = """(float[1, 4, 5, 6] x) => (float[1, 4, 5, 6] y) {
        c = Conv (x, w)  d, mask = Dropout (c)  y = Mul (d, mask) }"""
    result = convert(parse(text, 7, w=randn(4, 4, 1, 1)))
    assert result.plan.opset == 7
    assert "1 Conv node stay float32: Dropout at d has a float mask" in result.notes[0]
