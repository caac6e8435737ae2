"""Hazards whose damage a plain error hardly shows, each in several spellings, and graphs that only look like them."""

import numpy as np
import pytest
import subtle
from helpers import ANY, convert, ops, parse, precisions, randn, weight

import bf16conv
from bf16conv.config.targets import load_target
from bf16conv.conversion.plan.flow import Flow
from bf16conv.conversion.plan.hazards import HAZARDS, Context, find_hazards
from bf16conv.conversion.plan.idioms import find_idioms
from bf16conv.ir.io.load import load
from bf16conv.numerics.formats import FORMATS

F = np.float32
NUMBERS = {"one": 1, "two": 2, "half": 0.5, "seven": 7, "tiny": 1e-9, "level": 5000, "keep": 0.999, "step": 0.001}
CONSTANTS = {name: F(number) for name, number in NUMBERS.items()} | {
    "w": weight(32, 32),
    "v": weight(32, 32, seed=1),
    "last": [-1],
    "end": [99],
    "zero": [0],
}


def graph(inputs, outputs, body, **more):
    """Its MatMul `work` stands apart, and must convert whatever else happens."""
    text = f"({inputs}, float[4, 32] z) => ({outputs}, float[4, 32] work) {{ {body}  work = MatMul (z, v) }}"
    return parse(text, 18, **CONSTANTS | more)


def assert_sound(model, feed, reason, **options):
    """Careless, it raises a finding. By default, it passes and names the hazard."""
    data = feed | {"z": randn(4, 32)}
    careless = bf16conv.convert(model, force_narrow="*", no_fold=True)
    assert bf16conv.diff(model, careless, data=data, **options).verdict != "pass"
    for preset in ("balanced", "all"):
        result = convert(model, preset=preset)
        assert bf16conv.diff(model, result, data=data, **options).findings == []
        assert precisions(result)["work"] == "bfloat16"
        assert any(reason in decision.reason for decision in result.plan.nodes.values())
    return result


TAILS = {
    "Sigmoid": "y = Sigmoid (l)",
    "1 / (1 + exp)": "n = Neg (l)  e = Exp (n)  d = Add (e, one)  y = Reciprocal (d)",
    "through Tanh": "a = Mul (l, half)  t = Tanh (a)  u = Add (t, one)  y = Mul (u, half)",
    "a Softmax's class": "n = Neg (h)  c = Concat <axis = 1> (n, l)  s = Softmax (c)  y = Slice (s, last, end, last)",
    "moved on": "s = Sigmoid (l)  t = Transpose (s)  y = Transpose (t)",
    "a rescaling": "a = Mul (h, two)  y = Add (a, level)",
}


@pytest.mark.parametrize("name", TAILS)
def test_the_last_light_nodes(name):
    body = f"h = MatMul (x, column)  l = Add (h, seven)  {TAILS[name]}"
    model = graph("float[100, 32] x", "float[100, 1] y", body, column=weight(32, 1))
    result = assert_sound(model, {"x": randn(100, 32)}, "last ops before a float32 output")
    assert precisions(result)["h"] == "bfloat16"


def test_a_tail_that_is_real_work_or_ends_narrow_stays_narrow():
    chain = " ".join(f"h{i + 1} = {'Tanh (h{})' if i % 2 else 'Mul (h{}, two)'}".format(i) for i in range(20))
    long = parse(f"(float[4, 32] x) => (float[4, 32] h20) {{ h0 = MatMul (x, w)  {chain} }}", **CONSTANTS)
    assert [node for node, precision in precisions(convert(long)).items() if precision == "float32"] == ["h20"]
    assert "Cast" not in ops(convert(subtle.reranker()[0], narrow_all_io=True).model)


LEVELS = {
    "the mean": "m = ReduceMean (x, last)  c = Sub (x, m)  h = MatMul (c, w)  y = Add (h, m)",
    "the last value": "m = Slice (x, last, end, last)  c = Sub (x, m)  h = MatMul (c, w)  y = Sum (m, h)",
    "a residual": "m = ReduceMin (x, last)  n = Neg (m)  c = Add (x, n)  h = MatMul (c, w)  y = Sub (x, h)",
    "a Gemm's bias": "m = ReduceMean (x, last)  c = Sub (x, m)  y = Gemm (c, w, m)",
    "summed up and clipped": """m = ReduceMean (x, last)  c = Sub (x, m)  h = MatMul (c, w)  t = Transpose (h)
        u = Transpose (m)  s = Add (t, u)  r = Relu (s)  y = Transpose (r)""",
    "measured by a MatMul": "m = MatMul (x, mean)  c = Sub (x, m)  h = MatMul (c, w)  y = Add (h, m)",
}


