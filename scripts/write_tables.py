"""Write the manual's tables of options and codes from the code's own definitions.

    python scripts/write_tables.py

A code's row is the comment above its entry, or else its sentence. One that a function words needs a comment.
"""

import inspect
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import ModuleType

from bf16conv.config.request import OPTIONS, flag_of
from bf16conv.report import reasons, sentences

DOCS = Path(__file__).parent.parent / "docs"


def list_options() -> Iterator[tuple[str, str]]:
    yield "Option", "Effect"
    for name, spec in (each for each in OPTIONS.items() if each[1].help):
        flag = {"output": "-o", "external_data": "--external-data`, `--single-file"}.get(name) or flag_of(name)
        value = spec.metavar or "|".join(spec.values)
        yield f"`{flag}{f' {value}' * bool(value)}`", spec.help + f" Default: {spec.default}." * bool(spec.default)


def list_codes(module: ModuleType, words: Mapping[str, object]) -> Iterator[tuple[str, str]]:
    yield "Code", "Says"
    comments = {code: text for text, code in re.findall(r'# (.*)\n +"(\w+)":', inspect.getsource(module))}
    for code, template in words.items():
        is_plain = isinstance(template, str) and code not in comments
        words_only = re.sub(r"\{([a-z_]*).*?\}", lambda found: f"*{found[1]}*" if found[1] else "…", str(template))
        yield f"`{code}`", words_only if is_plain else comments[code]


def as_table(rows: Iterator[tuple[str, str]]) -> str:
    heading, *lines = (f"| {' | '.join(cell.replace('|', chr(92) + '|') for cell in row)} |\n" for row in rows)
    return "".join([heading, "|---|---|\n", *lines])


def renewed(page: str) -> str:
    """A comment with a table's name stands above it."""
    tables = {topic.__name__.rpartition(".")[2]: list_codes(topic, topic.SENTENCES) for topic in sentences.TOPICS}
    tables |= {"options": list_options(), "reasons": list_codes(reasons, reasons.WORDS)}
    return re.sub(r"(<!-- (\w+) -->\n\n)(\|.*\n)*", lambda found: found[1] + as_table(tables[found[2]]), page)


if __name__ == "__main__":
    for path in (DOCS / "cli.md", DOCS / "codes.md"):
        path.write_text(renewed(path.read_text()))
