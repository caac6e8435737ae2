"""With no option, the verdict holds for the runtime as it opens the file, the file is usable, and nothing is lost."""

import json
import os
import shlex
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import onnx
import pytest
from faulty_runtime import Faulty
from folders import files, folder_of
from helpers import assert_refused, between_matmuls, cli, mlp, parse, precisions, randn, rel_l2, saved, weight

import bf16conv
from bf16conv.backends.onnxruntime import OnnxRuntime
from bf16conv.backends.openvino import _takes_bf16, import_openvino
from bf16conv.backends.registry import REAL_RUNTIMES

F = np.float32
X = {"x": randn(4, 32)}
STORED = Path(__file__).parents[1] / "stored"


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.savez("x.npz", **X)


def said(report):
    table = report if isinstance(report, dict) else report.to_dict()
    return {each["code"]: each["figures"] for each in table["diagnostics"]}


def run(*arguments):
    done = cli(*arguments, "--json", "r.json")
    return done.exit_code, json.loads(Path("r.json").read_text())


def rotary():
    text = (
        """(float[N, 2] at) => (float[N, 64] y) { [angles] a = MatMul (at, rates)  c = Cos (a)  y = MatMul (c, w) }"""
    )
    np.savez("at.npz", at=F(5000 + np.arange(16).reshape(8, 2)))
    return saved(parse(text, rates=F(0.9 ** np.arange(64)).reshape(2, 32), w=weight(32, 64)), "m.onnx")


@pytest.mark.loads
@pytest.mark.parametrize(
    ("target", "setting", "engine"),
    [
        ("ort-cuda", "use_tf32=0", ()),
        ("tensorrt", "tf32=0", ()),
        ("openvino", "INFERENCE_PRECISION_HINT=f32", ("--engine", "numpy")),
        ("openvino", "INFERENCE_PRECISION_HINT=f32", ()),
    ],
)
def test_a_runtime_that_narrows_a_kept_node_fails_and_its_setting_is_the_next_step(target, setting, engine):
    code, report = run("convert", rotary(), "--data", "at.npz", "--target", target, "--tolerance", "2%", *engine)
    assert (code, report["next_step"]["code"]) == (1, "use_setting")
    command = report["next_step"]["command"]
    assert f"{target},{setting}" in command
    code, after = run(*command[1:])
    assert code == 0 and "open_with" in said(after)
    assert after["outputs"][0]["rel_l2"] == pytest.approx(said(report)["setting_passes"]["rel_l2"])
    assert run("diff", "m.onnx", "m.bf16.onnx", "--data", "at.npz", "--tolerance", "2%", *engine)[0] == 0  # recorded


def test_a_setting_that_a_target_lacks_is_refused():
    assert_refused(cli("convert", rotary(), "--target", "ort-cuda,tf32=0"), "use_tf32=0")
    assert_refused(cli("convert", "m.onnx", "--target", "ort-arm64,use_tf32=0"), "no setting")


def test_a_target_table_of_version_1_still_says_that_it_uses_tf32():
    table = {"version": 1, "name": "mine", "source": "", "max_opset": 22, "tf32_switch": "my switch"}
    Path("t.json").write_text(json.dumps(table))
    plain, off = (
        bf16conv.convert(rotary(), target=f"t.json{s}", data="at.npz", tolerance=0.02) for s in ("", ",tf32=0")
    )
    assert (plain.passed, off.passed, said(off.report)["open_with"]["how"]) == (False, True, "my switch")


@pytest.mark.loads
@pytest.mark.skipif(not _takes_bf16(), reason="OpenVINO needs AVX-512 for its hint bf16")
@pytest.mark.parametrize("hint", ["bf16", "f32"])
def test_the_error_for_openvino_is_the_one_that_its_user_gets(hint):
    model = between_matmuls("u = Add (a, level)  [kept] s = Sin (u)  b = Tanh (s)", level=F(20))
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "N"
    result = bf16conv.convert(model, target=f"openvino,INFERENCE_PRECISION_HINT={hint}", data=X, no_mend=True)
    result.save("m.onnx")
    compiled = import_openvino().Core().compile_model("m.onnx", "CPU", {"INFERENCE_PRECISION_HINT": hint})
    real = rel_l2(bf16conv.run(model, X)["y"], compiled(X)[0])
    assert result.report.outputs[0].rel_l2 == pytest.approx(real, rel=1e-3)


