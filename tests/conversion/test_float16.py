"""float16 as a result and as a source: nothing overflows in silence."""

import json

import numpy as np
import onnx
import pytest
from helpers import (
    ENGINES,
    assert_close,
    cli,
    convert,
    interface,
    mlp,
    parse,
    plain_run,
    precisions,
    randn,
    rel_l2,
    saved,
    stored_types,
    weight,
)

import bf16conv

X = {"x": randn(4, 32)}
W = weight(32, 32)
F = np.float32


def half(model, **options):
    return convert(model, dtype="float16", **options)


def after_a_matmul(body, **constants):
    return parse(
        f"(float[4, 32] x) => (float[4, 32] y) {{ a = MatMul (x, w) {body} y = MatMul (b, w) }}", w=W, **constants
    )


def overflowing():
    """The middle product reaches about 200,000, and a norm brings it back."""
    text = """(float[4, 32] x) => (float[4, 32] y) {
        [first] a = MatMul (x, w)  [large] h = MatMul (a, big)  [norm] n = LayerNormalization (h, g)
        [last] y = MatMul (n, v) }"""
    return parse(text, w=W, big=weight(32, 32, seed=1) * 60_000, g=np.ones(32, F), v=weight(32, 32, seed=2))


@np.errstate(over="ignore")
def all_in_float16(model):
    """As a simple converter does it, inputs and outputs too."""
    out = onnx.ModelProto.FromString(model.SerializeToString())
    for tensor in out.graph.initializer:
        if tensor.data_type == onnx.TensorProto.FLOAT:
            tensor.CopyFrom(onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(tensor).astype("f2"), tensor.name))
    for info in (*out.graph.input, *out.graph.output):
        info.type.tensor_type.elem_type = onnx.TensorProto.FLOAT16
    return out


def test_the_result_is_float16_at_the_opset_that_it_had():
    text = "(float[1, 4, 8, 8] x) => (float[1, 16, 5, 5] y) { c = Conv (x, w) y = Relu (c) }"
    model = parse(text, opset=11, w=weight(16, 4, 4, 4))
    result = half(model)
    assert (result.plan.opset, stored_types(result.model)) == (11, {"w": "float16"})
    assert set(precisions(result).values()) == {"float16"}
    assert_close(model, result, {"x": randn(1, 4, 8, 8)}, tolerance=0.001)


def test_the_command_names_the_type_everywhere(tmp_path):
    done = cli("convert", saved(mlp(), tmp_path / "m.onnx"), "--dtype", "float16", "--json", tmp_path / "r.json")
    report = json.loads((tmp_path / "r.json").read_text())
    assert done.exit_code == 0 and "bfloat16" not in done.stdout and (tmp_path / "m.fp16.onnx").exists()
    assert report["dtype"] == "float16"
    assert report["conversion"]["narrow_share"] == report["conversion"]["narrow_share"] == 1
    assert "float16: multiplies matrices" in cli("explain", tmp_path / "m.onnx", "--dtype", "float16").stdout


def test_the_neutral_names_do_what_the_old_ones_do():
    old = bf16conv.convert(mlp(), dtype="float16", force_narrow="relu", narrow_all_io=True)
    assert bf16conv.convert(mlp(), dtype="float16", force_narrow="relu", narrow_all_io=True).model == old.model
    assert old.model.graph.input[0].type.tensor_type.elem_type == onnx.TensorProto.FLOAT16


RANGE_HAZARDS = {
    "a large constant": (after_a_matmul("[it] c = Mul (a, k) b = Div (c, k)", k=F(1e6)), "too large for float16"),
    "a vanishing factor": (
        after_a_matmul("[it] c = Mul (a, k) b = Div (c, k)", k=F(1e-9)),
        "a constant that is too small for float16",
    ),
    "an epsilon": (
        after_a_matmul("r = Relu (a) [it] e = Add (r, k) b = Div (r, e)", k=F(1e-12)),
        "a constant that is too small for float16",
    ),
    "a sum of squares": (
        after_a_matmul(
            "c = Mul (a, k) q = Mul (c, c) [it] s = ReduceSum (q, last) r = Sqrt (s) b = Div (c, r)", k=F(90), last=[-1]
        ),
        "a sum of squares",
    ),
    "an exponential": (
        after_a_matmul("c = Mul (a, k) [it] e = Exp (c) s = ReduceSum (e, last) b = Div (e, s)", k=F(9), last=[-1]),
        "an exponential, which could overflow float16",
    ),
}


