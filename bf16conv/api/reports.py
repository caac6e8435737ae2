"""The accuracy reports that Python programs get. They are not built directly; see docs/report.md."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic

from bf16conv.blame.culprits import Culprit
from bf16conv.blame.layers import Layer
from bf16conv.config import kinds
from bf16conv.metrics.difference import OutputError
from bf16conv.report.as_json import as_json, as_text, list_rows
from bf16conv.report.data import Data, FolderData, ReportData, saved_as
from bf16conv.report.sentences import sentence
from bf16conv.support.diagnostics import Verdict
from bf16conv.support.files import StrPath, write_text


@dataclass(frozen=True, repr=False)
class _AnyReport(Generic[Data]):
    _data: Data

    @property
    def verdict(self) -> Verdict:
        return self._data.verdict

    @property
    def passed(self) -> bool:
        """Every model was compared with its original, and nothing failed."""
        return self.verdict in {"pass", "warn"}

    def to_dict(self) -> dict[str, Any]:
        """As strict JSON data: an infinite figure is None."""
        return as_json(self._data)

    def save_json(self, path: StrPath) -> None:
        self._save(path, "--json", lambda data: as_text(as_json(data)))

    def save_html(self, path: StrPath) -> None:
        """One page that works offline."""
        from bf16conv.report.page import render

        self._save(path, "--html", render)

    def save_markdown(self, path: StrPath) -> None:
        """A short summary, as for a pull request."""
        from bf16conv.report.markdown import as_markdown

        self._save(path, "--markdown", as_markdown)

    def _save(self, path: StrPath, flag: str, form: Callable[[Data], str]) -> None:
        kinds.check("path", path, kinds.PATH)
        write_text(path, form(saved_as(self._data, flag, os.fspath(path))), self._data.files)

    def __str__(self) -> str:
        from bf16conv.report import terminal

        return terminal.as_text(self._data)

    def _repr_html_(self) -> str:
        from bf16conv.report.page import render_framed

        return render_framed(self._data)


@dataclass(frozen=True, repr=False)
class Report(_AnyReport[ReportData]):
    """How far a converted model is from its original."""

    @property
    def findings(self) -> list[str]:
        """What failed, then what warns."""
        return self._data.findings

    @property
    def outputs(self) -> list[OutputError]:
        return list(self._data.comparison.outputs)

    @property
    def layers(self) -> list[Layer]:
        return list(self._data.comparison.layers)

    @property
    def culprits(self) -> list[Culprit]:
        return list(self._data.comparison.culprits)

    def __repr__(self) -> str:
        return f"<Report {self.verdict}: {', '.join(f'{o.name!r} rel_l2={o.rel_l2}' for o in self.outputs)}>"


@dataclass(frozen=True, repr=False)
class FolderReport(_AnyReport[FolderData]):
    """What `convert_folder` returns. Its verdict is the worst of its models'."""

    @property
    def models(self) -> Mapping[str, Report]:
        """By the result's name within its folder."""
        return {name: Report(data) for name, data in self._data.models.items()}

    @property
    def output(self) -> Path:
        """The folder that holds the results."""
        return Path(self._data.converted)

    @property
    def notes(self) -> list[str]:
        """What was left out or only copied, and what a client's configuration needs."""
        return [*map(sentence, self._data.diagnostics)]

    def __repr__(self) -> str:
        return f"<FolderReport {self.verdict}: {', '.join(self._data.models)}>"


@dataclass(frozen=True, repr=False)
class ProjectReport(FolderReport):
    """What `convert_project` returns. Its `models` are those that ran this time."""

    @property
    def verdicts(self) -> Mapping[str, Verdict]:
        """Of every model, by its result's path from the project file."""
        return {row.name: row.verdict for row in list_rows(self._data)}

    @property
    def skipped(self) -> list[str]:
        """The models that are unchanged since they passed."""
        return [row.name for row in list_rows(self._data) if row.skipped]

    @property
    def errors(self) -> Mapping[str, str]:
        """Why a model could not be converted. Its verdict is "fail"."""
        return {row.name: row.error for row in list_rows(self._data) if row.error}

    def __repr__(self) -> str:
        return f"<ProjectReport {self.verdict}: {', '.join(self.verdicts)}>"
