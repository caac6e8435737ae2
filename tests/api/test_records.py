"""What programs around the tool read: JSON from every command, the model's record, and a rule's view of a node."""

import json

import onnx
from helpers import cli, mlp, parse, precisions, saved, weight

import bf16conv


def test_explain_and_bench_write_json(tmp_path):
    source, report = saved(mlp(), tmp_path / "m.onnx"), tmp_path / "r.json"
    cli("explain", source, "--keep-fp32", "first", "--precision", "bfloat16", "--json", report)
    found = json.loads(report.read_text())
    assert (found["format_version"], [(n["id"], n["op"]) for n in found["nodes"]]) == (2, [("second", "MatMul")])
    cli("bench", source, source, "--runtime", "ort-cpu", "--rounds", 3, "--json", report)
    first, second = json.loads(report.read_text())["timings"]
    assert (first["name"], first["speed_up"], second["name"]) == ("float32", 1, "converted")
    assert cli("explain", source, "--json", source).exit_code == 2


def test_the_result_records_how_it_was_made_once():
    onnx.helper.set_model_props(model := mlp(), {"alphabet": "abc"})
    again = bf16conv.convert(bf16conv.convert(model).model, dtype="float16", target="ort-cuda").model
    assert [(entry.key, entry.value) for entry in again.metadata_props[:-1]] == [
        ("alphabet", "abc"),
        ("bf16conv.version", bf16conv.__version__),
        ("bf16conv.dtype", "float16"),
        ("bf16conv.target", "ort-cuda"),
    ]


def test_a_rule_sees_shapes_and_weights():
    text = "(float[N, 32] x) => (float[N, 8] y) { a = MatMul (x, wide)  t = Transpose (tied)  y = MatMul (a, t) }"
    model, seen = parse(text, wide=weight(32, 64), tied=weight(8, 64)), {}

    def is_small(node):
        seen[node.id] = (node.input_shapes, node.output_shapes, node.weight_elements)
        return node.weight_elements < 1000

    assert precisions(bf16conv.convert(model, keep_fp32=is_small)) == {"a": "bfloat16", "t": "float32", "y": "float32"}
    assert seen["y"] == (((None, 64), (64, 8)), ((None, 8),), 512)
