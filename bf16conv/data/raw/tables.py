"""Reads a text file, a CSV or TSV table, JSON lines or a JSON array, one row at a time."""

import csv
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import islice
from pathlib import Path
from typing import Any, TextIO

from bf16conv.data.raw.chats import is_chat
from bf16conv.support.errors import Error, brief

SUFFIXES = (".txt", ".csv", ".tsv", ".jsonl", ".ndjson", ".json")
TEXT, MESSAGES = "text", "messages"  # the columns that a bare text and a bare chat are given
LONGEST = 1_000_000  # characters that are kept of a cell: more than any model is given, and quick to tokenize
Row = tuple[str, dict[str, Any]]  # where it starts, and its cells by column: texts, or JSON's lists and objects
_LONE_QUOTE = re.compile(r'[^"\t](?:"")*"[^"\t\n]')  # inside a cell, where a program that quotes would double it


def rows(path: Path) -> Iterator[Row]:
    """Blank lines and empty rows are left out. A cell's text stays as it is, with its spaces and line breaks."""
    suffix = path.suffix.lower()
    with opened(path) as file:
        if suffix in {".csv", ".tsv"}:
            yield from _table(file, tabs=suffix == ".tsv")
        elif suffix == ".json" and (whole := _json_document(file)) is not None:
            yield from (_json_row(f"item {number}", item) for number, item in enumerate(whole, 1))
        else:
            for place, line in ((f"line {number}", line) for number, line in enumerate(lines(file), 1) if line.strip()):
                yield _json_row(place, line.strip() if suffix == ".txt" else _json_value(place, line))


@contextmanager
def opened(path: Path) -> Iterator[TextIO]:
    """Opens a file in any Unicode encoding, and names it in the block's errors."""
    try:
        with path.open("rb") as start, path.open(encoding=json.detect_encoding(start.read(4))) as file:
            yield file
    except OSError as error:
        raise Error(f"{path}: cannot be read: {error.strerror}") from error
    except UnicodeError as error:
        raise Error(f"{path}: is not UTF-8 text; save it as UTF-8, and not compressed or as a workbook") from error
    except Error as error:
        raise Error(f"{path}, {error}") from error


def lines(file: TextIO) -> Iterator[str]:
    """Reads from the start. Files that were joined may each have brought a byte order mark."""
    file.seek(0)
    for line in file:
        if "\0" in line:
            raise UnicodeError
        yield line.removeprefix("\ufeff")


def is_number(cell: object) -> bool:
    with suppress(ValueError):
        float(str(cell).replace(",", "."))
        return True
    return False


def _json_document(file: TextIO) -> list[Any] | None:
    """Gives the file's rows, or None if it has one on each line, as many a .json file does."""
    try:
        whole = json.load(file)
    except json.JSONDecodeError as error:
        if error.msg == "Extra data":
            return None
        raise Error(f"line {error.lineno}: is no JSON: {error.msg}") from error
    except RecursionError as error:
        raise Error("line 1: is nested too deeply") from error
    return whole if isinstance(whole, list) and not is_chat(whole) else [whole]


def _json_value(place: str, line: str) -> Any:
    try:
        return json.loads(line)
    except (ValueError, RecursionError) as error:
        raise Error(f"{place}: is not one JSON value: {brief(error)}") from error


def _json_row(place: str, row: Any) -> Row:
    cells = {TEXT: row} if isinstance(row, str) else {MESSAGES: row} if is_chat(row) else row
    if not isinstance(cells, dict):
        raise Error(f"{place}: is a {type(row).__name__}; each row must be an object, a string or a chat")
    given = {key.strip(): int(cell) if isinstance(cell, bool) else cell for key, cell in cells.items()}
    return place, {k: c if isinstance(c, list | dict) else str(c)[:LONGEST] for k, c in given.items() if c is not None}


def _table(file: TextIO, *, tabs: bool) -> Iterator[Row]:
    # Excel may name its separator in a line before the headings.
    filled = ((at, line) for at, line in enumerate(lines(file)) if line.strip() and not re.fullmatch("sep=.\n", line))
    skipped, first = next(filled, (0, ""))
    delimiter = "\t" if tabs else ","
    with suppress(csv.Error):  # a single column has none
        delimiter = csv.Sniffer().sniff(first[:4096], "\t" if "\t" in first else ",;|").delimiter
    dialect: dict[str, Any] = {"delimiter": delimiter, "skipinitialspace": f"{delimiter} " in first}
    if delimiter == "\t" and not first.startswith('"') and _has_plain_quotes(file, skipped):
        dialect["quoting"] = csv.QUOTE_NONE
    records = _records(file, skipped, **dialect)
    heading, columns = next(records, (1, []))
    columns = [name.strip() for name in columns]
    if twice := [name for name in columns if name and columns.count(name) > 1]:
        raise Error(f"line {heading}: names the column {twice[0]!r} twice")
    for number, cells in records:
        if len(cells) < len(columns) and columns[len(cells)]:
            raise Error(f"line {number}: has {len(cells)} cell(s), and line {heading} names {len(columns)} columns")
        names = columns + [""] * (len(cells) - len(columns))
        # pandas writes its row numbers first, under no heading.
        strays = (c for at, c in enumerate(cells) if c.strip() and not names[at] and (at or not c.isdecimal()))
        if stray := next(strays, None):
            raise Error(
                f"line {number}: {stray.strip()[:40]!r} is in no column that line {heading} names. The headings must "
                f"come first, and a text with {delimiter!r} in it needs double quotes"
            )
        yield f"line {number}", {name: cell[:LONGEST] for name, cell in zip(names, cells, strict=False) if name}


def _has_plain_quotes(file: TextIO, skipped: int) -> bool:
    """Whether a TSV file's double quotes belong to its texts. Spreadsheets quote cells, and most corpora do not."""
    if any(map(_LONE_QUOTE.search, lines(file))):
        return True
    try:
        joined = [number for number, cells in _records(file, skipped, delimiter="\t") if "\n" in "".join(cells)]
    except Error:
        return True
    tabs = {line.count("\t") for line in islice(lines(file), skipped, None) if line.strip()}
    if joined and tabs == {0}:
        raise Error(
            f"line {joined[0]}: its double quote may open a text of several lines, or be part of the text. Name the "
            "file .csv for the first, and .txt, with no heading, for the second"
        )
    return bool(joined) and len(tabs) == 1  # each line is a whole row


def _records(file: TextIO, skipped: int, **dialect: Any) -> Iterator[tuple[int, list[str]]]:
    csv.field_size_limit(2**31 - 1)
    reader, number = csv.reader(islice(lines(file), skipped, None), strict=True, **dialect), skipped + 1
    try:
        for cells in reader:
            if any(map(str.strip, cells)):
                yield number, cells
            number = skipped + 1 + reader.line_num
    except csv.Error as error:
        raise Error(f"line {number}: {error}; check its double quotes") from error
