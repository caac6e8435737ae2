"""Runs a model: a flat loop over a dict of values."""

import math
from collections import deque
from collections.abc import Generator, Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from bf16conv.backends.emulator import carrier, control, kernels
from bf16conv.backends.emulator.arithmetic import Arithmetics
from bf16conv.backends.emulator.engine import Engine, conform, run_kernel
from bf16conv.backends.emulator.fragment import Fragment, fragment, operands, with_shapes
from bf16conv.backends.emulator.schedule import Segment, schedule
from bf16conv.backends.interface import Backend, Counted, Emulation, Event, Feed, Kernel, Machine, Outputs, State, Work
from bf16conv.ir.graph import Graph, Model, Names, Node, Value, present
from bf16conv.ir.inference import infer_types
from bf16conv.ir.ops import HEAVY, RANDOM, RUNNING_BODIES
from bf16conv.ir.work import Dims, multiply_adds
from bf16conv.passes.builder import Builder
from bf16conv.passes.cut import cut_before
from bf16conv.passes.expand import EXPANSIONS
from bf16conv.passes.fused import EXPANSION_OPSET
from bf16conv.support import progress
from bf16conv.support.errors import ExecutionError, brief
from bf16conv.support.memory import free_memory

_SEGMENT_BYTES = 128 << 20  # of weights, as float32; a model that streams holds this many at a time
_COPIED_BYTES = 1 << 30  # a larger model's float32 weights are used in place, and the system's file cache keeps them
_KEPT_SHARE = 1 / 4  # of the free memory; the original, a conversion and a trial may all be open at once


