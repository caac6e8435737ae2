"""Looks behind a comparison, on its worst batches: which nodes are to blame, and whether the runtime is."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace

from bf16conv.backends.emulator.arithmetic import Arithmetic
from bf16conv.backends.interface import Backend, Emulation, Session
from bf16conv.blame.culprits import blame, own_errors
from bf16conv.blame.layers import Layers
from bf16conv.blame.measured import Deviation, measure_layers
from bf16conv.config.targets import Target
from bf16conv.ir.graph import Model
from bf16conv.ir.ops import HEAVY, NOISE_SOURCES
from bf16conv.ir.work import Estimate
from bf16conv.numerics.formats import FLOAT16
from bf16conv.support.diagnostics import Diagnostic, FrozenDict, Severity, note, warning
from bf16conv.support.errors import ExecutionError
from bf16conv.verify.comparison import Comparison
from bf16conv.verify.evaluator import Evaluator, distinct
from bf16conv.verify.findings import judge
from bf16conv.verify.gate import Gate

RUNTIME_IS_WRONG = "runtime_wrong_in_float32"
_FLOAT32_DIFFERS = 1e-4  # two correct float32 runs of a deep network may be this far apart
_SUSPECT = 0.02  # an error that float16's rounding alone hardly makes
_LISTED = 5
_NARROW_SUMS = 2  # emulating them costs about this many more runs


@dataclass(frozen=True, kw_only=True)
class Fallback:
    """The nodes that the device left to the CPU, under the runtime's names for them."""

    nodes: tuple[Mapping[str, str], ...]
    share: float | None  # of the multiply-adds; None if a node that has some is none of the model's

    def diagnostics(self) -> Iterator[Diagnostic]:
        """Runtimes keep a few nodes that compute shapes on the CPU by design, so only lost work warns."""
        if self.nodes:
            counts = FrozenDict(Counter(node["op"] for node in self.nodes).most_common())
            say = note if self.share == 0 else warning
            yield say("ran_on_cpu", self.nodes[0]["node"], moved=counts, share=self.share)


def find_fallback(session: Session) -> Fallback | None:
    if (placed := session.fallback()) is None:
        return None
    heavy = {node.id: node for node in session.model.graph.walk() if node.kind in HEAVY}
    ops = {kind.rpartition("::")[2] for kind in HEAVY}
    # A runtime's optimiser names a fused or inlined node by adding to the old name.
    found = [max((id for id in heavy if id in name), key=len, default=None) for name, op in placed if op in ops]
    share: float | None = None if None in found else 0.0
    if found and share is not None:
        share = Estimate(session.model).share((heavy[id] for id in found if id), session.model)
    return Fallback(nodes=tuple(FrozenDict(node=name, op=op) for name, op in placed), share=share)


def make_tracer(evaluator: Evaluator, converted: Emulation) -> Layers:
    return Layers(evaluator.reference, converted, evaluator.check.emulator.open)


def add_layers(
    evaluator: Evaluator, found: Comparison, session: Session, tracer: Layers | None, *, seeks_culprits: bool
) -> tuple[Comparison, list[Diagnostic]]:
    """Adds every tensor's error, and the culprits. Only the emulator can try a node's rounding alone.

    So without a `tracer` that followed the comparison, the worst batch is emulated, and then traced on the runtime.
    """
    error, _, feed = found.worst[0]
    broke = any(output.new_nan or output.new_inf for output in found.outputs)
    traced = tracer or make_tracer(evaluator, evaluator.check.emulator.open(session.model))
    try:
        if not tracer:
            error = traced.error_on(feed, evaluator.outputs)
        first = traced.first_non_finite(broke_an_output=broke)
        if seeks_culprits:
            blamed = blame(traced, feed, evaluator.outputs, error, first if broke else None)
            said = [note("error_is_spread", count=blamed.spread_over)] * bool(blamed.spread_over)
        else:
            blamed, said = own_errors(traced, feed), [note("culprits_not_sought")]
        if tracer:
            layers, deviations = traced.results(blamed.local), list[Deviation]()
        else:
            layers, deviations, first = measure_layers(traced, blamed.local, session, feed)
    except ExecutionError as failure:
        return found, [note("layers_unseen", why=str(failure))]
    if deviations:
        keep = tuple(deviation.keep_fp32 for deviation in deviations if deviation.keep_fp32)
        said = [note("runtime_deviates", deviations[0].node, first=tuple(deviations[:_LISTED]), keep_fp32=keep)]
    first_id = first.id if first else None
    return replace(found, layers=tuple(layers), culprits=tuple(blamed.culprits), first_non_finite=first_id), said


def find_overflow(evaluator: Evaluator, found: Comparison, converted: Emulation) -> str | None:
    """Names the first node to make a NaN or Inf. In float16, an overflow may end as a finite error."""
    error, _, feed = found.worst[0]
    if error < _SUSPECT or (error < math.inf and not has_float16(converted.model)):
        return None
    tracer = make_tracer(evaluator, converted)
    with suppress(ExecutionError):
        tracer.run(feed, feed)
    first = tracer.first_non_finite(broke_an_output=error == math.inf)
    return first.id if first else None


def has_float16(model: Model) -> bool:
    return any(value.format is FLOAT16 for value in model.values())


def check_runtime(evaluator: Evaluator, runtime: Backend, found: Comparison, severity: Severity) -> Diagnostic | None:
    """Says so if a real runtime, and not the conversion, is why a result is too far off."""
    if node := next((node for node in evaluator.original.graph.walk() if node.kind in NOISE_SOURCES), None):
        return warning("random_numbers", node.id, runtime=runtime.title)
    control = None if found.timed_out else _rerun(evaluator, found, evaluator.reference.model, runtime.in_float32())
    if not control or control.timed_out or control.error <= _FLOAT32_DIFFERS:
        return None
    figures = FrozenDict(runtime=runtime.title, error=control.error, crash=control.crash)
    is_wrong = not evaluator.judge(control, brief=True).is_accurate
    return Diagnostic(RUNTIME_IS_WRONG, severity, None, figures) if is_wrong else None


def check_other_arithmetic(evaluator: Evaluator, found: Comparison, converted: Model) -> Iterator[Diagnostic]:
    """Gives a second figure: a file with no target, emulated on the runtimes that add in float16."""
    assert converted.target
    target, nodes = converted.target, list(converted.graph.walk())

    def special(variant: Target) -> list[Arithmetic]:
        return [each for node in nodes if (each := Arithmetic.of(node, variant)).method]

    if read := {each.node.op: None for each in special(target) if each.method and each.method.evidence == "read"}:
        yield note("rests_on_reading", target=target.name, ops=tuple(read))
    if runtimes := tuple(other.name for other in target.covers if special(other)):
        # The model may never run there, so a mere miss of the tolerance is said, and leaves the verdict alone.
        said = None
        with evaluator.budget.job("float16_sums", "--target", runtimes[0]):
            evaluator.budget.spend(batches=_NARROW_SUMS * len(found.worst))
            there = _rerun(evaluator, found, replace(converted, target=target.at_worst), evaluator.check.emulator)
            misses = not evaluator.judge(there, brief=True).is_accurate
            say = warning if misses and not judge(Gate(), there).is_accurate else note
            said = say("float16_sums", names=runtimes, error=there.error, misses=misses and evaluator.gate.is_set)
        yield from filter(None, [said])


def _rerun(evaluator: Evaluator, found: Comparison, model: Model, backend: Backend) -> Comparison:
    return evaluator.try_model(model, distinct(run.batch for run in found.worst), brief=True, on=backend)
