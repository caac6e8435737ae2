"""A step is one run of a model whose outputs feed its next run. Each model of a comparison keeps its own state."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Protocol

from bf16conv.errors import Error, suggest
from bf16conv.execute.runner import Feed
from bf16conv.model.graph import Model
from bf16conv.numerics import widened_type

Outputs = Mapping[str, Any]


class Stepping(Protocol):
    @property
    def steps(self) -> int: ...

    def is_reported(self, step: int) -> bool:
        """Whether that step's outputs count as the model's outputs."""

    def next_feed(self, feed: Feed, own: Outputs, reference: Outputs) -> Feed:
        """From a model's last feed and outputs, and the original's outputs at the same step."""


@dataclass(frozen=True)
class Carry:
    """Some outputs become inputs, and the other inputs repeat. The last step's outputs are the result."""

    inputs: Mapping[str, str]  # by output
    steps: int

    def is_reported(self, step: int) -> bool:
        return step == self.steps - 1

    def next_feed(self, feed: Feed, own: Outputs, reference: Outputs) -> Feed:
        return {**feed, **{into: own[name] for name, into in self.inputs.items()}}

    def check(self, model: Model) -> None:
        outputs, inputs = ({value.name: value for value in side} for side in (model.graph.outputs, model.graph.inputs))
        for name, into in self.inputs.items():
            if name not in outputs:
                swapped = f" Write the output first: {into}={name}." if into in outputs and name in inputs else ""
                raise Error(f"--carry: {name!r} is no output.{swapped or suggest(name, outputs)}")
            if into not in inputs:
                raise Error(f"--carry: {into!r} is no input.{suggest(into, inputs)}")
            if widened_type(outputs[name].type or "") != widened_type(inputs[into].type or ""):
                raise Error(f"--carry: {name!r} is a {outputs[name].type}, but {into!r} takes a {inputs[into].type}")


ONCE = Carry({}, 1)
