"""The tables of outputs and of nodes, in a real browser: searching, sorting and getting around."""

import numpy as np
import pytest
from helpers import compared, parse, weight
from pages import HOSTILE, NETWORK, column, is_in_view, long_model
from playwright.sync_api import expect

import bf16conv


def test_a_last_softmax_shows_the_type_that_it_runs_in(show):
    model = parse("(float[4, 32] x) => (float[4, 32] y) { a = MatMul (x, w)  y = Softmax (a) }", w=weight(32, 32))
    page = show(bf16conv.diff(model, bf16conv.convert(model, force_narrow="Softmax"), layers=True))
    assert (column(page, "op"), column(page, "precision")) == (["MatMul", "Softmax"], ["bfloat16", "bfloat16"])


def test_an_output_of_nans_agrees_on_nothing(show):
    scores = np.float32([[9, 1, 2]] * 4)
    page = show(compared([scores], [scores * np.nan], metric="top1", tolerance=0.9))
    cells = dict(zip(*(page.locator(f".outputs {tag}").all_inner_texts() for tag in ("th", "td")), strict=True))
    assert (cells["Top-1"], cells["Error"]) == ("0%", "broken")


def test_a_column_of_errors_has_one_unit(show):
    outputs = "float[4] tiny, float[4] fair, float[4] huge"
    nodes = "tiny = Mul (x, a)  fair = Mul (x, b)  huge = Mul (x, c)"
    first, second = (
        parse(f"(float[4] x) => ({outputs}) {{ {nodes} }}", **dict(zip("abc", np.float32(factors), strict=True)))
        for factors in ([1, 1, 1], [1 + 1e-6, 1.01, 501])
    )
    page = show(bf16conv.diff(first, second, layers=True))
    assert page.locator(".outputs td:nth-child(2)").all_inner_texts() == column(page, "rel_l2")
    assert [text[:6] + text[-1] for text in column(page, "rel_l2")] == ["<0.001%", "1.000%%", "50,000%"]


def test_searching_and_sorting(long_report, show):
    page = show(long_report)
    assert page.inner_text("#count") == "Rows 1 to 200 of 440"
    page.click("#nodes th:has-text('Error')")
    errors = [float(text.removesuffix("%")) for text in column(page, "rel_l2")]
    assert errors == sorted(errors, reverse=True)
    page.click("#nodes th.node")
    assert [name for name in column(page, "node") if name.startswith("n")][:11] == [f"n{i}" for i in range(1, 12)]
    page.fill("#search", "float32")
    assert set(column(page, "precision")) == {"float32"}
    assert "arc" in column(page, "node")
    page.fill("#search", "matmul")
    assert set(column(page, "node")) == {"last", HOSTILE}
    assert all(column(page, "reason"))


@pytest.fixture(scope="module")
def named():
    """Its reasons say "multiplies" and "16 bits"."""
    text = """(float[4, 32] x) => (float[4, 32] y) {
        a = MatMul (x, w)  b = Mul (a, a)  c = Relu (b)  d = Relu (c)  y = MatMul (d, w) }"""
    model = parse(text, w=weight(32, 32))
    for node, name in zip(model.graph.node, ("MatMul.0", "Mul.160", "Relu.16", "Relu.8", "MatMul.1"), strict=True):
        node.name = f"p2o.{name}"
    return bf16conv.diff(model, bf16conv.convert(model), layers=True)


def found_by(page, query):
    page.fill("#search", query)
    return [int(number) for number in column(page, "number")]


def test_an_op_or_a_number_is_not_found_inside_another_word(named, show):
    page = show(named)
    assert "multiplies" in column(page, "reason")[0] and "16" in column(page, "reason")[0]
    expected = {"Mul": [2], "16": [3], "matm": [1, 5], "multiplies": [1, 5], "relu 8": [4], "where 16 bits sa": [1, 5]}
    assert {query: found_by(page, query) for query in expected} == expected


