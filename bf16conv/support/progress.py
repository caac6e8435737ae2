"""How long work reports its progress without knowing who is watching."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

from bf16conv.support.diagnostics import Diagnostic

Listener = Callable[[str, float, float | None], None]


class _Part(NamedTuple):
    """What is under way, as a stretch of the task that the user sees."""

    task: str
    start: float
    length: float
    total: float | None


_listeners: ContextVar[tuple[Listener, ...]] = ContextVar("listeners", default=())
_reader: ContextVar[Callable[[Diagnostic], None] | None] = ContextVar("reader", default=None)
_part: ContextVar[_Part | None] = ContextVar("part", default=None)


def advance(task: str, done: float, total: float | None = None) -> None:
    """Reports on a task. Inside `during`, that moves the outer task on. A listener may raise to end the work."""
    part = _placed(task, done, 0, total)
    for listener in _listeners.get():
        listener(part.task, part.start, part.total)


@contextmanager
def during(task: str, done: float, total: float | None = None, length: float = 1) -> Iterator[None]:
    """Takes the block for this `length` of a task."""
    advance(task, done, total)
    token = _part.set(_placed(task, done, length, total))
    try:
        yield
    finally:
        _part.reset(token)


def advance_within(share: float) -> None:
    """Reports on work that is no task by itself, such as one run."""
    if _part.get():
        advance("", share, 1)


def tell(news: Diagnostic) -> None:
    """Says something that should not wait for the report."""
    if reader := _reader.get():
        reader(news)


@contextmanager
def listening(listener: Listener, reader: Callable[[Diagnostic], None] | None = None) -> Iterator[None]:
    tokens = _listeners.set((*_listeners.get(), listener)), _reader.set(reader or _reader.get())
    try:
        yield
    finally:
        _listeners.reset(tokens[0])
        _reader.reset(tokens[1])


def _placed(task: str, done: float, length: float, total: float | None) -> _Part:
    if not (outer := _part.get()):
        return _Part(task, done, length, total)
    scale = outer.length / total if total else 0
    return outer._replace(start=outer.start + min(done * scale, outer.length), length=length * scale)
