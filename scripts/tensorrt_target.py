"""Write TensorRT's target table by building one-node models with TensorRT-RTX. It needs no GPU.

    pip install --no-deps tensorrt-rtx-cu13-libs tensorrt-rtx-cu13-bindings
    python scripts/tensorrt_target.py [FOLDER]

An op is listed in float32 if one of its probes builds. It is listed in a 16-bit type if all of those still build once
they are converted: bfloat16 for compute capability 8.9, and float16 for 7.5 as well.
"""

import math
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import onnx
import tensorrt_rtx_bindings as trt
from probes import backend_models, by_kind, checked, forced, from_text, in_isolation
from target_table import FOLDER, ON_NVIDIA, Kernels, write_table

from bf16conv.backends.runtime import Sample
from bf16conv.backends.tensorrt import build_tensorrt
from bf16conv.backends.worker import Unavailable

MAX_OPSET = 24
CAPABILITIES = {"bfloat16": ["SM89"], "float16": ["SM75", "SM89"]}
# TensorRT has these, and TensorRT-RTX does not build them with no GPU. Its manual lists them in float32.
UNTRIED = (
    "BitwiseAnd",
    "BitwiseNot",
    "BitwiseOr",
    "BitwiseXor",
    "DeformConv",
    "NonMaxSuppression",
    "NonZero",
    "RoiAlign",
)
# The first has only 16-bit kernels, and the others need a plugin that TensorRT-RTX lacks.
NO_FLOAT32 = ("Attention", "CausalConvWithState", "LinearAttention")
TRIED_PER_OP, KEPT_PER_OP = 12, 4
_BODY = "b (int64 i, bool c, float[1, 4, 8] s) => (bool d, float[1, 4, 8] t) { d = Identity (c)  t = Neg (s) }"
_BRANCH = "b{0} () => (float[1, 4, 8] r{0}) {{ r{0} = {1} (x) }}"
_PLAIN = {getattr(onnx.TensorProto, name) for name in ("FLOAT", "BOOL", "INT8", "UINT8", "INT32", "INT64")}
_ATTENTION = "(float[1, 2, 64, 64] q, float[1, 2, 64, 64] k) => (float[] y) { y = Attention (q, k, k) }"
_EQUAL = "(float[4, 8] x, float[4, 8] z) => (bool[4, 8] y) { y = Equal (x, z) }"
_THREE = "n = Constant <value = int64 {3}> ()"
_SCALE = "s = Constant <value_float = 0.1> ()  z = Constant <value = int8 {0}> ()"
MORE = (  # where ONNX has no test case that TensorRT takes
    f"y = If (flag) <then_branch = {_BRANCH.format(1, 'Neg')}, else_branch = {_BRANCH.format(2, 'Abs')}>",
    f"{_THREE}  go = Constant <value = bool {{1}}> ()  y = Loop (n, go, x) <body = {_BODY}>",
    "y = Scan (x) <num_scan_inputs = 1, body = b (float[4, 8] s) => (float[4, 8] t) { t = Neg (s) }>",
    "y = GlobalLpPool (image)",
    'y = Einsum <equation = "bij,bkj->bik"> (x, x)',
    "y = CastLike (x, image)",
    "y = Trilu (x)",
    "axis = Constant <value = int64 {1}> ()  y = CumSum (x, axis)",
    "g = Constant <value_floats = [1.0, 2.0, 1.0, 2.0, 1.0, 2.0, 1.0, 2.0]> ()  y = LayerNormalization (x, g, g)",
    "y = RandomNormal <shape = [1, 4, 8]> ()",
    "y = RandomUniform <shape = [1, 4, 8]> ()",
    "y = RandomNormalLike (x)",
    "y = RandomUniformLike (x)",
    "y = ImageScaler <bias = [1.0, 2.0], scale = 2.0> (image)",
    "y = ParametricSoftplus <alpha = 1.0, beta = 1.0> (x)",
    "y = ScaledTanh <alpha = 1.0, beta = 1.0> (x)",
    f"{_SCALE} q = QuantizeLinear (x, s, z)  y = DequantizeLinear (q, s, z)",
)
_GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
_PLACES = "(float[4, 8] x, int64[4, {}] at) => (float[] y)"
_REDUCTIONS = {"attribute": "reduction", "values": ["add", "mul", "max", "min"]}
PLUGINS = [
    "*_TRT",
    "[Tt][Rr][Tt]*::*",
    "tensorrt*::*",
    "mmdeploy::*",
]  # as NVIDIA's and OpenMMLab's exporters name them
_PAIR = "q = QuantizeLinear (x, step, zero)  d = DequantizeLinear (q, step, zero)"
QUANTIZED = {
    "weights": "v = DequantizeLinear <axis = 0, block_size = 32> (nibbles, blocks)  y = MatMul (x, v)",
    "activations": f"{_PAIR}  v = DequantizeLinear (bytes, step, zero)  y = MatMul (d, v)",
}
_REDUCE_OPS = sorted({schema.name for schema in onnx.defs.get_all_schemas() if schema.name.startswith("Reduce")})
# Uses of listed ops that fail in any type, each with a model that shows it. Those that build are left out.
# Full TensorRT has a plugin for the one that is marked so: plugin/scatterElementsPlugin in its sources.
SUSPECTS: list[tuple[dict[str, Any], str]] = [
    *(
        (
            {"what": f"{name} tensors", "types": [name]},
            f"({name}[4] x) => ({name}[4] y) {{ y = Identity (x) }}",
        )
        for name in ("int16", "uint16", "uint32", "uint64", "string")
    ),
    (
        {"what": "ScatterElements with a reduction", "op": ["ScatterElements"], **_REDUCTIONS, "plugin": True},
        _PLACES.format(8) + ' { y = ScatterElements <reduction = "add"> (x, at, x) }',
    ),
    (
        {"what": "ScatterND with a reduction", "op": ["ScatterND"], **_REDUCTIONS},
        _PLACES.format(1) + ' { y = ScatterND <reduction = "add"> (x, at, x) }',
    ),
    *(
        (
            {"what": f"{op} whose axes depend on the data", "op": [op], "computed_input": 1},
            f"(float[1, 8] x, int64[1] axes) => (float[] y) {{ y = {op} (x, axes) }}",
        )
        for op in ("Squeeze", "Unsqueeze")
    ),
    (
        {"what": "reduction whose axes are computed", "op": _REDUCE_OPS, "unstored_input": 1},
        "(float[1, 8] x) => (float[] y) { one = Constant <value_ints = [1]> ()  axes = Reshape (one, one) "
        "y = ReduceSum (x, axes) }",
    ),
    *(
        (
            {"what": f"16-bit {op} with sequence lengths", "op": [op], "types": [*CAPABILITIES], "input": 4},
            f"(float16[3, 1, 4] x, float16[1, {4 * gates}, 4] w, int32[1] lengths) => (float16[] y) "
            f'{{ y = {op} <hidden_size = 4> (x, w, w, "", lengths) }}',
        )
        for op, gates in _GATES.items()
    ),
    (
        {"what": "LayerNormalization that gives its statistics", "op": ["LayerNormalization"], "output": 1},
        "(float[4, 8] x, float[8] g) => (float[] y, float[] mean) { y, mean = LayerNormalization (x, g, g) }",
    ),
]