def test_emulated_openvino_leaves_the_last_light_nodes_alone():
    def error(text):
        model = parse(
            f"(float[4, 32] x) => (float[4, 32] y) {{ a = MatMul (x, w)  {text} }}", w=weight(32, 32), k=F(300)
        )
        return bf16conv.diff(model, model, target="openvino", engine="numpy", data=X).outputs[0].rel_l2

    assert error("u = Add (a, k)  y = Sin (u)") < 0.02 < 0.1 < error("u = Add (a, k)  s = Sin (u)  y = MatMul (s, w)")


@pytest.mark.parametrize("target", ["onnx", "ort-webgpu"])
def test_an_engine_that_computes_in_float32_cannot_pass_an_overflow(target):
    model = between_matmuls("big = Mul (a, k)  b = Div (big, k)", k=F(60_000))
    result = bf16conv.convert(model, dtype="float16", target=target, force_narrow="*", no_fold=True, no_verify=True)
    report = bf16conv.diff(model, result, data=X, engine="ort-cpu")
    assert report.verdict == "fail" and "broken_output" in said(report)


@pytest.mark.loads
def test_a_file_that_loads_and_throws_at_its_first_run_fails(monkeypatch):
    monkeypatch.setitem(REAL_RUNTIMES, "ort-arm64", Faulty("crashes"))
    code, report = run("convert", saved(mlp(), "m.onnx"), "--target", "ort-arm64", "--data", "x.npz")
    assert code == 1 and "target_refuses_result" in said(report)
    assert not bf16conv.convert(mlp(), target="ort-arm64").passed


@pytest.mark.parametrize(
    ("lost", "verdict", "code"), [(339, "fail", "reference_not_finite"), (3, "pass", "partly_compared")]
)
def test_an_original_that_is_mostly_nan_proves_nothing(lost, verdict, code):
    x = randn(340, 32)
    x[:lost] = np.nan
    model = parse("(float[N, 32] x) => (float[N, 32] y) { y = MatMul (x, w) }", w=weight(32, 32))
    report = bf16conv.convert(model, data={"x": x}).report
    assert (report.verdict, said(report)[code]["count"]) == (verdict, 32 * min(lost, 340 - lost))


def test_on_made_up_inputs_that_is_unverified():
    model = between_matmuls("s = Abs (a)  n = Sub (minus, s)  b = Sqrt (n)", minus=F(-1))
    assert bf16conv.convert(model).report.verdict == "unverified"


@pytest.mark.parametrize(("op", "is_rounded_inside"), [("Sigmoid", False), ("HardSwish", True), ("Elu", True)])
def test_cudas_activations(op, is_rounded_inside):
    model = parse(f"(float[4096] x) => (float[4096] y) {{ y = {op} (x) }}", 22)
    x = {"x": {"Sigmoid": -8, "HardSwish": -2.9, "Elu": -0.01}[op] + randn(4096, scale=0.002)}
    result = bf16conv.convert(model, dtype="float16", force_narrow="*", no_verify=True)
    cuda, plain = (
        bf16conv.run(result.model, x)["y"]
        for result in (bf16conv.convert(result, dtype="float16", target="ort-cuda", no_verify=True), result)
    )
    assert np.array_equal(cuda, plain) != is_rounded_inside


@pytest.mark.parametrize(("shape", "is_fused"), [("N, 512", True), ("2, 4, 512", True), ("N, 4, 512", False)])
def test_arm64_starts_a_matmuls_sum_at_the_bias_of_its_add(shape, is_fused):
    text = f"(float[{shape}] x) => (float[{shape}] y) {{ m = MatMul (x, w)  y = Add (m, b) }}"
    model = parse(text, w=np.full((512, 512), 0.25, F), b=np.full(512, 2048, F))
    x = np.ones([2 if size == "N" else int(size) for size in shape.split(", ")], F)
    result = bf16conv.convert(model, target="ort-arm64", force_narrow="*", no_fold=True, no_verify=True)
    assert set(bf16conv.run(result, {"x": x})["y"].flat) == {2048 if is_fused else 2176}


def test_advice_for_a_browser_names_its_target_and_its_figure():
    model = parse("(float[4, 2048] x) => (float[4, 8] y) { y = MatMul (x, w) }", w=weight(2048, 8))
    np.savez("wide.npz", x=randn(4, 2048))
    done = cli("convert", saved(model, "m.onnx"), "--data", "wide.npz", "--tolerance", "0.1%", "--json", "r.json")
    figures = said(json.loads(Path("r.json").read_text()))["other_type_passes"]
    assert figures["rel_l2"] < 0.001 < figures["error"] and "ort-webgpu" in figures["names"]
    assert "use --target ort-webgpu" in done.stdout and f"about {figures['error'] * 100:.3g}%" in done.stdout


