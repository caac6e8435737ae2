"""The result of `convert` and `tune` that Python programs get, and its exchange with onnx-graphsurgeon."""

from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import onnx

from bf16conv.api.reports import Report
from bf16conv.config import kinds
from bf16conv.config.options import Options
from bf16conv.config.request import Request
from bf16conv.conversion.build import Candidate
from bf16conv.conversion.saved_rules import rules_as_text
from bf16conv.ir.io.load import load
from bf16conv.ir.io.save import drafting, fingerprint, scratch_draft
from bf16conv.ir.io.seal import seal_in_memory
from bf16conv.ir.io.write import to_proto
from bf16conv.pipeline.convert import Plan, candidate_of, choose_plan, deliver
from bf16conv.pipeline.publication import files_read
from bf16conv.report import decisions
from bf16conv.report.data import ReportData
from bf16conv.report.sentences import remarks
from bf16conv.support.errors import Error, brief
from bf16conv.support.files import StrPath, write_text
from bf16conv.verify.evaluator import Evaluator

if TYPE_CHECKING:
    import onnx_graphsurgeon


class _Checked(NamedTuple):
    data: ReportData
    of: bytes  # the fingerprint of the model in memory
    written: bytes  # and that of the file which was verified


class Conversion:
    """What `convert` returns. It is not built directly."""

    def __init__(self, evaluator: Evaluator, options: Options) -> None:
        self._original, self._check, self._options = evaluator.original, evaluator.check, options
        self._inputs = files_read([self._original], options, self._check)
        self._seal = b""
        self._saved: list[Path] = []
        self._handed_out: onnx.ModelProto | None = None
        self._checked: _Checked | None = None
        self._plan = choose_plan(evaluator, options)
        self._result = candidate_of(self._plan)
        if (self._check.sources or self._check.request.tune) and not self._check.request.no_verify:
            self._result = self._deliver(self._plan, evaluator)  # the check may change the plan

    @property
    def report(self) -> Report:
        """The check of the model as `save` writes it, with any edits."""
        current = self._current()
        if not self._checked or (self._handed_out and self._checked.of != fingerprint(current.model)):
            check = self._check.asking(tune=False, no_mend=True)
            self._deliver(
                self._plan if current is candidate_of(self._plan) else current, Evaluator(self._original, check)
            )
        assert self._checked
        return Report(replace(self._checked.data, files=(*self._checked.data.files, *self._saved)))

    @property
    def passed(self) -> bool:
        """The model was compared with its original, and nothing failed."""
        return self.report.passed

    @cached_property
    def plan(self) -> decisions.Plan:
        return decisions.public_plan(self._result)

    @property
    def notes(self) -> tuple[str, ...]:
        """Sentences on the conversion and, where the check has run, on what it found."""
        found = self._checked.data.verification.diagnostics if self._checked and self._check.sources else ()
        return remarks([*self._result.diagnostics, *(each for each in found if each.severity != "note")])

    @property
    def model(self) -> onnx.ModelProto:
        """The converted model, with every weight in memory. Your edits to it are saved and verified."""
        if self._handed_out is None:
            self._handed_out = self._sealed()
        return self._handed_out

    @model.setter
    def model(self, proto: onnx.ModelProto) -> None:
        self._handed_out = proto

    def save(self, path: StrPath, *, external_data: bool | None = None) -> None:
        """Write the conversion. By default its weights lie where the original's did: inside, or in PATH.data."""
        kinds.check("path", path, kinds.PATH)
        layouts = (Request.of(external_data=external_data).external_data, self._check.request.external_data)
        was_external = any(weight.is_external for weight in self._result.model.weights()) or None
        model, checked = self._current().model, self._checked
        with drafting(Path(path), self._inputs) as draft:
            files = draft.write(model, next((each for each in layouts if each is not None), was_external))
            differs = checked and fingerprint(draft.open(self._options.user.ops)) != checked.written
            if checked and differs and fingerprint(model) == checked.of:  # and not because it was edited since
                raise Error(f"{path}: what was written differs from the model that was verified, so it is not saved")
        self._saved += (draft.final.with_name(file.name) for file in files)

    def save_rules(self, path: StrPath) -> None:
        """Write a rule file with which `convert` makes the same model, with no data and no other option."""
        kinds.check("path", path, kinds.PATH)
        write_text(path, rules_as_text(self._result, Path(path).parent), [*self._inputs, *self._saved])

    def to_graphsurgeon(self) -> "onnx_graphsurgeon.Graph":
        """A new Graph to edit, which `diff`, `run` and `convert` take as a model."""
        return _imported(to_proto(self._current().model))

    def _deliver(self, plan: Plan, evaluator: Evaluator) -> Candidate:
        with scratch_draft() as draft:
            result, data = deliver(plan, evaluator, self._options, draft)
            self._checked = _Checked(data, fingerprint(result.model), fingerprint(draft.open(self._options.user.ops)))
        return result

    def _sealed(self) -> onnx.ModelProto:
        self._seal = self._seal or seal_in_memory(self._result.model)
        (proto := to_proto(self._result.model)).MergeFromString(self._seal)
        return proto

    def _current(self) -> Candidate:
        """Gives the conversion with its weights still on disk or, if its owner edited `model`, that."""
        result = self._result
        if self._handed_out is None or self._handed_out == self._sealed():
            return result
        edited = load(self._handed_out, result.options.user.ops)
        return replace(result, model=replace(edited, made_from=tuple(self._inputs), target=result.options.target))


Tuning = Conversion  # what `tune` returns


def opened(conversion: Conversion) -> tuple[Candidate, Request]:
    """For the package's own functions: the conversion as it stands now, and what was asked of it."""
    return conversion._current(), conversion._check.request  # noqa: SLF001 (this module's own names)


def _imported(proto: onnx.ModelProto) -> Any:
    import onnx_graphsurgeon
    from onnx_graphsurgeon.logger import G_LOGGER

    try:
        with G_LOGGER.suppress(G_LOGGER.ERROR):  # it warns that NumPy has no bfloat16, and keeps the ONNX type
            return onnx_graphsurgeon.import_onnx(proto)
    except Exception as error:  # on optional and map types it raises whatever comes
        raise Error(f"graphsurgeon cannot import this model: {brief(error)}") from error


def exported(graph: object) -> onnx.ModelProto:
    """The Graph as a proto, leaving it as it is."""
    import onnx_graphsurgeon

    if not isinstance(graph, onnx_graphsurgeon.Graph):
        raise Error(
            f"a model must be a path, a ModelProto, a graphsurgeon Graph or a Conversion, not {type(graph).__name__}"
        )
    try:
        proto: onnx.ModelProto = onnx_graphsurgeon.export_onnx(graph)
    except onnx_graphsurgeon.OnnxGraphSurgeonException as error:
        raise Error(f"the graphsurgeon Graph cannot be exported: {brief(error)}") from error
    return proto
