"""Finds synthetic batches that a model accepts, and that between them take its branches."""

import itertools
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from bf16conv.backends.interface import Emulation
from bf16conv.data.batches import Batch, required_inputs
from bf16conv.ir.graph import Model
from bf16conv.ir.ops import COMPARISONS
from bf16conv.ir.origins import deciders, scalar
from bf16conv.support.errors import ExecutionError, NoKernelError
from bf16conv.synthetic.categories import categorized
from bf16conv.synthetic.sizes import Sizing
from bf16conv.synthetic.standardized import standardized
from bf16conv.synthetic.values import candidates

_MOST_SETTINGS = 32


def synthetic_batches(original: Emulation, sizing: Sizing) -> list[Batch]:
    """The first candidate that runs, and each other setting of its flags that enters a new body."""
    found: list[Batch] = []
    failure, ran = None, set[int]()
    for candidate in candidates(original.model, sizing):
        variants = dict(enumerate(_variants(original.model, _typical(original, candidate))))
        for number in sorted(variants.keys() - ran):
            before = len(original.entered)
            try:
                original.run(variants[number].feed)
            except NoKernelError:
                raise
            except ExecutionError as error:  # other sizes may suit this setting
                failure = failure or f"{_suspects(original.model, variants[number], error)}{error}"
                continue
            ran.add(number)
            if not found or len(original.entered) != before:
                found.append(variants[number])
        if ran >= variants.keys():
            break
    if not found:
        raise ExecutionError(f"no valid synthetic input was found; give --data or --shape. {failure}")
    return found


def _typical(original: Emulation, batch: Batch) -> Batch:
    with suppress(ExecutionError):  # the run that follows says what is wrong with these sizes
        batch = categorized(original, batch)
        return standardized(original, batch)
    return batch


def _suspects(model: Model, batch: Batch, error: ExecutionError) -> str:
    """Names the inputs that reach the node which the error names, the nearest first."""
    reached = [v for node in model.graph.walk() if f"node {node.id!r} " in str(error) for v in node.reads()]
    seen, inputs = set(reached), set(required_inputs(model))
    for value in reached:
        reached += (fresh := [v for v in (value.producer.reads() if value.producer else ()) if v not in seen])
        seen.update(fresh)
    names = dict.fromkeys(value.name for value in reached if value in inputs and value.name in batch.feed)
    tried = ", ".join(f"{name!r} of shape {list(np.shape(batch.feed[name]))}" for name in list(names)[:4])
    return f"What was made up for {tried} was refused: " if tried else ""


def _variants(model: Model, batch: Batch) -> Iterator[Batch]:
    """The batch itself first. A prompt needs no others: its steps take a merged decoder's two branches."""
    branches = (node for node in model.graph.walk() if node.kind == "If" and not batch.is_prompt)
    names = dict.fromkeys(value.name for node in branches for value in deciders(model, node))
    choices = [[batch.feed[name], *_other_values(model, batch.feed[name])] for name in names]
    # The fewest changes first, so that every flag is tried alone before the limit.
    picks = sorted(itertools.islice(itertools.product(*map(range, map(len, choices))), 4096), key=np.count_nonzero)
    for pick in picks[:_MOST_SETTINGS]:
        changed = {name: values[index] for name, values, index in zip(names, choices, pick, strict=True) if index}
        setting = "".join(
            f", {name} {value.item() if value.size == 1 else 'negated'}" for name, value in changed.items()
        )
        yield replace(batch, label=batch.label + setting, feed=batch.feed | changed)


def _other_values(model: Model, given: Any) -> list[Any]:
    """Other values to try for an input that chooses a branch.

    A flag gets its opposite, and floats are negated. A single integer gets values on each side of the numbers that the
    model compares.
    """
    if given.dtype.kind == "b":
        return [np.asarray(~given)]
    if given.size != 1 or given.dtype.kind not in "iu":
        return [np.asarray(-given)] if given.dtype.kind == "f" else []
    compared = (scalar(value) for node in model.graph.walk() if node.kind in COMPARISONS for value in node.inputs)
    numbers = (
        int(number) + side for number in compared if number is not None and 0 <= number < 2**31 for side in (0, 1)
    )
    fitting = (number for number in (0, 1, *numbers) if number != given.item() and number <= np.iinfo(given.dtype).max)
    return [np.full_like(given, number) for number in list(dict.fromkeys(fitting))[:6]]
