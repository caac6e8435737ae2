"""Measures how a runtime computes each op in float16, for the `arithmetic` of its target table."""

import math
from collections import defaultdict
from typing import Any

import numpy as np
from onnx import numpy_helper
from ort_server import Remote
from probes import from_text

import bf16conv

ONE_ROUNDING = 2.1e-4  # the root mean square of float16's relative rounding error
TERMS = 784
TREE = 256  # partial sums; as good as float32, but for the range
Shapes = tuple[int, ...]
# Each sums about TERMS values of x: the node, the shape of x, and that of a weight w.
SUMS: dict[str, tuple[str, Shapes, Shapes]] = {
    "MatMul": ("MatMul (x, w)", (32, TERMS), (TERMS, 64)),
    "Gemm": ("Gemm <transB = 1> (x, w)", (32, TERMS), (64, TERMS)),
    "Einsum": ('Einsum <equation = "ik,kj->ij"> (x, w)', (32, TERMS), (TERMS, 64)),
    "Conv": ("Conv (x, w)", (1, TERMS // 4, 8, 8), (32, TERMS // 4, 2, 2)),
    "ConvTranspose": ("ConvTranspose <strides = [2, 2]> (x, w)", (1, TERMS, 4, 4), (TERMS, 32, 2, 2)),
    "com.microsoft::FusedConv": (
        'com.microsoft.FusedConv <activation = "LeakyRelu", activation_params = [1.0]> (x, w)',
        (1, TERMS // 4, 8, 8),
        (32, TERMS // 4, 2, 2),
    ),
    "com.microsoft::FusedMatMul": ("com.microsoft.FusedMatMul (x, w)", (32, TERMS), (TERMS, 64)),
    "com.microsoft::MatMulNBits": (
        "com.microsoft.MatMulNBits <K = 768, N = 64, bits = 4, block_size = 32> (x, packed, w)",
        (32, 768),
        (64, 24),
    ),
    "GlobalAveragePool": ("GlobalAveragePool (x)", (1, 512, 28, 28), ()),
    "AveragePool": ("AveragePool <kernel_shape = [28, 28]> (x)", (1, 512, 28, 28), ()),
    "ReduceSum": ("ReduceSum (x, one)", (512, TERMS), ()),
    **{
        f"Reduce{name}": (f"Reduce{name} <axes = [1]> (x)", (512, TERMS), ())
        for name in ("Mean", "L1", "L2", "SumSquare")
    },
}
_INTEGERS = {"one": np.array([1]), "packed": np.random.default_rng(0).integers(0, 256, (64, 24, 16), np.uint8)}
# The shapes of x and w, for 32 sums of 64 terms that each have a bias.
BIASED = {"Conv": ((1, 64, 8, 8), (32, 64, 1, 1)), "Gemm": ((32, 64), (64, 32))}


def measured(runtime: Remote) -> list[dict[str, Any]]:
    def error(node: str, x: Any, **weights: Any) -> float:
        """In units of one rounding."""
        models = []
        for name, dtype in (("float", np.float32), ("float16", np.float16)):
            models.append(model := from_text(f"({name}{list(x.shape)} x) => ({name}[] y) {{ y = {node} }}", 17))
            stored = {key: w.astype(np.float16).astype(dtype) for key, w in weights.items()} | _INTEGERS
            model.graph.initializer.extend(numpy_helper.from_array(w, key) for key, w in stored.items() if key in node)
        exact = bf16conv.run(models[0], {"x": (x := x.astype(np.float16))})["y"].astype(np.float64)
        (real,) = runtime("run", models[1].SerializeToString(), {"x": x})
        return float(
            np.nan_to_num(
                np.linalg.norm(real - exact) / np.linalg.norm(exact) / ONE_ROUNDING, nan=np.inf, posinf=np.inf
            )
        )

    def starts_at_bias(kind: str) -> bool:
        """Then every term is lost, since 2048 + 0.5 rounds to 2048."""
        if kind not in BIASED:
            return False
        x, w = BIASED[kind]
        return error(f"{kind} (x, w, b)", np.full(x, 0.5), w=np.ones(w), b=np.full(32, 2048)) > 10

    normal, by_method = np.random.default_rng(0).standard_normal, defaultdict(list)
    for kind, (node, shape, weight) in SUMS.items():
        # One running sum of K normal terms makes sqrt(K / 2) roundings' error, and n partial sums 1 / sqrt(n) of that.
        if (roundings := error(node, normal(shape), w=normal(weight))) > 1.25:
            partial_sums = min(2 ** max(round(math.log2(TERMS / 2 / roundings**2)), 0), TREE)
            by_method[partial_sums, starts_at_bias(kind)].append(kind)
    for kind in ("Softmax", "LogSoftmax"):  # the sum of that many ones overflows
        if error(f"{kind} (x)", np.zeros((2, 1 << 17))) > 100:
            by_method[TREE, False].append(kind)
    # Near zero, an activation that passes through a 1 loses most of its bits.
    stepwise = [kind for kind in ("Elu", "Erf", "Selu", "Tanh") if error(f"{kind} (x)", normal(4096) / 100) > 10]
    tails = {"Sigmoid": -6, "HardSigmoid": -2.3, "HardSwish": -2.9}
    stepwise += [kind for kind, at in tails.items() if error(f"{kind} (x)", normal(4096) / 10 + at) > 10]
    common = {"types": ["float16"], "evidence": "measured"}
    entries = [
        {"op": kinds, **common, "accumulator": "float16", "partial_sums": n}
        | ({"starts_at_bias": True} if biased else {})
        for (n, biased), kinds in sorted(by_method.items())
    ]
    return entries + [{"op": stepwise, **common, "throughout": True}] * bool(stepwise)
