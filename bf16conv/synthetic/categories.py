"""Gives string inputs the strings that the graph lists for them."""

from dataclasses import replace
from typing import Any

import numpy as np

from bf16conv.backends.interface import Emulation, Feed
from bf16conv.data.batches import Batch
from bf16conv.ir.graph import Node, Value, present


def listed_in(node: Node, kind: str = "strings") -> list[Any]:
    """Lists the `strings` or the `int64s` that an encoder, a vectorizer or a comparison looks for in its input."""
    for name in (f"cats_{kind}", f"keys_{kind}", f"classes_{kind}", f"pool_{kind}"):
        if listed := node.get(name):
            return [each.decode(errors="replace") if isinstance(each, bytes) else each for each in listed]
    compared = present(node.inputs) if node.kind == "Equal" and kind == "strings" else ()
    return [text for v in compared if v.constant and v.type == "tensor(string)" for text in v.constant.array().flat]


def categorized(runner: Emulation, batch: Batch) -> Batch:
    """Each column may have an encoder of its own. So every element starts as a mark, to see which one it reaches."""
    drawn = {name: array for name, array in batch.feed.items() if getattr(array, "dtype", None) == np.dtype(object)}
    encoders = [node for node in runner.model.graph.nodes if drawn and listed_in(node)]
    marks = {
        name: np.array([f"#{number}.{at}" for at in range(array.size)], object).reshape(array.shape)
        for number, (name, array) in enumerate(drawn.items())
    }
    marked, rng = {name: array.copy() for name, array in marks.items()}, np.random.default_rng(0)
    for node in encoders:
        read = next(value for value in present(node.inputs) if not value.constant or value is node.inputs[-1])
        arrived = _value_in_run(runner, batch.feed | marked, read)
        for name, array in marked.items():
            places = np.isin(marks[name].astype(str), np.asarray(arrived, str))
            array[places] = rng.choice(np.array(listed_in(node), object), places.sum())
    chosen = {name: np.where(array == marks[name], drawn[name], array) for name, array in marked.items()}
    return replace(batch, feed=batch.feed | chosen)


def _value_in_run(runner: Emulation, feed: Feed, value: Value) -> Any:
    if not value.producer:
        return feed.get(value.name, ())
    events = (event for event in runner.events(runner.start(feed)) if event.node is value.producer)
    return next((event.outputs[event.node.outputs.index(value)] for event in events), ())
