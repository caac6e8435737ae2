"""The emulator computes as the target does, and the plan keeps what that would ruin."""

import json

import numpy as np
import pytest
from helpers import assert_refused, cli, convert, mlp, parse, precisions, randn, rel_l2, saved, weight

import bf16conv
from bf16conv.api.results import opened
from bf16conv.backends.emulator.arithmetic import Arithmetic
from bf16conv.numerics.formats import FLOAT16, to_tf32

FLOAT16_RUNTIMES = ["ort-webgpu", "ort-arm64"]


def one_node(node, shape, opset=17, **weights):
    return parse(f"(float{list(shape)} x) => (float[] y) {{ [it] y = {node} }}", opset, **weights)


def forced(model, target, dtype="float16"):
    return bf16conv.convert(model, dtype=dtype, target=target, force_narrow="*", no_fold=True, no_verify=True)


def emulated(model, x, target, dtype="float16"):
    return bf16conv.run(forced(model, target, dtype), {"x": x})["y"]


def term_by_term(x, w, start=0):
    total = np.full((len(x), w.shape[1]), start, np.float16)
    for column, row in zip(x.astype(np.float16).T, w.astype(np.float16), strict=True):
        total = (total + np.outer(column, row.astype(np.float32))).astype(np.float16)
    return total


def codes(report):
    return {each["code"]: each for each in report.to_dict()["diagnostics"]}


def test_the_quick_rounding_is_numpys_on_every_kind_of_value():
    halves = np.arange(1 << 16, dtype=np.uint16).view(np.float16).astype(np.float32)
    with np.errstate(invalid="ignore"):
        ties = (halves[:-1] + halves[1:]) / 2
    noise = np.random.default_rng(0).integers(0, 1 << 32, 1 << 18, np.uint32).view(np.float32)
    with np.errstate(all="ignore"):
        values = np.concatenate([halves, ties, np.nextafter(ties, 0), noise, np.float32([65519.99, 65520, 3e38])])
        expected = values.astype(np.float16).astype(np.float32)
    actual = FLOAT16.round(values)
    np.testing.assert_array_equal(actual, expected)
    assert (np.signbit(actual) == np.signbit(expected))[~np.isnan(expected)].all()


