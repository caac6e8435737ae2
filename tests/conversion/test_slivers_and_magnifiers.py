"""The two general rules: 16 bits must pay, and some readers magnify. Each in several spellings, with look-alikes."""

import numpy as np
import pytest
from helpers import ANY, convert, parse, plain_run, precisions, randn, rel_l2, weight

import bf16conv
from bf16conv.ir.contents import looks_trained
from bf16conv.ir.graph import FLOAT, Value
from bf16conv.ir.weights import Weight

F = np.float32
BOTH = pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
NUMBERS = {"zero": 0, "one": 1, "two": 2, "nine": 9, "big": 400, "eps": 1e-10, "small": 1e-4, "half": 0.5}
ANGLES = 2 * np.pi * np.arange(64)[:, None] * np.arange(1, 17) / 64
WINDOW = np.hanning(65)[:64, None]
CAMERA = F([[1266, 0, 0], [0, 1266, 0], [816, 491, 1]])
CONSTANTS = {name: F(number) for name, number in NUMBERS.items()} | {
    "w": weight(64, 64),
    "v": weight(64, 64, seed=1),
    "three": weight(64, 3),
    "column": weight(64, 1),
    "length": F(64 * 9),
    "first": [0],
    "last": [-1],
    "parts": [2, 1],
    "camera": CAMERA,
    "ramp": F(np.linspace(-1, 1, 64)[:, None] * 700 + 333),
    "pick": np.eye(64, dtype=F)[:, ::4],
    "triangle": F(np.tri(16)),
    "cos": F(np.cos(ANGLES) * WINDOW),
    "sin": F(np.sin(ANGLES) * WINDOW),
    "bank": abs(weight(64, 16)) ** 4,
    "pixels": np.arange(64, dtype=F) * 30,
}
X = randn(16, 64)


def graph(body, feed, *, rows=512):
    """`work` is a learned layer that stands apart. With 512 rows, all the rest is a sliver."""
    inputs = ", ".join(f"float[{', '.join(map(str, array.shape))}] {name}" for name, array in feed.items())
    text = f"({inputs}, float[{rows}, 64] z) => (float[?, ?] y, float[?, ?] work) {{ {body}  work = MatMul (z, v) }}"
    return parse(text, 18, **CONSTANTS)


def assert_mended(body, feed, dtype, code, *, rows=512):
    """It names the rule, keeps the learned layers narrow, and has under a fifth of a careless conversion's error."""
    model, data = graph(body, feed, rows=rows), feed | {"z": randn(rows, 64)}
    result, careless = convert(model, dtype=dtype), bf16conv.convert(model, dtype=dtype, force_narrow="*")
    assert code in {decision.reason_code for decision in result.plan.nodes.values()}
    assert precisions(result)["work"] == precisions(result).get("h", dtype) == dtype
    expected = plain_run(model, data)["y"]
    with np.errstate(all="ignore"):
        error, careless_error = (rel_l2(expected, bf16conv.run(each, data)["y"]) for each in (result, careless))
    assert error < 0.02
    assert not careless_error < 5 * error


POINTS = {"x": X, "p": F([10, 2, 60]) + randn(16, 3, scale=4)}
MOVED = "h = MatMul (x, three)  d = Mul (h, small)  m = Add (p, d)"
PROJECT = "xy, depth = Split <axis = 1> (s, parts)  y = Div (xy, depth)"
PEAK = {"x": X, "heat": F(-((np.arange(64) - np.arange(30, 46)[:, None] - 0.3) ** 2))}
HEAT = "h = MatMul (x, w)  d = Mul (h, small)  l = Add (heat, d)  s = Softmax (l)"
SLIVERS = {
    "a stored camera": (f"{MOVED}  s = MatMul (m, camera)  {PROJECT}", POINTS),
    "a camera by Gemm": (f"{MOVED}  t = Transpose (camera)  s = Gemm <transB = 1> (m, t)  {PROJECT}", POINTS),
    "a camera by Einsum": (f'{MOVED}  s = Einsum <equation = "ni,ij->nj"> (m, k)  {PROJECT}', POINTS | {"k": CAMERA}),
    "a camera times a pose": (
        f"{MOVED}  c = MatMul (pose, k)  s = MatMul (m, c)  {PROJECT}",
        POINTS | {"k": CAMERA, "pose": F(np.eye(3) + randn(3, 3, scale=0.01))},
    ),
    "a stored ramp": (f"{HEAT}  y = MatMul (s, ramp)", PEAK),
    "a counted ramp": (
        f"{HEAT}  r = Range (zero, length, nine)  u = Unsqueeze (r, last)  y = MatMul (s, u)",
        PEAK,
    ),
    "a selection": ("s = MatMul (p, pick)  t = Transpose (s)  y = Sub (s, t)", {"p": 500 + X}),
    "a stored triangle": ("s = MatMul (triangle, p)  t = Transpose (s)  y = Sub (s, t)", {"p": 9 + X[:, :1]}),
    "a triangle made by Trilu": (
        """n = Constant <value_ints = [16, 16]> ()  o = ConstantOfShape <value = float[1] {1}> (n)
        u = Trilu <upper = 0> (o)  s = MatMul (u, p)  t = Transpose (s)  y = Sub (s, t)""",
        {"p": 9 + X[:, :1]},
    ),
}


