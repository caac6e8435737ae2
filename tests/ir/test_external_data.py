"""Weights on disk: layouts, streaming, and long graphs."""

import tracemalloc

import numpy as np
import onnx
import pytest
from helpers import (
    ENGINES,
    assert_refused,
    between_matmuls,
    cli,
    mlp,
    ops,
    parse,
    randn,
    saved,
    weight,
)

import bf16conv
from bf16conv.ir.io.load import load

LAYOUTS = {
    "single file": {},
    "one data file": {"save_as_external_data": True, "location": "weights.bin"},
    "a file each": {"save_as_external_data": True, "all_tensors_to_one_file": False},
}


@pytest.mark.parametrize(("flags", "outside"), [((), None), (("--external-data",), True), (("--single-file",), False)])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_layout_is_kept_unless_a_flag_says_otherwise(layout, flags, outside, tmp_path):
    (folder := tmp_path / "mes modèles").mkdir()
    path = saved(mlp(), folder / "größe 1.onnx", **LAYOUTS[layout])
    assert cli("convert", path, *flags).exit_code == 0
    assert (folder / "größe 1.bf16.onnx.data").exists() == (bool(LAYOUTS[layout]) if outside is None else outside)
    written, expected = onnx.load(folder / "größe 1.bf16.onnx"), bf16conv.convert(mlp()).model
    assert [t.raw_data for t in written.graph.initializer] == [t.raw_data for t in expected.graph.initializer]


def test_a_single_file_holds_the_bytes_of_the_proto(tmp_path):
    model = between_matmuls("b = Add (a, small)", small=randn(32), texts=np.array(["a"] * 2000, object))
    model.graph.doc_string = model.graph.initializer[0].doc_string = "kept"
    model.metadata_props.add(key="k", value="v")
    result = bf16conv.convert(model)
    result.save(tmp_path / "out.onnx")
    assert (tmp_path / "out.onnx").read_bytes() == result.model.SerializeToString()


def test_a_model_too_large_for_one_file_goes_external(tmp_path, monkeypatch):
    monkeypatch.setattr("bf16conv.ir.io.save.SINGLE_FILE_LIMIT", 1000)
    path = saved(mlp(), tmp_path / "m.onnx")
    assert_refused(cli("convert", path, "--single-file"), "over 2 GB")
    assert cli("convert", path).exit_code == 0
    assert (tmp_path / "m.bf16.onnx.data").stat().st_size == 4096


def test_the_hugging_face_cache_works(tmp_path):
    (blobs := tmp_path / "blobs").mkdir()
    (snapshot := tmp_path / "snapshots" / "main").mkdir(parents=True)
    saved(mlp(), snapshot / "model.onnx", save_as_external_data=True, location="model.onnx_data")
    for digest, file in enumerate(list(snapshot.iterdir())):
        file.rename(blobs / str(digest))
        file.symlink_to(f"../../blobs/{digest}")
    assert cli("convert", snapshot / "model.onnx", "-o", tmp_path / "out.onnx").stdout.startswith("PASSED")


@pytest.mark.parametrize(
    ("model_at", "data_at", "loads"),
    [
        ("blobs/ab/ab12", "blobs/cd/cd34", True),
        ("models--a--b/blobs/1", "blobs/cd/cd34", True),
        ("blobs/ab/ab12", "models--a--b/blobs/2", True),
        ("blobs/ab/ab12", "token", False),
        ("blobs/ab/ab12", "blobs/cd/notes", False),
        ("blobs/ab/ab12", "../blobs/cd/cd34", False),
        ("blobs/ab/ab12", "models--c--d/blobs/2", False),
    ],
)
def test_the_caches_shared_blobs_load_and_no_other_link_does(model_at, data_at, loads, tmp_path):
    cache = tmp_path / "hub"
    (folder := cache / "models--a--b" / "snapshots" / "main" / "onnx").mkdir(parents=True)
    saved(mlp(), folder / "model.onnx", save_as_external_data=True, location="model.onnx_data")
    for name, place in (("model.onnx", model_at), ("model.onnx_data", data_at)):
        (cache / place).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).symlink_to((folder / name).rename(cache / place))
    done = cli("convert", folder.parent, "-o", tmp_path / "out")
    assert done.stdout.startswith("PASSED") if loads else "leaves the model's folder" in done.stderr


