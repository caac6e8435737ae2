"""The probes from which the target tables are written."""

import importlib
from pathlib import Path

import pytest

from bf16conv.config.rule_files import built_in
from bf16conv.config.rules import IDIOMS_BY_OP
from bf16conv.config.targets import load_target

# These need a kernel of CUDA's, or a cache that is shared in place. The others have a standard twin that models use.
UNPROBED = {
    "DecoderMaskedMultiHeadAttention",
    "DecoderMaskedSelfAttention",
    "PagedAttention",
    "SparseAttention",
    "SwiGLU",
}
UNPROBED |= {"GatherND", "GridSample", "Pad", "QuantizeLinear", "Trilu"}


@pytest.fixture
def probes(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "scripts")
    return importlib.import_module("probes")


def test_each_contrib_op_that_is_converted_has_a_probe_that_runs(probes):
    rules, ops = built_in("default").rules, [op for op in built_in("ops").ops if op.domain == "com.microsoft"]
    ruled = {op.name for op in ops if any(placed.matches_kind(op.name, op.domain, ()) for placed in rules)}
    converted = ruled | {op.name for op in ops if op.name in IDIOMS_BY_OP}
    assert converted - {probes.checked(text).graph.node[0].op_type for text in probes.FOREIGN} == UNPROBED


def test_a_probe_that_fails_in_float32_ends_the_script(probes):
    with pytest.raises(SystemExit, match="RotaryEmbedding"):
        probes.checked("y = com.microsoft.RotaryEmbedding (x)")


@pytest.mark.parametrize(
    ("target", "op"),
    [
        *(("ort-webgpu", op) for op in ("MatMulNBits", "GroupQueryAttention", "RotaryEmbedding")),
        ("openvino", "MatMulNBits"),
    ],
)
def test_the_tables_have_the_ops_of_a_quantized_decoder(target, op):
    assert load_target(target).has_kernel(f"com.microsoft::{op}", 1, {"T": "float16"})
