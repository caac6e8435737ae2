"""Measures how large each tensor gets in float32, and keeps what float16 could not hold out of it."""

import glob
import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from functools import partial

import numpy as np

from bf16conv.backends.emulator.arithmetic import Arithmetics
from bf16conv.calibration.measurements import Extremes, PartialSums, extremes
from bf16conv.config.rules import RuleFile
from bf16conv.conversion.build import Candidate, Fault, Range, build
from bf16conv.conversion.plan.flow import Flow, Vertex, reach
from bf16conv.conversion.saved_rules import keeping
from bf16conv.ir.graph import FLOAT, Node, Value
from bf16conv.ir.ops import HEAVY
from bf16conv.ir.weights import Weight
from bf16conv.numerics.formats import Format
from bf16conv.passes.rescale import scalable
from bf16conv.support.diagnostics import note
from bf16conv.support.errors import ExecutionError, NoKernelError
from bf16conv.verify.evaluator import Evaluator

HEADROOM = 4  # other inputs may well give values this many times as large
FREE_HEADROOM = 64  # where room costs no work: a language model's outliers grow tenfold from one text to the next
_MAGNIFY = {"Log": 0, "Reciprocal": 0, "Div": 1}  # the operand whose tiny values count as much as its large ones
_SPARE = 16  # this far below the smallest normal value, four bits are gone
_FAULTS = {"too large": "measured near or beyond {}'s range", "too small": "with values measured too small for {}"}


def fit_to_ranges(first: Candidate, evaluator: Evaluator) -> Candidate:
    """Converts again, with what one float32 pass shows. With no valid synthetic input, it stays as it is."""
    if first.options.format.has_full_range:
        return first
    try:
        return _within_range(first, evaluator)
    except ExecutionError as error:
        if evaluator.check.is_synthetic or isinstance(error, NoKernelError):
            return first
        raise


def _within_range(first: Candidate, evaluator: Evaluator) -> Candidate:
    model, flow, format = first.analysis.model, first.analysis.flow, first.options.format
    magnified = [v for kind, index in _MAGNIFY.items() for vertex in flow.of_kind(kind) if (v := vertex.inputs[index])]
    found = extremes(model, evaluator, flow.upstream(magnified, lambda vertex: True), _narrow_sums(first))
    remedies = _Remedies(first, found.peaks)
    tensors = [value for value in found.peaks if value not in first.plan.masked and value.type == FLOAT]
    for value in tensors:
        remedies.check(value)
    for value in _vanishing(flow, found, magnified, format):
        remedies.keep(value, "too small")
    ranges = tuple(sorted(map(remedies.range_of, tensors), key=lambda found: -found.largest))
    converted = _with_wide_interface(first, remedies.unfit)
    if remedies.scales or not first.plan.narrow.isdisjoint(remedies.kept):
        converted = converted.rebuilt(remedies.rules())
    return replace(converted, ranges=ranges)


def _narrow_sums(first: Candidate) -> dict[Node, PartialSums]:
    """The nodes whose accumulator has 16 bits, on the target or on any runtime that it covers."""
    target, limit = first.options.target.at_worst, first.options.format.largest / HEADROOM
    found = {each.node.id: each for each in map(Arithmetics(first.model, target), first.model.graph.walk())}
    narrow = (node for node in first.plan.narrow if node.id in found and found[node.id].method)
    return {node: partial(found[node.id].largest_partial_sum, limit=limit) for node in narrow}


