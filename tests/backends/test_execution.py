"""The emulation, and the operators that must work in full on both engines."""

import json
import subprocess
import sys

import ml_dtypes
import numpy as np
import onnx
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
    saved,
)

import bf16conv
from bf16conv import Error

both_engines = pytest.mark.parametrize("engine", ENGINES)


@both_engines
@pytest.mark.parametrize("body", ["y = ReduceSum (x)", "y = MatMul (x, x)"])
def test_ten_thousand_ones_sum_to_9984(engine, body):
    model = parse(f"(bfloat16[10000] x) => (bfloat16[1] y) {{ {body} }}")
    y = bf16conv.run(model, {"x": np.ones(10_000, ml_dtypes.bfloat16)}, engine=engine)["y"]
    assert (y.dtype, y.item()) == (ml_dtypes.bfloat16, 9984)


@both_engines
def test_every_node_rounds_its_output(engine):
    model = parse("(bfloat16[1] x, bfloat16[1] one) => (bfloat16[1] y) { a = Add (x, one) y = Add (a, one) }")
    assert bf16conv.run(model, {"x": [256.0], "one": [1.0]}, engine=engine)["y"].item() == 256


def test_a_node_that_breaks_its_schema_is_refused():
    model = parse("(bfloat16[1] x, float[1] z) => (float[1] y) { [mixed] y = Add (x, z) }")
    with pytest.raises(Error, match="'mixed': Add needs one type"):
        bf16conv.run(model, {"x": [1.0], "z": [1.0]})


@both_engines
def test_both_runs_get_the_same_noise(engine):
    model = between_matmuls("n = RandomNormalLike (a) b = Add (a, n)")
    assert 0 < bf16conv.diff(model, convert(model), engine=engine).outputs[0].rel_l2 < 0.01


def test_the_numpy_engine_needs_no_onnxruntime(tmp_path):
    path = saved(mlp(), tmp_path / "m.onnx")
    program = "import sys; sys.modules['onnxruntime'] = None; from bf16conv.cli import main; main()"
    subprocess.run([sys.executable, "-c", program, "convert", path, "--json", tmp_path / "r.json"], check=True)
    report = json.loads((tmp_path / "r.json").read_text())
    assert (report["engine"], report["verdict"]) == ("numpy", "pass")


GATES = {"LSTM": 4, "GRU": 3, "RNN": 1}
RECURRENT = [
    *((op, direction, "", "full") for op in GATES for direction in ("forward", "reverse", "bidirectional")),
    *((op, "bidirectional", ", clip = 0.4", "full") for op in GATES),
    *((op, "forward", "", "bare") for op in GATES),
    ("GRU", "bidirectional", ", linear_before_reset = 1", "full"),
    ("LSTM", "forward", ", input_forget = 1", "full"),
    ("RNN", "forward", ', activations = ["LeakyRelu"], activation_alpha = [0.3]', "full"),
]


def recurrent(op, direction, attributes, form):
    """`full` has every input and output. `bare` has only the required inputs, and the last state."""
    sides, rows = 1 + (direction == "bidirectional"), 6 * GATES[op]
    weights = {"w": randn(sides, rows, 5, scale=0.4), "r": randn(sides, rows, 6, scale=0.4)}
    feed, inputs, outputs, made = {"x": randn(7, 4, 5)}, "", "", '"", h'
    if form == "full":
        weights |= {"b": randn(sides, 2 * rows, scale=0.3), "n": np.int32([7, 1, 4, 0]), "h0": randn(sides, 4, 6)}
        outputs, made = ", float[?, ?, ?, ?] y", "y, h"
        if op == "LSTM":
            weights |= {"c0": randn(sides, 4, 6, seed=1), "p": randn(sides, 18, scale=0.3)}
            outputs, made = f"{outputs}, float[?, ?, ?] c", "y, h, c"
    text = f"""(float[?, ?, 5] x{inputs}) => (float[?, ?, ?] h{outputs}) {{
        [cell] {made} = {op} <hidden_size = 6, direction = "{direction}"{attributes}> (x, {", ".join(weights)}) }}"""
    return parse(text, 14, **weights), feed


@pytest.mark.parametrize("case", RECURRENT, ids=str)
def test_recurrent_ops_convert_and_run(case):
    model, feed = recurrent(*case)
    result = convert(model)
    assert (precisions(result)["cell"], result.plan.opset) == ("bfloat16", 22)
    assert_close(model, result, feed)


@pytest.mark.parametrize("case", RECURRENT, ids=str)
def test_recurrent_ops_expand(case):
    model, feed = recurrent(*case)
    exact = convert(model, expand_rnn=True, keep_fp32="*").model
    assert case[0] not in ops(exact)
    for name, expected in plain_run(model, feed).items():
        np.testing.assert_allclose(plain_run(exact, feed)[name], expected, atol=1e-5)
    result = convert(model, expand_rnn=True, target="tensorrt")
    assert {d.precision for d in result.plan.nodes.values() if d.op == "MatMul"} == {"bfloat16"}
    for scan in (node for node in result.model.graph.node if node.op_type == "Scan"):
        body = onnx.helper.get_node_attr_value(scan, "body")
        assert body.input[0].type.tensor_type.elem_type == onnx.TensorProto.FLOAT
    assert_close(model, result, feed)


