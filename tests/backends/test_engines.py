"""Verifying on a real runtime: the figures are its own, and its faults are findings."""

import json
from contextlib import closing

import numpy as np
import onnxruntime
import pytest
from faulty_runtime import Faulty, telemetry_after_loading
from helpers import assert_refused, cli, mlp, parse, plain_run, randn, rel_l2, saved, weight

import bf16conv
from bf16conv.backends.registry import REAL_RUNTIMES
from bf16conv.backends.tensorrt import TensorRtPlugin

DATA = [{"x": randn(8, 32, seed=seed)} for seed in range(2)]


def codes(report):
    return {each["code"]: each for each in report.to_dict()["diagnostics"]}


def on_faulty(fault, monkeypatch):
    monkeypatch.setitem(REAL_RUNTIMES, "faulty", Faulty(fault))
    return {"engine": "faulty", "data": DATA}


def pooling():
    """The mean of a map fits float16, and its sum does not."""
    text = """(float[1, 4, 64, 64] x) => (float[1, 4, 1, 1] y) {
        [first] a = Conv (x, w)  [relu] b = Relu (a)  [pool] c = GlobalAveragePool (b)  [last] y = Conv (c, v)
    }"""
    model = parse(text, w=np.abs(randn(4, 4, 1, 1)), v=np.abs(randn(4, 4, 1, 1, seed=1)))
    return model, {"x": 20 + randn(1, 4, 64, 64)}


def test_the_cpu_engine_gives_what_a_default_session_does():
    result = bf16conv.convert(mlp(), dtype="float16")
    report = bf16conv.diff(mlp(), result, data=DATA[0], engine="ort-cpu")
    expected = rel_l2(plain_run(mlp(), DATA[0])["y"], plain_run(result.model, DATA[0], optimised=True)["y"])
    assert report.outputs[0].rel_l2 == pytest.approx(expected, rel=1e-3)
    assert f"measured on ONNX Runtime {onnxruntime.__version__} (an " in str(report).splitlines()[0]
    assert report.to_dict()["ran_on"]["how"] == "measured"


def test_the_default_engine_says_that_it_emulates(tmp_path):
    report = bf16conv.diff(mlp(), bf16conv.convert(mlp()), data=DATA)
    report.save_html(tmp_path / "r.html")
    assert str(report).splitlines()[0] == "PASSED on 2 batches, emulated"
    assert "on 2 batches, emulated" in (tmp_path / "r.html").read_text()
    assert report.to_dict()["ran_on"]["how"] == "emulated"


def test_a_file_that_the_runtime_refuses_fails():
    report = bf16conv.diff(mlp(), bf16conv.convert(mlp()), data=DATA, engine="ort:CPU")
    assert report.verdict == "fail"
    assert "NOT_IMPLEMENTED" in report.findings[0]
    assert "runtime_wrong_in_float32" not in codes(report)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_16_bit_inputs_and_outputs_reach_the_runtime(dtype):
    result = bf16conv.convert(mlp(), dtype=dtype, target="ort-cpu", narrow_all_io=True)
    with bf16conv.Session(result, engine="ort-cpu") as session:
        actual = session.run(DATA[0])["y"]
    assert actual.dtype.name == dtype
    assert 0 < rel_l2(plain_run(mlp(), DATA[0])["y"], actual) < 0.01


@pytest.mark.parametrize(
    ("engine", "words"),
    [
        ("ort:QNN", ["QNN provider is not installed", "This build has", "CPU"]),
        ("ort-cuda,use_tf32=0", ["CUDA provider", "pip install '.[gpu]'"]),
        ("tensorrt", ["TensorRT-RTX is not installed", "onnxruntime-ep-nv-tensorrt-rtx"]),
        ("ort-webgp", ["unknown engine", "ort-webgpu"]),
        ("openvino,a=1", ["takes only INFERENCE_PRECISION_HINT=f32"]),
    ],
)
def test_an_engine_that_cannot_start_is_refused_before_anything_is_written(engine, words, tmp_path):
    path = saved(mlp(), tmp_path / "m.onnx")
    assert_refused(cli("convert", path, "--engine", engine), *words)
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize(("fault", "words"), [("crashes", "it crashed"), ("hangs", "no answer in 3 seconds")])
def test_a_crash_or_a_hang_is_a_finding(fault, words, monkeypatch):
    options = on_faulty(fault, monkeypatch)
    REAL_RUNTIMES["faulty"].machine()
    monkeypatch.setenv("BF16CONV_TIMEOUT", "3" if fault == "hangs" else "60")
    report = bf16conv.diff(mlp(), bf16conv.convert(mlp(), dtype="float16"), **options)
    assert report.verdict == "fail"
    assert words in codes(report)["crash"]["text"]