@pytest.mark.parametrize("name", LEVELS)
def test_a_level_that_is_taken_off_and_put_back(name):
    model = graph("float[8, 32] x", "float[8, 32] y", LEVELS[name], mean=np.full((32, 1), 1 / 32, "f"))
    result = assert_sound(model, {"x": 5000 + randn(8, 32).cumsum(1)}, "")
    assert precisions(result).get("h", "bfloat16") == "bfloat16"
    assert "stay float32: x, y" in convert(model, narrow_all_io=True).notes[0]


def test_a_level_in_a_model_with_one_input():
    model, batch = subtle.forecaster()
    result = convert(model)
    assert result.plan.nodes["future"].reason.endswith("could swamp the prediction added by Add at future")
    assert bf16conv.diff(model, result, data=batch).findings == []


STATES = {
    "a moving average": "a = Mul (s, keep)  b = Mul (u, step)  t = Add (a, b)",
    "by a difference": "d = Sub (u, s)  b = Mul (d, step)  t = Add (s, b)",
    "gated": "l = Add (u, seven)  g = Sigmoid (l)  a = Mul (g, s)  k = Sub (one, g)  b = Mul (k, u)  t = Add (a, b)",
    "squashed and moved": "p = Transpose (s)  q = Transpose (p)  b = Mul (u, step)  c = Add (q, b)  t = Min (c, seven)",
}


@pytest.mark.parametrize("name", STATES)
def test_state_that_comes_in_and_goes_out(name):
    body = f"u = MatMul (x, w)  {STATES[name]}  y = MatMul (t, v)"
    model = graph("float[1, 32] x, float[1, 32] s", "float[1, 32] y, float[1, 32] t", body)
    feed = {"x": randn(1, 32), "s": randn(1, 32, seed=1)}
    result = assert_sound(model, feed, "state that may be fed back", carry={"t": "s"}, steps=300, outputs=["y", "t"])
    assert precisions(result)["u"] == precisions(result)["y"] == "bfloat16"


def test_a_cache_that_is_only_appended_to_is_no_hazard():
    body = """k = MatMul (x, w)  present = Concat <axis = 0> (past, k)  t = Transpose (present)  y = MatMul (x, t)"""
    model = graph("float[1, 32] x, float[N, 32] past", "float[1, M] y, float[M, 32] present", body)
    assert set(precisions(convert(model)).values()) == {"bfloat16"}
    assert "Cast" not in ops(convert(model, narrow_all_io=True).model)


BOX = np.full((1, 1, 5, 5), 1 / 25, "f")
VARIANCES = {
    "by Conv": "q = Mul (x, x)  e2 = Conv (q, box)  e = Conv (x, box)  ee = Mul (e, e)  y = Sub (e2, ee)",
    "by a separable Conv": """q = Pow (x, two)  a = Conv (q, row)  e2 = Conv (a, col)  b = Conv (x, row)
        e = Conv (b, col)  ee = Pow (e, two)  n = Neg (ee)  y = Add (n, e2)""",
    "stacked in one Conv": """q = Mul (x, x)  both = Concat <axis = 0> (x, q)  c = Conv (both, box)
        e, e2 = Split <num_outputs = 2> (c)  ee = Mul (e, e)  y = Sub (e2, ee)""",
    "by pooling": """q = Mul (x, x)  e2 = AveragePool <kernel_shape = [5, 5]> (q)
        e = AveragePool <kernel_shape = [5, 5]> (x)  ee = Mul (e, e)  y = Sub (e2, ee)""",
    "by MatMul": "q = Mul (x, x)  e2 = MatMul (q, mean)  e = MatMul (x, mean)  ee = Mul (e, e)  y = Sub (e2, ee)",
    "a covariance": """t = Transpose <perm = [0, 1, 3, 2]> (x)  g = MatMul (x, t)  e2 = Div (g, count)
        e = ReduceMean (x, last)  f = Transpose <perm = [0, 1, 3, 2]> (e)  ee = MatMul (e, f)  y = Sub (e2, ee)""",
}


@pytest.mark.parametrize("name", VARIANCES)
def test_a_variance_through_a_heavy_op(name):
    filters = {"box": BOX, "row": 5 * BOX[:, :, :1], "col": 5 * BOX[..., :1], "mean": np.full((32, 1), 1 / 32, "f")}
    model = graph("float[1, 1, 32, 32] x", "float[1, 1, ?, ?] y", VARIANCES[name], **filters, count=F(32))
    assert_sound(model, {"x": 0.8 + randn(1, 1, 32, 32, scale=0.05)}, "nearly equal values")


@pytest.mark.parametrize("square", ["r = Relu (h)  q = Mul (r, r)", "s = Sin (h)  p = Pow (s, two)  q = Add (h, p)"])
def test_a_squaring_activation_before_a_norm_is_no_cancellation(square):
    body = f"h = MatMul (x, w)  {square}  down = MatMul (q, v)  mean = ReduceMean (down, last)  y = Sub (down, mean)"
    result = convert(graph("float[4, 32] x", "float[4, 32] y", body))
    assert precisions(result)["down"] == "bfloat16"


