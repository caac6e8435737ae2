"""Seeded inputs that are valid for a model, for when the user has no data."""

import glob
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from bf16conv.data.batches import Batch, described, required_inputs
from bf16conv.data.prompts import QUEUED, as_prompt, completed, configured_sizes
from bf16conv.ir.graph import Model, Node, Value, present
from bf16conv.ir.ops import CASTS, LOOKUPS, MICROSOFT, MOVERS, RECURRENT, SPARSE_SEGMENT
from bf16conv.ir.origins import source
from bf16conv.ir.shapes import axis_names, declared_shape
from bf16conv.ir.state import Decoder, find_decoder
from bf16conv.ir.types import numpy_type
from bf16conv.numerics.formats import Array, is_real
from bf16conv.support.errors import ExecutionError
from bf16conv.synthetic.categories import listed_in
from bf16conv.synthetic.extents import Extent, extent_of, extent_values
from bf16conv.synthetic.sizes import MAX_ELEMENTS, Sizes, Sizing, sizes_to_try

_PROMPT_TOKENS = 16
_SIDE, _GRID = 64, 8  # for an input that holds sizes: of a picture, and of a grid of patches
_END_IDS, _END_FEEDS = 64, 16  # ids at each end of a table, and the most feeds to spread them over


def candidates(model: Model, sizing: Sizing) -> Iterator[Batch]:
    """Batches to try in turn. A random cache is unlike any real one, so for a decoder that is the last resort."""
    readers = readers_in(model)

    inputs = required_inputs(model)
    found = {value: extent_of(value, readers) for value in inputs if not _has_meaning(value, _uses(value, readers))}
    extents = {value: extent for value, extent in found.items() if extent}

    def random_feed(sizes: Sizes, side: int = 0, ratio: float = 1) -> dict[str, Any]:
        rng, feed = np.random.default_rng(0), {}
        for value in (value for value in inputs if value.name in sizes):
            shape, uses = sizes[value.name], _uses(value, readers)
            feed[value.name] = _values(model, value, shape, uses, rng)
            if value in extents and (side or value.is_real):
                feed[value.name][...] = extent_values(extents[value], shape, side or _GRID, ratio)
        return feed

    if decoder := find_decoder(model):
        for sizes in _within_limit(sizes_to_try(model, sizing)):
            prompt = as_prompt(decoder, random_feed(_prompt_sizes(model, decoder, sizing, sizes)))
            extras = {QUEUED: prompt.pop(QUEUED)} if QUEUED in prompt else {}
            cache = (zip(axis_names(slot.past.info), sizes[slot.past.name], strict=True) for slot in decoder.slots)
            guessed = {name: size for axes in cache for name, size in axes}
            feed = completed(decoder, prompt, guessed | configured_sizes(model, decoder) | sizing.by_axis(model))
            yield Batch("synthetic", feed, extras, is_prompt=True)
    for sizes in _within_limit(sizes_to_try(model, sizing)) if extents else ():
        yield Batch("synthetic", random_feed(sizes, _SIDE, 0.5), {})
    if grids := [value for value in extents if extents[value] is Extent.SIZE]:  # one grid, and a row for each patch
        one = {glob.escape(v.name): [size or 1 for size in declared_shape(v.info) or ()] for v in grids}
        for sizes in sizes_to_try(model, replace(sizing, shapes=one | dict(sizing.shapes)), [(_GRID**2, _GRID**2)]):
            if sum(map(math.prod, sizes.values())) <= MAX_ELEMENTS:
                yield Batch("synthetic", random_feed(sizes, _GRID), {})
    for sizes in _within_limit(sizes_to_try(model, sizing)):
        yield Batch("synthetic", random_feed(sizes), {})