@pytest.mark.parametrize(("model", "reason"), RANGE_HAZARDS.values(), ids=RANGE_HAZARDS)
def test_what_leaves_the_range_stays_float32(model, reason):
    result = half(model)
    assert result.plan.nodes["it"].precision == "float32" and reason in result.plan.nodes["it"].reason
    assert [d.precision for d in result.plan.nodes.values() if d.op == "MatMul"] == ["float16"] * 2
    assert_close(model, result, X, tolerance=0.01)
    assert not bf16conv.diff(model, all_in_float16(model), data=X).passed


def test_a_mask_is_saturated_and_the_attention_stays_float16():
    text = """(float[4, 32] x, float[4, 32] keep) => (float[4, 32] y) {
        a = MatMul (x, w)  hide = Sub (one, keep)  mask = Mul (hide, lowest)  [add] s = Add (a, mask)
        [softmax] p = Softmax (s)  y = MatMul (p, w) }"""
    model = parse(text, w=W, one=F(1), lowest=np.finfo(F).min)
    result = half(model)
    assert precisions(result)["add"] == precisions(result)["softmax"] == "float16"
    assert_close(model, result, X | {"keep": F(randn(4, 32, seed=1) > 0)}, tolerance=0.002)


def test_with_data_a_weight_is_scaled_and_its_product_stays_float16():
    model = overflowing()
    assert "No ranges were measured" in " ".join(bf16conv.convert(model, dtype="float16", no_verify=True).notes)
    result = bf16conv.convert(model, dtype="float16", data=X)
    onnx.checker.check_model(result.model, full_check=True)
    assert [precisions(result)[node] for node in ("first", "large", "norm", "last")] == [
        *("float16", "float16", "float32", "float16")
    ]
    assert_close(model, result, X, tolerance=0.002)
    report = bf16conv.diff(model, result, data=X, layers=True)
    largest = report.to_dict()["conversion"]["ranges"][0]
    assert (largest["node"], largest["remedy"]) == ("large", "weights scaled by 2^-8")
    assert max(layer.rel_l2 for layer in report.layers) < 0.002


def test_a_shared_weight_is_not_scaled_so_its_product_stays_float32():
    model = overflowing()
    model.graph.node[3].input[1] = "big"
    result = bf16conv.convert(model, dtype="float16", data=X)
    assert [precisions(result)[node] for node in ("first", "large", "last")] == ["float16", "float32", "float32"]
    assert_close(model, result, X, tolerance=0.002)


def embedding(special, table=1000):
    """One token's row is 3,000 times as large as the others, and the middle product then passes 65,504."""
    rows = randn(table, 32)
    rows[special] *= 3000
    text = """(int64[1, T] ids) => (float[1, T, 32] y) {
        e = Gather (rows, ids)  [large] h = MatMul (e, big)  n = LayerNormalization (h, g)  y = MatMul (n, v) }"""
    return parse(text, rows=rows, big=30 * W, g=np.ones(32, F), v=weight(32, 32, seed=2))


@pytest.mark.parametrize("special", [1, 50, 999, 960])
@pytest.mark.parametrize("length", [9, 300])
def test_the_ends_of_an_id_table_are_measured_whatever_the_data(special, length):
    model = embedding(special)
    result = bf16conv.convert(model, dtype="float16", data={"ids": 300 + np.arange(length)[None]})
    assert precisions(result)["large"] == "float16"
    assert_close(model, result, {"ids": np.array([[500, special]])}, tolerance=0.002)


def test_the_ends_of_an_id_table_are_measured_with_no_data(tmp_path):
    path = saved(embedding(1, table=20_000), tmp_path / "m.onnx")
    cli("convert", path, "--dtype", "float16")
    assert bf16conv.diff(path, tmp_path / "m.fp16.onnx", data={"ids": [[7, 1]]}).verdict == "pass"