@BOTH
@pytest.mark.parametrize("name", SLIVERS)
def test_a_sliver_that_is_no_learned_layer_stays_float32(name, dtype):
    assert_mended(*SLIVERS[name], dtype, "sliver")


def test_slivers_share_a_budget_cheapest_first_and_equal_ones_together():
    body = "a = MatMul (x, pick)  b = MatMul (x, cos)  c = MatMul (x, ramp)  y = Sum (a, b, c)"
    kept = {rows: precisions(convert(graph(body, {"x": X}, rows=rows))) for rows in (256, 128)}
    counts = {rows: sum(found[node] == "float32" for node in "abc") for rows, found in kept.items()}
    assert counts == {256: 3, 128: 1}
    assert kept[128]["c"] == "float32"


def test_a_branch_is_weighed_without_the_other():
    text = """(float[64, 64] x, bool b) => (float[64, ?] y) { y = If (b) <
        then_branch = t () => (float[64, 1] p) { [it] p = MatMul (x, ramp) },
        else_branch = e () => (float[64, 64] q) { q = MatMul (x, w) }> }"""
    assert precisions(convert(parse(text, 18, **CONSTANTS)))["it"] == "bfloat16"


@pytest.mark.parametrize(("shape", "precision"), [("[64, 64]", "float32"), ("[]", "bfloat16")])
def test_a_product_of_unknown_size_must_be_far_within_the_budget(shape, precision):
    """It is 3% of the work, by its shapes or by the size of its weight."""
    text = (
        f"(float{shape} x) => (float[64, 256] y) {{ a = MatMul (x, wide)  b = MatMul (a, back)  y = MatMul (b, pick) }}"
    )
    model = parse(text, 18, wide=weight(64, 4096), back=weight(4096, 64), pick=np.eye(64, 256, dtype=F))
    assert precisions(bf16conv.convert(model))["y"] == precision


def test_the_way_out_of_a_sliver_ends_where_rounded_values_join():
    body = "h = MatMul (x, w)  s = MatMul (x, ramp)  t = Neg (s)  joined = Add (h, t)  y = MatMul (joined, w)"
    found = precisions(convert(graph(body, {"x": X})))
    assert [found[node] for node in ("s", "t", "joined")] == ["float32", "float32", "bfloat16"]


def test_a_sliver_keeps_its_interface_when_others_are_narrowed():
    assert "stay float32: p, y" in convert(graph(*SLIVERS["a stored camera"]), narrow_all_io=True).notes[0]


