"""Every way in goes through one pipeline: the verdict is of the published bytes, and nothing is run or read twice."""

import json
import shutil
import tracemalloc
from pathlib import Path

import numpy as np
import onnx
import pytest
from folders import folder_of
from helpers import assert_refused, between_matmuls, cli, mlp, parse, randn, saved, weight

import bf16conv
from bf16conv.backends.emulator.runner import Runner
from bf16conv.ir.io import save
from bf16conv.ir.weights import Weight

DIGITS = Path(__file__).parents[2] / "examples" / "digits"
BATCHES = [{"x": randn(4, 32, seed=seed)} for seed in range(4)]


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def damaged_writer(monkeypatch):
    write = save.Draft.write

    def zeroing(draft, model, external):
        damaged = model.copy()
        for value in (value for value in damaged.values() if value.weight and value.weight.is_large):
            value.weight = Weight.of(np.zeros_like(value.weight.array()))
        return write(draft, damaged, external)

    return lambda: monkeypatch.setattr(save.Draft, "write", zeroing)


def codes(report):
    return [each["code"] for each in report["diagnostics"]]


def batch_folder(name, batches):
    Path(name).mkdir()
    for number, batch in enumerate(batches):
        np.savez(f"{name}/{number}.npz", **batch)
    return name


MODES = [{}, {"tune": True}, {"dtype": "auto"}, {"dtype": "auto", "tune": True}, {"dtype": "float16"}]


@pytest.mark.parametrize("options", MODES, ids=str)
@pytest.mark.parametrize("way", ["file", "folder", "beside", "convert", "convert_folder"])
def test_a_damaged_write_fails_in_every_mode(way, options, damaged_writer):
    shutil.copy(DIGITS / "model.onnx", folder_of(Path("export"), {"notes.txt": ""}))
    damaged_writer()
    if way.startswith("convert"):
        result = getattr(bf16conv, way)("export" + "/model.onnx" * (way == "convert"), data=DIGITS / "data", **options)
        report = getattr(result, "report", result).to_dict()
        assert not result.passed
    else:
        flags = [word for name, on in options.items() for word in (f"--{name}", *[on] * (on is not True))]
        flags += ["--beside"] * (way == "beside")
        done = cli(
            "convert", "export" + "/model.onnx" * (way == "file"), "--data", DIGITS / "data", "--json", "r.json", *flags
        )
        report = json.loads(Path("r.json").read_text())
        assert done.exit_code == 1
    assert report["verdict"] == "fail" and "mended" not in codes(report.get("models", [report])[0])


def test_a_damaged_write_fails_a_report_that_is_made_later_and_a_diff(damaged_writer):
    result = bf16conv.convert(mlp())
    damaged_writer()
    assert not result.passed and not bf16conv.diff(mlp(), result).passed


def test_what_passed_is_not_saved_damaged(damaged_writer):
    result = bf16conv.convert(mlp(), data=BATCHES)
    damaged_writer()
    with pytest.raises(bf16conv.Error, match="differs from the model that was verified"):
        result.save("out.onnx")
    assert not Path("out.onnx").exists()


def test_the_report_follows_an_edit():
    result = bf16conv.convert(mlp(), data=BATCHES)
    assert result.passed
    result.model.graph.initializer[0].raw_data = bytes(2048)
    assert not result.passed
    result.save("edited.onnx")


def overflowing():
    return between_matmuls("big = MatMul (a, large)  b = Softsign (big)", large=40_000 * weight(32, 32))


def cancelling():
    return between_matmuls("big = Add (a, level)  b = Sub (big, again)", level=300 + randn(32), again=300 + randn(32))


@pytest.mark.parametrize("model", [overflowing, cancelling])
@pytest.mark.parametrize("has_data", [False, True])
@pytest.mark.parametrize("options", MODES, ids=str)
def test_python_gives_the_commands_bytes_and_verdict(model, has_data, options):
    options = options | ({"data": batch_folder("d", BATCHES)} if has_data else {})
    flags = [word for name, on in options.items() for word in (f"--{name}", *[on] * (on is not True))]
    cli("convert", saved(model(), "m.onnx"), "-o", "command.onnx", "--json", "r.json", *flags)
    result = bf16conv.convert("m.onnx", **options)
    result.save("python.onnx")
    assert Path("python.onnx").read_bytes() == Path("command.onnx").read_bytes() == result.model.SerializeToString()
    assert result.report.verdict == json.loads(Path("r.json").read_text())["verdict"]


