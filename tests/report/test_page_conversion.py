"""What the page says of a conversion, in a real browser: tuning, float16's ranges, and the nodes kept in float32."""

import re
from dataclasses import replace

import numpy as np
import pytest
from helpers import parse, precisions, randn, weight
from pages import DATA, cells, column, facts, percents

import bf16conv


def chain(length, width):
    nodes = " ".join(f"[m{i + 1}] h{i + 1} = MatMul (h{i}, w{i})" for i in range(length))
    weights = {f"w{i}": weight(width, width, seed=i) for i in range(length)}
    return parse(f"(float[4, {width}] h0) => (float[4, {width}] h{length}) {{ {nodes} }}", **weights)


@pytest.fixture(scope="module")
def tuned_chain():
    """Its report, and the error without tuning."""
    model, data = chain(14, 32), [{"h0": randn(4, 32, seed=seed)} for seed in range(4)]
    plain = bf16conv.diff(model, bf16conv.convert(model), data=data)
    return bf16conv.tune(model, data=data, tolerance=0.004).report, plain.outputs[0].rel_l2


def test_a_tuned_page_gives_the_error_before_and_after_on_the_same_batches(tuned_chain, show):
    report, before = tuned_chain
    page, both = show(report), pytest.approx([before, report.outputs[0].rel_l2], rel=0.01)
    assert percents(facts(page)["Tuned"]) == both
    assert percents(facts(page, ".tuning")["Gain"]) == both
    assert report.to_dict()["tuning"]["error_before"] == pytest.approx(before)


def test_the_moves_share_out_the_whole_gain_and_no_more(tuned_chain, show):
    page = show(tuned_chain[0])
    page.evaluate("document.querySelector('details').open = true")
    assert sum(percents(row[1])[0] for row in cells(page, "#moved")) == pytest.approx(1, abs=1e-3)


def test_the_chart_says_how_many_trials_it_leaves_out(tuned_chain, show):
    content = tuned_chain[0]._data  # noqa: SLF001
    trials = content.tuning.trials + 5  # that others beat
    page = show(replace(tuned_chain[0], _data=replace(content, tuning=replace(content.tuning, trials=trials))))
    drawn = page.locator("[data-chart=plans] .dot").count()
    assert re.findall(r"(\d+) trials, (\d+) are", page.inner_text(".tuning figcaption")) == [(str(trials), str(drawn))]


def test_the_tuning_table_sorts_by_number_and_the_chosen_plan_is_marked(tuned_chain, show):
    page = show(tuned_chain[0])
    page.evaluate("document.querySelector('details').open = true")
    numbers = [int(text.split()[1][1:]) for text in page.locator("#moved td:first-child").all_inner_texts()]
    assert numbers == sorted(numbers)
    assert min(numbers) < 10 <= max(numbers)
    page.click("#moved th:has-text('Share of the gain')")
    errors = [float(text[:-1]) for text in page.locator("#moved td:nth-child(2)").all_inner_texts()]
    assert errors == sorted(errors, reverse=True) != sorted(errors)
    page.locator(".chosen").hover(force=True)
    assert page.inner_text("[data-chart=plans] .readout").startswith("The chosen mix")


def test_tuning_comes_first_with_its_cost_in_nodes_and_in_size(show):
    model = chain(4, 64)
    plain, tuned = bf16conv.convert(model), bf16conv.tune(model, tolerance=0.004)
    page = show(tuned.report)
    assert page.locator("main h2").first.inner_text() == "Tuning"
    cost, count = facts(page, ".tuning")["Cost"], list(precisions(tuned).values()).count("float32")
    assert 1 < count < 4 and cost.startswith(f"{count} nodes went back to float32")
    growth = 1000 * float(re.search(r"about (\S+) kB larger", cost)[1])
    assert growth == pytest.approx(tuned.model.ByteSize() - plain.model.ByteSize(), rel=0.03)


@pytest.fixture(scope="module")
def large():
    """`large` and `shared` pass 65,504, and only the first has a weight of its own. The norm's squares do too."""
    text = """(float[4, 32] x) => (float[4, 32] y, float[4, 32] z) {
        [first] a = MatMul (x, w)  [large] h = MatMul (a, big)  [norm] n = LayerNormalization (h, g)
        [shared] k = MatMul (n, both)  [reader] small = Tanh (k)  [near] m = MatMul (small, both_small)
        [square] p = Pow (m, two)  mean = ReduceMean <axes = [1]> (p)  e = Add (mean, eps)  r = Sqrt (e)
        q = Div (m, r)  y = MatMul (q, v)  z = MatMul (x, both) }"""
    weights = {name: weight(32, 32, seed=seed) for seed, name in enumerate(("w", "big", "both", "both_small", "v"))}
    for name, factor in {"big": 60_000, "both": 60_000, "both_small": 4_000}.items():
        weights[name] *= factor
    model = parse(text, g=np.ones(32, np.float32), two=np.float32(2), eps=np.float32(1e-6), **weights)
    result = bf16conv.convert(model, dtype="float16", data=DATA)
    return bf16conv.diff(model, result, data=DATA, layers=True), DATA["x"] @ weights["w"] @ weights["big"]