CODES = 20 + randn(16, 32)
ENERGY = "q = Mul (x, x)  n = ReduceSum (q, last)"
DISTANCES = {
    "among points": f"""{ENERGY}  t = Transpose (x)  g = MatMul (x, t)  d = Mul (g, two)  r = Transpose (n)
        s = Add (n, r)  y = Sub (s, d)""",
    "in another order": f"""{ENERGY}  t = Transpose (x)  m = Mul (x, minus_two)  g = MatMul (m, t)  a = Add (g, n)
        r = Transpose (n)  y = Add (a, r)""",
    "to a code book": f"{ENERGY}  g = MatMul (x, across)  d = Mul (g, two)  a = Sub (n, d)  y = Add (a, norms)",
    "with the sign in the weights": "n = ReduceSumSquare (x, last)  g = MatMul (x, folded)  y = Sum (n, norms, g)",
    "in a Gemm": f"{ENERGY}  s = Add (n, norms)  y = Gemm <alpha = -2.0, transB = 1> (x, codes, s)",
    "by Einsum and a norm": """l = ReduceL2 (x, last)  n = Pow (l, two)  g = Einsum <equation = "id,jd->ij"> (x, codes)
        d = Mul (two, g)  a = Add (n, norms)  y = Sub (a, d)""",
}


@pytest.mark.parametrize("name", DISTANCES)
def test_a_distance_through_a_heavy_op(name):
    book = {"codes": CODES, "across": CODES.T.copy(), "folded": -2 * CODES.T, "norms": (CODES**2).sum(1)}
    model = graph("float[16, 32] x", "float[16, 16] y", DISTANCES[name], **book, minus_two=F(-2))
    assert_sound(model, {"x": 20 + randn(16, 32, seed=3)}, "nearly equal values")


ANGLES = 2 * np.pi * np.arange(17)[:, None] * np.arange(32) / 32
TRANSFORMS = {"cos": F(np.cos(ANGLES)).T.copy(), "sin": F(np.sin(ANGLES)).T.copy(), "mel": abs(weight(17, 17)) ** 8}
BINS = "re = MatMul (x, cos)  im = MatMul (x, sin)  a = Mul (re, re)  b = Pow (im, two)  p = Add (a, b)"
SPECTRA = {
    "the power": f"{BINS}  e = Add (p, tiny)  y = Log (e)",
    "the magnitude, clipped": f"{BINS}  m = Sqrt (p)  e = Max (m, tiny)  y = Log (e)",
    "through a filter bank": f"{BINS}  m = MatMul (p, mel)  e = Add (m, tiny)  y = Log (e)",
    "an absolute value": "re = MatMul (x, cos)  m = Abs (re)  e = Add (m, tiny)  y = Log (e)",
    "one Conv for both parts": """u = Unsqueeze (x, zero)  t = Transpose <perm = [1, 0, 2]> (u)  c = Conv (t, both)
        r = Reshape (c, pairs)  m = ReduceL2 <keepdims = 0> (r, last)  e = Add (m, tiny)  y = Log (e)""",
}


@pytest.mark.parametrize("name", SPECTRA)
def test_a_transform_whose_power_goes_into_a_logarithm(name):
    both = np.stack([TRANSFORMS["cos"].T, TRANSFORMS["sin"].T], 1).reshape(34, 1, 32)
    model = graph("float[8, 32] x", "float[8, 17] y", SPECTRA[name], **TRANSFORMS, both=both, pairs=[8, 17, 2])
    tone = np.sin(ANGLES[4] + np.arange(8)[:, None]) + randn(8, 32, scale=3e-4)
    assert_sound(model, {"x": F(tone)}, "for the logarithm in Log")


MEANS = np.linspace(60, 130, 32, dtype="f")
STORED_MEANS = {
    "BatchNormalization": "r = Relu (a)  n = BatchNormalization (r, ones, zeros, means, ones)",
    "Sub and Div": "r = Relu (a)  c = Sub (r, means)  n = Div (c, ones)",
    "Mul and Add": "r = Relu (a)  c = Mul (r, ones)  n = Add (c, negated)",
}


def with_stored_mean(body):
    arrays = {"means": MEANS, "negated": -MEANS, "ones": MEANS**0, "zeros": 0 * MEANS}
    return graph("float[8, 32] x", "float[8, 32] y", f"{body}  y = MatMul (n, v)", **arrays)


@pytest.mark.parametrize("name", STORED_MEANS)
def test_a_large_stored_mean(name):
    model = with_stored_mean(f"a = Gemm (x, w, means)  {STORED_MEANS[name]}")
    assert precisions(assert_sound(model, {"x": randn(8, 32)}, "a large mean"))["y"] == "bfloat16"


