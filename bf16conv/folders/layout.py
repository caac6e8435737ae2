"""What an export folder holds: the models to convert, what to copy or leave out, and the names of data files."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path

from bf16conv.config.rules import Globs
from bf16conv.ir.graph import Model
from bf16conv.ir.io.save import DataNames
from bf16conv.numerics.formats import FLOAT16, Format
from bf16conv.support.errors import Error

# What transformers and diffusers call the checkpoint of a whole model, its shards and their index.
_CHECKPOINTS = Globs(
    [
        f"{stem}{part}.{kind}{index}"
        for stem, kind in (
            ("model", "safetensors"),
            ("pytorch_model", "bin"),
            ("tf_model", "h5"),
            ("flax_model", "msgpack"),
            ("diffusion_pytorch_model", "safetensors"),
            ("diffusion_pytorch_model", "bin"),
            ("diffusion_flax_model", "msgpack"),
        )
        for part, index in (("", ""), ("-*-of-*", ""), ("", ".index.json"))
    ]
)
_CHECKPOINT_SUFFIXES = {".safetensors", ".pt", ".pth", ".ckpt", ".h5", ".msgpack"}
_QUANTIZED_OP = re.compile("[Qq]uantize|Integer|NBits|Bnb4|FpQ4|^Q[A-Z]")
_FEW_BITS = re.compile(r"_q[124]$")  # how the Hub's names end for such weights, with all else in float32


@dataclass(frozen=True)
class Contents:
    """All relative to the folder."""

    models: list[Path] = field(default_factory=list)
    others: list[Path] = field(default_factory=list)
    folders: list[Path] = field(default_factory=list)  # an empty one may matter: Triton wants an ensemble's `1/`
    hidden: list[Path] = field(default_factory=list)

    def checkpoints(self) -> list[Path]:
        """Those that the ONNX files replace. Any other may be needed at run time."""
        exported = {model.parent for model in self.models}
        exported |= {folder.parent for folder in exported if folder.name == "onnx"}
        stems = {model.with_suffix("") for model in self.models}
        return [
            file
            for file in self.others
            if (file.parent in exported and _CHECKPOINTS.match([file.name]))
            or (file.suffix in _CHECKPOINT_SUFFIXES and file.with_suffix("") in stems)
        ]


def contents(folder: Path, *, but: Path | None = None) -> Contents:
    def refuse(error: OSError) -> None:
        raise Error(f"{error.filename}: cannot be read: {error.strerror}")

    found, skipped = Contents(), os.path.realpath(but) if but else None
    for parent, folders, files in os.walk(folder, onerror=refuse, followlinks=True):
        within, here = Path(parent).relative_to(folder), Path(parent).resolve()
        found.hidden.extend(within / name for name in sorted((*folders, *files)) if name.startswith("."))
        places = {name: Path(os.path.realpath(here / name)) for name in folders if not name.startswith(".")}
        folders[:] = sorted(n for n, at in places.items() if str(at) != skipped and not here.is_relative_to(at))
        found.folders.extend(within / name for name in folders)
        for file in (within / name for name in sorted(files) if not name.startswith(".")):
            (found.models if file.suffix.lower() == ".onnx" else found.others).append(file)
    if not found.models:
        raise Error(f"{folder}: is a folder with no .onnx file in it")
    return found


def is_float32(model: Model, *, or_packed: bool = False) -> bool:
    """It is neither quantized nor in 16 bits, nor a result of ours. `or_packed` lets such as model_q4.onnx pass."""
    if model.made_with("version") or any(value.weight and value.format for value in model.values()):
        return False
    is_packed = or_packed and bool(_FEW_BITS.search(Path(model.label).stem))
    return is_packed or not any(_QUANTIZED_OP.search(node.op) for node in model.graph.walk())


def name_beside(name: Path, format: Format) -> Path:
    """As on the Hub: model_fp16.onnx for model.onnx, and model_q4f16.onnx for model_q4.onnx."""
    ending = ("f16" if format is FLOAT16 else format.suffix) if _FEW_BITS.search(name.stem) else f"_{format.suffix}"
    return name.with_name(f"{name.stem}{ending}.onnx")


def variants(models: Mapping[Path, Model]) -> list[Path]:
    """The quantized and 16-bit forms of a model that is also there in float32."""
    full = [name for name, model in models.items() if is_float32(model)]

    def is_form_of(name: Path, base: Path) -> bool:
        if name.parent != base.parent:  # int8/model.onnx
            return name.name == base.name and [*_interface(models[name])] == [*_interface(models[base])]
        stem = re.sub("[_.-](fp32|f32|float32)$", "", base.stem)
        return bool(re.match(f"{re.escape(stem)}[_.-]", name.name))  # model_quantized.onnx

    return [name for name in models if name not in full and any(is_form_of(name, base) for base in full)]


def _interface(model: Model) -> Iterator[str]:
    return (value.name for value in (*model.graph.inputs, *model.graph.outputs) if not value.overridable)


def chunk_name(model: Path, number: int = 0) -> str:
    """As Optimum calls the only data file, and transformers.js each of several."""
    return f"{model.name}_data" + (f"_{number}" if number else "")


def locations(model: Model) -> list[str]:
    return sorted({weight.location for weight in model.weights() if weight.is_external})


def kept_names(models: Mapping[Path, Model], copied: Iterable[Path]) -> dict[Path, DataNames]:
    """Each model's own. A file that several share keeps its name for one, and the others get one named after them."""
    taken = {*models, *copied}
    wanted = [
        (name, location)
        for name, model in models.items()
        for location in sorted({weight.location for weight in model.weights() if weight.is_streamed} - {""})
    ]
    kept: dict[Path, dict[str, str]] = {name: {} for name in models}
    for name, location in sorted(wanted, key=lambda pair: not pair[1].startswith(pair[0].name)):
        if name.parent / location not in taken:
            taken.add(name.parent / location)
            kept[name][location] = location
    found = {}
    for name, own in kept.items():
        free = (chunk for number in count() if name.parent / (chunk := chunk_name(name, number)) not in taken)
        found[name] = DataNames(next(iter(own), None) or next(free), own)
    return found


def names_beside(model: Model, result: Path) -> DataNames:
    """Numbered files stay apart, since a browser cannot hold one over 2 GB. Any others become one."""
    numbered = re.compile(rf"{re.escape(os.path.basename(model.label))}_data(_\d+)?")
    chunks = {
        old: chunk_name(result) + (found[1] or "") for old in locations(model) if (found := numbered.fullmatch(old))
    }
    return DataNames(chunk_name(result), chunks)