def test_a_scaled_product_has_the_originals_range(large, show):
    report, product = large
    (layer,) = (layer for layer in report.to_dict()["layers"] if layer["node"] == "large")
    assert (layer["tensor"], layer["scaled_by"]) == ("h", 256)
    for run in ("original", "converted"):
        assert (layer[run]["min"], layer[run]["max"]) == pytest.approx((product.min(), product.max()), rel=0.01)
    assert layer["max_abs"] > 1e-4 * abs(product).max()
    page = show(report)
    row = column(page, "node").index("large")
    assert column(page, "original")[row].startswith(f"{product.min():.3g} to {product.max():.3g}")
    assert "held 256 times smaller" in column(page, "converted")[row]


def test_the_ranges_say_how_near_float16_is_to_overflow_and_what_was_done(large, show):
    page = show(report := large[0])
    nearest = [row[0].split()[0] for row in cells(page, ".nearest")]
    assert "square" not in nearest and "shared" not in nearest
    held = (layer for layer in report.layers if layer.precision == "float16")
    most = max(max(layer.original["max"], -layer.original["min"]) / layer.scaled_by for layer in held)
    said = re.search(r"left in float16 is (\d+), at large .* can grow (\S+) times", page.inner_text(".ranges .finding"))
    largest, room = map(float, said.groups())
    assert most <= largest < 1.3 * most  # a partial sum is a little larger than any result
    assert room == pytest.approx(65504 / largest, rel=0.01)
    scaled = {name: [float(text.replace(",", "")) for text in texts] for name, *texts in cells(page, ".scaled")}
    assert scaled["large (MatMul)"] == pytest.approx([256 * largest, 256, largest], rel=0.01)
    assert {row[0]: row[2] for row in cells(page, ".ranges .kept")}["shared (MatMul)"] == "it would overflow"
    assert "square" not in page.inner_text(".ranges")
    assert "Not listed: 3 tensors beyond 65,504" in page.inner_text(".ranges")


@pytest.mark.parametrize(("factor", "overflows"), [(60_000, True), (10_000, False)])
def test_the_banner_says_if_it_would_have_overflowed_and_the_counts_agree(factor, overflows, show):
    """The largest tensor is made by one of the last ops, which is another reason to keep it."""
    text = """(float[4, 32] x) => (float[4, 32] y) {
        a = MatMul (x, w)  h = MatMul (a, big)  [it] s = Add (h, a)  n = LayerNormalization (s, g)  y = Mul (n, g) }"""
    model = parse(text, w=(w := weight(32, 32)), big=factor * w, g=randn(32))
    page = show(bf16conv.diff(model, bf16conv.convert(model, dtype="float16", data=DATA), data=DATA, layers=True))
    said, peak = facts(page)["Overflow"], abs(DATA["x"] @ w @ (factor * w)).max()
    assert said.startswith("It would have overflowed") is overflows is bool(peak > 65504)
    assert float(re.search(r"reaches (\S+),", said)[1].replace(",", "")) == pytest.approx(peak, rel=0.25)
    assert said in page.inner_text(".ranges")
    assert [row[0] for row in cells(page, ".ranges .kept")] == ["it (Add)"] and "1 tensor kept in float32" in said
    assert "1 node: makes a tensor measured" in facts(page, ".conversion")["Kept float32"]


def test_a_forced_node_that_overflows_is_not_said_to_be_safe(show):
    model = parse(
        "(float[4, 32] x) => (float[4, 32] y) { h = MatMul (x, w)  y = MatMul (h, w) }", w=400 * weight(32, 32)
    )
    page = show(bf16conv.diff(model, bf16conv.convert(model, dtype="float16", data=DATA, force_narrow="*"), data=DATA))
    assert "at y (MatMul). That overflows" in page.inner_text(".ranges .finding")
    assert not page.locator(".ranges .kept").count()


def test_a_node_that_reads_a_large_tensor_is_not_said_to_be_large(large, show):
    page = show(large[0])
    reasons = dict(zip(column(page, "node"), column(page, "reason"), strict=True))
    assert reasons["shared"].startswith("makes a tensor measured near or beyond")
    assert reasons["reader"].startswith("reads a tensor measured near or beyond")


def test_nodes_that_make_integers_are_not_counted_as_kept_float32(show):
    text = """(float[4, 32] x) => (float[4, 32] y, int64[2] s, int64[4, 32] i) {
        s = Shape (x)  i = Cast <to = 7> (x)  a = Atan (x)  y = MatMul (a, w) }"""
    model = parse(text, w=weight(32, 32))
    page = show(bf16conv.diff(model, bf16conv.convert(model), layers=True))
    assert column(page, "precision") == ["int64", "int64", "float32", "bfloat16"]
    assert re.findall(r"(\d+) nodes?:", facts(page, ".conversion")["Kept float32"]) == ["1"]
