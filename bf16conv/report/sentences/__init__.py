"""The sentence for each diagnostic's code: a template or a function, of its figures and its `node`."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from bf16conv.report.numbers import counted
from bf16conv.report.reasons import reason_text
from bf16conv.report.sentences import (
    of_folders,
    of_runtimes,
    of_the_check,
    of_the_conversion,
    of_the_data,
    of_the_search,
)
from bf16conv.support.diagnostics import Diagnostic
from bf16conv.support.errors import did_you_mean

_METRICS = {"rel_l2": "the relative error", "mismatches": "the share of mismatches"}


TOPICS = (of_the_data, of_the_check, of_runtimes, of_the_conversion, of_the_search, of_folders)
SENTENCES = {code: words for topic in TOPICS for code, words in topic.SENTENCES.items()}


def _node_counts(counts: Mapping[str, int]) -> str:
    listed = ", ".join(f"{count} {op}" for op, count in list(counts.items())[:4])
    if others := sum(list(counts.values())[4:]):
        listed += f" and {others} other"
    return listed + (" node" if sum(counts.values()) == 1 else " nodes") if counts else "the weights"


def _shape(dims: Iterable[int | None]) -> str:
    return f"[{', '.join('?' if size is None else str(size) for size in dims)}]"


# How the figures of these names read in any sentence.
_SPELLINGS: dict[str, Callable[[Any], str]] = {
    "reason": reason_text,
    "near": did_you_mean,
    "stopped": lambda why: {"time": "ran out of time", "interrupt": "was interrupted", None: ""}[why],
    **dict.fromkeys(("ops", "names", "known"), ", ".join),
    **dict.fromkeys(("stay", "moved"), _node_counts),
    **dict.fromkeys(("declared", "shape"), _shape),
}


def _spelt(diagnostic: Diagnostic) -> dict[str, Any]:
    words: dict[str, Any] = {
        name: _SPELLINGS[name](figure) if name in _SPELLINGS else figure for name, figure in diagnostic.figures.items()
    }
    if "metric" in words:
        words["measure"] = _METRICS.get(words["metric"], words["metric"])
    if "count" in words:
        words["nodes"] = counted(words["count"], "node")
    return words


def sentence(diagnostic: Diagnostic) -> str:
    template, words = SENTENCES[diagnostic.code], _spelt(diagnostic)
    text = (template if callable(template) else template.format)(node=diagnostic.node, **words)
    return (
        f"{text} (and {counted(more, 'more finding')} on the cache)" if (more := words.get("more_in_cache")) else text
    )


def remarks(diagnostics: Iterable[Diagnostic]) -> tuple[str, ...]:
    """A conversion's notes and warnings, for a list that holds both."""
    return tuple(
        {"fail": "Failed: ", "warn": "Warning: "}.get(each.severity, "") + sentence(each) for each in diagnostics
    )


def cause_of(unchanged: Diagnostic) -> str:
    """Says why nothing was converted."""
    return of_the_conversion.UNCHANGED[unchanged.code].format(**_spelt(unchanged))