def peaking(reader, peak):
    """`h` reaches `peak` on X."""
    text = f"(float[4, 32] x) => (float[4, 32] y) {{ [large] h = MatMul (x, big)  {reader}  y = MatMul (n, v) }}"
    big = F(W * peak / abs(X["x"] @ W).max())
    return parse(text, big=big, g=np.ones(32, F), u=weight(32, 32, seed=1) / 100, v=weight(32, 32, seed=2))


@pytest.mark.parametrize("peak", [1100, 14_500, 200_000])
def test_where_room_is_free_the_next_batch_may_be_fifty_times_as_large(peak):
    model = peaking("s = Add (h, x)  n = LayerNormalization (s, g)", peak)
    result = bf16conv.convert(model, dtype="float16", data=X)
    assert precisions(result)["large"] == "float16"
    assert_close(model, result, {"x": 62 * X["x"]}, tolerance=0.002)


@pytest.mark.parametrize(("peak", "precision"), [(14_500, "float16"), (20_000, "float32")])
def test_no_work_is_given_up_for_more_than_a_factor_of_four(peak, precision):
    result = bf16conv.convert(peaking("[next] n = MatMul (h, u)", peak), dtype="float16", data=X)
    assert precisions(result)["next"] == precision


@pytest.mark.parametrize("reader", ["y = Log (q)", "r = Sqrt (q)  y = Div (one, r)"])
def test_a_probability_that_would_vanish_before_a_magnifying_reader_is_kept_whatever_it_costs(reader):
    text = f"""(float[4, 32] x) => (float[4, 32] y) {{
        [first] a = MatMul (x, w)  p = Softmax (a)  [mix] q = MatMul (p, near)  {reader} }}"""
    near = F((np.eye(32) + np.eye(32, k=1)) * (1 + abs(randn(32, 32))))
    model = parse(text, w=W, near=near, one=F(1))
    result = bf16conv.convert(model, dtype="float16", data={"x": 8 * X["x"]})
    assert (precisions(result)["first"], precisions(result)["mix"]) == ("float16", "float32")
    assert_close(model, result, {"x": 8 * X["x"]}, tolerance=0.02)


@pytest.mark.parametrize("options", [{"narrow_all_io": True}, {"narrow_io": "*"}])
def test_an_input_or_output_that_was_measured_out_of_range_stays_float32(options, tmp_path):
    text = """(float[4, 32] x, float[4, 32] far) => (float[4, 32] y, float[4, 32] huge, float[4, 32] z) {
        y = MatMul (x, w)  huge = MatMul (y, big)  z = MatMul (far, small) }"""
    model, data = parse(text, w=W, big=W * 60_000, small=W / 500), {"x": 8 * X["x"], "far": 1e5 * X["x"]}
    result = bf16conv.convert(model, dtype="float16", data=data, **options)
    wide = [name for name, _, kind in interface(result.model) if kind == onnx.TensorProto.FLOAT]
    assert wide == ["far", "huge"] and "so they stay float32: far, huge." in " ".join(result.notes)
    assert bf16conv.diff(model, result, data=data).verdict == "pass"
    result.save_rules(tmp_path / "r.toml")
    assert bf16conv.convert(model, rules=tmp_path / "r.toml").model == result.model


def test_plain_convert_mends_what_its_synthetic_run_shows(tmp_path):
    path = saved(overflowing(), tmp_path / "m.onnx")
    assert cli("convert", path, "--dtype", "float16").stdout.startswith("PASSED")
    assert bf16conv.diff(path, tmp_path / "m.fp16.onnx", data=X).outputs[0].rel_l2 < 0.002
    forced = cli("convert", path, "--dtype", "float16", "--force-narrow", "*")
    assert forced.exit_code == 1 and "first makes a NaN or Inf at the node" in forced.stdout


def test_saved_rules_keep_the_type_and_the_scales(tmp_path):
    tuned = bf16conv.tune(overflowing(), dtype="float16", data=X)
    tuned.save_rules(tmp_path / "r.toml")
    assert tuned.passed and bf16conv.convert(overflowing(), rules=tmp_path / "r.toml").model == tuned.model


