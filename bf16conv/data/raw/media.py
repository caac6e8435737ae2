"""Pictures and sound from a folder, with the labels that its subfolders or its metadata file give."""

import math
import mimetypes
import os
from abc import abstractmethod
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from itertools import groupby, islice
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from bf16conv.data.export import Export, library
from bf16conv.data.raw.samples import BATCH, Origin, RawData, Sample, Stored, column_named
from bf16conv.data.raw.tables import rows
from bf16conv.data.sources import in_order, reading
from bf16conv.ir.graph import Model
from bf16conv.support.errors import Error, brief

SUBFOLDER = "label"  # the column that a file's subfolder is given
_METADATA, _FILE_NAME = ("metadata.csv", "metadata.jsonl"), "file_name"  # as in Hugging Face's datasets
_NO_PICTURES = {"BUFR", "EPS", "GRIB", "HDF5", "IPTC", "MPEG", "WMF"}  # Pillow only names these, or runs a program
_SOUND_ALIASES = {".aif", ".aifc", ".oga", ".opus", ".snd", ".sph", ".wave"}  # of formats that soundfile lists
_WHITES = (1, 255, 4095, 65535)  # of pictures with more than 8 bits a value
_LONGEST_CLIP = 120  # seconds, for a model that sets no limit; attention over more takes many gigabytes


def files_under(path: Path) -> list[Path]:
    """Subfolder by subfolder, in natural order. A link back to a folder above is not followed."""
    if not os.path.isdir(path):
        return [path]
    with reading(path):
        entries = in_order(path.iterdir())
    onward = (entry for entry in entries if not Path(os.path.realpath(path)).is_relative_to(os.path.realpath(entry)))
    return [file for entry in onward for file in files_under(entry)]


@dataclass(frozen=True)
class Media(RawData):
    found: tuple[Path, ...]
    present: tuple[Path, ...]  # with those that are skipped
    noun: ClassVar[str]
    media_type: ClassVar[str]
    rows: ClassVar[int]  # of a batch

    @classmethod
    def among(cls, files: list[Path]) -> tuple[Path, ...]:
        """Lists the files of this kind. Its library may be missing if there are none."""
        try:
            suffixes = cls.suffixes() if files else ()
        except Error:
            if any(str(mimetypes.guess_type(file)[0]).startswith(cls.media_type) for file in files):
                raise
            return ()
        return tuple(file for file in files if file.suffix.lower() in suffixes)

    @staticmethod
    @abstractmethod
    def suffixes() -> Collection[str]: ...

    def files(self) -> list[Path]:
        return [*self.found, *self._metadata_files()]

    def batches(self, model: Model) -> Iterator[Stored]:
        if not (export := Export.of(model)).has_preprocessor:
            raise self.refuse_bare(model, "preprocessor_config.json")
        used = set(self.files())
        origin = Origin(self.path, self.noun, skipped=tuple(file for file in self.present if file not in used))
        for _, alike in groupby(self._samples(export), lambda s: [np.shape(array) for array in s.inputs.values()]):
            while batch := list(islice(alike, self.rows)):
                inputs = {name: np.concatenate([sample.inputs[name] for sample in batch]) for name in batch[0].inputs}
                yield self.stored(origin, batch, inputs)

    @abstractmethod
    def preprocessor(self, export: Export) -> Any: ...

    @abstractmethod
    def prepared(self, preprocessor: Any, file: Path) -> tuple[Any, bool]:
        """As a batch of one, and whether it was cut short."""

    def _samples(self, export: Export) -> Iterator[Sample]:
        preprocessor, described = self.preprocessor(export), self._metadata()
        for number, file in enumerate(self.found):
            inner = file.parent != self.path and file != self.path
            fields = ({SUBFOLDER: file.parent.name} if inner else {}) | described.get(file, {})
            if self.labels and not column_named(self.labels, list(fields)):
                raise Error(
                    f"{file}: has no labels {self.labels!r}. --labels {SUBFOLDER} takes the subfolders' names, and "
                    f"another name is a column of metadata.csv; this file has: {', '.join(fields) or 'neither'}"
                )
            try:
                inputs, is_cut = self.prepared(preprocessor, file)
            except Error:
                raise
            except Exception as error:  # each decoder of a format has its own classes
                raise Error(f"{file}: cannot be prepared as {self.kind}: {brief(error)}") from error
            arrays = {name: array for name, array in inputs.items() if isinstance(array, np.ndarray)}
            yield Sample(number, str(file), fields, arrays, is_cut)

    def _metadata_files(self) -> list[Path]:
        return [self.path / name for name in _METADATA if os.path.isfile(self.path / name)]

    def _metadata(self) -> dict[Path, dict[str, Any]]:
        described = {}
        for table in self._metadata_files() if self.labels else ():
            for place, cells in rows(table):
                if not (column := column_named(_FILE_NAME, list(cells))):
                    raise Error(f"{table}, {place}: has no column {_FILE_NAME!r}")
                described[self.path / str(cells[column]).strip().replace("\\", "/")] = cells
        return described


