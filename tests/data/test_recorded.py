"""The round trip for a runtime that is somewhere else: --save-inputs, then --recorded."""

import json
import shutil
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from helpers import assert_refused, cli, mlp, parse, plain_run, randn, rel_l2, saved

import bf16conv

ROOT = Path(__file__).parents[2]
DIGITS = ROOT / "examples" / "digits"
POLYGRAPHY = ROOT / "tests" / "stored" / "polygraphy"  # as Polygraphy 0.53 wrote them, for the digits model in float16


@pytest.fixture
def trip(tmp_path):
    """A model, its saved batches, and outputs that are 1% too large."""
    path, batches, outputs = saved(mlp(), tmp_path / "m.onnx"), tmp_path / "in", tmp_path / "out"
    (data := tmp_path / "data").mkdir()
    outputs.mkdir()
    for seed in range(3):
        x = randn(8, 32, seed=seed)
        np.savez(data / f"b{seed}.npz", x=x, labels=plain_run(mlp(), {"x": x})["y"].argmax(1))
    assert cli("convert", path, "--data", data, "--save-inputs", batches).exit_code == 0
    for file in batches.iterdir():
        np.savez(outputs / file.name, y=1.01 * plain_run(mlp(), {"x": np.load(file)["x"]})["y"])
    return path, batches, outputs


def test_recorded_outputs_are_judged_like_a_models(trip, tmp_path):
    path, batches, outputs = trip
    command = ["diff", path, "--data", batches, "--recorded", outputs, "--labels", "labels"]
    done = cli(*command, "--json", tmp_path / "r.json", "--html", tmp_path / "r.html")
    report = json.loads((tmp_path / "r.json").read_text())
    assert done.stdout.startswith("PASSED on 3 batches, from recorded outputs")
    assert report["outputs"][0]["rel_l2"] == pytest.approx(0.01, rel=1e-4)
    assert (report["task"]["samples"], report["ran_on"]["how"]) == (24, "recorded")
    assert cli(*command, "--tolerance", "0.5%").exit_code == 1


def test_batches_are_matched_by_name_and_not_by_order(trip):
    path, batches, outputs = trip
    (batches / "0000.npz").unlink()
    assert bf16conv.diff(path, data=batches, recorded=outputs).outputs[0].rel_l2 == pytest.approx(0.01, rel=1e-4)


@pytest.mark.parametrize(
    ("arrays", "words"),
    [
        (None, ["holds no 0001.npz"]),
        ({"z": randn(8, 32)}, ["0001.npz", "the output 'y' is missing"]),
        ({"y": randn(4, 32)}, ["0001.npz", "'y'", "[8, 32] became [4, 32]"]),
    ],
)
def test_a_gap_in_the_recording_is_named(arrays, words, trip):
    path, batches, outputs = trip
    (outputs / "0001.npz").unlink()
    if arrays:
        np.savez(outputs / "0001.npz", **arrays)
    assert_refused(cli("diff", path, "--data", batches, "--recorded", outputs), *words)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float64])
def test_a_recording_may_have_another_width(dtype, tmp_path):
    exact = plain_run(mlp(), feed := {"x": randn(8, 32)})["y"]
    np.savez(tmp_path / "y.npz", y=exact.astype(dtype))
    report = bf16conv.diff(mlp(), data=feed, recorded=tmp_path / "y.npz")
    assert report.outputs[0].rel_l2 == pytest.approx(rel_l2(exact, exact.astype(dtype)), abs=1e-6)


def test_polygraphys_own_files(tmp_path):
    given = {"data": POLYGRAPHY / "inputs.json", "recorded": POLYGRAPHY / "outputs.json"}
    report = bf16conv.diff(DIGITS / "model.onnx", **given)
    assert (report.verdict, report.to_dict()["batches"]) == ("pass", 2)
    assert 1e-5 < report.outputs[0].rel_l2 < 1e-3
    with pytest.raises(bf16conv.Error, match="holds 2 runs, but the data only 1"):
        bf16conv.diff(DIGITS / "model.onnx", **given | {"data": {"pixels": randn(2, 64)}})
    content = json.loads(given["recorded"].read_text())
    content["lst"].append(["trt-runner", content["lst"][0][1]])
    (tmp_path / "two.json").write_text(json.dumps(content))
    with pytest.raises(bf16conv.Error, match=r"2 runners .*trt-runner"):
        bf16conv.diff(DIGITS / "model.onnx", **given | {"recorded": tmp_path / "two.json"})


