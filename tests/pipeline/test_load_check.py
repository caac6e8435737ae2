"""What the summary says of runtimes is true, and ONNX Runtime's optimiser takes what we write."""

import json
import random

import numpy as np
import onnx
import onnxruntime
import pytest
from faulty_runtime import Faulty
from helpers import (
    ANY,
    assert_close,
    between_matmuls,
    cli,
    convert,
    mlp,
    ops,
    parse,
    plain_run,
    precisions,
    randn,
    rel_l2,
    saved,
    weight,
)  # fmt: skip

import bf16conv
from bf16conv.backends.registry import REAL_RUNTIMES

LEVELS = onnxruntime.GraphOptimizationLevel.__members__.values()
CONSTANTS = {name: np.float32(value) for name, value in {"one": 1, "two": 2, "three": 3, "half": 0.5}.items()}
CONSTANTS |= {"eps": np.float32(1e-5), "g": 1 + randn(32) / 9, "h": randn(32), "root2": np.float32(2**0.5)}
CONSTANTS |= {"cubic": np.float32(0.044715), "slope": np.float32(0.7978845608), "quick": np.float32(1.702)}
MEAN = "ReduceMean <axes = [-1]>"
SPREAD = f"p = Pow (c, two)  v = {MEAN} (p)  e = Add (v, eps)  s = Sqrt (e)"
LAYER_NORM = f"m = {MEAN} (a)  c = Sub (a, m)  {SPREAD}  n = Div (c, s)  k = Mul (n, g)  b = Add (k, h)"
FUSIONS = {
    "LayerNorm": LAYER_NORM,
    "LayerNorm with two Subs": LAYER_NORM.replace("n = Div (c,", "d = Sub (a, m)  n = Div (d,"),
    "LayerNorm behind a Cast": "u = Cast <to = 1> (a)  " + LAYER_NORM.replace("(a", "(u"),
    "LayerNorm of a sum": "u = Add (a, x)  " + LAYER_NORM.replace("(a", "(u"),
    "LayerNorm with a residual": LAYER_NORM.replace("b = Add (k, h)", "l = Add (k, h)  b = Add (l, a)"),
    "RMSNorm": SPREAD.replace("(c,", "(a,") + "  n = Div (a, s)  b = Mul (n, g)",
    "RMSNorm by inverse": f"c = Cast <to = 1> (a)  {SPREAD}  i = Div (one, s)  n = Mul (c, i)  b = Mul (g, n)",
    "Gelu": "d = Div (a, root2)  e = Erf (d)  f = Add (e, one)  m = Mul (a, f)  b = Mul (m, half)",
    "FastGelu": """p = Pow (a, three)  c = Mul (p, cubic)  s = Add (a, c)  u = Mul (s, slope)  t = Tanh (u)
        f = Add (t, one)  m = Mul (a, half)  b = Mul (m, f)""",
    "QuickGelu": "m = Mul (a, quick)  s = Sigmoid (m)  b = Mul (a, s)",
    "transposed MatMul": "t = Transpose <perm = [1, 0]> (a)  p = MatMul (a, t)  q = Mul (p, half)  b = MatMul (q, a)",
    "biased Softmax": "s = Add (a, h)  b = Softmax (s)",
}


def assert_optimises(model):
    """The CPU has few 16-bit kernels, and looks for them only after it has optimised the graph."""
    for level in LEVELS:
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level, options.log_severity_level = level, 4
        try:
            onnxruntime.InferenceSession(model.SerializeToString(), options, enable_fallback=False)
        except Exception as error:
            assert "NOT_IMPLEMENTED" in str(error), level


def fusable(body, opset=17):
    return between_matmuls(body, opset, **{name: value for name, value in CONSTANTS.items() if f"{name}" in body})


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("target", ["ort-cuda", "onnx"])
@pytest.mark.parametrize("name", FUSIONS)
def test_no_fusion_mixes_two_types(name, target, dtype):
    model = fusable(FUSIONS[name])
    assert_optimises(convert(model, target=target, dtype=dtype).model)
    ids, pick = list(bf16conv.convert(model).plan.nodes), random.Random(name)
    cuts = [(ids[:cut], ids[cut:]) for cut in range(1, len(ids))]
    for kept, forced in [*cuts, *(pair[::-1] for pair in cuts), (pick.sample(ids, 2), []), (ids[1:-1], [])]:
        assert_optimises(bf16conv.convert(model, target=target, dtype=dtype, keep_fp32=kept, force_narrow=forced).model)