def probe(node: str) -> onnx.ModelProto:
    model = from_text(f"(float[1, 4, 8] x, float[1, 2, 4, 4] image, bool flag) => (float[] y) {{ {node} }}", 17)
    for unused in [info for info in model.graph.input if info.name not in node]:
        model.graph.input.remove(unused)
    return model


def refusal(model: onnx.ModelProto, capability: str = "SM89") -> str:
    shapes = {info.name: [dim.dim_value for dim in info.type.tensor_type.shape.dim] for info in model.graph.input}
    samples = {name: Sample(shape=shape, values=[1] * min(math.prod(shape), 8)) for name, shape in shapes.items()}
    with TemporaryDirectory() as folder:
        onnx.save(model, path := Path(folder, "probe.onnx"))
        try:
            build_tensorrt(str(path), samples, capability)
        except (RuntimeError, Unavailable) as error:
            return str(error) or "it takes no plain tensors"
    return ""


def support(kind: str, models: list[onnx.ModelProto]) -> tuple[list[str], bool]:
    """The types that it takes, and whether its floating inputs must all have one."""
    working: list[onnx.ModelProto] = []
    for model in models[:: -(-len(models) // TRIED_PER_OP)]:
        if len(working) < KEPT_PER_OP and not (why := refusal(model)):
            working.append(model)
    wide = ["float"] if working else []
    if not working:
        if kind not in {*UNTRIED, *NO_FLOAT32}:
            raise SystemExit(f"no probe of {kind} builds in float32: {why}")
        working = models[:1]

    def builds(dtype: str, one_type: list[str]) -> bool:
        results = [forced(model, dtype, MAX_OPSET, one_type) for model in working]
        narrow = [r.model for r in results if any(d.precision == dtype and d.op == kind for d in r.plan.nodes.values())]
        return bool(narrow) and not any(refusal(model, gpu) for model in narrow for gpu in CAPABILITIES[dtype])

    mixed = [dtype for dtype in CAPABILITIES if builds(dtype, [])]
    alike = mixed if len(mixed) == len(CAPABILITIES) else [dtype for dtype in CAPABILITIES if builds(dtype, [kind])]
    return ([*wide, *alike], True) if len(alike) > len(mixed) else ([*wide, *mixed], False)


def narrows(text: str) -> bool:
    """Whether it builds from 16-bit scales."""
    model = checked(text, 21)
    return not any(refusal(forced(model, dtype, MAX_OPSET, []).model) for dtype in CAPABILITIES)


def is_refused(text: str) -> bool:
    return bool(refusal(from_text(text, 17)))


def main(folder: Path) -> None:
    logger = trt.Logger(trt.Logger.INTERNAL_ERROR)
    parser = trt.OnnxParser(trt.Builder(logger).create_network(), logger)
    models = [
        from_text(_ATTENTION, 23),
        from_text(_EQUAL, 17),
        *map(probe, MORE),
        *backend_models(weights_too=True),
        *backend_models(),
    ]
    models = [m for m in models if not (m.graph.node[0].op_type in _GATES and any(m.graph.node[0].input[4:5]))]
    probes = by_kind(m for m in models if all(i.type.tensor_type.elem_type in _PLAIN for i in m.graph.input))
    probes["QuantizeLinear"] = probes["DequantizeLinear"] = [probe(MORE[-1])]  # it takes them only as a pair
    found = {
        kind: in_isolation(support, kind, models) or ([], False)
        for kind, models in probes.items()
        if parser.supports_operator(kind)
    }
    kernels: Kernels = {kind: [{"types": {"*": types}}] for kind, (types, _) in found.items() if types}
    kernels |= {kind: [{"types": {"*": ["float"]}}] for kind in UNTRIED if kind not in kernels}
    header = {
        "name": "tensorrt",
        "computes_in": ON_NVIDIA,
        "source": f"one-node models built by TensorRT-RTX {trt.__version__}",
        "max_opset": MAX_OPSET,
        "plugins": PLUGINS,
        "narrows_quantized": [form for form, text in QUANTIZED.items() if in_isolation(narrows, text)],
        "one_type": [kind for kind, (_, needs_one) in found.items() if needs_one],
        "compute_capability": {"bfloat16": 8.0},
        "float32": {
            "computed_in": "tf32",
            "setting": "tf32",
            "default": "1",
            "off": "0",
            "how": "trtexec --noTF32, or with BuilderFlag.TF32 cleared",
        },
        "arithmetic": [
            {
                "op": ["MatMul", "Gemm"],
                "types": ["float16"],
                "accumulator": "float16",
                "partial_sums": 16,
                "evidence": "read",
                "source": "Torch-TensorRT's use_fp32_acc, without which the builder may choose it; "
                "a tensor core adds 16 terms a step",
            }
        ],
        "refuses": [entry for entry, text in SUSPECTS if in_isolation(is_refused, text) is not False],
    }
    write_table(folder, header, kernels)


if __name__ == "__main__":
    main(Path(sys.argv[1]) if len(sys.argv) > 1 else FOLDER)