def table_ends(model: Model, feed: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    """Copies of the feed whose ids are replaced by the first and the last ids of their tables, as many as that takes.

    Special and frequent tokens lie there. They cause a model's largest activations, and random ids almost never hit
    them.
    """
    readers, tables = readers_in(model), {}
    for value in model.graph.inputs:
        ids = feed.get(value.name)
        rows = [size for use in _uses(value, readers) if (size := _table_rows(use))]
        if rows and isinstance(ids, np.ndarray) and ids.dtype.kind in "iu" and ids.size:
            tables[value.name] = min(*rows, np.iinfo(ids.dtype).max + 1)
    feeds = max((math.ceil(min(2 * _END_IDS, rows) / feed[name].size) for name, rows in tables.items()), default=0)
    feeds = min(feeds, _END_FEEDS)
    filled = {name: _ends(rows, feeds * feed[name].size).astype(feed[name].dtype) for name, rows in tables.items()}
    for number in range(feeds):
        yield {**feed, **{name: ids.reshape(feeds, *feed[name].shape)[number, ...] for name, ids in filled.items()}}


def _ends(rows: int, count: int) -> Array:
    first = math.ceil(count / 2)
    return np.concatenate([np.arange(first), np.arange(rows - (count - first), rows)]) % rows


def readers_in(model: Model) -> dict[Value, list[Node]]:
    readers = defaultdict(list)
    for node in model.graph.walk():
        for value in present(node.inputs):
            readers[value].append(node)
    return readers


def _within_limit(all_sizes: Iterable[Sizes]) -> Iterator[Sizes]:
    for number, sizes in enumerate(all_sizes):
        if sum(map(math.prod, sizes.values())) <= MAX_ELEMENTS:
            yield sizes
        elif not number:
            raise ExecutionError(f"synthetic inputs would pass the limit of {MAX_ELEMENTS:,} elements")


def _prompt_sizes(model: Model, decoder: Decoder, sizing: Sizing, sizes: Sizes) -> Sizes:
    """Where the user sizes the past, the prompt is that much longer, and the model fills the cache with it."""
    shapes, dims = sizing.by_input(model), sizing.by_axis(model)

    def asked(value: Value, axis: int) -> int | None:
        is_given = value.name in shapes or any(name in dims for name in axis_names(value.info)[axis : axis + 1])
        return sizes[value.name][axis] if is_given else None

    past = next(asked(slot.past, slot.axis or 0) for slot in decoder.slots if slot.grows)
    rows, guessed, *rest = sizes[decoder.tokens.name]
    if decoder.takes_one_token:
        length = 1 + (past or 0)
    else:
        fixed = (declared_shape(decoder.tokens.info) or (None, None))[1]
        length = fixed or (asked(decoder.tokens, 1) or min(guessed, _PROMPT_TOKENS)) + (past or 0)
    prompt = {name: size for name, size in sizes.items() if name not in decoder.derived}
    prompt[decoder.tokens.name] = (rows, length, *rest)
    return prompt | ({decoder.mask.name: (rows, length)} if decoder.mask else {})


@dataclass(frozen=True)
class _Use:
    node: Node
    index: int


def _uses(value: Value, readers: Mapping[Value, list[Node]]) -> list[_Use]:
    """Where an input ends up, behind Casts and reshaping."""
    uses, pending, seen = [], [value], {value}
    for current in pending:
        for node in readers.get(current, ()):
            uses.append(_Use(node, index := node.inputs.index(current)))
            if index == 0 and node.kind in MOVERS | CASTS:
                pending += (fresh := [made for made in present(node.outputs) if made not in seen])
                seen.update(fresh)
    return uses


def _has_meaning(value: Value, uses: list[_Use]) -> bool:
    """Whether the input is a mask, an index, a sequence's length or a setting, which only some values suit."""
    is_choosy = (_table_rows(use) or use.node.kind in {*RECURRENT, *SPARSE_SEGMENT} for use in uses)
    is_setting = not any(declared_shape(value.info) or ()) or declared_shape(value.info) == (1,)
    return "mask" in value.name.lower() or any(is_choosy) or (is_setting and any(u.node.kind == "Equal" for u in uses))


def _values(model: Model, value: Value, shape: tuple[int, ...], uses: list[_Use], rng: np.random.Generator) -> Any:
    type_name = (value.type or "").removeprefix("optional(").removeprefix("seq(")
    dtype = numpy_type(type_name.partition(")")[0] + ")")
    is_text = dtype is not None and dtype.kind == "O"
    listed = [text for node in model.graph.walk() for text in listed_in(node)] if is_text else []
    if dtype is None or (is_text and not listed):
        raise ExecutionError(f"no synthetic values can be made for the input {value.name!r}, {described(value)}")
    if "seq(" in (value.type or ""):
        raise ExecutionError(f"no synthetic values can be made for the sequence {value.name!r}")
    array: Any
    if listed := listed or [number for use in uses for number in listed_in(use.node, "int64s")]:
        array = rng.choice(np.array(listed, object), shape)
    elif "mask" in value.name.lower() or (dtype.kind == "b" and shape):
        array = np.ones(shape)
        if shape and shape[-1] > 1:  # as padding does, hide the end of the last row
            array.reshape(-1, shape[-1])[-1:, -max(shape[-1] // 4, 1) :] = 0
    elif dtype.kind == "b":
        array = np.ones(shape)
    elif not is_real(dtype):
        array = _integers(shape, uses, rng)
    elif any(use.node.kind in {"Log", "Sqrt"} for use in uses):
        array = rng.uniform(0.1, 1, shape)
    else:
        array = rng.standard_normal(shape, np.float32)
    return np.asarray(array).astype(dtype)


def _integers(shape: tuple[int, ...], uses: list[_Use], rng: np.random.Generator) -> Any:
    rows = [size for use in uses if (size := _table_rows(use))]
    if rows:
        return rng.integers(0, min(rows), shape)
    for use in uses:
        node = use.node
        if (node.kind in SPARSE_SEGMENT and use.index == 2) or node.kind in {"TopK", "Unique"}:
            return np.arange(math.prod(shape)).reshape(shape) // 4  # sorted, with no segment empty
        if node.kind in RECURRENT and node.inputs[0] and (steps := declared_shape(node.inputs[0].info)):
            return rng.integers(1, (steps[node.get("layout", 0)] or 2) + 1, shape)
        other = node.inputs[1 - use.index] if node.kind == "Equal" and math.prod(shape) == 1 else None
        if other and (compared := other.small_constant()) is not None and compared.size == 1:
            return np.full(shape, compared.item())  # a setting, such as a sample rate
    if math.prod(shape) == 1 or any(use.node.kind in RECURRENT for use in uses):
        return np.ones(shape)
    return rng.integers(0, 2, shape)


def _table_rows(use: _Use) -> int | None:
    node, axis = use.node, 0
    if node.kind == f"{MICROSOFT}EmbedLayerNormalization":
        table = node.input({0: 2, 1: 4, 8: 3}.get(use.index, len(node.inputs)))
    elif use.index == 1 and (node.kind in LOOKUPS or node.kind in SPARSE_SEGMENT):
        table, axis = node.inputs[0], node.get("axis", 0)
    else:
        return None
    table = source(table)
    dims = None if table is None else tuple(table.weight.proto.dims) if table.weight else declared_shape(table.info)
    return dims[axis] if dims and -len(dims) <= axis < len(dims) else None
