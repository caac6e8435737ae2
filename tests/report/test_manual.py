"""The manual agrees with the code."""

import re
import runpy
from pathlib import Path

import pytest

from bf16conv.report.reasons import WORDS
from bf16conv.report.sentences import SENTENCES

ROOT = Path(__file__).parents[2]
PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]


@pytest.mark.parametrize("name", ["cli.md", "codes.md"])
def test_the_tables_are_as_the_script_writes_them(name):
    page = (ROOT / "docs" / name).read_text()
    assert runpy.run_path(str(ROOT / "scripts/write_tables.py"))["renewed"](page) == page


def test_every_code_has_a_row():
    listed = re.findall(r"^\| `(\w+)` ", (ROOT / "docs/codes.md").read_text(), re.MULTILINE)
    assert sorted(listed) == sorted([*SENTENCES, *WORDS])


def test_every_link_and_every_page_that_the_code_names_exists():
    links = [(page, link) for page in PAGES for link in re.findall(r"\]\((?!http)(.*?)\)", page.read_text())]
    code = [*ROOT.glob("bf16conv/**/*.py"), *ROOT.glob("rules/*.toml")]
    links += [(ROOT / "README.md", link) for file in code for link in re.findall(r"docs/[\w-]+\.md", file.read_text())]
    for page, link in links:
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        assert target.exists(), (page.name, link)
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings], link