@pytest.mark.parametrize("engine", ENGINES)
class TestBothEngines:
    def test_each_tensor_is_rounded_once(self, engine):
        model = parse("(float16[1] x, float16[1] z) => (float16[1] y) { s = Add (x, z) y = Sub (s, x) }")
        assert bf16conv.run(model, {"x": [2048], "z": [1]}, engine=engine)["y"] == np.float16([0])

    def test_a_tensor_overflows_to_infinity(self, engine):
        model = parse("(float16[1] x) => (float16[1] y) { q = Mul (x, x) y = Sqrt (q) }")
        assert np.isinf(bf16conv.run(model, {"x": [300]}, engine=engine)["y"]).all()

    def test_a_conv_accumulates_in_float32(self, engine):
        model = parse(
            "(float16[1, 1, 4096] x) => (float16[1, 1, 1] y) { y = Conv (x, w) }", w=np.ones((1, 1, 4096), "f2")
        )
        assert bf16conv.run(model, {"x": np.ones((1, 1, 4096))}, engine=engine)["y"].item() == 4096

    def test_another_tools_overflow_fails_and_is_named(self, engine):
        report = bf16conv.diff(overflowing(), all_in_float16(overflowing()), data=X, engine=engine)
        assert report.verdict == "fail" and report.to_dict()["first_non_finite"] == "large"


def test_blame_sees_a_float32_constant_that_was_changed():
    model, clamped = (after_a_matmul("[scale] b = Mul (a, k)", k=F(k)) for k in (20_000, 10_000))
    (culprit,) = bf16conv.diff(model, clamped, data=X, layers=True).culprits
    assert (culprit.node, culprit.cause) == ("scale", "changed constant")


def test_a_float16_source_that_overflows_becomes_a_sound_bfloat16_model():
    source = all_in_float16(overflowing())
    source.graph.initializer[1].CopyFrom(onnx.numpy_helper.from_array((W * 60_000).astype("f2"), "big"))
    result = convert(source)
    assert set(stored_types(result.model).values()) == {"bfloat16"}
    assert not np.isfinite(bf16conv.run(source, X)["y"]).all()
    report = bf16conv.diff(source, result, data=X)
    assert report.verdict == "pass" and 0 < report.outputs[0].rel_l2 < 0.01


def test_another_tools_float16_is_mended_in_float16():
    source = all_in_float16(overflowing())
    source.graph.initializer[1].CopyFrom(onnx.numpy_helper.from_array((W * 60_000).astype("f2"), "big"))
    assert bf16conv.diff(source, source, data=X).verdict == "fail"
    result = half(source, data=X)
    assert bf16conv.diff(source, result, data=X).verdict == "pass"
    assert precisions(half(source, keep_fp32="first"))["first"] == "float32"


def between_casts(outputs="float[4, 32] y", more=""):
    body = f"h = Cast <to = 10> (x) a = MatMul (h, w) y = Cast <to = 1> (a) {more}"
    return parse(f"(float[4, 32] x) => ({outputs}) {{ {body} }}", w=W.astype("f2"))


@pytest.mark.parametrize(
    ("source", "casts"),
    [
        (between_casts(), 2),
        (between_casts("float[4, 32] y, float[4, 32] z", "z = Neg (y)"), 3),
        (between_casts("float[4, 32] y, float[4, 32] z", "z = Cast <to = 1> (a)"), 3),
        (between_casts("float[4, 32] y, float16[4, 32] a"), 4),
    ],
)
def test_a_source_keeps_its_outputs_and_no_idle_cast(source, casts):
    result = convert(source)
    assert interface(result.model) == interface(source)
    assert sum(node.op_type == "Cast" for node in result.model.graph.node) <= casts
    assert bf16conv.diff(source, result, data=X).verdict == "pass"


def masked_softmax():
    text = "(float[4, 32] x, float[4, 32] mask) => (float[4, 32] y) {"
    return parse(text + "a = MatMul (x, w) s = Add (a, mask) p = Softmax (s) y = MatMul (p, w) }", w=W)