def peak_bytes(work):
    tracemalloc.start()
    work()
    highest = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return highest


@pytest.mark.parametrize("external", [True, False])
def test_converting_never_holds_a_whole_tensor(external, tmp_path):
    model = parse("(float[1, 4096] x) => (float[1, 4096] y) { y = MatMul (x, w) }", w=np.ones((4096, 4096), "f"))
    path = saved(model, tmp_path / "m.onnx", save_as_external_data=True)
    bf16conv.convert(mlp())  # imports are no part of the measure
    assert peak_bytes(lambda: bf16conv.convert(path).save(tmp_path / "out.onnx", external_data=external)) < 8 << 20


@pytest.mark.parametrize("engine", ENGINES)
def test_comparing_a_large_model_holds_only_the_weights_at_hand(engine, tmp_path, monkeypatch):
    monkeypatch.setattr("bf16conv.backends.emulator.runner.free_memory", lambda: 4 << 20)
    monkeypatch.setattr("bf16conv.backends.emulator.runner._SEGMENT_BYTES", 2 << 20)
    layers = " ".join(f"h{i + 1} = MatMul (h{i}, w{i})" for i in range(32))
    weights = {f"w{i}": weight(512, 512, seed=i) for i in range(32)}
    model = parse(f"(float[1, 512] h0) => (float[1, 512] h32) {{ {layers} }}", **weights)
    path = saved(model, tmp_path / "m.onnx", save_as_external_data=True)
    result = bf16conv.convert(path)
    assert bf16conv.diff(path, result, engine=engine).passed
    assert peak_bytes(lambda: bf16conv.diff(path, result, engine=engine)) < 8 << 20


def test_no_pass_recurses_along_a_chain():
    chain = " ".join(f"h{i + 1} = {('Relu', 'Transpose', 'Neg')[i % 3]} (h{i})" for i in range(3000))
    model = parse(f"(float[32, 32] x) => (float[32, 32] h3000) {{ h0 = MatMul (x, w) {chain} }}", 11, w=weight(32, 32))
    model.graph.node.reverse()
    result = bf16conv.convert(model)
    assert ops(result.model)["Cast"] == 2
    assert bf16conv.diff(model, result).passed


@pytest.mark.parametrize("as_numbers", [False, True])
def test_weights_left_in_the_file_give_the_same_bytes(as_numbers, tmp_path):
    text = "(float[4, 96] x) => (float[4, 96] y) { a = MatMul (x, u)  b = Add (a, small)  y = MatMul (b, v) }"
    model = parse(text, u=weight(96, 96), small=weight(96), v=weight(96, 96, seed=1))
    if as_numbers:  # the second initializer that is large then has no raw bytes, which must not shift the others
        model.graph.initializer[0].CopyFrom(onnx.helper.make_tensor("u", 1, [96, 96], weight(96, 96).ravel()))
    path = saved(model, tmp_path / "m.onnx")
    assert [bool(w.file) for w in load(path, in_place=True).weights()] == [not as_numbers, False, True]
    assert cli("convert", path).exit_code == 0
    assert (tmp_path / "m.bf16.onnx").read_bytes() == bf16conv.convert(model).model.SerializeToString()
    assert not (tmp_path / "m.bf16.onnx.data").exists()


def test_a_file_cut_inside_a_weight_is_refused(tmp_path):
    path = saved(
        parse("(float[4, 96] x) => (float[4, 96] y) { y = MatMul (x, u) }", u=weight(96, 96)), tmp_path / "m.onnx"
    )
    path.write_bytes(path.read_bytes()[:20_000])
    assert_refused(cli("convert", path), "truncated")


def test_a_conversion_in_python_outlives_its_single_file(tmp_path):
    model = parse("(float[4, 96] x) => (float[4, 96] y) { y = MatMul (x, u) }", u=weight(96, 96))
    result = bf16conv.convert(path := saved(model, tmp_path / "m.onnx"))
    path.unlink()
    assert result.model == bf16conv.convert(model).model