@pytest.mark.parametrize(("fault", "blamed"), [("always doubles", True), ("always crashes", True), ("doubles", False)])
def test_a_runtime_that_is_wrong_in_float32_takes_the_blame(fault, blamed, monkeypatch):
    report = bf16conv.diff(mlp(), bf16conv.convert(mlp(), dtype="float16"), **on_faulty(fault, monkeypatch))
    assert report.verdict == "fail"
    assert ("conversion is not to blame" in report.findings[0]) == blamed


@pytest.mark.parametrize(
    ("fault", "converts", "has_fix"),
    [("always doubles", False, False), ("always doubles", True, False), ("doubles", True, True)],
)
def test_layers_name_a_runtimes_own_fault_and_offer_float32_only_if_it_helps(fault, converts, has_fix, monkeypatch):
    other = bf16conv.convert(mlp(), dtype="float16") if converts else mlp()
    report = bf16conv.diff(mlp(), other, layers=True, **on_faulty(fault, monkeypatch))
    said = codes(report)["runtime_deviates"]
    assert (said["node"], "--keep-fp32" in said["text"]) == (report.layers[0].node, has_fix)


def test_nothing_is_searched_on_a_runtime_that_is_wrong_in_float32(monkeypatch):
    result = bf16conv.tune(mlp(), dtype="float16", **on_faulty("always doubles", monkeypatch))
    assert (result.passed, result.report.to_dict()["tuning"]["trials"]) == (False, 0)
    assert codes(result.report)["runtime_wrong_in_float32"]["figures"]["error"] == pytest.approx(1)


@pytest.mark.loads
def test_a_load_check_that_timed_out_says_so(tmp_path, monkeypatch):
    monkeypatch.setitem(REAL_RUNTIMES, "ort-cpu", Faulty("hangs at loading"))
    monkeypatch.setattr("bf16conv.pipeline.load_check._PATIENCE", 1)
    text = cli("convert", saved(mlp(), tmp_path / "m.onnx"), "--target", "ort-cpu").stdout
    assert "Not known for: ort-cpu (the load check timed out after 1 seconds)" in text
    assert "Should load" not in text


def test_a_runtimes_process_has_its_telemetry_off(monkeypatch):
    monkeypatch.delenv("ORT_DISABLE_TELEMETRY")
    from bf16conv.backends.worker import Worker

    with closing(Worker()) as worker:
        worker.make(60, telemetry_after_loading)
        assert worker.call(60, "upper") == "1"


def test_webgpu_adds_in_float16(webgpu):
    """Ones stop adding up at 2,048, which shows that its own kernels ran."""
    model = parse("(float[8, 4096] x) => (float[8, 8] y) { y = MatMul (x, w) }", w=np.ones((4096, 8), np.float32))
    result = bf16conv.convert(model, dtype="float16", force_narrow="*")
    report = bf16conv.diff(model, result, data={"x": np.ones((8, 4096), np.float32)}, engine=webgpu)
    assert (report.verdict, report.outputs[0].rel_l2) == ("fail", pytest.approx(0.5))
    assert "WebGPU provider" in str(report).splitlines()[0]
    assert report.to_dict()["fallback"] == {"nodes": [], "share": 0}


