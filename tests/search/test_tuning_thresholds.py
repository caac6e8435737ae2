"""How much data a search wants, how much room it leaves, and when a weight may be scaled."""

import numpy as np
import pytest
from helpers import mlp, parse, precisions, randn

import bf16conv


def codes(report):
    return [each["code"] for each in report.to_dict()["diagnostics"]]


@pytest.mark.parametrize(("batches", "warns"), [(3, True), (4, False)])
def test_fewer_batches_than_it_takes_to_hold_out_a_quarter_are_too_few(batches, warns):
    data = [{"x": randn(32, 32, seed=seed)} for seed in range(batches)]
    assert ("tuned_on_few_batches" in codes(bf16conv.tune(mlp(), data=data, engine="numpy").report)) == warns


def test_batches_that_differ_wildly_do_not_ask_for_half_the_tolerance():
    """One batch holds all the error, and the others most of the signal."""
    model = parse("(float[N, 32] x) => (float[N, 32] y) { y = MatMul (x, w) }", w=np.eye(32, dtype="f"))
    data = [{"x": randn(1, 32)}, *({"x": np.sign(randn(1, 32, seed=seed))} for seed in range(1, 4))]
    error = bf16conv.diff(model, bf16conv.convert(model), data=data, engine="numpy").outputs[0].rel_l2
    tuned = bf16conv.tune(model, data=data, tolerance=1.5 * error, engine="numpy")
    assert (tuned.passed, precisions(tuned)["y"]) == (True, "bfloat16")
    assert 0.25 < tuned.report.to_dict()["tuning"]["margin"] < 0.5


@pytest.mark.parametrize(("typical", "precision"), [(2e-2, "float16"), (1e-4, "float32")])
def test_a_weight_is_scaled_down_only_if_it_keeps_its_bits(typical, precision):
    """A bias makes the result too large, and scaling would push small weights below the normal numbers."""
    text = "(float[4, 32] x) => (float[4, 32] y) { y = Gemm (x, w, b) }"
    model = parse(text, w=randn(32, 32, scale=typical), b=np.full(32, 20_000, "f"))
    result = bf16conv.convert(model, dtype="float16", data={"x": randn(4, 32)})
    assert precisions(result)["y"] == precision
