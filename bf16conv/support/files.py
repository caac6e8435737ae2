"""Writes files so that a failure, a kill or a second writer loses nothing and mixes nothing.

Drafts are written in a hidden staging folder beside their destination, under a lock that dies with its process.
They reach the disk before they are renamed, so that a power cut leaves no empty file under the final name.
"""

import hashlib
import math
import os
import re
import shutil
import stat
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import lru_cache
from pathlib import Path

from bf16conv.support.errors import Error

StrPath = str | os.PathLike[str]
_STAGE = ".bf16conv-"
_FLUSHES_AT_ONCE = 32  # a file system commits those that wait together as one


def check_writable(path: Path, inputs: Iterable[Path] = ()) -> None:
    """Refuse, before any work is done, an output that cannot be written or would destroy an input."""
    if os.path.isdir(path):
        raise Error(f"{path}: is a folder; give a file name")
    check_folder(path)
    try:
        found = path.stat()  # once, since another save may be swapping the file
    except OSError:
        return
    if not stat.S_ISREG(found.st_mode):
        raise Error(f"{path}: is not a regular file")
    for source in inputs:
        if source.exists() and os.path.samestat(found, source.stat()):
            raise Error(f"{path}: would overwrite the input {source}")


def check_folder(path: Path) -> None:
    """The folder that is to hold `path` can be written, or made."""
    folder = next(parent for parent in path.parents if os.path.lexists(parent))
    if not folder.is_dir():
        raise Error(f"{path}: {folder} is not a folder")
    if not os.access(folder, os.W_OK):
        raise Error(f"{path}: the folder {folder} cannot be written")


@contextmanager
def replacing(path: Path, companions: Callable[[], list[str]] = list) -> Iterator[Path]:
    """Gives a draft to write. On success it becomes `path`; otherwise nothing changes.

    `companions`, called under the lock, names the files that belong with `path`. Each is replaced by the file of that
    name beside the draft, or removed if there is none.
    """
    stage = path.with_name(_STAGE + hashlib.sha256(os.fsencode(path.name.casefold())).hexdigest()[:16])
    try:
        with _folder_made(path.parent), _locked(stage, wait=True):
            _clear(stage)
            _clear_abandoned(path.parent, but=stage)
            try:
                (stage / "new").mkdir(parents=True)
                yield stage / "new" / path.name
                _commit(stage, path.name, companions())
            finally:
                _clear(stage)
    except OSError as error:
        raise Error(f"{path}: cannot be written: {error.strerror or error}") from error


def write_text(path: StrPath, text: str, inputs: Iterable[Path]) -> None:
    check_writable(Path(path), inputs)
    with replacing(Path(path)) as draft:
        draft.write_bytes(text.encode(errors="backslashreplace"))


def sha256_of(path: Path, length: int | None = None) -> str:
    """Hashes a file, or its first bytes."""
    digest, left = hashlib.sha256(), path.stat().st_size if length is None else length
    with path.open("rb") as file:
        while left > 0 and (piece := file.read(min(left, 1 << 20))):
            digest.update(piece)
            left -= len(piece)
    return digest.hexdigest()


def stamp_of(found: os.stat_result) -> tuple[int, ...]:
    """Gives what changes when a file is written or replaced."""
    return found.st_ino, found.st_size, found.st_mtime_ns


def current_sha256(path: Path, stamp: tuple[int, ...] | None = None) -> str | None:
    """Hashes a file once while it stays the same. None if it cannot be read, or no longer has this `stamp`."""
    with suppress(OSError):
        if stat.S_ISREG((found := path.stat()).st_mode) and stamp in {None, stamp_of(found)}:
            return _sha256_once(path.resolve(), (*stamp_of(found), found.st_ctime_ns))
    return None


@lru_cache(4096)
def _sha256_once(path: Path, stamp: tuple[int, ...]) -> str:
    return sha256_of(path)


