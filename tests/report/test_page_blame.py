"""The charts and the culprits, in a real browser."""

from dataclasses import replace

import numpy as np
import pytest
from decoders import decoder
from helpers import compared, mlp, randn, rounded
from pages import NETWORK, column, drifting, percents

import bf16conv
from bf16conv.blame.culprits import Culprit


def test_a_point_names_its_tensor_and_leads_to_its_row(long_report, show):
    page = show(long_report)
    page.fill("#search", "matmul")
    chart = page.locator(f"{NETWORK} svg")
    chart.hover(position=(place := {"x": 0.75 * chart.bounding_box()["width"], "y": 100}))
    number, node = page.inner_text(f"{NETWORK} .readout").split()[:2]
    assert 300 < int(number[1:]) < 350
    chart.click(position=place)
    assert page.inner_text("tr[aria-current]").split()[:2] == [number[1:], node]
    assert page.evaluate("document.activeElement.getBoundingClientRect().bottom < innerHeight")


def test_the_keyboard_and_a_culprit_lead_the_same_way(long_report, show):
    page = show(long_report)
    page.focus(NETWORK)
    for key in ("End", "ArrowLeft", "Enter"):
        page.keyboard.press(key)
    assert page.evaluate("document.activeElement.cells[0].textContent") == "439"
    node = long_report.culprits[0].node
    page.locator("[data-to-chart]").first.press("Enter")
    assert node in page.inner_text(f"{NETWORK} .readout")
    page.locator("[data-to-row]").first.press("Enter")
    assert page.evaluate("document.activeElement.cells[1].textContent") == node


def test_the_chart_leaves_the_browsers_keys_alone(long_report, show):
    page = show(long_report)
    page.evaluate("addEventListener('keydown', event => { window.taken = event.defaultPrevented })")
    page.focus(NETWORK)
    for keys, is_taken in {"ArrowRight": True, "Alt+ArrowRight": False, "Control+Home": False}.items():
        page.keyboard.press(keys)
        assert page.evaluate("taken") is is_taken


@pytest.fixture(scope="module")
def uneven():
    """A model whose worst batch is far worse than all together, since its other one is large and nearly exact."""
    model, data = mlp(), [{"x": randn(1, 32)}, {"x": np.eye(32, dtype="f") * 1024}]
    for each in model.graph.initializer:
        each.raw_data = rounded(np.frombuffer(each.raw_data, "f")).tobytes()
    return model, data, bf16conv.diff(model, bf16conv.convert(model), data=data, layers=True)


def test_a_fix_is_set_against_the_batch_that_it_ran_on(uneven, show):
    model, data, report = uneven
    page, (output,) = show(report), report.outputs
    assert output.worst_rel_l2 > 1.5 * output.rel_l2
    fix = page.locator(".fix:has(.flags)").first
    kept = fix.locator(".flags").inner_text().split()[1::2]
    (after,) = bf16conv.diff(model, bf16conv.convert(model, keep_fp32=kept), data=data[:1]).outputs
    assert percents(fix.inner_text()) == pytest.approx([output.worst_rel_l2, after.rel_l2], rel=0.01)
    assert percents(page.inner_text(".blame > p")) == pytest.approx([output.worst_rel_l2], rel=0.01)


def test_a_decoders_fix_is_of_its_worst_step_before_and_after():
    report = bf16conv.diff(decoder(), bf16conv.convert(decoder()), layers=True)
    first = report.culprits[0]
    after = bf16conv.diff(decoder(), bf16conv.convert(decoder(), keep_fp32=first.keep_fp32))
    assert first.rel_l2_after == pytest.approx(max(output.worst_rel_l2 for output in after.outputs))


def test_a_nodes_error_alone_is_not_said_to_be_a_part_of_its_error(uneven, show):
    page = show(uneven[2])
    assert percents(column(page, "local_rel_l2")[0]) > percents(column(page, "rel_l2")[0])
    said = page.inner_text(".tensors > p")
    assert "worst batch" in said and "can be the larger" in said and "includes" not in said