class Pictures(Media):
    kind, noun, media_type, rows = "pictures", "picture", "image/", BATCH

    @staticmethod
    def suffixes() -> Collection[str]:
        known = (pillow := library("PIL.Image")).registered_extensions()
        return {suffix for suffix, name in known.items() if name in pillow.OPEN and name not in _NO_PICTURES}

    def preprocessor(self, export: Export) -> Any:
        return export.image_processor()

    def prepared(self, preprocessor: Any, file: Path) -> tuple[Any, bool]:
        with library("PIL.Image").open(file) as stored:
            picture = _in_rgb(library("PIL.ImageOps").exif_transpose(stored))
        return preprocessor(picture, return_tensors="np"), False


def _in_rgb(picture: Any) -> Any:
    """Pillow's own conversion clips deep values at 255, and drops transparency."""
    pillow = library("PIL.Image")
    if picture.mode.startswith(("I", "F")):
        values = np.nan_to_num(np.asarray(picture, np.float64), posinf=0, neginf=0)
        low, high = min(values.min(), 0), values.max()
        # No file says what white is. Take the usual range that the values make use of, or else their own.
        white = next((white for white in _WHITES if not low and white / 17 < high <= white), high - low or 1)
        picture = pillow.fromarray(np.round((values - low) * 255 / white).astype(np.uint8))
    if not picture.has_transparency_data:
        return picture.convert("RGB")
    ink = picture.convert("RGBA")
    on_white, on_black = (pillow.alpha_composite(pillow.new("RGBA", ink.size, c), ink) for c in ("white", "black"))
    return (on_black if np.min(on_white) == 255 and np.any(ink.getchannel("A")) else on_white).convert("RGB")


class Sounds(Media):
    kind, noun, media_type, rows = "audio", "clip", "audio/", 1

    @staticmethod
    def suffixes() -> Collection[str]:
        formats = library("soundfile").available_formats().keys() - {"RAW"}  # which does not say its rate
        return {f".{name.lower()}" for name in formats} | _SOUND_ALIASES

    def preprocessor(self, export: Export) -> Any:
        extractor = export.feature_extractor()
        if not hasattr(extractor, "sampling_rate"):
            raise Error(f"{self.path}: holds audio, and the preprocessor in {export.folder} is for none")
        return extractor

    def prepared(self, preprocessor: Any, file: Path) -> tuple[Any, bool]:
        wanted, most = preprocessor.sampling_rate, getattr(preprocessor, "n_samples", None)
        with library("soundfile").SoundFile(file) as stored:
            rate, seconds = stored.samplerate, most / wanted if most else _LONGEST_CLIP
            channels = stored.read(math.ceil((seconds + 1) * rate), dtype="float32", always_2d=True)
        if not len(channels):
            raise Error(f"{file}: holds no sound")
        if (is_cut := len(channels) > seconds * rate) and not most:
            raise Error(f"{file}: is longer than the limit of {_LONGEST_CLIP} seconds; split it")
        sound = channels.mean(1) if rate == wanted else library("soxr").resample(channels.mean(1), rate, wanted)
        return preprocessor(sound, sampling_rate=wanted, return_tensors="np"), is_cut
