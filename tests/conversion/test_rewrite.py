"""Where Casts go, how weights are stored, and what survives."""

import ml_dtypes
import numpy as np
import onnx
import onnx_graphsurgeon
import onnxruntime
import pytest
from helpers import (
    ANY,
    assert_close,
    between_matmuls,
    convert,
    mlp,
    ops,
    parse,
    plain_run,
    precisions,
    randn,
    rel_l2,
    saved,
    stored_types,
    weight,
)

import bf16conv

X = {"x": randn(4, 32)}


def test_a_network_gets_one_cast_at_each_end():
    result = convert(model := mlp())
    assert [node.op_type for node in result.model.graph.node] == ["Cast", "MatMul", "Relu", "MatMul", "Cast"]
    assert stored_types(result.model) == {"w1": "bfloat16", "w2": "bfloat16"}
    assert result.plan.opset == 17
    assert_close(model, result, X)


@pytest.mark.parametrize(
    ("body", "casts"),
    [
        ("b = Relu (a)", 2),
        ("b = Softmax (a)", 2),
        ("t = Transpose (a) b = Transpose (t)", 2),
        ("axis = Constant <value_int = 1> () b = CumSum (a, axis)", 4),
        ("t = Atan (a) u = Asinh (a) b = Add (t, u)", 4),
        ("t = Atan (a) u = Transpose (t) v = Transpose (u) b = Atan (v)", 4),
    ],
)
def test_casts_stand_only_at_precision_boundaries(body, casts):
    result = convert(model := between_matmuls(body))
    assert ops(result.model)["Cast"] == casts
    assert_close(model, result, X)


def test_weights_are_rounded_to_nearest_even():
    values = np.resize(np.float32([257, 259, 1001, 1 + 2**-8, -3.4e38]), (32, 32))
    result = convert(parse("(float[4, 32] x) => (float[4, 32] y) { y = MatMul (x, w) }", w=values))
    stored = onnx.numpy_helper.to_array(result.model.graph.initializer[0])
    assert stored.astype(np.float32)[0, :5].tolist() == [256, 260, 1000, 1, -(2.0**126)]


def test_a_tied_weight_behind_a_transpose_is_stored_once():
    text = """(int64[4] ids) => (float[4, 64] y) {
        e = Gather (table, ids)  t = Transpose (table)  y = MatMul (e, t) }"""
    result = convert(model := parse(text, table=weight(64, 32)))
    assert stored_types(result.model) == {"table": "bfloat16"}
    assert ops(result.model)["Cast"] == 1
    assert_close(model, result, {"ids": np.arange(4)})


def test_a_weight_in_a_constant_node_is_narrowed():
    model = parse(
        "(float[4, 32] x) => (float[4, 32] y) { w = Reshape (flat, shape) y = MatMul (x, w) }", shape=[32, 32]
    )
    constant = onnx.helper.make_node("Constant", [], ["flat"], value=onnx.numpy_helper.from_array(weight(1024)))
    model.graph.node.insert(0, constant)
    result = convert(model)
    assert result.model.ByteSize() < 0.6 * model.ByteSize()
    assert ops(result.model)["Cast"] == 2


def test_a_float32_reader_of_a_shared_constant_keeps_its_exact_value():
    text = "(float[4, 32] x) => (float[4, 32] y, float[4, 32] z) { a = MatMul (x, w) y = Mul (a, c) z = Mul (x, c) }"
    result = convert(parse(text, w=weight(32, 32), c=np.float32(1.001)))
    assert precisions(result)["y"] == "bfloat16"
    np.testing.assert_array_equal(bf16conv.run(result, X)["z"], X["x"] * np.float32(1.001))


def test_metadata_and_doc_strings_survive():
    model = mlp()
    model.producer_name, model.doc_string, model.graph.doc_string = "trainer", "of the model", "of the graph"
    for holder in (model.graph.node[0], model.graph.input[0], model.graph.output[0], model.graph.initializer[0]):
        holder.doc_string = "kept"
        holder.metadata_props.add(key="k", value="v")
    model.metadata_props.add(key="alphabet", value="aéß")
    out = convert(model).model
    assert (out.producer_name, out.doc_string, out.graph.doc_string) == ("trainer", "of the model", "of the graph")
    assert out.metadata_props[0] == model.metadata_props[0]
    assert (out.graph.input, out.graph.output) == (model.graph.input, model.graph.output)
    for holder in (out.graph.node[1], out.graph.initializer[0]):
        assert (holder.doc_string, holder.metadata_props[0].value) == ("kept", "v")


def test_bf16_io_needs_no_cast():
    result = convert(mlp(), narrow_all_io=True)
    assert "Cast" not in ops(result.model)
    assert bf16conv.run(result, X)["y"].dtype == ml_dtypes.bfloat16


def test_the_weights_preset_computes_in_float32():
    result = convert(model := mlp(), preset="weights")
    assert set(precisions(result).values()) == {"float32"}
    assert set(stored_types(result.model).values()) == {"bfloat16"}
    assert 0 < rel_l2(plain_run(model, X)["y"], plain_run(result.model, X)["y"]) < 0.01


def test_the_all_preset_converts_what_balanced_leaves():
    model = between_matmuls("axis = Constant <value_int = 1> () b = CumSum (a, axis)")
    assert precisions(convert(model))["b"] == "float32"
    assert precisions(convert(model, preset="all", target=ANY))["b"] == "bfloat16"


def test_a_path_a_proto_and_a_graphsurgeon_graph_convert_alike(tmp_path):
    model = mlp()
    graph = onnx_graphsurgeon.import_onnx(model)
    results = [bf16conv.convert(source) for source in (model, saved(model, tmp_path / "m.onnx"), graph)]
    assert results[0].model == results[1].model
    assert results[0].model.graph.node == results[2].model.graph.node
    assert [node.op for node in graph.nodes] == ["MatMul", "Relu", "MatMul"]


def test_edits_to_the_returned_proto_are_saved(tmp_path):
    result = bf16conv.convert(mlp())
    result.model.doc_string = "edited"
    result.save(tmp_path / "out.onnx")
    assert onnx.load(tmp_path / "out.onnx").doc_string == "edited"


def test_an_op_whose_output_type_is_free_is_not_taken_for_a_norm():
    model = parse("(float[4] x) => (float[4] y) { y = RandomNormalLike (x) }", 22)
    assert precisions(convert(model, force_narrow="*"))["y"] == "float32"


def test_onnx_runtime_loads_a_branch_that_reads_an_input_in_both_types_without_a_warning(capfd):
    text = """(float[N, 32] x, bool c) => (float[N, 32] y, int64[2] s) {
        y, s = If (c) <
            then_branch = t () => (float[] a, int64[] b) { a = MatMul (x, w)  b = Shape (x) },
            else_branch = e () => (float[] d, int64[] f) { d = MatMul (x, w)  f = Shape (d) }
        >
    }"""
    result = convert(parse(text, w=weight(32, 32)), dtype="float16")
    assert "Cast" not in [node.op_type for node in result.model.graph.node if "x" in node.input]
    onnxruntime.InferenceSession(result.model.SerializeToString())
    assert "cannot be safely updated" not in capfd.readouterr().err
