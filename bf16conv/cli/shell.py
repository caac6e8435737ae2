"""How a command meets the terminal: errors, exit codes and progress bars."""

import gc
import io
import logging
import signal
import sys
import time
import traceback
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import click

from bf16conv.support import progress
from bf16conv.support.collector import collector_paused
from bf16conv.support.diagnostics import Diagnostic
from bf16conv.support.errors import Error, printable

BAD_INPUT, BUG, INTERRUPTED = 2, 3, 130
_PATIENCE = 0.3  # seconds before a bar appears
_FIRST_LINE, _LONGEST_SILENCE = 10.0, 60.0
_ENOUGH_TO_TELL = 0.015  # of a task, for the time that the rest will take


class Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="backslashreplace")
        try:
            return super().invoke(ctx)
        except Error as error:
            _stop(f"Error: {error}", BAD_INPUT)
        except MemoryError:
            _stop("Error: out of memory", BAD_INPUT)
        except KeyboardInterrupt:
            _stop("Interrupted.", INTERRUPTED)
        except (click.ClickException, click.exceptions.Exit, BrokenPipeError):
            raise
        except Exception:  # Python's own exit code, 1, would read as a failed accuracy check
            traceback.print_exc()
            _stop("This is a bug in bf16conv.", BUG)


def _stop(message: str, code: int) -> None:
    click.echo(printable(message), err=True)
    sys.exit(code)


@contextmanager
def working() -> Iterator[None]:
    """Shows progress on stderr, and lets a termination or a closed terminal clean up as Ctrl-C does."""
    with ExitStack() as stack:
        for ending in (getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)):
            if signal.getsignal(ending) is not signal.SIG_IGN:  # as it is under nohup
                stack.callback(signal.signal, ending, signal.signal(ending, signal.default_int_handler))
        stack.enter_context(progress.listening(_Bar(stack) if sys.stderr.isatty() else _Lines(), _tell))
        yield


@contextmanager
def keeping_everything() -> Iterator[None]:
    """For a job whose objects all live until the process ends: no collection scans them, now or at the exit."""
    with collector_paused():
        try:
            yield
        finally:
            gc.freeze()


class _Echo(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        click.echo(printable(record.getMessage()), err=True)


@contextmanager
def log_to_stderr() -> Iterator[None]:
    logger = logging.getLogger("bf16conv")
    handlers, level = logger.handlers, logger.level
    logger.handlers = [_Echo()]
    logger.setLevel(logging.DEBUG)
    try:
        yield
    finally:
        logger.handlers = handlers
        logger.setLevel(level)


class _Bar:
    def __init__(self, stack: ExitStack) -> None:
        self._stack, self._start = stack, time.monotonic()
        self._bar: Any = None

    def __call__(self, task: str, done: float, total: float | None) -> None:
        if self._bar is None:
            if time.monotonic() - self._start < _PATIENCE:
                return
            from rich.console import Console
            from rich.progress import Progress

            self._bar = self._stack.enter_context(Progress(console=Console(stderr=True), transient=True))
        if not self._bar.tasks or self._bar.tasks[0].description != task:
            for finished in self._bar.task_ids:
                self._bar.remove_task(finished)
            self._bar.add_task(task, total=total)
        self._bar.update(self._bar.task_ids[0], completed=done, total=total)


class _Lines:
    """For a log: a line after 10 seconds, then each time that the wait has doubled, and at least once a minute."""

    def __init__(self) -> None:
        self._start, self._due = time.monotonic(), _FIRST_LINE
        self._began = "", 0.0, self._start  # the task, how much of it was done, and when

    def __call__(self, task: str, done: float, total: float | None) -> None:
        now = time.monotonic()
        if task != self._began[0] or done < self._began[1]:
            self._began = task, done, now
        if (waited := now - self._start) >= self._due:
            self._due, (_, before, since) = waited + min(waited, _LONGEST_SILENCE), self._began
            line = f"{task}: {f'{done / total:.0%}' if total else f'{done:.0f} done'} ({waited:.0f} s"
            if total and done - before >= total * _ENOUGH_TO_TELL:
                line += f", about {(total - done) * (now - since) / (done - before):.0f} s left"
            click.echo(f"{line})", err=True)


def _tell(news: Diagnostic) -> None:
    from bf16conv.report.sentences import sentence

    click.echo(printable(sentence(news)), file=sys.stderr)  # the bar replaces that stream, to stay below its lines