def test_layers_name_where_webgpu_first_goes_wrong(webgpu):
    model, feed = pooling()
    careless = bf16conv.convert(model, dtype="float16", force_narrow="*")
    report = bf16conv.diff(model, careless, data=feed, engine=webgpu, layers=True)
    keep = codes(report)["runtime_deviates"]["figures"]["keep_fp32"]
    assert keep == ["pool"]
    layers = {layer.node: layer for layer in report.layers}
    assert layers["relu"].rel_l2 < 0.002
    assert layers["pool"].rel_l2 > 100 * layers["pool"].emulated_rel_l2
    mended = bf16conv.convert(model, dtype="float16", force_narrow="*", keep_fp32=keep)
    assert bf16conv.diff(model, mended, data=feed, engine=webgpu, tolerance=0.005).passed


def test_nodes_that_fall_back_to_the_cpu_are_reported(webgpu):
    """The provider's own option puts one there, which also shows that options arrive."""
    text = "(float[8, 32] x) => (float[8, 96] y) { [small] a = MatMul (x, u)  b = Relu (a)  [large] y = MatMul (b, v) }"
    model = parse(text, u=weight(32, 32), v=weight(32, 96))
    report = bf16conv.diff(model, model, data=DATA, engine=f"{webgpu},forceCpuNodeNames=large")
    assert report.to_dict()["fallback"] == {"nodes": [{"node": "large", "op": "MatMul"}], "share": 0.75}
    assert (report.verdict, codes(report)["ran_on_cpu"]["node"]) == ("warn", "large")


def test_bench_runs_on_webgpu(webgpu, tmp_path):
    path = saved(mlp(), tmp_path / "m.onnx")
    bf16conv.convert(path, dtype="float16", narrow_all_io=True).save(tmp_path / "h.onnx")
    done = cli("bench", path, tmp_path / "h.onnx", "--runtime", webgpu, "--rounds", 3, "--json", tmp_path / "b.json")
    assert done.exit_code == 0
    assert [t["seconds"] > 0 for t in json.loads((tmp_path / "b.json").read_text())["timings"]] == [True, True]


@pytest.mark.parametrize("is_off", [False, True])
@pytest.mark.parametrize(("runtime", "option"), [(REAL_RUNTIMES["ort-cuda"], "use_tf32"), (TensorRtPlugin(), "tf32")])
def test_bench_says_whether_an_nvidia_baseline_may_use_tf32(runtime, option, is_off, monkeypatch):
    runtime = runtime.with_options({option: "0"} if is_off else {})
    monkeypatch.setattr(runtime, "machine", REAL_RUNTIMES["ort-cpu"].machine)
    code = "baseline_in_float32" if is_off else "baseline_in_tf32"
    assert [each.code for each in runtime.speed_caveats("float16")] == [code]


def test_bench_says_when_only_the_baseline_falls_back(webgpu, tmp_path):
    """As on CUDA, where this op has only 16-bit kernels."""
    node = "[{}] y, pk, pv = com.microsoft.GroupQueryAttention <num_heads = 2, kv_num_heads = 2> (x, x, x, {})"
    text = "(float[1, S, 32] x) => (float[1, S, 32] y) {{ " + node.format("{}", '"", "", last, total') + " }}"
    sizes = {"last": np.int32([3]), "total": np.int32(4)}
    paths = [saved(parse(text.format(name), **sizes), tmp_path / f"{name}.onnx") for name in ("wide", "narrow")]
    np.savez(tmp_path / "x.npz", x=randn(1, 4, 32))
    flags = ("--data", tmp_path / "x.npz", "--rounds", 3, "--json", tmp_path / "b.json")
    assert cli("bench", *paths, "--runtime", f"{webgpu},forceCpuNodeNames=wide", *flags).exit_code == 0
    said = json.loads((tmp_path / "b.json").read_text())["diagnostics"]
    (figures,) = (each["figures"] for each in said if each["code"] == "timed_on_cpu")
    assert figures == {"model": "float32", "moved": {"GroupQueryAttention": 1}, "share": 1}


def test_bench_names_the_type_that_gains_nothing(tmp_path):
    path = saved(mlp(), tmp_path / "m.onnx")
    bf16conv.convert(path, dtype="float16").save(tmp_path / "h.onnx")
    text = cli("bench", path, tmp_path / "h.onnx", "--rounds", 3).stdout
    assert "no float16 instructions" in text
    assert "bfloat16 instructions" not in text
