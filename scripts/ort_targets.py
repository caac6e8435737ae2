"""Write the target tables of ONNX Runtime from the installed runtime's kernel registries.

    python scripts/ort_targets.py [FOLDER]

For ort-cuda.json as well, run it with onnxruntime-gpu on a machine that has a GPU.
"""

import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import onnx
import onnxruntime
from ort_server import Registry, Runtime, registry
from probes import DTYPES, REDUCTIONS, checked, refused_values, runs_on
from target_table import FOLDER, ON_NVIDIA, Kernels, write_table

OPEN_ENDED = 2**31 - 1
PROVIDERS: dict[str, dict[str, Any]] = {
    "CPUExecutionProvider": {
        "name": "ort-cpu",
        "weights_only": True,
        "widens": ["float16"],
        "note": "ort-cpu computes in float32: float weights halve on disk, but it is no faster or smaller in memory.",
    },
    "CUDAExecutionProvider": {
        "name": "ort-cuda",
        "computes_in": ON_NVIDIA,
        "fallback": "ort-cpu",
        "compute_capability": {"bfloat16": 8.0},
        "narrows_quantized": ["weights"],
        # Read, not run: ScatterElements picks its arithmetic by the size of an element, and so takes bfloat16's bits
        # for float16's. ScatterND has no such case.
        "refuses": [
            {
                "what": f"bfloat16 {op} with this reduction",
                "op": [op],
                "types": ["bfloat16"],
                "attribute": "reduction",
                "values": ["add", "max", "min", "mul"],
            }
            for op in ("ScatterElements", "ScatterND")
        ],
        "float32": {
            "computed_in": "tf32",
            "setting": "use_tf32",
            "default": "1",
            "off": "0",
            "how": "the CUDA provider's option use_tf32=0",
        },
        "arithmetic": [
            {
                "op": ["HardSigmoid", "HardSwish", "Elu", "Selu"],
                "types": ["bfloat16", "float16"],
                "throughout": True,
                "evidence": "read",
                "source": "activations_impl.cu in ONNX Runtime",
            }
        ],
    },
}


def registered(registry: Registry) -> Kernels:
    kernels: Kernels = {}
    for kind, (first, last), constraints in registry:
        types = {
            parameter: [name for name in ("float", "bfloat16", "float16") if f"tensor({name})" in allowed]
            for parameter, allowed in sorted(constraints.items())
        }
        # A kernel with no last version serves only the schema that it was written for.
        entry = {"opsets": [first, first if last == OPEN_ENDED else last], "types": types}
        entries = kernels.setdefault(kind, [])
        if entry not in entries:
            entries.append(entry)
    return kernels


def add_functions(kernels: Kernels) -> None:
    """The runtime inlines an op that has no kernel but a definition; in float32 that runs."""
    schemas: Sequence[Any] = onnx.defs.get_all_schemas_with_history()
    for schema in schemas:
        since = schema.since_version
        defined = schema.has_function or schema.has_context_dependent_function
        entries = kernels.get(schema.name, [])
        if defined and not schema.domain and not any(e["opsets"][0] <= since <= e["opsets"][1] for e in entries):
            kernels[schema.name] = [*entries, {"opsets": [since, since]}]


def newest_opset() -> int:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    for opset in range(onnx.defs.onnx_opset_version(), 7, -1):
        text = f'<ir_version: 10, opset_import: ["": {opset}]> g (float[1] x) => (float[1] y) {{ y = Neg (x) }}'
        try:
            onnxruntime.InferenceSession(onnx.parser.parse_model(text).SerializeToString(), options)
        except onnxruntime.capi.onnxruntime_pybind11_state.Fail:
            continue
        return opset
    raise SystemExit("the runtime loads no opset")


def main(folder: Path) -> None:
    for provider, fields in PROVIDERS.items():
        if kernels := registered(registry(provider)):
            if "fallback" not in fields:
                add_functions(kernels)
                probes, runs = [*map(checked, REDUCTIONS)], runs_on(Runtime(on_cpu=True))
                fields["refuses"] = [each for dtype in DTYPES for each in refused_values(probes, dtype, runs)]
            source = f"the {provider} kernel registry of ONNX Runtime {onnxruntime.__version__}"
            write_table(folder, {**fields, "source": source, "max_opset": newest_opset()}, kernels)


if __name__ == "__main__":
    main(Path(sys.argv[1]) if len(sys.argv) > 1 else FOLDER)
