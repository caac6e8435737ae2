"""Errors that a user can mend, and the helpers that word them."""

import difflib
from collections.abc import Iterable, Sequence
from typing import NamedTuple


class Error(Exception):
    """Bad input: a model, rule file, data file or option that bf16conv cannot use."""


class Unmatched(NamedTuple):
    """An option names something that one model lacks. In a folder, another model may have it."""

    option: str
    name: str
    message: str


class ExecutionError(Error):
    """A model could not be run on the inputs that it was given."""


class NoKernelError(ExecutionError):
    """A model holds an op that the engine cannot compute, whatever the inputs."""


class TimeLimitError(ExecutionError):
    """A real runtime gave no answer in time, which says nothing of the model."""


def refuse(unmatched: Iterable[Unmatched]) -> None:
    for first in unmatched:
        raise Error(first.message)


def nearest(word: str, known: Iterable[str], most: int = 3) -> tuple[str, ...]:
    by_folded = {name.casefold(): name for name in known}
    return tuple(by_folded[name] for name in difflib.get_close_matches(word.casefold(), by_folded, n=most))


def did_you_mean(names: Sequence[str]) -> str:
    return f" Did you mean {' or '.join(map(repr, names))}?" if names else ""


def suggest(word: str, known: Iterable[str], most: int = 3) -> str:
    """A sentence that offers the nearest known names, or nothing if none is near."""
    return did_you_mean(nearest(word, known, most))


def brief(error: BaseException) -> str:
    """Another library's error as one short line."""
    text = " ".join(str(error).split()) or type(error).__name__
    return text if len(text) <= 300 else f"{text[:140]} ... {text[-150:]}"


def printable(text: object) -> str:
    """Text from a model or a user, with nothing in it that a terminal would obey."""
    plain = str(text)
    return plain if plain.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in plain)
