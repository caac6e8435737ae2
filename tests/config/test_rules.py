"""Rule files, globs, idioms, and what wins over what."""

import numpy as np
import pytest
from helpers import ANY, between_matmuls, convert, mlp, ops, parse, precisions, stored_types, weight

import bf16conv
from bf16conv import Error, Rule

TF = "ai.onnx.converters.tensorflow"
FORMS = [
    ("Square", "[it] b = Mul (a, a)"),
    ("Square", "two = Constant <value_float = 2.0> () [it] b = Pow (a, two)"),
    ("Square", f"[it] b = {TF}.Square (a)"),
    ("Sum", "[it] b = Sum (a, a, a)"),
    ("Sum", "[it] s = ReduceSum (a) b = Add (a, s)"),
    ("Sum", f"axis = Constant <value_ints = [0]> () [it] s = {TF}.Sum (a, axis) b = Add (a, s)"),
    ("SparseSegmentSqrtN", f"i = Constant <value_ints = [0, 1, 2, 3]> () [it] b = {TF}.SparseSegmentSqrtN (a, i, i)"),
    ("Softmax", "e = Exp (a) s = ReduceSum (e) [it] b = Div (e, s)"),
    (
        "GELU",
        """r = Constant <value_float = 1.414> () one = Constant <value_float = 1.0> ()
        half = Constant <value_float = 0.5> ()
        d = Div (a, r) [it] e = Erf (d) p = Add (e, one) m = Mul (a, p) b = Mul (m, half)""",
    ),
]


def rule_file(tmp_path, text, name="rules.toml"):
    (path := tmp_path / name).write_text(f"version = 1\n{text}")
    return path


@pytest.mark.parametrize(("name", "body"), FORMS)
def test_a_name_is_safe_and_a_rule_on_it_reaches_every_form(name, body):
    model = between_matmuls(body)
    assert precisions(convert(model))["it"] == "bfloat16"
    for options in ({"rules": Rule(op=name, class_="fp32")}, {"keep_fp32": name}):
        assert precisions(convert(model, **options))["it"] == "float32"


def test_a_rule_on_square_leaves_other_products():
    result = convert(between_matmuls("r = Relu (a) b = Mul (a, r)"), rules=Rule(idiom="Square", class_="fp32"))
    assert precisions(result)["b"] == "bfloat16"


def test_the_sparse_segment_of_tf2onnx_converts_and_its_counts_do_not():
    text = """(int64[6] ids, int64[6, 2] cells, int64[6] rows) => (float[2, 32] y) {
        picked = Gather (table, ids)
        padded = Concat <axis = 0> (picked, zeros)
        grid = ScatterND (filler, cells, rows)
        bags = Gather (padded, grid)
        [total] sums = ReduceSum <keepdims = 0> (bags, one)
        values, first, inverse, counts = Unique (ids)
        [count] c = Cast <to = 1> (counts)
        [root] r = Sqrt (c)
        column = Unsqueeze (r, one)
        y = Div (sums, column)
    }"""
    model = parse(text, table=weight(64, 32), zeros=np.zeros((1, 32), "f"), filler=np.full((2, 4), 6), one=[1])
    result = convert(model)
    assert "SparseSegmentSqrtN" in result.plan.nodes["total"].idioms
    assert [precisions(result)[node] for node in ("total", "count", "root")] == ["bfloat16", "float32", "float32"]
    assert precisions(convert(model, keep_fp32="SparseSegmentSqrtN"))["total"] == "float32"


def test_with_no_heavy_op_all_safe_ops_convert():
    result = convert(parse("(float[8] x) => (float[1] y) { s = Mul (x, x) y = ReduceSum (s) }"))
    assert set(precisions(result).values()) == {"bfloat16"}


def test_the_last_match_wins_across_files(tmp_path):
    keep = rule_file(tmp_path, '[[rule]]\nop = "MatMul"\nclass = "fp32"\nreason = "mine"', "keep.toml")
    free = rule_file(tmp_path, '[[rule]]\nnode = "sec*"\nclass = "bf16"', "free.toml")
    nodes = convert(mlp(), rules=[keep, free]).plan.nodes
    assert (nodes["first"].precision, nodes["first"].reason, nodes["second"].precision) == (
        "float32",
        "mine",
        "bfloat16",
    )
    assert precisions(convert(mlp(), rules=[free, keep]))["second"] == "float32"