@pytest.mark.parametrize(
    ("array", "trained"),
    [
        (randn(4, 4), False),
        (abs(randn(64, 64)), False),
        (np.sign(randn(64, 64)) * (randn(64, 64, seed=1) > 0), False),
        (np.cos(ANGLES) * WINDOW, False),
        ((np.sin(2 * np.pi * np.arange(1, 8)[:, None] * np.arange(16) / 16) * np.hanning(17)[:16])[:, None], False),
        (np.stack(np.meshgrid(*[np.linspace(-1, 1, 48)] * 2), -1).reshape(-1, 2), False),
        (np.tile(np.linspace(-1, 1, 8), 8), False),
        (randn(17), True),
        (randn(64, 3), True),
        (randn(4, 64) + F([[99], [-99], [99], [-99]]), True),
        (randn(64, 64) * (randn(64, 64, seed=1) > 1), True),
        (np.round(randn(64, 64) * 3), True),
        (randn(64, 1, 1) * np.cos(np.arange(16) / 3) * np.ones((16, 1)), True),
        (randn(64, 1) * np.cos(np.arange(7) / 3), True),
    ],
    ids=[
        "4x4",
        "one sign",
        "signs",
        "Fourier",
        "short Fourier",
        "grid",
        "sawtooth",
        "a vector",
        "a head",
        "noise on levels",
        "pruned",
        "few levels",
        "smooth patches",
        "short",
    ],
)
def test_trained_weights_are_told_from_a_formula(array, trained):
    assert looks_trained(Value("w", FLOAT, weight=Weight.of(F(array)))) == trained


UNIT = "h = MatMul (x, w)  g = MatMul (p, w)  a = LpNormalization (h)  b = LpNormalization (g)"
ALIKE = {"x": X, "p": X + randn(16, 64, seed=1, scale=0.07)}
NEAR_ONE = "h = MatMul (x, w)  l = Add (h, nine)  p = Sigmoid (l)  t0 = Sub (one, p)"
HIDDEN = "  ".join(f"t{i + 1} = Transpose (t{i})" for i in range(30))
TONE = {"x": F(np.sin(ANGLES[:, 3] + np.arange(16)[:, None])) + randn(16, 64, scale=1e-3)}
BOX = {"x": X, "p": F(np.arange(16)[:, None] * 90 + 500.1)}
NEEDING_BITS = {
    "Acos": (f"{UNIT}  m = Mul (a, b)  c = ReduceSum (m, last)  y = Acos (c)", ALIKE, "near_one"),
    "Acos of a product": (
        f"""{UNIT}  i = Constant <value_ints = [1]> ()  r = Unsqueeze (a, i)  k = Unsqueeze (b, last)
        c = MatMul (r, k)  s = Squeeze (c, last)  y = Acos (s)""",
        ALIKE,
        "near_one",
    ),
    "Atanh": ("h = MatMul (x, w)  l = Add (h, two)  t = Tanh (l)  y = Atanh (t)", {"x": X}, "near_one"),
    "a distant 1 - p": (f"{NEAR_ONE}  {HIDDEN}  y = Log (t30)", {"x": X}, "cancellation_before"),
    "a product with 1 - p": (f"{NEAR_ONE}  q = Mul (t0, p)  y = Log (q)", {"x": X}, "cancellation_before"),
    "a root of 1 - p": (f"{NEAR_ONE}  y = Pow (t0, half)", {"x": X}, "cancellation_before"),
    "1 + x": (
        "h = MatMul (x, w)  d = Mul (h, small)  s = Sum (one, d)  y = Log (s)",
        {"x": X},
        "cancellation_before",
    ),
    "a divisor": (
        "h = MatMul (x, w)  a = Abs (h)  b = Add (a, big)  c = Sub (b, big)  d = Max (c, half)  y = Div (one, d)",
        {"x": X},
        "cancellation_before",
    ),
    "Sign": (
        "h = MatMul (x, w)  m = Mul (h, small)  a = Add (p, m)  d = Sub (a, q)  y = Sign (d)",
        {"x": X, "p": 400 + X, "q": 400 - X},
        "cancellation_before",
    ),
    "a comparison": (
        """h = MatMul (x, column)  d = Mul (h, small)  c = Add (p, d)  e = Sub (pixels, c)  a = Abs (e)
        k = Constant <value_float = 20.0> ()  i = Less (a, k)  y = Where (i, one, zero)""",
        BOX,
        "compared_values",
    ),
}


@BOTH
@pytest.mark.parametrize("name", NEEDING_BITS)
def test_a_reader_that_needs_bits_gets_them(name, dtype):
    body, feed, code = NEEDING_BITS[name]
    assert_mended(body, feed, dtype, code)


@BOTH
def test_a_phase_keeps_its_transform_whatever_that_costs(dtype):
    body = "re = MatMul (x, cos)  im = MatMul (x, sin)  slope = Div (im, re)  y = Atan (slope)"
    assert_mended(body, TONE, dtype, "phase", rows=4)


