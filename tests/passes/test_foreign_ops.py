"""ONNX Runtime's contrib ops and TensorFlow's ops: converted, executed and expanded."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from helpers import (
    ANY,
    ENGINES,
    assert_close,
    convert,
    ops,
    parse,
    plain_run,
    precisions,
    randn,
    rel_l2,
    stored_types,
    weight,
)

import bf16conv
from bf16conv.config.rule_files import built_in, read_rules

TF = "ai.onnx.converters.tensorflow"
FEED = {"x": randn(2, 4, 32)}
CONSTANTS = {"w": weight(32, 32), "g": randn(32) + 2, "b": randn(32, seed=1), "c": randn(32, seed=2)}
FUSED = [
    "y = com.microsoft.SkipLayerNormalization (a, x, g)",
    "y = com.microsoft.SkipLayerNormalization <epsilon = 0.1> (a, x, g, b, c)",
    'n, "", "", s = com.microsoft.SkipLayerNormalization (a, x, g, "", c)  y = Add (n, s)',
    "y = com.microsoft.SkipSimplifiedLayerNormalization (a, x, g)",
    'n, "", "", s = com.microsoft.SkipSimplifiedLayerNormalization (a, x, g, c)  y = Add (n, s)',
    "y = SimplifiedLayerNormalization <epsilon = 0.01> (a, g)",
    "y = SimplifiedLayerNormalization <axis = 2> (a, g)",
    "y = com.microsoft.Gelu (a)",
    "y = com.microsoft.BiasGelu (a, b)",
    "y = com.microsoft.FastGelu (a)",
    "y = com.microsoft.FastGelu (a, b)",
    "y = com.microsoft.QuickGelu <alpha = 1.5> (a)",
]


def after_a_matmul(body, **constants):
    text = f"(float[2, 4, 32] x) => (float[2, 4, 32] y) {{ a = MatMul (x, w)\n {body} }}"
    return parse(text, **CONSTANTS, **constants)


@pytest.fixture
def plain_target(tmp_path):
    """A runtime with every standard op in float32, and nothing else."""
    kernels = {schema.name: [{}] for schema in onnx.defs.get_all_schemas() if not schema.domain}
    table = {"version": 1, "name": "plain", "source": "a test", "max_opset": 21, "kernels": kernels}
    (path := tmp_path / "plain.json").write_text(json.dumps(table))
    return path


@pytest.mark.parametrize("body", FUSED)
def test_fused_ops_convert_and_run(body):
    result = convert(model := after_a_matmul(body), checker=False, target=ANY)
    assert set(precisions(result).values()) == {"bfloat16"}
    assert_close(model, result, FEED)


@pytest.mark.parametrize("body", FUSED)
def test_an_expansion_matches_its_op(body, plain_target):
    result = convert(model := after_a_matmul(body), target=plain_target)
    assert [entry.domain for entry in result.model.opset_import] == [""]
    np.testing.assert_allclose(plain_run(result.model, FEED)["y"], plain_run(model, FEED)["y"], atol=1e-5)


@pytest.mark.parametrize("engine", ENGINES)
def test_the_statistics_of_a_skip_norm_stay_float32(engine):
    text = """(float[2, 4, 32] x) => (float[2, 4, 32] y, float[2, 4, 1] mean, float[2, 4, 1] inverse) {
        a = MatMul (x, w)  y, mean, inverse = com.microsoft.SkipLayerNormalization (a, x, g, b) }"""
    result = convert(parse(text, **CONSTANTS))
    assert ops(result.model)["Cast"] == 2
    actual, total = bf16conv.run(result, FEED, engine=engine), FEED["x"] @ CONSTANTS["w"] + FEED["x"]
    assert rel_l2(total.mean(-1, keepdims=True), actual["mean"]) < 0.01
    assert rel_l2(1 / total.std(-1, keepdims=True), actual["inverse"]) < 0.01


@pytest.mark.parametrize("engine", ENGINES)
def test_skip_layer_norm_agrees_with_the_real_bfloat16_kernel(engine):
    text = """(float[8, 64, 384] x, float[8, 64, 384] s) => (float[8, 64, 384] y) {
        y = com.microsoft.SkipLayerNormalization (x, s, g, b, c) }"""
    model = convert(parse(text, g=randn(384) + 1, b=randn(384, seed=1), c=randn(384, seed=2))).model
    assert set(stored_types(model).values()) == {"bfloat16"}
    feed = {"x": randn(8, 64, 384), "s": randn(8, 64, 384, seed=1)}
    real, emulated = plain_run(model, feed)["y"], bf16conv.run(model, feed, engine=engine)["y"]
    assert np.mean(real == emulated) >= 0.999
    assert (np.abs(real - emulated) <= np.maximum(np.spacing(np.abs(real)) * 2**16, 1e-5)).all()


RUNTIME_ONLY = [
    "y = com.microsoft.Attention <num_heads = 2> (a, qkv, bias)",
    "y = com.microsoft.MultiHeadAttention <num_heads = 2> (a, a, x)",
    """y, k, v = com.microsoft.GroupQueryAttention <num_heads = 2, kv_num_heads = 2> (a, a, x, "", "", last, total)""",
    "y = com.microsoft.RotaryEmbedding (a, positions, cos, sin)",
    "y = com.microsoft.FusedMatMul <transB = 1, alpha = 0.5> (a, w)",
    "e, m = com.microsoft.EmbedLayerNormalization (ids, ids, w, w, w, g, b)  y = Add (a, e)",
]


@pytest.mark.parametrize("body", RUNTIME_ONLY)
def test_attention_ops_convert_and_run_on_onnxruntime(body):
    model = after_a_matmul(
        body,
        qkv=weight(32, 96),
        bias=randn(96),
        last=np.int32([3, 3]),
        total=np.int32(4),
        positions=np.arange(8).reshape(2, 4),
        cos=np.cos(randn(8, 8)),
        sin=np.sin(randn(8, 8)),
        ids=np.arange(8, dtype=np.int32).reshape(2, 4),
    )
    result = convert(model, target=ANY)
    assert precisions(result)["y"] == "bfloat16"
    assert_close(model, result, FEED, engines=["onnxruntime"])


def test_the_declared_types_are_those_of_onnxruntimes_schemas(tmp_path):
    root = Path(__file__).parents[2]
    subprocess.run([sys.executable, root / "scripts" / "ort_ops.py", tmp_path / "ops.toml"], check=True)
    installed, ours = read_rules([tmp_path / "ops.toml"]).ops, {op.kind: op for op in built_in("ops").ops}
    if f"ONNX Runtime {onnxruntime.__version__}." in (root / "rules" / "ops.toml").read_text():
        assert {op.kind: op for op in installed} == ours
    assert len([op for op in installed if op.kind in ours]) > 80


@pytest.mark.parametrize("counted", [False, True])
@pytest.mark.parametrize(("reduction", "power"), [("SqrtN", 0.5), ("Mean", 1), ("Sum", 0)])
def test_sparse_segments(reduction, power, counted, plain_target):
    table, sizes = weight(64, 32), [3, 0, 301, 1, *[0, 0] * counted]
    segments = np.repeat(np.arange(len(sizes)), sizes)
    feed = {"ids": np.arange(len(segments), dtype=np.int32) * 7 % 64, "segments": segments}
    expected = np.stack([table[feed["ids"][segments == i]].sum(0) / max(n, 1) ** power for i, n in enumerate(sizes)])
    call = "WithNumSegments (table, ids, segments, count)" if counted else " (table, ids, segments)"
    text = f"(int32[N] ids, int64[N] segments) => (float[?, 32] y) {{ y = {TF}.SparseSegment{reduction}{call} }}"
    model = parse(text, table=table, count=np.int32(6))
    result = convert(model)
    assert stored_types(result.model)["table"] == "bfloat16"
    for converted in (result, convert(model, target="tensorrt")):
        for engine in ENGINES:
            actual = bf16conv.run(converted, feed, engine=engine)["y"]
            assert rel_l2(expected, actual) < 0.01
            assert not actual[1].any()
    expanded = convert(model, target=plain_target).model
    np.testing.assert_allclose(plain_run(expanded, feed)["y"], expected, atol=1e-5)


def test_tensorflows_square_and_sum_expand(plain_target):
    text = f"(float[2, 4, 32] x) => (float[2, 32] y) {{ s = {TF}.Square (x)  y = {TF}.Sum (s, axis) }}"
    expanded = convert(parse(text, axis=np.int32(1)), target=plain_target).model
    np.testing.assert_allclose(plain_run(expanded, FEED)["y"], (FEED["x"] ** 2).sum(1), atol=1e-5)