class Runner(Emulation):
    def __init__(self, model: Model, engine: Engine, shared: dict[object, Any] | None = None) -> None:
        """The runners of one search's trials may have the weights that they build in common, in `shared`."""
        self.model, self.engine, self._shared = model, engine, shared
        self.entered: set[Graph] = set()  # the bodies that have run
        needed = sum(4 * weight.size for weight in model.weights())
        self.streams = needed > _SEGMENT_BYTES and needed > _KEPT_SHARE * free_memory()
        self._maps = self.streams or needed > _COPIED_BYTES
        self._stored: dict[Value | None, Any] = {}
        self._lent: dict[Value, Any] = {}  # the weights of one segment, while all the batches go through it
        self._kernels: dict[Node, Kernel] = {}
        self.arithmetic = Arithmetics(model, model.target)
        self._schedules: dict[tuple[Graph, bool], list[Segment]] = {}
        # By order, since a conversion may rename a node but does not reorder it.
        self._seeds = {node: i for i, node in enumerate(n for n in model.graph.walk() if n.kind in RANDOM)}

    def run(self, feed: Feed) -> dict[str, Any]:
        return self.finish(self.start(feed, by_node=False))

    def run_some(self, feeds: Sequence[Feed], room: int) -> Sequence[Outputs | ExecutionError]:
        if not self.streams or len(feeds) == 1:
            return super().run_some(feeds, room)
        states, segments = [self.start(feed, by_node=False) for feed in feeds], self.segments(self.model.graph, False)
        for stop, segment in enumerate(segments, 1):
            self._lent = {value: self.constant(value) for value in segment.inputs if value.weight}
            left = room
            for index, state in enumerate(states):
                try:
                    deque(self.events(state, stop), maxlen=0)
                except ExecutionError as error:  # a later batch fails again when it is the first
                    left, states = -1, states[:index]
                    if not states:
                        self._lent = {}
                        return [error]
                if (left := left - sum(getattr(held, "nbytes", 0) for held in state.values.values())) < 0:
                    del states[index + 1 :]
                    break
            self._lent = {}
        return [self.finish(state) for state in states]

    def start(self, feed: Feed, *, by_node: bool = True) -> State:
        given = (value for value in self.model.graph.inputs if value.name in feed or not value.overridable)
        values = {value: carrier.to_carrier(value, feed.get(value.name)) for value in given}
        return State(values, by_node, work=Work(runs=1) if self.counts_work else None)

    def events(self, state: State, stop: int | None = None) -> Iterator[Event]:
        try:
            segments = self.segments(self.model.graph, state.by_node)
            for segment in segments[state.position : stop]:
                yield from self._segment(segment, state)
                state.position += 1
                if not state.by_node or state.position % 32 == 0:
                    progress.advance_within(state.position / len(segments))
        except ExecutionError as error:
            raise type(error)(f"{self.model.label}: {error}") from error

    def positions(self) -> dict[Node, int]:
        return {
            node: index
            for index, segment in enumerate(self.segments(self.model.graph, by_node=True))
            for node in Graph([], [], segment.nodes).walk()
        }

    def finish(self, state: State) -> dict[str, Any]:
        deque(self.events(state), maxlen=0)
        outputs = {value.name: self.read(value, state) for value in self.model.graph.outputs}
        if state.work:
            (outputs := Counted(outputs)).work = state.work
        return outputs

    def segments(self, graph: Graph, by_node: bool) -> list[Segment]:
        if (graph, by_node) not in self._schedules:
            running = graph if by_node else replace(graph, nodes=[n for n in graph.nodes if n not in self._steady])
            self._schedules[graph, by_node] = schedule(
                running, lambda n: not by_node and self._joins(n), _SEGMENT_BYTES
            )
        return self._schedules[graph, by_node]

    def read(self, value: Value | None, state: State) -> Any:
        return None if value is None else state.values[value] if value in state.values else self.constant(value)

    def constant(self, value: Value) -> Any:
        if value in self._stored:
            return self._stored[value]
        if value in self._lent or (self._maps and value.weight and value.weight.is_mappable):
            return self._lent[value] if value in self._lent else self._built(value, mapped=True)
        if self._shared is None or self.streams or not (key := self._recipe(value)):
            array = self._built(value)
        elif (array := self._shared.get(key)) is None:
            array = self._shared[key] = self._built(value)
        if not self.streams or array.nbytes < 4096:
            self._stored[value] = array
            array.flags.writeable = False
        return array

    def kernel(self, node: Node) -> Kernel:
        if node not in self._kernels:
            self._kernels[node] = partial(run_kernel, node, self.engine.kernel(node, self._as_graph))
        return self._kernels[node]

    def is_steady(self, node: Node) -> bool:
        return node in self._steady

    @cached_property
    def _steady(self) -> set[Node]:
        """The nodes that only recast or rearrange a weight. Their results are kept, as the weights are."""
        found: set[Node] = set()
        for node in () if self.streams else self.model.graph.walk():
            value = node.inputs[0] if node.kind in {"Cast", "Transpose", "Identity"} else None
            if value and value.is_real and (value.producer in found or (value.constant and value.constant.is_large)):
                found.add(node)
        return found

    def _recipe(self, value: Value) -> object:
        """What tells two large weights apart among the conversions of one model. None for any other constant."""
        if (node := value.producer) and node in self._steady and node.inputs[0]:
            return node.id, value.type, self._recipe(node.inputs[0])
        if not (weight := value.weight) or not weight.is_large:
            return None
        filters = weight.filters and (weight.filters.means is None, weight.filters.bias is None)
        return value.name, value.type, filters, None if weight.scale is None else weight.scale.tobytes()

    def _built(self, value: Value, *, mapped: bool = False) -> Any:
        if (node := value.producer) and node in self._steady and node.inputs[0]:
            return self.arithmetic(node).compute(self.kernel(node), [self._built(node.inputs[0])])[0]
        try:
            return carrier.stored(value, mapped=mapped or (self._maps and bool(value.format)))
        except (ValueError, IndexError, MemoryError) as error:
            raise ExecutionError(f"tensor {value.name!r} cannot be built: {brief(error)}") from error

    def _joins(self, node: Node) -> bool:
        same_opset = node.version == self.model.opsets[node.domain]
        return same_opset and not node.bodies and self.engine.uses_runtime(node) and self.arithmetic(node).is_plain

    def _segment(self, segment: Segment, state: State) -> Iterator[Event]:
        if len(segment.nodes) > 1 and not segment.refused and segment.outputs:
            self._as_session(segment, state)
        if len(segment.nodes) == 1 or segment.refused:
            parts = [segment]
            if segment.refused:
                parts = schedule(Graph([], segment.outputs, segment.nodes), lambda node: False, 0)
            for part in parts:
                yield from self._node(part.nodes[0], state)
                _drop(part.expired, state)
        _drop(segment.expired, state)

    def _as_session(self, segment: Segment, state: State) -> None:
        small = [value for value in segment.inputs if value.constant and not value.constant.is_large]
        fed = {v: self.read(v, state) for v in segment.inputs if not v.constant or v.constant.is_large}
        heavy = [node for node in segment.nodes if node.kind in HEAVY] if self.counts_work else []
        sized = list(dict.fromkeys(value for node in heavy for value in present((*node.inputs, node.output(0)))))
        try:
            if segment.session is None:
                constants = {value: self.constant(value) for value in small}
                # Opset 22 only added bfloat16, which is gone here, and some ops have no kernel there.
                opsets = self.model.opsets | {"": 21 if self.model.opset in {0, 22} else self.model.opset}
                model = fragment(
                    segment.nodes, fed, segment.outputs, opsets, constants=constants, arithmetic=self.arithmetic
                )
                segment.session = Fragment(with_shapes(model, sized))
            results = segment.session.run(None, {value.name: held for value, held in fed.items()})
        except Exception:  # node by node, it either runs or names the node that fails
            segment.refused = True
        else:
            state.values.update(zip(segment.outputs, results, strict=False))
            shapes: dict[Value | None, Dims] = dict(
                zip(sized, (each.tolist() for each in results[len(segment.outputs) :]), strict=True)
            )
            for node in heavy:
                _count(state, node, [shapes.get(value, ()) for value in node.inputs], shapes.get(node.output(0), ()))

    def _node(self, node: Node, state: State) -> Iterator[Event]:
        if node.kind in RUNNING_BODIES:
            inputs = [self.read(value, state) for value in node.inputs]
            outputs = yield from control.interpret(node, inputs, lambda g, x: self._call(g, x, state), state.counts)
        else:
            inputs = [self.read(value, state) for value in operands(node)]
            kernel = partial(run_kernel, node, self._drawing(node, state)) if node.kind in RANDOM else self.kernel(node)
            if override := state.overrides.get(node):
                outputs = override(kernel, inputs)
            elif node in self._steady and (made := node.outputs[0]) and self._is_untouched(node.inputs[0], state):
                outputs = [self.constant(made)]
            else:
                outputs = self.arithmetic(node).compute(kernel, inputs)
            if state.work and node.kind in HEAVY:
                _count(state, node, [np.shape(held) for held in inputs], np.shape(outputs[0]))
        state.values.update((value, held) for value, held in zip(node.outputs, outputs, strict=False) if value)
        yield Event(node, inputs, outputs)

    def _is_untouched(self, value: Value | None, state: State) -> bool:
        """Whether it is still the weight, which no probe has changed."""
        return value not in state.values or state.values[value] is self._stored.get(value)

    def _call(self, body: Graph, inputs: list[Any], state: State) -> Generator[Event, None, list[Any]]:
        self.entered.add(body)
        state.values.update(zip(body.inputs, inputs, strict=True))
        for segment in self.segments(body, state.by_node):
            yield from self._segment(segment, state)
        return [self.read(value, state) for value in body.outputs]

    def _drawing(self, node: Node, state: State) -> Kernel:
        state.counts[node] += 1
        seed = (self._seeds[node], state.counts[node])
        return lambda inputs: conform(node, tuple(kernels.draw(node, np.random.default_rng(seed), inputs)))

    def _as_graph(self, node: Node) -> Kernel:
        builder = Builder(node, EXPANSION_OPSET, Names(), Names())
        EXPANSIONS[node.kind](builder)
        graph = Graph(present(node.inputs), present(node.outputs), builder.nodes)
        definition = Model(graph, {"": EXPANSION_OPSET}, type(self.model.source)(), {})
        infer_types(definition)
        runner = Runner(definition, self.engine)

        def compute(inputs: list[Any]) -> list[Any]:
            results = runner.run({value.name: held for value, held in zip(node.inputs, inputs, strict=True) if value})
            return [value and results[value.name] for value in node.outputs]

        return compute


