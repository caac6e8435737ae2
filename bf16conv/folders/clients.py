"""Reads the configuration files of a model's clients, and says what they need changed for its conversion."""

import glob
import json
import os
import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path
from typing import Any

from bf16conv.config.rules import Globs
from bf16conv.folders.layout import chunk_name, locations, name_beside
from bf16conv.ir.graph import FLOAT, Model
from bf16conv.ir.io.load import load
from bf16conv.ir.io.save import Draft
from bf16conv.numerics.formats import FLOAT16
from bf16conv.support.diagnostics import Diagnostic, note

Table = dict[str, Any]
_TRITON_TYPES = {"float16": "TYPE_FP16", "bfloat16": "TYPE_BF16"}


def configured_target(folder: Path) -> str | None:
    """Names the runtime that onnxruntime-genai is told to open the folder's model with. With no provider, the CPU."""
    session = _within(_table(folder / "genai_config.json") or {}, "model", "decoder", "session_options")
    if not isinstance(providers := session.get("provider_options"), list):
        return None
    names = [name.lower() for each in providers if isinstance(each, dict) for name in each] or ["cpu"]
    return f"ort-{names[0]}" if names[0] in {"cpu", "cuda", "webgpu"} else None


def client_notes(original: Model, draft: Draft) -> Iterator[Diagnostic]:
    """The files are read beside the original, and named as they lie beside the result."""
    assert original.path
    path, result = Path(os.path.abspath(original.path)), cache(partial(load, draft.path, in_place=True))
    if (config := _js_config(path)) is not None:
        yield from _transformers_js(config, path, result(), draft.final)
        if draft.final.name == name_beside(path, FLOAT16).name and (globs := float16_cache(original)):
            cache_types = {v.format for v in result().graph.inputs if Globs(globs).match([v.name])}
            code = "cache_as_configured" if cache_types <= {FLOAT16} else "cache_not_as_configured"
            yield note(code, file=_above(draft.final, 1, "config.json"), model=draft.final.name)
    if config := _table(path.with_name("genai_config.json")):
        yield from _genai(config, result(), draft.final)
    levels = 2 if path.parent.suffix == ".onnx" else 1  # for Triton, a model with data files is a folder
    if draft.final.name == path.name and (text := _text(_above(path, levels, "config.pbtxt"))):
        yield from _triton(text, _above(draft.final, levels, "config.pbtxt"), result())


def float16_cache(original: Model) -> list[str]:
    """Lists globs for the cache, if transformers.js is told that it is float16 in the file beside this one."""
    path = Path(os.path.abspath(original.label))
    said = (_js_config(path) or {}).get("kv_cache_dtype")
    if isinstance(said, dict):
        said = said.get(name_beside(path, FLOAT16).stem.rpartition("_")[2])
    interface = (*original.graph.inputs, *original.graph.outputs) if said == "float16" else ()
    return [glob.escape(v.name) for v in interface if v.is_real and v.name.startswith(("past_", "present"))]


def _js_config(model: Path) -> Table | None:
    config = _table(model.parent.parent / "config.json") if model.parent.name == "onnx" else None
    return None if config is None else _within(config, "transformers.js_config")


def _transformers_js(config: Table, original: Path, result: Model, final: Path) -> Iterator[Diagnostic]:
    """It fetches as many data files as config.json says, by the model's file name or else by its name without type."""
    if final.name != original.name and result.made_with("dtype") != "float16":
        return  # it has no name for bfloat16
    entry = config.get("use_external_data_format") or 0
    said = (
        entry.get(final.name, entry.get(re.sub(r"_q\d$", "", original.stem), 0)) if isinstance(entry, dict) else entry
    )
    files = set(locations(result))
    needed = next(number for number in range(len(files) + 1) if chunk_name(final, number) not in files)
    if said != needed and len(files) == needed:
        yield note("external_data_entry", file=_above(final, 1, "config.json"), model=final.name, count=needed)


def _genai(config: Table, result: Model, final: Path) -> Iterator[Diagnostic]:
    """It gives a past and its present one buffer, which a Cast on either side turns back into a copy per token."""
    decoder = _within(config, "model", "decoder")
    patterns = [
        name.replace("%d", "*")
        for side, role in (("inputs", "past"), ("outputs", "present"))
        for key, name in _within(decoder, side).items()
        if key.startswith(role) and isinstance(name, str) and "%d" in name
    ]
    names = [value.name for value in (*result.graph.inputs, *result.graph.outputs)]
    patterns = [pattern for pattern in patterns if Globs(pattern).match(names)]
    inputs, globs = set(result.graph.inputs), Globs(patterns)
    cast = (node.inputs[0] for node in result.graph.walk() if node.kind == "Cast")
    if any(value and value in inputs and value.type == FLOAT and globs.match([value.name]) for value in cast):
        yield note("cache_is_cast", model=str(final), globs=tuple(patterns))


def _triton(config: str, file: str, result: Model) -> Iterator[Diagnostic]:
    narrow = {value.name: value.format for value in (*result.graph.inputs, *result.graph.outputs) if value.format}
    if lines := float32_lines(config, narrow):
        wanted = _TRITON_TYPES[narrow[next(iter(lines.values()))].name]
        yield note("triton_types", file=file, lines=tuple(lines), type=wanted)


def _above(model: Path, levels: int, name: str) -> str:
    return os.path.normpath(model.parent.joinpath(*[os.pardir] * levels, name))


def _text(path: str) -> str:
    with suppress(OSError):
        return Path(path).read_text(errors="replace")
    return ""


def _table(path: Path) -> Table | None:
    with suppress(OSError, ValueError, RecursionError):
        return found if isinstance(found := json.loads(path.read_bytes()), dict) else None
    return None


def _within(table: Table, *keys: str) -> Table:
    for key in keys:
        table = found if isinstance(found := table.get(key), dict) else {}
    return table


_TOKEN = re.compile(
    r"""\#.*
    | \b(?:name|input_name|output_name|key) \s*:\s* (?P<quote>["']) (?P<name>.*?) (?P=quote)
    | \bdata_type \s*:\s* (?P<float32>TYPE_FP32) \b
    | "(?:\\.|[^"\\])*" | '(?:\\.|[^'\\])*'
    | (?P<open>\{) | (?P<close>\})""",
    re.VERBOSE,
)


@dataclass
class _Message:
    names: list[str] = field(default_factory=list)
    lines: list[int] = field(default_factory=list)


def float32_lines(text: str, tensors: Collection[str]) -> dict[int, str]:
    """The lines, counted from 1, that declare one of these tensors as TYPE_FP32, each with that tensor."""
    found: dict[int, str] = {}
    opened = [_Message()]
    for token in _TOKEN.finditer(text):
        if token["name"]:
            opened[-1].names.append(token["name"])
        elif token["float32"]:
            opened[-1].lines.append(text.count("\n", 0, token.start("float32")) + 1)
        elif token["open"]:
            opened.append(_Message())
        elif token["close"] and len(opened) > 1:
            message = opened.pop()
            if name := next((name for name in message.names if name in tensors), None):
                found |= dict.fromkeys(message.lines, name)
            elif len(opened) > 1:  # a warm-up input, a control and an initial state are named one level up
                opened[-1].lines += message.lines
    return dict(sorted(found.items()))
