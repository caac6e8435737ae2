"""Verifies a model: compares it with the original on all the batches, judges that, and says what it rests on."""

import logging
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

from onnx import TensorProto

from bf16conv.backends.interface import Backend, Machine
from bf16conv.config.kinds import is_path
from bf16conv.config.request import DEFAULT_STEPS
from bf16conv.config.targets import ANY_RUNTIME, RUNTIMES, load_target
from bf16conv.data.batches import required_inputs
from bf16conv.data.recording import Recording
from bf16conv.ir.graph import Model, present
from bf16conv.ir.state import state_pairs
from bf16conv.steps.stepping import ONCE, Decoding
from bf16conv.support.diagnostics import Diagnostic, FrozenDict, Verdict, failure, note, verdict_of, warning
from bf16conv.support.errors import Error, refuse
from bf16conv.verify import diagnosis
from bf16conv.verify.budget import OutOfTime
from bf16conv.verify.check import Check
from bf16conv.verify.comparison import Comparison
from bf16conv.verify.diagnosis import RUNTIME_IS_WRONG, Fallback
from bf16conv.verify.evaluator import Evaluator, narrow_type
from bf16conv.verify.gate import Gate

_log = logging.getLogger(__name__)
_NARROW: dict[int, str] = {TensorProto.FLOAT16: "float16", TensorProto.BFLOAT16: "bfloat16"}


@dataclass(frozen=True, kw_only=True)
class Verification:
    original: str
    converted: str
    gate: Gate
    dtype: str | None = None  # of the converted model
    engine: str | None = None  # None if nothing ran
    machine: Machine | None = None
    target: str | None = None  # the built-in one that the file is for
    fallback: Fallback | None = None
    synthetic: bool = False
    data: tuple[str, ...] = ()  # the paths that the user gave for it
    comparison: Comparison = field(default_factory=Comparison)
    is_inaccurate: bool = False  # it ran, and its judgement is that it is not accurate enough
    has_room: bool = False  # as for a judgement
    diagnostics: tuple[Diagnostic, ...] = ()  # its notes say what the verdict does not cover

    @property
    def verdict(self) -> Verdict:
        return verdict_of(self.diagnostics, compared=bool(self.comparison.outputs))

    @property
    def blames_the_runtime(self) -> bool:
        """Then no change of the plan can help."""
        return any(each.code == RUNTIME_IS_WRONG for each in self.diagnostics)

    @property
    def passing_tolerance(self) -> float | None:
        """The tolerance that would just pass, if any would."""
        if self.blames_the_runtime or math.isinf(self.comparison.error):
            return None
        score = self.comparison.gated_score(self.gate)
        return None if score is None or math.isinf(score) else max(score, 0) if self.gate.judges_a_task else score

    def said(self, code: str) -> Diagnostic | None:
        return next((each for each in self.diagnostics if each.code == code), None)

    def saying(self, *said: Diagnostic) -> "Verification":
        return replace(self, diagnostics=(*self.diagnostics, *said))


def verify(evaluator: Evaluator, converted: Model, *, layers: bool = False) -> Verification:
    """Runs the model on each engine that it must hold on. The user's speaks, unless another does worse."""
    check_interfaces(evaluator.original, converted, evaluator.check)
    first, *others = evaluator.engines_for(converted)
    checked = _verify_on(first, evaluator, converted, layers)
    for other in (_verify_on(each, evaluator, converted, layers) for each in others if checked.verdict != "fail"):
        if other.verdict == "fail" or other.is_inaccurate > checked.is_inaccurate:
            return other.saying(note("engine_hides_it", runtime=first.title, error=checked.comparison.error))
    return checked


