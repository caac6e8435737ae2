import numpy as np
import pytest
from helpers import parse, randn, weight

import bf16conv

DATA = [{"x": randn(4, 32, seed=seed)} for seed in range(2)]


def with_plugin(after="y = Identity (p)", scale=1.0, op="custom.Plugin"):
    text = f"""(float[4, 32] x) => (float[4, 32] y) <float[4, 32] p> {{
        [first] a = MatMul (x, w1)
        [second] b = MatMul (a, w2)
        [side] s = MatMul (x, w3)
        [plugin] p = {op} (b)
        {after}
    }}"""
    return parse(text, w1=weight(32, 32) * scale, w2=weight(32, 32, seed=1) / scale, w3=weight(32, 32, seed=2))


def said(result):
    return next(each for each in result.report.to_dict()["diagnostics"] if each["code"] == "checked_in_part")


@pytest.mark.parametrize("engine", ["numpy", "onnxruntime"])
@pytest.mark.parametrize("op", ["custom.Plugin", "com.microsoft.NotInThisVersion", "Plugin_TRT"])
def test_all_before_an_unknown_op_is_compared(op, engine):
    result = bf16conv.convert(with_plugin(op=op), data=DATA, engine=engine, tolerance=0.02)
    (output,) = result.report.outputs
    assert (result.report.verdict, output.name) == ("warn", "input 0 of plugin")
    assert 0 < output.rel_l2 < 0.01
    assert (said(result)["node"], said(result)["figures"]["names"]) == ("plugin", ["y"])


def test_a_branch_that_joins_later_is_compared_too():
    result = bf16conv.convert(with_plugin("[join] y = Add (p, s)"), data=DATA)
    assert [output.name for output in result.report.outputs] == ["input 0 of plugin", "input 1 of join"]


def test_an_overflow_before_it_is_measured_and_avoided():
    model = with_plugin(scale=1e5)
    careless = bf16conv.convert(model, dtype="float16", no_verify=True)
    assert bf16conv.diff(model, careless, data=DATA).verdict == "fail"
    measured = bf16conv.convert(model, dtype="float16", data=DATA, no_mend=True)
    assert measured.passed
    assert measured.report.outputs[0].rel_l2 < 0.01


@pytest.mark.parametrize(
    ("after", "tolerance"), [("y = MatMul (p, w3)", 0.02), ("y = Identity (p)", {"y": 0.02})], ids=["16-bit", "named"]
)
def test_a_tolerance_for_what_did_not_run_is_not_met(after, tolerance):
    result = bf16conv.convert(with_plugin(after), data=DATA, tolerance=tolerance)
    assert (result.report.verdict, said(result)["severity"]) == ("fail", "fail")


@pytest.mark.parametrize("asked", [{"metric": "top1", "tolerance": 0.5}, {"engine": "ort-cpu", "tolerance": 0.02}])
def test_a_gate_on_the_answers_or_on_a_real_runtime_needs_the_whole_model(asked):
    assert said(bf16conv.convert(with_plugin(), data=DATA, dtype="float16", **asked))["severity"] == "fail"


def test_the_search_and_the_blame_work_on_the_part():
    result = bf16conv.tune(with_plugin(), data=DATA, tolerance=0.0001, layers=True)
    assert result.passed
    assert result.report.outputs[0].rel_l2 <= 0.0001


def test_a_real_runtime_runs_the_same_part():
    result = bf16conv.convert(with_plugin(), data=DATA, dtype="float16", engine="ort-cpu")
    assert (result.passed, result.report.outputs[0].name) == (True, "input 0 of plugin")


def test_with_a_kernel_all_is_compared():
    result = bf16conv.convert(with_plugin(), data=DATA, kernels={"custom::Plugin": np.tanh})
    assert (result.report.verdict, result.report.outputs[0].name) == ("pass", "y")