def _commit(stage: Path, name: str, companions: list[str]) -> None:
    """The main file leaves first and arrives last, so it is never there with another's companions."""
    folder, new, old = stage.parent, stage / "new", stage / "old"
    earlier = (folder / draft.name for draft in new.iterdir())
    modes = {path: stat.S_IMODE(path.stat().st_mode) for path in earlier if path.exists()}
    for path, mode in modes.items():
        (new / path.name).chmod(mode | stat.S_IWUSR)  # Windows neither flushes nor removes a read-only draft
    with ThreadPoolExecutor(_FLUSHES_AT_ONCE) as pool:
        list(pool.map(_flush, (*new.rglob("*"), new)))
    if companions or (folder / name).is_dir():  # otherwise one rename does it all
        old.mkdir()
        (stage / "main").write_bytes(os.fsencode(name))
        _flush(stage / "main")
        for leaving in (name, *companions):
            if os.path.lexists(folder / leaving):
                (folder / leaving).replace(old / leaving)
            else:
                (stage / "absent").mkdir(exist_ok=True)
                (stage / "absent" / leaving).touch()
        for arriving in companions:
            if (new / arriving).exists():
                (new / arriving).replace(folder / arriving)
    (new / name).replace(folder / name)
    for path, mode in modes.items():
        path.chmod(mode)
    _flush(folder)


def _flush(path: Path) -> None:
    if not path.is_dir():
        with path.open("rb+") as file:
            os.fsync(file.fileno())
        return
    with suppress(OSError):  # Windows and some network file systems cannot flush a folder
        handle = os.open(path, os.O_RDONLY)
        try:
            os.fsync(handle)
        finally:
            os.close(handle)


def _clear(stage: Path) -> None:
    """Remove a staging folder. If its commit was cut short, first put the earlier files back, the main one last."""
    folder, journal = stage.parent, stage / "main"
    name = os.fsdecode(journal.read_bytes()) if journal.exists() else ""
    if name and (stage / "new" / name).exists() and not os.path.lexists(folder / name):
        for marker in stage.glob("absent/*"):
            (folder / marker.name).unlink(missing_ok=True)
        for earlier in sorted(stage.glob("old/*"), key=lambda file: file.name == name):
            earlier.replace(folder / earlier.name)
    if stage.exists():
        shutil.rmtree(stage, onerror=_remove_read_only)


def _remove_read_only(remove: Callable[..., object], path: str, _: object) -> None:
    """As an earlier result may be. Windows asks the file for permission, and other systems its folder."""
    os.chmod(path if os.name == "nt" else os.path.dirname(path), stat.S_IRWXU)
    remove(path)


def _clear_abandoned(folder: Path, *, but: Path) -> None:
    """A stage whose lock is free belongs to a run that was killed."""
    entries = (entry.with_suffix("") for entry in folder.glob(f"{_STAGE}*"))
    for stage in {entry for entry in entries if re.fullmatch(f"{_STAGE}[0-9a-f]{{16}}", entry.name)} - {but}:
        with suppress(OSError), _locked(stage, wait=False):
            _clear(stage)


@contextmanager
def _locked(stage: Path, *, wait: bool) -> Iterator[None]:
    import portalocker

    lock = portalocker.TemporaryFileLock(
        stage.with_suffix(".lock"), timeout=math.inf if wait else 0, check_interval=0.02, fail_when_locked=not wait
    )
    try:
        lock.acquire()
    except portalocker.LockException as error:
        raise OSError(f"its folder cannot be locked: {error}") from error
    try:
        yield
    finally:
        lock.release()


@contextmanager
def _folder_made(folder: Path) -> Iterator[None]:
    missing = [parent for parent in (folder, *folder.parents) if not parent.exists()]
    folder.mkdir(parents=True, exist_ok=True)
    try:
        yield
    except BaseException:
        with suppress(OSError):  # another writer may be using it by now
            for made in missing:
                made.rmdir()
        raise
