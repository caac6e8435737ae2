"""The preset that follows torch.autocast."""

import numpy as np
import pytest
from helpers import convert, parse, plain_run, precisions, randn, rel_l2, weight

import bf16conv

NORMS = {
    "fused": "n{0} = LayerNormalization (x{0}, gain)",
    "decomposed": """p{0} = Mul (x{0}, x{0})  m{0} = ReduceMean <axes = [-1]> (p{0})  e{0} = Add (m{0}, epsilon)
        r{0} = Sqrt (e{0})  d{0} = Div (x{0}, r{0})  n{0} = Mul (d{0}, gain)""",
}


@pytest.mark.parametrize("norm", NORMS)
def test_the_norms_and_the_residual_stream_stay_float32(norm):
    layer = (
        NORMS[norm] + " a{0} = MatMul (n{0}, w)  b{0} = Add (a{0}, bias)  h{0} = Relu (b{0})  x{1} = Add (x{0}, h{0})"
    )
    layers = " ".join(layer.format(i, i + 1) for i in range(12))
    text = f"(float[16, 64] x) => (float[16, 64] n12) {{ x0 = MatMul (x, w)  {layers}  {NORMS[norm].format(12)} }}"
    small = {"gain": 1 + randn(64, scale=0.1), "bias": randn(64, scale=0.1), "epsilon": np.float32(1e-6)}
    model, feed = parse(text, w=weight(64, 64), **small), {"x": randn(16, 64)}
    results = [convert(model, preset=preset, no_fold=True) for preset in ("autocast", "balanced")]
    assert [precisions(results[0])[name] for name in ("n5", "x6", "a5", "b5", "h5")] == ["float32"] * 2 + [
        "bfloat16"
    ] * 3
    ours, default = (rel_l2(plain_run(model, feed)["n12"], bf16conv.run(each, feed)["n12"]) for each in results)
    assert ours < 0.8 * default