def test_a_histogram_counts_every_value(show):
    exact = np.zeros(1000, np.float32)
    off = np.float32([1, *[1e-20] * 899, *[0] * 100])
    page = show(compared([exact], [off]))
    assert sum(int(bar.get_attribute("data-count")) for bar in page.locator(".bar").all()) == 900
    assert "900 of 1,000 values differ, and all are drawn. Exact: 100." in page.inner_text("figcaption")


def test_each_culprits_number_opens_its_own_row(long_report, show):
    page = show(long_report, width=700)  # several rows then share a pixel
    ranks = page.locator(f"{NETWORK} .rank").all()
    assert len(ranks) > 2
    for rank in ranks:
        rank.scroll_into_view_if_needed()
        box = rank.bounding_box()
        page.mouse.click(box["x"] + box["width"] / 2, box["y"] + box["height"] / 2)
        assert page.inner_text("tr[aria-current] .node") == long_report.culprits[int(rank.text_content()) - 1].node


def test_an_error_of_zero_is_drawn_at_zero(show):
    report = bf16conv.diff(mlp(), bf16conv.convert(mlp(), keep_fp32="first"), layers=True)
    assert report.layers[0].rel_l2 == 0 < report.layers[-1].rel_l2
    page = show(report)
    ticks = {
        tick.text_content(): float(tick.get_attribute("y"))
        for tick in page.locator(f"{NETWORK} [text-anchor=end]").all()
    }
    height = float(page.locator(f"{NETWORK} .dot").first.get_attribute("cy"))
    assert [label for label, y in ticks.items() if abs(y - height) < 10] == ["0%"]


def test_one_steps_culprits_are_no_cure_for_a_drift(show):
    model, data = drifting()
    result = bf16conv.convert(model, force_narrow="*")
    page = show(bf16conv.diff(model, result, data=data, carry={"next": "state"}, steps=30, layers=True))
    assert "head" in page.locator(".culprits code").all_inner_texts()
    assert "in one step" in page.inner_text(".blame h2")
    assert "do not explain the error that builds up over 30 steps" in page.inner_text(".blame")
    assert not page.locator(".fix").count()


@pytest.fixture
def show_culprits(show):
    """A page whose output is 10% off, with culprits a, b, c and so on: each an effect, and what its fix leaves."""

    def opened(*figures):
        report = compared([np.float32([10])], [np.float32([11])], layers=True)
        common = {"op": "Add", "local_rel_l2": 0, "cause": "output rounding", "detail": "it rounds"}
        culprits = tuple(
            Culprit(
                node=name, keep_fp32=(name,), effect=effect, rel_l2_after=after, undoes_conversion=after == 0, **common
            )
            for name, (effect, after) in zip("abcdef", figures, strict=False)
        )
        content = report._data  # noqa: SLF001
        checked = replace(content.verification, comparison=replace(content.comparison, culprits=culprits))
        return show(replace(report, _data=replace(content, verification=checked)))

    return opened


def test_only_fixes_that_help_are_offered(show_culprits):
    page = show_culprits((0.09, 0.099), (0.09, 0.04), (0.03, 0.01), (0.008, None), (0.001, None))
    assert page.locator(".fix").all_inner_texts() == [
        "Keeping just this node in float32 does not help.",
        "--keep-fp32 a --keep-fp32 b With that, the worst batch goes from 10% off to 4% off.",
        "--keep-fp32 c With the flags above too, the worst batch goes from 4% off to 1% off.",
        "--keep-fp32 d This was not tried.",
    ]


def test_a_fix_that_undoes_the_conversion_says_so(show_culprits):
    first, second = show_culprits((0.1, 0), (0.01, 0)).locator(".fix").all_inner_texts()
    assert "undoes the conversion" in first
    assert "--keep-fp32" not in second


def test_with_no_culprits_there_is_no_section_for_them(show_culprits):
    page = show_culprits()
    assert page.locator(NETWORK).count() == 1
    assert "culprit" not in page.inner_text("main").lower()
