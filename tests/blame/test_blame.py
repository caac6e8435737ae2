"""Per-tensor comparison, and the node to blame."""

import tracemalloc

import numpy as np
import pytest
from helpers import ENGINES, carelessly, convert, mlp, parse, plain_run, randn, rounded, weight

import bf16conv

DATA = {"x": randn(16, 32)}


def twelve_layers(fault="f = Identity (h5)", **constants):
    """`fault` stands after the sixth layer, and makes `f` from `h5`."""
    lines = []
    for i in range(12):
        source = {0: "x", 6: "f"}.get(i, f"h{i - 1}")
        lines += [f"[dense{i}] m{i} = MatMul ({source}, w{i}) [act{i}] h{i} = Tanh (m{i})", fault * (i == 5)]
    weights = {f"w{i}": 1.2 * np.linalg.qr(randn(32, 32, seed=i))[0] for i in range(12)}
    return parse(f"(float[N, 32] x) => (float[N, 32] h11) {{ {' '.join(lines)} }}", **weights | constants)


NEAR_ONE = np.float32(1 + randn(32, 32, scale=0.002))
FAULTS = {
    "cancellation": ("[fault] up = Add (h5, big) f = Sub (up, big)", {"big": np.float32(64)}),
    "weight rounding": (
        "c = Concat <axis = 1> (h5, h5) [fault] f = MatMul (c, pair)",
        {"pair": np.concatenate([8 * NEAR_ONE + np.eye(32, dtype="f"), -8 * NEAR_ONE.T])},
    ),
    "overflow": (
        "t = Tanh (h5) e = Mul (t, zero) [fault] g = Add (e, top) d = Div (g, top) f = Mul (h5, d)",
        {"top": np.float32(3.4e38), "zero": np.float32(0)},
    ),
}


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("cause", FAULTS)
def test_the_first_culprit_is_the_planted_fault(cause, engine):
    model = twelve_layers(FAULTS[cause][0], **FAULTS[cause][1])
    report = bf16conv.diff(model, carelessly(model), data=DATA, layers=True, engine=engine)
    assert (report.culprits[0].node, report.culprits[0].cause) == ("fault", cause)


@pytest.mark.parametrize("cause", ["cancellation", "weight rounding"])
def test_the_flag_mends_it_as_the_report_says(cause):
    model = twelve_layers(FAULTS[cause][0], **FAULTS[cause][1])
    before = bf16conv.diff(model, convert(model), data=DATA, layers=True)
    first = before.culprits[0]
    after = bf16conv.diff(model, convert(model, keep_fp32=first.keep_fp32), data=DATA).outputs[0].rel_l2
    assert after < before.outputs[0].rel_l2 / 4
    assert after == pytest.approx(first.rel_l2_after, rel=0.05)


def test_a_large_local_error_that_reaches_no_output_is_no_culprit():
    fault = "up = Add (h5, big) [noisy] down = Sub (up, big) [faded] z = Mul (down, tiny) f = Add (h5, z)"
    model = twelve_layers(fault, big=np.float32(64), tiny=np.float32(1e-6))
    report = bf16conv.diff(model, convert(model), data=DATA, layers=True)
    assert max(report.layers, key=lambda layer: layer.rel_l2).node in {"noisy", "faded"}
    assert not {"up", "noisy", "faded"} & {culprit.node for culprit in report.culprits}


def test_a_fix_that_does_harm_makes_room_for_ones_that_help():
    """Eight scalings round by 0.39% each, up and down in turn, so mending any one of them upsets the balance."""
    up, down = np.float32(1 + 2**-8 + 2**-16), np.float32(1 + 2**-8 - 2**-16)
    steps = " ".join(f"[s{i}] v{i + 1} = MatMul (v{i}, {'up' if i % 2 else 'down'})" for i in range(8))
    eye = np.eye(32, dtype="f")
    model = parse(f"(float[N, 32] v0) => (float[N, 32] v8) {{ {steps} }}", up=up * eye, down=down * eye)
    report = bf16conv.diff(model, convert(model), data={"v0": DATA["x"]}, layers=True)
    tried = [culprit for culprit in report.culprits if culprit.rel_l2_after is not None]
    kept = [node for culprit in tried for node in culprit.keep_fp32]
    after = bf16conv.diff(model, convert(model, keep_fp32=kept), data={"v0": DATA["x"]}).outputs[0].rel_l2
    assert after < report.outputs[0].rel_l2