@pytest.mark.parametrize(
    ("rule", "kept"),
    [
        (Rule(op="LeakyRelu", attribute={"alpha": 0.2}, class_="fp32"), True),
        (Rule(op="LeakyRelu", attribute={"alpha": 0.3}, class_="fp32"), False),
        (Rule(op="LeakyRelu", domain="com.microsoft", class_="fp32"), False),
        (Rule(when=lambda node: node.attributes.get("alpha", 0) > 0.1, class_="fp32"), True),
    ],
)
def test_matchers(rule, kept):
    result = convert(between_matmuls("b = LeakyRelu <alpha = 0.2> (a)"), rules=rule, target=ANY)
    assert (precisions(result)["b"] == "float32") == kept


def test_what_wins_over_what():
    model, rule = between_matmuls("b = Floor (a)"), Rule(op="Floor", class_="bf16")
    assert precisions(convert(model, rules=rule))["b"] == "float32"
    forced = convert(model, force_narrow="Floor")
    assert precisions(forced)["b"] == "bfloat16"
    assert "overrides a hazard" in forced.notes[0]
    assert precisions(convert(model, force_narrow="Floor", keep_fp32="b"))["b"] == "float32"
    assert precisions(convert(model, force_narrow="*", target="ort-cpu"))["b"] == "float32"


def test_a_glob_that_matches_nothing_suggests_near_names():
    with pytest.raises(Error, match=r"'secnod' matches no node.*Did you mean 'second'"):
        bf16conv.convert(mlp(), keep_fp32="secnod")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('[[rule]]\nop = "MatMull"\nclass = "fp32"', "unknown op 'MatMull'. Did you mean 'MatMul'"),
        ('[[rule]]\nop = "MatMul"\nclas = "fp32"', "unknown key 'clas'. Did you mean 'class'"),
        ('[[rule]]\nop = "MatMul"\nclass = "fp23"', "Did you mean 'fp32'"),
        ('[[rule]]\nidiom = "Sqare"\nclass = "fp32"', "Did you mean 'Square'"),
        ('[[rule]]\nop = "Gemm"\nattribute.transb = 1\nclass = "fp32"', "Did you mean 'transB'"),
        ('[[rule]]\nclass = "fp32"', "needs a matcher"),
        ('[[rule]]\nop = 3\nclass = "fp32"', "must be a string"),
        ("[[rule", "not valid TOML"),
    ],
)
def test_a_faulty_rule_file_is_named(tmp_path, text, message):
    with pytest.raises(Error, match=f"rules.toml.*{message}"):
        bf16conv.convert(mlp(), rules=rule_file(tmp_path, text))


@pytest.mark.parametrize(
    ("text", "message"),
    [("", "'version' is missing"), ("version = 3", "format version 3"), ('version = "1"', "no quotes")],
)
def test_a_rule_file_carries_a_version(tmp_path, text, message):
    (path := tmp_path / "rules.toml").write_text(text)
    with pytest.raises(Error, match=message):
        bf16conv.convert(mlp(), rules=path)


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8-sig", "\n"), ("utf-8", "\r\n"), ("utf-8", "\r")])
def test_a_rule_file_as_editors_save_it(tmp_path, encoding, newline):
    text = 'version = 1\n[[rule]]\nnode = "first"\nclass = "fp32"\nreason = "größe"'
    (path := tmp_path / "rules.toml").write_text(text, encoding, newline=newline)
    assert bf16conv.convert(mlp(), rules=path).plan.nodes["first"].reason == "größe"


def test_a_custom_op_is_declared_in_a_file_and_given_a_kernel(tmp_path):
    model = between_matmuls("b = custom.Scale <by = 3.0> (a)")
    unknown = convert(model).plan.nodes["b"]
    assert unknown.precision == "float32" and unknown.reason.endswith("does not know the op custom::Scale")
    text = """[[op]]\ndomain = "custom"\nname = "Scale"\ninputs = ["T"]\noutputs = ["T"]
        types.T = ["float", "bfloat16"]
        [[rule]]\nop = "Scale"\nclass = "safe"
    """
    result = convert(model, rules=rule_file(tmp_path, text))
    assert ops(result.model)["Cast"] == 2
    report = bf16conv.diff(model, result, kernels={"custom::Scale": lambda x, by: x * by})
    assert 0 < report.outputs[0].rel_l2 < 0.01
    assert "checked_in_part" in [each["code"] for each in bf16conv.diff(model, result).to_dict()["diagnostics"]]


def test_a_kept_node_gets_its_weight_unrounded_through_a_transpose():
    text = """(float[4, 32] x) => (float[4, 32] y) {
        a = MatMul (x, w)  t = Transpose (w)  [head] y = MatMul (a, t) }"""
    model = parse(text, w=weight(32, 32))
    assert stored_types(convert(model).model) == {"w": "bfloat16"}
    assert stored_types(convert(model, keep_fp32="head").model) == {"w": "float"}
