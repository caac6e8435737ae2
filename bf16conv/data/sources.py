"""Reads batches of inputs in the forms that people have them. Nothing is ever unpickled."""

import base64
import io
import itertools
import json
import os
import re
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from tokenize import TokenError
from typing import Any, Protocol

import numpy as np
import onnx
from google.protobuf.message import DecodeError

from bf16conv.config import user_code
from bf16conv.data.replay import Replay
from bf16conv.ir.weights import open_weight
from bf16conv.numerics.formats import Array
from bf16conv.support.errors import Error, brief
from bf16conv.support.files import StrPath

UNNAMED = "arr_0"  # what np.savez calls an array that was given no name
OURS = "\x1f"  # starts each key that we add to a batch's extras
NUMBERS = f"{OURS}numbers"  # each sample's place in raw data, from 0; negative if that is no longer known
SAVED = b"inputs saved by bf16conv"  # starts the comment of such an archive; a colon and its NUMBERS follow
_UNREAD = {
    (".parquet", ".pq"): "a Parquet table; save it as JSON lines, with pandas' to_json(orient='records', lines=True)",
    (".arrow", ".feather"): "an Arrow table; save it as JSON lines",
    (".xlsx", ".xlsm", ".xls", ".ods", ".numbers"): "a spreadsheet, as Excel's; save the sheet as CSV UTF-8",
    (".gz", ".tgz", ".bz2", ".xz", ".zst", ".zip", ".7z", ".rar", ".tar"): "compressed, or an archive; unpack it first",
    (".m4a", ".aac", ".wma", ".webm", ".mp4"): "sound in a format that soundfile does not read; save it as WAV or FLAC",
    (".heic", ".heif", ".svg", ".dcm", ".pdf"): "in a format that Pillow does not read; save it as PNG",
}
_DAMAGE = (ValueError, EOFError, TypeError, KeyError, zipfile.BadZipFile, zlib.error, DecodeError, TokenError)
_NO_ARRAY = (ValueError, TypeError, RuntimeError)


class DataReader(Protocol):
    """As ONNX Runtime's CalibrationDataReader."""

    def get_next(self) -> Mapping[str, Any] | None: ...


Data = StrPath | Mapping[str, Any] | Iterable[Any] | DataReader


def read_batches(data: Data, inputs: list[str], needed: list[str]) -> Iterator[tuple[str, Mapping[str, Any]]]:
    """Each batch as it is stored, with a label for messages. One is in memory at a time.

    `needed` are those of the model's inputs that cannot be derived.
    """
    if isinstance(data, str | os.PathLike):
        yield from _from_path(Path(data), inputs, needed)
    elif isinstance(data, Mapping):
        yield "the data", data
    else:
        for index, batch in enumerate(_iterated(data)):
            if len(needed) == 1 and hasattr(batch, "shape"):
                batch = {UNNAMED: batch}
            elif len(needed) == 1 and _is_labelled(batch):
                batch = dict(zip((UNNAMED, "labels"), batch, strict=False))  # as a torch DataLoader gives them
            if not isinstance(batch, Mapping):
                raise Error(f"batch {index} is a {type(batch).__name__}; each must be a dict of arrays by input name")
            yield f"batch {index}", batch


def _is_labelled(batch: Any) -> bool:
    return isinstance(batch, tuple | list) and len(batch) in {1, 2} and len(getattr(batch[0], "shape", ())) > 0


def from_function(text: str) -> Iterable[Any]:
    """The batches of FILE.py:FUNCTION. It is called once, since its batches may be costly, random or read once."""
    path, made = user_code.file_of(text), user_code.load_function(text)()
    assert path
    if isinstance(made, str) or not (isinstance(made, Iterable) or hasattr(made, "get_next")):
        raise Error(f"{text}: must return or yield batches, not {type(made).__name__}")
    with user_code.blaming(path):
        return Replay(map(own_copy, [made] if isinstance(made, Mapping) else _iterated(made)))


def replayable(data: Any) -> Any:
    """Reads an iterator, a reader or a loader now, since it may give its batches only once, or others the next time."""
    return data if is_replayable(data) else Replay(map(own_copy, _iterated(data)))


def is_replayable(data: Any) -> bool:
    return isinstance(data, str | os.PathLike | Mapping | list | tuple | Replay)


def _iterated(data: Any) -> Iterable[Any]:
    if not hasattr(data, "get_next"):
        return (batch for batch in data)
    if hasattr(data, "rewind"):
        data.rewind()
    return itertools.takewhile(bool, (data.get_next() for _ in itertools.count()))


def from_torch(given: Any) -> Any:
    """A torch tensor as an array, from any device. Anything else passes through."""
    if not hasattr(given, "detach"):
        return given
    tensor = given.detach().cpu()
    return (tensor.float() if "bfloat16" in str(tensor.dtype) else tensor).numpy()


def as_array(given: Any) -> Array:
    try:
        return np.asarray(from_torch(given))
    except _NO_ARRAY as error:
        raise Error(f"is no array: {brief(error)}") from error


def own_copy(given: Any) -> Any:
    """A copy of the batch, since a loader may fill the same buffer again."""
    if isinstance(given, Mapping):
        return {key: own_copy(item) for key, item in given.items()}
    if type(given) in {list, tuple}:
        return type(given)(map(own_copy, given))
    with suppress(*_NO_ARRAY):  # that only matters if it is used
        given = from_torch(given)
    return given.copy() if isinstance(given, np.ndarray) else given


