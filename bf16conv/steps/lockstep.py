"""Runs several batches side by side, so that a model that streams its weights reads them once for all."""

import itertools
from collections import deque
from collections.abc import Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, NamedTuple, TypeVar

from bf16conv.backends.interface import Feed, Outputs, Session
from bf16conv.data.replay import size_of
from bf16conv.support import progress
from bf16conv.support.errors import ExecutionError
from bf16conv.support.memory import free_memory

Item = TypeVar("Item")
_AHEAD = 256  # batches; by then reading the weights is a small part of the time
_MEMORY_SHARE = 1 / 8  # of what is free, for the batches that wait for their turn


class Wanted(NamedTuple):
    """A run. The task that yields this is sent the outputs, or is thrown the ExecutionError."""

    session: Session
    feed: Feed


Task = Generator[Wanted | Item, Outputs, None]  # one batch's work, which yields its items between its runs


@dataclass
class _Running(Generic[Item]):
    task: Task[Item]
    held: int  # bytes, at most
    wants: Wanted | None = None
    items: deque[Item | ExecutionError] = field(default_factory=deque)

    def resume(self, outputs: Any = None, error: ExecutionError | None = None) -> None:
        """Goes on up to the next run or item."""
        self.wants, self.held = None, self.held + size_of(outputs)
        try:
            got: Any = self.task.throw(error) if error else self.task.send(outputs)
        except StopIteration:
            return
        except ExecutionError as failure:  # it counts when this batch's turn comes
            got = failure
        if isinstance(got, Wanted):
            self.wants = got
        else:
            self.items.append(got)

    @property
    def is_done(self) -> bool:
        return self.task.gi_frame is None  # type: ignore[attr-defined]


def run_alone(task: Generator[Wanted, Outputs, Item]) -> Item:
    """Runs what a task wants, and returns its result."""
    try:
        wanted = next(task)
        while True:
            wanted = task.send(wanted.session.run(wanted.feed))
    except StopIteration as end:
        result: Item = end.value
        return result


class Lockstep(Generic[Item]):
    """Gives each task's items in turn, just as running the tasks one after the other would."""

    def __init__(
        self, tasks: Iterable[tuple[Task[Item], int]], *, together: bool, name: str, runs: Sequence[int] = ()
    ) -> None:
        """Each task comes with the bytes that it holds. `name` and the most `runs` of each are for the progress."""
        self._tasks, self._name, self._runs, self._done = iter(tasks), name, runs, 0
        self._total = sum(runs) or None
        self._room = int(free_memory() * _MEMORY_SHARE) if together else 0
        self._running: deque[_Running[Item]] = deque()

    def __iter__(self) -> Iterator[Iterator[Item]]:
        least = itertools.accumulate(self._runs)
        while self._running or self._fill():
            yield self._items(self._running[0])
            self._running.popleft().task.close()
            self._done = max(self._done, next(least, 0))

    def _fill(self) -> bool:
        for task, size in self._tasks:
            self._running.append(_Running(task, size))
            if len(self._running) == _AHEAD or self._held() >= self._room / 2:
                break
        return bool(self._running)

    def _held(self) -> int:
        return sum(each.held for each in self._running)

    def _items(self, first: _Running[Item]) -> Iterator[Item]:
        while first.items or not first.is_done:
            if not first.items:
                self._run(first.wants.session) if first.wants else first.resume()
            elif isinstance(item := first.items.popleft(), ExecutionError):
                raise item
            else:
                yield item

    def _run(self, session: Session) -> None:
        """Serves the first task, and with it as many of the others as want the same model and fit in memory."""
        first, *others = self._running
        for each in others:
            while not (each.wants or each.is_done):
                each.resume()
        served = [first, *(each for each in others if each.wants and each.wants.session is session)]
        feeds = [each.wants.feed for each in served if each.wants]
        with progress.during(self._name, self._done, self._total, len(feeds) if session.streams else 1):
            results = session.run_some(feeds, self._room - self._held())
        self._done += len(results)
        for each, result in zip(served, results, strict=False):
            each.resume(error=result) if isinstance(result, ExecutionError) else each.resume(result)
