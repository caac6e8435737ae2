"""Small models that try one op on a runtime, and their conversions."""

import copy
import json
import multiprocessing
import re
import signal
import sys
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable
from concurrent.futures.process import BrokenProcessPool, ProcessPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, TypeVar

import ml_dtypes
import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper
from onnx.backend.test.case.node import collect_testcases

import bf16conv

DTYPES = ("bfloat16", "float16")
Found = TypeVar("Found")
_PATIENCE = 120  # seconds
_SETTINGS = {TensorProto.INT64}


_normal = np.random.default_rng(0).standard_normal
_INPUTS = {"x": "float[1, 4, 32]", "rows": "float[4, 32]", "image": "float[1, 4, 4, 32]", "ids": "int32[1, 4]"}
_INPUTS |= {"heads": "float[1, 4, 2]", "past": "float[1, 2, 0, 16]"}
_SHAPES = {"w": (32, 32), "qkv": (32, 96), "b": (96,), "g": (32,), "two": (2,), "half": (16,), "cos": (8, 8)}
_SHAPES |= {"filters": (4, 4, 1, 1), "last": (32, 1, 1, 32), "taps": (4, 1, 3), "gate": (1, 4, 1), "blocks": (1, 32)}
_SHAPES |= {"router": (4, 2), "experts": (2, 32, 32), "by_expert": (2, 32), "column": (32, 1)}
_STORED: dict[str, Any] = {name: np.abs(_normal(shape, np.float32)) / 8 for name, shape in _SHAPES.items()} | {
    "packed": np.full((32, 1, 16), 0x97, np.uint8),
    "flat": np.full(512, 0x97, np.uint8),
    "packed_experts": np.full((2, 32, 16), 0x97, np.uint8),
    "nibbles": np.ones((32, 32), ml_dtypes.int4),
    "bytes": np.ones((32, 32), np.int8),
    "step": np.float32(0.05),
    "zero": np.int8(0),
    "end": np.array([3], np.int32),
    "total": np.int32(4),
    "positions": np.array([[0, 1, 2, 3]], np.int64),
    "three_axes": np.array([[[0, 1, 2, 3]]] * 3, np.int64),
    "at": np.array([[0], [1], [1], [3]], np.int64),
    "each_at": np.zeros((4, 32), np.int64),
    "first": np.int64(0),
    "box": np.array([[0, 0, 0, 2, 2]], np.float32),
}
# ONNX has no test cases for these.
FOREIGN = (
    "y = com.microsoft.Attention <num_heads = 2> (x, qkv, b)",
    "y = com.microsoft.BiasAdd (x, g, x)",
    "y = com.microsoft.BiasGelu (x, g)",
    "y = com.microsoft.BiasSplitGelu (x, g)",
    "y, s = com.microsoft.CausalConvWithState (x, taps)",
    "y = com.microsoft.DequantizeLinear (bytes, step, zero)",
    "y, m = com.microsoft.EmbedLayerNormalization <epsilon = 1e-5> (ids, ids, w, w, w, g, g)",
    "y = com.microsoft.FastGelu (x)",
    'y = com.microsoft.FusedConv <activation = "Relu"> (image, filters)',
    'y = com.microsoft.FusedGemm <activation = "Relu"> (rows, w, g)',
    "y = com.microsoft.FusedMatMul (x, w)",
    "y = com.microsoft.GatedAdd (x, x, gate)",
    "y = com.microsoft.GatedRMSNorm (x, half, x)",
    "y = com.microsoft.GatherBlockQuantized <block_size = 32> (nibbles, ids, column)",
    "y = com.microsoft.Gelu (x)",
    "y = com.microsoft.GemmFastGelu (x, w, g)",
    "y = com.microsoft.GroupNorm <groups = 2, activation = 1> (image, g, g)",
    "y, k, v = com.microsoft.GroupQueryAttention <num_heads = 2, kv_num_heads = 2> (x, x, x, past, past, end, total)",
    "y, s = com.microsoft.LinearAttention <q_num_heads = 2, kv_num_heads = 2> (x, x, x, , heads, heads)",
    "y = com.microsoft.LinearAttentionGate (heads, two, two)",
    "y = com.microsoft.MatMulBnb4 <K = 32, N = 32, block_size = 32, quant_type = 1> (x, flat, g)",
    "y = com.microsoft.MatMulNBits <K = 32, N = 32, bits = 4, block_size = 32> (x, packed, g)",
    "y = com.microsoft.MoE <k = 1> (rows, router, experts, , experts)",
    "y = com.microsoft.MRotaryEmbedding <num_heads = 2, mrope_section = [4, 2, 2]> (x, three_axes, cos, cos)",
    "y = com.microsoft.MultiHeadAttention <num_heads = 2> (x, x, x)",
    "y = com.microsoft.NhwcConv (image, last)",
    "y = com.microsoft.QMoE <k = 1> (rows, router, packed_experts, by_expert, , packed_experts, by_expert)",
    "y = com.microsoft.QuickGelu (x)",
    "y = com.microsoft.RotaryEmbedding <interleaved = 0> (x, positions, cos, cos)",
    "y = com.microsoft.SkipGroupNorm <groups = 2, activation = 1> (image, g, g, image)",
    "y = com.microsoft.SkipLayerNormalization <epsilon = 1e-5> (x, x, g, g)",
    "y = com.microsoft.SkipSimplifiedLayerNormalization <epsilon = 1e-5> (x, x, g)",
    "y = com.microsoft.TransposeMatMul (x, w)",
    "y = SimplifiedLayerNormalization <epsilon = 1e-5> (x, g)",
)
UNTESTED = (
    "y = MaxRoiPool <pooled_shape = [1, 1]> (image, box)",
    "i = Multinomial (rows)",
    *(f"y = Random{name} <shape = [4]> ()" for name in ("Normal", "Uniform")),
    *(f"y = Random{name}Like (x)" for name in ("Normal", "Uniform")),
    "s = SequenceConstruct (x, x)  y = SequenceAt (s, first)",
    "s = SequenceConstruct (x, x)  y = ConcatFromSequence <axis = 0> (s)",
    "s = SequenceConstruct (x, x)  t = SequenceErase (s)  y = SequenceAt (t, first)",
    "e = SequenceEmpty ()  s = SequenceInsert (e, x)  y = SequenceAt (s, first)",
    "s = SequenceConstruct (x, x)  n = SequenceLength (s)  y = Cast <to = 1> (n)",
    "o = Optional (x)  y = OptionalGetElement (o)",
)
REDUCTIONS = tuple(
    f'y = {op} <reduction = "{name}"> (rows, {places}, rows)'
    for op, places in (("ScatterND", "at"), ("ScatterElements", "each_at"))
    for name in ("none", "add", "mul", "max", "min")
)