def test_python_measures_float16s_ranges_with_no_data():
    assert np.isfinite(bf16conv.run(bf16conv.convert(overflowing(), dtype="float16"), BATCHES[0])["y"]).all()


def test_a_failure_with_data_is_in_the_notes():
    result = bf16conv.convert(cancelling(), force_narrow="*", data=BATCHES)
    assert not result.passed and any(result.report.findings[0] in note for note in result.notes)


def counting_runs(monkeypatch):
    """Of the models that are all float32."""
    runs, start = [], Runner.start

    def counted(runner, *given, **named):
        runs.extend([named] * (not any(value.format for value in runner.model.values())))
        return start(runner, *given, **named)

    monkeypatch.setattr(Runner, "start", counted)
    return runs


def test_bfloat16_with_no_data_runs_nothing_until_the_report_is_read(monkeypatch):
    runs = counting_runs(monkeypatch)
    (result := bf16conv.convert(mlp())).save("out.onnx")
    assert not runs
    assert result.passed and (first := len(runs)) and result.report.verdict == "pass" and len(runs) == first


def test_a_missed_tolerance_reads_the_data_once_and_runs_the_original_once_a_batch(monkeypatch):
    runs, reads, load = counting_runs(monkeypatch), [], np.load
    monkeypatch.setattr(np, "load", lambda path, **options: reads.append(path) or load(path, **options))
    done = cli("convert", DIGITS / "model.onnx", "-o", "out.onnx", "--data", DIGITS / "data", "--tolerance", "0.2%")
    assert (done.exit_code, "--dtype float16" in done.stdout, len(reads), len(runs)) == (1, True, 4, 4)


@pytest.mark.parametrize("source", ["generator", "files"])
def test_data_larger_than_the_room_for_it_gives_the_same_result_in_bounded_memory(source, monkeypatch):
    def converted(count):
        batches = ({"x": randn(2000, 32, seed=seed)} for seed in range(count))
        data = batches if source == "generator" else batch_folder(f"d{len(list(Path().iterdir()))}", batches)
        tracemalloc.start()
        result = bf16conv.convert(mlp(), data=data, tune=True, tolerance=0.0033)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return result, peak

    held, _ = converted(8)
    monkeypatch.setattr("bf16conv.data.replay.HELD_BYTES", 600_000)
    monkeypatch.setattr("bf16conv.verify.evaluator.REMEMBERED_BYTES", 600_000)
    (few, small), (_, large) = converted(8), converted(40)
    assert few.report.to_dict()["tuning"]["trials"] and large < 1.3 * small
    assert (few.model, few.report.outputs[0].rel_l2) == (held.model, held.report.outputs[0].rel_l2)


def test_a_file_that_is_its_own_original_is_not_run_as_the_float32_control():
    bf16conv.convert(mlp(), target="openvino").save("b.onnx")
    report = bf16conv.diff("b.onnx", "b.onnx", engine="openvino", tolerance=0.0005).to_dict()
    done = cli("diff", "b.onnx", "b.onnx", "--engine", "openvino", "--tolerance", "0.05%", "--json", "r.json")
    for each in (report, json.loads(Path("r.json").read_text())):
        assert "misses_tolerance" in codes(each) and "runtime_wrong_in_float32" not in codes(each)
    assert done.exit_code == 1


def test_a_timeout_does_not_blame_the_runtime(monkeypatch):
    bf16conv.Session(mlp(), engine="ort-cpu")  # which has then been seen to start
    monkeypatch.setenv("BF16CONV_TIMEOUT", "0.001")
    found = codes(bf16conv.diff(mlp(), mlp(), engine="ort-cpu").to_dict())
    assert "crash" in found and "runtime_wrong_in_float32" not in found


