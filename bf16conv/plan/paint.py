"""Spreads bfloat16 from the steps that want it to the safe and transparent steps around them."""

from collections.abc import Iterable, Iterator

from bf16conv.model.graph import Value
from bf16conv.plan.classes import Classed
from bf16conv.plan.flow import Flow, Step


class Painting:
    def __init__(self, flow: Flow, classes: dict[Step, Classed], inputs: set[Value], outputs: set[Value]) -> None:
        """`inputs` and `outputs` are the parts of the model's interface that become bfloat16."""
        self._flow, self._classes, self._bf16_inputs, self._bf16_outputs = flow, classes, inputs, outputs
        self._model_outputs = set(flow.model.graph.outputs)
        self._reads = {s: _picked(s.inputs, c.switch.inputs) for s, c in classes.items() if c.switch}
        self._makes = {s: _picked(s.outputs, c.switch.outputs) for s, c in classes.items() if c.switch}
        self._transparent = [step for step, classed in classes.items() if classed.class_ == "transparent"]
        self._readers: dict[Value, list[int]] = {}
        self.bf16: set[Step] = set()
        self.exact_weights = self._weights_of_kept_steps()
        for step, classed in classes.items():
            if classed.class_ == "bf16":
                self._set(step, True)
        self._follow()
        self._narrow_early()
        self._widen_early()

    def made_in_bf16(self, value: Value) -> bool:
        step = self._flow.maker.get(value)
        return value in self._bf16_inputs or (step is not None and step in self.bf16 and value in self._makes[step])

    def readers(self, value: Value) -> list[int]:
        """How many read the value as float32, and how many as bfloat16."""
        if value not in self._readers:
            steps = self._flow.readers[value]
            counts = [sum(step.kind != "CastLike" or step.inputs[0] is value for step in steps), 0]
            if value in self._model_outputs:
                counts[value in self._bf16_outputs] += 1
            elif not steps:  # the result of a body that no port types
                counts[0] += 1
            self._readers[value] = counts
        return self._readers[value]

    def _set(self, step: Step, bf16: bool) -> None:
        (self.bf16.add if bf16 else self.bf16.remove)(step)
        for value in self._reads[step]:
            counts = self.readers(value)
            counts[bf16] += 1
            counts[not bf16] -= 1

    def _weights_of_kept_steps(self) -> set[Value]:
        """A node that the user keeps in float32 gets its weights unrounded, also through a Transpose."""
        self._stored = {value for value in self._flow.model.values() if value.constant}
        for step in self._flow.steps:
            operands = step.operands()
            light = step.kind != "Gather" and step in self._classes and not self._classes[step].heavy
            if operands and light and all(value in self._stored for value in operands):
                self._stored.update(step.results())
        kept = [step for step, classed in self._classes.items() if classed.class_ == "fp32" and classed.by_user]
        wanted = (v for step in kept for v in step.operands() or step.results() if v in self._stored)
        return set(self._flow.upstream(wanted, lambda step: True))

    def _follow(self) -> None:
        pending = [*self._bf16_inputs, *(value for step in self.bf16 for value in self._makes[step])]
        while pending:
            value = pending.pop()
            for step in self._flow.readers[value]:
                if step not in self.bf16 and value in self._reads.get(step, ()):
                    self._set(step, True)
                    pending += self._makes[step]

    def _narrow_early(self) -> None:
        """Move data as bfloat16 where that stores a weight at half its size or saves Casts."""
        movable = []
        for step in reversed(self._transparent):
            made = self._makes[step]
            if step in self.bf16 or not made or not self.exact_weights.isdisjoint(made):
                continue
            counts = [self.readers(value) for value in made]
            wanted = any(bf16 for _, bf16 in counts)
            if wanted and (not any(fp32 for fp32, _ in counts) or self._moves_a_weight(step)):
                self._set(step, True)
                movable.append(step)
        for group in self._groups(movable):
            stores = any(value.constant for step in group for value in self._reads[step])
            if not any(map(self._moves_a_weight, group)):
                self._widen_unless_worse(group, ties=not stores and all(self._reads[step] for step in group))

    def _widen_early(self) -> None:
        """Move data as float32 where only float32 nodes wait for it, if that saves Casts or a needless rounding."""
        movable = []
        for step in reversed(self._transparent):
            if step in self.bf16 and not any(self.readers(value)[1] for value in self._makes[step]):
                self._set(step, False)
                movable.append(step)
        for step in reversed(movable):
            reads = [value for value in self._reads[step] if not value.constant]
            if reads and all(map(self.made_in_bf16, reads)):
                self._set(step, True)
        for group in self._groups([step for step in movable if step in self.bf16]):
            self._widen_unless_worse(group, ties=False)

    def _widen_unless_worse(self, group: list[Step], *, ties: bool) -> None:
        values = {value for step in group for value in (*self._reads[step], *self._makes[step])}
        before = self._casts(values)
        for step in group:
            self._set(step, False)
        after = self._casts(values)
        if after > before or (after == before and not ties):
            for step in group:
                self._set(step, True)

    def _casts(self, values: Iterable[Value]) -> int:
        return sum(not value.constant and self.readers(value)[not self.made_in_bf16(value)] > 0 for value in values)

    def _moves_a_weight(self, step: Step) -> bool:
        value = next(iter(self._reads[step]), None)
        if not all(read in self._stored for read in self._reads[step]):
            return False
        for _ in range(16):
            if value is None or value.constant:
                break
            value = next(iter(self._flow.maker[value].operands()), None)
        return bool(value and value.constant and value.constant.is_large)

    def _groups(self, steps: list[Step]) -> Iterator[list[Step]]:
        """The steps, split into those that share values."""
        waiting, seen = dict.fromkeys(steps), set()
        while waiting:
            group = [waiting.popitem()[0]]
            for step in group:
                for value in (*self._reads[step], *self._makes[step]):
                    if value in seen or value.constant:
                        continue
                    seen.add(value)
                    for other in (self._flow.maker.get(value), *self._flow.readers[value]):
                        if other and other in waiting:
                            del waiting[other]
                            group.append(other)
            yield group


def _picked(values: list[Value | None], indices: tuple[int, ...]) -> dict[Value, None]:
    return {value: None for index in indices if (value := values[index])}
