"""What the rest of the package knows of anything that runs a model."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Self

from bf16conv.backends.timing import seconds_per_call
from bf16conv.support.diagnostics import Diagnostic
from bf16conv.support.errors import ExecutionError

if TYPE_CHECKING:  # a runtime's own process starts faster without onnx
    from bf16conv.ir.graph import Graph, Model, Node, Value

Feed = Mapping[str, Any]
Outputs = Mapping[str, Any]
Kernel = Callable[[list[Any]], list[Any]]  # computes one node in float32
Override = Callable[[Kernel, list[Any]], list[Any]]  # computes a node in place of its kernel
How = Literal["emulated", "measured", "recorded"]


@dataclass(frozen=True, kw_only=True)
class Machine:
    """What a verdict rests on. A part that is not known is None."""

    how: How
    runtime: str | None = None
    version: str | None = None
    device: str | None = None


class KernelTime(NamedTuple):
    """One step of a runtime's own profile."""

    names: str  # whatever it tells of the nodes and tensors that it stands for; a fused kernel has several
    seconds: float
    is_product: bool = False  # it holds a MatMul or a Conv, although it may be named after a later node


class Session(ABC):
    """One model, ready to run."""

    model: Model
    entered: Collection[Graph] | None = None  # the bodies that have run; None if the backend cannot tell
    streams = False  # it reads its weights again for each run, so batches had better share one

    @abstractmethod
    def run(self, feed: Feed) -> dict[str, Any]:
        """The outputs by name, with 16-bit ones widened to float32. Raises ExecutionError."""

    def run_some(self, feeds: Sequence[Feed], room: int) -> Sequence[Outputs | ExecutionError]:
        """Runs the first feed, and those after it that can share its weights within `room` bytes."""
        try:
            return [self.run(feeds[0])]
        except ExecutionError as error:
            return [error]

    def seconds(self, feed: Feed, repeats: int) -> float:
        """Of one run, on average."""
        return seconds_per_call(partial(self.run, feed), repeats)

    def profile(self, feed: Feed) -> list[KernelTime]:
        """Of one typical run. Empty if the backend has no profiler."""
        return []

    def trace(self, feed: Feed, names: Collection[str]) -> dict[str, Any]:
        """These tensors of the main graph, from a real runtime."""
        raise NotImplementedError

    def fallback(self) -> list[tuple[str, str]] | None:
        """The name and op of each node that the device left to the CPU. None on a CPU, or if it is not known."""
        return None

    def emulation(self) -> Emulation | None:
        """The session itself, if its runs can be followed and changed node by node."""
        return None

    def close(self) -> None:  # noqa: B027 (only some sessions hold anything)
        """Frees what the session holds outside Python."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class Event(NamedTuple):
    """A node that has just run."""

    node: Node
    inputs: list[Any]
    outputs: list[Any]


@dataclass
class Work:
    """What some runs computed."""

    multiply_adds: Counter[str] = field(default_factory=Counter)  # by the node's id
    results: int = 0  # elements that those nodes made
    runs: int = 0

    def add(self, other: Work) -> None:
        self.multiply_adds.update(other.multiply_adds)
        self.results, self.runs = self.results + other.results, self.runs + other.runs


class Counted(dict[str, Any]):
    """The outputs of a run whose work was counted."""

    work: Work


@dataclass
class State:
    """One emulated run in progress. A fork resumes from the same place."""

    values: dict[Value, Any]
    by_node: bool = False  # node by node, so that every tensor can be seen or changed
    overrides: Mapping[Node, Override] = field(default_factory=dict)
    position: int = 0
    counts: Counter[Node] = field(default_factory=Counter)  # of iterations and random draws
    work: Work | None = None  # if it is counted

    def fork(self, overrides: Mapping[Node, Override]) -> State:
        return replace(self, values=dict(self.values), counts=self.counts.copy(), overrides=overrides, work=None)


class Emulation(Session):
    """A session whose runs can be followed and changed node by node."""

    entered: Collection[Graph]
    counts_work = False  # set it before the first run, and the outputs are `Counted`

    def emulation(self) -> Emulation:
        return self

    @abstractmethod
    def start(self, feed: Feed) -> State: ...

    @abstractmethod
    def events(self, state: State, stop: int | None = None) -> Iterator[Event]:
        """Runs on, up to the position `stop`."""

    @abstractmethod
    def finish(self, state: State) -> dict[str, Any]:
        """Runs to the end, and returns the outputs."""

    @abstractmethod
    def positions(self) -> Mapping[Node, int]:
        """Where a run reaches each node, or the node whose body holds it."""

    @abstractmethod
    def constant(self, value: Value) -> Any: ...

    @abstractmethod
    def kernel(self, node: Node) -> Kernel:
        """Computes the node in float32. Raises ExecutionError."""

    @abstractmethod
    def is_steady(self, node: Node) -> bool:
        """Whether it only recasts or rearranges a weight, and so gives the same in every run."""


class Backend(ABC):
    name: str
    title: str  # for messages
    how: How
    runs = True  # or it only tells whether a file loads

    @abstractmethod
    def open(self, model: Model) -> Session:
        """Raises Error if the backend is not installed."""

    @abstractmethod
    def machine(self) -> Machine: ...

    def for_trials(self) -> Backend:
        """For many conversions of one model, which may then share what they have in common."""
        return self

    def accuracy_caveats(self, dtype: str) -> Iterator[Diagnostic]:
        """What keeps a run here from showing the type's real arithmetic."""
        return iter(())

    def speed_caveats(self, dtype: str) -> Iterator[Diagnostic]:
        return iter(())

    def shows_speed(self, dtype: str) -> bool:
        """Whether its times say anything of the hardware that the type is meant for."""
        return False

    def in_float32(self) -> Backend:
        """The same backend, told to compute float32 nodes in float32 where that is not its default."""
        return self

    def rivals(self) -> Mapping[str, Backend]:
        """By name, the runtime's own ways to speed up a float32 model. A conversion is timed against them."""
        return {}
