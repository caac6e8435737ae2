"""Writes a check's batches as files, so that the converted model can be run on them somewhere else."""

import os
import zipfile
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from bf16conv.data.batches import Batch
from bf16conv.data.sources import NUMBERS, SAVED
from bf16conv.numerics.formats import widen
from bf16conv.support.errors import Error
from bf16conv.support.files import check_folder


def check_replaceable(folder: Path, inputs: Iterable[Path]) -> None:
    """The folder is replaced whole, so it may hold only batches that we saved and that are not being read."""
    if os.path.lexists(folder) and not folder.is_dir():
        raise Error(f"{folder}: is a file; --save-inputs needs a folder")
    check_folder(folder.resolve())
    if Path.cwd().is_relative_to(folder.resolve()):
        raise Error(f"{folder}: holds the current folder; give --save-inputs a new one")
    for file in (file for file in inputs if file.resolve().is_relative_to(folder.resolve())):
        raise Error(f"{folder}: would overwrite the input {file}")
    for file in (file for file in folder.rglob("*") if not file.is_dir() and not _is_ours(file)):
        raise Error(f"{folder}: holds {file.relative_to(folder)}, which would be lost; give --save-inputs a new folder")


def save_inputs(folder: Path, batches: Iterable[Batch]) -> None:
    """Writes one file a batch, with the labels and other arrays that came beside the inputs."""
    folder.mkdir(parents=True, exist_ok=True)
    for number, batch in enumerate(batches):
        extras = {key: held for key, held in batch.extras.items() if key in batch.held and _is_plain(held)}
        _write(folder / f"{number:04}.npz", extras | batch.feed, batch)


def _write(path: Path, arrays: Mapping[str, Any], batch: Batch) -> None:
    with zipfile.ZipFile(path, "w") as archive:  # np.savez would take an input called `file` for its own argument
        archive.comment = SAVED + b":" + " ".join(map(str, batch.extras.get(NUMBERS, ()))).encode()
        for name, held in arrays.items():
            if held is None:  # an optional input that was left out
                continue
            if not _is_plain(held):
                raise Error(f"{batch.label}: the input {name!r} is no tensor, so --save-inputs cannot write it")
            with archive.open(f"{name}.npy", "w", force_zip64=True) as file:
                np.save(
                    file,
                    held.astype(str) if held.dtype.kind == "O" else held if held.dtype.kind != "V" else widen(held),
                )


def _is_plain(held: object) -> bool:
    return isinstance(held, np.ndarray)


def _is_ours(file: Path) -> bool:
    with suppress(OSError, zipfile.BadZipFile), zipfile.ZipFile(file) as archive:
        return archive.comment.startswith(SAVED)
    return file.name == ".DS_Store"
