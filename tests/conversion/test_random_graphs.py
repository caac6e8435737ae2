"""Properties of every conversion, on random graphs with subgraphs under random rules."""

import itertools

import numpy as np
from helpers import convert, parse, plain_run, randn, weight
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import bf16conv

UNARY = ["Relu", "Tanh", "Softmax", "Transpose", "Identity", "Sin", "Floor", "Neg", "Atan", "Cast <to = 1>"]
BINARY = ["MatMul", "MatMul", "Add", "Sub", "Mul", "Max", "Gemm"]
RULED = ["MatMul", "Gemm", "Add", "Mul", "Square", "Relu", "Softmax", "Transpose", "Cast", "If", "Loop", "Atan", "*"]
T = "float[32, 32]"
FEED = {"x": randn(32, 32, scale=0.2), "flag": np.array(True)}


def nodes(draw, visible, numbers, depth):
    """Text for a few nodes, and the tensors that they make."""
    lines, made = [], []
    for _ in range(draw(st.integers(1, 7 - 2 * depth))):
        operand, name = st.sampled_from([*reversed(made), *visible]), f"t{next(numbers)}"
        kind = draw(st.sampled_from(["binary", "unary", "binary", "unary", *(["If", "Loop"] if depth < 2 else [])]))
        if kind == "unary":
            lines.append(f"{name} = {draw(st.sampled_from(UNARY))} ({draw(operand)})")
        elif kind == "binary":
            lines.append(f"{name} = {draw(st.sampled_from(BINARY))} ({draw(operand)}, {draw(operand)})")
        elif kind == "If":
            (yes, a), (no, b) = (nodes(draw, [*made, *visible], numbers, depth + 1) for _ in range(2))
            lines.append(
                f"{name} = If (flag) <then_branch = yes () => ({T} {a[-1]}) {{ {yes} }},"
                f" else_branch = no () => ({T} {b[-1]}) {{ {no} }}>"
            )
        else:
            body, inner = nodes(draw, [f"{name}s", *made, *visible], numbers, depth + 1)
            lines.append(
                f'{name} = Loop (two, "", {draw(operand)}) <body = loop (int64 {name}i, bool {name}c, {T} {name}s)'
                f" => (bool {name}d, {T} {inner[-1]}) {{ {name}d = Identity ({name}c) {body} }}>"
            )
        made.append(name)
    return "\n".join(lines), made


@st.composite
def models(draw):
    body, made = nodes(draw, ["x", "w"], itertools.count(), 0)
    outputs = ", ".join(f"{T} {name}" for name in dict.fromkeys([made[-1], draw(st.sampled_from(made))]))
    text = f"({T} x, bool flag) => ({outputs}) {{ {body} }}"
    return parse(text, draw(st.sampled_from([11, 13, 17, 21])), w=weight(32, 32), two=2)


rules = st.builds(
    bf16conv.Rule, op=st.sampled_from(RULED), class_=st.sampled_from(["bf16", "safe", "transparent", "fp32"])
)
options = st.fixed_dictionaries(
    {
        "rules": st.lists(rules, max_size=4),
        "preset": st.sampled_from(["balanced", "all", "weights"]),
        "target": st.sampled_from(["onnx", "onnx", "ort-cpu", "ort-cuda", "tensorrt", "openvino"]),
        "narrow_all_io": st.booleans(),
    }
)
seeded = settings(max_examples=300, derandomize=True, database=None, deadline=None, suppress_health_check=HealthCheck)


@seeded
@given(models(), options)
def test_the_result_is_valid_keeps_its_interface_and_is_final(model, options):
    result = convert(model, **options)
    assert list(bf16conv.run(result, FEED)) == [output.name for output in model.graph.output]


@settings(seeded, max_examples=100)
@given(models())
def test_all_float32_rules_change_no_output_bit(model):
    result = convert(model, rules=bf16conv.Rule(op="*", class_="fp32"))
    np.testing.assert_equal(plain_run(result.model, FEED), plain_run(model, FEED))
