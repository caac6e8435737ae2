"""--dtype auto, and the advice to use the other type."""

import json
import shlex

import numpy as np
import onnx
import pytest
from helpers import assert_refused, cli, mlp, parse, randn, saved, stored_types, weight

import bf16conv

DATA = {"x": randn(16, 32)}
# Both operands of the last MatMul are beyond float16, so no scaling of a weight can keep it there.
OVERFLOWING = parse(
    "(float[N, 32] x) => (float[N, 32] y) { a = MatMul (x, w1)  b = MatMul (a, w2)  y = MatMul (b, w3) }",
    w1=weight(32, 32) * np.float32(1e7),
    w2=weight(32, 32, seed=1),
    w3=weight(32, 32, seed=2),
)


@pytest.fixture
def run(tmp_path):
    np.savez(tmp_path / "x.npz", **DATA)

    def convert(source, *flags, data=True):
        path = saved(source, tmp_path / "m.onnx") if isinstance(source, onnx.ModelProto) else source
        done = cli("convert", path, *["--data", tmp_path / "x.npz"] * data, "--json", tmp_path / "r.json", *flags)
        return done, json.loads((tmp_path / "r.json").read_text())

    return convert


def said(report, code):
    return next((each["figures"] for each in report["diagnostics"] if each["code"] == code), None)


def test_with_as_much_work_the_more_accurate_type_wins_and_names_the_file(run, tmp_path):
    done, report = run(mlp(), "--dtype", "auto")
    assert [path.name for path in tmp_path.glob("m.*.onnx")] == ["m.fp16.onnx"]
    assert onnx.load(tmp_path / "m.fp16.onnx") == bf16conv.convert(mlp(), dtype="float16", data=DATA).model
    wide, exact = said(report, "type_chosen")["tried"]
    assert exact["rel_l2"] == report["outputs"][0]["rel_l2"] < wide["rel_l2"] / 4
    assert exact["size"] == report["conversion"]["size_after"]
    rows = [line for line in done.stdout.splitlines() if line.split()[0] in {"bfloat16", "float16"}]
    assert ["8.0" in row for row in rows] == [True, False]
    assert all("100%" in row and " kB" in row for row in rows)


def test_more_work_in_16_bits_beats_a_smaller_error(run):
    _, report = run(OVERFLOWING, "--dtype", "auto")
    wide, exact = said(report, "type_chosen")["tried"]
    assert (report["dtype"], wide["passes"], exact["passes"]) == ("bfloat16", True, True)
    assert exact["rel_l2"] < wide["rel_l2"]


def test_a_type_that_passes_beats_more_work(run):
    done, report = run(OVERFLOWING, "--dtype", "auto", "--tolerance", "0.1%")
    assert (done.exit_code, report["dtype"]) == (0, "float16")


@pytest.mark.parametrize(
    ("flags", "dtype"),
    [
        ((), "bfloat16"),
        (("--no-verify",), "bfloat16"),
        (("--target", "ort-webgpu"), "float16"),
        (("--tolerance", "0.2%"), "float16"),
    ],
)
def test_without_data_the_wider_range_wins_unless_it_is_missing_or_fails(run, flags, dtype):
    assert run(mlp(), "--dtype", "auto", *flags, data=False)[1]["dtype"] == dtype


def test_a_type_that_the_target_only_stores_is_not_tried(run):
    _, report = run(mlp(), "--dtype", "auto", "--target", "openvino")
    assert (report["dtype"], said(report, "type_chosen")) == ("bfloat16", None)
    assert said(report, "only_one_type") == {"dtype": "bfloat16", "target": "openvino"}


def test_tuning_does_not_search_a_type_that_cannot_win(run, tmp_path):
    flags = ("--tune", "--tolerance", "0.2%", "--layers", "--save-rules", tmp_path / "r.toml")
    _, report = run(mlp(), "--dtype", "auto", *flags)
    assert (report["dtype"], report["conversion"]["narrow_share"], report["tuning"]["trials"]) == ("float16", 1, 0)
    assert [each["narrow_share"] for each in said(report, "type_chosen")["tried"]] == [1, 1]
    assert report["layers"]
    assert bf16conv.convert(mlp(), rules=tmp_path / "r.toml").model == onnx.load(tmp_path / "m.fp16.onnx")


