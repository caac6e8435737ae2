"""Converts and gates every model of a project file."""

import hashlib
import json
import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from bf16conv.config import user_code
from bf16conv.config.options import default_output, resolve_options
from bf16conv.config.request import OPTIONS, REPORTS, Request, flag_of
from bf16conv.data.digest import hash_batch
from bf16conv.data.replay import Replay
from bf16conv.data.sources import prefixed
from bf16conv.folders.convert import convert_path
from bf16conv.folders.layout import contents
from bf16conv.folders.passed import Passed
from bf16conv.folders.project_file import Entry, read_project
from bf16conv.ir.io.load import load
from bf16conv.numerics.formats import FORMATS
from bf16conv.pipeline.advice import advise_project
from bf16conv.pipeline.publication import Publication, check_destinations, files_read
from bf16conv.report.as_json import error_row, row_of
from bf16conv.report.data import FolderData, ProjectData, ReportData, Row
from bf16conv.support.diagnostics import Diagnostic
from bf16conv.support.errors import Error
from bf16conv.verify.check import Check


def convert_project(file: Path, request: Request) -> ProjectData:
    """The `request` names only the reports on the whole project."""
    for name in (name for name in OPTIONS if request.has(name) and name not in REPORTS):
        raise Error(f"{flag_of(name)} cannot go with a project file; set it there, under [defaults] or for a model")
    entries, passed = read_project(file), Passed(file)
    jobs = [_Job(entry) for entry in entries]
    _check_apart(jobs, file, request, passed.path)
    models, rows, said = dict[str, ReportData](), list[Row](), list[Diagnostic]()
    for job in jobs:
        inputs = passed.hashes([*job.inputs, *_imported_by(job, jobs)])
        if earlier := passed.find(job.key, inputs):
            rows += earlier
            continue
        try:
            report = convert_path(job.entry.path, job.check)
        except (Error, MemoryError) as error:
            rows.append(error_row(_name(job.results[0], file), str(error) or "out of memory"))
            continue
        own = {_name(Path(each.converted), file): _advised(each, report) for each in report.all}
        new = [row_of(name, each) for name, each in own.items()]
        models, rows = models | own, rows + new
        said += report.diagnostics if isinstance(report, FolderData) else ()
        if report.verdict in {"pass", "warn"}:
            late = passed.hashes(_imported_by(job, jobs))  # a metric may import only when it is called
            files_now = late | inputs | passed.hashes(_written(job, report))
            passed.add(job.key, files_now, new, keeping=(each.key for each in jobs))
    folder, files = str(file.parent), (file, *(path for job in jobs for path in (*job.inputs, *job.results)))
    found = ProjectData(
        original=str(file), converted=folder, models=models, diagnostics=tuple(said), rows=tuple(rows), paths=files
    )
    found = replace(found, next_step=advise_project(found, request))
    with Publication(request) as publication:
        publication.add_report(found)
    return found


class _Job:
    """One model of the project, with all that can be checked before any work is done."""

    def __init__(self, entry: Entry) -> None:
        self.entry, path, request = entry, entry.path, entry.request
        with prefixed(entry.place):
            options, self.check = resolve_options(request), Check.of(request)
            for missing in (file for file in self.check.files if not os.path.exists(file)):
                raise Error(f"{missing}: no such file or folder")
            self.inputs = [path, *files_read((), options, self.check)]
            if path.is_dir():
                held = contents(path)
                self.inputs[:1] = (path / name for name in (*held.models, *held.others))
            else:
                with suppress(Error):  # its conversion then says what is wrong, and the other models still run
                    self.inputs += files_read([load(path, options.user.ops, in_place=True)], options)
            self.inputs = list(filter(os.path.isfile, self.inputs))
            formats = map(FORMATS.__getitem__, options.types) if options.chooses_type else [options.format]
            self.results = [request.output] if request.output else [default_output(path, each) for each in formats]
            self.reports = list(filter(None, (*request.reports.values(), request.save_rules, request.save_inputs)))
        # What a loader reads is not known, so its batches count.
        digest = hashlib.sha256(json.dumps(entry.settings, sort_keys=True, default=str).encode())
        for batch in (batch for source in self.check.sources if isinstance(source, Replay) for batch in source):
            hash_batch(batch, digest.update)
        self.key = digest.hexdigest()
        self.code = {file.resolve() for file in map(user_code.file_of, (*request.data, *request.metric)) if file}


def _check_apart(jobs: list[_Job], file: Path, request: Request, record: Path) -> None:
    """Refuses a path that two models would write, or that one would write and any reads."""
    inputs = list(dict.fromkeys([file, *(path for job in jobs for path in job.inputs)]))
    check_destinations(request, inputs)
    read = {Path(os.path.realpath(path)) for path in inputs}
    places = read | {folder for path in read for folder in path.parents}
    taken = {Path(os.path.realpath(path)) for path in (*request.reports.values(), record)}
    for job in jobs:
        own = {Path(os.path.realpath(path)): path for path in (*job.results, *job.reports)}
        for real, path in own.items():
            if real in places:
                raise Error(f"{job.entry.place}{path}: would overwrite an input of the project")
            if any(real.is_relative_to(other) or other.is_relative_to(real) for other in taken):
                raise Error(f"{job.entry.place}{path}: is named for two outputs, or one lies in the other")
        taken.update(own)


def _imported_by(job: _Job, jobs: list[_Job]) -> Iterator[Path]:
    """Finds the user's own modules that a loader or a metric may have imported."""
    named, folders = {file for each in jobs for file in each.code}, {file.parent for file in job.code}
    for name, module in list(sys.modules.items()) if folders else ():
        file, top = Path(getattr(module, "__dict__", {}).get("__file__") or ""), name.partition(".")[0]
        if file not in named and any(file == f / f"{top}.py" or file.is_relative_to(f / top) for f in folders):
            yield file


def _written(job: _Job, report: ReportData | FolderData) -> Iterator[Path]:
    for each in report.all:
        yield from (Path(each.converted).parent / name for name in (each.proof.converted if each.proof else ()))
    for path in (*job.reports, *[Path(report.converted)] * (not job.entry.request.beside)):
        yield from filter(Path.is_file, path.rglob("*")) if path.is_dir() else [path]


def _advised(model: ReportData, whole: ReportData | FolderData) -> ReportData:
    return replace(model, next_step=whole.next_step if model.verdict != "pass" else None)


def _name(result: Path, file: Path) -> str:
    return Path(os.path.relpath(result, file.parent)).as_posix()
