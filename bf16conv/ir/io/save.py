"""Saves a model as one file, or streams its weights into data files beside it."""

import hashlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory

import onnx
from google.protobuf.message import EncodeError
from onnx import TensorProto

from bf16conv.config.rules import OpDeclaration
from bf16conv.ir.graph import IN_MEMORY, Model
from bf16conv.ir.io.load import load
from bf16conv.ir.io.seal import seal_of
from bf16conv.ir.io.single_file import encode
from bf16conv.ir.io.write import store_inline, to_proto
from bf16conv.ir.weights import Weight
from bf16conv.support import progress
from bf16conv.support.errors import Error
from bf16conv.support.files import check_writable, replacing

SINGLE_FILE_LIMIT = onnx.checker.MAXIMUM_PROTOBUF - (64 << 20)  # the graph needs room too
# A runtime can memory-map a tensor that starts on a page, and Windows maps in units of 64 KiB. This gives the alignment
# for tensors from each size on.
_ALIGNMENTS = {1 << 20: 1 << 16, 4096: 4096, 0: 64}


def data_path(path: Path) -> Path:
    return path.with_name(f"{path.name}.data")


@dataclass(frozen=True)
class DataNames:
    """What a model's data files are called, relative to its folder."""

    first: str
    by_origin: Mapping[str, str] = field(default_factory=dict)  # for the weights of each of the original's files

    def all(self) -> list[str]:
        return list(dict.fromkeys((self.first, *self.by_origin.values())))


@dataclass(frozen=True)
class Draft:
    """Where a model is written and checked before it takes its name."""

    path: Path
    final: Path
    data: DataNames
    inputs: Sequence[Path] = ()  # which it must not replace
    is_alone: bool = False  # no folder around it has been checked for what would be lost
    is_scratch: bool = False  # it is only checked, and never takes a name

    @property
    def label(self) -> str:
        return IN_MEMORY if self.is_scratch else str(self.final)

    def write(self, model: Model, external: bool | None) -> dict[Path, str]:
        """Returns the files written, each with its SHA-256. None means external if the weights are, or must be."""
        weights = list(model.weights())
        total = sum(weight.nbytes for weight in weights)
        if external is False and total > SINGLE_FILE_LIMIT:
            raise Error(f"{self.final}: a model over 2 GB cannot be a single file")
        if external is None:
            external = total > SINGLE_FILE_LIMIT or any(weight.is_external for weight in weights)
        names = self.data.all() if external and any(weight.is_streamed for weight in weights) else []
        for name in names:
            self._check(name)
        written = [self.path, *(self.path.parent / name for name in names)]
        for name in self.data.all():  # of an earlier plan
            (self.path.parent / name).unlink(missing_ok=True)
        for path in written:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(b"")
        data, digest = _DataFiles(self, names, total), hashlib.sha256()
        try:
            with self.path.open("wb") as file:
                for piece in [to_proto(model, data.store).SerializeToString()] if names else _single_file(model):
                    digest.update(piece)
                    file.write(piece)
                seal = (
                    seal_of(digest.digest(), [each.digest() for each in data.digests.values()])
                    if model.metadata
                    else b""
                )
                digest.update(seal)
                file.write(seal)
        except EncodeError as error:
            raise Error(f"{self.final}: the model does not fit one 2 GB file; save it with external data") from error
        return dict(zip(written, (each.hexdigest() for each in (digest, *data.digests.values())), strict=True))

    def open(self, declarations: Iterable[OpDeclaration] = ()) -> Model:
        """Loads what was written, under the name that it is to have."""
        model = load(self.path, declarations, in_place=True)
        model.alias = self.label
        return model

    def _check(self, name: str) -> None:
        check_writable(file := self.final.parent / name, self.inputs)
        if (
            file.is_file()
            and file.stat().st_size
            and name == data_path(self.final).name
            and self.is_alone
            and not _is_stale(file, self.final, ())
        ):
            raise Error(f"{file}: is there already, and holds no weights of {self.final.name}; move it away")
        try:
            name.encode()
        except UnicodeEncodeError:
            raise Error(f"{self.final}: the name is not UTF-8, so a model cannot refer to its data file") from None


