"""Runs two models on the same batches and collects how they differ."""

import math
from collections.abc import Iterable, Sized
from dataclasses import dataclass, replace
from typing import Any, Protocol

from bf16conv import progress
from bf16conv.compare.blame import Culprit, blame
from bf16conv.compare.gate import Gate
from bf16conv.compare.layers import Layer, Layers
from bf16conv.compare.metrics import Difference, OutputError
from bf16conv.compare.pairing import pair_nodes
from bf16conv.errors import Error, ExecutionError, NoKernelError
from bf16conv.execute.batches import Batch, required_inputs
from bf16conv.execute.runner import Feed, Runner
from bf16conv.execute.synthetic import Shapes, candidates
from bf16conv.model.graph import Model

_BLAMED_BATCHES = 2


class Runs(Protocol):
    model: Model

    def run(self, feed: Feed) -> dict[str, Any]: ...


@dataclass(frozen=True, kw_only=True)
class Comparison:
    outputs: tuple[OutputError, ...] = ()
    batches: int = 0
    crash: str | None = None  # the converted model failed where the original ran
    layers: tuple[Layer, ...] = ()
    culprits: tuple[Culprit, ...] = ()
    first_non_finite: str | None = None


def check_interfaces(original: Model, converted: Model) -> None:
    sides = (
        ("inputs", required_inputs(original), required_inputs(converted)),
        ("outputs", original.graph.outputs, converted.graph.outputs),
    )
    for what, first, second in sides:
        if differing := {value.name for value in first} ^ {value.name for value in second}:
            names = ", ".join(map(repr, sorted(differing)[:5]))
            raise Error(f"{original.label} and {converted.label} have different {what}: only one has {names}")


def synthetic_batch(original: Runs, shapes: Shapes) -> Batch:
    """The first candidate that the original runs."""
    failure = None
    for batch in candidates(original.model, shapes):
        try:
            original.run(batch.feed)
        except NoKernelError:
            raise
        except ExecutionError as error:
            failure = failure or error
        else:
            return batch
    raise ExecutionError(f"no valid synthetic input was found; give --data or --shape. {failure}")


def compare(
    original: Runs, converted: Runs, batches: Iterable[Batch], gate: Gate, *, layers: bool = False
) -> Comparison:
    count, crash = 0, None
    differences = {value.name: Difference(closeness=gate.closeness) for value in original.model.graph.outputs}
    pairs, tracer = {}, None
    if layers:
        assert isinstance(original, Runner) and isinstance(converted, Runner), "only emulation shows the layers"
        pairs = pair_nodes(original.model, converted.model)
        tracer = Layers(original, converted, pairs)
    worst: list[tuple[float, Feed]] = []
    for batch in batches:
        progress.advance("Comparing batches", count, len(batches) if isinstance(batches, Sized) else None)
        try:
            expected, actual = (
                tracer.run(batch.feed) if tracer else (original.run(batch.feed), converted.run(batch.feed))
            )
        except NoKernelError:
            raise
        except ExecutionError as error:
            try:
                original.run(batch.feed)
            except ExecutionError as failure:
                raise ExecutionError(f"{batch.label}: {failure}") from failure
            crash, worst = f"{batch.label}: {error}", [(math.inf, batch.feed)]
            break
        count += 1
        error_here = max(differences[name].add(expected[name], actual[name], batch.label) for name in differences)
        worst = sorted([*worst, (error_here, batch.feed)], key=lambda pair: -pair[0])[:_BLAMED_BATCHES]
        del expected, actual  # before the next batch's outputs exist
    outputs = tuple(difference.result(name) for name, difference in differences.items()) if count else ()
    found = Comparison(outputs=outputs, batches=count, crash=crash)
    if not (tracer and worst and isinstance(original, Runner) and isinstance(converted, Runner)):
        return found
    first = tracer.first_non_finite
    broke = any(output.new_nan or output.new_inf for output in outputs)
    culprits, local = blame(
        original, converted, pairs, [feed for _, feed in worst], worst[0][0], first if broke else None
    )
    return replace(
        found,
        culprits=tuple(culprits),
        layers=tuple(tracer.results(local)),
        first_non_finite=first.id if first else None,
    )
