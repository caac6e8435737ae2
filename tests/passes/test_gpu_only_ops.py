"""ONNX Runtime's ops that its CPU cannot run, against their formulas, and the share of the work around unknown ops."""

import math

import numpy as np
import pytest
from helpers import ENGINES, convert, parse, plain_run, precisions, randn, rel_l2, sigmoid, stored_types, weight

import bf16conv

X, S, G, B = randn(2, 3, 5, 8), randn(2, 3, 5, 8, seed=1), randn(8), randn(8, seed=1)
W, F, ROW = weight(8, 8), randn(6, 2, 3, 8), randn(2, 8)


def gelu(x):
    return x * (1 + np.vectorize(math.erf)(x / 2**0.5)) / 2


def silu(x):
    return x * sigmoid(x)


def group_norm(x):
    """Of two groups, with the channels last."""
    parts = x.reshape(2, 15, 2, 4)
    normal = (parts - parts.mean((1, 3), keepdims=True)) / np.sqrt(parts.var((1, 3), keepdims=True) + 1e-5)
    return normal.reshape(x.shape) * G + B


def channels_first(node):
    return f"t = Transpose <perm = [0, 3, 1, 2]> (x)  n = {node}  y = Transpose <perm = [0, 2, 3, 1]> (n)"


WINDOWS = np.lib.stride_tricks.sliding_window_view(X, (2, 3), (1, 2))
SKIP = "com.microsoft.SkipGroupNorm <groups = 2, activation = 0"
FORMULAS = {
    "y = com.microsoft.BiasAdd (x, b, s)": X + B + S,
    "y = com.microsoft.BiasSplitGelu (x, b)": (X + B)[..., :4] * gelu((X + B)[..., 4:]),
    "y = com.microsoft.GemmFastGelu (x, w, b)": gelu(X @ W + B),
    "y = com.microsoft.NhwcConv <strides = [1, 2]> (x, f)": np.einsum("nhwcij,oijc->nhwo", WINDOWS[:, :, ::2], F),
    "y = com.microsoft.GroupNorm <groups = 2, activation = 0> (x, g, b)": group_norm(X),
    "y = com.microsoft.GroupNorm <groups = 2, activation = 1> (x, g, b)": silu(group_norm(X)),
    channels_first("com.microsoft.GroupNorm <groups = 2, activation = 0, channels_last = 0> (t, g, b)"): group_norm(X),
    f"n, t = {SKIP}> (x, g, b, s, g)  y = Add (n, t)": group_norm(X + S + G) + X + S + G,
    f"y = {SKIP}> (x, g, b, row)": group_norm(X + ROW[:, None, None]),
    channels_first(f"{SKIP}, channels_last = 0> (t, g, b, row, g)"): group_norm(X + ROW[:, None, None] + G),
}


@pytest.mark.parametrize("body", FORMULAS)
def test_a_definition_follows_its_formula_in_the_emulator_and_in_a_file_for_the_cpu(body):
    model = parse(f"(float[2, 3, 5, 8] x) => (float[?, ?, ?, ?] y) {{ {body} }}", s=S, g=G, b=B, w=W, f=F, row=ROW)
    assert rel_l2(FORMULAS[body], bf16conv.run(model, {"x": X})["y"]) < 3e-4
    assert rel_l2(FORMULAS[body], plain_run(convert(model, target="ort-cpu").model, {"x": X})["y"]) < 3e-4


def test_an_optimized_unet_is_converted_whole_and_checked():
    text = """(float[1, 8, 8, 32] x) => (float[1, 8, 8, 32] y) {
        a = com.microsoft.NhwcConv (x, f)  n = com.microsoft.GroupNorm <groups = 4, activation = 1> (a, g, g)
        y = com.microsoft.NhwcConv (n, f) }"""
    model = parse(text, f=weight(32, 1, 1, 32), g=randn(32))
    result = convert(model, dtype="float16", target="ort-cuda")
    assert set(precisions(result).values()) == {"float16"}
    assert stored_types(result.model) == {"f": "float16", "g": "float"}
    assert 1e-4 < bf16conv.diff(model, result).outputs[0].rel_l2 < 2e-3


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("causal", [0, 1])
def test_attention_with_packed_operands_equals_the_plain_form(causal, engine):
    def attention(inputs):
        names = ", ".join(inputs)
        typed = ", ".join(f"float{list(x.shape)} {name}" for name, x in inputs.items())
        call = f"com.microsoft.MultiHeadAttention <num_heads = 2, unidirectional = {causal}> ({names})"
        return parse(f"({typed}) => (float[2, 5, 8] y) {{ y = {call} }}")

    qkv = randn(2, 5, 2, 3, 4)
    plain = {name: qkv[:, :, :, i].reshape(2, 5, 8) for i, name in enumerate("qkv")}
    for feed in ({"qkv": qkv}, {"q": plain["q"], "kv": qkv[:, :, :, 1:]}):
        actual = bf16conv.run(attention(feed), feed, engine=engine)["y"]
        assert rel_l2(plain_run(attention(plain), plain)["y"], actual) < 1e-5


def test_the_ops_of_a_linear_attention_layer_are_converted_and_checked():
    text = """(float[1, 6, 32] x) => (float[1, 6, 32] y) {
        a = MatMul (x, w)  t = Transpose <perm = [0, 2, 1]> (a)  heads = MatMul (x, narrow)
        c, tail = com.microsoft.CausalConvWithState <activation = "silu"> (t, taps)
        q = Transpose <perm = [0, 2, 1]> (c)
        decay, beta = com.microsoft.LinearAttentionGate (heads, bias, rate, heads)
        o, state = com.microsoft.LinearAttention <q_num_heads = 2, kv_num_heads = 2> (q, q, a, "", decay, beta)
        n = com.microsoft.GatedRMSNorm (o, g, a)  y = MatMul (n, w) }"""
    small = {"bias": randn(2), "rate": -np.ones(2, "f4"), "g": randn(16), "taps": randn(32, 1, 3, scale=0.2)}
    model = parse(text, w=weight(32, 32), narrow=weight(32, 2), **small)
    result = convert(model, dtype="float16", target="ort-cuda")
    assert {precisions(result)[name] for name in ("c", "decay", "n", "y")} == {"float16"}
    assert bf16conv.diff(model, result, tolerance=0.01).passed


@pytest.mark.parametrize("op", ["custom.Mixer", "com.microsoft.FusedMatMulActivation"])
@pytest.mark.parametrize(("rows", "share"), [(32, 1), (512, None)])
def test_a_share_that_leaves_out_most_of_the_weights_is_not_given(op, rows, share):
    text = f"(float[4, 64] x) => (float[4, 64] y) {{ a = MatMul (x, w)  y = {op} (a, big) }}"
    result = bf16conv.convert(parse(text, w=weight(64, 64), big=weight(rows, 64)), no_verify=True)
    found = result.report.to_dict()["conversion"]
    assert (found["narrow_share"], found["uncounted"]) == (share, [op.rpartition(".")[2]])


def test_an_integer_op_may_give_floats():
    text = """(uint8[4, 32] q) => (float[4, 32] y) {
        a = com.microsoft.QGemm (q, step, zero, bytes, step, zero)  b = Add (a, step)  y = MatMul (b, w) }"""
    model = parse(text, step=np.float32(0.1), zero=np.uint8(0), bytes=np.eye(32, dtype="u1"), w=weight(32, 32))
    assert bf16conv.diff(model, convert(model, checker=False), tolerance=0.01).passed