@pytest.mark.parametrize("terms", [64, 768])
@pytest.mark.parametrize("kind", ["normal", "half zeros", "a large column", "a shared level"])
def test_a_products_error_is_that_of_adding_term_by_term(terms, kind):
    x, w = randn(64, terms), weight(terms, 96)
    if kind == "half zeros":
        x = np.maximum(x - 0.7, 0)
    elif kind == "a large column":
        x[:, terms // 2] *= 30
        w[terms // 2] /= 30
    elif kind == "a shared level":
        x, w = x + 10, w - w.mean(0)
    real = rel_l2(x @ w, term_by_term(x, w))
    assert 0.75 < rel_l2(x @ w, emulated(one_node("MatMul (x, w)", x.shape, w=w), x, "ort-arm64")) / real < 1.35


@pytest.mark.parametrize("engine", ["numpy", "onnxruntime"])
@pytest.mark.parametrize(
    ("node", "x", "w", "result"),
    [
        ("MatMul (x, w)", np.ones((2, 4096)), np.ones((4096, 3)), 2048),
        ("MatMul (x, w)", np.ones((600, 4096)), np.ones((4096, 3)), 2048),
        ("MatMul (x, w)", np.full((2, 512), 5), np.ones((512, 3)), 2460),
        ("Gemm <transB = 1> (x, w)", np.full((2, 512), 5), np.ones((3, 512)), 2460),
        ("Conv <group = 2> (x, w)", np.ones((1, 2048, 2, 3)), np.ones((4, 1024, 2, 2)), 2048),
        ("MatMul (x, w)", np.full((2, 64), 200), np.repeat([[20], [-20]], 32, 0), np.inf),
        ("GlobalAveragePool (x)", np.ones((1, 2, 112, 112)), 0, 2048 / 112**2),
        ("AveragePool <kernel_shape = [56, 56]> (x)", np.full((1, 2, 56, 56), 100), 0, np.inf),
        ("Softmax (x)", np.zeros((1, 151936)), 0, 0),
    ],
)
def test_sums_stop_growing_and_overflow_as_on_arm64(node, x, w, result, engine):
    """Of these figures, 2,460, 0.163 and the zeros were seen on the real build."""
    converted = forced(one_node(node, x.shape, w=np.float32(w)), "ort-arm64")
    np.testing.assert_allclose(bf16conv.run(converted, {"x": x}, engine=engine)["y"], result, rtol=1e-3)


@pytest.mark.parametrize(("target", "result"), [("ort-arm64", 2048), ("ort-webgpu", 2080)])
@pytest.mark.parametrize(("op", "x", "w"), [("Conv", (1, 64, 8, 8), (32, 64, 1, 1)), ("Gemm", (32, 64), (64, 32))])
def test_a_sum_that_starts_at_a_large_bias_loses_its_terms(op, x, w, target, result):
    """Both figures were seen on the real builds."""
    model = one_node(f"{op} (x, w, b)", x, w=np.ones(w, np.float32), b=np.full(32, 2048, np.float32))
    np.testing.assert_array_equal(emulated(model, np.full(x, 0.5), target), result)


@pytest.mark.parametrize("level", [0.3, 3, 30, 3000])
def test_the_error_from_a_bias_is_that_of_adding_term_by_term(level):
    x, w, b = randn(64, 256), weight(256, 96), np.float32(np.float16(randn(96, seed=7, scale=level)))
    ours = emulated(one_node("Gemm (x, w, b)", x.shape, w=w, b=b), x, "ort-arm64")
    assert 0.75 < rel_l2(x @ w + b, ours) / rel_l2(x @ w + b, term_by_term(x, w, b)) < 1.35


@pytest.mark.parametrize(("target", "overflows"), [("ort-arm64", True), ("onnx", True), ("ort-webgpu", False)])
def test_a_bias_counts_towards_an_overflow_on_the_way(target, overflows):
    """The products alone reach 8,000 and come back to 0."""
    x, w = np.full((8, 64, 1), 10, np.float32), np.float32(np.repeat([25, -25], 32)).reshape(1, 64, 1)
    model = one_node("Conv (x, w, b)", x.shape, w=w, b=np.float32([60000]))
    report = bf16conv.diff(model, forced(model, target), data={"x": x})
    assert (report.verdict != "pass") == overflows


@pytest.mark.parametrize(("target", "largest"), [("ort-arm64", 68000), ("ort-webgpu", 0)])
def test_a_bias_counts_towards_the_largest_partial_sum(target, largest):
    x, w, b = np.full((8, 64), 10, np.float32), np.float32(np.repeat([[25], [-25]], 32, 0)), np.float32([60000])
    converted = opened(forced(one_node("Gemm (x, w, b)", x.shape, w=w, b=b), target))[0].model
    (node,) = (node for node in converted.graph.nodes if node.op == "Gemm")
    arithmetic = Arithmetic.of(node, converted.target)
    assert arithmetic.largest_partial_sum(None, [x, w, b], [x @ w + b], FLOAT16.largest) == largest


@pytest.mark.parametrize(
    ("node", "shape", "w", "scale"),
    [
        ("MatMul (x, w)", (32, 768), (768, 64), 1),
        ("Gemm <transB = 1> (x, w)", (32, 768), (64, 768), 1),
        ("Conv <pads = [1, 1, 1, 1]> (x, w)", (1, 64, 8, 8), (32, 64, 3, 3), 1),
        ("ConvTranspose <strides = [2, 2]> (x, w)", (1, 256, 4, 4), (256, 16, 2, 2), 1),
        ("Tanh (x)", (4096,), (1,), 0.003),
    ],
)
def test_the_emulation_matches_webgpu(node, shape, w, scale, webgpu):
    model, feed = one_node(node, shape, w=randn(*w)), {"x": randn(*shape, scale=scale)}
    real, ours, ideal = (
        bf16conv.diff(model, forced(model, "ort-webgpu"), data=feed, **how).outputs[0].rel_l2
        for how in ({"engine": webgpu}, {}, {"target": "openvino"})
    )
    assert 2 / 3 < ours / real < 1.5
    assert ideal < real / 4


def test_diff_reads_the_target_from_the_file_unless_it_is_given(tmp_path):
    path = saved(one_node("MatMul (x, w)", (32, 768), w=weight(768, 32)), tmp_path / "m.onnx")
    cli("convert", path, "-o", tmp_path / "h.onnx", "--dtype", "float16", "--target", "ort-arm64", "--no-verify")
    done = cli("diff", path, tmp_path / "h.onnx", "--tolerance", "0.1%")
    assert done.stdout.startswith("FAILED on synthetic inputs, emulated for ort-arm64")
    assert "--target ort-arm64" in done.stdout
    assert cli("diff", path, tmp_path / "h.onnx", "--tolerance", "0.1%", "--target", "ort-cuda").exit_code == 0


def test_blame_and_tuning_follow_the_target():
    text = "(float[16, 4096] x) => (float[16, 2048] y) { [long] a = MatMul (x, u)  [short] y = MatMul (a, v) }"
    model, options = parse(text, u=weight(4096, 16), v=weight(16, 2048)), {"data": {"x": randn(16, 4096)}}
    report = bf16conv.diff(model, bf16conv.convert(model, dtype="float16", target="ort-webgpu"), layers=True, **options)
    assert (report.culprits[0].node, report.culprits[0].cause) == ("long", "16-bit arithmetic")
    assert report.culprits[0].effect == pytest.approx(report.outputs[0].rel_l2, rel=0.1)
    tuned = bf16conv.tune(model, dtype="float16", target="ort-webgpu", tolerance=0.003, **options)
    assert (tuned.passed, precisions(tuned)) == (True, {"long": "float32", "short": "float16"})


@pytest.mark.parametrize("target", [*FLOAT16_RUNTIMES, "onnx", "ort-cuda"])
@pytest.mark.parametrize(
    ("shape", "node", "is_long"),
    [
        ("1, 8, 7, 7", "GlobalAveragePool (a)", False),
        ("1, 8, 9, 9", "GlobalAveragePool (a)", True),
        ("1, 8, H, W", "GlobalAveragePool (a)", True),
        ("1, 8, H, W", "AveragePool <kernel_shape = [2, 2]> (a)", False),
        ("1, 8, H, W", "AveragePool <kernel_shape = [16, 16]> (a)", True),
        ("1, 8, 16, 512", "Softmax (a)", False),
        ("1, 8, 16, 4096", "Softmax (a)", True),
    ],
)
def test_long_sums_stay_float32_where_they_would_be_added_in_float16(shape, node, is_long, target):
    text = f"(float[{shape}] x) => (float[] y) {{ a = Conv (x, w)  [it] b = {node}  y = Conv (b, w) }}"
    decision = convert(parse(text, w=randn(8, 8, 1, 1)), dtype="float16", target=target, checker=False).plan.nodes["it"]
    assert (
        (decision.reason_code == "narrow_sum")
        == (decision.precision == "float32")
        == (is_long and target != "ort-cuda")
    )


@pytest.mark.parametrize(("reader", "precision"), [("MatMul (p, x)", "float16"), ("Abs (p)", "float32")])
def test_an_attention_of_unknown_length_stays_in_one_type(reader, precision):
    text = (
        f"(float[1, 8, N] x) => (float[] y) {{ s = Conv (x, w)  [it] p = Softmax (s)  r = {reader}  y = Conv (r, w) }}"
    )
    assert precisions(bf16conv.convert(parse(text, w=randn(8, 8, 1)), dtype="float16"))["it"] == precision


@pytest.mark.parametrize(("target", "opset"), [("onnx", 12), ("ort-arm64", 12), ("ort-cuda", 11)])
def test_a_float16_max_pool_gets_the_opset_that_arm64_needs(target, opset):
    text = """(float[1, 8, 9, 9] x) => (float[] y) {
        c = Conv (x, w)  [it] p = MaxPool <kernel_shape = [2, 2]> (c)  y = Conv (p, w)
    }"""
    result = bf16conv.convert(parse(text, 11, w=randn(8, 8, 1, 1)), dtype="float16", target=target)
    assert (result.plan.opset, precisions(result)["it"]) == (opset, "float16")


@pytest.mark.parametrize(("terms", "severity"), [(64, "note"), (32768, "warn")])
def test_with_no_target_float16_gets_a_second_figure(terms, severity):
    model, feed = one_node("MatMul (x, w)", (8, terms), w=weight(terms, 32)), {"x": randn(8, terms)}
    report = bf16conv.diff(model, bf16conv.convert(model, dtype="float16"), data=feed)
    there = bf16conv.diff(model, bf16conv.convert(model, dtype="float16", target="ort-webgpu"), data=feed)
    second = codes(report)["float16_sums"]
    assert report.outputs[0].rel_l2 < 0.0005
    error = pytest.approx(there.outputs[0].rel_l2)
    assert second["figures"] == {"names": FLOAT16_RUNTIMES, "error": error, "misses": False}
    assert (second["severity"], report.verdict) == (severity, "pass" if severity == "note" else "warn")
    assert "float16_sums" not in codes(there) | codes(bf16conv.diff(model, bf16conv.convert(model), data=feed))


@pytest.mark.parametrize(
    ("terms", "tolerance", "verdict", "misses"),
    [(64, 0.0006, "pass", True), (64, 0.01, "pass", False), (32768, 0.01, "warn", True), (32768, 0.2, "pass", False)],
)
def test_the_second_figure_is_held_to_the_tolerance_and_warns_only_when_far_off(terms, tolerance, verdict, misses):
    model, feed = one_node("MatMul (x, w)", (8, terms), w=weight(terms, 32)), {"x": randn(8, terms)}
    report = bf16conv.diff(model, bf16conv.convert(model, dtype="float16"), data=feed, tolerance=tolerance)
    assert (report.verdict, "which misses your tolerance" in codes(report)["float16_sums"]["text"]) == (verdict, misses)


def test_tf32_keeps_eleven_bits_and_the_range():
    np.testing.assert_array_equal(to_tf32(np.float32([2049, 2051, np.inf])), [2048, 2052, np.inf])
    assert rel_l2([1e30], to_tf32(np.float32([1e30]))) < 2**-11


ENTRY = {"op": ["MatMul"], "types": ["bfloat16"], "accumulator": "bfloat16", "evidence": "read"}


def table(tmp_path, *entries):
    content = {"version": 1, "name": "npu", "source": "", "max_opset": 21} | (
        {"arithmetic": entries} if entries else {}
    )
    (tmp_path / "t.json").write_text(json.dumps(content))
    return tmp_path / "t.json"


def test_a_users_table_gives_its_own_arithmetic(tmp_path):
    path = saved(one_node("MatMul (x, w)", (1, 512), w=np.ones((512, 4), np.float32)), tmp_path / "m.onnx")
    np.savez(tmp_path / "x.npz", x=np.ones((1, 512)))
    command = ["convert", path, "--data", tmp_path / "x.npz", "--force-narrow", "it", "--target"]
    assert cli(*command, table(tmp_path)).exit_code == 0
    assert "error is 50%" in cli(*command, table(tmp_path, ENTRY)).stdout
    assert "give its table as --target" in cli("diff", path, tmp_path / "m.bf16.onnx").stdout


@pytest.mark.parametrize(
    "change", [{"evidence": "guessed"}, {"accumulator": "float16"}, {"partial_sums": 0}, {"types": ["float"]}]
)
def test_a_bad_entry_is_refused(change, tmp_path):
    path = saved(mlp(), tmp_path / "m.onnx")
    assert_refused(cli("convert", path, "--target", table(tmp_path, ENTRY | change)), "t.json", *change)


@pytest.mark.parametrize("target", ["onnx", "ort-arm64", "ort-cuda"])
def test_measured_ranges_cover_partial_sums(target):
    """Every tensor fits with room to spare, and the accumulator does not."""
    model = one_node("MatMul (x, w)", (8, 64), w=np.float32(np.repeat([[20], [-20]], 32, 0)))
    feed, options = {"x": 200 + randn(8, 64, scale=0.1)}, {"dtype": "float16", "target": target, "force_narrow": "it"}
    careless, careful = bf16conv.convert(model, **options), bf16conv.convert(model, data=feed, no_mend=True, **options)
    reports = (bf16conv.diff(model, each, data=feed, target="ort-arm64") for each in (careless, careful))
    assert [bool(report.outputs[0].faults) for report in reports] == [True, target == "ort-cuda"]

    text = "(float[1, 8, 7, 7] x) => (float[] y) { a = Conv (x, w)  [it] p = GlobalAveragePool (a)  y = Conv (p, w) }"
    w = np.float32(np.eye(8) + randn(8, 8, scale=0.01))[..., None, None]
    pool, feed = parse(text, w=w), {"x": 800 + randn(1, 8, 7, 7)}
    result = bf16conv.convert(pool, dtype="float16", target=target, data=feed, no_mend=True)
    assert precisions(result)["it"] == ("float16" if target == "ort-cuda" else "float32")