def checked(nodes: str, opset: int = 21) -> onnx.ModelProto:
    """Builds a probe from the names above. It must run in float32, or it would make a runtime seem to lack its op."""
    names = set(re.findall(r"\w+", re.sub("<.*?>", "", nodes)))
    inputs = ", ".join(f"{kind} {name}" for name, kind in _INPUTS.items() if name in names)
    model = from_text(f"({inputs}) => ({'float[] y' if 'y' in names else 'int32[] i'}) {{ {nodes} }}", opset)
    model.graph.initializer.extend(numpy_helper.from_array(x, name) for name, x in _STORED.items() if name in names)
    try:
        (result,) = bf16conv.run(model, ones(model)).values()
    except bf16conv.Error as error:
        raise SystemExit(f"the probe `{nodes}` is not valid in float32: {error}") from error
    model.graph.output[0].type.tensor_type.shape.dim.extend([onnx.TensorShapeProto.Dimension()] * result.ndim)
    return model


def ones(model: onnx.ModelProto) -> dict[str, Any]:
    types = {info.name: info.type.tensor_type for info in model.graph.input}
    return {
        name: np.ones([dim.dim_value for dim in kind.shape.dim], helper.tensor_dtype_to_np_dtype(kind.elem_type))
        for name, kind in types.items()
    }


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
        table["narrows_quantized"] = ["weights", "activations"]
        (target := Path(folder, "probe.json")).write_text(json.dumps(table))
        return bf16conv.convert(
            model, dtype=dtype, force_narrow="*", target=target, no_fold=True, narrow_all_io=narrow_io, no_verify=True
        )


def in_isolation(probe: Callable[..., Found], kind: str, *arguments: Any) -> Found | None:
    """Some probes crash the runtime, hang, or exhaust the memory. Those give None."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork"), signal.alarm, (_PATIENCE,)) as pool:
        try:
            return pool.submit(probe, kind, *arguments).result()
        except (BrokenProcessPool, MemoryError):
            print(f"{kind}: the probe crashed", file=sys.stderr)
            return None


def runs_on(runtime: Callable[..., Any]) -> Callable[[onnx.ModelProto], bool]:
    return lambda model: runtime("run", model.SerializeToString(), ones(model)) is not None


def refused_values(models: Iterable[onnx.ModelProto], dtype: str, runs: Callable[[onnx.ModelProto], bool]) -> list[Any]:
    """Finds the values of attributes with which an op runs in float32 but not in a type that it otherwise takes."""
    refusals = []
    for kind, cases in by_kind(m for m in models if _reads_floats(m)).items():
        by_value = defaultdict(list)
        for case in cases:
            for attribute in case.graph.node[0].attribute:
                if attribute.type == attribute.STRING and attribute.name != "equation":
                    by_value[attribute.name, attribute.s.decode()].append(case)
        outcomes = {key: _runs_narrow(listed, dtype, runs) for key, listed in sorted(by_value.items())}
        failing = [key for key, outcome in outcomes.items() if outcome is False]
        for name in dict.fromkeys(name for name, _ in failing) if failing and _runs_narrow(cases, dtype, runs) else ():
            values = [value for other, value in failing if other == name]
            what = f"{dtype} {kind} with this {name}"
            refusals.append({"what": what, "op": [kind], "types": [dtype], "attribute": name, "values": values})
    return refusals


def _reads_floats(model: onnx.ModelProto) -> bool:
    types = {info.type.tensor_type.elem_type for info in model.graph.input}
    return types == {TensorProto.FLOAT}


def _runs_narrow(cases: list[onnx.ModelProto], dtype: str, runs: Callable[[onnx.ModelProto], bool]) -> bool | None:
    """Whether any of them does. None if none runs in float32 and can be converted."""
    outcome = None
    for case in filter(runs, cases):
        # A Cast on both sides would make the CPU provider compute in float32, but NumPy cannot hand it bfloat16.
        result = forced(case, dtype, case.opset_import[0].version, [], narrow_io=dtype == "float16")
        if any(node.precision == dtype for node in result.plan.nodes.values()) and (outcome := runs(result.model)):
            break
    return outcome
