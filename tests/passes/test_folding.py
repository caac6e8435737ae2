"""Constants go into the weights before anything is rounded, and filters are rounded as a whole."""

import tracemalloc

import ml_dtypes
import numpy as np
import onnx
import pytest
from helpers import assert_close, cli, convert, ops, parse, plain_run, precisions, randn, rounded, saved, weight

import bf16conv
from bf16conv.ir.io.load import load
from bf16conv.ir.io.write import to_proto
from bf16conv.passes.fold import HARD_SIGMOID, HARD_SWISH, fold

F = np.float32
ARRAYS = {
    "w": randn(8, 4, 3, 3, scale=0.2),
    "grouped": randn(4, 4, 3, 3, scale=0.2),
    "b": randn(8),
    "g": randn(8, seed=1) + 2,
    "mean": randn(8, seed=2),
    "var": abs(randn(8, seed=3)) + 0.5,
    "channel": randn(8, 1, 1, seed=4) + 3,
    "column": randn(8, seed=5),
    "shape": [1, 8, 1, 1],
    "m": weight(10, 8),
    "t": weight(8, 10),
    "k": randn(8, 8, 1, 1, scale=0.3),
    **{
        name: F(number)
        for name, number in {"zero": 0, "one": 1, "three": 3, "six": 6, "sixth": 1 / 6, "level": 900}.items()
    },
}
IMAGE, ROWS = {"x": randn(1, 4, 10, 10)}, {"x": randn(5, 10)}
NORM = "BatchNormalization (c, g, b, mean, var)"


def network(body, feed=IMAGE, opset=17):
    dims = ", ".join(map(str, feed["x"].shape))
    free = ", ".join("?" * feed["x"].ndim)
    return parse(f"(float[{dims}] x) => (float[{free}] y) {{ {body} }}", opset, **ARRAYS)


FOLDED = {
    "BatchNormalization": (f"c = Conv (x, w, b)  y = {NORM}", IMAGE, ["Conv"]),
    "with no bias": (f"c = Conv (x, w)  n = {NORM}  y = Relu (n)", IMAGE, ["Conv", "Relu"]),
    "a chain": ("c = Conv (x, w)  d = Mul (three, c)  e = Sub (channel, d)  y = Div (e, channel)", IMAGE, ["Conv"]),
    "a reshaped bias": ("c = Conv (x, w)  r = Reshape (b, shape)  y = Add (c, r)", IMAGE, ["Conv"]),
    "ConvTranspose": (f"c = ConvTranspose <group = 2> (x, grouped)  y = {NORM}", IMAGE, ["ConvTranspose"]),
    "Gemm": (f"c = Gemm <transB = 1, alpha = 0.5, beta = 2.0> (x, t, b)  y = {NORM}", ROWS, ["Gemm"]),
    "MatMul": (f"p = MatMul (x, m)  c = Add (p, b)  y = {NORM}", ROWS, ["MatMul", "Add"]),
    "a hard swish": (
        "c = Conv (x, w)  a = Add (c, three)  l = Clip (a, zero, six)  p = Mul (c, l)  y = Div (p, six)",
        IMAGE,
        ["Conv", "HardSigmoid", "Mul"],
    ),
    "a hard swish, divided first": (
        "c = Conv (x, w)  a = Add (three, c)  l = Clip (a, zero, six)  p = Mul (l, sixth)  y = Mul (c, p)",
        IMAGE,
        ["Conv", "HardSigmoid", "Mul"],
    ),
}


@pytest.mark.parametrize("name", FOLDED)
def test_folding_keeps_float32_results(name):
    body, feed, left = FOLDED[name]
    model = network(body, feed)
    folded = to_proto(fold(linked := load(model), {HARD_SIGMOID, *(node.id for node in linked.graph.walk())}))
    assert [node.op_type for node in folded.graph.node] == left
    np.testing.assert_allclose(plain_run(folded, feed)["y"], plain_run(model, feed)["y"], rtol=1e-4, atol=1e-5)
    result = convert(model)
    assert ops(result.model).keys() - {"Cast"} == set(left)
    assert_close(model, result, feed, 0.01)


