"""Sizes the dynamic axes of synthetic inputs: as the user says, as the graph demands, or else by guess."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from bf16conv.config.rules import Globs
from bf16conv.data.batches import described, required_inputs
from bf16conv.ir.graph import Model, Node, Value
from bf16conv.ir.ops import LAST_AXIS_NORMS, RECURRENT
from bf16conv.ir.origins import source
from bf16conv.ir.shapes import Shape, axis_names, declared_shape, infer_shapes
from bf16conv.support.errors import Error, Unmatched, suggest

MAX_ELEMENTS = 1 << 28
Shapes = Mapping[str, Sequence[int]]
Sizes = dict[str, tuple[int, ...]]  # by input
_Axis = str | tuple[str, int]  # a name that inputs may share, or else the input and the position

_GUESSES = ((2, 64), (1, 48), (1, 32), (1, 224), (1, 512), (2, 2), (1, 1))  # for the batch axis, and for the others
_MOST_DEMANDS = 8


@dataclass(frozen=True)
class Sizing:
    """The sizes that the user gave with --shape and --dim."""

    shapes: Shapes = field(default_factory=dict)  # by glob; a later one wins
    dims: Mapping[str, int] = field(default_factory=dict)  # by axis name

    def unmatched(self, model: Model) -> Iterator[Unmatched]:
        inputs = {value.name: value for value in required_inputs(model)}
        for pattern in self.shapes:
            if not Globs(pattern).match(inputs):
                hint = suggest(pattern, inputs) or f" They are: {', '.join(inputs)}"
                yield Unmatched("shapes", pattern, f"--shape: {pattern!r} is no input.{hint}")
        known = dict.fromkeys(name for value in inputs.values() for name in axis_names(value.info) if name)
        for name in (name for name in self.dims if name not in known):
            hint = suggest(name, known) or f" They are: {', '.join(known) or 'none'}"
            yield Unmatched("dims", name, f"--dim: no input has an axis named {name!r}.{hint}")

    def check(self, model: Model) -> None:
        inputs, given = {value.name: value for value in required_inputs(model)}, self.by_input(model)
        for name, dims in given.items():
            shape = declared_shape(inputs[name].info)
            differs = shape is not None and (
                len(shape) != len(dims) or any(s not in (None, d) for s, d in zip(shape, dims, strict=True))
            )
            if differs or min(dims, default=0) < 0:
                raise Error(f"--shape: {list(dims)} does not fit the input {name!r}, {described(inputs[name])}")
        if sum(map(math.prod, given.values())) > MAX_ELEMENTS:
            raise Error(f"--shape: synthetic inputs would pass the limit of {MAX_ELEMENTS:,} elements")

    def by_input(self, model: Model) -> Sizes:
        names = [value.name for value in required_inputs(model)]
        matched = {name: dims for glob, dims in self.shapes.items() for name in names if Globs(glob).match([name])}
        return {name: tuple(map(int, self.shapes.get(name, dims))) for name, dims in matched.items()}

    def by_axis(self, model: Model) -> dict[str, int]:
        """A size given for one input holds for the axes of the same name in the others."""
        given = self.by_input(model)
        pairs = (zip(axis_names(v.info), given.get(v.name, ()), strict=False) for v in required_inputs(model))
        return {name: size for sized in pairs for name, size in sized if name} | {
            name: int(size) for name, size in self.dims.items()
        }


def sizes_to_try(model: Model, sizing: Sizing, guesses: Sequence[tuple[int, int]] = _GUESSES) -> Iterator[Sizes]:
    """Candidates, since only a run tells which sizes a model accepts.

    Working out the sizes that the graph demands is slow, so that is done only after a guess has failed.
    """
    inputs, given, named = required_inputs(model), sizing.by_input(model), sizing.by_axis(model)
    readers = ((value, node) for node in model.graph.walk() for value in node.inputs[:1] if node.kind == "Expand")
    # Such an input, as a recurrent state that starts empty, may always have axes of 1.
    expanded: dict[str, list[int | _Axis]] = {
        value.name: [size or 1 for size in declared_shape(value.info) or ()]
        for value, _ in readers
        if value and value in inputs and value.name not in given
    }
    tried = []
    for batch_leads, (first, other) in itertools.product((True, False), guesses):
        layouts: dict[str, list[int | _Axis]] = {}
        free: dict[_Axis, int] = {}
        for value in inputs:
            shape, names = declared_shape(value.info), axis_names(value.info)
            layouts[value.name] = list(given.get(value.name, (first, other) if shape is None else ()))
            # In a recurrent state such as [2, ?, 128], the batch comes later.
            batch_axis = 0 if batch_leads or not shape or None not in shape else shape.index(None)
            for axis, size in enumerate(shape or () if value.name not in given else ()):
                key = names[axis] or (value.name, axis)
                fixed = named.get(names[axis]) if size is None else size
                layouts[value.name].append(key if fixed is None else fixed)
                if fixed is None:
                    is_batch = "batch" in names[axis].lower() or (axis == batch_axis and len(names) > 1)
                    free.setdefault(key, first if is_batch else other)
        for asks_the_graph, fixed_sizes in ((False, {}), (True, {}), *[(True, expanded)] * bool(expanded)):
            layouts |= fixed_sizes
            sizes = _sizes(layouts, _as_demanded(model, layouts, free) if asks_the_graph and free else free)
            if sizes not in tried:
                tried.append(sizes)
                yield sizes


def _sizes(layouts: Mapping[str, list[int | _Axis]], free: Mapping[_Axis, int]) -> Sizes:
    return {name: tuple(a if isinstance(a, int) else free[a] for a in axes) for name, axes in layouts.items()}


def _as_demanded(model: Model, layouts: Mapping[str, list[int | _Axis]], guess: dict[_Axis, int]) -> dict[_Axis, int]:
    """Fixes one size mismatch after another, each by changing the free input axis that the wrong size depends on."""
    free = dict(guess)
    for _ in range(_MOST_DEMANDS):
        shapes = infer_shapes(model, sizes=_sizes(layouts, free))
        demands = (demand for node in model.graph.walk() for demand in _demands(node, shapes))
        unmet = ((v, axis, size) for v, axis, size in demands if _size(shapes, v, axis) not in {None, size})
        if not (demand := next(unmet, None)):
            break
        value, axis, wanted = demand
        before = _size(shapes, value, axis) or 0
        for key, size in free.items():
            after = _size(infer_shapes(model, sizes=_sizes(layouts, free | {key: 2 * size})), value, axis)
            if after is not None and after != before:
                free[key] = max(size + math.ceil((wanted - before) * size / (after - before)), 1)
                break
        else:
            break
    return free


def _size(shapes: Mapping[Value, Shape], value: Value, axis: int) -> int | None:
    shape = shapes.get(value, ())
    return shape[axis] if -len(shape) <= axis < len(shape) else None


def _demands(node: Node, shapes: Mapping[Value, Shape]) -> Iterator[tuple[Value, int, int]]:
    """The sizes that a node's constant operand requires of its other operand, as a MatMul's weight does."""
    data, other = node.input(0), node.input(1)
    if node.kind in {"Add", "Sub", "Mul", "Div"} and _stored_dims(data):
        data, other = other, data
    if not data or not (dims := _stored_dims(other)):
        return
    match node.kind:
        case "Conv" if len(dims) > 1:
            yield data, 1, dims[1] * node.get("group", 1)
        case "ConvTranspose" | "BatchNormalization" | "InstanceNormalization":
            yield data, 1, dims[0]
        case "MatMul":
            yield data, -1, dims[-2:][0]
        case "Gemm":
            yield data, 0 if node.get("transA") else 1, dims[-1 if node.get("transB") else 0]
        case kind if kind in LAST_AXIS_NORMS | RECURRENT:
            yield data, -1, dims[-1]
        case "Add" | "Sub" | "Mul" | "Div":
            for axis in range(-len(dims), 0):
                if 1 not in (dims[axis], _size(shapes, data, axis)):
                    yield data, axis, dims[axis]


def _stored_dims(value: Value | None) -> tuple[int, ...]:
    origin = source(value)
    return tuple(origin.weight.proto.dims) if origin and origin.weight else ()
