"""Write OpenVINO's target table by compiling one-node models with the installed version.

    python scripts/openvino_target.py [FOLDER]

OpenVINO has no kernel registry to read. An op is listed if one of ONNX's test cases for it compiles, and in bfloat16
if every such case still does once it is converted.
"""

import sys
import warnings
from collections import defaultdict
from pathlib import Path

import onnx
from onnx.backend.test.case.node import collect_testcases
from target_table import FOLDER, Kernels, write_table

import bf16conv
from bf16conv.execute.native import openvino

CASES_PER_OP = 4
FOREIGN = (  # ONNX has no test cases for these
    "y = com.microsoft.Attention <num_heads = 2> (x, w, b)",
    "y = com.microsoft.BiasGelu (x, g)",
    "y, m = com.microsoft.EmbedLayerNormalization (ids, ids, w, w, w, b, b)",
    "y = com.microsoft.FastGelu (x)",
    "y = com.microsoft.FusedMatMul (x, w)",
    "y = com.microsoft.Gelu (x)",
    "y = com.microsoft.MultiHeadAttention <num_heads = 2> (x, x, x)",
    "y = com.microsoft.QuickGelu (x)",
    "y = com.microsoft.SkipLayerNormalization <epsilon = 1e-5> (x, x, g, g)",
    "y = com.microsoft.SkipSimplifiedLayerNormalization <epsilon = 1e-5> (x, x, g)",
    "y = SimplifiedLayerNormalization <epsilon = 1e-5> (x, g)",
)


def one_node_models() -> dict[str, list[onnx.ModelProto]]:
    with warnings.catch_warnings(action="ignore"):
        models = [case.model for case in collect_testcases() if case.model and len(case.model.graph.node) == 1]
    header = '<ir_version: 8, opset_import: ["": 17, "com.microsoft": 1]>'
    inputs = "float[1, 4, 8] x, float[8, 24] w, float[24] b, float[8] g, int32[1, 4] ids"
    models += [onnx.parser.parse_model(f"{header} probe ({inputs}) => (float[?, ?, ?] y) {{ {n} }}") for n in FOREIGN]
    by_kind = defaultdict(list)
    for model in models:
        node = model.graph.node[0]
        by_kind[f"{node.domain}::{node.op_type}".removeprefix("::")].append(model)
    return by_kind


def compiles(model: onnx.ModelProto) -> bool:
    core = openvino().Core()
    try:
        core.compile_model(core.read_model(model.SerializeToString()), "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    except Exception:  # its exceptions share no base class
        return False
    return True


def main(folder: Path) -> None:
    kernels: Kernels = {}
    for kind, models in one_node_models().items():
        models.sort(key=lambda model: all(i.type.tensor_type.elem_type != onnx.TensorProto.FLOAT for i in model.graph.input))
        if working := [model for model in models[:CASES_PER_OP] if compiles(model)]:
            converted = (bf16conv.convert(model, force_bf16="*").model for model in working)
            kernels[kind] = [{"types": {"*": ["float", "bfloat16"] if all(map(compiles, converted)) else ["float"]}}]
    source = f"one-node models compiled for the CPU by OpenVINO {openvino().__version__.partition('-')[0]}"
    write_table(folder, {"name": "openvino", "source": source, "max_opset": 28}, kernels)


if __name__ == "__main__":
    main(Path(sys.argv[1]) if len(sys.argv) > 1 else FOLDER)
