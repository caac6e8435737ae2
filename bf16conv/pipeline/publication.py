"""Where a run writes: checked before any work is done, and published together when all of it has been written."""

import os
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from pathlib import Path

from bf16conv.config.options import Options
from bf16conv.config.request import Request
from bf16conv.conversion.build import Candidate
from bf16conv.conversion.saved_rules import rules_as_text
from bf16conv.data.export import Export
from bf16conv.data.saved_inputs import check_replaceable, save_inputs
from bf16conv.ir.graph import Model
from bf16conv.ir.io.save import DataNames, Draft, data_path, drafting
from bf16conv.ir.io.seal import our_files, why_not_ours
from bf16conv.report.as_json import as_json, as_text
from bf16conv.report.data import FolderData, ReportData
from bf16conv.steps.stepping import as_given
from bf16conv.support.errors import Error
from bf16conv.support.files import check_writable, replacing
from bf16conv.verify.check import Check
from bf16conv.verify.evaluator import Evaluator


def files_read(models: Iterable[Model], options: Options, check: Check | None = None) -> list[Path]:
    """Lists every file that a run may read. None of its outputs may replace one."""
    of_models = (file for model in models for file in (*model.files(), *Export.of(model).files()))
    return list(dict.fromkeys([*of_models, *options.files(), *(check.files if check else ())]))


def check_destinations(
    request: Request, inputs: Sequence[Path], model: Path | None = None, also_written: Sequence[Path] = ()
) -> None:
    """Refuses an output that cannot be written, that would replace an input, or that is named twice."""
    paths = [path for path in (model, *request.reports.values(), request.save_rules) if path]
    for path in paths:
        check_writable(path, inputs)
    if batches := request.save_inputs:
        check_replaceable(batches, inputs)
        for path in (path for path in paths if path.resolve().is_relative_to(batches.resolve())):
            raise Error(f"{path}: lies in the folder of --save-inputs, which holds only batches")
    taken = [os.path.realpath(path) for path in (*paths, *([data_path(model)] if model else []), *also_written)]
    if len(set(taken)) < len(taken):
        raise Error(f"{max(taken, key=taken.count)}: is named for two outputs")


class Publication(ExitStack):
    """Holds drafts of all that a request writes. If its block ends well they take their names, the first one last."""

    def __init__(self, request: Request) -> None:
        super().__init__()
        self._request = request
        self._batches: Path | None = None

    def add_model(
        self, path: Path, inputs: Sequence[Path], data: DataNames | None = None, *, is_named: bool = False
    ) -> Draft:
        """Only a model that the user `is_named` is replaced unseen. Any other file must be as we wrote it."""
        draft = self.enter_context(drafting(path, inputs, data))
        if not is_named:
            ours = our_files(path)
            for file in (path, *map(path.with_name, draft.data.all())):
                is_unread_chunk = ours and file.is_file() and not file.stat().st_size
                if os.path.lexists(file) and Path(os.path.realpath(file)) not in ours and not is_unread_chunk:
                    way = "move it away" + " or name it with -o" * (not self._request.beside)
                    raise Error(f"{file}: is there already, and would be lost: {why_not_ours(file)}; {way}")
        return draft

    def add_text(self, path: Path, text: str) -> None:
        self.enter_context(replacing(path)).write_bytes(text.encode(errors="backslashreplace"))

    def add_rules(self, result: Candidate) -> None:
        if path := self._request.save_rules:
            self.add_text(path, rules_as_text(result, path.parent))

    def add_batches(self, subfolder: str, evaluator: Evaluator) -> None:
        if folder := self._request.save_inputs:
            self._batches = self._batches or self.enter_context(replacing(folder.resolve()))
            save_inputs(self._batches / subfolder, map(as_given, evaluator.batches))

    def add_report(self, report: ReportData | FolderData) -> None:
        if self._request.json:
            self.add_text(self._request.json, as_text(as_json(report)))
        if self._request.html:
            from bf16conv.report.page import render

            self.add_text(self._request.html, render(report))
        if path := self._request.markdown:
            from bf16conv.report.markdown import as_markdown

            # Every command of a step on GitHub adds to that file.
            is_shared = path == Path(os.environ.get("GITHUB_STEP_SUMMARY", "")) and path.is_file()
            earlier = path.read_text("utf-8", "replace") if is_shared else ""
            self.add_text(path, earlier + "\n" * bool(earlier) + as_markdown(report))
