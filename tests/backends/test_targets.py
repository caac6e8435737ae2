"""A converted model loads on its target."""

import json
import subprocess
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from helpers import (
    ANY,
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
    stored_types,
    weight,
)

import bf16conv
from bf16conv.backends.openvino import _takes_bf16

ROOT = Path(__file__).parents[2]
FEED = {"x": randn(1, 32, 16, 16)}


def convnet(body, channels=32):
    text = f"(float[1, 32, 16, 16] x) => (float[1, {channels}, ?, ?] y) {{ [conv] c = Conv (x, w) [it] {body} }}"
    return parse(text, w=randn(channels, 32, 3, 3, scale=0.05), g=randn(32) ** 2, k=randn(32, 32, 1, 1))


def test_ort_cpu_halves_the_file_and_loads_in_a_default_session():
    model = convnet("n = RandomUniformLike <high = 1e-6> (c)  y = Add (c, n)")
    result = convert(model, target="ort-cpu")
    assert result.plan.opset == 17
    assert stored_types(result.model)["w"] == "bfloat16"
    assert "no faster" in result.notes[0]
    assert rel_l2(plain_run(model, FEED)["y"], plain_run(result.model, FEED, optimised=True)["y"]) < 0.01


@pytest.mark.parametrize(
    ("target", "body"),
    [
        ("tensorrt", "y = HardSwish (c)"),
        ("tensorrt", "y = ConvTranspose (c, k)"),
        ("ort-cuda", "n = BatchNormalization (c, g, g, g, g)  y = Mul (n, c)"),
    ],
)
def test_an_op_that_the_target_lacks_stays_float32(target, body):
    model = convnet(body + "  z = Conv (y, k)")
    model.graph.output[0].name = "z"
    assert precisions(convert(model, target=ANY))["it"] == "bfloat16"
    nodes = convert(model, target=target).plan.nodes
    assert (nodes["conv"].precision, nodes["it"].precision) == ("bfloat16", "float32")
    assert f"{target} has no bfloat16" in nodes["it"].reason


def test_a_node_that_the_opset_would_move_off_the_gpu_is_weighed():
    model = convnet("y = MaxPool <kernel_shape = [2, 2]> (c)")
    weighed = convert(model, target="ort-cuda")
    assert weighed.plan.opset == 17
    assert "1 MaxPool node would move to ort-cpu" in weighed.notes[0]
    forced = convert(model, target="ort-cuda", force_narrow="Conv")
    assert forced.plan.opset == 22
    assert "1 MaxPool node run on ort-cpu" in forced.notes[0]


def test_the_opset_never_leaves_a_node_without_a_kernel():
    model = convnet("s = Flatten (c)  b = Multinomial (s)  y = Relu (c)")
    result = convert(model, target="ort-cuda", force_narrow="Conv")
    assert result.plan.opset == 17
    assert "ort-cuda has no" in result.notes[0]


def test_the_summary_says_where_the_file_loads(tmp_path):
    text = cli(
        "convert",
        saved(convnet("y = HardSwish (c)"), tmp_path / "m.onnx"),
        "--no-verify",
        "-v",
        "--force-narrow",
        "HardSwish",
    ).stdout
    assert "Should load on: ort-cuda (needs compute capability 8.0" in text
    assert "tensorrt (has no bfloat16 HardSwish; use --target tensorrt)" in text


def test_no_target_is_advised_for_an_op_that_the_runtime_lacks_altogether(tmp_path):
    lines = cli("convert", saved(convnet("d = Det (c) y = Relu (c)"), tmp_path / "m.onnx"), "--no-verify", "-v").stdout
    assert "openvino (has no Det)" in lines


@pytest.mark.parametrize(("opset", "advice"), [(24, "; use --target tensorrt"), (25, "")])
def test_a_target_is_advised_for_an_opset_only_if_we_raised_it(opset, advice, tmp_path):
    model = between_matmuls('[it] b = Einsum <equation = "ij,ij,j->ij"> (a, a, g)', opset, g=randn(32))
    done = cli("convert", saved(model, tmp_path / "m.onnx"), "--no-verify", "--force-narrow", "it", "-v")
    assert f"tensorrt (has no opset 28{advice})" in done.stdout


def test_a_target_of_the_users_own(tmp_path):
    both = [{"types": {"*": ["float", "bfloat16"]}}]
    table = {"version": 1, "name": "npu", "source": "its manual", "max_opset": 17}
    (path := tmp_path / "npu.json").write_text(json.dumps(table | {"kernels": {"MatMul": both, "Cast": both}}))
    assert convert(mlp(), target=path).plan.nodes["relu"].reason == "npu has no bfloat16 kernel for Relu"
    path.write_text(json.dumps(table | {"kernel": {}}))
    with pytest.raises(bf16conv.Error, match=r"npu.json: unknown key 'kernel'. Did you mean 'kernels'"):
        bf16conv.convert(mlp(), target=path)