def test_python_chooses_too_from_data_that_can_be_read_once():
    result = bf16conv.convert(mlp(), dtype="auto", data=iter([DATA]))
    assert set(stored_types(result.model).values()) == {"float16"}
    assert any(note.startswith("Chose float16") for note in result.notes)
    assert set(stored_types(bf16conv.convert(mlp(), dtype="auto").model).values()) == {"bfloat16"}
    tuned = bf16conv.tune(mlp(), dtype="auto", data=iter([DATA]), tolerance=0.002)
    assert (tuned.passed, tuned.report.to_dict()["dtype"]) == (True, "float16")


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "export").mkdir()
    saved(mlp(), tmp_path / "export" / "a.onnx")
    saved(OVERFLOWING, tmp_path / "export" / "b.onnx")
    return tmp_path / "export"


def test_a_folder_gets_one_type(run, folder):
    _, report = run(folder, "--dtype", "auto")
    assert [model["dtype"] for model in report["models"]] == ["bfloat16"] * 2
    assert report["converted"].endswith("export.bf16")
    (folder / "b.onnx").unlink()
    assert list(bf16conv.convert_folder(folder, dtype="auto", data=DATA, beside=True).models) == ["a_fp16.onnx"]


def test_a_foreign_folder_is_refused_before_any_type_is_tried(folder, tmp_path, monkeypatch):
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / "mine.txt").write_text("mine")
    monkeypatch.setattr("bf16conv.folders.each_model.try_in_memory", None)
    assert_refused(cli("convert", folder, "--dtype", "auto", "-o", tmp_path / "out"), "mine.txt")


def test_the_first_advice_is_the_other_type_and_its_command_passes(run, tmp_path):
    done, report = run(mlp(), "--tolerance", "0.2%")
    assert done.exit_code == 1
    command = shlex.split(done.stdout.splitlines()[-1])
    assert "--tune" not in command
    assert cli(*command[1:], "--json", tmp_path / "again.json").exit_code == 0
    again = json.loads((tmp_path / "again.json").read_text())
    assert again["converted"].endswith("m.fp16.onnx")
    assert again["outputs"][0]["rel_l2"] == said(report, "other_type_passes")["rel_l2"]


@pytest.mark.parametrize(
    ("model", "flags"),
    [(mlp(), ("0.2%", "--target", "openvino")), (mlp(), ("0.01%",)), (OVERFLOWING, ("0.1%",))],
    ids=["the target does not compute in it", "it misses too", "it passes by staying float32"],
)
def test_no_other_type_is_advised_if(run, model, flags):
    done, report = run(model, "--tolerance", *flags)
    assert said(report, "other_type_passes") is None
    assert "--tune" in done.stdout.splitlines()[-1]


LOOKUP = parse("(int64[N] x) => (float[N, 32] y) { y = Gather (table, x) }", table=randn(2000, 32, scale=1e6))
ELEMENTWISE = parse("(float[N] x) => (float[N] y) { y = Abs (x) }")


@pytest.mark.parametrize(
    ("model", "x", "flags"), [(LOOKUP, np.arange(64), ()), (ELEMENTWISE, randn(64, scale=1e6), ("--preset", "all"))]
)
def test_a_type_in_which_nothing_converts_is_neither_chosen_nor_advised(tmp_path, model, x, flags):
    np.savez(tmp_path / "x.npz", x=x)
    command = ("convert", saved(model, tmp_path / "m.onnx"), "--data", tmp_path / "x.npz", *flags)
    assert "Chose bfloat16" in cli(*command, "--dtype", "auto").stdout
    assert "other type" not in cli(*command, "--tolerance", "0.1%").stdout


def test_the_advice_does_not_write_over_a_file_of_the_other_type(run, tmp_path):
    (tmp_path / "m.fp16.onnx").write_text("mine")
    command = shlex.split(run(mlp(), "--tolerance", "0.2%")[0].stdout.splitlines()[-1])
    assert (cli(*command[1:]).exit_code, (tmp_path / "m.fp16.onnx").read_text()) == (0, "mine")


def test_a_model_that_cannot_run_is_not_called_inaccurate(run):
    model = parse("(float[N, 32] x) => (float[N, 32] y) { a = custom.Op (x)  y = MatMul (a, w) }", w=weight(32, 32))
    assert "Chose bfloat16: neither type could be checked" in run(model, "--dtype", "auto")[0].stdout
