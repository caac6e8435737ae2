"""Writing files so that a failure loses nothing."""

import os
import uuid
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import BinaryIO

from bf16conv.errors import Error

StrPath = str | os.PathLike[str]


def check_writable(path: Path, inputs: Iterable[Path] = ()) -> None:
    """Refuse, before any work is done, an output that cannot be written or would destroy an input."""
    if path.is_dir():
        raise Error(f"{path}: is a folder; give a file name")
    if not path.parent.is_dir():
        raise Error(f"{path}: the folder {path.parent} does not exist")
    if not os.access(path.parent, os.W_OK):
        raise Error(f"{path}: the folder {path.parent} cannot be written")
    if path.exists():
        if not path.is_file():
            raise Error(f"{path}: is not a regular file")
        for source in inputs:
            if source.exists() and path.samefile(source):
                raise Error(f"{path}: would overwrite the input {source}")


@contextmanager
def replacing(*paths: Path) -> Iterator[list[BinaryIO]]:
    """Open a temporary file for each path. On success all take their names, in order; otherwise none does."""
    drafts = [_temporary(path) for path in paths]
    try:
        with ExitStack() as stack:
            yield [stack.enter_context(draft.open("xb")) for draft in drafts]
        _commit(drafts, paths)
    except OSError as error:
        raise Error(f"{paths[-1]}: cannot be written: {error.strerror}") from error
    finally:
        for draft in drafts:
            if os.path.lexists(draft):
                draft.unlink()


def write_text(path: StrPath, text: str, inputs: Iterable[Path]) -> None:
    check_writable(Path(path), inputs)
    with replacing(Path(path)) as (file,):
        file.write(text.encode(errors="backslashreplace"))


def _temporary(path: Path) -> Path:
    return path.with_name(f".bf16conv-{uuid.uuid4().hex}.tmp")


def _commit(drafts: list[Path], paths: tuple[Path, ...]) -> None:
    # An earlier model needs its earlier data file back if the last rename never happens.
    backups = {path: _temporary(path) for path in paths[:-1] if path.exists()}
    try:
        for path, backup in backups.items():
            path.replace(backup)
        for draft, path in zip(drafts, paths, strict=True):
            draft.replace(path)
    finally:
        if drafts[-1].exists():
            for draft, path in zip(drafts, paths, strict=True):
                if path in backups and backups[path].exists():
                    backups[path].replace(path)
                elif not draft.exists():
                    path.unlink()
        for backup in backups.values():
            backup.unlink(missing_ok=True)
