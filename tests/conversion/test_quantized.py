"""Models with quantized weights or activations."""

import ml_dtypes
import numpy as np
import pytest
from helpers import convert, parse, plain_run, precisions, randn, rel_l2, stored_types, weight

import bf16conv

RNG = np.random.default_rng(0)


def int4(*shape):
    return RNG.integers(-8, 8, shape).astype(ml_dtypes.int4)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_a_table_of_int4_rows_is_converted_and_run(dtype):
    text = """(int64[5] ids) => (float[5, 64] y) {
        x = com.microsoft.GatherBlockQuantized <block_size = 32> (table, ids, scales)  y = MatMul (x, w) }"""
    model = parse(text, 21, table=int4(33, 64), scales=randn(33, 2), w=weight(64, 64))
    result, feed = convert(model, dtype=dtype), {"ids": np.array([0, 32, 7, 7, 1])}
    assert (precisions(result)["x"], stored_types(result.model)["scales"]) == (dtype, dtype)
    np.testing.assert_allclose(bf16conv.run(model, feed)["y"], plain_run(model, feed)["y"], atol=1e-5)
    assert 0 < rel_l2(plain_run(model, feed)["y"], bf16conv.run(result, feed)["y"]) < 0.01