@both_engines
@pytest.mark.parametrize("op", GATES)
def test_recurrent_ops_with_the_batch_first(op, engine):
    model, feed = recurrent(op, "bidirectional", "", "full")
    expected = plain_run(model, feed)
    model.graph.node[0].attribute.append(onnx.helper.make_attribute("layout", 1))
    for tensor in model.graph.initializer:
        if tensor.name in {"h0", "c0"}:
            tensor.CopyFrom(
                onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(tensor).swapaxes(0, 1), tensor.name)
            )
    actual = bf16conv.run(convert(model), {"x": feed["x"].swapaxes(0, 1)}, engine=engine)
    assert rel_l2(expected["y"].transpose(2, 0, 1, 3), actual["y"]) < 0.02
    assert rel_l2(expected["h"].swapaxes(0, 1), actual["h"]) < 0.02


LIGHT_OPS = [
    *(f'y = Pad <mode = "{mode}"> (c, pads)' for mode in ("constant", "reflect", "edge", "wrap")),
    "v = Constant <value_float = 2.5> () y = Pad (c, pads, v)",
    "i = Constant <value = int32[2] {-1, 0}> () y = Gather <axis = 2> (c, i)",
    "i = Constant <value = int64[2] {3, -2}> () y = Gather <axis = 1> (c, i)",
    """s = Constant <value_ints = [-1]> () e = Constant <value_ints = [-9]> () t = Constant <value_ints = [-2]> ()
    y = Slice (c, s, e, s, t)""",
    "y = MaxPool <kernel_shape = [2, 3], strides = [2, 2], ceil_mode = 1, pads = [1, 0, 0, 1]> (c)",
    "y = AveragePool <kernel_shape = [3, 3], strides = [2, 2], pads = [1, 1, 1, 1], count_include_pad = 1> (c)",
    "y = ConvTranspose <strides = [2, 2], group = 2, output_padding = [1, 0], pads = [1, 0, 1, 1]> (c, k)",
    'y = Conv <group = 2, dilations = [1, 1], strides = [2, 1], auto_pad = "SAME_LOWER"> (c, k)',
    "y = Erf (c)",
]


@pytest.mark.parametrize("body", LIGHT_OPS)
def test_ops_behind_a_convolution(body):
    text = f"""(float[1, 4, 5, 6] x) => (float[1, 4, ?, ?] z) {{ c = Conv (x, w) {body} z = Neg (y) }}"""
    model = parse(text, 19, w=randn(4, 4, 1, 1), k=randn(4, 2, 2, 3), pads=[0, 0, 1, 2, 0, 0, 2, 1])
    result = convert(model, target=ANY)
    assert precisions(result)["y"] == "bfloat16"
    assert_close(model, result, {"x": randn(1, 4, 5, 6)})


def test_a_detectors_head():
    text = """(float[1, 4, 40, 40] x, float[1, 6, 4] boxes, float[1, 1, 6] scores)
        => (float[?, 4, 2, 2] pooled, int64[?, 3] kept, int64[1, 1, 3] best) {
        [features] f = Conv (x, w)
        top, best = TopK (scores, three)
        kept = NonMaxSuppression (boxes, scores, three, half)
        column = Gather <axis = 1> (kept, two)
        image = Gather <axis = 1> (kept, zero)
        first = Gather (boxes, zero)
        rois = Gather (first, column)
        pooled = RoiAlign <output_height = 2, output_width = 2, spatial_scale = 0.03, sampling_ratio = 2>
            (f, rois, image)
    }"""
    model = parse(text, w=randn(4, 4, 1, 1), three=[3], half=np.float32([0.5]), two=2, zero=0)
    corners = np.abs(randn(1, 6, 2)) * 300 + 257
    scores = np.float32([[[0.9991, 0.9993, 0.9992, 0.9990, 0.9995, 0.9994]]])
    feed = {"x": randn(1, 4, 40, 40), "boxes": np.concatenate([corners, corners + 101], -1), "scores": scores}
    result = convert(model)
    assert precisions(result)["features"] == "bfloat16"
    assert_close(model, result, feed, 0.01)


def test_an_endless_loop_ends_a_run(monkeypatch):
    monkeypatch.setattr("bf16conv.backends.emulator.control.MAX_ITERATIONS", 50)
    text = """(float[1] x) => (float[1] y) { y = Loop ("", yes, x) <body = b (int64 i, bool c, float[1] s)
        => (bool d, float[1] t) { d = Identity (c) t = Neg (s) }> }"""
    with pytest.raises(Error, match="did not end within the limit of 50"):
        bf16conv.run(parse(text, yes=True), {"x": [1.0]})
