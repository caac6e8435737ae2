"""Bad input gets exit 2 and a short message, and nothing is lost."""

import errno
import os
import pickle
import random
import zipfile

import numpy as np
import onnx
import pytest
from helpers import assert_refused, cli, mlp, parse, saved, weight

import bf16conv


def edited(change):
    def write(path):
        change(model := mlp())
        path.write_bytes(model.SerializeToString())

    return write


def holding(content):
    return lambda path: path.write_bytes(content)


def torch_archive(path):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("model/data.pkl", pickle.dumps({}))


def external(damage):
    def write(path):
        saved(mlp(), path, save_as_external_data=True, location="weights.bin")
        damage(path.with_name("weights.bin"))

    return write


def located(location):
    def change(model):
        onnx.external_data_helper.set_external_data(tensor := model.graph.initializer[0], location)
        tensor.ClearField("raw_data")

    return edited(change)


def nested(depth):
    def write(path):
        model = parse("(bool c, float[1] x) => (float[1] y) { y = Neg (x) }")
        graph = model.graph
        for _ in range(depth):
            graph = graph.node.add(op_type="If", input=["c"], output=["z"]).attribute.add(name="then_branch", type=5).g
        path.write_bytes(model.SerializeToString())

    return write


def calling(*bodies):
    functions = "".join(
        f'<domain: "local", opset_import: ["": 17, "local": 1]> F{i} (x) => (y) {{ {body} }}'
        for i, body in enumerate(bodies)
    )
    return holding(parse(f"(float[1] x) => (float[1] y) {{ y = local.F0 (x) }} {functions}").SerializeToString())


