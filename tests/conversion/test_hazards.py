"""Values that bfloat16 would damage stay float32, and little else does."""

import numpy as np
import pytest
from helpers import assert_close, between_matmuls, convert, parse, precisions, randn, weight

import bf16conv

W = weight(32, 32)
LOWEST = np.finfo(np.float32).min


def with_heavy_op(inputs, output, body, opset=17, **constants):
    text = f"(float[4, 32] x{inputs}) => (float[4, 32] m, {output}) {{ [heavy] m = MatMul (x, w) {body} }}"
    return parse(text, opset, w=W, **constants)


HAZARDS = {
    "size": (
        with_heavy_op(
            ", float[N] v",
            "int64[1] y",
            "s = Shape (v) c = Cast <to = 1> (s) [it] d = Div (c, one) f = Floor (d) y = Cast <to = 7> (f)",
            one=np.float32(1),
        ),
        {"v": randn(1001)},
        "a count or position, which rounding could change, for",
    ),
    "size in a branch": (
        with_heavy_op(
            ", float[N] v, bool b",
            "int64[1] y",
            """s = Shape (v) c = Cast <to = 1> (s)
            d = If (b) <then_branch = t () => (float[1] p) { [it] p = Add (c, c) },
                        else_branch = e () => (float[1] q) { q = Neg (c) }>
            y = Cast <to = 7> (d)""",
        ),
        {"v": randn(1001), "b": np.array(True)},
        "a count or position, which rounding could change, for Cast at y",
    ),
    "angle through a MatMul": (
        with_heavy_op(
            ", int64[3, 1] p",
            "float[3, 8] y",
            "c = Cast <to = 1> (p) [it] a = MatMul (c, f) [cos] y = Cos (a)",
            f=np.float32([np.geomspace(1, 0.01, 8)]),
        ),
        {"p": np.array([[257], [1001], [4099]])},
        "handles an angle, which 16 bits would round too coarsely, for Cos at cos",
    ),
    "running total": (
        with_heavy_op(
            "",
            "float[4, 32] y",
            """y = Loop (n, "", x) <body = b (int64 i, bool c, float[4, 32] t) => (bool d, float[4, 32] u) {
                d = Identity (c)  step = Abs (m)  [it] u = Add (t, step) }>""",
            n=600,
        ),
        {},
        "a running total, which would stop growing in 16 bits, in Loop at y",
    ),
    "variance": (
        with_heavy_op(
            ", float[64] v",
            "float[1] y",
            "s = Mul (v, v) e2 = ReduceMean (s) e = ReduceMean (v) [it] ee = Mul (e, e) y = Sub (e2, ee)",
        ),
        {"v": randn(64) + 30},
        "whose difference rounding would lose, in Sub at y",
    ),
    "log(1 - p)": (
        with_heavy_op(
            ", float[8] v", "float[8] y", "[it] p = Sigmoid (v) q = Sub (one, p) y = Log (q)", one=np.float32(1)
        ),
        {"v": randn(8) + 7},
        "a small difference, whose rounding error would be magnified by Log at y",
    ),
    "LayerNorm": (
        with_heavy_op(
            ", float[64] v",
            "float[64] y",
            """u = ReduceMean (v) [it] c = Sub (v, u) s = Mul (c, c) a = ReduceMean (s) e = Add (a, eps)
            r = Sqrt (e) y = Div (c, r)""",
            eps=np.float32(1e-5),
        ),
        {"v": randn(64) + 300},
        "statistics, which rounding would distort, for the LayerNorm",
    ),
    "ranking": (
        with_heavy_op(", float[64] v", "int64[5] y", "[it] s = Sigmoid (v) t, y = TopK (s, k)", k=[5]),
        {"v": randn(64) + 6},
        "scores, which rounding could tie or reorder, for TopK",
    ),
    "pooling indices": (
        with_heavy_op(
            ", float[1, 1, 64] v",
            "int64[1, 1, 61] y",
            "[it] s = Sigmoid (v) t, y = MaxPool <kernel_shape = [4]> (s)",
        ),
        {"v": randn(1, 1, 64) + 6},
        "scores, which rounding could tie or reorder, for MaxPool",
    ),
    "scales": (
        with_heavy_op(
            ", float[300] v, float[1] s", "float[N] y", '[it] t = Mul (s, s) y = Resize (v, "", t)', opset=18
        ),
        {"v": np.ones(300, "f"), "s": np.float32([1.003])},
        "scales, whose rounding could change the output's size, for Resize",
    ),
}