class _Remedies:
    """Decides, tensor by tensor, which nodes stay float32 and which weights are scaled."""

    def __init__(self, first: Candidate, peaks: Mapping[Value, float]) -> None:
        self._flow, self._plan, self._format = first.analysis.flow, first.plan, first.options.format
        self._peaks, self._scalable = peaks, scalable(first.analysis.model)
        self._faults: dict[Value, Fault] = {}
        self.kept: dict[Node, str] = {}  # with the reason
        self.scales: dict[str, int] = {}
        self.unfit: set[Value] = set()  # for the format

    def check(self, value: Value) -> None:
        peak, maker, largest = self._peaks[value], self._flow.maker.get(value), self._format.largest
        must = peak > largest / HEADROOM or 0 < peak < self._format.smallest
        if must or peak > largest / FREE_HEADROOM:
            exponent = self._exponent(value, maker)
            if must or self._is_free(value, None if exponent else maker):
                self.keep(value, "too large" if peak > 1 else "too small", with_maker=not exponent, is_unfit=must)
                self.scales |= {maker.node.id: exponent} if maker and exponent else {}

    def keep(self, value: Value, fault: Fault, *, with_maker: bool = True, is_unfit: bool = True) -> None:
        what = _FAULTS[fault].format(self._format.name)
        for reader in self._readers(value):
            self.kept.setdefault(reader.node, f"reads a tensor {what}")
        if with_maker and (maker := self._flow.maker.get(value)):
            self.kept[maker.node] = f"makes a tensor {what}"
        self._faults.setdefault(value, fault)
        self.unfit.update([value] if is_unfit else ())

    def rules(self) -> RuleFile:
        by_reason: defaultdict[str, list[Node]] = defaultdict(list)
        for node, reason in self.kept.items():
            by_reason[reason].append(node)
        files = (keeping(nodes, reason, "the measured ranges") for reason, nodes in by_reason.items())
        return RuleFile([rule for file in files for rule in file.rules], scales=self.scales)

    def range_of(self, value: Value) -> Range:
        maker, was_rounded = self._flow.maker.get(value), value in self._plan.rounded
        node, op = (maker.node.id, maker.node.op) if maker else (None, None)
        remedy = "none needed" if was_rounded and value not in self._faults else "float32"
        if node in self.scales:
            remedy = f"weights scaled by 2^-{self.scales[node]}"
        unfit = self._faults.get(value) if was_rounded else None
        return Range(tensor=value.name, node=node, op=op, largest=self._peaks[value], remedy=remedy, unfit=unfit)

    def _readers(self, value: Value) -> list[Vertex]:
        return [vertex for vertex in self._flow.readers[value] if value in vertex.operands()]

    def _is_free(self, value: Value, maker: Vertex | None) -> bool:
        """Whether it can be spared its rounding with no work and no weight leaving 16 bits."""
        moved = [vertex for vertex in (maker, *self._readers(value)) if vertex and vertex.node in self._plan.narrow]
        stored = (weight for vertex in moved for operand in vertex.operands() if (weight := operand.constant))
        is_dear = any(vertex.kind in HEAVY for vertex in moved) or any(weight.is_large for weight in stored)
        return value in self._plan.rounded and not value.constant and not is_dear

    def _exponent(self, value: Value, maker: Vertex | None) -> int:
        """The power of two by which to divide the maker's weights; 0 if that cannot bring the value into range."""
        if not maker or maker.port or maker.node not in self._scalable or value not in self._plan.types.values:
            return 0
        largest, peak = self._format.largest, self._peaks[value]
        if self._peaks.get(maker.inputs[0] or value, 0) > largest / HEADROOM:
            return 0
        needed, wanted = (math.ceil(math.log2(peak * room / largest)) for room in (HEADROOM, FREE_HEADROOM))
        exponent = min(wanted, _largest_exponent(self._scalable[maker.node], self._format))
        return exponent if exponent >= max(needed, 1) else 0


def _vanishing(flow: Flow, found: Extremes, magnified: Iterable[Value], format: Format) -> Iterable[Value]:
    """The probabilities and powers whose tiny values reach a logarithm or a divisor, back to where they arise.

    Values of either sign come near 0 by chance, and have lost their bits in the sum that made them.
    """

    def is_tiny(value: Value) -> bool:
        return value not in found.signed and found.least.get(value, math.inf) < format.smallest / _SPARE

    def before(value: Value) -> Iterable[Value]:
        return filter(is_tiny, maker.operands()) if (maker := flow.maker.get(value)) else ()

    return reach(filter(is_tiny, magnified), before)


def _with_wide_interface(first: Candidate, unfit: Collection[Value]) -> Candidate:
    """The options then name the other inputs and outputs, so that saved rules give the same interface."""
    options, graph = first.options, first.model.graph
    narrow = dict.fromkeys(value.name for value in (*graph.inputs, *graph.outputs) if value.format is options.format)
    wide = [
        v.name for v in first.analysis.flow.interface if v in unfit and v.name in narrow and options.narrows(v.name)
    ]
    if not wide:
        return first
    others = tuple(glob.escape(name) for name in narrow if name not in wide and options.narrows(name))
    options = options.choosing(narrow_all_io=False, narrow_io=others)
    said = [each for each in first.said if each.code == "io_stays_float32"]
    out_of_range = note("io_out_of_range", names=tuple(sorted(wide)), dtype=options.format.name)
    return build(first.original, options).saying(*said, out_of_range)


def _largest_exponent(weight: Weight, format: Format) -> int:
    """Scaled down by that power of two, its typical value still keeps all its bits."""
    squares = sum(float(np.square(chunk, dtype=np.float64).sum()) for chunk in weight.real_chunks())
    room = math.sqrt(squares / weight.size) / (2 * format.smallest)
    return math.floor(math.log2(room)) if 1 < room < math.inf else 0