@pytest.mark.parametrize("source", [between_casts(), half(masked_softmax()).model], ids=["another tool's", "ours"])
def test_sound_float16_is_said_to_be_unchanged(tmp_path, source):
    done = cli("convert", saved(source, tmp_path / "m.onnx"), "--dtype", "float16", "-v")
    assert done.stdout.startswith("NOTHING WAS CONVERTED: the model is float16 already")
    assert len(onnx.load(tmp_path / "m.fp16.onnx").graph.node) == len(source.graph.node)
    assert "Casts added   0" in done.stdout


def test_a_float16_source_is_converted_inside_bodies_and_its_mask_stays_a_mask():
    text = """(float[4, 32] x, bool[4, 32] keep, bool flag) => (float[4, 32] y) {
        h = Cast <to = 10> (x)
        r = If (flag) <then_branch = t () => (float16[4, 32] p) {
                [inner] a = MatMul (h, w)  s = Where (keep, a, lowest)  p = Softmax (s) },
            else_branch = e () => (float16[4, 32] q) { k = Constant <value = float16 {16384}> ()  q = Mul (h, k) }>
        y = Cast <to = 1> (r) }"""
    source = parse(text, w=W.astype("f2"), lowest=np.float16(-65504))
    result = convert(source)
    assert precisions(result)["inner"] == "bfloat16" and "elem_type: 10" not in str(result.model)
    feed = X | {"keep": randn(4, 32, seed=1) > 0, "flag": np.array(True)}
    y = bf16conv.run(result, feed)["y"]
    assert not y[~feed["keep"]].any() and rel_l2(plain_run(source, feed)["y"], y) < 0.01


def test_a_bfloat16_source_becomes_float16():
    source = bf16conv.convert(mlp(), narrow_all_io=True).model
    result = half(source)
    assert set(stored_types(result.model).values()) == {"float16"} and interface(result.model) == interface(source)
    assert bf16conv.diff(source, result, data=X).outputs[0].rel_l2 < 0.004


@pytest.mark.parametrize(
    ("model", "why"),
    [
        (bf16conv.convert(mlp()).model, "is bfloat16 already"),
        (parse("(int64[2] x) => (int64[2] y) { y = Neg (x) }"), "computes nothing in float32"),
        (parse("(float[2] x) => (float[2] y) { y = Sin (x) }"), "every node stays float32"),
    ],
)
def test_a_conversion_that_changes_nothing_says_so_first(tmp_path, model, why):
    first, second = cli("convert", saved(model, tmp_path / "m.onnx")).stdout.splitlines()[:2]
    assert first.startswith("NOTHING WAS CONVERTED") and why in first and second.startswith("WARN")


STANDARDIZED = [
    "c = Sub (x, mean)  n = Div (c, deviation)",
    "c = Sub (x, mean)  n = Mul (inverse, c)",
    "c = Add (x, negative)  f = Flatten (c)  n = Div (f, deviation)",
    "s = Sqrt (variance)  c = Sub (x, mean)  n = Div (c, s)",
]


def standardized(body):
    mean, deviation = np.float32([2e5, 1.7e9, *[3] * 30]), np.float32([9e3, 4e4, *[1] * 30])
    stored = {"mean": mean, "negative": -mean, "deviation": deviation, "inverse": 1 / deviation}
    layers = "a = MatMul (n, w)  r = Add (a, n)  y = MatMul (r, w)"
    text = f"(float[4, 32] x) => (float[4, 32] y) {{ {body}  {layers} }}"
    return parse(text, w=weight(32, 32), variance=deviation**2, **stored), {"x": mean + deviation * randn(4, 32)}


@pytest.mark.parametrize("body", STANDARDIZED)
def test_a_stored_mean_beyond_the_range_keeps_only_its_standardization(body):
    model, feed = standardized(body)
    result = convert(model, dtype="float16", data=feed)
    assert [precisions(result)[name] for name in "cnary"] == ["float32"] * 2 + ["float16"] * 3
    assert_close(model, result, feed, 0.002)


def test_a_huge_offset_that_is_scaled_up_keeps_the_next_layer():
    model, _ = standardized("c = Sub (x, mean)  n = Mul (c, deviation)")
    assert precisions(convert(model, dtype="float16", no_verify=True))["a"] == "float32"
