"""Models for the tests of the page, and ways to read it."""

import re
import subprocess
import zlib

from helpers import between_matmuls, parse, randn, weight

HOSTILE = "</script><script>console.error('ran')</script><img src=x>'"
NETWORK = "[data-chart=network]"
DATA = {"x": randn(4, 32)}


def long_model(length=440):
    chain = (f"[n{i + 1}] h{i + 1} = Neg (h{i})" for i in range(length - 5))
    model = between_matmuls(" ".join(["h0 = Tanh (a)", *chain, f"[arc] t = Atan (h{length - 5})  b = Relu (t)"]))
    model.graph.node[0].name = model.graph.node[-1].output[0] = model.graph.output[0].name = HOSTILE
    model.graph.node[-1].name = "last"
    return model


def fragile():
    """Rounding at one node, whose name a shell would trip over, ruins it. No hazard sees that."""
    body = "[it] big = Add (a, level)  [back] b = Sub (big, again)"
    model = between_matmuls(body, level=100 + randn(32), again=100 + randn(32))
    model.graph.node[1].name = "it's $(a) [*] node"
    return model


def drifting():
    """Each step adds so little to the state that 16 bits lose much of it. The last MatMul does not feed the state."""
    text = """(float[4, 32] x, float[4, 32] state) => (float[4, 32] y, float[4, 32] next) {
        u = MatMul (x, tiny)  next = Add (state, u)  [head] y = MatMul (next, w) }"""
    return parse(text, tiny=weight(32, 32) / 300, w=weight(32, 32, seed=1)), DATA | {"state": randn(4, 32, seed=1)}


def column(page, name):
    return page.locator(f"#nodes td.{name}").all_inner_texts()


def copied(page):
    page.click("#copy")
    page.wait_for_selector("#copy:has-text('Copied')")
    return page.evaluate("navigator.clipboard.readText()")


def words_of(command):
    """The arguments, as a real shell reads them."""
    echoing = f'bf16conv() {{ printf "%s\\0" "$@"; }}; {command}'
    return subprocess.run(echoing, shell=True, check=True, capture_output=True, text=True).stdout.split("\0")[:-1]


def percents(text):
    return [float(each) / 100 for each in re.findall(r"([\d.]+)%", text)]


def printed(page, *selectors):
    """Prints the page. For each selector, lists the sheets that hold its text, which is found by a colour."""
    for number, selector in enumerate(selectors, 1):
        colour = f"rgb({51 * number} 0 255)"
        page.add_style_tag(content=f"{selector} {{ color: {colour} !important; fill: {colour} !important }}")
    streams = re.findall(
        rb"FlateDecode[^>]*>> stream\n(.*?)\nendstream", page.pdf(prefer_css_page_size=True), re.DOTALL
    )
    sheets = [drawn for drawn in map(zlib.decompress, streams) if b"\nBT\n" in drawn]
    marks = (f".{2 * number} 0 1 rg".encode() for number in range(1, len(selectors) + 1))
    return [[at for at, sheet in enumerate(sheets) if mark in sheet] for mark in marks]


def facts(page, within="header"):
    """The text under each heading."""
    headings, texts = (page.locator(f"{within} {tag}").all_inner_texts() for tag in ("dt", "dd"))
    return dict(zip(headings, texts, strict=True))


def cells(page, table):
    rows = "rows => rows.map(row => [...row.cells].map(cell => cell.innerText.trim()))"
    return page.locator(f"{table} tbody tr").evaluate_all(rows)


def is_in_view(found):
    """On the screen, and under nothing else."""
    return found.evaluate("""found => {
        const box = found.getBoundingClientRect();
        return found.contains(document.elementFromPoint(box.x + box.width / 2, box.y + box.height / 2));
    }""")
