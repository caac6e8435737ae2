"""Sentences on a folder, and on what its clients need."""

import json
from collections.abc import Callable, Sequence

from bf16conv.report.quoting import command_line

_LISTED = 8


def _some(files: Sequence[str]) -> str:
    more = len(files) - _LISTED
    return ", ".join(files[:_LISTED]) + (f" and {more} more (see --json)" if more > 0 else "")


def listing(lead: str) -> Callable[..., str]:
    return lambda files, **_: f"{lead}: {_some(files)}"


def _external_data_entry(file: str, model: str, count: int, **_: object) -> str:
    entry = json.dumps({"use_external_data_format": {model: count}}, ensure_ascii=False)[1:-1]
    return (
        f"transformers.js fetches as many data files as {file} says, and {model} has {count}. Under"
        f' "transformers.js_config" it needs {entry}, with an entry for each other model that has data files.'
    )


def _cache_is_cast(model: str, globs: Sequence[str], **_: object) -> str:
    flags = command_line(word for glob in globs for word in ("--narrow-io", glob))
    return (
        f"{model} casts its float32 cache at every token, which defeats onnxruntime-genai's shared buffer. For a"
        f" 16-bit cache, add {flags}"
    )


def _triton_types(file: str, lines: Sequence[int], type: str, **_: object) -> str:
    return (
        f"Triton needs {type} in place of TYPE_FP32 on line(s) {', '.join(map(str, lines))} of {file}, and wherever an"
        " ensemble declares the same tensors."
    )


SENTENCES: dict[str, str | Callable[..., str]] = {
    # Hidden files and replaced checkpoints that were not copied.
    "files_left_out": listing("Left out, as hidden or as a checkpoint that the ONNX files replace"),
    # Quantized or 16-bit variants that were copied unchanged.
    "variants_copied": listing("Copied unchanged, as a quantized or 16-bit variant of a model that was converted"),
    # Such variants that both folders share.
    "variants_not_compared": listing("Not compared, as a quantized or 16-bit variant that both folders share"),
    # Such variants that --beside left alone.
    "variants_passed_over": listing("Not converted, as quantized or in 16 bits already"),
    # The count of data files that transformers.js needs in config.json.
    "external_data_entry": _external_data_entry,
    # The flags for a 16-bit cache, which onnxruntime-genai can share.
    "cache_is_cast": _cache_is_cast,
    "target_as_configured": "Converted for {target}, as genai_config.json says. For another, give --target or --dtype.",
    "cache_as_configured": "{model} has its cache in float16, as {file} tells transformers.js.",
    "cache_not_as_configured": (
        "{model} could not have its cache in float16, which {file} tells transformers.js. Before 4.2 that then fails."
    ),
    # The lines of Triton's config.pbtxt to change.
    "triton_types": _triton_types,
}