def convnet(middle):
    text = f"(float[1, 32, 8, 8] x) => (float[1, 32, ?, ?] y) {{ c = Conv (x, w)  [it] {middle}  y = Conv (p, w) }}"
    return parse(text, w=weight(32, 32, 3, 3), one=weight(32, 32, 1, 1), large=weight(32, 32, 3, 3, seed=1))


def fits(result):
    return {each["name"]: each for each in result.report.to_dict()["conversion"]["runtimes"]}


@pytest.mark.parametrize(
    ("middle", "precision", "stopped"),
    [
        ("g = GlobalAveragePool (c)  p = Mul (c, g)", "float32", []),
        ("p = MaxPool <kernel_shape = [2, 2]> (c)", "float32", []),
        ("p = ConvTranspose (c, large)", "bfloat16", ["ort-cuda", "tensorrt"]),
    ],
)
def test_with_no_target_the_file_loads_on_the_three_runtimes_if_that_costs_little(middle, precision, stopped):
    result = bf16conv.convert(convnet(middle))
    found = fits(result)
    assert (precisions(result)["it"], precisions(result)["c"]) == (precision, "bfloat16")
    assert [name for name in ("ort-cuda", "tensorrt", "openvino") if found[name]["stopped_by"]] == stopped
    assert found["ort-cuda"]["on_cpu"] == ["MaxPool"] * ("MaxPool" in middle)
    assert precisions(bf16conv.convert(convnet(middle), force_narrow="it"))["it"] == "bfloat16"


@pytest.mark.parametrize("target", ["ort-webgpu", "ort-arm64"])
def test_a_target_with_one_type_gets_it_and_refuses_the_other(target):
    assert cli("convert", saved(mlp(), "m.onnx"), "--target", target).exit_code == 0
    assert Path("m.fp16.onnx").exists()
    assert_refused(cli("convert", "m.onnx", "--target", target, "--dtype", "bfloat16"), "--dtype float16")


@pytest.mark.parametrize(("op", "gates"), [("LSTM", 4), ("GRU", 3)])
def test_webgpu_keeps_a_recurrent_node_on_the_gpu(op, gates):
    text = f"(float[5, 1, 32] x) => (float[5, 1, 1, 32] y) {{ [it] y = {op} <hidden_size = 32> (x, w, r) }}"
    model = parse(text, w=randn(1, 32 * gates, 32, scale=0.1), r=randn(1, 32 * gates, 32, scale=0.1))
    assert precisions(bf16conv.convert(model, target="ort-webgpu"))["it"] == "float32"


def test_a_cpu_without_bfloat16_is_said_to_be_slower():
    assert "far slower than float32" in cli("convert", saved(mlp(), "m.onnx"), "--no-verify").stdout


def test_bench_says_when_work_fell_back_to_the_cpu(webgpu):
    text = "(float[5, 1, 32] x) => (float[5, 1, 1, 32] y) { y = LSTM <hidden_size = 32> (x, w, r) }"
    model = parse(text, w=randn(1, 128, 32, scale=0.1), r=randn(1, 128, 32, scale=0.1))
    Path("any.json").write_text('{"version": 2, "name": "any", "source": "", "max_opset": 22}')
    bf16conv.convert(model, dtype="float16", target="any.json").save("half.onnx")
    _, report = run("bench", saved(model, "m.onnx"), "half.onnx", "--runtime", webgpu, "--rounds", 3)
    assert said(report)["timed_on_cpu"]["model"] == "converted"


@pytest.mark.parametrize("flags", [(), ("--tune",)])
def test_with_no_data_the_next_step_is_to_give_some(flags):
    _, report = run("convert", saved(mlp(), "m.onnx"), "--tolerance", "0.00001%", *flags)
    assert report["next_step"]["code"] == "give_data" and "--data DATA" in shlex.join(report["next_step"]["command"])


def edit(path):
    model = onnx.load(path, load_external_data=False)
    model.graph.node[0].doc_string = "mine"
    onnx.save(model, path)


def edit_weights(path):
    (data,) = Path(path).parent.glob(f"{Path(path).name}?data")
    data.write_bytes(bytes(2) + data.read_bytes()[2:])


