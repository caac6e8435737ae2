"""Runs two models on the same batches and collects how they differ."""

import itertools
import math
from collections import deque
from collections.abc import Generator, Iterable, Iterator, Sized
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from bf16conv.backends.interface import Counted, Feed, Outputs, Session, Work
from bf16conv.blame.culprits import Culprit
from bf16conv.blame.layers import Layer, Layers
from bf16conv.data.batches import BUILT_IN, CUT, Batch
from bf16conv.data.export import Export
from bf16conv.metrics.classes import Classes, classes_of
from bf16conv.metrics.difference import Difference, OutputError
from bf16conv.metrics.rows import ROW_SLACK, Lists, Rows
from bf16conv.steps.forcing import Expected
from bf16conv.steps.lockstep import Lockstep, Task, Wanted
from bf16conv.steps.stepping import ONCE, Decoding, Step, Stepping
from bf16conv.support import progress
from bf16conv.support.errors import ExecutionError, NoKernelError, TimeLimitError
from bf16conv.verify.agreement import BoxWatch, EntityWatch
from bf16conv.verify.budget import OutOfTime
from bf16conv.verify.coverage import Coverage, coverage, like_branches
from bf16conv.verify.drift import CacheError, CacheWatch, Drift, StepError
from bf16conv.verify.gate import Gate
from bf16conv.verify.generation import ConvertedFailed, Generating, Generation, TokenWatch
from bf16conv.verify.neighbours import Neighbours, NeighbourWatch
from bf16conv.verify.next_tokens import NextTokens, NextTokenWatch
from bf16conv.verify.task import Accuracy, OwnScore, TaskScore

_BLAMED_BATCHES = 2


class Run(NamedTuple):
    error: float
    batch: Batch
    feed: Feed  # the original's, at that step


class _Ran(NamedTuple):
    """One step of both models."""

    step: Step
    feeds: tuple[Feed, Feed]
    expected: Outputs
    actual: Outputs | ExecutionError


