"""One conversion from end to end. A search's trials and the model that ships are all made here."""

import logging
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

from bf16conv import __version__
from bf16conv.config.options import Options
from bf16conv.config.rules import RuleFile
from bf16conv.conversion.loadability import can_reshape
from bf16conv.conversion.plan.analysis import Analysis
from bf16conv.conversion.plan.plan import PrecisionPlan
from bf16conv.conversion.prepare import Preparer
from bf16conv.conversion.rewrite.casts import rewrite
from bf16conv.conversion.rewrite.fences import fence_norms
from bf16conv.ir.graph import Model
from bf16conv.ir.inference import infer_types
from bf16conv.ir.ops import SEARCHES
from bf16conv.support.collector import collector_paused
from bf16conv.support.diagnostics import Diagnostic, note
from bf16conv.support.errors import Error

_log = logging.getLogger(__name__)
Fault = Literal["too large", "too small"]


@dataclass(frozen=True, kw_only=True)
class Range:
    """The largest magnitude that a tensor took in float32, and what was done about it."""

    tensor: str
    node: str | None  # None for an input
    op: str | None
    largest: float
    remedy: str
    unfit: Fault | None = None  # why the measurement took it out of 16 bits, if it did


@dataclass(frozen=True)
class Candidate:
    model: Model
    options: Options
    analysis: Analysis  # of the float32 model that was planned
    plan: PrecisionPlan
    said: tuple[Diagnostic, ...]  # while preparing and planning
    preparer: Preparer
    ranges: tuple[Range, ...] | None = None  # of every tensor, the largest first, if they were measured
    learned: tuple[Diagnostic, ...] = ()  # what was changed because of a run

    @property
    def original(self) -> Model:
        return self.preparer.original

    @property
    def diagnostics(self) -> tuple[Diagnostic, ...]:
        format, target, found = self.options.format, self.options.target, [*self.said, *self.learned]
        if target.note:
            found.append(note("target_note", text=target.note))
        if target.float32 and target.keeps_float32:
            found.append(note("open_with", target=target.name, how=target.float32.how))
        if not format.has_full_range and self.ranges is None and self.plan.narrow and not self.options.user.measured:
            found.append(note("ranges_unmeasured", dtype=format.name))
        if not format.has_full_range and self.plan.narrow:
            found += (note("search_unseen", op=each.node.op) for each in self.analysis.flow.of_kind(*SEARCHES))
        return tuple(found)

    def rebuilt(self, added: RuleFile) -> "Candidate":
        """With what a run has shown, as if it came from one more rule file."""
        again = build(self.preparer, self.options.with_measured(added))
        return replace(again, ranges=self.ranges, learned=self.learned)

    def saying(self, *learned: Diagnostic) -> "Candidate":
        return replace(self, learned=(*self.learned, *learned))


def build(source: Model | Preparer, options: Options) -> Candidate:
    with collector_paused():
        preparer = source if isinstance(source, Preparer) else Preparer(source, options)
        prepared = preparer.prepare(options)
        analysis, plan = prepared.analysis, prepared.plan
        model = rewrite(analysis.model, plan.types)
        norms = analysis.idioms.norms(analysis.model.graph.walk())
        fence_norms(model, norms, options.format, partial(can_reshape, options.target, model.opset))
        _check_types(model)
    _log.info("rewrite: %d values are %s, and every type checks", len(plan.types.values), options.format)
    made_with = {
        "version": __version__,
        "dtype": options.format.name,
        "target": options.target.name + options.target.suffix,
    }
    model = replace(model, target=options.target, metadata={f"bf16conv.{key}": text for key, text in made_with.items()})
    return Candidate(model, options, analysis, plan, (*prepared.diagnostics, *plan.diagnostics), preparer)


def _check_types(converted: Model) -> None:
    """Derive every type afresh from the signatures, and hold it against what the rewrite meant."""
    meant = {value: value.type for value in converted.values() if value.type}
    try:
        infer_types(converted)
    except Error as error:
        raise AssertionError(f"the converted model breaks a schema: {error}") from error
    for value, type_name in meant.items():
        if value.type != type_name:
            raise AssertionError(f"tensor {value.name!r} was meant to be {type_name}, but is {value.type}")
