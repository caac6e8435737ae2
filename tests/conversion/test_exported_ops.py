"""Ops with a body of their own, a kernel for only some attributes, a plugin, or a mask with a meaning."""

import numpy as np
import onnx
import pytest
from helpers import (
    ANY,
    between_matmuls,
    convert,
    parse,
    plain_run,
    precisions,
    randn,
    rel_l2,
    rounded,
    stored_types,
    weight,
)

import bf16conv

LOWEST = np.finfo(np.float32).min


def search(op="BeamSearch", attention=""):
    step = parse(
        f"""(int32[B, S] input_ids, int32[B, S] position_ids, int32[B, T] attention_mask, float[2, B, 2, P, 16] past_0)
        => (float[B, S, 64] logits, float[2, B, 2, T, 16] present_0) {{
        e = Gather (words, input_ids)  p = Gather (words, position_ids)  x = Add (e, p)
        [attend] a, present_0 = com.microsoft.Attention <num_heads = 2, unidirectional = 1{attention}>
            (x, qkv, bias, attention_mask, past_0)
        r = Add (x, a)  [head] logits = MatMul (r, head) }}""",
        words=rounded(randn(64, 32)),
        qkv=rounded(weight(32, 96)),
        bias=rounded(randn(96, scale=0.1)),
    )
    beams, scores = (", one, two, one, penalty, penalty", ", scores") if op == "BeamSearch" else ("", "")
    text = f"""(int32[1, 4] input_ids, int32[1] max_length) => (int32[] logits{", float[] scores" * bool(scores)}) {{
        logits{scores} = com.microsoft.{op} <eos_token_id = 1, pad_token_id = 0> (input_ids, max_length{beams}) }}"""
    model = parse(text, head=rounded(weight(32, 64)), one=np.int32([1]), two=np.int32([2]), penalty=np.float32([1]))
    attributes = {"decoder": step.graph} | ({"top_p": 0.9} if op == "Sampling" else {})
    model.graph.node[0].attribute.extend(onnx.helper.make_attribute(*entry) for entry in attributes.items())
    return model, {"input_ids": np.int32([[5, 9, 33, 2]]), "max_length": np.int32([8])}


def body_names(model):
    (body,) = (a.g for node in model.graph.node for a in node.attribute if a.HasField("g"))
    return [(info.name, info.type.tensor_type.elem_type) for info in (*body.input, *body.output)]


@pytest.mark.parametrize("op", ["BeamSearch", "GreedySearch", "Sampling"])
def test_the_body_of_a_search_is_converted_and_still_runs(op):
    model, feed = search(op)
    result = convert(model, checker=False, dtype="float16")
    assert body_names(result.model) == body_names(model)
    assert any(op in text for text in result.notes)
    assert {stored_types(result.model)[name] for name in ("words", "qkv", "head")} == {"float16"}
    for actual in (plain_run(result.model, feed, optimised=True), bf16conv.run(result, feed)):
        np.testing.assert_array_equal(actual["logits"], plain_run(model, feed)["logits"])


def test_the_check_rounds_every_result_in_the_body_of_a_search():
    model, feed = search()
    actual = bf16conv.run(convert(model, checker=False, target=ANY), feed)["scores"]
    assert 1e-5 < rel_l2(plain_run(model, feed)["scores"], actual) < 0.02  # its weights lose nothing


def test_a_cache_that_a_search_updates_in_place_gets_no_cast():
    model, _ = search(attention=", past_present_share_buffer = 1")
    nodes = convert(model, checker=False, dtype="float16").plan.nodes
    assert (nodes["attend"].reason_code, nodes["head"].precision) == ("shared_cache", "float16")


def test_the_body_of_an_unknown_op_keeps_its_names():
    body = "b (float[4, 32] a) => (float[4, 32] x) { x = Neg (a) }"
    model = between_matmuls(f"b = custom.Repeat <body = {body}> (a)")
    assert body_names(convert(model, checker=False).model) == body_names(model)


