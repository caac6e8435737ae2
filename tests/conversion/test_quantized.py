"""Models with quantized weights or activations."""

import ml_dtypes
import numpy as np
import pytest
from helpers import convert, ops, parse, plain_run, precisions, randn, rel_l2, stored_types, weight

import bf16conv

RNG = np.random.default_rng(0)


def int4(*shape):
    return RNG.integers(-8, 8, shape).astype(ml_dtypes.int4)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_a_table_of_int4_rows_is_converted_and_run(dtype):
    text = """(int64[5] ids) => (float[5, 64] y) {
        x = com.microsoft.GatherBlockQuantized <block_size = 32> (table, ids, scales)  y = MatMul (x, w) }"""
    model = parse(text, 21, table=int4(33, 64), scales=randn(33, 2), w=weight(64, 64))
    result, feed = convert(model, dtype=dtype), {"ids": np.array([0, 32, 7, 7, 1])}
    assert (precisions(result)["x"], stored_types(result.model)["scales"]) == (dtype, dtype)
    np.testing.assert_allclose(bf16conv.run(model, feed)["y"], plain_run(model, feed)["y"], atol=1e-5)
    assert 0 < rel_l2(plain_run(model, feed)["y"], bf16conv.run(result, feed)["y"]) < 0.01


def int4_layer(opset=21, attributes="", scales=None):
    scales = np.abs(randn(2, 64)) / 50 + 0.01 if scales is None else scales
    text = f"""(float[4, 64] x) => (float[4, 64] y) {{
        w = DequantizeLinear <axis = 0, block_size = {64 // len(scales)}{attributes}> (q, scales)
        t = Transpose (w)  y = MatMul (x, t) }}"""
    return parse(text, opset, q=int4(64, 64), scales=scales)


def int8_layers(step=0.03, end="y = Relu (s)"):
    text = f"""(float[4, 32] x) => (float[4, 32] y) {{
        q = QuantizeLinear (x, step, zero)  d = DequantizeLinear (q, step, zero)  w = DequantizeLinear (stored, scale)
        m = MatMul (d, w)  s = Mul (m, m)  {end} }}"""
    stored = RNG.integers(-127, 127, (32, 32), np.int8)
    return parse(text, 13, step=np.float32(step), zero=np.int8(0), stored=stored, scale=np.float32(0.002))


@pytest.mark.parametrize("target", ["onnx", "tensorrt", "ort-cuda"])
@pytest.mark.parametrize(("opset", "attributes"), [(21, ""), (23, ""), (23, ", output_dtype = 1")])
def test_quantized_weights_are_expanded_in_16_bits_with_no_cast_before_their_product(opset, attributes, target):
    model, feed = int4_layer(opset, attributes), {"x": randn(4, 64)}
    result = convert(model, dtype="float16", target=target)
    assert set(precisions(result).values()) == {"float16"} and ops(result.model)["Cast"] == 2
    assert stored_types(result.model) == {"q": "int4", "scales": "float16"}
    for actual in (plain_run(result.model, feed), bf16conv.run(result, feed)):
        assert 0 < rel_l2(plain_run(model, feed)["y"], actual["y"]) < 0.005


def test_with_no_target_a_runtime_that_lacks_the_dequantizer_does_not_hold_back_the_work():
    assert set(precisions(convert(int4_layer())).values()) == {"bfloat16"}


@pytest.mark.parametrize(
    "options",
    [{"keep_fp32": "y"}, {"keep_fp32": "w"}, {"target": "ort-cuda"}, {"target": "ort-cpu"}, {"preset": "weights"}],
)
def test_a_dequantizer_and_its_product_stay_float32_together(options):
    result = convert(int4_layer(scales=np.abs(randn(32, 64))), **options)  # enough scales to count as a weight
    assert set(precisions(result).values()) == {"float32"} and not ops(result.model)["Cast"]


@pytest.mark.parametrize(
    ("target", "precision"), [("tensorrt", "float16"), ("ort-cuda", "float32"), ("onnx", "float32")]
)
def test_quantized_activations_are_narrowed_only_where_the_target_still_fuses_them(target, precision):
    result = convert(model := int8_layers(), dtype="float16", target=target)
    assert {precisions(result)[name] for name in "qdwms"} == {precision}
    assert result.plan.opset == (19 if precision == "float16" else 13)
    assert bf16conv.diff(model, result, tolerance=0.01).passed


@pytest.mark.parametrize(
    ("model", "node"),
    [
        (int8_layers(step=2e-6), "m"),
        (int8_layers(end="c = Cast <to = 1> (q)  y = Add (s, c)"), "m"),
        (int4_layer(scales=np.float32([[1e-8] + [0.1] * 63] * 2)), "y"),
    ],
    ids=["a tiny step", "another reader of the integers", "a scale that would be zero"],
)
def test_a_scale_that_must_not_be_rounded_keeps_its_group(model, node):
    assert convert(model, dtype="float16", target="tensorrt").plan.nodes[node].reason_code == "quantized"


def packed_product(x, zeros):
    bits, rows = 4, x.shape[1] // 32
    call = f"com.microsoft.MatMulNBits <K = {x.shape[1]}, N = 64, bits = {bits}, block_size = 32>"
    text = f"(float{list(x.shape)} x) => (float[?, 64] y) {{ y = {call} (x, packed, scales{', zeros' * zeros}) }}"
    packed = RNG.integers(0, 256, (64, rows, 16), np.uint8) if x.min() < 0 else np.full((64, rows, 16), 0x99, np.uint8)
    stored = {"zeros": np.full((64, rows // 2), 0x77, np.uint8)} if zeros else {}
    return parse(text, packed=packed, scales=np.ones(64 * rows, np.float32), **stored)


@pytest.mark.parametrize("zeros", [False, True])
@pytest.mark.parametrize("x", [randn(32, 2048), np.full((32, 4096), 1.375, np.float32)], ids=["noise", "like terms"])
def test_matmulnbits_adds_in_float16_on_webgpu(x, zeros, webgpu):
    result = convert(model := packed_product(x, zeros), target="ort-webgpu")
    emulated, real = (bf16conv.diff(model, result, data={"x": x}, engine=e).outputs[0].rel_l2 for e in (None, webgpu))
    assert real > 0.001 and 0.5 < emulated / real < 2


def test_mending_counts_the_work_that_a_quantizer_takes_along():
    layer = (
        "q{0} = QuantizeLinear (x{0}, step, zero)  d{0} = DequantizeLinear (q{0}, step, zero)  x{1} = MatMul (d{0}, w)"
    )
    text = f"(float[64, 64] x0) => (float[64, 64] x4) {{ {' '.join(layer.format(i, i + 1) for i in range(4))} }}"
    model = parse(text, 19, step=np.float32(0.1), zero=np.int8(0), w=weight(64, 64))
    found = bf16conv.convert(model, target="tensorrt", dtype="bfloat16", data={"x0": randn(64, 64)}).report.to_dict()
    assert "mending_in_vain" in [each["code"] for each in found["diagnostics"]]
    assert found["conversion"]["narrow_share"] == 1
