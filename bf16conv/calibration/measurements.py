"""Runs a model in float32 for what its plan needs: its tensors' extremes, its Convs' input levels, and its work."""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence, Sized
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from bf16conv.backends.interface import Counted, Emulation, Feed, Kernel, Outputs
from bf16conv.config.rules import InputLevels
from bf16conv.conversion.build import Candidate
from bf16conv.conversion.summary import MultiplyAdds
from bf16conv.ir.graph import Model, Node, Value, present
from bf16conv.ir.ops import HEAVY
from bf16conv.numerics.formats import Array
from bf16conv.support import progress
from bf16conv.support.errors import ExecutionError
from bf16conv.synthetic.values import table_ends
from bf16conv.verify.comparison import Comparison
from bf16conv.verify.evaluator import Evaluator

_INFINITY = 0x7F800000  # as float32's bits
PartialSums = Callable[[Kernel, list[Any], list[Any]], float]  # the largest, from a node's kernel, inputs and outputs


@dataclass
class Extremes:
    watched: Collection[Value]  # for their smallest values too
    peaks: dict[Value, float] = field(default_factory=dict)  # the largest finite magnitude
    least: dict[Value, float] = field(default_factory=dict)  # the smallest magnitude but 0
    signed: set[Value] = field(default_factory=set)  # those watched that were ever negative

    def see(self, values: Iterable[Value | None], arrays: Iterable[object]) -> None:
        for value, held in zip(values, arrays, strict=False):
            if value and isinstance(held, np.ndarray) and held.dtype == np.float32:
                lowest = float(held.min(initial=math.inf))
                self.peaks[value] = max(self.peaks.get(value, 0.0), _peak(held, lowest))
                if value in self.watched and value not in self.signed:
                    self.signed.update([value] if lowest < 0 else ())
                    least = lowest if lowest > 0 or lowest < 0 else _least_positive(held)
                    self.least[value] = min(self.least.get(value, math.inf), least)


def extremes(
    model: Model, evaluator: Evaluator, watched: Collection[Value], sums: Mapping[Node, PartialSums]
) -> Extremes:
    """Of each input and result: on the batches, and on the ends of the tables that their ids index.

    The peak of a node in `sums` is at least that of its partial sums.
    """
    # If no pass has changed the model, this is also the original's run, and the check needs no other.
    is_original = model.graph is evaluator.reference.model.graph
    runner = evaluator.reference if is_original else evaluator.check.emulator.open(model)
    batches, stepping = evaluator.batches, evaluator.stepping()
    found, covering = Extremes(watched), list[Feed]()  # between them, these feeds enter every body that any does

    def run(feed: Feed) -> Outputs:
        state = runner.start(feed)
        found.see(state.values, state.values.values())
        for event in runner.events(state):
            found.see(event.node.outputs, event.outputs)
            if largest := sums.get(event.node):
                peak, made = (
                    largest(runner.kernel(event.node), event.inputs, event.outputs),
                    present(event.node.outputs)[0],
                )
                found.peaks[made] = max(found.peaks[made], peak)
        return runner.finish(state)

    for number, batch in enumerate(batches):
        feed: Feed = batch.feed
        for step in stepping.steps(batch):
            entered = len(runner.entered)
            try:
                with progress.during(
                    "Measuring ranges", number, len(batches) if isinstance(batches, Sized) else None, step.number == 0
                ):
                    outputs = run(feed)
            except ExecutionError:
                if step.is_optional:
                    break
                raise
            if is_original:
                evaluator.remember(batch, step.number, outputs)
            if not covering or len(runner.entered) > entered:
                covering.append(feed)
            feed = stepping.next_feed(batch, step, feed, outputs, outputs)
    really_entered = set(runner.entered)
    for made_up in (each for feed in covering for each in table_ends(runner.model, feed)):
        with suppress(ExecutionError):  # the model may refuse ids that the user never gave
            run(made_up)
    runner.entered = really_entered  # no comparison has those inputs
    return found


def _least_positive(values: Array) -> float:
    """Positive floats sort as their bits do, and less one, a zero comes last. A masked minimum is far slower."""
    bits = min(int((values.reshape(-1).view(np.uint32) - np.uint32(1)).min()) + 1, _INFINITY)
    return float(np.uint32(bits).view(np.float32))


def _peak(values: Array, lowest: float) -> float:
    peak = max(values.max(initial=0), -lowest)
    return float(peak if np.isfinite(peak) else np.abs(values[np.isfinite(values)]).max(initial=0))


def measure_levels(exact: Emulation, convs: set[Node], feeds: Sequence[Feed]) -> dict[str, InputLevels]:
    """To three digits, which is what a rule file keeps."""
    moments: defaultdict[Node, list[Array]] = defaultdict(list)
    for feed in feeds:
        for node, inputs, _ in exact.events(exact.start(feed)):
            if node in convs and (x := inputs[0]).size and len(moments[node]) < 64:
                axes = (0, *range(2, x.ndim))
                moments[node].append(np.array([x.mean(axes), np.square(x).mean(axes)], np.float64))
    found = {}
    for node, seen in moments.items():
        means, squares = np.mean(seen, axis=0)
        if np.isfinite(squares).all():
            deviation = np.sqrt(np.maximum(squares - means**2, 0).mean())
            found[node.id] = InputLevels(tuple(map(_short, means)), _short(deviation))
    return found


def _short(number: float) -> float:
    return float(f"{number:.3g}")


def count_work(converted: Candidate, evaluator: Evaluator, found: Comparison) -> MultiplyAdds | None:
    """Takes the check's counts, unless a pass has made new heavy nodes. If all have one type, none is needed."""
    model = converted.analysis.model
    heavy = [node for node in model.graph.walk() if node.kind in HEAVY]
    if not found.batches or len({node in converted.plan.narrow for node in heavy}) < 2:
        return None
    if {(node.id, node.op) for node in heavy} <= {(node.id, node.op) for node in evaluator.original.graph.walk()}:
        return +found.work.multiply_adds or None
    (runner := evaluator.check.emulator.open(model)).counts_work = True
    with suppress(ExecutionError):
        outputs = runner.run(evaluator.typical_feed())
        assert isinstance(outputs, Counted)
        return +outputs.work.multiply_adds or None
    return None
