"""Tells an earlier result from anything else, since nothing else may be replaced."""

import json
import os
from collections.abc import Collection, Iterable
from contextlib import suppress
from pathlib import Path

from bf16conv.config.rules import Globs
from bf16conv.ir.io.seal import our_files, why_not_ours
from bf16conv.support.errors import Error
from bf16conv.support.files import check_folder, sha256_of

# A converted model has a seal of its own. This lists a result's other files, each with its SHA-256.
RECORD = Path(".bf16conv.json")
_LITTER = Globs([".DS_Store", "._*", "Thumbs.db", "desktop.ini"])  # of file managers


def check_place(source: Path, destination: Path, inputs: Iterable[Path]) -> None:
    real = Path(os.path.realpath(destination))
    for path in (source, *filter(os.path.isfile, inputs)):
        if Path(os.path.realpath(path)).is_relative_to(real):
            raise Error(f"{destination}: would overwrite the input {path}")
    if any(os.path.isdir(parent) and parent.samefile(source) for parent in real.parents):
        raise Error(f"{destination}: lies inside the input {source}; give a folder outside it, or use --beside")
    if Path.cwd().is_relative_to(real):
        raise Error(f"{destination}: is replaced whole, so it cannot be or hold the current directory")
    if os.path.lexists(destination) and not destination.is_dir():
        raise Error(f"{destination}: is a file, and a folder of models converts to a folder")
    check_folder(real)


def check_replaceable(destination: Path, models: Collection[Path], reports: Collection[Path]) -> None:
    """Refuses a folder that holds anything but what we wrote and the named reports."""
    converted, digests = _read_record(destination)
    ours = {file for name in {*models, *converted} for file in our_files(destination / name)}
    real = destination.resolve()

    def is_replaceable(name: Path) -> bool:
        file = real / name
        if file.is_symlink() or not file.is_file():
            return False
        if file in ours or name in reports or _LITTER.match([name.name]) or (name == RECORD and converted):
            return True
        return name.as_posix() in digests and digests[name.as_posix()] == sha256_of(file)

    for file in sorted(real.rglob("*")):
        if (file.is_symlink() or not file.is_dir()) and not is_replaceable(name := file.relative_to(real)):
            models_first = (each for each in converted if (real / each).is_file() and real / each not in ours)
            name = next(models_first, name)
            why = why_not_ours(real / name)
            raise Error(
                f"{destination}: holds {name}, which would be lost: {why}; give a new folder, or delete this one"
            )


def write_record(folder: Path, models: Iterable[Path], others: Iterable[Path]) -> None:
    record = {
        "format_version": 1,
        "converted": [name.as_posix() for name in models],
        "sha256": {name.as_posix(): sha256_of(folder / name) for name in others},
    }
    (folder / RECORD).write_text(json.dumps(record, indent=1) + "\n")


def _read_record(folder: Path) -> tuple[list[Path], dict[str, str]]:
    with suppress(OSError, ValueError, KeyError, TypeError):
        record = json.loads((folder / RECORD).read_bytes())
        return [*map(Path, record["converted"])], dict(record["sha256"])
    return [], {}
