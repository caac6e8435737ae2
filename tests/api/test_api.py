"""Arguments are checked, results cannot change, and nothing edits what it is given."""

import copy
import dataclasses
import inspect
import json
import logging
import pickle

import numpy as np
import onnx
import pytest
from helpers import between_matmuls, cli, mlp, parse, precisions, randn, saved

import bf16conv
from bf16conv.config.options import resolve_options
from bf16conv.config.request import CHOICES, Request
from bf16conv.conversion.build import build
from bf16conv.ir.io.load import load
from bf16conv.ir.io.write import to_proto

DATA = {"x": randn(4, 32)}
CALLS = {
    "convert": lambda **options: bf16conv.convert(mlp(), **options),
    "tune": lambda **options: bf16conv.tune(mlp(), **options),
    "diff": lambda **options: bf16conv.diff(mlp(), mlp(), **options),
    "run": lambda feed=DATA, **options: bf16conv.run(mlp(), feed, **options),
    "save": lambda path="unused.onnx", **options: bf16conv.convert(mlp()).save(path, **options),
    "Rule": lambda **options: bf16conv.Rule(class_="fp32", **{"idiom": "Sum"} | options),
}


@pytest.mark.parametrize(
    ("call", "name", "given"),
    [
        ("convert", "force_narrow", ["first", 3]),
        ("convert", "narrow_all_io", "false"),
        ("convert", "expand_rnn", "no"),
        ("convert", "preset", 3),
        ("convert", "preset", "fast"),
        ("convert", "target", ["tensorrt"]),
        ("convert", "rules", lambda node: True),
        ("tune", "tolerance", {}),
        ("tune", "max_seconds", "60"),
        ("tune", "max_seconds", -1),
        ("diff", "tolerance", "1%"),
        ("diff", "tolerance", True),
        ("diff", "tolerance", float("nan")),
        ("diff", "layers", "no"),
        ("diff", "data", 3),
        ("diff", "shapes", {"x": "4x32"}),
        ("diff", "kernels", {"custom::Op": "numpy"}),
        ("diff", "atol", "0.1"),
        ("run", "feed", [DATA]),
        ("run", "engine", 1),
        ("save", "path", None),
        ("save", "external_data", "yes"),
        ("Rule", "op", 3),
        ("Rule", "when", "heavy"),
        ("Rule", "attribute", ["alpha"]),
    ],
)
def test_a_wrong_argument_is_named(call, name, given):
    with pytest.raises(bf16conv.Error, match=name):
        CALLS[call](**{name: given})


def test_arguments_that_always_worked_still_do():
    result = bf16conv.convert(mlp(), keep_fp32=iter(["first"]), narrow_all_io=0, expand_rnn=np.False_, rules=iter([]))
    assert precisions(result)["first"] == "float32"
    assert bf16conv.diff(mlp(), result, shapes={"x": np.array([2, 32])}, tolerance={}, layers=None).passed


@pytest.mark.parametrize("function", [bf16conv.convert, bf16conv.tune])
def test_every_choice_is_an_argument(function):
    assert CHOICES.keys() <= inspect.signature(function).parameters.keys()


def test_a_report_cannot_be_changed():
    report = bf16conv.diff(mlp(), bf16conv.convert(mlp()), layers=True)
    before = report.to_dict()
    for listed in (report.outputs, report.layers, report.culprits, report.to_dict()["conversion"]["runtimes"]):
        listed.clear()
    report.findings.append("more")
    for table in (report.outputs[0].histogram, report.layers[0].original):
        with pytest.raises(TypeError, match="cannot be changed"):
            table.clear()
    with pytest.raises(dataclasses.FrozenInstanceError):
        report.verdict = "fail"
    assert report.to_dict() == before == pickle.loads(pickle.dumps(copy.deepcopy(report))).to_dict()
    assert json.dumps(dataclasses.asdict(report.outputs[0]))


def test_reading_the_model_changes_nothing_that_is_saved(tmp_path):
    path = saved(mlp(), tmp_path / "m.onnx", save_as_external_data=True)
    result, written = bf16conv.convert(path), []
    for _ in range(2):
        result.save(out := tmp_path / "out.onnx")
        report = bf16conv.diff(path, result, layers=True).to_dict()
        written.append((out.read_bytes(), (tmp_path / "out.onnx.data").read_bytes(), report))
        assert result.model.graph.node
    assert written[0] == written[1]


def test_an_edit_is_verified():
    result = bf16conv.convert(mlp())
    result.model.graph.node[2].op_type = "Neg"
    assert bf16conv.diff(mlp(), result).verdict == "fail"


def test_prepare_leaves_its_argument_alone():
    proto = between_matmuls("s = Softmax <axis = 0> (a)  b = com.microsoft.QuickGelu (s)", 11)
    proto.graph.output[0].type.tensor_type.shape.dim[1].dim_value = 5
    before = to_proto(model := load(proto))
    prepared = build(model, resolve_options(Request.of(target="tensorrt")))
    assert (prepared.analysis.model.opset, [each.code for each in prepared.said]) == (
        17,
        ["expanded", "shape_corrected"],
    )
    assert to_proto(model) == before


def test_a_graphsurgeon_graph_comes_out_and_goes_back_in():
    result = bf16conv.convert(mlp())
    graph = result.to_graphsurgeon()
    assert bf16conv.diff(mlp(), graph).outputs == bf16conv.diff(mlp(), result).outputs
    next(node for node in graph.nodes if node.op == "Relu").op = "Neg"
    assert (bf16conv.diff(mlp(), graph).verdict, bf16conv.diff(mlp(), result).verdict) == ("fail", "pass")


def test_verbose_logs_each_pass_and_decision(tmp_path):
    path = saved(between_matmuls("[cosine] b = Cos (a)"), tmp_path / "m.onnx")
    for command in (("convert", path, "-v"), ("-v", "convert", path)):
        log = cli(*command).stderr
        for line in (
            "hazards, exact_uses: 2 pinned",
            "pass 4",
            "a (MatMul): float32, handles an angle, which 16 bits would round too coarsely, for Cos at cosine",
            "verify",
        ):
            assert line in log
    assert not cli("convert", path).stderr
    assert not logging.getLogger("bf16conv").handlers


@pytest.mark.parametrize("opset", [10, 13, 18])
def test_the_numpy_engine_dequantizes_at_every_opset(opset):
    text = "(int8[2, 2] q) => (float[2, 2] y) { y = DequantizeLinear (q, scale, zero) }"
    scale, zero = (np.float32(0.5), np.int8(1)) if opset == 10 else (np.float32([0.5, 0.5]), np.int8([1, 1]))
    y = bf16conv.run(parse(text, opset, scale=scale, zero=zero), {"q": [[1, 3], [5, -1]]}, engine="numpy")["y"]
    assert y.tolist() == [[0, 1], [2, -1]]


def test_an_op_with_no_kernel_is_not_blamed_on_the_inputs():
    text = """(float[1, 1, 4, 4] x, float[1, 5] r) => (float[1, 1, 2, 2] y) {
        y = MaxRoiPool <pooled_shape = [2, 2]> (x, r) }"""
    with pytest.raises(bf16conv.Error, match="no kernel computes MaxRoiPool") as raised:
        bf16conv.diff(parse(text), parse(text), engine="numpy")
    assert "--data" not in str(raised.value)


def test_an_edited_model_may_be_assigned():
    result = bf16conv.convert(mlp())
    result.model = onnx.ModelProto.FromString(mlp().SerializeToString())
    assert bf16conv.diff(mlp(), result).outputs[0].rel_l2 == 0
