"""Write OpenVINO's target table by compiling one-node models with the installed version.

    python scripts/openvino_target.py [FOLDER]

OpenVINO has no kernel registry to read. An op is listed unless OpenVINO says that it has no rule for it. It is listed
in bfloat16 if its test cases that compile in float32 still do once they are converted.
"""

import json
import multiprocessing
import re
import resource
import sys
import warnings
from collections import defaultdict
from concurrent.futures.process import BrokenProcessPool, ProcessPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Literal

import onnx
from onnx import TensorProto, helper, numpy_helper
from onnx.backend.test.case.node import collect_testcases
from target_table import FOLDER, Kernels, write_table

import bf16conv
from bf16conv.execute.native import openvino

Support = Literal["none", "float", "bfloat16", "one type"]
MAX_OPSET = 28
PROBE_MEMORY = 3 << 30
CASES_PER_OP = 4
FOREIGN = (  # ONNX has no test cases for these
    "y = com.microsoft.Attention <num_heads = 2> (x, w, b)",
    "y = com.microsoft.BiasGelu (x, g)",
    "y, m = com.microsoft.EmbedLayerNormalization <epsilon = 1e-5> (ids, ids, w, w, w, b, b)",
    "y = com.microsoft.FastGelu (x)",
    "y = com.microsoft.FusedMatMul (x, w)",
    "y = com.microsoft.Gelu (x)",
    "y = com.microsoft.GroupQueryAttention (x)",
    "y = com.microsoft.MultiHeadAttention <num_heads = 2> (x, x, x)",
    "y = com.microsoft.QuickGelu (x)",
    "y = com.microsoft.RotaryEmbedding (x)",
    "y = com.microsoft.SkipLayerNormalization <epsilon = 1e-5> (x, x, g, g)",
    "y = com.microsoft.SkipSimplifiedLayerNormalization <epsilon = 1e-5> (x, x, g)",
    "y = SimplifiedLayerNormalization <epsilon = 1e-5> (x, g)",
)


def probe(node: str, opset: int) -> onnx.ModelProto:
    header = f'<ir_version: 10, opset_import: ["": {opset}, "com.microsoft": 1]>'
    inputs = "float[1, 4, 8] x, float[8, 24] w, float[24] b, float[8] g, int32[1, 4] ids"
    return onnx.parser.parse_model(f"{header} probe ({inputs}) => (float[?, ?, ?] y) {{ {node} }}")


def backend_models() -> list[onnx.ModelProto]:
    """Those of one node, with axes and shapes as constants, as exporters write them."""
    with warnings.catch_warnings(action="ignore"):
        cases = collect_testcases()
    models = []
    for case in cases:
        if case.model and case.data_sets and len(case.model.graph.node) == 1:
            graph = case.model.graph
            for info, array in list(zip(graph.input, case.data_sets[0][0], strict=True))[1:]:
                if info.type.tensor_type.elem_type == TensorProto.INT64:
                    graph.initializer.append(numpy_helper.from_array(array, info.name))
                    graph.input.remove(info)
            models.append(case.model)
    return models


def one_node_models() -> dict[str, list[onnx.ModelProto]]:
    """By op, those that read float32 first."""
    by_kind = defaultdict(list)
    for model in (*backend_models(), *(probe(node, 17) for node in FOREIGN)):
        node = model.graph.node[0]
        by_kind[f"{node.domain}::{node.op_type}".removeprefix("::")].append(model)
    for schema in onnx.defs.get_all_schemas():
        if not schema.domain and schema.name not in by_kind:
            by_kind[schema.name] = [probe("y = Identity (x)", schema.since_version)]
            by_kind[schema.name][0].graph.node[0].CopyFrom(
                helper.make_node(schema.name, ["x"] * schema.min_input, ["y"])
            )
    for models in by_kind.values():
        models.sort(key=lambda m: all(i.type.tensor_type.elem_type != TensorProto.FLOAT for i in m.graph.input))
        del models[CASES_PER_OP:]
    return by_kind


def refusal(model: onnx.ModelProto) -> str:
    core = openvino().Core()
    try:
        core.compile_model(core.read_model(model.SerializeToString()), "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    except Exception as error:  # its exceptions share no base class
        return str(error)
    return ""


def compile_in_bf16(models: list[onnx.ModelProto], one_type: list[str]) -> bool:
    with TemporaryDirectory() as folder:
        table = {"version": 1, "name": "probe", "source": "", "max_opset": MAX_OPSET, "one_type": one_type}
        (target := Path(folder, "probe.json")).write_text(json.dumps(table))
        return not any(refusal(bf16conv.convert(model, force_bf16="*", target=target).model) for model in models)


def support(kind: str, models: list[onnx.ModelProto]) -> Support:
    resource.setrlimit(resource.RLIMIT_DATA, (PROBE_MEMORY, PROBE_MEMORY))
    refusals = [refusal(model) for model in models]
    if re.search(rf"No conversion rule found for operations: .*\b{kind.rpartition(':')[2]}\b", refusals[0]):
        return "none"
    working = [model for model, refused in zip(models, refusals, strict=True) if not refused]
    # MaxPool fails with its second output, but a hazard keeps that form in float32.
    working = [model for model in working if len(model.graph.output) == 1] or working
    if working and compile_in_bf16(working, []):
        return "bfloat16"
    return "one type" if working and compile_in_bf16(working, [kind]) else "float"


def support_in_isolation(kind: str, models: list[onnx.ModelProto]) -> Support:
    """Some probes crash OpenVINO or make it exhaust the memory. It has a rule for such an op, but no more is known."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        try:
            return pool.submit(support, kind, models).result()
        except (BrokenProcessPool, MemoryError):
            print(f"{kind}: the probe crashed", file=sys.stderr)
            return "float"


def main(folder: Path) -> None:
    found = {kind: support_in_isolation(kind, models) for kind, models in one_node_models().items()}
    kernels: Kernels = {
        kind: [{"types": {"*": ["float"] if level == "float" else ["float", "bfloat16"]}}]
        for kind, level in found.items()
        if level != "none"
    }
    one_type = [kind for kind, level in found.items() if level == "one type"]
    source = f"one-node models compiled for the CPU by OpenVINO {openvino().__version__.partition('-')[0]}"
    write_table(folder, {"name": "openvino", "source": source, "max_opset": MAX_OPSET, "one_type": one_type}, kernels)


if __name__ == "__main__":
    main(Path(sys.argv[1]) if len(sys.argv) > 1 else FOLDER)
