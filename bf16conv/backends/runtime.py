"""A real runtime: it loads a file as it is, with no emulation. To add one, subclass `Runtime` and `Program`."""

from __future__ import annotations

import importlib.util
import os
import re
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any, TypedDict

import numpy as np

from bf16conv.backends.interface import Backend, Feed, KernelTime, Machine, Session
from bf16conv.backends.timing import seconds_per_call
from bf16conv.backends.worker import Crashed, TimedOut, Unavailable, Worker
from bf16conv.support.errors import Error, ExecutionError, TimeLimitError, brief

if TYPE_CHECKING:
    from bf16conv.config.targets import Target
    from bf16conv.ir.graph import Model


_TIMEOUT = "BF16CONV_TIMEOUT"  # the variable that holds the seconds for one load or one run
_TIMES_MEAN_NOTHING = {"no_bfloat16_instructions", "no_fast_kernels", "software_gpu"}
_PROFILED_RUNS = 7
_DRIVER = re.compile(r"libcuda\.so|libnvidia-ml|nvcuda\.dll|nvml\.dll|driver version is insufficient")
_SMALLEST = '<ir_version: 8, opset_import: ["": 13]> probe (float[1] x) => (float[1] y) { y = Relu (x) }'


class Sample(TypedDict):
    """Of one input, for a runtime that builds for given sizes."""

    shape: list[int]
    values: list[int]  # of a small integer input, which may hold a shape


Samples = Mapping[str, Sample]


class Program(ABC):
    """A file that a runtime has loaded. It lives in a process of its own, and may raise anything."""

    @abstractmethod
    def machine(self) -> Machine: ...

    def fallback(self) -> list[tuple[str, str]] | None:
        """As `Session.fallback`."""
        return None

    def run(self, feed: Feed) -> dict[str, Any]:
        """Inputs and outputs are arrays of the model's own types, bfloat16 included."""
        raise NotImplementedError

    def seconds(self, feed: Feed, repeats: int) -> float:
        return seconds_per_call(partial(self.run, feed), repeats)

    def profile(self, feed: Feed, runs: int) -> list[KernelTime]:
        """Every kernel of every run. Empty if the runtime has no profiler."""
        return []


class Runtime(Backend):
    how = "measured"
    module: str  # that must be installed
    install: str  # how to get it
    _machine: Machine | None = None

    @abstractmethod
    def load(self, path: str, samples: Samples) -> Program:
        """Called in the runtime's own process. `samples` are empty if no inputs are known."""

    def with_options(self, options: Mapping[str, str]) -> Runtime:
        raise Error(f"the engine {self.name} takes no options")

    def is_installed(self) -> bool:
        return importlib.util.find_spec(self.module) is not None

    def can_be_tried(self) -> bool:
        """Whether it is worth starting a process, unasked, to see if the runtime works."""
        return self.is_installed()

    def cannot_start(self, cause: str) -> Unavailable:
        cause = brief(Error(cause))
        if _DRIVER.search(cause):  # no package mends that
            return Unavailable(f"{self.title} cannot start: NVIDIA's driver is missing or too old ({cause})")
        return Unavailable(f"{self.title} cannot start ({cause}); {self.install}")

    def admit(self, feed: Feed) -> object:
        """Prepares later loads for a feed of this size. A file is loaded again when the answer changes."""
        return None

    def machine(self) -> Machine:
        """Raises Unavailable unless the runtime starts."""
        import onnx

        from bf16conv.ir.io.load import load

        if not self.is_installed():
            raise Unavailable(f"{self.title} is not installed; {self.install}")
        if not self._machine:
            with _RuntimeSession(self, load(onnx.parser.parse_model(_SMALLEST))) as session:
                try:
                    session.run({"x": np.zeros(1)})
                    self._machine = session.ask("machine")
                except ExecutionError as error:
                    raise self.cannot_start(str(error.__cause__ or error)) from error
        assert self._machine
        return self._machine

    def shows_speed(self, dtype: str) -> bool:
        return not any(caveat.code in _TIMES_MEAN_NOTHING for caveat in self.speed_caveats(dtype))

    def open(self, model: Model) -> Session:
        return _RuntimeSession(self.for_target(model.target), model)

    def for_target(self, target: Target | None) -> Runtime:
        """The runtime as a file's target says that its user opens it."""
        return self

    def try_file(self, path: Path, feed: Feed, worker: Worker, seconds: float) -> Machine:
        """Loads a file and, if the runtime `runs`, runs the feed. Raises what `Worker.call` does."""
        with closing(worker):
            worker.make(seconds, self.load, str(path.absolute()), samples_of(feed))
            if self.runs and feed:
                worker.call(seconds, "run", feed)
            machine: Machine = worker.call(seconds, "machine")
        return machine