BAD_MODELS = {
    "cannot be read: No such file": lambda path: None,
    "is empty": holding(b""),
    "is truncated": holding(mlp().SerializeToString()[:3000]),
    "Git LFS pointer": holding(b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n"),
    "zip archive, such as a PyTorch": torch_archive,
    "pickle, such as a PyTorch": holding(pickle.dumps({}, 2)),
    "safetensors": holding((8).to_bytes(8, "little") + b'{"a":{}}'),
    ".ort format": holding(b"\x14\0\0\0ORTM" + bytes(32)),
    "is a folder": lambda path: path.mkdir(),
    "'weights.bin' is missing": external(os.remove),
    "'weights.bin' is too short": external(lambda data: os.truncate(data, 5000)),
    "'../weights.bin' leaves the model's folder": located("../weights.bin"),
    "'/weights.bin' leaves the model's folder": located("/weights.bin"),
    "cycle": edited(lambda model: model.graph.node[0].input.__setitem__(0, "y")),
    "'ghost' is used, but nothing defines it": edited(lambda model: model.graph.node[0].input.__setitem__(0, "ghost")),
    "need 4096000000000 bytes": edited(lambda model: model.graph.initializer[0].dims.append(10**9)),
    "opset 99, newer": edited(lambda model: setattr(model.opset_import[0], "version", 99)),
    "nest deeper than the limit": nested(31),
    "subgraphs nest deeper": nested(60),
    "is recursive": calling("y = local.F0 (x)"),
    "calls nest deeper": calling(*(f"y = local.F{i + 1} (x)" for i in range(150)), "y = Neg (x)"),
    "limit of 2,000,000 nodes": calling(
        *(f"h = local.F{i + 1} (x) y = local.F{i + 1} (h)" for i in range(40)), "y = Neg (x)"
    ),
}


@pytest.mark.parametrize("cause", BAD_MODELS)
def test_a_bad_model_is_named_with_its_cause(cause, tmp_path):
    BAD_MODELS[cause](path := tmp_path / "bad.onnx")
    before = set(tmp_path.iterdir())
    assert_refused(cli("convert", path), path, cause)
    assert set(tmp_path.iterdir()) == before


def test_a_link_out_of_the_models_folder_is_refused(tmp_path):
    (folder := tmp_path / "model").mkdir()
    external(lambda data: data.symlink_to(data.rename(tmp_path / "elsewhere.bin")))(folder / "m.onnx")
    assert_refused(cli("convert", folder / "m.onnx"), "leaves the model's folder")


@pytest.mark.parametrize("flag", ["-o", "--json", "--html"])
@pytest.mark.parametrize(
    ("name", "cause"),
    [("m.onnx", "overwrite the input"), ("weights.bin", "overwrite the input"), ("m.onnx/out", "is not a folder")],
)
def test_a_bad_destination_is_refused_before_any_work(flag, name, cause, tmp_path):
    external(lambda data: None)(path := tmp_path / "m.onnx")
    before = {file: file.read_bytes() for file in tmp_path.iterdir()}
    assert_refused(cli("convert", path, flag, tmp_path / name), cause)
    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == before


def test_a_folder_that_cannot_be_written(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "access", lambda path, mode: False)  # permissions do not stop root
    assert_refused(cli("convert", saved(mlp(), tmp_path / "m.onnx")), tmp_path, "cannot be written")


@pytest.mark.parametrize("place", ["bf16conv.ir.weights.Weight.chunks", "pathlib.Path.replace"])
@pytest.mark.parametrize(("failure", "code"), [(OSError(errno.ENOSPC, "No space left"), 2), (KeyboardInterrupt(), 130)])
def test_a_full_disk_or_ctrl_c_leaves_the_earlier_output_whole(place, failure, code, tmp_path, monkeypatch):
    external(lambda data: None)(path := tmp_path / "m.onnx")
    cli("convert", path, "--no-verify", "--keep-fp32", "first")
    before = {file: file.read_bytes() for file in tmp_path.iterdir()}

    def fail(first, second=None):
        if second is None or (first.parent.name, second.suffix) == ("new", ".onnx"):  # the last rename
            raise failure
        os.replace(first, second)

    monkeypatch.setattr(place, fail)
    assert cli("convert", path, "--no-verify").exit_code == code
    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == before


SEEDS = [
    parse(
        """(float[2, 2] x, bool c) => (float[2, 2] y) {
        a = MatMul (x, w)  k = Constant <value = float {2}> ()  p = Pow (a, k)  s = Softmax <axis = 0> (p)
        y = If (c) <then_branch = t () => (float[2, 2] u) { u = Gemm <transB = 1> (s, w) },
                    else_branch = e () => (float[2, 2] v) { v = Cast <to = 1> (a) }> }""",
        11,
        w=weight(2, 2),
    ),
    parse(
        """(float[1, 1, 2, 2] x) => (float[1, 1, 2, 2] y) {
        c = Conv <pads = [0, 0, 0, 0]> (x, w)  r = Reshape (c, s)  g = com.microsoft.Gelu (r)  f = local.F (g)
        y = Loop (n, "", f) <body = b (int64 i, bool c, float[] t) => (bool d, float[] u) {
            d = Identity (c)  u = Add (t, x) }> }
        <domain: "local", opset_import: ["": 13]> F (x) => (y) { y = LeakyRelu <alpha = 0.5> (x) }""",
        13,
        w=weight(1, 1, 1, 1),
        s=[1, 1, 2, 2],
        n=np.array(2),
    ),
]


@pytest.mark.parametrize("seed", range(len(SEEDS)))
def test_mutated_bytes_give_success_or_our_own_error(seed, tmp_path, monkeypatch):
    monkeypatch.setattr("bf16conv.backends.emulator.control.MAX_ITERATIONS", 20)
    monkeypatch.setattr("bf16conv.synthetic.values.MAX_ELEMENTS", 10_000)
    rng, path, outcomes = random.Random(seed), tmp_path / "m.onnx", set()
    for _ in range(1500):
        content = bytearray(SEEDS[seed].SerializeToString())
        for _ in range(rng.choice([1, 1, 2, 4])):
            at = rng.randrange(len(content))
            content[at] = rng.choice([rng.randrange(256), rng.choice(content), content[at] ^ 1 << rng.randrange(8)])
        path.write_bytes(content)
        try:
            bf16conv.convert(path, target=rng.choice(["onnx", "tensorrt"])).save(tmp_path / "out.onnx")
            outcomes.add(bf16conv.diff(path, tmp_path / "out.onnx").verdict)
        except bf16conv.Error:
            outcomes.add("refused")
    assert {"pass", "refused"} <= outcomes