def test_a_node_is_found_by_the_text_that_the_page_prints(named, show):
    page = show(named)
    for query in ("#4 p2o.Relu.8", "'p2o.Relu.8'", '"p2o.Relu.8":', "“p2o.Relu.8”", "--keep-fp32 id:p2o.Relu.8"):
        assert found_by(page, query) == [4], query
    page.focus(NETWORK)
    page.keyboard.press("End")
    assert found_by(page, page.inner_text(f"{NETWORK} .readout")) == [5]
    culprit = page.locator(".culprits li p").first
    text, row = (
        culprit.inner_text().partition(" Show")[0],
        culprit.locator("[data-to-row]").get_attribute("data-to-row"),
    )
    assert found_by(page, text) == [int(row)]


def test_every_reason_that_the_page_prints_can_be_searched_for(show):
    text = """(float[4, 32] x) => (float[4, 32] y) {
        [flip] n = Neg (x)  [turn] t = Transpose <perm = [0, 1]> (n)
        s = Atan (t)  a = MatMul (s, w)  y = Softmax (a) }"""
    model = parse(text, w=weight(32, 32))
    rule = bf16conv.Rule(node="flip", class_="fp32", reason="it must not be  bfloat16 here")
    page = show(bf16conv.diff(model, bf16conv.convert(model, rules=[rule]), layers=True))
    for node, reason in list(zip(column(page, "node"), column(page, "reason"), strict=True)):
        page.fill("#search", reason)
        assert node in column(page, "node")
    page.click(".kept button:has-text('must not be')")
    assert column(page, "node") == ["flip"]


def test_ranges_sort_by_their_magnitude(show):
    model = parse(
        "(float[4] x) => (float[4] y) { a = Mul (x, p)  b = Mul (x, q)  c = Mul (x, r)  y = Mul (x, s) }",
        **dict(zip("pqrs", np.float32([9, -2000, 1e-7, 30]), strict=True)),
    )
    for key in ("original", "converted"):
        page = show(bf16conv.diff(model, model, data={"x": np.ones(4, np.float32)}, layers=True))
        page.click(f"th.{key}")
        assert column(page, "node") == ["b", "y", "a", "c"]


def test_a_row_is_found_by_its_number_and_a_matching_tensor_is_shown(long_report, show):
    page = show(long_report)
    page.fill("#search", "#321")
    assert column(page, "number") == ["321"]
    page.fill("#search", "321")
    assert column(page, "number") == ["321", "323"]
    page.fill("#search", "h321")
    assert column(page, "node") == ["n321\ntensor h321"]
    page.fill("#search", "n321")
    assert column(page, "node") == ["n321"]


def test_the_headings_stay_in_view_and_the_end_leads_on(long_report, show):
    page = show(long_report)
    page.locator(".rest").scroll_into_view_if_needed()
    assert is_in_view(page.locator("th.rel_l2"))
    assert page.inner_text(".rest") == "240 more rows follow."
    page.click(".end .next")
    assert is_in_view(page.locator("td.number:text-is('201')"))
    page.click(".end .next")
    assert (page.inner_text(".rest"), column(page, "number")[-1]) == ("", "440")


def test_back_returns_to_the_chart_with_the_search_and_its_rows(long_report, show):
    page = show(long_report)
    page.fill("#search", "n12")
    page.click("th.node")
    page.click("th.node")
    rows, chart = column(page, "node"), page.locator(f"{NETWORK} svg")
    chart.click(position={"x": 900, "y": 100})
    assert page.input_value("#search") == ""
    assert not is_in_view(chart)
    page.go_back()
    expect(page.locator(NETWORK)).to_be_focused()
    expect(chart).to_be_in_viewport()
    assert (page.input_value("#search"), column(page, "node")) == ("n12", rows)
    page.go_forward()
    expect(page.locator("tr[aria-current]")).to_be_in_viewport()


def test_back_from_another_page_restores_the_search_with_its_rows(long_report, show):
    page = show(long_report)
    page.fill("#search", "atan")
    page.goto("about:blank")
    page.go_back()
    expect(page.locator("#nodes td.node")).to_have_text(["arc"])
    assert page.input_value("#search") == "atan"


def test_thousands_of_nodes_make_a_small_document(show):
    page = show(bf16conv.diff(model := long_model(2000), model, layers=True))
    assert page.inner_text("#count") == "Rows 1 to 200 of 2,000"
    assert page.evaluate("document.querySelectorAll('*').length") < 3000