@contextmanager
def drafting(path: Path, inputs: Sequence[Path], data: DataNames | None = None) -> Iterator[Draft]:
    """If the block ends well, the draft replaces the model at `path` and its data. Until then, other saves wait."""
    names = data or DataNames(data_path(path).name)
    check_writable(path, inputs)

    def companions() -> list[str]:
        written = [name for name in names.all() if (draft.parent / name).exists()]
        others = [path.parent / name for name in names.all() if name not in written]
        return [*written, *(file.name for file in others if _is_stale(file, path, inputs))]

    with replacing(path, companions) as draft:
        yield Draft(draft, path, names, inputs, is_alone=True)


@contextmanager
def scratch_draft() -> Iterator[Draft]:
    """Gives a draft for a model that a Python program has yet to save."""
    try:
        with TemporaryDirectory() as folder:
            yield Draft(path := Path(folder, "model.onnx"), path, DataNames(data_path(path).name), is_scratch=True)
    except OSError as error:
        raise Error(f"the model cannot be written to a temporary folder for its check: {error.strerror}") from error


def fingerprint(model: Model) -> bytes:
    """Hashes the graph and the weights, wherever those are stored."""
    digest = hashlib.sha256()

    def store(weight: Weight, tensor: TensorProto) -> None:
        for chunk in weight.chunks() if weight.is_streamed else ():
            digest.update(chunk.data)
        if not weight.is_streamed:
            store_inline(weight, tensor)

    digest.update(to_proto(model, store).graph.SerializeToString())
    return digest.digest()


def save(model: Model, path: Path, *, external: bool | None, inputs: Sequence[Path] = ()) -> list[Path]:
    """Write the model without touching `inputs`, and return the files written."""
    with drafting(path, inputs) as draft:
        return [path.with_name(file.name) for file in draft.write(model, external)]


def _is_stale(data: Path, path: Path, inputs: Sequence[Path]) -> bool:
    """Whether only the model at `path` keeps weights in `data`. A file that merely has that name is not ours."""
    if not data.is_file() or any(map(data.samefile, filter(Path.exists, inputs))):
        return False
    try:
        return any(map(data.samefile, load(path, in_place=True).files()))
    except Error:
        return False


def _single_file(model: Model) -> Iterator[bytes | memoryview]:
    (length, pieces), done = encode(model), 0
    if length > onnx.checker.MAXIMUM_PROTOBUF:
        raise EncodeError
    for piece in pieces:
        yield piece
        progress.advance("Writing weights", done := done + len(piece), length)


class _DataFiles:
    def __init__(self, draft: Draft, names: Sequence[str], total: int) -> None:
        self._folder, self._names, self._total, self._done = draft.path.parent, draft.data, total, 0
        self.digests = {name: hashlib.sha256() for name in names}

    def store(self, weight: Weight, tensor: TensorProto) -> None:
        if not weight.is_streamed:
            store_inline(weight, tensor)
            return
        name = self._names.by_origin.get(weight.location, self._names.first)
        alignment = next(unit for least, unit in _ALIGNMENTS.items() if weight.nbytes >= least)
        with (self._folder / name).open("ab") as file:  # anew each time, since each tensor may have a file of its own
            file.write(padding := bytes(-file.tell() % alignment))
            self.digests[name].update(padding)
            tensor.data_location = TensorProto.EXTERNAL
            for key, entry in (("location", name), ("offset", file.tell()), ("length", weight.nbytes)):
                tensor.external_data.add(key=key, value=str(entry))
            for chunk in weight.chunks():
                self._done += file.write(chunk.data)
                self.digests[name].update(chunk.data)
                progress.advance("Writing weights", self._done, self._total)