@pytest.mark.parametrize(("last", "nan", "inf"), [("4", 0, 0), ("-nan", 1, 0), ("-nan(ind)", 1, 0), ("-inf", 0, 1)])
def test_trtexecs_json(last, nan, inf, tmp_path):
    model = parse("(float[2, 2] x) => (float[2, 2] inf, int64[2, 2] n) { inf = Relu (x)  n = Cast <to = 7> (x) }")
    entry = '{{ "name" : "{}"\n  , "dimensions" : "2x2"\n  , "values" : [ 1, 2, 3, {} ]\n  }}\n'
    (tmp_path / "y.json").write_text(f"[\n  {entry.format('inf', last)}, {entry.format('n', 4)}]\n")
    first, second = bf16conv.diff(model, data={"x": np.float32([[1, 2], [3, 4]])}, recorded=tmp_path / "y.json").outputs
    assert (first.new_nan, first.new_inf, first.max_abs, second.mismatches) == (nan, inf, 0, 0)


@pytest.mark.parametrize(
    ("x", "shape", "values"), [([0, 5, 7], "1x2", "1, 2"), ([0, 5, 7], "(1, 2)", "1, 2"), ([0, 0, 0], "1x0", "")]
)
def test_trtexecs_output_whose_size_depends_on_the_data(x, shape, values, tmp_path):
    model = parse("(float[3] x) => (int64[1, ?] at, float[3] y) { at = NonZero (x)  y = Relu (x) }")
    entry = '{{ "name" : "{}"\n  , "dimensions" : "{}"\n  , "values" : [ {} ]\n  }}\n'
    found = entry.format("at", "1x-1", f"Final shape is {shape} reported by the output allocator.\n{values}")
    (tmp_path / "y.json").write_text(f"[\n  {found}, {entry.format('y', '3', str(x)[1:-1])}]\n")
    at, y = bf16conv.diff(model, data={"x": np.float32(x)}, recorded=tmp_path / "y.json").outputs
    assert (at.mismatches, at.shape_change, y.max_abs) == (0, None, 0)


def test_polygraphys_folder_goes_by_order(tmp_path):
    whole = bf16conv.diff(DIGITS / "model.onnx", data=POLYGRAPHY / "inputs.json", recorded=POLYGRAPHY / "outputs.json")
    folder = shutil.copytree(POLYGRAPHY / "outputs", tmp_path / "outputs")
    report = bf16conv.diff(DIGITS / "model.onnx", data=POLYGRAPHY / "inputs.json", recorded=folder)
    assert (report.to_dict()["batches"], report.outputs[0].rel_l2) == (2, pytest.approx(whole.outputs[0].rel_l2, 0.01))
    (folder / "0000000001.json").rename(folder / "0000000002.json")
    with pytest.raises(bf16conv.Error, match=r"0000000001\.json: cannot be read"):
        bf16conv.diff(DIGITS / "model.onnx", data=POLYGRAPHY / "inputs.json", recorded=folder)
    (folder / "0000000002.json").unlink()
    with pytest.raises(bf16conv.Error, match="holds 1 run"):
        bf16conv.diff(DIGITS / "model.onnx", data=POLYGRAPHY / "inputs.json", recorded=folder)


def test_synthetic_batches_are_saved_as_they_were_used(tmp_path):
    path = saved(mlp(), tmp_path / "m.onnx")
    cli("convert", path, "--save-inputs", tmp_path / "in", "--json", tmp_path / "r.json")
    again = bf16conv.diff(path, tmp_path / "m.bf16.onnx", data=tmp_path / "in")
    assert again.outputs[0].rel_l2 == json.loads((tmp_path / "r.json").read_text())["outputs"][0]["rel_l2"]


def test_saving_inputs_replaces_only_saved_inputs(trip):
    path, batches, outputs = trip
    assert_refused(cli("convert", path, "--save-inputs", outputs), "would be lost")
    assert_refused(cli("convert", path, "--data", batches, "--save-inputs", batches), "would overwrite the input")
    assert cli("convert", path, "--save-inputs", batches).exit_code == 0
    assert [file.name for file in batches.iterdir()] == ["0000.npz"]


@pytest.mark.parametrize("more", [["--layers"], ["--engine", "numpy"], ["--carry", "y=x"]])
def test_what_a_recording_cannot_show_is_refused(more, trip):
    path, batches, outputs = trip
    assert_refused(cli("diff", path, "--data", batches, "--recorded", outputs, *more), more[0])
