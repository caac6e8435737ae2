"""The figures that describe a conversion, and why it did little or nothing if it did."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from bf16conv.config.targets import RUNTIMES, load_target
from bf16conv.conversion.build import Candidate, Range, build
from bf16conv.conversion.headroom import Headroom, headroom
from bf16conv.conversion.loadability import moved_to_cpu, needed_plugins, what_stops
from bf16conv.conversion.plan.plan import Reason
from bf16conv.ir.graph import FLOAT, Model, Node, present
from bf16conv.ir.ops import CASTS, HEAVY, SHAPE_READERS
from bf16conv.ir.origins import made_by, source
from bf16conv.ir.state import find_decoder
from bf16conv.ir.weights import WEIGHT_ELEMENTS
from bf16conv.ir.work import Estimate, uncounted_ops
from bf16conv.numerics.formats import FORMATS, Format
from bf16conv.support.diagnostics import Diagnostic, FrozenDict, note, warning

MultiplyAdds = Mapping[str, int]  # by node id
_LISTED_RANGES = 20


@dataclass(frozen=True, kw_only=True)
class Kept:
    """A node that stayed float32."""

    node: str
    op: str
    reason: Reason
    weights: Mapping[str, int] = field(default_factory=FrozenDict)  # the elements of those stored as float32, by name


@dataclass(frozen=True, kw_only=True)
class RuntimeFit:
    name: str
    stopped_by: str | None  # what it lacks, by its table, or else its own refusal
    target_helps: bool
    needs_dtype: str | None = None  # if it computes only in the other 16-bit type
    compute_capability: float | None = None  # that its GPU needs
    loaded_in: str | None = None  # the installed version that loaded the file
    refusal: str | None = None  # the installed version's words
    timed_out_after: float | None = None  # seconds, if the installed version neither loaded nor refused it in time
    slowed_by: tuple[str, ...] = ()  # ops that we wrote, and that it runs slowly
    on_cpu: tuple[str, ...] = ()  # ops that the conversion moves from its device to the CPU
    plugins: tuple[str, ...] = ()  # what it has only through a plugin
    needs_cpu: str | None = None  # without which it is far slower than the original


@dataclass(frozen=True, kw_only=True)
class Sizes:
    before: int
    after: int


@dataclass(frozen=True, kw_only=True)
class ConversionSummary:
    dtype: str
    preset: str
    target: str
    opset_before: int
    opset_after: int
    share: float | None  # of the multiply-adds; None if there are none, or if most cannot be counted
    uncounted: tuple[str, ...]  # ops with large weights that the share leaves out
    weight_share: float | None
    narrow_io: tuple[str, ...]  # the inputs and outputs in 16 bits, apart from the cache
    narrow_cache: bool  # a decoder's key-value cache is in 16 bits
    types: tuple[str, ...]  # that the target computes in
    casts_added: int
    float32: tuple[Kept, ...]
    runtimes: tuple[RuntimeFit, ...]
    remarks: tuple[Diagnostic, ...]  # on the options, the opset and the target
    unchanged: Diagnostic | None  # why nothing was converted
    shortfalls: tuple[Diagnostic, ...]  # the result is not what was asked for
    ranges: tuple[Range, ...] | None  # the largest; None if they were not measured
    headroom: Headroom | None  # likewise
    sizes: Sizes | None  # if it was written
    reasons: Mapping[str, Reason] = field(repr=False)  # of every node, by id


def summarise(
    converted: Candidate, *, measured: MultiplyAdds | None = None, sizes: Sizes | None = None
) -> ConversionSummary:
    options, rulings, share = converted.options, converted.plan.rulings, narrow_share(converted, measured)
    unchanged = why_unchanged(converted)
    graph, (uncounted, is_most) = converted.model.graph, uncounted_ops(converted.model)
    narrow_io = [value for value in (*graph.inputs, *graph.outputs) if value.format]
    decoder = find_decoder(converted.model) if narrow_io else None
    cache = {value for slot in decoder.slots for value in (slot.past, slot.present)} if decoder else set()
    return ConversionSummary(
        dtype=options.format.name,
        preset=options.choices.preset,
        target=options.target.name,
        opset_before=converted.original.opset,
        opset_after=converted.model.opset,
        share=None if is_most else share,
        uncounted=uncounted,
        weight_share=narrow_weight_share(converted.model, options.format),
        narrow_io=tuple(dict.fromkeys(value.name for value in narrow_io if value not in cache)),
        narrow_cache=not cache.isdisjoint(narrow_io),
        types=tuple(options.types),
        casts_added=_casts(converted.model) - _casts(converted.original),
        float32=tuple(_kept(converted)),
        runtimes=(runtimes := tuple(_runtimes(converted))),
        remarks=(
            *converted.diagnostics,
            *(note("needs_plugin", target=fit.name, ops=fit.plugins) for fit in runtimes if fit.plugins),
        ),
        unchanged=unchanged,
        shortfalls=tuple(filter(None, [blocked(converted, share) or unchanged])),
        ranges=converted.ranges and converted.ranges[:_LISTED_RANGES],
        headroom=headroom(converted),
        sizes=sizes,
        reasons=FrozenDict({node.id: ruling.reason for node, ruling in rulings.items()}),
    )


def narrow_share(converted: Candidate, measured: MultiplyAdds | None = None) -> float | None:
    """Of the multiply-adds, in the format. None if there are none."""
    heavy = [node for node in converted.model.graph.walk() if node.kind in HEAVY]
    narrow = [node for node in heavy if any(v.format is converted.options.format for v in present(node.outputs))]
    if len(narrow) in {0, len(heavy)}:
        return len(narrow) / len(heavy) if heavy else None
    if measured is None:
        return Estimate(converted.model).share(narrow, converted.model)
    return sum(measured.get(node.id, 0) for node in narrow) / max(sum(measured.get(node.id, 0) for node in heavy), 1)


def _kept(converted: Candidate) -> Iterator[Kept]:
    for node, (precision, reason) in converted.plan.rulings.items():
        if precision == "float32" and _computes_with_floats(node):
            # A tied weight reaches its MatMul through a Transpose.
            read = (source(t.inputs[0] if (t := made_by(value, "Transpose")) else value) for value in node.inputs)
            stored = (value for value in present(read) if value.type == FLOAT)
            weights = {v.name: v.weight.size for v in stored if v.weight and v not in converted.plan.types.values}
            yield Kept(node=node.id, op=node.op, reason=reason, weights=FrozenDict(weights))


def _computes_with_floats(node: Node) -> bool:
    """A Shape, or a Cast to an integer, touches a float32 tensor, but only makes integers of it."""
    if node.kind in SHAPE_READERS | CASTS:
        return any(value.is_real or value.type is None for value in present(node.outputs))
    return node.op != "Constant"


def narrow_weight_share(model: Model, format: Format) -> float | None:
    stored: Counter[str | None] = Counter()
    for value in model.values():
        if value.weight:
            stored[value.type] += value.weight.size
    narrow = stored[format.tensor_type]
    return narrow / total if (total := narrow + stored[FLOAT]) else None


def _runtimes(converted: Candidate) -> Iterator[RuntimeFit]:
    model, target, format = converted.model, converted.options.target, converted.options.format
    is_narrow = any(value.format is format for value in model.values())
    written = {node.op for node in model.graph.walk() if node.folded}
    runtimes = [target] if target.kernels is not None else [*map(load_target, RUNTIMES)]
    for runtime, stop in zip(runtimes, what_stops(model, converted.original.opset, runtimes, format), strict=True):
        yield RuntimeFit(
            name=runtime.name,
            stopped_by=stop.what if stop else None,
            target_helps=bool(stop and stop.target_helps),
            needs_dtype=runtime.other_type(format.name) if stop and stop.target_helps else None,
            compute_capability=runtime.compute_capability.get(format.name) if is_narrow else None,
            slowed_by=tuple(sorted(runtime.slow & written)),
            on_cpu=() if stop else moved_to_cpu(model, converted.original.opset, runtime, format),
            plugins=() if stop else needed_plugins(model, runtime),
            needs_cpu=runtime.computes_in.get(format.name) if is_narrow and runtime.name == "openvino" else None,
        )


def _casts(model: Model) -> int:
    return sum(node.kind == "Cast" for node in model.graph.walk())


_LITTLE = 0.5  # of the multiply-adds


def why_unchanged(converted: Candidate) -> Diagnostic | None:
    """None if something was converted."""
    plan, original, model, format = (
        converted.plan,
        converted.original,
        converted.analysis.model,
        converted.options.format,
    )
    already = warning("already_converted", dtype=format.name)
    if plan.types.values or plan.types.uses:  # planning afresh may give back what the source had
        return already if _holds(original, format) and _types(original) == _types(converted.model) else None
    if _holds(model, format):
        return already
    kept = [node for node, ruling in plan.rulings.items() if ruling.precision == "float32" and node.op != "Constant"]
    if not kept:
        return warning("no_float32")
    if converted.options.stores_weights and not any(
        v.type == FLOAT and v.constant and v.constant.is_large for v in model.values()
    ):
        return warning("no_weights", least=WEIGHT_ELEMENTS)
    reasons = Counter(plan.rulings[node].reason.anywhere() for node in [n for n in kept if n.kind in HEAVY] or kept)
    return warning("all_kept", reason=reasons.most_common(1)[0][0])


def _holds(model: Model, format: Format) -> bool:
    return any(value.format is format for value in model.values())


def _types(model: Model) -> dict[str, list[str | None]]:
    """Of the interface, the weights and each node, wherever the Casts stand."""
    values = {f"node {n.id}": present((*n.inputs, *n.outputs)) for n in model.graph.walk() if n.kind != "Cast"}
    values |= {f"weight {value.name}": [value] for value in model.values() if value.weight and not value.producer}
    values["interface"] = [*model.graph.inputs, *model.graph.outputs]
    return {name: [value.type for value in each] for name, each in values.items()}


def blocked(converted: Candidate, share: float | None) -> Diagnostic | None:
    """A warning if the target or the opset, not the user or a hazard, keeps most of the work in float32."""
    options, plan = converted.options, converted.plan
    refused = [node for node in plan.rulings if node.kind in HEAVY and node in plan.refused]
    if share is None or share >= _LITTLE or options.stores_weights or not refused:
        return None
    (reason, _), *_ = Counter(plan.rulings[node].reason for node in refused).most_common(1)
    (other,) = (format for format in FORMATS.values() if format is not options.format)
    converts = {node.id for node in build(converted.original, options.choosing(dtype=other.name)).plan.narrow}
    better = other.name if sum(node.id in converts for node in refused) > len(refused) / 2 else None
    figures = {"share": share, "dtype": options.format.name, "count": len(refused), "reason": reason, "better": better}
    return warning("little_converted", refused[0].id, **figures)