@pytest.mark.parametrize(
    "change", [edit, edit_weights, lambda path: saved(mlp(), path)], ids=["edited", "weights", "foreign"]
)
@pytest.mark.parametrize(
    ("arguments", "result"),
    [
        (["export/m.onnx"], "export/m.bf16.onnx"),
        (["export", "--beside"], "export/m_bf16.onnx"),
        (["export"], "export.bf16/m.onnx"),
    ],
)
def test_only_a_result_that_is_still_ours_is_replaced(arguments, result, change):
    folder_of(Path("export"), {"m.onnx": mlp()})
    command = ["convert", *arguments, "--no-verify", "--external-data"]
    assert cli(*command).exit_code == cli(*command, "--keep-fp32", "relu").exit_code == 0
    change(result)
    before = files(Path())
    assert_refused(cli(*command), "would")
    assert files(Path()) == before


def test_a_result_of_an_earlier_release_is_refused_unless_it_is_named():
    saved(mlp(), "m.onnx")
    Path("m.fp16.onnx").write_bytes((STORED / "f0c85da" / "scaled.onnx").read_bytes())
    assert_refused(cli("convert", "m.onnx", "--dtype", "float16"), "bf16conv 0.1.0 wrote it", "-o")
    assert cli("convert", "m.onnx", "--dtype", "float16", "-o", "m.fp16.onnx").exit_code == 0


def test_a_data_file_that_the_user_did_not_name_is_not_replaced():
    Path("out.onnx.data").write_text("mine")
    assert_refused(cli("convert", saved(mlp(), "m.onnx"), "-o", "out.onnx", "--external-data"), "out.onnx.data")
    assert Path("out.onnx.data").read_text() == "mine"


@pytest.mark.parametrize("name", ["tokenizer.json", "config.json", "vocab.txt", "1_Pooling/config.json"])
def test_no_output_replaces_a_file_of_the_export(name):
    folder_of(Path("export"), {"m.onnx": mlp(), name: "{}"})
    model, path = "export/m.onnx", f"export/{name}"
    for command in (["diff", model, model], ["convert", model], ["explain", model], ["bench", model, model]):
        assert_refused(cli(*command, "--json", path), "would overwrite the input")
    with pytest.raises(bf16conv.Error, match="would overwrite"):
        bf16conv.diff(model, model).save_json(path)


def test_a_conversion_is_not_saved_over_its_data_nor_its_report_over_it():
    result = bf16conv.convert(mlp(), data="x.npz")
    result.save("out.onnx")
    for save, path in ((result.save, "x.npz"), (result.save_rules, "x.npz"), (result.report.save_json, "out.onnx")):
        with pytest.raises(bf16conv.Error, match="would overwrite"):
            save(path)


@pytest.mark.parametrize("source", [["export"], ["export", "--beside"], ["export/m.onnx"]])
def test_a_page_that_cannot_be_written_leaves_the_earlier_model_and_reports(source, monkeypatch):
    folder_of(Path("export"), {"m.onnx": mlp()})
    command = ["convert", *source, "--json", "r.json", "--html", "r.html", "--save-inputs", "saved"]
    assert cli(*command).exit_code == 0
    before, write = files(Path()), Path.write_bytes

    def full(path, content):
        if path.suffix == ".html":
            raise OSError(28, "No space left")
        return write(path, content)

    monkeypatch.setattr(Path, "write_bytes", full)
    assert_refused(cli(*command, "--keep-fp32", "relu"), "r.html")
    assert files(Path()) == before


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux ends it")
def test_a_busy_worker_ends_with_its_killed_parent():
    script = """import ctypes, os, sys
from bf16conv.backends.worker import Worker
worker = Worker()
worker.make(60, eval, "__import__('os')")
print(worker.call(60, "getpid"), flush=True)
worker.make(60, eval, "__import__('ctypes').PyDLL(None).sleep(60)")"""
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) as parent:
        status = Path(f"/proc/{int(parent.stdout.readline())}/status")
        time.sleep(0.3)
        parent.kill()
    with suppress(OSError):
        for _ in range(200):
            if "zombie" in status.read_text():
                return
            time.sleep(0.05)
        pytest.fail("the worker is still there")


@pytest.mark.loads
def test_ctrl_c_does_not_wait_for_the_load_check(monkeypatch):
    monkeypatch.setitem(REAL_RUNTIMES, "ort-arm64", Faulty("hangs at loading"))
    answers, load = [], OnnxRuntime.try_file
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job starts with it ignored

    def interrupted(*arguments):
        threading.Timer(0.5, os.kill, (os.getpid(), signal.SIGINT)).start()
        answers.append(load(*arguments))

    monkeypatch.setattr(Faulty, "try_file", interrupted)
    assert cli("convert", saved(mlp(), "m.onnx"), "--target", "ort-arm64").exit_code == 130
    assert not answers and not Path("m.fp16.onnx").exists()
