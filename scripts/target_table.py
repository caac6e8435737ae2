"""The text of a target table."""

import json
from pathlib import Path
from typing import Any

Kernels = dict[str, list[dict[str, Any]]]
FOLDER = Path(__file__).parent.parent / "rules" / "targets"
ON_NVIDIA = {"bfloat16": "an NVIDIA GPU of compute capability 8.0 or later", "float16": "any recent NVIDIA GPU"}


def write_table(folder: Path, header: dict[str, Any], kernels: Kernels) -> None:
    """JSON with one op a line, so that a new runtime's changes read well in a diff."""
    fields = "".join(f" {json.dumps(key)}: {json.dumps(value)},\n" for key, value in {"version": 2, **header}.items())
    fields = fields.replace('{"what"', '\n  {"what"').replace('{"op"', '\n  {"op"').replace(" \n", "\n")
    rows = (f"  {json.dumps(kind)}: {json.dumps(sorted(kernels[kind], key=json.dumps))}" for kind in sorted(kernels))
    path = folder / f"{header['name']}.json"
    path.write_text("{\n" + fields + ' "kernels": {\n' + ",\n".join(rows) + "\n }\n}\n")
    print(f"{path}: {len(kernels)} ops")