def test_the_script_regenerates_a_usable_table(tmp_path):
    subprocess.run([sys.executable, ROOT / "scripts" / "ort_targets.py", tmp_path], check=True)
    assert convert(mlp(), target=tmp_path / "ort-cpu.json").model == convert(mlp(), target="ort-cpu").model


@pytest.mark.parametrize("narrow_all_io", [False, True])
def test_openvino_confirms_the_emulated_error(narrow_all_io):
    model = convnet("n = BatchNormalization (c, g, g, g, g)  y = Relu (n)")
    result = convert(model, target="openvino", narrow_all_io=narrow_all_io)
    emulated, real = (bf16conv.diff(model, result, data=FEED, engine=engine) for engine in ("numpy", "openvino"))
    # OpenVINO may skip the rounding of a result that is widened at once, so its error can be the smaller.
    assert 0.5 < real.outputs[0].rel_l2 / emulated.outputs[0].rel_l2 < 2
    assert real.verdict == ("pass" if _takes_bf16() else "warn")


def test_openvino_takes_and_gives_bfloat16_bit_for_bit():
    """Whole numbers times powers of two, whose products no CPU has to round. Some lie beyond float16's range."""
    rng = np.random.default_rng(0)
    x = np.float32(rng.integers(-2, 3, (4, 32)) * 2.0 ** np.array([[-40], [0], [3], [40]]))
    w = np.float32(rng.integers(-2, 3, (32, 32)))
    model = parse("(float[4, 32] x) => (float[4, 32] y) { y = MatMul (x, w) }", w=w)
    y = bf16conv.run(convert(model, target="openvino", narrow_all_io=True), {"x": x}, engine="openvino")["y"]
    assert y.dtype == ml_dtypes.bfloat16
    np.testing.assert_array_equal(y.astype(np.float32), x @ w)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_a_mask_that_is_saturated_at_run_time_still_masks_on_openvino(dtype):
    text = """(float[4, 32] x, float[4, 32] keep) => (float[4, 32] y) {
        s = MatMul (x, w)  i = Sub (one, keep)  k = Mul (i, low)  t = Add (s, k)
        p = Softmax (t)  y = MatMul (p, w) }"""
    model = parse(text, w=weight(32, 32), one=np.float32(1), low=np.finfo(np.float32).min)
    result = convert(model, target="openvino", dtype=dtype, keep_fp32="Mul")
    assert (ops(result.model)["Clip"], ops(result.model)["IsInf"]) == (1, 0)  # IsInf goes wrong only on some CPUs
    data = {"x": randn(4, 32), "keep": np.float32(randn(4, 32, seed=1) > 0)}
    assert bf16conv.diff(model, result, data=data, engine="openvino").outputs[0].rel_l2 < 0.02


@pytest.mark.parametrize(("scale", "blamed"), [(1, True), (1e-6, False)])
def test_a_native_run_says_that_it_does_not_share_random_numbers(scale, blamed):
    text = """(float[4, 32] x) => (float[4, 32] y) {
        noise = RandomUniformLike (x)  s = Mul (noise, scale)  y = Add (x, s) }"""
    model = parse(text, scale=np.float32(scale))
    report = bf16conv.diff(model, model, data={"x": randn(4, 32)}, engine="openvino")
    assert any("other random numbers at 'noise'" in finding for finding in report.findings) == blamed


@pytest.mark.parametrize("runtime", ["openvino", "ort-cpu"])
def test_bench_prints_a_ratio_and_its_spread(runtime, tmp_path):
    path = saved(mlp(), tmp_path / "m.onnx")
    cli("convert", path, "--target", runtime, "--narrow-all-io", "--no-verify")
    done = cli("bench", path, tmp_path / "m.bf16.onnx", "--runtime", runtime, "--rounds", 3)
    _, _, ratio, low, _, high = done.stdout.splitlines()[2].split()
    assert 0 < float(low) <= float(ratio.removesuffix("x")) <= float(high)


def test_bench_says_when_the_cpu_has_no_bfloat16(tmp_path, monkeypatch):
    monkeypatch.setattr("bf16conv.backends.openvino.cpu_has_bf16", lambda: False)
    path = saved(mlp(), tmp_path / "m.onnx")
    assert "far slower" in cli("bench", path, path, "--rounds", 3).stdout
