"""The functions that the package exports. docs/api.md describes their arguments."""

import os
from collections.abc import Iterable, Mapping
from numbers import Real
from typing import TYPE_CHECKING, Any, TypeAlias

import onnx

from bf16conv.compare.gate import Gate, Tolerance
from bf16conv.conversion import Conversion, collector_paused
from bf16conv.errors import Error
from bf16conv.execute.batches import fit
from bf16conv.execute.carrier import from_carrier
from bf16conv.execute.engine import UserKernels
from bf16conv.execute.sources import Data
from bf16conv.execute.synthetic import Shapes
from bf16conv.files import StrPath
from bf16conv.model.graph import Model
from bf16conv.model.load import load
from bf16conv.plan.options import Selector, resolve_options
from bf16conv.plan.prepare import prepare
from bf16conv.report.report import Report
from bf16conv.report.verify import Check, verify
from bf16conv.rewrite.graphsurgeon import exported
from bf16conv.rulebook.files import RuleSource, read_rules
from bf16conv.rulebook.rules import OpDeclaration
from bf16conv.tuning import tuner
from bf16conv.tuning.objective import Score

if TYPE_CHECKING:
    import onnx_graphsurgeon

ModelSource: TypeAlias = "StrPath | onnx.ModelProto | onnx_graphsurgeon.Graph | Conversion"
Rules = RuleSource | Iterable[RuleSource]
Selectors = Selector | Iterable[Selector]

DEFAULT_TOLERANCE = 0.01  # of tuning


def convert(
    model: ModelSource,
    *,
    preset: str | None = None,
    rules: Rules = (),
    keep_fp32: Selectors = (),
    force_bf16: Selectors = (),
    bf16_io: bool = False,
    target: StrPath | None = None,
    expand_rnn: bool = False,
) -> Conversion:
    """Rewrite a model in bfloat16 mixed precision. It runs nothing, and `model` is never changed."""
    options = resolve_options(
        preset=preset,
        rules=rules,
        keep_fp32=keep_fp32,
        force_bf16=force_bf16,
        bf16_io=bf16_io,
        target=target,
        expand_rnn=expand_rnn,
    )
    with collector_paused():
        return Conversion(prepare(_load(model, options.user.ops), options), options)


def diff(
    fp32: ModelSource,
    bf16: ModelSource,
    *,
    data: Data | None = None,
    shapes: Shapes | None = None,
    tolerance: Tolerance | None = None,
    metric: str = "rel_l2",
    atol: float | None = None,
    rtol: float | None = None,
    layers: bool = False,
    engine: str | None = None,
    rules: Rules = (),
    kernels: UserKernels | None = None,
) -> Report:
    """Run two models on the same inputs, and report how far apart they are. With no data, the inputs are synthetic."""
    check = Check(data, shapes or {}, Gate.of(tolerance, metric, atol, rtol), engine, kernels, layers)
    declared = [*(bf16._options.user.ops if isinstance(bf16, Conversion) else ()), *read_rules(rules).ops]
    report = verify(_load(fp32, declared), _runnable(bf16, declared), check)
    if isinstance(bf16, Conversion):
        report._conversion, report._reasons = bf16._summary(), bf16._reasons()
    return report


def run(
    model: ModelSource,
    feed: Mapping[str, Any],
    *,
    engine: str | None = None,
    rules: Rules = (),
    kernels: UserKernels | None = None,
) -> dict[str, Any]:
    """Execute any model, and return its outputs by name. A bfloat16 output is an ml_dtypes.bfloat16 array."""
    loaded = _runnable(model, read_rules(rules).ops)
    (runner,) = Check(engine=engine, kernels=kernels).runners(loaded)
    outputs = runner.run(fit(loaded, "the feed", feed).feed)
    return {value.name: from_carrier(value, outputs[value.name]) for value in loaded.graph.outputs}


def tune(
    model: ModelSource,
    *,
    data: Data | None = None,
    tolerance: Tolerance | None = None,
    metric: str | Score = "rel_l2",
    max_seconds: float | None = None,
    shapes: Shapes | None = None,
    layers: bool = False,
    engine: str | None = None,
    kernels: UserKernels | None = None,
    preset: str | None = None,
    rules: Rules = (),
    keep_fp32: Selectors = (),
    force_bf16: Selectors = (),
    bf16_io: bool = False,
    target: StrPath | None = None,
    expand_rnn: bool = False,
) -> tuner.Tuning:
    """Convert with the most bfloat16 that meets the tolerance on `data`. Check `passed` on the result.

    `metric` may be a function `(outputs, batch) -> score`; the tolerance is then how far its mean may fall.
    """
    options = resolve_options(
        preset=preset,
        rules=rules,
        keep_fp32=keep_fp32,
        force_bf16=force_bf16,
        bf16_io=bf16_io,
        target=target,
        expand_rnn=expand_rnn,
    )
    if tolerance is None and (callable(metric) or metric == "rel_l2"):
        tolerance = DEFAULT_TOLERANCE
    if not callable(metric):
        gate, score, loss = Gate.of(tolerance, metric), None, 0.0
    elif isinstance(tolerance, Real) and float(tolerance) >= 0:
        gate, score, loss = Gate(only_faults=True), metric, float(tolerance)
    else:
        raise Error("with a metric of your own, the tolerance is one number from 0 up: how far the score may fall")
    check = Check(data, shapes or {}, gate, engine, kernels, layers)
    first = _load(model, options.user.ops)
    return tuner.tune(
        lambda: load(first.source, options.user.ops, first.path), options, check, score, loss, max_seconds
    )


def _load(model: ModelSource, declared: Iterable[OpDeclaration]) -> Model:
    if isinstance(model, Conversion):
        return load(model.model, declared)
    return load(model if isinstance(model, str | os.PathLike | onnx.ModelProto) else exported(model), declared)


def _runnable(model: ModelSource, declared: Iterable[OpDeclaration]) -> Model:
    """A conversion runs as it is, with its weights still on disk, unless its proto was handed out and may be edited."""
    if isinstance(model, Conversion):
        if "model" not in vars(model):
            return model._converted
        declared = [*model._options.user.ops, *declared]
    return _load(model, declared)