def test_no_mend_holds_under_tune():
    text = """(float[N, 32] x, float[N, 1, 32] z) => (float[N, 64, 32] y) {
        h = MatMul (x, w)  r = Reshape (h, shape)  level = MatMul (z, v)  [add] y = Add (r, level) }"""
    model = parse(text, w=weight(32, 2048), shape=[-1, 64, 32], v=1000 * weight(32, 32))
    data = [{"x": randn(32, 32, seed=seed), "z": randn(32, 1, 32)} for seed in range(4)]
    said = ["mended" in codes(bf16conv.tune(model, data=data, no_mend=off).report.to_dict()) for off in (False, True)]
    assert said == [True, False]


def test_an_option_that_a_function_lacks_is_refused():
    with pytest.raises(TypeError, match="recorded"):
        bf16conv.convert_folder(folder_of(Path("export"), {"m.onnx": mlp()}), recorded="outputs")
    for flag in ("--force-bf16", "--bf16-io"):
        assert cli("convert", "export", flag, "x").exit_code == 2


def test_all_the_data_counts_and_a_labels_file_runs_through_it():
    first, second = batch_folder("a", BATCHES[:1]), batch_folder("b", BATCHES[1:])
    np.save("labels.npy", np.concatenate([bf16conv.run(mlp(), batch)["y"].argmax(1) for batch in BATCHES]))
    flags = ["--data", first, "--data", second, "--labels", "labels.npy", "--json", "r.json"]
    cli("convert", saved(mlp(), "m.onnx"), *flags)
    report = json.loads(Path("r.json").read_text())
    assert (report["batches"], report["task"]["samples"], report["task"]["original"]) == (4, 16, 1)
    assert bf16conv.convert("m.onnx", data=[first, second]).report.to_dict()["batches"] == 4


@pytest.mark.parametrize(
    ("metrics", "lines"),
    [
        (("max_abs", "rel_l2"), ["it has no tolerance", "largest absolute error must be at most 0.5."]),
        (("rel_l2", "m.py:score"), ["the tolerance is 50%", "drop in score must be at most 0.01."]),
    ],
)
def test_with_two_metrics_and_one_tolerance_each_says_its_bound(metrics, lines):
    Path("m.py").write_text("def score(outputs, batch):\n    return 1.0\n")
    text = cli(
        "convert", saved(mlp(), "m.onnx"), "--metric", metrics[0], "--metric", metrics[1], "--tolerance", 0.5
    ).stdout
    assert all(line in text for line in lines), text


@pytest.mark.parametrize("engine", ["ort-cpu", None])
@pytest.mark.parametrize("external", [False, True])
def test_a_session_never_runs_the_model_that_took_its_path(engine, external):
    def save_as(model):
        Path("m.data").unlink(missing_ok=True)
        saved(model, "m.onnx", save_as_external_data=external, location="m.data")

    save_as(mlp())
    expected, other = bf16conv.run("m.onnx", BATCHES[0])["y"], mlp()
    other.graph.initializer[0].CopyFrom(onnx.numpy_helper.from_array(weight(32, 32, seed=7), "w1"))
    with bf16conv.Session("m.onnx", engine=engine) as session:
        save_as(other)
        if external and not engine:  # its weights stay on disk until they are needed
            with pytest.raises(bf16conv.Error, match="has changed"):
                session.run(BATCHES[0])
        else:
            assert session.run(BATCHES[0])["y"] == pytest.approx(expected, abs=1e-5)


def test_saved_rules_make_the_same_float16_model_although_made_up_inputs_would_overflow():
    small = [{"x": batch["x"] / 1000} for batch in BATCHES]
    (result := bf16conv.convert(overflowing(), dtype="float16", data=small)).save_rules("r.toml")
    assert bf16conv.convert(overflowing(), rules="r.toml").model == result.model
    assert bf16conv.convert(overflowing(), dtype="float16").model != result.model


def test_a_name_that_no_model_of_a_folder_has_is_refused_before_any_is_converted(monkeypatch):
    folder_of(Path("export"), {"a.onnx": mlp(), "b.onnx": cancelling()})
    monkeypatch.setattr("bf16conv.folders.each_model.deliver", None)
    assert_refused(cli("convert", "export", "--keep-fp32", "relu", "--keep-fp32", "absent"), "absent")
