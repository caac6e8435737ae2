"""ONNX Runtime's plugins and NVIDIA's providers. With no GPU, packages of our own stand in for NVIDIA's."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from helpers import assert_refused, between_matmuls, cli, mlp, parse, randn, saved, weight

import bf16conv
from bf16conv.backends.tensorrt import TensorRtPlugin, find_cause

DIGITS = Path(__file__).parents[2] / "examples" / "digits"
RTX = "onnxruntime_ep_nv_tensorrt_rtx"
# WebGPU's plugin under another name. It notes what each session is given.
STAND_IN = """
import json, os, onnxruntime
from onnxruntime_ep_webgpu import get_ep_name, get_library_path
add = onnxruntime.SessionOptions.add_provider_for_devices
def noting(settings, devices, options):
    with open(__file__ + ".log", "a") as log:
        print(json.dumps(options | {"override": os.environ.get("NVIDIA_TF32_OVERRIDE")}), file=log)
    add(settings, devices, options)
onnxruntime.SessionOptions.add_provider_for_devices = noting
"""
# As onnxruntime-gpu 1.32 behaves: it logs why the provider's library did not load, and goes on with the CPU.
GPU_WHEEL = r"""
import os, types
missing = "libcublasLt.so.13"
def preload_dlls():
    global missing
    missing = {after_preloading!r}
get_available_providers = lambda: ["CUDAExecutionProvider", "CPUExecutionProvider"]
get_ep_devices = list
SessionOptions = lambda: types.SimpleNamespace(add_session_config_entry=lambda *entry: None)
def InferenceSession(*arguments, **options):
    os.write(2, (
        "\x1b[1;31m2026-01-01 00:00:00.0 [E:onnxruntime:Default, provider_bridge_ort.cc:2436 operator()] "
        "/src/provider_bridge_ort.cc:2059 Get() [ONNXRuntimeError] : 1 : FAIL : Failed to load library "
        f"/env/libonnxruntime_providers_cuda.so with error: {{missing}}: cannot open shared object file\n\x1b[m\n"
    ).encode())
    return types.SimpleNamespace(get_providers=lambda: ["CPUExecutionProvider"])
"""


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Puts a module where a runtime's process finds it first. Returns a function that reads the module's notes."""

    def install(name, source):
        (file := tmp_path / f"{name}.py").write_text(source)
        monkeypatch.syspath_prepend(tmp_path)
        return lambda: [json.loads(line) for line in Path(f"{file}.log").read_text().splitlines()]

    return install


@pytest.mark.parametrize(("missing", "is_driver"), [("libcuda.so.1", True), ("libcurand.so.10", False)])
def test_cuda_loads_pips_libraries_and_names_the_one_that_is_missing(missing, is_driver, install):
    install("onnxruntime", GPU_WHEEL.format(after_preloading=missing))
    with pytest.raises(bf16conv.Error, match=rf"\({missing}: cannot open shared object file\)") as raised:
        bf16conv.Session(mlp(), engine="ort-cuda,device_id=0")
    assert ("driver" in str(raised.value), "pip install" in str(raised.value)) == (is_driver, not is_driver)


def test_a_plugin_that_cannot_be_loaded_says_why(install, tmp_path):
    install("onnxruntime_ep_new_chip", "get_ep_name = lambda: 'New'\nget_library_path = lambda: __file__")
    path = saved(mlp(), tmp_path / "m.onnx")
    assert_refused(cli("convert", path, "--engine", "ort:NewChip"), "cannot start", "onnxruntime_ep_new_chip.py")
    (tmp_path / "libcudart.so.13.4").write_text("its own copy comes first")
    assert_refused(cli("convert", path, "--engine", "ort:NewChip"), "cannot start", "libcudart.so.13.4")


def test_only_the_plugin_that_is_named_is_imported(install):
    install("onnxruntime_ep_other", "raise SystemExit")
    with pytest.raises(bf16conv.Error, match=r"not installed.*CPU.*other"):
        bf16conv.Session(mlp(), engine="ort:Absent")


OPENVINO_DEVICES = """
import onnxruntime as ort, onnxruntime_ep_openvino as plugin
ort.disable_telemetry_events()
ort.register_execution_provider_library("OpenVINO", plugin.get_library_path())
print(*(each.ep_name for each in ort.get_ep_devices() if "OpenVINO" in each.ep_name), end="")
"""


@pytest.fixture
def openvino():
    pytest.importorskip("onnxruntime_ep_openvino")
    if not subprocess.check_output([sys.executable, "-c", OPENVINO_DEVICES]):
        pytest.skip("OpenVINO's plugin offers no device here, as on an AMD CPU")
    return "ort:OpenVINO,ov_device=CPU"