@pytest.mark.parametrize("layer", ["r = Gemm (x, w, means)", "m = MatMul (x, w)  r = Add (m, means)"])
@pytest.mark.parametrize("name", STORED_MEANS)
def test_a_stored_mean_that_only_undoes_a_bias_is_folded(name, layer):
    model = with_stored_mean(layer + STORED_MEANS[name].removeprefix("r = Relu (a)").replace("ones)", "twos)"))
    model.graph.initializer.extend(parse("() => () {}", twos=2 * MEANS**0).graph.initializer)
    if name != "Mul and Add":
        assert set(precisions(assert_sound(model, {"x": randn(8, 32)}, "folded into")).values()) == {"bfloat16"}
    else:  # twice the bias, less the mean, is still a level
        assert bf16conv.diff(model, convert(model), data={"x": randn(8, 32), "z": randn(4, 32)}).findings == []


def test_a_predicted_length_is_protected_from_the_inputs_on():
    body = """h = MatMul (x, w)  r = Relu (h)  d = MatMul (r, v)  e = Exp (d)  c = Ceil (e)  t = ReduceSum (c)
        n = Cast <to = 7> (t)  f = Reshape (n, last)  g = MatMul (r, w)  k = Reshape (g, last)  y = Tile (k, f)"""
    result = convert(graph("float[4, 32] x", "float[N] y", body))
    assert [precisions(result)[node] for node in "hdg"] == ["float32", "float32", "bfloat16"]
    assert result.plan.nodes["h"].reason.endswith("could change an output's shape, through Ceil at c")


LOOKALIKES = {
    "a power spectrum with no logarithm": "a = MatMul (x, w)  b = MatMul (x, v)  p = Mul (a, a)  q = Mul (b, b)"
    "  c = Add (p, q)",
    "a complex product": "a = MatMul (x, w)  b = MatMul (x, v)  p = Mul (a, a)  q = Mul (b, b)  c = Sub (p, q)",
    "a gated layer, centred": "a = MatMul (x, w)  b = MatMul (x, v)  p = Mul (a, b)  q = MatMul (p, w)  c = Sub (q, a)",
    "the logarithm of a deep layer": "a = MatMul (x, w)  r = Relu (a)  s = Add (r, a)  b = MatMul (s, v)  p = Abs (b)"
    "  q = Add (p, half)  c = Log (q)",
    "a rounding that sizes nothing": "a = MatMul (x, w)  c = Round (a)",
    "a small stored mean": "a = MatMul (x, w)  r = Relu (a)  s = Sub (r, two)  c = Div (s, half)",
    "a residual layer": "a = MatMul (x, w)  s = Add (a, x)  c = Relu (s)",
}


@pytest.mark.parametrize("name", LOOKALIKES)
def test_what_only_looks_like_a_hazard_converts(name):
    result = convert(graph("float[4, 32] x", "float[4, 32] y", f"{LOOKALIKES[name]}  y = MatMul (c, v)"), target=ANY)
    kept = [decision.op for decision in result.plan.nodes.values() if decision.precision == "float32"]
    assert kept in ([], ["Round"])


@pytest.mark.parametrize("format", FORMATS.values())
def test_the_order_of_the_hazards_only_chooses_among_reasons(format):
    """The Sum is both a level, which folding would solve, and a cancellation, which it would not."""
    body = f"{LEVELS['the last value']}  e = Sub (one, y)  t = Log (e)"
    flow = Flow(load(graph("float[8, 32] x", "float[8, 32] y, float[8, 32] t", body)))
    context = Context(flow, find_idioms(flow), format, flow.model.graph.outputs, load_target("onnx"))
    forward, backward = find_hazards(context), find_hazards(context, HAZARDS[::-1])
    assert forward.vertices != backward.vertices
    assert forward.vertices.keys() == backward.vertices.keys()
    assert forward[1:] == backward[1:]
    assert {vertex.node.id for vertex in forward.solved_by_folding} == {"c"}


@pytest.mark.parametrize("other", ["w", "v"], ids=["a shared weight", "its own weight"])
def test_a_scale_before_a_large_mean_is_not_folded_alone(other):
    """Also not in a second conversion, to which a small shared weight that got a 16-bit twin is shared no more."""
    text = f"""(float[4, 16] x) => (float[4, 16] y) {{
        a = MatMul (x, w)  m = Mul (a, two)  c = Sub (m, means)  y = MatMul (c, {other}) }}"""
    model = parse(text, w=weight(16, 16), v=weight(16, 16, seed=1), two=F(2), means=MEANS[:16])
    assert convert(model).plan.nodes["c"].reason_code == "stored_mean"