@pytest.mark.parametrize("reduction", ["none", "add", "mul", "max", "min"])
@pytest.mark.parametrize(("op", "at"), [("ScatterND", [[0], [2], [1], [3]]), ("ScatterElements", [[0] * 32] * 4)])
def test_a_scatter_runs_with_every_reduction(op, at, reduction):
    model = between_matmuls(f'[it] b = {op} <reduction = "{reduction}"> (a, at, a)', 18, at=np.int64(at))
    result, feed = convert(model, dtype="float16"), {"x": randn(4, 32)}
    assert rel_l2(plain_run(model, feed)["y"], plain_run(result.model, feed, optimised=True)["y"]) < 0.01
    runs_narrow = reduction == "none" or (op == "ScatterElements" and reduction in {"max", "min"})
    assert precisions(result)["it"] == ("float16" if runs_narrow else "float32")
    on_cuda = precisions(convert(model, target="ort-cuda"))["it"]
    assert on_cuda == ("bfloat16" if reduction == "none" else "float32")


@pytest.mark.parametrize(
    ("body", "plugins", "stop"),
    [
        ("b = custom.Mixer_TRT (a)", ["Mixer_TRT"], None),
        ('b = custom.Mixer <plugin_version = "1"> (a)', ["Mixer"], None),
        ('b = ScatterElements <reduction = "add"> (a, at, a)', ["ScatterElements with a reduction"], None),
        ("b = ScatterElements (a, at, a)", [], None),
        ("b = custom.Mixer (a)", [], "Mixer"),
    ],
)
def test_a_plugin_does_not_rule_out_tensorrt(body, plugins, stop):
    result = bf16conv.convert(between_matmuls(body, at=np.zeros((4, 32), np.int64)), no_verify=True)
    fits = {fit["name"]: fit for fit in result.report.to_dict()["conversion"]["runtimes"]}
    assert (fits["tensorrt"]["plugins"], fits["tensorrt"]["stopped_by"]) == (plugins, stop)
    assert not fits["ort-cuda"]["plugins"] and ("custom" in body) == bool(fits["ort-cuda"]["stopped_by"])


KEEP = np.float32([[[[0, 0, 1, 1, 1, 1]] * 6]])
MASKS = {
    "an input": ("m = Identity (given)", (1 - KEEP) * LOWEST),
    "infinite": ("m = Identity (given)", np.where(KEEP, 0, -np.inf).astype(np.float32)),
    "multiplied": ("i = Sub (one, given)  m = Mul (i, lowest)", KEEP),
    "chosen": ("k = Cast <to = 9> (given)  m = Where (k, zero, lowest)", KEEP),
    "stored": ("m = Identity (stored)", KEEP),
}


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("name", MASKS)
def test_a_wholly_masked_row_of_an_attention_keeps_its_result(name, dtype):
    body, given = MASKS[name]
    text = f"""(float[1, 6, 32] x, float[1, 1, 6, 6] given) => (float[1, 6, 32] y) {{ {body}  q = MatMul (x, w)
        y = Attention <q_num_heads = 2, kv_num_heads = 2, is_causal = 1> (q, q, q, m) }}"""
    numbers = {"one": np.float32(1), "zero": np.float32(0), "lowest": LOWEST, "stored": (1 - KEEP) * LOWEST}
    model, feed = parse(text, 23, w=weight(32, 32), **numbers), {"x": randn(1, 6, 32), "given": given}
    result, expected = convert(model, dtype=dtype), plain_run(model, feed)["y"]
    assert precisions(result)["y"] == dtype
    assert rel_l2(expected, bf16conv.run(result, feed)["y"]) < 0.01
    if dtype == "float16":  # the CPU has a kernel of its own for that
        assert rel_l2(expected, plain_run(result.model, feed, optimised=True)["y"]) < 0.01
