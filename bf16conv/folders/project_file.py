"""Reads a project file: for each model, its path and the options that `convert` would get."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from bf16conv.config import kinds, user_code
from bf16conv.config.request import IN_PERCENT, OPTIONS, Request, flag_of
from bf16conv.config.schema import read_toml, read_version
from bf16conv.config.targets import TARGETS, split_settings
from bf16conv.data.labels import is_label_file
from bf16conv.data.sources import prefixed
from bf16conv.support.errors import Error, suggest

FORMAT_VERSION = 1
_SETTABLE = [name for name, spec in OPTIONS.items() if spec.help and name != "recorded"]
_NAMES = {"path": "path"} | {key: name for name in _SETTABLE for key in (name, flag_of(name)[2:].replace("-", "_"))}


class Entry(NamedTuple):
    path: Path
    request: Request
    settings: Mapping[str, Any]  # as written, with the defaults
    place: str  # for messages


def read_project(file: Path) -> list[Entry]:
    with prefixed(f"{file}: "):
        table = read_toml(file)
        read_version(table, FORMAT_VERSION)
        for key in table.keys() - (known := ("version", "defaults", "model")):
            raise Error(f"unknown key {key!r}.{suggest(key, known) or ' Options go under [defaults] or [[model]].'}")
        if not (isinstance(models := table.get("model"), list) and models):
            raise Error("lists no model; give each a section [[model]], with two brackets")
        with prefixed("[defaults]: "):
            defaults = _named(table.get("defaults", {}))
    return [_entry(own, defaults, file.parent, f"{file}: model {number}: ") for number, own in enumerate(models, 1)]


def _entry(own: object, defaults: Mapping[str, Any], folder: Path, place: str) -> Entry:
    with prefixed(place):
        settings = {**defaults, **_named(own)}
        if not isinstance(path := settings.get("path"), str):
            raise Error('needs the model\'s file or folder, as path = "model.onnx"')
        if not os.path.exists(source := _joined(folder, path)):
            raise Error(f"{source}: no such file or folder")
        given = {name: _parsed(name, value, folder) for name, value in settings.items() if name != "path"}
        _check_tolerances(request := Request.of(**given))
        return Entry(source, request, settings, place)


def _check_tolerances(request: Request) -> None:
    """Refuses the slips that would leave a gate open for good."""
    for metric, limits in request.gates():
        if len(dict(limits)) < len(limits):
            raise Error(f"{metric} has two tolerances for the same outputs; give each tolerance its metric")
        for _, limit in limits if metric in IN_PERCENT else ():
            if limit > 1 or (limit == 1 and metric not in {"cosine", "top1", "recall"}):
                raise Error(f'a tolerance of {limit:g} is {limit:.0%}; for {limit:g} percent, write "{limit:g}%"')


def _named(table: object) -> dict[str, Any]:
    """A key may be spelt as the Python argument or as the flag."""
    if not isinstance(table, dict):
        raise Error("must be a section of options")
    found = {}
    for key, value in table.items():
        if (name := _NAMES.get(key.replace("-", "_"))) is None:
            raise Error(f"unknown option {key!r}.{suggest(key, _NAMES)}")
        if name in found:
            raise Error(f"{key} is given twice")
        found[name] = value
    return found


def _parsed(name: str, value: Any, folder: Path) -> Any:
    """Reads a value as its flag's text would be read. A list repeats the flag, and a table gives KEY=VALUE."""
    kind = OPTIONS[name].kind
    if kind in {kinds.SWITCH, kinds.EITHER}:
        return value
    if value == "" or (value == [] and name in {"data", "tolerance"}):
        raise Error(f"{name} is empty")

    def parse(one: object) -> Any:
        if isinstance(one, dict) and (kind.form == "table" or kind is kinds.TOLERANCE):
            entries = [kind.parse(f"{key}={entry}") for key, entry in one.items()]
            return dict(entries) if kind.form == "table" else {key: n for each in entries for key, n in each.items()}
        if isinstance(one, bool) or not isinstance(one, str | int | float):
            raise ValueError(f"{one!r} is no text and no number")
        parsed = kind.parse(str(one))
        return dict([parsed]) if kind.form == "table" else _within(folder, name, parsed)

    try:
        if kind.form == "one":
            return parse(value)
        each = [parse(one) for one in (value if isinstance(value, list) else [value])]
        return {key: n for table in each for key, n in table.items()} if kind.form == "table" else tuple(each) or None
    except ValueError as error:
        raise Error(f"{name}: {error}") from None


def _within(folder: Path, name: str, value: Any) -> Any:
    """Takes a path as relative to the project file."""
    names_a_file = (
        (name == "target" and split_settings(value)[0] not in TARGETS)
        or (name == "labels" and is_label_file(value))
        or (name == "metric" and user_code.file_of(value))
    )
    if isinstance(value, Path):
        return _joined(folder, str(value))
    return str(_joined(folder, value)) if names_a_file else value


def _joined(folder: Path, path: str) -> Path:
    """The file may have been written on Windows, and be run elsewhere."""
    if any(character < " " for character in path):
        raise Error(f"TOML has read a backslash in the path {path!r} as an escape; write / in its place")
    return folder / path.replace("\\", "/")
