"""Sentences on the data that a check read."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from bf16conv.report.numbers import counted
from bf16conv.report.sentences.of_folders import listing


def _source(source: Mapping[str, Any]) -> str:
    columns = " and ".join(map(repr, source["columns"]))
    within = f"the column{'s' * (len(source['columns']) > 1)} {columns} of " if columns else ""
    prompt = f", each after the model's default prompt {source['prompt']!r}" if source["prompt"] else ""
    return f"{counted(source['count'], source['kind'])} from {within}{source['path']}{prompt}"


def _data_read(sources: Sequence[Mapping[str, Any]], **_: object) -> str:
    return f"Read {'; '.join(map(_source, sources))}."


SENTENCES: dict[str, str | Callable[..., str]] = {
    # The samples, files and columns of raw data that were used.
    "data_read": _data_read,
    # Files among the pictures or sound that were not read.
    "data_skipped": listing("Skipped in the data, as no picture or sound that can be read"),
}
