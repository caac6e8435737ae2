"""`convert` with data mends without being asked, in a file, a folder and Python."""

import numpy as np
import pytest
from helpers import cli, parse, precisions, randn, saved, weight

import bf16conv

DATA = {"x": randn(32, 128)}


def network():
    """The two halves of one small weight cancel, so rounding it loses what is left."""
    large = np.float32(256 + randn(16, 16, scale=0.5))
    text = """(float[N, 128] x) => (float[N, 128] y) {
        a = MatMul (x, w0)  r = Tanh (a)  h = MatMul (r, w1)  c = Concat <axis = 1> (h, h)
        [fault] f = MatMul (c, touchy)  g = MatMul (f, w2)  y = MatMul (g, w3)
    }"""
    shapes = [(128, 128), (128, 16), (16, 128), (128, 128)]
    weights = {f"w{i}": weight(*shape, seed=i) for i, shape in enumerate(shapes)}
    return parse(text, touchy=np.concatenate([large + np.eye(16, dtype="f"), -large]), **weights)


@pytest.fixture
def files(tmp_path):
    (tmp_path / "export").mkdir()
    np.savez(tmp_path / "x.npz", **DATA)
    return saved(network(), tmp_path / "export" / "m.onnx"), tmp_path / "x.npz"


def test_the_written_file_is_the_mended_one_and_its_rules_repeat_it(files, tmp_path):
    model, data = files
    done = cli("convert", model, "--data", data, "-o", tmp_path / "a.onnx", "--save-rules", tmp_path / "r.toml")
    assert done.stdout.startswith("PASSED")
    assert "the node 'fault' stays float32" in done.stdout
    assert bf16conv.diff(model, tmp_path / "a.onnx", data=data).verdict == "pass"
    cli("convert", model, "--rules", tmp_path / "r.toml", "--no-verify", "-o", tmp_path / "b.onnx")
    assert (tmp_path / "a.onnx").read_bytes() == (tmp_path / "b.onnx").read_bytes()


def test_no_mend_leaves_the_error(files, tmp_path):
    assert cli("convert", files[0], "--data", files[1], "-o", tmp_path / "a.onnx", "--no-mend").exit_code == 1
    assert precisions(bf16conv.convert(network(), data=DATA, no_mend=True))["fault"] == "bfloat16"


def test_a_folder_is_mended(files, tmp_path):
    assert cli("convert", files[0].parent, "--data", files[1], "-o", tmp_path / "out").exit_code == 0
    assert bf16conv.diff(files[0], tmp_path / "out" / "m.onnx", data=DATA).verdict == "pass"


@pytest.mark.parametrize("options", [{}, {"dtype": "float16"}, {"dtype": "float16", "engine": "ort-cpu"}])
def test_python_mends_from_data_that_can_be_read_only_once(options):
    model = network()
    assert precisions(bf16conv.convert(model, data=iter([DATA]), **options))["fault"] == "float32"


def test_a_model_that_cannot_run_still_converts():
    model = parse("(float[N, 128] x) => (float[N, 128] y) { a = MatMul (x, w)  y = custom.Op (a) }", w=weight(128, 128))
    assert precisions(bf16conv.convert(model, data=DATA))["a"] == "bfloat16"