def test_openvinos_plugin_verifies_the_digits_model(openvino):
    report = bf16conv.convert(DIGITS / "model.onnx", data=DIGITS / "data", engine=openvino).report.to_dict()
    assert (report["verdict"], report["ran_on"]["runtime"]) == ("pass", "ONNX Runtime's OpenVINO provider")
    assert report["fallback"] == {"nodes": [], "share": 0}
    assert 1e-4 < report["outputs"][0]["rel_l2"] < 0.01
    with pytest.raises(bf16conv.Error, match="no such device"):
        bf16conv.Session(mlp(), engine="ort:OpenVINO,ov_device=ABACUS")


def test_a_provider_that_computes_in_float32_cannot_pass_an_overflow(openvino):
    model = between_matmuls("big = Mul (a, k)  b = Div (big, k)", k=np.float32(60_000))
    result = bf16conv.convert(model, dtype="float16", force_narrow="*", no_fold=True, no_verify=True)
    report = bf16conv.diff(model, result, data={"x": randn(4, 32)}, engine=openvino).to_dict()
    assert report["verdict"] == "fail"
    assert "engine_hides_it" in {each["code"] for each in report["diagnostics"]}


def test_tensorrts_profiles_span_the_batches(webgpu, install):
    loads = install(RTX, STAND_IN)
    text = "(float[N, 32] x, float gain) => (float[N, 32] y) { a = MatMul (x, w)  y = Mul (a, gain) }"
    data = [{"x": randn(rows, 32), "gain": np.float32(2)} for rows in (8, 8, 9, 18, 3, 1)]
    settings = {"dtype": "float16", "target": "tensorrt,tf32=0", "engine": "tensorrt"}
    report = bf16conv.convert(parse(text, w=weight(32, 32)), data=data, **settings).report.to_dict()
    assert (report["verdict"], report["batches"], report["ran_on"]["how"]) == ("pass", 6, "measured")
    _, *builds = loads()  # the first shows that it starts
    assert [[each[f"nv_profile_{end}_shapes"] for end in ("min", "opt", "max")] for each in builds] == [
        ["x:8x32", "x:8x32", "x:8x32"],
        ["x:8x32", "x:9x32", "x:18x32"],
        ["x:1x32", "x:3x32", "x:18x32"],
    ]
    assert {(each["override"], "tf32" in each) for each in builds} == {("0", False)}


def test_tensorrt_keeps_the_users_profile_and_tf32(webgpu, install):
    loads = install(RTX, STAND_IN)
    with bf16conv.Session(mlp(), engine="ort:NvTensorRTRTX,nv_profile_max_shapes=x:99x32,z:7") as session:
        session.run({"x": randn(8, 32)})
    last = loads()[-1]
    assert (last["nv_profile_max_shapes"], last["nv_profile_opt_shapes"]) == ("x:99x32,z:7", "x:8x32")
    assert last["override"] is None


def test_a_growing_cache_needs_few_builds_and_a_later_session_only_one():
    runtime, feeds = TensorRtPlugin(), [{"past": np.zeros((1, length, 4))} for length in range(200)]
    assert len({str(runtime.admit(feed)) for feed in feeds}) == 8
    assert len({str(runtime.in_float32().admit(feed)) for feed in feeds}) == 1


@pytest.mark.parametrize(
    ("message", "cause"),
    [  # as TensorRT-RTX 1.7 gave them, shortened
        (
            "Invalid Node - n\nITensor::getDimensions: Error Code 4: API Usage Error (n: SUB must have same input "
            "types. In validateTypes at /_src/elementWiseNode.cpp:40)\n[checkMacros.cpp::catchCudaError::250] Error "
            "Code 1: Cuda Runtime (cudaError 35: CUDA driver version is insufficient for CUDA runtime version))",
            "n: SUB must have same input types.",
        ),
        (
            "IBuilder::buildSerializedNetwork: Error Code 1: Myelin ([myelin_graph.h:1295: attachExceptionMsgToGraph] "
            "MyelinCheckException: ops.cpp:59: CHECK(op->is_decomposable()) failed. Attention was not supported.",
            "Attention was not supported.",
        ),
        ("Assertion failed: (dt == DataType::kFLOAT): Only float inputs: not BF16.", "Only float inputs: not BF16."),
    ],
)
def test_tensorrts_refusal_is_cut_down_to_its_cause(message, cause):
    assert find_cause(message) == cause
