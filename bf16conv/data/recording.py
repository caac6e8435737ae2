"""Outputs that the converted model gave somewhere else, such as on a phone or in a TensorRT engine."""

import json
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from bf16conv.backends.interface import Backend, Feed, Machine, Session
from bf16conv.data.batches import Batch
from bf16conv.data.prompts import QUEUED
from bf16conv.data.sources import polygraphy_array, reading
from bf16conv.ir.graph import Model, Value
from bf16conv.ir.types import numpy_type
from bf16conv.numerics.formats import BFLOAT16, Array, is_real, widened_type
from bf16conv.support.errors import Error, suggest

# trtexec writes numbers as C++ prints them, which for these is no JSON.
_NOT_FINITE = re.compile(rb"(?<=[\s,\[])(?:(-?)inf|-?nan(?:\(\w*\))?)(?=\s*[,\]])")
# Where the data decides an output's size, it has -1 among its dimensions, and this sentence among its values.
_FINAL_SHAPE = re.compile(rb'("values" *: *\[)\s*Final shape is ([^"]*?) reported by the output allocator\.')
_POLYGRAPHYS_FIRST = "0000000000.json"  # in a folder with a file for each run


class Recording(Backend, Session):
    """It plays back the outputs of the batch that `matched` gave out last."""

    name = title = how = "recorded"

    def __init__(self, path: Path, outputs: list[str]) -> None:
        self._path, self._outputs = path, outputs
        self._place, self._current = "", dict[str, Any]()

    def machine(self) -> Machine:
        return Machine(how="recorded")

    def open(self, model: Model) -> Session:
        """`model` is the original, which tells the outputs' types."""
        self.model = model
        return self

    def matched(self, batches: Iterable[Batch]) -> Iterator[Batch]:
        """Polygraphy's runs and those of one file go by their order. Other files go by the batches' file names."""
        runs: Sequence[Path | dict[str, Any]] | None = None if self._path.is_dir() else _runs(self._path)
        if (self._path / _POLYGRAPHYS_FIRST).is_file():
            runs = [self._path / f"{index:010}.json" for index, _ in enumerate(self._path.glob("[0-9]" * 10 + ".json"))]
        number = 0
        for number, batch in enumerate(batches, 1):
            if QUEUED in batch.extras:
                raise Error(
                    f"{batch.label}: this decoder takes its prompt in several runs; use the batches of --save-inputs"
                )
            if runs is not None and number > len(runs):
                raise Error(f"{self._path}: holds {len(runs)} run(s), and none for {batch.label}")
            if isinstance(run := self._file_for(batch) if runs is None else runs[number - 1], Path):
                self._place, self._current = str(run), _runs(run)[0]
            else:
                self._place, self._current = f"{self._path}, run {number}", run
            yield replace(batch, is_prompt=False)
        if runs and number < len(runs):
            raise Error(f"{self._path}: holds {len(runs)} runs, but the data only {number} batch(es)")

    def run(self, feed: Feed) -> dict[str, Any]:
        for name in (name for name in self._outputs if name not in self._current):
            hint = suggest(name, self._current) or f" It holds: {', '.join(self._current) or 'nothing'}."
            raise Error(f"{self._place}: the output {name!r} is missing.{hint}")
        return {v.name: _typed(self._current[v.name], v) for v in self.model.graph.outputs if v.name in self._current}

    def _file_for(self, batch: Batch) -> Path:
        if not os.path.isfile(batch.label):
            raise Error(
                f"{batch.label}: is no file, so {self._path} cannot name it; write the batches with --save-inputs"
            )
        stem = Path(batch.label).stem
        for suffix in (".npz", ".json"):
            if (file := self._path / f"{stem}{suffix}").is_file():
                return file
        raise Error(f"{self._path}: holds no {stem}.npz or {stem}.json for the batch {batch.label}")


def _runs(path: Path) -> list[dict[str, Any]]:
    with reading(path, "recorded outputs"):
        if path.suffix.lower() != ".json":
            if isinstance(loaded := np.load(path, allow_pickle=False), np.ndarray):
                raise Error("names no output; save an .npz with an array for each output's name")
            with loaded:
                return [dict(loaded)]
        text = _FINAL_SHAPE.sub(rb'"dimensions": "\2", \1', path.read_bytes())  # the later of two keys counts
        content = json.loads(_NOT_FINITE.sub(lambda m: b"NaN" if m[1] is None else m[1] + b"Infinity", text))
        if isinstance(content, dict) and "lst" in content:
            return _of_polygraphy(dict(content["lst"]))
        if not isinstance(content, list) or not all(
            isinstance(entry, dict) and "dimensions" in entry for entry in content
        ):
            raise Error("is neither from Polygraphy's --save-outputs nor from trtexec's --exportOutput")
        return [{e["name"]: np.reshape(e["values"], [*map(int, re.findall(r"\d+", e["dimensions"]))]) for e in content}]


def _of_polygraphy(by_runner: dict[str, Any]) -> list[dict[str, Any]]:
    if len(by_runner) != 1:
        raise Error(f"holds the outputs of {len(by_runner)} runners ({', '.join(by_runner)}); record with only one")
    (runs,) = by_runner.values()
    if not runs or any("array" not in held["values"] for run in runs for held in run["outputs"].values()):
        raise Error("holds no NumPy arrays; torch's tensors are pickled, and are never loaded")
    return [{name: polygraphy_array(held["values"]) for name, held in run["outputs"].items()} for run in runs]


def _typed(array: Array, output: Value) -> Array:
    """A recording often has another width than the model: float16 for float32, or int32 for int64."""
    if array.dtype == np.dtype("V2"):  # how NumPy saves bfloat16
        array = array.view(BFLOAT16.dtype)
    dtype = numpy_type(output.type and widened_type(output.type))
    if dtype is None or dtype.kind == "O" or array.dtype.kind in "SU":
        return array
    with np.errstate(all="ignore"):
        converted = array.astype(dtype)
    return converted if is_real(dtype) or np.array_equal(converted, array) else array