@dataclass(frozen=True, kw_only=True)
class Comparison:
    outputs: tuple[OutputError, ...] = ()
    lists: tuple[Rows, ...] = ()  # of these outputs, only the matched rows are compared
    batches: int = 0
    crash: str | None = None  # the converted model failed where the original ran
    timed_out: bool = False  # and that was all that the crash was
    cut_off: bool = False  # the user's time limit ended it
    work: Work = field(default_factory=Work, repr=False)  # the original's
    tasks: tuple[TaskScore, ...] = ()
    neighbours: Neighbours | None = None
    cut_short: int = 0  # samples of raw data that were too long for the model
    on_sentences: bool = False  # our own, for want of data
    steps: tuple[StepError, ...] = ()
    generation: Generation | None = None
    next_tokens: NextTokens | None = None  # of a decoder
    cache: tuple[CacheError, ...] = ()  # of a decoder that was stepped
    coverage: Coverage | None = None  # None if every converted node ran
    sees_branches: bool = True  # if not, `coverage` takes the converted model to go the reference's way
    layers: tuple[Layer, ...] = ()
    culprits: tuple[Culprit, ...] = ()
    first_non_finite: str | None = None
    worst: tuple[Run, ...] = field(default=(), repr=False)  # to look at again; a report does not hold them
    hardest: tuple[Batch, ...] = field(default=(), repr=False)  # nor these: the worst batch of each output

    @property
    def error(self) -> float:
        """The worst output's relative error, its share of mismatches, or the error that its changed rows equal."""
        errors = (math.inf if output.faults else Gate().value(output) or 0.0 for output in self.outputs)
        changes = (rows.changed / ROW_SLACK for rows in self.lists)
        return math.inf if self.crash else max((*errors, *changes), default=0.0)

    @property
    def builds_up(self) -> bool:
        """Whether most of the late steps' error is owed to earlier ones. One large error is no trend."""
        late = self.steps[len(self.steps) * 3 // 4 :]
        return bool(late) and min(step.rel_l2 for step in late) > 2 * self.steps[0].rel_l2

    def gated_score(self, gate: Gate) -> float | None:
        """The figure that the tolerance bounds."""
        if not gate.judges_a_task:
            return gate.worst(self.outputs)
        if gate.judges_generation:
            return getattr(self.generation, gate.metric) if self.generation else None
        if gate.from_below:
            return self.neighbours.recall if self.neighbours else None
        task = self.task_of(gate)
        return None if not task else math.inf if math.isnan(task.drop) else task.drop

    def task_of(self, gate: Gate) -> TaskScore | None:
        """The score that this gate bounds."""
        own = (task for task in self.tasks if task.name == gate.metric and (task.samples is None) == bool(gate.score))
        return next(own, None)


@dataclass(frozen=True, kw_only=True)
class Measures:
    """What to compare."""

    outputs: list[str]
    gate: Gate
    labels: str | None = None
    generating: Generating | None = None
    stepping: Stepping = ONCE
    tracer: Layers | None = None  # runs both models in their place, and compares every tensor


def compare(
    original: Session, expected: Expected, converted: Session, batches: Iterable[Batch], measures: Measures
) -> Comparison:
    """Runs the batches, and measures how far the converted model's outputs are from those expected."""
    comparer, taken = _Comparer(original, expected, converted, measures), deque[Batch]()

    def tasks() -> Iterator[tuple[Task[_Ran], int]]:
        for batch in batches:
            taken.append(batch)
            yield comparer.steps(batch), batch.nbytes

    count = len(batches) if isinstance(batches, Sized) else 0
    runs = [2 * len([*measures.stepping.steps(next(iter(batches)))])] * count if count else []
    together = (original.streams or converted.streams) and converted.emulation() is not None and not measures.tracer
    try:
        for steps in Lockstep(tasks(), together=together, name="Comparing with the original", runs=runs):
            comparer.add(batch := taken.popleft(), steps)
    except ConvertedFailed as crash:
        found = comparer.result(f"{batch.label}: {crash}")
        return replace(found, timed_out=isinstance(crash.__cause__, TimeLimitError))
    except OutOfTime as stop:
        stop.so_far = comparer.result(None)
        raise
    return comparer.result(None)


class _Comparer:
    def __init__(self, original: Session, expected: Expected, converted: Session, measures: Measures) -> None:
        self._original, self._expected, self._converted, self._measures = original, expected, converted, measures
        gate, values = measures.gate, {value.name: value for value in original.model.graph.outputs}
        classes = {name: Classes.YES if gate.has("top1") else classes_of(values[name]) for name in measures.outputs}
        self._next_tokens, self._work = NextTokenWatch.of(original.model, measures.outputs), Work()
        logits = self._next_tokens and self._next_tokens.output
        self._differences = {
            name: Difference(closeness=gate.closeness, classes=classes[name], are_logits=name == logits)
            for name in classes
        }
        export, self._lists = Export.of(original.model), Lists(original.model, measures.outputs)
        self._tasks: list[OwnScore | Accuracy | BoxWatch | EntityWatch]
        self._tasks = [OwnScore(each.score, each.metric) for each in gate.each if each.score]
        scores_first = sorted(classes, key=lambda name: classes[name].value)
        for metric, watch in (("boxes", BoxWatch), ("entities", EntityWatch)):
            if gate.has(metric):
                self._tasks.append(watch(scores_first, export))
        if measures.labels:
            self._tasks.append(Accuracy(measures.labels, scores_first, export))
        self._neighbours = NeighbourWatch(measures.outputs, export) if gate.has("recall") else None
        self._drift, stepping = Drift(), measures.stepping
        self._cache = CacheWatch(stepping.decoder, measures.outputs) if isinstance(stepping, Decoding) else None
        self._tokens = TokenWatch(measures.generating, (original, converted)) if measures.generating else None
        self._worst: list[Run] = []
        self._hardest: dict[str, tuple[float, Batch]] = {}
        self.batches = self._cut_short = 0
        self._on_sentences = False

    def add(self, batch: Batch, steps: Iterable[_Ran]) -> None:
        for step, feeds, expected, actual in steps:
            if isinstance(actual, ExecutionError):
                self._worst = [Run(math.inf, batch, feeds[0])]
                raise ConvertedFailed(actual) from actual
            if isinstance(expected, Counted):
                self._work.add(expected.work)
            if self._next_tokens:
                self._next_tokens.add(step.number, feeds[0], expected, actual)
            if self._measures.stepping is not ONCE:
                self._drift.add(step.number, self._lists.errors(expected, actual))
            if self._cache and step.number:
                self._cache.add(feeds, expected, actual)
            if step.is_reported:
                label = f"{batch.label}, step {step.number + 1}" if self._cache and step.number else batch.label
                before, after, changes = self._lists.add(expected, actual)
                errors = {
                    name: max(difference.add(before[name], after[name], label), changes.get(name, 0))
                    for name, difference in self._differences.items()
                }
                self._keep_worst(errors, batch, feeds[0])
            for scorer in filter(None, (*self._tasks, self._neighbours)) if step.is_scored else ():
                scorer.add(batch, expected, actual)
            if self._tokens and self._tokens.add(self._measures.stepping, batch, step, feeds[0], (expected, actual)):
                break
        self._cut_short += int(np.sum(batch.extras.get(CUT, 0)))
        self._on_sentences = BUILT_IN in batch.extras
        self.batches += 1

    def _keep_worst(self, errors: dict[str, float], batch: Batch, feed: Feed) -> None:
        runs = [*self._worst, Run(max(errors.values()), batch, feed)]
        self._worst = sorted(runs, key=lambda run: -run.error)[:_BLAMED_BATCHES]
        for name, error in errors.items():
            if name not in self._hardest or error > self._hardest[name][0]:
                self._hardest[name] = error, batch

    def result(self, crash: str | None) -> Comparison:
        original, converted = self._original, self._converted
        entered = like_branches(original, converted.model) if converted.entered is None else converted.entered
        return Comparison(
            outputs=tuple(d.result(name) for name, d in self._differences.items()) if self.batches else (),
            lists=self._lists.result(),
            batches=self.batches,
            crash=crash,
            worst=tuple(self._worst),
            hardest=tuple(batch for _, batch in self._hardest.values()),
            tasks=tuple(task.result() for task in self._tasks) if self.batches else (),
            neighbours=self._neighbours.result() if self._neighbours else None,
            cut_short=self._cut_short,
            on_sentences=self._on_sentences,
            steps=self._drift.result(),
            generation=self._tokens.result() if self._tokens else None,
            next_tokens=self._next_tokens.result() if self._next_tokens else None,
            work=self._work,
            cache=self._cache.result() if self._cache else (),
            coverage=None if crash else coverage(original.model, converted.model, entered),
            sees_branches=converted.entered is not None or not any(node.bodies for node in converted.model.graph.nodes),
        )

    def steps(self, batch: Batch) -> Task[_Ran]:
        """Runs both models through a batch's steps. It ends if the original refuses one that nobody asked for."""
        stepping = self._measures.stepping
        feeds: tuple[Feed, Feed] = batch.feed, batch.feed
        for step, following in itertools.pairwise([*stepping.steps(batch), None]):
            assert step
            try:
                expected, actual = yield from self._run(batch, step, feeds)
            except NoKernelError:
                raise
            except ExecutionError as error:  # the original's, so the data is to blame
                if step.is_optional:
                    return
                place = f"{batch.label}, step {step.number + 1}" if step.number else batch.label
                raise ExecutionError(f"{place}: {error}") from error
            yield _Ran(step, feeds, expected, actual)
            if not following or isinstance(actual, ExecutionError):
                return
            feeds = (
                stepping.next_feed(batch, step, feeds[0], expected, expected),
                stepping.next_feed(batch, step, feeds[1], actual, expected),
            )

    def _run(
        self, batch: Batch, step: Step, feeds: tuple[Feed, Feed]
    ) -> Generator[Wanted, Outputs, tuple[Outputs, Outputs | ExecutionError]]:
        tracer = self._measures.tracer if step.is_traced else None
        expected = None if tracer else (yield from self._expected(batch, step.number, feeds[0]))
        try:
            if tracer:
                with progress.during("Comparing every tensor", self.batches):
                    return tracer.run(*feeds)
            return expected or {}, (yield Wanted(self._converted, feeds[1]))
        except NoKernelError:
            raise
        except ExecutionError as error:
            return expected or (yield from self._expected(batch, step.number, feeds[0])), error
