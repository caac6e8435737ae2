"""Synthetic inputs lie where a stored mean and deviation say that real ones do."""

import numpy as np
import pytest
from helpers import parse, weight

import bf16conv
from bf16conv.config.request import Request
from bf16conv.ir.io.load import load
from bf16conv.verify.check import Check
from bf16conv.verify.evaluator import Evaluator

F = np.float32
MEAN, SPREAD = F([2015, 37.7, -122.3, 9000]), F([5, 0.1, 0.1, 2000])
CONSTANTS = {"mean": MEAN, "spread": SPREAD, "inverse": 1 / SPREAD, "shift": -MEAN / SPREAD, "variance": SPREAD**2}


def model(body, inputs="float[512, 4] x", **more):
    text = f"({inputs}) => (float[?, ?] y) {{ {body}  h = MatMul (n, w)  r = Relu (h)  y = MatMul (r, v) }}"
    constants = CONSTANTS | {"one": np.ones(4, F), "w": weight(4, 256), "v": weight(256, 4)} | more
    return parse(text, **{name: array for name, array in constants.items() if name in text})


def synthetic(proto):
    return next(iter(Evaluator(load(proto), Check.of(Request())).batches)).feed


def assert_typical(rows, mean=MEAN, spread=SPREAD):
    scores = (rows - mean) / spread
    assert abs(scores.mean(0)).max() < 0.2 and abs(scores.std(0) - 1).max() < 0.2


SPELLINGS = {
    "Sub and Div": "c = Sub (x, mean)  n = Div (c, spread)",
    "Sub and Mul": "c = Sub (x, mean)  n = Mul (inverse, c)",
    "Mul and Add": "c = Mul (x, inverse)  n = Add (c, shift)",
    "BatchNormalization": "n = BatchNormalization (x, one, one, mean, variance)",
    "Scaler": "n = ai.onnx.ml.Scaler <offset = [2015.0, 37.7, -122.3, 9000.0], scale = [0.2, 10.0, 10.0, 0.0005]> (x)",
}


@pytest.mark.parametrize("body", SPELLINGS.values(), ids=SPELLINGS)
def test_every_spelling(body):
    assert_typical(synthetic(model(body))["x"])


def test_a_sound_conversion_passes_with_no_data():
    table = model(SPELLINGS["Sub and Div"])
    assert bf16conv.diff(table, bf16conv.convert(table)).verdict == "pass"


def test_a_careless_one_fails_with_no_data():
    table = model(SPELLINGS["Sub and Div"])
    assert bf16conv.diff(table, bf16conv.convert(table, force_narrow="*")).verdict == "fail"


def test_columns_that_are_picked_and_joined():
    body = "p = Gather <axis = 1> (a, picks)  j = Concat <axis = 1> (p, b)  c = Sub (j, mean)  n = Div (c, spread)"
    feed = synthetic(model(body, "float[512, 5] a, float[512, 2] b", picks=[4, 1]))
    assert_typical(np.concatenate([feed["a"][:, [4, 1]], feed["b"]], 1))
    assert_typical(feed["a"][:, [0, 2, 3]], 0, 1)


def test_bytes_that_are_transposed_and_scaled_first():
    body = "t = Transpose (x)  f = Cast <to = 1> (t)  u = Div (f, full)  c = Sub (u, mean)  n = Div (c, spread)"
    mean, spread = F([0.3, 0.4, 0.5, 0.6]), F([0.1, 0.1, 0.05, 0.1])
    feed = synthetic(model(body, "uint8[4, 512] x", full=F(255), mean=mean, spread=spread))
    assert_typical(feed["x"].T / 255, mean, spread)


@pytest.mark.parametrize(
    "body",
    ["c = Add (x, k)  n = Mul (c, far)", "n = Mul (x, far)", "c = Add (x, far)  n = Tanh (c)"],
    ids=["spread out", "only scaled", "a level put on"],
)
def test_what_is_no_normalisation_changes_nothing(body):
    assert_typical(synthetic(model(body, k=F(1), far=F(127.5)))["x"], 0, 1)


def test_a_column_that_never_varied_stays_finite():
    feed = synthetic(model("c = Sub (x, mean)  n = Mul (c, inverse)", inverse=F([1, 0, 1, 1])))
    assert np.isfinite(feed["x"]).all()
