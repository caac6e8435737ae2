"""Converts a folder into a new one, or adds each result beside its original. All appears together, or nothing."""

import os
import shutil
import stat
from collections.abc import Collection, Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

from bf16conv.config.options import default_output, resolve_options
from bf16conv.config.request import Request
from bf16conv.folders import earlier
from bf16conv.folders.clients import client_notes, configured_target, float16_cache
from bf16conv.folders.each_model import Members, gather, listing, load_all
from bf16conv.folders.layout import (
    Contents,
    contents,
    is_float32,
    kept_names,
    locations,
    name_beside,
    names_beside,
    variants,
)
from bf16conv.ir.graph import Model
from bf16conv.ir.io.save import Draft
from bf16conv.pipeline.advice import advise
from bf16conv.pipeline.convert import convert_file
from bf16conv.pipeline.publication import Publication, check_destinations, files_read
from bf16conv.report.data import FolderData, ReportData
from bf16conv.support.diagnostics import note
from bf16conv.support.errors import Error
from bf16conv.support.files import replacing
from bf16conv.verify.check import Check

_FOR_A_RUNTIME = ("target", "dtype", "engine", "preset", "narrow_io", "narrow_all_io")


def convert_path(path: Path, check: Check) -> ReportData | FolderData:
    if os.path.isdir(path):
        return convert_folder(path, check)
    return convert_beside(path, check) if check.request.beside else convert_file(path, check)


def convert_folder(source: Path, check: Check) -> FolderData:
    if (request := check.request).save_rules:
        raise Error("--save-rules writes the rules of one model; convert that model alone")
    if request.beside:
        with Publication(request) as publication:
            publication.add_report(found := _add_beside(source, contents(source), check, publication))
        return found
    options, held = resolve_options(request), contents(source)
    says_how = any(request.has(name) or name in options.user.options for name in _FOR_A_RUNTIME)
    if target := None if says_how else configured_target(source):
        options = resolve_options(replace(request, target=target))
    every = load_all(source, held.models, options)
    spared = variants(every)
    models = {name: model for name, model in every.items() if name not in spared}
    data = _data_files(every, every)
    left_out = [name for name in (*held.checkpoints(), *held.hidden) if name not in data and name != earlier.RECORD]
    not_copied = {*data, *left_out}
    copied = [*(name for name in held.others if name not in not_copied), *spared, *sorted(_data_files(every, spared))]
    data_names = kept_names(models, [*copied, earlier.RECORD])
    results = [*models, *(name.parent / file for name in models for file in data_names[name].all())]
    inputs = [*files_read(every.values(), options, check), *(source / name for name in held.others)]
    check_destinations(request, inputs)

    def check_place(destination: Path) -> dict[str, Path]:
        earlier.check_place(source, destination, inputs)
        if request.save_inputs and _overlap(request.save_inputs, destination):
            raise Error(f"{request.save_inputs}: --save-inputs needs a folder apart from the result")
        reports = _reports_inside(request, destination)
        if clash := {*reports.values()} & {*results, *copied, *held.folders, earlier.RECORD}:
            raise Error(f"{destination / clash.pop()}: is named for two outputs")
        earlier.check_replaceable(destination, models, reports.values())
        return reports

    if request.output:  # refuse it now, and not after two conversions
        check_place(request.output)
    (members := Members(models, options, check)).choose_type()
    inside = check_place(destination := request.output or default_output(source, members.format))
    apart: dict[str, Any] = dict.fromkeys(inside)
    with replacing(destination.resolve()) as folder, Publication(replace(request, **apart)) as outside:
        for name in (Path(), *held.folders):
            (folder / name).mkdir()
        for name in copied:
            _copy(source / name, folder / name)
        drafts = {name: Draft(folder / name, destination / name, data_names[name], inputs) for name in models}
        reports = members.deliver(drafts, outside)
        said = [*listing("variants_copied", spared), *listing("files_left_out", left_out)]
        said += [note("target_as_configured", target=target)] if target else []
        said += (each for name in models for each in client_notes(models[name], drafts[name]))
        outside.add_report(found := gather(source, destination, reports, said, request))
        with Publication(Request.of(**{form: folder / name for form, name in inside.items()})) as publication:
            publication.add_report(found)
        unread = [name for name in results if (folder / name).exists() and not (folder / name).stat().st_size]
        earlier.write_record(folder, models, [*copied, *unread, *inside.values()])
        check_place(destination)  # a file may have arrived since
    return found


def convert_beside(source: Path, check: Check) -> ReportData:
    """Adds one model's result next to it."""
    with Publication(check.request) as publication:
        added = _add_beside(source.parent, Contents(models=[Path(source.name)]), check, publication)
        (alone,) = added.models.values()
        assert alone.conversion
        remarks = (*alone.conversion.remarks, *added.diagnostics)
        found = replace(alone, conversion=replace(alone.conversion, remarks=remarks))
        publication.add_report(found := replace(found, next_step=advise(found, check.request)))
    return found


def _add_beside(folder: Path, held: Contents, check: Check, publication: Publication) -> FolderData:
    """Gives each result the name that a Hub repository's clients look for."""
    request, options = check.request, resolve_options(check.request)
    every = load_all(folder, held.models, options)
    theirs = {name for name, model in every.items() if not model.made_with("version")}
    models = {  # a repository that has its own model_q4f16.onnx keeps it
        name: model
        for name, model in every.items()
        if is_float32(model, or_packed=name_beside(name, options.format) not in theirs)
    }
    if not models:
        raise Error(f"--beside needs a float32 model, and {folder / held.models[0]} is quantized or in 16 bits already")
    (members := Members(models, options, check, float16_cache)).choose_type()
    results = {name: name_beside(name, members.format) for name in models}
    passed_over = [name for name in every if name not in models and name not in results.values()]
    inputs = files_read((every[name] for name in (*models, *passed_over)), options, check)
    data = {name: names_beside(model, results[name]) for name, model in models.items()}
    written = [folder / name.with_name(file) for name in models for file in (results[name].name, *data[name].all())]
    check_destinations(request, [*inputs, *(folder / name for name in held.others)], None, written)
    drafts = {name: publication.add_model(folder / results[name], inputs, data[name]) for name in models}
    reports = {results[name]: report for name, report in members.deliver(drafts, publication).items()}
    on_clients = (each for name in models for each in client_notes(models[name], drafts[name]))
    return gather(folder, folder, reports, (*listing("variants_passed_over", passed_over), *on_clients), request)


def _data_files(models: dict[Path, Model], names: Iterable[Path]) -> Collection[Path]:
    return {name.parent / location for name in names for location in locations(models[name])}


def _overlap(first: Path, second: Path) -> bool:
    first, second = (Path(os.path.realpath(path)) for path in (first, second))
    return first.is_relative_to(second) or second.is_relative_to(first)


def _reports_inside(request: Request, destination: Path) -> dict[str, Path]:
    """Lists those that are to lie in the result, by their form, and relative to it."""
    folder = os.path.realpath(destination)
    paths = {form: Path(os.path.realpath(path)) for form, path in request.reports.items()}
    if Path(folder) in paths.values():
        raise Error(f"{destination}: is named for two outputs")
    return {form: path.relative_to(folder) for form, path in paths.items() if path.is_relative_to(folder)}


def _copy(source: Path, destination: Path) -> None:
    try:
        destination.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source, destination)
        if runs := source.stat().st_mode & (stat.S_IXUSR | stat.S_IXGRP | stat.S_IXOTH):
            destination.chmod(destination.stat().st_mode | runs)
    except OSError as error:
        raise Error(f"{source}: cannot be copied: {error.strerror or error}") from error
