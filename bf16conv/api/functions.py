"""The functions that the package exports. docs/api.md describes their arguments."""

import inspect
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, TypeAlias, TypeVar

import onnx

from bf16conv.api.reports import FolderReport, ProjectReport, Report
from bf16conv.api.results import Conversion, exported, opened
from bf16conv.backends.emulator.carrier import from_carrier
from bf16conv.backends.emulator.engine import UserKernels
from bf16conv.backends.registry import backends_for
from bf16conv.config import kinds
from bf16conv.config.options import resolve_options
from bf16conv.config.request import CHOICES, Metric, Request, Selector
from bf16conv.config.rule_files import RuleSource, read_rules
from bf16conv.config.rules import OpDeclaration
from bf16conv.data.batches import fit
from bf16conv.data.sources import Data
from bf16conv.folders import convert as folders
from bf16conv.folders import project
from bf16conv.ir.graph import Model
from bf16conv.ir.io.load import load
from bf16conv.ir.io.save import scratch_draft
from bf16conv.ir.io.write import to_proto
from bf16conv.pipeline.diff import check_for_diff, diff_models
from bf16conv.support.collector import collector_paused
from bf16conv.support.errors import Error, suggest
from bf16conv.support.files import StrPath
from bf16conv.synthetic.sizes import Shapes
from bf16conv.verify.check import Check
from bf16conv.verify.evaluator import Evaluator

if TYPE_CHECKING:
    import onnx_graphsurgeon

ModelSource: TypeAlias = "StrPath | onnx.ModelProto | onnx_graphsurgeon.Graph | Conversion"
Rules = RuleSource | Iterable[RuleSource]
Selectors = Selector | Iterable[Selector]
Function = TypeVar("Function", bound=Callable[..., Any])
Tolerance = float | Mapping[str, float]


def convert(
    model: ModelSource,
    *,
    dtype: str | None = None,
    preset: str | None = None,
    target: StrPath | None = None,
    rules: Rules = (),
    keep_fp32: Selectors = (),
    force_narrow: Selectors = (),
    narrow_all_io: bool = False,
    narrow_io: str | Iterable[str] = (),
    expand_rnn: bool = False,
    no_fold: bool = False,
    data: Data | Sequence[StrPath] | None = None,
    shapes: Shapes | None = None,
    dims: Mapping[str, int] | None = None,
    tolerance: Tolerance | Sequence[Tolerance] | None = None,
    metric: Metric | Sequence[Metric] = "rel_l2",
    labels: StrPath | None = None,
    outputs: str | Iterable[str] = (),
    carry: Mapping[str, str] | None = None,
    steps: int | None = None,
    generate: int | None = None,
    atol: float | None = None,
    rtol: float | None = None,
    layers: bool = False,
    engine: str | None = None,
    kernels: UserKernels | None = None,
    no_verify: bool = False,
    no_mend: bool = False,
    tune: bool = False,
    max_seconds: float | None = None,
    external_data: bool | None = None,
) -> Conversion:
    """Convert a model to 16-bit mixed precision, as the command does. `model` is never changed.

    A failed check raises nothing, so look at `passed` on the result. With no data, the check runs only then.
    """
    request = _request(locals(), but=["model"])
    if tune and tolerance == {}:
        raise Error("tolerance is empty, so there is nothing to tune for; give a number, or numbers by output name")
    options, check = resolve_options(request), Check.of(request)
    with collector_paused():
        original = _load(model, options.user.ops)
    return Conversion(Evaluator(original, check), options)


_OPTIONS = {name: each for name, each in inspect.signature(convert).parameters.items() if name != "model"}


def _with_options(function: Function) -> Function:
    """Shows the options of `convert` in place of `**options`, for help() and editors."""
    signature = inspect.signature(function)
    parameters = [*list(signature.parameters.values())[:-1], *_OPTIONS.values()]
    vars(function)["__signature__"] = signature.replace(parameters=parameters)
    return function


@_with_options
def tune(model: ModelSource, **options: Any) -> Conversion:
    """Convert with the most 16-bit work that meets the tolerance on `data`. It is `convert` with `tune=True`."""
    options["tune"] = True
    return convert(model, **options)


@_with_options
def convert_folder(
    folder: StrPath, output: StrPath | None = None, *, beside: bool = False, **options: Any
) -> FolderReport:
    """Convert and verify every model of a folder, and write the results. It takes the options of `convert`."""
    for name in options.keys() - _OPTIONS:
        raise TypeError(f"convert_folder() got an unexpected keyword argument {name!r}.{suggest(name, _OPTIONS)}")
    kinds.check("folder", folder, kinds.PATH)
    request = Request.of(output=output, beside=beside, **options)
    if not os.path.isdir(folder):
        raise Error(f"{os.fspath(folder)}: is not a folder; `convert` takes a single model")
    return FolderReport(folders.convert_folder(Path(folder), Check.of(request)))


