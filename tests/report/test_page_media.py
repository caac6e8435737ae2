"""The page on a phone, on paper, in the dark and in a notebook."""

import json

import numpy as np
from helpers import compared, parse, randn
from pages import NETWORK, is_in_view, long_model, printed

import bf16conv


def test_the_flags_are_within_reach_on_a_phone(long_report, show):
    page = show(long_report, width=360)
    assert page.evaluate("document.documentElement.scrollWidth") == 360
    boxes = [found.bounding_box() for found in page.locator(".flags, #command, #copy").all()]
    assert len(boxes) > 2
    assert all(box["x"] >= 0 and box["x"] + box["width"] <= 360 for box in boxes)
    assert "\n" not in "".join(page.locator(".flags").all_inner_texts())


def test_no_line_breaks_inside_a_flag(long_report, show):
    broken = """places => places.flatMap(place => {
        const texts = document.createTreeWalker(place, NodeFilter.SHOW_TEXT), range = new Range(), found = [];
        while (texts.nextNode()) for (const flag of texts.currentNode.data.matchAll(/(--|ort-)[\\w-]+/g)) {
            range.setStart(texts.currentNode, flag.index);
            range.setEnd(texts.currentNode, flag.index + flag[0].length);
            if (range.getClientRects().length > 1) found.push(flag[0]);
        }
        return found;
    })"""
    page = show(long_report)
    assert page.inner_text("#command").count(" --") > 1
    for width in range(320, 420, 14):
        page.set_viewport_size({"width": width, "height": 720})
        assert page.locator("header, .culprits").evaluate_all(broken) == []


def test_every_figure_of_an_output_is_in_view_on_a_phone_with_its_label(show):
    model = parse("(float[4, 32] x) => (float[4, 32] probabilities) { probabilities = Softmax (x) }")
    data = [{"x": randn(4, 32, seed=seed)} for seed in range(2)]
    page = show(bf16conv.diff(model, bf16conv.convert(model, force_narrow="*"), data=data), width=360)
    figures = page.locator(".outputs td.figure")
    boxes = np.array([[box["x"], box["x"] + box["width"]] for box in (each.bounding_box() for each in figures.all())])
    assert len(boxes) > 6 and boxes.min() >= 0 and boxes.max() <= 360
    labels = figures.evaluate_all("cells => cells.map(cell => getComputedStyle(cell, '::before').content)")
    assert "error" in labels[0] and "worst batch" in labels[-1]


def test_a_rows_error_is_beside_its_name_on_a_phone(long_report, show):
    page = show(long_report, width=360)
    row = page.locator("#nodes tbody tr").nth(50)
    row.scroll_into_view_if_needed()
    name, error = row.locator(".node"), row.locator(".rel_l2")
    assert all(map(is_in_view, (name, error, page.locator("th.rel_l2"))))
    assert name.bounding_box()["y"] == error.bounding_box()["y"]


def test_printing_shows_all_rows_and_flags(long_report, show):
    page = show(long_report, width=1000)
    page.emulate_media(media="print")
    page.wait_for_selector("#nodes tbody tr:nth-child(440)")
    assert page.evaluate("document.documentElement.scrollWidth") == 1000
    assert all(flags.is_visible() for flags in page.locator(".flags").all())


def test_the_headings_are_printed_on_every_sheet(show):
    page = show(bf16conv.diff(model := long_model(80), model, layers=True))
    headings, rows = printed(page, "th.op button", "td.op")
    assert len(rows) > 1 and headings == rows


def test_a_caption_is_printed_with_its_chart(show):
    report = compared([randn(4, 8)], [randn(4, 8, seed=1)], layers=True)
    for height in range(330, 700, 120):  # so that each of them comes to a sheet's end
        page = show(report)
        page.add_style_tag(content=f"header {{ height: {height}px }} .tensors {{ display: none }}")
        caption, bars, legend, line = printed(page, "figcaption *", "figure text", ".legend *", f"{NETWORK} text")
        assert (caption, legend) == (bars, line) and len(caption) == len(legend) == 1


def test_small_print_is_no_larger_than_the_figures_on_paper(long_report, show):
    page = show(long_report)
    page.emulate_media(media="print")
    sizes = "found => [found, found.parentNode].map(each => parseFloat(getComputedStyle(each).fontSize))"
    for small in ("#nodes small", ".culprits code"):
        own, around = page.locator(small).first.evaluate(sizes)
        assert own <= around


def test_the_page_follows_the_colour_scheme(long_report, show):
    def brightness(scheme):
        colour = show(long_report, color_scheme=scheme).evaluate("getComputedStyle(document.body).backgroundColor")
        return sum(json.loads(f"[{colour[4:-1]}]"))

    assert brightness("dark") < 100 < 700 < brightness("light")


def test_a_notebook_gets_the_page_in_a_frame(long_report):
    html = long_report._repr_html_()
    assert html.startswith("<iframe sandbox")
    assert html.count("<") == 2


def test_a_notebooks_frame_leads_to_a_row_and_leaves_the_history_alone(long_report, show, tmp_path):
    (path := tmp_path / "notebook.html").write_text(long_report._repr_html_())
    page = show(path)
    frame = page.frame_locator("iframe")
    frame.locator("[data-to-row]").first.click()
    assert frame.locator("tr[aria-current] .node").inner_text() == long_report.culprits[0].node
    assert page.frames[1].evaluate("history.state") is None