class _RuntimeSession(Session):
    """Starts the runtime's process at the first run, and again after a crash.

    A model that is not known to be a file of its own is saved at once, so that no later change to a file reaches it.
    """

    def __init__(self, runtime: Runtime, model: Model) -> None:
        from bf16conv.ir.io.save import save

        self.model, self._runtime = model, runtime
        self._worker: Worker | None = None
        self._admitted: object = None
        self._folder = None if model.file else TemporaryDirectory()
        self._file = model.file or Path(self._folder.name if self._folder else "", "model.onnx")
        if self._folder:
            save(model, self._file, external=None)

    def run(self, feed: Feed) -> dict[str, Any]:
        from bf16conv.numerics.formats import widen

        outputs = self._call("run", feed)
        return {name: widen(held) if isinstance(held, np.ndarray) else held for name, held in outputs.items()}

    def seconds(self, feed: Feed, repeats: int) -> float:
        return float(self._call("seconds", feed, repeats))

    def profile(self, feed: Feed) -> list[KernelTime]:
        times = defaultdict(list)
        for kernel in self._call("profile", feed, _PROFILED_RUNS):
            times[kernel._replace(seconds=0)].append(kernel.seconds)
        # The median leaves out the first, slow run. In a loop, a kernel runs many times in each.
        return [kernel._replace(seconds=median(each) * len(each) / _PROFILED_RUNS) for kernel, each in times.items()]

    def trace(self, feed: Feed, names: Collection[str]) -> dict[str, Any]:
        """As further outputs, which may keep the runtime from fusing the nodes that make them."""
        model = self.model.copy()
        model.graph.outputs += [v for v in model.graph.values() if v.name in names and v not in model.graph.outputs]
        with self._runtime.open(model) as session:
            return session.run(feed)

    def fallback(self) -> list[tuple[str, str]] | None:
        return self.ask("fallback") if self._worker else None

    def ask(self, method: str, *arguments: Any) -> Any:
        """Calls the loaded Program."""
        assert self._worker
        with self._blaming():
            return self._worker.call(_patience(), method, *arguments)

    def close(self) -> None:
        if self._worker:
            self._worker.close()
        if self._folder:
            self._folder.cleanup()
        self._worker = None

    def _call(self, method: str, feed: Feed, *arguments: Any) -> Any:
        typed = in_own_types(self.model, feed)
        if (admitted := self._runtime.admit(typed)) != self._admitted and self._worker:
            self._worker.close()
            self._worker = None
        if not self._worker:
            self._admitted, worker = admitted, Worker()
            with self._blaming():
                worker.make(_patience(), self._runtime.load, str(self._file.absolute()), samples_of(typed))
            self._worker = worker
        return self.ask(method, typed, *arguments)

    @contextmanager
    def _blaming(self) -> Iterator[None]:
        try:
            yield
        except (RuntimeError, Crashed, TimedOut) as error:
            text = f"{self.model.label}: {self._runtime.title} cannot run it: {brief(error)}"
            if isinstance(error, TimedOut):
                raise TimeLimitError(f"{text}; set {_TIMEOUT} to wait longer") from error
            raise ExecutionError(text) from error
        finally:
            if self._worker and not self._worker.close.alive:
                self._worker = None


def from_extra(name: str) -> str:
    return f"run pip install '.[{name}]' in a clone of bf16conv"


def in_own_types(model: Model, feed: Feed) -> Feed:
    from bf16conv.ir.types import numpy_type

    types = {value.name: numpy_type(value.type) for value in model.graph.inputs if value.name in feed}
    with np.errstate(over="ignore"):
        return {name: feed[name] if dtype is None else np.asarray(feed[name], dtype) for name, dtype in types.items()}


def _patience() -> float:
    if not re.fullmatch(r"\d{1,6}(\.\d+)?", text := os.environ.get(_TIMEOUT, "600")):
        raise Error(f"{_TIMEOUT} must be a number of seconds, not {text!r}")
    return float(text)


def samples_of(feed: Mapping[str, Any]) -> Samples:
    return {
        name: Sample(shape=list(held.shape), values=held.ravel()[:8].tolist() if held.dtype.kind in "iub" else [])
        for name, held in feed.items()
        if hasattr(held, "dtype")
    }