@pytest.mark.parametrize("preset", ["balanced", "all"])
@pytest.mark.parametrize("name", HAZARDS)
def test_a_hazard_is_named_and_keeps_the_result(name, preset):
    model, feed, reason = HAZARDS[name]
    result = convert(model, preset=preset)
    assert result.plan.nodes["it"].precision == "float32"
    assert reason in result.plan.nodes["it"].reason
    assert precisions(result)["heavy"] == "bfloat16"
    assert_close(model, result, feed | {"x": randn(4, 32)}, 0.01)


@pytest.mark.parametrize("name", HAZARDS)
def test_the_hazard_is_real(name):
    model, feed, _ = HAZARDS[name]
    careful, careless = (
        bf16conv.diff(model, bf16conv.convert(model, force_narrow=forced), data=feed | {"x": randn(4, 32)})
        for forced in ((), "*")
    )
    if name == "ranking":  # a list loses rows, and those that are left are exact
        assert careful.passed and not careless.passed
    else:
        assert careless.outputs[1].rel_l2 > 10 * careful.outputs[1].rel_l2


SPELLINGS = {
    "variance over a counted size": (
        """a = Add (m, ten) h = Shape <start = 1> (a) n = Cast <to = 1> (h) s = ReduceSum (a, axis) e = Div (s, n)
        q = Mul (a, a) t = ReduceSum (q, axis) e2 = Div (t, n) ee = Mul (e, e) y = Sub (e2, ee)"""
    ),
    "variance with a Neg": (
        """a = Add (m, ten) e = ReduceMean (a) q = Mul (a, a) e2 = ReduceMean (q) ee = Mul (e, e)
        n = Neg (ee) y = Add (e2, n)"""
    ),
    "ones_like - p": (
        """a = Add (m, six) p = Sigmoid (a) h = Shape (p) o = ConstantOfShape <value = float[1] {1}> (h)
        q = Sub (o, p) y = Log (q)"""
    ),
    "1 - p, chosen": """a = Add (m, six) p = Sigmoid (a) q = Sub (one, p) c = Less (x, one)
        s = Where (c, q, p) y = Log (s)""",
    "1 - exp": "a = Mul (m, small) e = Exp (a) y = Sub (one, e)",
    "a clipped log-mask": "z = Sub (x, x) l = Log (z) k = Max (l, low) s = Add (m, k) y = Softmax (s)",
    "masked log-probabilities": "c = Less (x, one) s = Where (c, m, low) y = LogSoftmax (s)",
    "anchors": "r = Transpose (anchors) b = Add (m, r) c = Neg (r) y = Add (b, c)",
    "peaks": "a = Add (m, six) p = Sigmoid (a) t = ReduceMax <axes = [1]> (p) e = Equal (p, t) y = Cast <to = 1> (e)",
    "an iteration's number": """y = Loop (n, "", m) <body = b (int64 i, bool c, float[4, 32] s)
        => (bool d, float[4, 32] u) { d = Identity (c) f = Cast <to = 1> (i) t = Add (m, f) u = Sub (t, f) }>""",
    "a total in a Gemm": """y = Loop (n, "", x) <body = b (int64 i, bool c, float[4, 32] s)
        => (bool d, float[4, 32] u) { d = Identity (c) u = Gemm (x, v, s) }>""",
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_other_spellings_of_the_hazards(name):
    numbers = {"one": 1, "six": 6, "ten": 10, "small": 0.002, "low": LOWEST, "anchors": 1200 + randn(32, 4, scale=99)}
    constants = {key: np.float32(value) for key, value in numbers.items()} | {"axis": [1], "v": weight(32, 32, seed=1)}
    counted = {"n": 600} if "Loop" in SPELLINGS[name] else {}
    model = with_heavy_op("", "float[?, ?] y", SPELLINGS[name], **constants, **counted)
    result = convert(model)
    assert precisions(result)["heavy"] == "bfloat16"
    assert_close(model, result, {"x": randn(4, 32)})


def test_a_norm_that_divides_sums_is_a_norm():
    body = "s = Mul (m, m) t = ReduceSum (s) a = Div (t, count) e = Add (a, eps) r = Sqrt (e) y = Div (m, r)"
    result = convert(with_heavy_op("", "float[4, 32] y", body, count=np.float32(128), eps=np.float32(1e-5)))
    assert result.plan.nodes["t"].reason == "computes statistics, which rounding would distort, for the RMSNorm at r"


def test_an_angle_at_the_end_of_an_image_network_keeps_little():
    text = """(uint8[4, 32] image) => (float[4, 32] y) {
        x = Cast <to = 1> (image) a = MatMul (x, w) r = Relu (a) b = MatMul (r, w) y = Sin (b) }"""
    assert precisions(convert(parse(text, w=W)))["a"] == "bfloat16"


def test_log1p_keeps_its_operand():
    model = parse("(float[2] x) => (float[2] y) { n = Neg (x) y = Log1p (n) }", 29, ir=13)
    assert np.isfinite(bf16conv.run(convert(model, preset="all"), {"x": [0.9999, 0.5]})["y"]).all()


def test_a_plain_sum_of_squares_is_no_hazard():
    result = convert(with_heavy_op("", "float[1, 1] y", "s = Mul (m, m) y = ReduceSum (s)"))
    assert set(precisions(result).values()) == {"bfloat16"}


PADDING = np.float32([[1] * 32, [1] * 20 + [0] * 12, [0] * 32, [1] * 32])
MASKS = {
    "built at run time": ("i = Sub (one, v) k = Mul (i, low) s = Add (m, k)", PADDING),
    "two added": ("i = Sub (one, v) k = Mul (i, low) h = Add (m, k) j = Add (h, m) s = Add (j, m)", PADDING),
    "chosen": ("b = Cast <to = 9> (v) s = Where (b, m, low)", PADDING),
    "an input to a Gemm": ("s = Gemm (m, w, v)", (1 - PADDING) * LOWEST),
    "an input": ("s = Add (m, v)", (1 - PADDING) * LOWEST),
    "filled": (
        """h = Shape (v) k = ConstantOfShape <value = float[1] {-3.4028234e38}> (h) i = Sub (one, v)
        j = Mul (i, k) s = Add (m, j)""",
        PADDING,
    ),
}


@pytest.mark.parametrize("preset", ["balanced", "all"])
@pytest.mark.parametrize("name", MASKS)
def test_a_mask_makes_no_nan_even_in_a_fully_masked_row(name, preset):
    body, mask = MASKS[name]
    model = with_heavy_op(
        ", float[4, 32] v", "float[4, 32] y", f"{body} p = Softmax (s) y = MatMul (p, w)", one=np.float32(1), low=LOWEST
    )
    result = convert(model, preset=preset)
    assert precisions(result)["p"] == "bfloat16"
    assert_close(model, result, {"x": randn(4, 32), "v": mask})


@pytest.mark.parametrize(
    ("constant", "precision"),
    [
        (np.arange(32) * 8 + 4.5, "float32"),
        (1200 + randn(32, scale=99), "float32"),
        (randn(32, scale=20), "bfloat16"),
        (np.arange(32) % 3, "bfloat16"),
    ],
    ids=["cell centres", "anchors", "a large bias", "a few small numbers"],
)
def test_a_grid_is_told_from_a_bias(constant, precision):
    result = convert(between_matmuls("[it] b = Add (a, k)", k=np.float32(constant)), no_fold=True)
    assert result.plan.nodes["it"].precision == precision


def test_a_position_stays_exact_for_every_reader():
    text = """(float[4, 32] x) => (float[4, 32] y, float[4, 32] z) {
        n = Shape <start = 1> (x)  last = Squeeze (n)  r = Range (zero, last, one)  p = Cast <to = 1> (r)
        unused = MatMul (p, w)  a = MatMul (x, w)  [it] b = Add (a, p)  y = MatMul (b, w)  z = Add (x, unused) }"""
    assert convert(parse(text, w=W, zero=0, one=1)).plan.nodes["it"].reason_code == "count"


def test_the_light_nodes_before_a_quantizer_stay_float32():
    body = "[it] r = Relu (a) q = QuantizeLinear (r, step) b = DequantizeLinear (q, step)"
    assert convert(between_matmuls(body, step=np.float32(0.02))).plan.nodes["it"].reason_code == "quantized"


def test_the_logarithm_of_the_odds_keeps_its_probability():
    body = "a = Add (m, six) [it] p = Sigmoid (a) q = Sub (one, p) o = Div (p, q) l = Log (o) y = MatMul (l, w)"
    result = convert(with_heavy_op("", "float[4, 32] y", body, one=np.float32(1), six=np.float32(6)))
    assert result.plan.nodes["it"].reason_code.startswith("cancellation")
