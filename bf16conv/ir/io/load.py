"""Opens a model from a path or a proto, and says what is wrong with one that cannot be used."""

import os
import re
from collections.abc import Iterable
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError

from bf16conv.config.rule_files import built_in
from bf16conv.config.rules import OpDeclaration
from bf16conv.config.targets import TARGETS, load_target, split_settings
from bf16conv.ir.graph import UNSCALING, Model
from bf16conv.ir.inference import infer_types
from bf16conv.ir.io.read import MAX_NESTING, Reader, opsets_of
from bf16conv.ir.io.skim import skim
from bf16conv.ir.origins import source
from bf16conv.ir.signatures import declared_signatures
from bf16conv.ir.weights import Extent
from bf16conv.support.errors import Error
from bf16conv.support.files import StrPath, stamp_of

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*(?<!\.onnx)", re.ASCII | re.IGNORECASE)
_LOOKALIKES = (  # offset, leading bytes, what the file is
    (0, b"version https://git-lfs", "a Git LFS pointer, not the model; fetch it with `git lfs pull`"),
    (0, b"PK\x03\x04", "a zip archive, such as a PyTorch checkpoint; export it with torch.onnx.export first"),
    (0, b"\x80\x02", "a pickle, such as a PyTorch checkpoint; export it with torch.onnx.export first"),
    (0, b"\x80\x04", "a pickle, such as a PyTorch checkpoint; export it with torch.onnx.export first"),
    (4, b"ORTM", "in ONNX Runtime's .ort format; convert the .onnx file that it was made from"),
    (4, b'\0\0\0\0{"', "a safetensors file, which holds weights but no graph; export the model to ONNX first"),
)


def load(
    source: StrPath | onnx.ModelProto, declarations: Iterable[OpDeclaration] = (), *, in_place: bool = False
) -> Model:
    """Link and type a model. A proto is read, never changed.

    `in_place` leaves the weights inside a file where they are, so that file must outlive the model. A command can
    promise that; a Python program may well delete it.
    """
    path = None if isinstance(source, onnx.ModelProto) else Path(source)
    stamp = stamp_of(path.stat()) if path and os.path.isfile(path) else ()
    try:
        proto, extents = (source, {}) if isinstance(source, onnx.ModelProto) else _parse(Path(source), in_place)
        if not proto.graph.output:
            raise Error("has no graph outputs; it is truncated, or not an ONNX model")
        if not proto.opset_import:
            raise Error("imports no opset; it is truncated, or older than IR 3")
        for imports in (proto.opset_import, *(function.opset_import for function in proto.functions)):
            _check_opsets(opsets_of(imports))
        declared = declared_signatures([*built_in("ops").ops, *declarations])
        reader = Reader(proto, path, extents)
        model = Model(reader.read(), reader.opsets, proto, declared, path, stamp=stamp)
        model.file = path if in_place else None
        infer_types(model)
        _migrate(model)
        if split_settings(target := model.made_with("target") or "")[0] in TARGETS:
            model.target = load_target(target)
    except Error as error:
        raise Error(f"{path or 'the model'}: {error}") from error
    return model


def _check_opsets(opsets: dict[str, int]) -> None:
    newest = onnx.defs.onnx_opset_version()
    if opsets.get("", 0) > newest:
        raise Error(
            f"uses opset {opsets['']}, newer than the {newest} that onnx {onnx.__version__} knows; upgrade onnx"
        )
    for domain, version in opsets.items():
        if not 0 < version < 2**31:
            raise Error(f"imports the impossible opset {version} of the domain {domain!r}")


def _parse(path: Path, in_place: bool) -> tuple[onnx.ModelProto, dict[int, Extent]]:
    if os.path.isdir(path):
        raise Error("is a folder; give the .onnx file in it")
    if _HUB_ID.fullmatch(name := path.as_posix()) and not os.path.lexists(path.parent):
        raise Error(
            "is no file or folder here, and nothing is downloaded. If it is a model on Hugging Face, get its ONNX "
            f"files with `hf download {name} --local-dir {path.name}`, or make them with `optimum-cli export onnx "
            f"--model {name} {path.name}`; then give the folder {path.name}"
        )
    try:
        with path.open("rb") as file:
            head = file.peek(32)
            if not head:
                raise Error("is empty")
            for offset, magic, what in _LOOKALIKES:
                if head.startswith(magic, offset):
                    raise Error(f"is {what}")
            if path.stat().st_size > onnx.checker.MAXIMUM_PROTOBUF:
                raise Error("is over 2 GB, which no single ONNX file can be")
            return skim(path) if in_place and path.is_file() else (onnx.ModelProto.FromString(file.read()), {})
    except OSError as error:
        raise Error(f"cannot be read: {error.strerror}") from error
    except DecodeError as error:
        if "depth" in str(error).lower():
            raise Error(f"its subgraphs nest deeper than the limit of {MAX_NESTING}") from error
        raise Error("is truncated or damaged, or is not an ONNX model") from error


def _migrate(model: Model) -> None:
    """Release 0.1.0 marked the Mul that undoes a weight's scaling only by its name and its constant's."""
    if model.made_with("version") != "0.1.0":
        return
    for node in (node for node in model.graph.walk() if node.kind == "Mul"):
        scaled, factor = map(source, node.inputs)
        host = scaled.producer if scaled else None
        if host and factor and node.id == f"{host.id}/unscale" and factor.name.startswith(f"{host.id}/scale"):
            node.source = UNSCALING
