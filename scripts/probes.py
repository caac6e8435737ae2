"""Small models that try one op on a runtime, and their conversions."""

import copy
import json
import multiprocessing
import sys
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable
from concurrent.futures.process import BrokenProcessPool, ProcessPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, TypeVar

import numpy as np
import onnx
from onnx import TensorProto, numpy_helper
from onnx.backend.test.case.node import collect_testcases

import bf16conv

DTYPES = ("bfloat16", "float16")
Found = TypeVar("Found")
_SETTINGS = {TensorProto.INT64}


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
    inputs = "float[1, 4, 8] x, float[8, 24] w, float[24] b, float[8] g, int32[1, 4] ids"
    return from_text(f"({inputs}) => (float[?, ?, ?] y) {{ {node} }}", opset)


def from_text(text: str, opset: int) -> onnx.ModelProto:
    return onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": {opset}, "com.microsoft": 1]> probe {text}')


def backend_models(*, weights_too: bool = False) -> list[onnx.ModelProto]:
    """ONNX's test cases of one node. As in exports, axes and shapes are constants, or all inputs but the first."""
    with warnings.catch_warnings(action="ignore"):
        cases = collect_testcases()
    models = []
    for case in cases:
        if case.model and case.data_sets and len(case.model.graph.node) == 1:
            graph = (model := copy.deepcopy(case.model)).graph
            for info, array in list(zip(graph.input, case.data_sets[0][0], strict=True))[1:]:
                is_plain = isinstance(array, np.ndarray | np.generic) and array.dtype.kind in "fiub"
                if is_plain and (weights_too or info.type.tensor_type.elem_type in _SETTINGS):
                    graph.initializer.append(numpy_helper.from_array(np.asarray(array), info.name))
                    graph.input.remove(info)
            models.append(model)
    return models


def by_kind(models: Iterable[onnx.ModelProto]) -> dict[str, list[onnx.ModelProto]]:
    """By the op of the last node, those that read float32 first."""
    found = defaultdict(list)
    for model in models:
        node = model.graph.node[-1]
        found[f"{node.domain}::{node.op_type}".removeprefix("::")].append(model)
    for listed in found.values():
        listed.sort(key=lambda m: all(i.type.tensor_type.elem_type != TensorProto.FLOAT for i in m.graph.input))
    return found


def forced(
    model: onnx.ModelProto, dtype: str, max_opset: int, one_type: list[str], *, narrow_io: bool = False
) -> bf16conv.Conversion:
    """With every node in that type that the schemas allow."""
    with TemporaryDirectory() as folder:
        table = {"version": 1, "name": "probe", "source": "", "max_opset": max_opset, "one_type": one_type}
        (target := Path(folder, "probe.json")).write_text(json.dumps(table))
        return bf16conv.convert(
            model, dtype=dtype, force_narrow="*", target=target, no_fold=True, narrow_all_io=narrow_io, no_verify=True
        )


def in_isolation(probe: Callable[..., Found], kind: str, *arguments: Any) -> Found | None:
    """Some probes crash the runtime, or make it exhaust the memory. Those give None."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        try:
            return pool.submit(probe, kind, *arguments).result()
        except (BrokenProcessPool, MemoryError):
            print(f"{kind}: the probe crashed", file=sys.stderr)
            return None
