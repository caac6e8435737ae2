"""Reads batches of inputs in the forms that people have them. Nothing is ever unpickled."""

import base64
import io
import json
import os
import re
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from tokenize import TokenError
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError

from bf16conv.errors import Error, brief
from bf16conv.files import StrPath
from bf16conv.model.weights import open_weight

Data = StrPath | Mapping[str, Any] | Iterable[Mapping[str, Any]]
UNNAMED = "arr_0"  # what np.savez calls an array that was given no name

_DAMAGE = (ValueError, EOFError, TypeError, KeyError, zipfile.BadZipFile, zlib.error, DecodeError, TokenError)


def read_batches(data: Data, input_names: list[str]) -> Iterator[tuple[str, Mapping[str, Any]]]:
    """Each batch as it is stored, with a label for messages. One is in memory at a time."""
    if isinstance(data, str | os.PathLike):
        yield from _from_path(Path(data), input_names)
    elif isinstance(data, Mapping):
        yield "the data", data
    else:
        for index, batch in enumerate(data):
            if not isinstance(batch, Mapping):
                raise Error(f"batch {index} is a {type(batch).__name__}; each must be a dict of arrays by input name")
            yield f"batch {index}", batch


def data_files(data: Data | None) -> list[Path]:
    if not isinstance(data, str | os.PathLike):
        return []
    path = Path(data)
    return [*path.glob("*.np[yz]"), *path.glob("**/input_*.pb")] if path.is_dir() else [path]


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise Error(f"{path}: cannot be read: {error.strerror}") from error
    except Error as error:
        raise Error(f"{path}: {error}") from error
    except _DAMAGE as error:
        pickled = "pickle" in str(error)
        cause = "it holds pickled objects, which are never loaded, or is no NumPy file" if pickled else brief(error)
        raise Error(f"{path}: cannot be read as input data: {cause}") from error


def _in_order(paths: Iterable[Path]) -> list[Path]:
    """batch2 before batch10. Hidden files, such as macOS's ._batch.npz, are no data."""
    visible = (path for path in paths if not path.name.startswith("."))
    return sorted(visible, key=lambda path: re.sub(r"\d+", lambda digits: digits[0].zfill(20), path.name))


def _from_path(path: Path, names: list[str]) -> Iterator[tuple[str, Mapping[str, Any]]]:
    if not path.is_dir():
        yield from _from_file(path, names)
        return
    with _reading(path):
        entries = _in_order(path.iterdir())
    archives, arrays = ([entry for entry in entries if entry.suffix.lower() == kind] for kind in (".npz", ".npy"))
    sets = [folder for folder in (path, *entries) if (folder / "input_0.pb").is_file()]
    if not archives and sets:
        for folder in sets:
            yield str(folder), _test_data_set(folder, names)
    elif not archives and names and {entry.stem for entry in arrays} >= set(names):
        yield (
            str(path),
            {e.stem: batch[UNNAMED] for e in arrays if e.stem in names for _, batch in _from_file(e, names)},
        )
    elif archives or arrays:
        for entry in archives or arrays:
            yield from _from_file(entry, names)
    else:
        raise Error(f"{path}: holds no .npz or .npy file and no test_data_set_N folder")


def _from_file(path: Path, names: list[str]) -> Iterator[tuple[str, Mapping[str, Any]]]:
    if path.suffix.lower() == ".json":
        yield from _polygraphy(path)
        return
    with _reading(path):
        loaded = np.load(path, allow_pickle=False)
        batch = {UNNAMED: loaded} if isinstance(loaded, np.ndarray) else {}
        if not batch:
            with loaded:
                for key in loaded:
                    try:
                        batch[key] = loaded[key]
                    except ValueError:  # pickled labels beside the inputs do no harm
                        if key in (*names, UNNAMED):
                            raise
    yield str(path), batch


def _test_data_set(folder: Path, names: list[str]) -> dict[str, Any]:
    batch = {}
    for index, name in enumerate(names):
        if (file := folder / f"input_{index}.pb").exists():
            with _reading(file):
                tensor = onnx.TensorProto.FromString(file.read_bytes())
                batch[tensor.name if tensor.name in names else name] = open_weight(tensor, file).array()
    return batch


def _polygraphy(path: Path) -> Iterator[tuple[str, Mapping[str, Any]]]:
    with _reading(path):
        content = json.loads(path.read_bytes())
    for index, batch in enumerate(content if isinstance(content, list) else [content]):
        with _reading(path):
            if not isinstance(batch, dict):
                raise Error("expected a list of tables of arrays, as Polygraphy's --save-inputs writes")
            arrays = {
                name: np.load(io.BytesIO(base64.b64decode(entry["array"])), allow_pickle=False)
                if isinstance(entry, dict)
                else entry
                for name, entry in batch.items()
            }
        yield f"{path}, batch {index}", arrays