def _verify_on(engine: Backend, evaluator: Evaluator, converted: Model, layers: bool) -> Verification:
    check, request = evaluator.check, evaluator.check.request
    named, target, dtype = converted.made_with("target"), converted.target, narrow_type(converted)
    if engine.how == "emulated":
        converted = replace(converted, target=target or load_target(ANY_RUNTIME))
    with engine.open(evaluator.runnable(converted)) as session:
        emulation = session.emulation()
        tracer = diagnosis.make_tracer(evaluator, emulation) if layers and emulation else None
        try:
            with evaluator.in_time():
                found = evaluator.compare(session, tracer=tracer)
        except OutOfTime as stop:
            found = replace(stop.so_far or Comparison(), cut_off=True, worst=())
        judged, fallback = evaluator.judge(found), diagnosis.find_fallback(session)
        said: list[Diagnostic] = [*judged.findings, *(fallback.diagnostics() if fallback else ())]
        so_far = note("first_verdict", verdict=verdict_of(said), error=found.error, count=found.batches)
        evaluator.budget.open(evaluator.original, found.work, found.batches, so_far)
        if layers and found.worst and (tracer or not found.crash):
            seeks = request.layers or request.has("json") or bool(judged.findings)  # the page needs only the tensors
            with evaluator.budget.job("layers", is_asked=True):
                found, on_blame = diagnosis.add_layers(evaluator, found, session, tracer, seeks_culprits=seeks)
                said += on_blame
        elif emulation and found.worst:
            found = replace(found, first_non_finite=diagnosis.find_overflow(evaluator, found, emulation))
    severity = judged.findings[0].severity if judged.findings else None
    if severity and engine.how == "measured" and not (judged.is_accurate or found.cut_off):
        said = _with_cause(said, diagnosis.check_runtime(evaluator, engine, found, severity))
    elif severity and found.first_non_finite and diagnosis.has_float16(converted):
        said.append(Diagnostic("float16_overflow", severity, found.first_non_finite))
    said += [*_left_uncomputed(evaluator, converted, session.model), *engine.accuracy_caveats(dtype)]
    if emulation and found.outputs and severity != "fail":
        said += diagnosis.check_other_arithmetic(evaluator, found, converted)
    if emulation and named and not target:
        said.append(note("target_not_at_hand", target=named))
    _log.info("verify: %d batches, %d findings", found.batches, len(said))
    return Verification(
        original=evaluator.original.label,
        converted=converted.label,
        engine=engine.name,
        machine=engine.machine(),
        target=target.name + target.suffix if target and target.name in RUNTIMES else None,
        fallback=fallback,
        dtype=dtype,
        gate=evaluator.gate,
        synthetic=check.is_synthetic,
        data=tuple(map(str, filter(is_path, request.data))),
        comparison=found,
        is_inaccurate=not judged.is_accurate,
        has_room=judged.has_room,
        diagnostics=(*said, *_notes(evaluator, found)),
    )


def verify_recorded(evaluator: Evaluator, path: Path) -> Verification:
    """Takes the converted model's outputs from a recording, which holds one run of each batch."""
    original, recording = evaluator.original, Recording(path, evaluator.outputs)
    check = replace(evaluator.check, engine=recording, rereads=False)
    checked = verify(Evaluator(original, check, lambda: recording.matched(evaluator.batches)), original)
    for output in checked.comparison.outputs:
        if change := output.shape_change or output.type_change:
            raise Error(f"{path}: for {output.worst_batch}, the output {output.name!r} does not fit: {change}")
    return replace(checked, converted=str(path), dtype=None)


def unverified(evaluator: Evaluator, converted: str, why: str) -> Verification:
    """A tolerance that could not be checked has not been met."""
    gate = evaluator.gate
    finding = (failure if gate.is_set else warning)("unverified", why=why)
    return Verification(original=evaluator.original.label, converted=converted, gate=gate, diagnostics=(finding,))


