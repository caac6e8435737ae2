"""Metrics, the gate, and the terminal and JSON forms."""

import json
import math
import re
from pathlib import Path

import numpy as np
import pytest
from helpers import cli, compared, mlp, parse, randn, rel_l2, saved

import bf16conv


def test_metrics_accumulate_over_batches():
    first = [randn(50, 9), randn(30, 9)]
    second = [first[0] + randn(50, 9, seed=1, scale=0.1), first[1] + randn(30, 9, seed=1, scale=2)]
    (found,) = compared(first, second).outputs
    a, b = (np.concatenate(side).astype(np.float64) for side in (first, second))
    assert found.rel_l2 == pytest.approx(rel_l2(a, b))
    assert found.snr_db == pytest.approx(-20 * math.log10(rel_l2(a, b)))
    assert found.cosine == pytest.approx(np.vdot(a, b) / np.linalg.norm(a) / np.linalg.norm(b))
    assert (found.max_abs, found.mean_abs) == pytest.approx((np.abs(a - b).max(), np.abs(a - b).mean()))
    assert found.top1 == np.mean(a.argmax(1) == b.argmax(1))
    assert found.top5 == np.mean((b.argsort(1)[:, -5:] == a.argmax(1)[:, None]).any(1))
    assert (found.worst_batch, found.worst_rel_l2) == ("batch 1", pytest.approx(rel_l2(first[1], second[1])))
    assert sum(found.histogram.values()) == a.size


def test_new_nans_fail_and_old_ones_do_not():
    old = compared([[np.nan, np.inf, 1.0, 2.0]], [[np.nan, np.inf, 1.0, 2.0]])
    assert (old.verdict, old.outputs[0].old_non_finite) == ("pass", 2)
    new = compared([[np.nan, 1.0, 1.0]], [[np.nan, np.nan, np.inf]], tolerance=100)
    assert (new.verdict, new.findings) == ("fail", ["'y': 1 new NaN, 1 new Inf"])
    assert json.loads(json.dumps(new.to_dict(), allow_nan=False))["outputs"][0]["rel_l2"] is None


def test_a_changed_shape_is_a_finding():
    assert compared([[1.0, 2.0]], [[1.0]]).findings == ["'y': the shape [2] became [1]"]


@pytest.mark.parametrize(
    ("first", "second"), [([1, 2], [1, 3]), ([True, True], [True, False]), (["a", "b"], ["a", "c"])]
)
def test_mismatches(first, second):
    report = compared([first], [second])
    assert (report.outputs[0].mismatches, report.verdict) == (1, "fail")


@pytest.mark.parametrize(
    ("error", "options", "verdict"),
    [
        (0.019, {}, "pass"),
        (0.021, {}, "warn"),
        (0.26, {}, "fail"),
        (0.26, {"tolerance": 0.3}, "pass"),
        (0.011, {"tolerance": 0.01}, "fail"),
        (0.011, {"tolerance": {"*": 0.01, "y": 0.02}}, "pass"),
        (0.1, {"metric": "max_abs", "tolerance": 0.19}, "fail"),
        (0.1, {"metric": "max_abs", "tolerance": 0.21}, "pass"),
        (0.1, {"metric": "cosine", "tolerance": 0.999}, "pass"),
        (-2, {"metric": "cosine", "tolerance": 0.5}, "fail"),
        (-2, {"metric": "top1", "tolerance": 0.5}, "fail"),
        (0.1, {"atol": 0.11, "rtol": 0.05}, "pass"),
        (0.1, {"atol": 0.09, "rtol": 0.05}, "fail"),
    ],
)
def test_the_gate(error, options, verdict):
    reference = np.array([[1.0, 2.0]])
    assert compared([reference], [reference * (1 + error)], **options).verdict == verdict


def test_the_stated_tolerance_does_pass():
    sides = [[1.0]], [[1.012345]]
    (stated,) = re.findall(r"it meets is --tolerance (\S+)%", str(compared(*sides, tolerance=0.001)))
    assert stated == "1.3"
    assert compared(*sides, tolerance=float(stated) / 100).passed


def test_a_converted_model_that_crashes_is_a_finding():
    models = [parse("(float[4] x) => (float y) { y = Gather (x, i) }", i=index) for index in (0, 9)]
    assert "the converted model fails where the original runs" in bf16conv.diff(*models).findings[0]


def test_a_tolerance_is_not_met_by_comparing_nothing():
    assert compared([np.zeros(0)], [np.zeros(0)], tolerance=0.1).verdict == "fail"


def test_a_tolerance_may_be_a_numpy_number():
    assert json.dumps(compared([[1.0]], [[1.0]], tolerance=np.float32(0.5)).to_dict()["tolerance"]) == '{"*": 0.5}'


def test_saving_a_report_never_overwrites_a_model(tmp_path):
    report = bf16conv.diff(path := saved(mlp(), tmp_path / "m.onnx"), mlp())
    for save in (report.save_json, report.save_html):
        with pytest.raises(bf16conv.Error, match="would overwrite the input"):
            save(path)


def test_names_stay_text_in_the_terminal(tmp_path):
    model = mlp()
    model.graph.node[0].name = "[bold]\x1b[31m<script>"
    path = saved(model, tmp_path / "m.onnx")
    for command in (("explain", path), ("convert", path, "--layers")):
        output = cli(*command).stdout
        assert r"[bold]\x1b[31m<script>" in output
        assert "\x1b" not in output


def keys(data):
    if isinstance(data, list):
        return {key for item in data for key in keys(item)}
    nested = (
        (value for key, value in data.items() if key not in {"histogram", "figures"})
        if isinstance(data, dict)
        else None
    )
    return set() if nested is None else {*data, *keys(list(nested))}


def test_every_json_key_is_documented(tmp_path):
    path, report = saved(mlp(), tmp_path / "m.onnx"), tmp_path / "r.json"
    cli("convert", path, "--tune", "--tolerance", "1e-6", "--layers", "--json", report)
    found = keys(json.loads(report.read_text())) - {"*", "m.onnx", "m.bf16.onnx"}
    assert {"format_version", "rel_l2", "keep_fp32", "effect", "curve", "what", "stopped_by"} <= found
    manual = (Path(__file__).parents[2] / "docs" / "report.md").read_text()
    assert {key for key in found if f"`{key}`" not in manual} == set()