def test_a_fence_changes_no_value_and_is_left_out_where_the_types_agree():
    model = fusable(LAYER_NORM)
    result = convert(model, target="ort-cuda")
    assert ops(result.model)["Reshape"] == 1
    assert_close(model, result, {"x": randn(4, 32)})
    assert not ops(convert(model, force_narrow="*").model)["Reshape"]


def test_a_bfloat16_clip_is_a_valid_graph_to_onnxruntime():
    result = convert(
        between_matmuls("[it] b = Clip (a, half, two)", 13, half=np.float32(0.5), two=np.float32(2)), target=ANY
    )
    assert (precisions(result)["it"], result.plan.opset) == ("bfloat16", 16)
    assert_optimises(result.model)


@pytest.mark.parametrize(
    "equation",
    ["ij,jk->ik", "ij,kj", "bhqd,bhkd->bhqk", "bqhd,bkhd->hbkq", "abc,cde->abde", "abcd,cde->abe", "i,i->", "bi,bi->b"],
)
def test_an_einsum_becomes_a_matmul_at_a_portable_opset(equation):
    sizes = dict(zip("abcdehijkq", [2, 3, 4, 5, 6, 2, 7, 3, 4, 6], strict=True))
    first, second = ([sizes[label] for label in term] for term in equation.partition("->")[0].split(","))
    feed = {"x": np.abs(randn(*first)), "z": np.abs(randn(*second, seed=1))}
    made = np.einsum(equation, *feed.values()).shape
    node = f'[it] y = Einsum <equation = "{equation}"> (x, z)'
    model = parse(f"(float{first} x, float{second} z) => (float{list(made) or ''} y) {{ {node} }}")
    result = convert(model)
    assert (precisions(result)["it"], result.plan.opset) == ("bfloat16", 17)
    assert_close(model, result, feed)
    assert bf16conv.diff(model, result, data=feed, layers=True).culprits[0].node.startswith("it")
    assert "Einsum" in ops(convert(model, dtype="float16").model)


def test_any_other_einsum_stays_float32_at_its_opset():
    model = between_matmuls('[it] b = Einsum <equation = "ij,ij,j->ij"> (a, a, g)', g=randn(32))
    result = convert(model)
    assert (precisions(result)["it"], result.plan.opset) == ("float32", 17)


def test_an_old_softmax_still_takes_an_empty_tensor():
    text = "(float[N, M, 32] x) => (float[N, M, 32] y) { a = MatMul (x, w)  y = Softmax <axis = 1> (a) }"
    result = convert(parse(text, 11, w=weight(32, 32)))
    assert bf16conv.run(result, {"x": randn(2, 0, 32)})["y"].shape == (2, 0, 32)


def summary(model, tmp_path, *flags):
    done = cli("convert", saved(model, tmp_path / "m.onnx"), "--json", tmp_path / "r.json", "-v", *flags)
    report = json.loads((tmp_path / "r.json").read_text())
    return done.stdout, {fit["name"]: fit for fit in report["conversion"]["runtimes"]}, report


def test_the_summary_names_the_gpu_that_bfloat16_needs(tmp_path):
    text, fits, _ = summary(mlp(), tmp_path, "--target", "tensorrt")
    assert "needs compute capability 8.0, or for an older GPU such as a T4, --dtype float16" in text
    assert fits["tensorrt"]["compute_capability"] == 8
    assert "capability" not in summary(mlp(), tmp_path, "--target", "tensorrt", "--dtype", "float16")[0]


