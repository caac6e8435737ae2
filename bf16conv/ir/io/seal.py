"""Tells a result that is still as we wrote it from one that somebody has edited, or that is somebody else's.

A result ends with one more metadata entry: the SHA-256 of all that comes before it, and of its data files.
"""

import hashlib
import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import onnx

from bf16conv.ir.graph import Model
from bf16conv.ir.io.load import load
from bf16conv.ir.io.single_file import encode
from bf16conv.ir.io.write import SEAL
from bf16conv.support.errors import Error
from bf16conv.support.files import sha256_of


def seal_of(model: bytes, data: Iterable[bytes]) -> bytes:
    """Gives the bytes to append, from the digests of the model's file so far and of each data file."""
    nothing = hashlib.sha256().digest()  # no tensor names an empty file
    value = hashlib.sha256(model + b"".join(sorted(each for each in data if each != nothing))).hexdigest()
    return onnx.ModelProto(metadata_props=[onnx.StringStringEntryProto(key=SEAL, value=value)]).SerializeToString()


SEAL_BYTES = len(seal_of(b"", ()))


def seal_in_memory(model: Model) -> bytes:
    """Gives the seal that the model has as a single file."""
    digest = hashlib.sha256()
    for piece in encode(model).pieces:
        digest.update(piece)
    return seal_of(digest.digest(), ())


def our_files(path: Path) -> list[Path]:
    """Lists the real paths of a model and its data, if they are as we wrote them."""
    with suppress(Error, OSError):
        if os.path.isfile(path) and (model := load(path, in_place=True)).made_with("sha256"):
            main, *data = files = list(dict.fromkeys(file.resolve() for file in model.files()))
            length = main.stat().st_size - SEAL_BYTES
            seal = seal_of(bytes.fromhex(sha256_of(main, length)), (bytes.fromhex(sha256_of(file)) for file in data))
            with main.open("rb") as file:
                file.seek(length)
                return files if file.read() == seal else []
    return []


def why_not_ours(path: Path) -> str:
    with suppress(Error):
        if (model := load(path, in_place=True)).made_with("sha256"):
            return "it has been changed since bf16conv wrote it"
        if version := model.made_with("version"):
            return f"bf16conv {version} wrote it, and nothing tells whether it has been changed since"
    return "it is not as bf16conv wrote it"
