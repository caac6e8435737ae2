"""Limits on a check: the user's on its time, and ours on the work that nobody asked for."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from bf16conv.backends.interface import Work
from bf16conv.ir.graph import Model
from bf16conv.support import progress
from bf16conv.support.diagnostics import Diagnostic, note

# Work is counted in multiply-adds and never by the clock, so that the same input gives the same file on any machine.
# The other terms are what a step costs beside one multiply-add, on a CPU that does about 50 billion a second.
SMALL_CHECK = 2e12  # any model may spend this much: well under a minute
_PER_RESULT = 200  # of a heavy node: the light nodes after it, and the rounding of each
_PER_WEIGHT_READ, _PER_WEIGHT_ROUNDED = 8, 75
_PER_NODE_RUN, _PER_NODE_PLANNED = 250_000, 20_000_000


class Stopped(Exception):
    why: str


class OutOfTime(Stopped):
    why = "time"
    so_far: Any = None  # the comparison that it ended, if it ended one


class OutOfBudget(Stopped):
    why = "budget"


class Deadline:
    def __init__(self, seconds: float | None) -> None:
        self._end = math.inf if seconds is None else time.monotonic() + seconds

    def part(self, share: float = 1, *, but: float = 0) -> "Deadline":
        """Gives this share of the time that is left, less some seconds for work that must follow."""
        return Deadline((self._end - time.monotonic()) * share - but if share else 0)

    def leaves(self, seconds: float) -> bool:
        return time.monotonic() + seconds <= self._end

    def check(self, *_: object) -> None:
        """It also serves as a listener to progress, which interrupts long work."""
        if not self.leaves(0):
            raise OutOfTime


class Budget:
    """Pays for mending, the other type and second figures: as much as the first check cost, or `SMALL_CHECK`."""

    def __init__(self, deadline: Deadline) -> None:
        self.left_out: dict[str, Diagnostic] = {}  # by job
        self.deadline, self._started = deadline, time.monotonic()
        self._left, self._per_batch, self._per_plan = SMALL_CHECK, 0.0, 0.0
        self._first_verdict: Diagnostic | None = None
        self._is_open = self._is_paying = self._is_interrupted = False

    def open(self, model: Model, work: Work, batches: int, verdict: Diagnostic) -> None:
        """Takes the prices from the first check, in which the original did this `work`. Later checks change nothing."""
        if self._is_open or not batches:
            return
        weights, nodes = sum(weight.size for weight in model.weights()), sum(1 for _ in model.graph.walk())
        per_run = weights * _PER_WEIGHT_READ + nodes * _PER_NODE_RUN
        running = work.multiply_adds.total() + work.results * _PER_RESULT + work.runs * per_run
        self._per_batch, self._per_plan = running / batches, weights * _PER_WEIGHT_ROUNDED + nodes * _PER_NODE_PLANNED
        self._left, self._is_open = max(SMALL_CHECK, self._per_plan + 2 * running), True
        self._first_verdict = verdict if verdict.figures["verdict"] != "pass" or running > SMALL_CHECK / 10 else None
        self.deadline = self.deadline.part(but=time.monotonic() - self._started)  # the result may need one more check

    def affords(self, *, batches: float = 0, plans: int = 0) -> bool:
        """Whether it pays for running one model on so many batches, and for making so many plans."""
        return batches * self._per_batch + plans * self._per_plan <= self._left

    def spend(self, *, batches: float = 0, plans: int = 0) -> None:
        """Outside a job, the user has asked for the work, and it is free."""
        if not self._is_paying:
            return
        if not self.affords(batches=batches, plans=plans):
            raise OutOfBudget
        self._left -= batches * self._per_batch + plans * self._per_plan
        self.announce()

    def announce(self) -> None:
        """Gives the user the first verdict, before they wait for a better one."""
        if self._first_verdict:
            progress.tell(self._first_verdict)
            self._first_verdict = None

    @contextmanager
    def job(self, name: str, *flags: str, is_asked: bool = False) -> Iterator[None]:
        """Ends the block quietly if the budget or the time runs out, or at Ctrl-C. The `flags` would have it done."""
        was_paying, self._is_paying = self._is_paying, not is_asked
        self.left_out.pop(name, None)
        try:
            with progress.listening(self._check):
                yield
        except (Stopped, KeyboardInterrupt) as stop:
            if was_paying and not isinstance(stop, OutOfBudget):  # the job around it ends too
                raise
            self._is_interrupted |= isinstance(stop, KeyboardInterrupt)
            why = stop.why if isinstance(stop, Stopped) else "interrupt"
            self.left_out[name] = note("left_out", job=name, why=why, flags=flags)
        finally:
            self._is_paying = was_paying

    def interrupt(self) -> None:
        """After Ctrl-C, no further job is done."""
        self._is_interrupted = True

    def _check(self, *_: object) -> None:
        if self._is_interrupted:
            raise KeyboardInterrupt
        self.deadline.check()
