"""Write the types of ONNX Runtime's own ops into rules/ops.toml, from the installed runtime's schemas.

python scripts/ort_ops.py [FILE]
"""

import json
import os
import sys
from collections import defaultdict
from pathlib import Path
from typing import Any

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import onnxruntime
from onnxruntime.capi._pybind_state import get_all_operator_schema

from bf16conv.config.rule_files import TYPES

FILE = Path(__file__).parent.parent / "rules" / "ops.toml"
MARK = "# scripts/ort_ops.py writes all that follows"
# It adds these to the default domain. LayerNormalization became standard only at opset 17.
IN_DEFAULT_DOMAIN = {"LayerNormalization", "SimplifiedLayerNormalization"}


def declaration(schema: Any) -> str | None:
    """None for an op with any number of operands, or with a type that a rule file cannot name."""
    formals = [*schema.inputs, *schema.outputs]
    allowed = {formal.typeStr: [formal.typeStr] for formal in formals}
    allowed |= {each.type_param_str: each.allowed_type_strs for each in schema.type_constraints}
    types = {_bare(formal.typeStr): set(map(_bare, allowed[formal.typeStr])) for formal in formals}
    if any(formal.option.name == "Variadic" for formal in formals) or not schema.inputs:
        return None
    if schema.inputs[0].option.name == "Optional" or not all(names.issubset(TYPES) for names in types.values()):
        return None
    fields = {side: [_bare(formal.typeStr) for formal in getattr(schema, side)] for side in ("inputs", "outputs")}
    fields |= {f"types.{parameter}": sorted(names, key=TYPES.index) for parameter, names in types.items()}
    return "".join(f"{key} = {json.dumps(value)}\n" for key, value in fields.items())


def _bare(name: str) -> str:
    return name.removeprefix("tensor(").removesuffix(")")


def main(path: Path) -> None:
    alike = defaultdict(list)
    for schema in sorted(get_all_operator_schema(), key=lambda schema: (schema.domain, schema.name)):
        if schema.domain == "com.microsoft" or (schema.name in IN_DEFAULT_DOMAIN and schema.since_version == 1):
            if text := declaration(schema):
                alike[schema.domain, text].append(schema.name)
            else:
                print(f"{schema.name} cannot be declared", file=sys.stderr)
    tables = (
        f'\n[[op]]\ndomain = "{domain}"\nname = {json.dumps(names)}\n{text}' for (domain, text), names in alike.items()
    )
    head = FILE.read_text().partition(MARK)[0]
    path.write_text(f"{head}{MARK}, from the schemas of ONNX Runtime {onnxruntime.__version__}.\n{''.join(tables)}")


if __name__ == "__main__":
    main(Path(sys.argv[1]) if len(sys.argv) > 1 else FILE)