def convert_project(file: StrPath) -> ProjectReport:
    """Convert and verify every model of a project file, and write the results. One that fails stops no other."""
    kinds.check("file", file, kinds.PATH)
    return ProjectReport(project.convert_project(Path(file), Request.of()))


def diff(
    fp32: ModelSource,
    bf16: "ModelSource | None" = None,
    *,
    recorded: StrPath | None = None,
    target: StrPath | None = None,
    data: Data | Sequence[StrPath] | None = None,
    shapes: Shapes | None = None,
    dims: Mapping[str, int] | None = None,
    tolerance: Tolerance | Sequence[Tolerance] | None = None,
    metric: Metric | Sequence[Metric] = "rel_l2",
    labels: StrPath | None = None,
    outputs: str | Iterable[str] = (),
    carry: Mapping[str, str] | None = None,
    steps: int | None = None,
    generate: int | None = None,
    atol: float | None = None,
    rtol: float | None = None,
    layers: bool = False,
    engine: str | None = None,
    rules: Rules = (),
    kernels: UserKernels | None = None,
    max_seconds: float | None = None,
) -> Report:
    """Run two models on the same inputs, and report how far apart they are. With no data, the inputs are synthetic."""
    request = _request(locals(), but=["fp32", "bf16"])
    if (bf16 is None) == (recorded is None):
        raise Error("give either the converted model or its recorded= outputs")
    if not isinstance(bf16, Conversion):
        options, check = resolve_options(request), check_for_diff(request)
        original, model = _load(fp32, options.user.ops), None if bf16 is None else _load(bf16, options.user.ops)
        return Report(diff_models(Evaluator(original, check), model, options))
    made, asked = opened(bf16)
    choices = {name: getattr(request, name) or getattr(asked, name) for name in CHOICES}  # for the next step to repeat
    request = replace(request, rules=(*asked.rules, *request.rules), **choices)
    options = (
        replace(made.options, user=read_rules(request.rules), target=resolve_options(request).target)
        if target or rules
        else made.options
    )
    evaluator = Evaluator(_load(fp32, options.user.ops), check_for_diff(request))
    with scratch_draft() as draft:  # what is judged is what `save` writes
        draft.write(made.model, asked.external_data)
        (written := draft.open(options.user.ops)).target = options.target
        return Report(diff_models(evaluator, written, options, made))


class Session:
    """Prepares any model once, to run it many times."""

    def __init__(
        self, model: ModelSource, *, engine: str | None = None, rules: Rules = (), kernels: UserKernels | None = None
    ) -> None:
        request = Request.of(engine=engine, rules=rules, kernels=kernels)
        declared = read_rules(request.rules).ops
        self._model = opened(model)[0].model if isinstance(model, Conversion) else _load(model, declared)
        self._session = backends_for(engine, request.kernels)[1].open(self._model)

    def run(self, feed: Mapping[str, Any]) -> dict[str, Any]:
        """The outputs by name. A 16-bit output is an array of that type."""
        kinds.check("feed", feed, kinds.FEED)
        results = self._session.run(fit(self._model, "the feed", feed).feed)
        return {value.name: from_carrier(value, results[value.name]) for value in self._model.graph.outputs}

    def close(self) -> None:
        """Ends a real runtime's process now, and not when the session is collected. A `with` block does this."""
        self._session.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def run(
    model: ModelSource,
    feed: Mapping[str, Any],
    *,
    engine: str | None = None,
    rules: Rules = (),
    kernels: UserKernels | None = None,
) -> dict[str, Any]:
    """Execute any model once, as a Session does."""
    with Session(model, engine=engine, rules=rules, kernels=kernels) as session:
        return session.run(feed)


def _request(arguments: Mapping[str, Any], but: Iterable[str]) -> Request:
    return Request.of(**{name: arguments[name] for name in arguments if name not in but})


def _load(model: ModelSource, declared: Iterable[OpDeclaration]) -> Model:
    if isinstance(model, Conversion):
        made, _ = opened(model)
        return replace(load(to_proto(made.model), declared), made_from=(*made.model.files(), *made.options.files()))
    return load(model if isinstance(model, str | os.PathLike | onnx.ModelProto) else exported(model), declared)