@pytest.mark.parametrize(
    ("body", "lacks"),
    [
        (
            'at = Unsqueeze (first, first)  r = Slice (a, first, one)  b = ScatterND <reduction = "add"> (a, at, r)',
            "ScatterND with a reduction",
        ),
        ("u = Cast <to = 12> (a)  b = Cast <to = 1> (u)", "uint32 tensors"),
        (
            "t = ArgMax <keepdims = 0> (g)  u = Unsqueeze (t, first)  s = ReduceSum (a, u)  b = Add (a, s)",
            "reduction whose axes are computed",
        ),
        ("u = Reshape (one, one)  s = ReduceSum (a, u)  b = Add (a, s)", "reduction whose axes are computed"),
        ("i = Identity (one)  u = Cast <to = 7> (i)  s = ReduceSum (a, u)  b = Add (a, s)", ""),
        (
            "t = ArgMax <keepdims = 0> (g)  u = Unsqueeze (t, first)  s = Unsqueeze (a, u)  b = Squeeze (s, first)",
            "Unsqueeze whose axes depend on the data",
        ),
        ("u = Reshape (first, one)  s = Unsqueeze (a, u)  b = Squeeze (s, first)", ""),
        ("b, mean = LayerNormalization (a, g, g)", "LayerNormalization that gives its statistics"),
        ("s = ReduceSum (a, one)  b = Add (a, s)", ""),
    ],
)
def test_no_runtime_is_named_that_would_refuse_the_original(body, lacks, tmp_path):
    model = between_matmuls(body, first=np.array([0]), one=np.array([1]), g=np.float32([1, *[0] * 31]))
    if "ArgMax" in body:
        model.graph.input.append(onnx.helper.make_tensor_value_info("g", 1, [32]))
    fit = summary(model, tmp_path, "--no-verify", "--target", "tensorrt")[1]["tensorrt"]
    assert (fit["stopped_by"] or "") == lacks
    assert not fit["target_helps"]


@pytest.mark.loads
@pytest.mark.parametrize(("target", "runtime"), [("ort-cpu", "ONNX Runtime"), ("openvino", "OpenVINO")])
def test_an_installed_runtime_loads_the_file(target, runtime, tmp_path):
    text, fits, _ = summary(mlp(), tmp_path, "--target", target)
    assert f"Loads on: {target} ({runtime} " in text
    assert "Should load" not in text
    assert fits[target]["loaded_in"].startswith(runtime)


@pytest.mark.loads
def test_a_target_that_refuses_the_result_fails(tmp_path):
    table = {"version": 1, "name": "ort-cpu", "source": "too hopeful", "max_opset": 17}
    table["kernels"] = {op: [{"types": {"*": ["float", "bfloat16"]}}] for op in ("MatMul", "Relu", "Cast")}
    (tmp_path / "t.json").write_text(json.dumps(table))
    text, fits, report = summary(mlp(), tmp_path, "--target", tmp_path / "t.json")
    assert report["verdict"] == "fail"
    assert "ort-cpu takes the original, and refuses the result" in report["findings"][0]
    assert "Not on: ort-cpu (refused it" in text
    assert "NOT_IMPLEMENTED" in fits["ort-cpu"]["refusal"]


@pytest.mark.loads
def test_a_runtime_that_cannot_start_has_refused_nothing(tmp_path, monkeypatch):
    monkeypatch.setitem(REAL_RUNTIMES, "ort-cuda", Faulty("finds no GPU"))
    _, fits, report = summary(mlp(), tmp_path, "--target", "ort-cuda")
    assert (report["verdict"], fits["ort-cuda"]["refusal"], fits["ort-cuda"]["stopped_by"]) == ("pass", None, None)


def test_convs_that_the_target_blocks_are_no_success(tmp_path):
    text = "(float[1, 8, 9, 9] x) => (float[] y) { c = Conv (x, w)  y = MaxPool <kernel_shape = [2, 2]> (c) }"
    _, _, report = summary(parse(text, w=randn(8, 8, 3, 3)), tmp_path, "--target", "ort-cuda")
    assert report["verdict"] == "warn"
    assert "does not accept bfloat16 at opset 17); --dtype float16 would convert them" in report["findings"][0]


def test_large_external_tensors_start_on_a_page(tmp_path):
    text = "(float[4, 33] x) => (float[4, 601] y) { a = MatMul (x, u)  b = MatMul (a, v)  y = MatMul (b, w) }"
    model = parse(text, u=weight(33, 35), v=weight(35, 999), w=weight(999, 601))
    bf16conv.convert(model).save(path := tmp_path / "m.onnx", external_data=True)
    tensors = onnx.load(path, load_external_data=False).graph.initializer
    offsets = {t.name: int(onnx.external_data_helper.ExternalDataInfo(t).offset) for t in tensors}
    assert offsets == {"u": 0, "v": 4096, "w": 2 * 65536}
    assert rel_l2(plain_run(model, feed := {"x": randn(4, 33)})["y"], bf16conv.run(path, feed)["y"]) < 0.01