LOGITS = "h = MatMul (x, w)  l = Mul (h, nine)"
OUT_OF_RANGE = {
    "Softmax": (f"{LOGITS}  p = Softmax (l)  g = Log (p)", "vanishing"),
    "a decomposed Softmax": (
        f"{LOGITS}  m = ReduceMax (l, last)  d = Sub (l, m)  e = Exp (d)  t = ReduceSum (e, last)  p = Div (e, t)"
        "  g = Log (p)",
        "vanishing",
    ),
    "Softplus, moved": (f"{LOGITS}  t0 = Softplus (l)  {HIDDEN}  g = Log (t30)", "vanishing"),
    "a power through a filter bank": (
        "h = MatMul (x, w)  r = Relu (h)  q = Mul (r, small)  p = Mul (q, q)  b = MatMul (p, bank)  l = Log (b)"
        "  g = Concat <axis = 1> (l, l, l, l)",
        "vanishing",
    ),
    "squares summed by a MatMul": (
        "h = MatMul (x, w)  b = Mul (h, big)  p = Mul (b, b)  a = Abs (ramp)  s = MatMul (p, a)  r = Sqrt (s)"
        "  g = Div (b, r)",
        "vanishing",
    ),
    "a distant epsilon": (
        f"h = MatMul (x, w)  r = Relu (h)  t0 = Max (r, eps)  {HIDDEN}  g = Div (r, t30)",
        "tiny_constant",
    ),
}


@pytest.mark.parametrize("name", OUT_OF_RANGE)
def test_what_would_vanish_in_float16_reaches_its_reader(name):
    body, code = OUT_OF_RANGE[name]
    assert_mended(f"{body}  y = MatMul (g, v)", {"x": X}, "float16", code, rows=16)
    assert code not in {d.reason_code for d in convert(graph(f"{body}  y = Neg (g)", {"x": X})).plan.nodes.values()}


@pytest.mark.parametrize(("length", "precision"), [("N", "float32"), (1024, "float32"), (64, "float16")])
def test_a_long_sum_stays_float32_in_float16(length, precision):
    text = f"""(float[{length}, 64] x) => (float[1, 64] y) {{
        h = MatMul (x, w)  total = ReduceSum (h, first)  mean = Div (total, big)  y = MatMul (mean, v) }}"""
    model = parse(text, 18, **CONSTANTS)
    result = convert(model, dtype="float16")
    assert precisions(result)["total"] == precisions(result)["mean"] == precision
    feed = {"x": 60 + randn(4096 if length == "N" else length, 64)}
    assert rel_l2(plain_run(model, feed)["y"], bf16conv.run(result, feed)["y"]) < 0.002


LOOKALIKES = {
    "a small learned head": "c = MatMul (h, three)  t = Transpose (three)  g = MatMul (c, t)",
    "attention": "t = Transpose (h)  s = MatMul (h, t)  l = Mul (s, half)  p = Softmax (l)  g = MatMul (p, h)",
    "a gate": "s = Sigmoid (h)  k = Sub (one, s)  g = Mul (k, h)",
    "a softsign": "a = Abs (h)  d = Add (a, one)  g = Div (h, d)",
    "a cube of a difference": "d = Sub (h, x)  k = Constant <value_float = 3.0> ()  g = Pow (d, k)",
    "a division by a constant": "d = Sub (h, x)  g = Div (d, nine)",
    "a divisor behind a learned layer": "s = Sigmoid (h)  k = Sub (one, s)  d = MatMul (k, w)  g = Div (h, d)",
    "Atan as an activation": "g = Atan (h)",
    "a hand-made leaky Relu": "a = Add (h, x)  c = Greater (a, zero)  m = Mul (a, half)  g = Where (c, a, m)",
}


@BOTH
@pytest.mark.parametrize("name", LOOKALIKES)
def test_what_only_looks_like_one_converts(name, dtype):
    model = graph(f"h = MatMul (x, w)  {LOOKALIKES[name]}  y = MatMul (g, v)", {"x": X})
    plan = convert(model, dtype=dtype, preset="all", target=ANY).plan
    assert {d.op for d in plan.nodes.values() if d.precision == "float32"} <= {"Greater", "Constant"}
