"""All that a report says, as frozen values. The terminal, the page and the JSON are made from these."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from bf16conv.conversion.summary import ConversionSummary
from bf16conv.report.reasons import reason_text
from bf16conv.report.sentences import sentence
from bf16conv.search.summary import TuningSummary
from bf16conv.support.diagnostics import Diagnostic, Verdict, verdict_of, worst_verdict
from bf16conv.verify.comparison import Comparison
from bf16conv.verify.verification import Verification

Data = TypeVar("Data", bound="ReportData | FolderData")


class NextStep(NamedTuple):
    why: Diagnostic
    command: tuple[str, ...] = ()  # its words
    widens: bool = False  # it gives up 16-bit inputs and outputs
    has_placeholders: bool = False  # for what exists only inside a program

    @property
    def advice(self) -> str:
        widening = " The inputs and outputs then stay float32." * self.widens
        return sentence(self.why) + widening + " Put your own files for the words in capitals." * self.has_placeholders


@dataclass(frozen=True, kw_only=True)
class Proof:
    """What a report is about. A model has the SHA-256 of each of its files, or none if it is only in memory."""

    original: Mapping[str, str]
    converted: Mapping[str, str]
    data: str | None  # the SHA-256 of the batches, if all were read
    version: str
    date: str


@dataclass(frozen=True)
class ReportData:
    verification: Verification
    conversion: ConversionSummary | None
    tuning: TuningSummary | None
    files: tuple[Path, ...]  # that the run read or wrote, which saving the report must not replace
    next_step: NextStep | None = None
    proof: Proof | None = None  # a command that only prints needs none

    @classmethod
    def of(
        cls, checked: Verification, made: ConversionSummary | None, tuning: TuningSummary | None, files: Iterable[Path]
    ) -> "ReportData":
        """It holds none of the user's batches."""
        bare = replace(checked, comparison=replace(checked.comparison, worst=(), hardest=()))
        return cls(bare, made, tuning, tuple(files))

    @property
    def all(self) -> list["ReportData"]:
        return [self]

    @property
    def next_steps(self) -> list[NextStep]:
        return [self.next_step] if self.next_step else []

    @property
    def original(self) -> str:
        return self.verification.original

    @property
    def converted(self) -> str:
        return self.verification.converted

    @property
    def comparison(self) -> Comparison:
        return self.verification.comparison

    @property
    def diagnostics(self) -> list[Diagnostic]:
        """What failed, then what warns, then the notes."""
        conversion, tuning = self.conversion, self.tuning
        found = (
            *([tuning.outcome] if tuning else ()),
            *(conversion.shortfalls if conversion else ()),
            *self.verification.diagnostics,
            *(conversion.remarks if conversion else ()),
            *(tuning.warnings if tuning else ()),
        )
        return sorted(found, key=lambda each: ("fail", "warn", "note").index(each.severity))

    @property
    def findings(self) -> list[str]:
        return [sentence(each) for each in self.diagnostics if each.severity != "note"]

    @property
    def verdict(self) -> Verdict:
        return verdict_of(self.diagnostics, compared=bool(self.comparison.outputs))

    def said(self, code: str) -> Diagnostic | None:
        return next((each for each in self.diagnostics if each.code == code), None)

    def reason(self, node: str) -> str | None:
        """Says why a node has its precision, if the report comes from a conversion."""
        found = self.conversion.reasons.get(node) if self.conversion else None
        return reason_text(found) if found else None


@dataclass(frozen=True, kw_only=True)
class FolderData:
    original: str
    converted: str
    models: Mapping[str, ReportData]  # by name within the folder
    diagnostics: tuple[Diagnostic, ...] = ()  # on the folder as a whole
    next_step: NextStep | None = None

    @property
    def all(self) -> list[ReportData]:
        return list(self.models.values())

    @property
    def next_steps(self) -> list[NextStep]:
        """A folder has one for all its models. In a project, each has its own too."""
        steps = [*(report.next_step for report in self.all), self.next_step]
        return list({(step.command, step.advice): step for step in steps if step}.values())

    @property
    def files(self) -> tuple[Path, ...]:
        return tuple({file for report in self.all for file in report.files})

    @property
    def verdict(self) -> Verdict:
        return worst_verdict([verdict_of(self.diagnostics), *(report.verdict for report in self.all)])


class Row(NamedTuple):
    """One model in a summary. It may not have run this time."""

    name: str
    figures: str  # in one line
    report: Mapping[str, Any]  # as JSON
    skipped: bool = False  # nothing has changed since it passed

    @property
    def verdict(self) -> Verdict:
        verdict: Verdict = self.report["verdict"]
        return verdict

    @property
    def error(self) -> str | None:
        """Bad input, which left it without a result."""
        return self.report.get("error")


@dataclass(frozen=True, kw_only=True)
class ProjectData(FolderData):
    """Its `models` are those that ran. They may differ in type and target."""

    rows: tuple[Row, ...]  # for every model
    paths: tuple[Path, ...]  # of the inputs and results

    @property
    def files(self) -> tuple[Path, ...]:
        return (*super().files, *self.paths)

    @property
    def verdict(self) -> Verdict:
        return worst_verdict([super().verdict, *(row.verdict for row in self.rows)])


def saved_as(report: Data, flag: str, path: str) -> Data:
    """Makes the next step's command write the report at `path` again, or that would still tell of the old model."""
    if (step := report.next_step) and step.command:
        return replace(report, next_step=step._replace(command=(*step.command, flag, path)))
    return report