PACKED = np.random.default_rng(0).integers(0, 256, (96, 1, 16), np.uint8)
CONTRIB = {  # each reads a[4, 32], and does this many multiply-adds
    'com.microsoft.FusedGemm <activation = "Relu"> (a, w)': 4 * 32 * 96,
    "com.microsoft.TransposeMatMul (a, w)": 4 * 32 * 96,
    "com.microsoft.MatMulNBits <K = 32, N = 96, bits = 4, block_size = 32> (a, packed, scales)": 4 * 32 * 96,
    "com.microsoft.MoE <k = 2> (a, router, up, , down)": 4 * 2 * (32 * 64 + 64 * 32),
    'com.microsoft.FusedConv <activation = "Relu"> (image, filters)': 8 * 4 * 4 * 8 * 9,
}


@pytest.mark.parametrize("call", CONTRIB)
def test_the_share_counts_contrib_ops(call, tmp_path):
    constants = {"w": weight(32, 96), "packed": PACKED, "scales": np.full(96, 0.02, np.float32), "router": randn(4, 3)}
    constants |= {"up": randn(3, 64, 32) / 6, "down": randn(3, 32, 64) / 8, "filters": randn(8, 8, 3, 3)}
    inputs = "float[4, 32] x, float[1, 8, 6, 6] image"
    call_text = call.replace(", ,", ', "",')
    text = f"({inputs}) => (float[] y, float[4, 32] a) {{ a = MatMul (x, first)  [it] y = {call_text} }}"
    model = parse(text, first=weight(32, 32), **constants)
    conversion = summary(model, tmp_path, "--no-verify", "--keep-fp32", "it")[2]["conversion"]
    assert conversion["narrow_share"] == pytest.approx(4096 / (4096 + CONTRIB[call]))
    assert conversion["uncounted"] == []
    result = convert(model, checker=False, dtype="float16")
    assert precisions(result)["it"] == "float16"
    assert bf16conv.diff(model, result, tolerance=0.01).passed


def test_a_share_says_which_ops_it_leaves_out(tmp_path):
    model = between_matmuls("b = custom.Mixer (a, big)", big=weight(32, 32))
    model.graph.value_info.append(onnx.helper.make_tensor_value_info("b", 1, [4, 32]))
    text, _, report = summary(model, tmp_path, "--no-verify")
    assert "100% of the multiply-adds in bfloat16 (not counting Mixer)" in text
    assert report["conversion"]["uncounted"] == ["Mixer"]


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_a_layer_normalization_from_before_its_opset(dtype):
    model = between_matmuls("[it] b = LayerNormalization <axis = -1> (a, g, h)", 12, g=1 + randn(32) / 9, h=randn(32))
    result = convert(model, checker=False, dtype=dtype)
    assert precisions(result)["it"] == dtype
    assert_close(model, result, {"x": randn(4, 32)})


def test_a_use_that_the_target_refuses_in_16_bits_stays_float32():
    def precision(lengths):
        node = f"[it] y = LSTM <hidden_size = 16> (x, w, w{lengths})"
        text = f"(float[3, 1, 16] x, int32[1] n) => (float[3, 1, 1, 16] y) {{ {node} }}"
        return precisions(convert(parse(text, w=randn(1, 64, 16)), target="tensorrt", dtype="float16"))["it"]

    assert (precision(""), precision(', "", n')) == ("float16", "float32")


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_sparse_segments_need_no_scatter_on_tensorrt(dtype):
    call = "ai.onnx.converters.tensorflow.SparseSegmentSqrtN (table, ids, segments)"
    model = parse(f"(int32[N] ids, int64[N] segments) => (float[?, 32] y) {{ y = {call} }}", table=weight(64, 32))
    assert "ScatterElements" not in ops(convert(model, target="tensorrt", dtype=dtype).model)
    assert "ScatterElements" in ops(convert(model, target="openvino", dtype=dtype).model)
