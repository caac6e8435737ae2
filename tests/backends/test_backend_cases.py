"""Every node case of ONNX's backend suite that has a float32 input."""

import re
import warnings

import numpy as np
import onnx
import pytest
from helpers import ENGINES, convert, rel_l2
from onnx.backend.test.case.node import collect_testcases

import bf16conv

NEAR = 0.03
EXCUSED = {
    r"test_(bernoulli|training_dropout)": "random: our noise is not the suite's",
    r"test_(log)?softmax_large_number": "logits of 10,000 to 10,003 round to one value",
    r"test_sce_small_loss_float32": "a loss near 1e-9, which float32 kernels flush to 0 as well",
    r"test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True": "float32 is as far off",
}
EXCUSED_ON_ONNXRUNTIME = {r"test_averagepool_1d_dilations_same": "its kernel pads otherwise, in float32 too"}
REFUSED_BY_ONNXRUNTIME = {  # its kernels refuse these inputs in float32 too
    "test_attention_4d_diff_heads_mask4d_padded_kv",
    "test_maxunpool_export_4d",
    *(
        f"test_linear_attention_{case}"
        for case in (
            *("decode_step", "delta", "explicit_scale", "gated", "gated_delta", "gated_delta_beta_scalar"),
            *("gated_delta_gqa", "gated_delta_mqa", "gated_per_head_decay", "linear", "linear_t1_no_past"),
            *("no_past_explicit_zeros", "prefill_with_past"),
        )
    ),
}


@pytest.fixture(scope="module")
def cases():
    with warnings.catch_warnings(action="ignore"):
        found = collect_testcases()
    return [case for case in found if any("elem_type: 1\n" in str(info.type) for info in case.model.graph.input)]


def unpacked(value):
    return onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value


def is_near(expected, actual):
    if isinstance(expected, list):
        return len(expected) == len(actual) and all(map(is_near, expected, actual))
    if expected is None or actual is None:
        return expected is actual
    expected = np.asarray(unpacked(expected))
    if expected.shape != actual.shape or expected.dtype.kind in "OU":
        return np.array_equal(expected, actual)
    expected, actual = expected.astype(np.float64), actual.astype(np.float64)
    finite = np.isfinite(expected)
    same_elsewhere = np.array_equal(expected[~finite], actual[~finite], equal_nan=True)
    return same_elsewhere and rel_l2(expected[finite], actual[finite]) < NEAR


def passes_the_checker(model):
    try:
        onnx.checker.check_model(model, full_check=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError):
        return False
    return True


@pytest.mark.parametrize("preset", ["balanced", "all"])
def test_backend_cases(cases, preset):
    results = [convert(case.model, preset=preset, checker=passes_the_checker(case.model)) for case in cases]
    for engine in ENGINES:
        excused = EXCUSED | (EXCUSED_ON_ONNXRUNTIME if engine == "onnxruntime" else {})
        executed, far, refused = 0, [], []
        for case, result in zip(cases, results, strict=True):
            inputs, expected = case.data_sets[0]
            feed = {info.name: unpacked(given) for info, given in zip(case.model.graph.input, inputs, strict=True)}
            try:
                actual = bf16conv.run(result, feed, engine=engine)
            except bf16conv.Error:
                refused.append(case.name)
                continue
            executed += 1
            if not all(map(is_near, expected, actual.values())):
                far.append(case.name)
        print(f"{preset}, {engine}: {len(cases)} convert, {executed} execute, {executed - len(far)} are near")
        assert [name for name in far if not any(re.match(pattern, name) for pattern in excused)] == []
        assert [name for name in refused if engine == "numpy" or name not in REFUSED_BY_ONNXRUNTIME] == []
        assert executed > 1000