UNFOLDED = {
    "along a row of the image": "c = Conv (x, w)  y = Mul (c, column)",
    "read twice": f"c = Conv (x, w)  n = {NORM}  y = Add (n, c)",
    "a shared weight": f"c = Conv (x, w)  n = {NORM}  d = Conv <dilations = [1, 1]> (x, w)  y = Add (n, d)",
    "dividing by the result": "c = Conv (x, w)  y = Div (three, c)",
    "a level": "c = Conv (x, w)  y = Add (c, level)",
    "before a logarithm of 1 + x": "c = Conv (x, w)  a = Add (c, one)  y = Log (a)",
    "no hard swish": "c = Conv (x, w)  a = Add (c, three)  l = Clip (a, zero, six)  p = Mul (c, l)  y = Div (p, three)",
}


@pytest.mark.parametrize("name", UNFOLDED)
def test_what_must_not_be_folded(name):
    model = network(UNFOLDED[name])
    assert ops(convert(model).model) >= ops(model)


GATE = "c = Conv (x, w)  again = Neg (c)  a = Add (c, three)"  # read twice, or the Add would become a bias
UNSOUND = {
    "a shift that widens a gate": (f"{GATE}  l = Clip (a, zero, one)  y = Add (l, k)", np.zeros((3, 1, 1, 1, 1)), 1),
    "a negative upper bound": (f"{GATE}  l = Clip (a, zero, k)  y = Div (l, k)", -6, 1),
    "a weight that would overflow": ("c = Conv (x, huge)  y = Mul (c, k)", 1e25, 1e-20),
    "a weight that would vanish": ("c = Conv (x, tiny)  y = Mul (c, k)", 1e-25, 1e20),
}


@pytest.mark.parametrize("name", UNSOUND)
def test_no_fold_changes_a_float32_result(name):
    body, k, size = UNSOUND[name]
    arrays = ARRAYS | {"k": F(k), "huge": ARRAYS["w"] * F(1e20), "tiny": ARRAYS["w"] * F(1e-25)}
    model, feed = parse(f"(float[1, 4, 10, 10] x) => (float[] y) {{ {body} }}", **arrays), {"x": IMAGE["x"] * F(size)}
    folded = to_proto(fold(linked := load(model), {HARD_SIGMOID, *(node.id for node in linked.graph.walk())}))
    np.testing.assert_allclose(plain_run(folded, feed)["y"], plain_run(model, feed)["y"], rtol=1e-4, strict=True)


BLOCK = network(f"[conv] c = Conv (x, w, b)  [norm] n = {NORM}  r = Relu (n)  y = Conv (r, k)")


def test_the_id_of_a_folded_node_still_works(tmp_path):
    assert (
        "bfloat16: was folded into Conv at conv"
        in cli("explain", saved(BLOCK, tmp_path / "m.onnx"), "--filter", "norm").stdout
    )
    for options in ({"keep_fp32": "norm"}, {"rules": bf16conv.Rule(op="BatchNormalization", class_="fp32")}):
        result = convert(BLOCK, **options)
        assert (precisions(result)["conv"], precisions(result)["norm"], result.notes) == ("bfloat16", "float32", ())
    assert convert(BLOCK, force_narrow=["norm", "BatchNormalization"]).model == convert(BLOCK).model
    assert "BatchNormalization" not in ops(convert(BLOCK, keep_fp32="conv").model)


def test_blame_sees_through_a_fold():
    report = bf16conv.diff(BLOCK, convert(BLOCK), data=IMAGE, layers=True)
    assert [(layer.node, layer.tensor) for layer in report.layers[:2]] == [("conv", "n"), ("r", "r")]
    assert max(layer.rel_l2 for layer in report.layers) < 0.01 > report.culprits[0].effect


def test_the_verdict_does_not_trust_the_fold(monkeypatch):
    monkeypatch.setattr("bf16conv.passes.fold._along_weight", lambda host, weight, scale: np.ones((1, 1, 1, 1)))
    assert bf16conv.diff(BLOCK, bf16conv.convert(BLOCK), data=IMAGE, layers=True).verdict == "fail"


def stored(result, name):
    (tensor,) = (tensor for tensor in result.model.graph.initializer if tensor.name == name)
    return onnx.numpy_helper.to_array(tensor).astype(np.float32)


