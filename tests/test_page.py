"""The HTML report, in a real browser."""

import shutil

import pytest
from helpers import between_matmuls, cli, saved
from playwright.sync_api import sync_playwright

import bf16conv

BROWSER = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
HOSTILE = "</script><script>console.error('ran')</script><img src=x>"
FLAGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]


@pytest.fixture
def model():
    model = between_matmuls(
        " ".join(["h0 = Tanh (a)", *(f"h{i + 1} = Neg (h{i})" for i in range(300)), "b = Relu (h300)"])
    )
    model.graph.node[0].name = model.graph.node[-1].output[0] = model.graph.output[0].name = HOSTILE
    model.graph.node[-1].name = "last"
    return model


@pytest.mark.skipif(not BROWSER, reason="needs Chromium")
def test_the_page_sorts_and_searches_offline(model, tmp_path):
    path = saved(model, tmp_path / "m.onnx")
    cli("convert", path, "--tune", "--tolerance", "0.003", "--html", report := tmp_path / "r.html")
    requests, problems = [], []
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=BROWSER, args=FLAGS)
        page = browser.new_page()
        page.on("request", lambda request: requests.append(request.url))
        page.on("console", lambda message: problems.append(message.text))
        page.on("pageerror", lambda error: problems.append(error.message))
        page.goto(report.as_uri())

        def column(number):
            return page.locator(f"#nodes td:nth-child({number})").all_inner_texts()

        assert {"Outputs", "Error along the network", "Culprits", "Tuning"} <= {*page.locator("h2").all_inner_texts()}
        assert page.locator("svg").count() == 3
        assert page.inner_text("#count") == "200 of 304 shown"
        page.click("#nodes th:has-text('Rel L2')")
        errors = [float(text.removesuffix("%")) for text in column(5)]
        assert errors == sorted(errors, reverse=True)
        page.fill("#search", "matmul")
        assert set(column(2)) == {"last", HOSTILE}
        assert all(column(10))
        browser.close()
    assert (requests, problems) == ([report.as_uri()], [])


def test_a_notebook_gets_the_page_in_a_frame(model):
    html = bf16conv.diff(model, bf16conv.convert(model), layers=True)._repr_html_()
    assert html.startswith("<iframe sandbox")
    assert html.count("<") == 2