def check_interfaces(original: Model, converted: Model, check: Check) -> None:
    def refuse_unless_same(what: str, first: Iterable[str], second: Iterable[str], advice: str = "") -> None:
        if differing := set(first) ^ set(second):
            names = ", ".join(map(repr, sorted(differing)[:5]))
            raise Error(f"{original.label} and {converted.label} have different {what}: only one has {names}{advice}")

    before, after = ([value.name for value in required_inputs(model)] for model in (original, converted))
    refuse_unless_same("inputs", before, after)
    refuse_unless_same("outputs", check.compared(original), check.compared(converted), "; choose some with --outputs")
    refuse(check.carry.unmatched(converted))


def _left_uncomputed(evaluator: Evaluator, whole: Model, part: Model) -> Iterator[Diagnostic]:
    """A tolerance holds for the part that ran, unless the rest is in 16 bits or was asked about."""
    if part.graph is whole.graph:
        return
    ran, first = set(part.graph.walk()), evaluator.check.emulator.unknown_nodes(whole)[0]
    left = [node for node in whole.graph.walk() if node not in ran and not node.inserted]
    narrow = sum(any(value.format for value in present((*node.inputs, *node.outputs))) for node in left)
    lost = tuple(value.name for value in whole.graph.outputs if value.name not in evaluator.outputs)
    is_named = any(name in gate.limits for gate in evaluator.gate.each for name in lost)
    needs_all = narrow or evaluator.gate.has("top1") or evaluator.check.engine.how == "measured"
    say = failure if is_named or (needs_all and evaluator.gate.is_set) else warning
    yield say("checked_in_part", first.id, op=first.kind, count=len(left), narrow=narrow, names=lost)


def _with_cause(said: list[Diagnostic], cause: Diagnostic | None) -> list[Diagnostic]:
    """Where the runtime is wrong in float32, that comes first, and keeping a node in float32 mends nothing."""
    if not cause or cause.code != RUNTIME_IS_WRONG:
        return [*said, *filter(None, [cause])]
    bare = (replace(d, figures=FrozenDict(d.figures, keep_fp32=())) if "keep_fp32" in d.figures else d for d in said)
    return [cause, *bare]


def _notes(evaluator: Evaluator, found: Comparison) -> Iterator[Diagnostic]:
    """Says what the verdict does not cover."""
    model, check = evaluator.reference.model, evaluator.check
    yield from evaluator.tally.notes(found.batches)
    if check.is_synthetic:
        yield note("built_in_sentences" if found.on_sentences else "synthetic_inputs")
        if found.batches and not found.on_sentences and check.wants_sentences(model):
            yield note("tokenizer_unused")
    for output in (each for each in found.outputs if 0 < each.uncompared <= each.elements / 2):
        yield note("partly_compared", output=output.name, count=output.uncompared, elements=output.elements)
    if found.cut_short:
        yield note("samples_cut_short", count=found.cut_short)
    if dtype := _stored_in(model):
        yield note("narrow_reference", dtype=dtype)
    for gate in (gate for gate in check.gate.each if gate.overridden):
        yield note("tolerance_overridden", metric=gate.metric, limits=gate.overridden)
    if not check.is_synthetic and found.coverage and found.coverage.ruled_out:
        yield note("branches_ruled_out", count=found.coverage.never_ran)
    if isinstance(evaluator.stepping(), Decoding):
        if found.batches and not found.steps and not check.generates:
            yield note("cache_not_stepped")
    elif check.carry is ONCE and (pairs := {output.name: into.name for output, into in state_pairs(model)}):
        yield note("state_not_stepped", carry=FrozenDict(pairs), steps=DEFAULT_STEPS)


def _stored_in(reference: Model) -> str | None:
    """The reference is widened, so only the file that it was read from still tells its weights' type."""
    for graph in (scope.source for scope in reference.graph.scopes() if scope.source):
        constants = (each.t for node in graph.node if node.op_type == "Constant" for each in node.attribute)
        for tensor in (*graph.initializer, *constants):
            if tensor.data_type in _NARROW and tensor.dims:
                return _NARROW[tensor.data_type]
    return None