@pytest.mark.parametrize("shape", [(64, 1, 5, 5), (32, 16, 3, 3), (16, 256, 3, 3), (64, 32, 1, 1)])
def test_a_filters_errors_sum_to_about_zero(shape):
    w = randn(*shape) * (randn(*shape, seed=1) > -1)
    model = parse(f"(float[1, {shape[1]}, 5, 5] x) => (float[1, ?, ?, ?] y) {{ y = Conv (x, w) }}", w=w)
    together, alone = stored(convert(model), "w") - w, stored(convert(model, no_fold=True), "w") - w
    np.testing.assert_array_equal(alone, rounded(w) - w)
    assert np.linalg.norm(together.sum((1, 2, 3))) < 0.25 * np.linalg.norm(alone.sum((1, 2, 3)))
    assert np.linalg.norm(together) < 1.1 * np.linalg.norm(alone)
    assert (abs(together) <= abs(w) * 2**-7).all()


def test_a_filter_with_no_ordinary_numbers_is_left_as_it_rounds():
    w = randn(4, 1, 3, 3)
    w[:3, 0, 0, 0] = np.inf, np.nan, 3.4e38
    found = stored(
        bf16conv.convert(parse("(float[1, 1, 3, 3] x) => (float[1, 4, 1, 1] y) { y = Conv (x, w) }", w=w)), "w"
    )
    np.testing.assert_array_equal(found[:3, 0, 0, 0], [np.inf, np.nan, 2.0**126])
    np.testing.assert_array_equal(found[:2, 0, 1], w[:2, 0, 1].astype(ml_dtypes.bfloat16).astype("f"))


def test_no_fold_turns_it_all_off():
    assert ops(convert(BLOCK, no_fold=True).model)["BatchNormalization"] == 1


def test_folding_streams(tmp_path):
    arrays = {"w": randn(1024, 512, 3, 3), **{name: abs(randn(1024, seed=i)) for i, name in enumerate("gbmv")}}
    text = (
        "(float[1, 512, 3, 3] x) => (float[1, ?, 1, 1] y) { c = Conv (x, w)  y = BatchNormalization (c, g, b, m, v) }"
    )
    path = saved(model := parse(text, **arrays), tmp_path / "m.onnx", save_as_external_data=True, size_threshold=0)
    bf16conv.convert(BLOCK).save(tmp_path / "out.onnx")  # imports are no part of the measure
    tracemalloc.start()
    bf16conv.convert(path).save(tmp_path / "out.onnx")
    assert tracemalloc.get_traced_memory()[1] < arrays["w"].nbytes / 2
    tracemalloc.stop()
    feed = {"x": randn(1, 512, 3, 3)}
    assert (
        bf16conv.diff(model, tmp_path / "out.onnx", data=feed).outputs
        == bf16conv.diff(model, convert(model), data=feed).outputs
    )


@pytest.mark.parametrize("opset", [11, 17])
@pytest.mark.parametrize("name", ["a hard swish", "a hard swish, divided first"])
def test_a_target_whose_hard_sigmoid_is_slow_gets_a_hard_swish(name, opset):
    model = network(FOLDED[name][0], opset=opset)
    folded = to_proto(fold(linked := load(model), {HARD_SWISH, *(node.id for node in linked.graph.walk())}))
    np.testing.assert_allclose(plain_run(folded, IMAGE)["y"], plain_run(model, IMAGE)["y"], rtol=1e-4, atol=1e-5)
    for dtype in ("bfloat16", "float16"):
        result = convert(model, target="openvino", dtype=dtype)
        assert ops(result.model).keys() == {"Conv", "HardSwish", "Cast"}
        report = bf16conv.diff(model, result.model, data=IMAGE, layers=True)
        assert [layer.op for layer in report.layers] == ["Conv", "HardSwish"]
        assert 0 < report.outputs[0].rel_l2 < 0.01


@pytest.mark.parametrize(
    "tail",
    [
        "a = Add (c, three)  l = Clip (a, zero, six)  p = Mul (again, l)  y = Div (p, six)",
        "a = Add (c, one)  l = Clip (a, zero, six)  p = Mul (c, l)  y = Div (p, six)",
    ],
    ids=["a gate of another tensor", "another shift"],
)
def test_what_is_no_hard_swish_stays_as_exported_where_hard_sigmoid_is_slow(tail):
    model = network(f"c = Conv (x, w)  again = Neg (c)  {tail}")
    assert ops(convert(model, target="openvino").model) >= ops(model)


def test_a_file_for_any_runtime_says_where_its_spelling_is_slow():
    model = network(FOLDED["a hard swish"][0])
    fits = bf16conv.diff(model, convert(model)).to_dict()["conversion"]["runtimes"]
    assert {fit["name"]: fit["slowed_by"] for fit in fits if fit["slowed_by"]} == {"openvino": ["HardSigmoid"]}