def holds_arrays(path: Path) -> bool:
    """Whether it holds stored batches. If so, any pictures or sound beside them are only their source, and ignored."""
    return any(in_order(path.glob(pattern)) for pattern in ("*.[nN][pP][yzYZ]", "input_0.pb", "*/input_0.pb"))


def data_files(data: Data | None) -> list[Path]:
    if not isinstance(data, str | os.PathLike):
        return []
    path = Path(data)
    if not path.is_dir():
        return [path]
    stored = {".npy", ".npz", ".pb"}  # a subfolder may hold a test set, or the batches of one model of a folder
    files = [file for file in path.rglob("*") if file.suffix.lower() in stored]
    return files or [file for file in path.iterdir() if file.suffix.lower() == ".json"]


@contextmanager
def prefixed(place: str) -> Iterator[None]:
    """Puts a prefix, such as a file and a line, before the message of an error in the block."""
    try:
        yield
    except Error as error:
        raise Error(f"{place}{error}") from error


@contextmanager
def reading(path: Path, what: str = "input data") -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise Error(f"{path}: cannot be read: {error.strerror}") from error
    except Error as error:
        raise Error(f"{path}: {error}") from error
    except _DAMAGE as error:
        pickled = "pickle" in str(error)
        cause = "it holds pickled objects, which are never loaded, or is no NumPy file" if pickled else brief(error)
        raise Error(f"{path}: cannot be read as {what}: {cause}") from error


def in_order(paths: Iterable[Path]) -> list[Path]:
    """batch2 before batch10. Hidden files, such as macOS's ._batch.npz, are no data."""
    visible = (path for path in paths if not path.name.startswith("."))
    return sorted(visible, key=lambda path: re.sub(r"\d+", lambda digits: digits[0].zfill(20), path.name))


def _from_path(path: Path, names: list[str], needed: list[str]) -> Iterator[tuple[str, Mapping[str, Any]]]:
    if not path.is_dir():
        yield from _from_file(path, names)
        return
    with reading(path):
        entries = in_order(path.iterdir())
    archives, arrays, tables = (
        [entry for entry in entries if entry.suffix.lower() == kind] for kind in (".npz", ".npy", ".json")
    )
    sets = [folder for folder in (path, *entries) if (folder / "input_0.pb").is_file()]
    if not archives and sets:
        for folder in sets:
            yield str(folder), _test_data_set(folder, names)
    elif not archives and needed and {entry.stem for entry in arrays} >= set(needed):
        yield (
            str(path),
            {e.stem: batch[UNNAMED] for e in arrays if e.stem in names for _, batch in _from_file(e, names)},
        )
    elif archives or arrays:
        for entry in archives or arrays:
            yield from _from_file(entry, names)
    else:
        if not tables:
            for entry in entries:
                _refuse_unread(entry)
            raise Error(
                f"{path}: holds no .npz, .npy or .json file, no test_data_set_N folder, and no pictures or sound. "
                "For text, name the file itself"
            )
        for entry in tables:
            yield from _polygraphy(entry)


def _from_file(path: Path, names: list[str]) -> Iterator[tuple[str, Mapping[str, Any]]]:
    if path.suffix.lower() == ".json":
        yield from _polygraphy(path)
        return
    _refuse_unread(path)
    with reading(path):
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
                batch |= _saved_numbers(loaded.zip.comment, batch)
    yield str(path), batch


def _refuse_unread(path: Path) -> None:
    for what in (what for suffixes, what in _UNREAD.items() if path.suffix.lower().partition(":")[0] in suffixes):
        raise Error(f"{path}: is {what}")


def _saved_numbers(comment: bytes, batch: Mapping[str, Any]) -> dict[str, Array]:
    """Texts are saved in order of length. Release 0.2.0 did not record where each had been."""
    mark, colon, numbers = comment.partition(b":")
    if mark == SAVED and not colon and any(array.dtype.kind == "U" for array in batch.values()):
        rows = len(batch.get("input_ids", ()))
        numbers = b"-1 " * rows if rows > 1 else b""
    return {NUMBERS: np.array(numbers.split(), np.int64)} if mark == SAVED and numbers else {}


def _test_data_set(folder: Path, names: list[str]) -> dict[str, Any]:
    batch = {}
    for index, name in enumerate(names):
        if (file := folder / f"input_{index}.pb").exists():
            with reading(file):
                tensor = onnx.TensorProto.FromString(file.read_bytes())
                batch[tensor.name if tensor.name in names else name] = open_weight(tensor, file).array()
    return batch


def _polygraphy(path: Path) -> Iterator[tuple[str, Mapping[str, Any]]]:
    with reading(path):
        content = json.loads(path.read_bytes())
    for index, batch in enumerate(content if isinstance(content, list) else [content]):
        with reading(path):
            if not isinstance(batch, dict):
                raise Error("expected a list of tables of arrays, as Polygraphy's --save-inputs writes")
            arrays = {
                name: polygraphy_array(entry) if isinstance(entry, dict) else entry for name, entry in batch.items()
            }
        yield f"{path}, batch {index}", arrays


def polygraphy_array(entry: Mapping[str, Any]) -> Any:
    return np.load(io.BytesIO(base64.b64decode(entry["array"])), allow_pickle=False)