def test_a_careless_mask_is_named_as_the_source_of_the_nan():
    text = """(float[4, 32] x, float[4, 32] mask) => (float[4, 32] y) {
        s = MatMul (x, w)  i = Sub (one, mask)  [masking] k = Mul (i, low)  t = Add (s, k)  y = Softmax (t) }"""
    model = parse(text, w=weight(32, 32), one=np.float32(1), low=np.finfo(np.float32).min)
    report = bf16conv.diff(model, carelessly(model), layers=True)
    assert report.to_dict()["first_non_finite"] == report.culprits[0].node == "masking"
    assert "the mask constant 'low'" in report.culprits[0].detail


@pytest.mark.parametrize("low", [np.finfo(np.float32).min, -np.inf, -1e9])
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_a_saturated_mask_is_no_overflow(dtype, low):
    text = """(float[4, 32] x, bool[4, 32] mask) => (float[4, 32] y) {
        s = MatMul (x, w)  k = Where (mask, zero, low)  t = Add (s, k)  y = Softmax (t) }"""
    model = parse(text, w=weight(32, 32), zero=np.float32(0), low=np.float32(low))
    report = bf16conv.diff(model, convert(model, dtype=dtype), layers=True)
    assert max(layer.rel_l2 for layer in report.layers) < 0.01
    assert {culprit.node: culprit.cause for culprit in report.culprits}["t"] == "output rounding"


def test_a_result_that_overflows_is_named():
    model = parse("(float[1] x, float[1] z) => (float[1] y) { [sum] y = Add (x, z) }")
    data = {"x": [2.0**127], "z": [2.0**127 - 2.0**119]}
    (culprit,) = bf16conv.diff(model, convert(model), data=data, layers=True).culprits
    assert (culprit.node, culprit.cause) == ("sum", "overflow")


def test_layers_reach_into_bodies_and_hold_each_runs_spread():
    text = """(float[16, 32] x) => (float[16, 32] y) {
        y = Loop (three, "", x) <body = b (int64 i, bool c, float[16, 32] s) => (bool d, float[16, 32] t) {
            d = Identity (c)  [inner] m = MatMul (s, w)  t = Relu (m) }> }"""
    model = parse(text, w=weight(32, 32), three=3)
    layers = {layer.node: layer for layer in bf16conv.diff(model, convert(model), data=DATA, layers=True).layers}
    assert layers["inner"].precision == "bfloat16"
    assert 0 < layers["inner"].rel_l2 < 0.01
    y = plain_run(model, DATA)["y"]
    assert layers["y"].original == pytest.approx(
        {"mean": y.mean(), "std": y.std(), "min": y.min(), "max": y.max()}, 1e-5
    )


def test_memory_does_not_grow_with_the_batches():
    model = mlp()
    result = bf16conv.convert(model)

    def peak(count):
        tracemalloc.start()
        bf16conv.diff(model, result, data=({"x": randn(2000, 32, seed=i)} for i in range(count)), layers=True)
        highest = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return highest

    assert peak(4) * 1.2 > peak(40)


@pytest.mark.parametrize("poison", [0, np.nan, -3e38])
def test_a_large_layers_figures_are_those_of_float64(poison):
    x = randn(300, 512) + 3
    x[7, 7] += poison
    model = parse("(float[300, 512] x) => (float[300, 512] y) { y = Abs (x) }")
    (layer,) = bf16conv.diff(model, carelessly(model), data={"x": x}, layers=True).layers
    kept = np.abs(x[np.abs(x) < 1e9]).astype(np.float64)
    errors = rounded(kept) - kept
    assert layer.rel_l2 == pytest.approx(np.linalg.norm(errors) / np.linalg.norm(kept), rel=1e-4)
    assert layer.max_abs == pytest.approx(np.abs(errors).max())
    expected = {"mean": kept.mean(), "std": kept.std(), "min": kept.min(), "max": kept.max()}
    assert dict(layer.original) == pytest.approx(expected, rel=1e-4)