def _count(state: State, node: Node, inputs: Sequence[Dims], output: Dims) -> None:
    if state.work:
        state.work.multiply_adds[node.id] += multiply_adds(node, inputs, output)
        state.work.results += math.prod(output)


def _drop(values: list[Value], state: State) -> None:
    for value in values:
        state.values.pop(value, None)


class Emulator(Backend):
    title, how = "The emulator", "emulated"

    def __init__(self, engine: Engine, shared: dict[object, Any] | None = None, *, cuts: bool = False) -> None:
        """All the models that it opens share the engine's kernels. If it `cuts`, it runs them as far as those go."""
        self.name, self.engine, self._shared, self._cuts = engine.name, engine, shared, cuts

    def open(self, model: Model) -> Runner:
        return Runner(self.runnable(model), self.engine, self._shared)

    def unknown_nodes(self, model: Model) -> list[Node]:
        return list(filter(self.engine.lacks_kernel, model.graph.nodes))

    def runnable(self, model: Model) -> Model:
        return cut_before(model, unknown) if self._cuts and (unknown := self.unknown_nodes(model)) else model

    def machine(self) -> Machine:
        return Machine(how="emulated")

    def for_trials(self) -> "Emulator":
        return Emulator(self.engine, {}, cuts=self._cuts)
