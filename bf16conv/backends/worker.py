"""An object in a process of its own, so that a runtime that crashes or hangs cannot take ours with it."""

import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
import time
import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import IO, Any

from bf16conv.support.errors import Error, brief


class Unavailable(Error):
    """The runtime is not installed, or has no device."""


class Crashed(Exception):
    """The process ended in the middle of a call."""


class TimedOut(Exception):
    """A call took too long, and the process was stopped."""


class Worker:
    def __init__(self) -> None:
        command = [sys.executable, "-P", "-c", f"from {__name__} import serve; serve()"]
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
        pipe = subprocess.PIPE
        self._process = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=pipe, env=environment)
        self.close = weakref.finalize(self, _stop, self._process)

    def make(self, seconds: float, factory: Callable[..., Any], *arguments: Any) -> None:
        """Builds the object that later calls go to."""
        self._exchange(seconds, (factory, arguments))

    def call(self, seconds: float, method: str, *arguments: Any) -> Any:
        return self._exchange(seconds, (method, arguments))

    def _exchange(self, seconds: float, request: object) -> Any:
        process, started = self._process, time.monotonic()
        assert process.stdin and process.stdout
        timer = threading.Timer(seconds, process.kill)
        timer.start()
        try:
            _send(process.stdin, request)
            error, result = pickle.load(process.stdout)
        except BaseException as interruption:  # after Ctrl-C too, the next answer would belong to this request
            self.close()
            if not isinstance(interruption, EOFError | OSError | pickle.UnpicklingError):
                raise
            late = time.monotonic() - started >= seconds
            raise (TimedOut(f"it gave no answer in {seconds:g} seconds") if late else Crashed("it crashed")) from None
        finally:
            timer.cancel()
        if error:
            raise error
        return result


def serve() -> None:
    _end_with_parent()
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent decides what Ctrl-C ends
    requests = os.fdopen(0, "rb")
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # runtimes print to stdout
    held = None
    while requests.peek(1):
        try:
            what, arguments = pickle.load(requests)
            if callable(what):
                held, result = what(*arguments), None
            else:
                result = getattr(held, what)(*arguments)
            _send(answers, (None, result))
        except ImportError as error:  # installed, but broken
            _send(answers, (Unavailable(f"the runtime cannot be imported: {brief(error)}"), None))
        except Error as error:
            _send(answers, (error, None))
        except Exception as error:  # the runtimes' exceptions share no base class, and may not pickle
            _send(answers, (RuntimeError(str(error) or type(error).__name__), None))


def take_printed() -> str:
    """In a worker's process, returns what its libraries have printed since the last call."""
    with open(2, "r+", errors="replace", closefd=False) as log:
        log.seek(0)
        text = log.read()
        log.truncate(log.seek(0))
    return text


def _end_with_parent() -> None:
    """Has the kernel end this process, even inside a runtime's call, once the parent's end of stderr closes."""
    lifeline = os.dup(2)
    with tempfile.TemporaryFile() as log:  # for `take_printed`
        os.dup2(log.fileno(), 2)
    if sys.platform == "linux":
        import fcntl

        fcntl.fcntl(lifeline, fcntl.F_SETOWN, os.getpid())
        fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)


def _send(pipe: IO[bytes], message: object) -> None:
    pipe.write(pickle.dumps(message, protocol=5))
    pipe.flush()


def _stop(process: "subprocess.Popen[bytes]") -> None:
    process.kill()
    with suppress(OSError), process:  # closes the pipes, and waits
        pass
