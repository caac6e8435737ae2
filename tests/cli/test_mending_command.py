"""The command that a report offers does what it says."""

import json
import re
import shlex
import subprocess
from pathlib import Path

import numpy as np
import pytest
from decoders import decoder
from folders import files, folder_of
from helpers import between_matmuls, cli, mlp, parse, randn, saved, weight

from bf16conv.report.quoting import command_line

FAILING = (
    "--force-narrow",
    "*",
    "--tolerance",
    "0.02",
    "--data",
    "../x.npz",
    "--target",
    "openvino,INFERENCE_PRECISION_HINT=f32",
)


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")
    np.savez("../x.npz", x=randn(4, 32))


def fragile():
    body = "[it] big = Add (a, level)  [back] b = Sub (big, again)"
    return between_matmuls(body, level=100 + randn(32), again=100 + randn(32))


def offered(done):
    """Its arguments, as a real shell reads them."""
    line = done.stdout.splitlines()[-1].strip()
    assert line.startswith("bf16conv convert ")
    script = f"printf '%s\\0' {line.removeprefix('bf16conv')}"
    words = subprocess.run(["sh", "-c", script], capture_output=True, check=True).stdout
    return words.decode(errors="surrogateescape").split("\0")[:-1]


@pytest.mark.parametrize("flag", ["--single-file", "--external-data"])
def test_it_stores_the_weights_as_before(flag):
    saved(fragile(), "m.onnx", save_as_external_data=flag == "--single-file")
    assert cli(*offered(cli("convert", "m.onnx", *FAILING, flag))).exit_code == 0
    assert Path("m.bf16.onnx.data").exists() == (flag == "--external-data")


def test_it_writes_a_report_inside_the_result_again():
    folder_of(Path("export"), {"m.onnx": fragile()})
    done = cli("convert", "export", "-o", "out", *FAILING, "--html", "out/r.html", "--json", "out/r.json")
    assert cli(*offered(done)).exit_code == 0
    assert "<title>Failed" not in Path("out/r.html").read_text()
    assert json.loads(Path("out/r.json").read_text())["verdict"] != "fail"


@pytest.mark.parametrize("source", ["export", "export/m.onnx"])
def test_it_stays_beside(source):
    folder_of(Path("export"), {"m.onnx": fragile()})
    assert cli(*offered(cli("convert", source, "--beside", *FAILING))).exit_code == 0
    assert set(files(Path())) == {"export/m.onnx", "export/m_bf16.onnx"}


def test_it_saves_the_rules_of_its_own_search():
    saved(mlp(), "m.onnx")
    done = cli("convert", "m.onnx", "--tune", "--tolerance", "0.001", "--data", "../x.npz", "--save-rules", "r.toml")
    assert cli(*offered(done)).exit_code == 0
    assert '"float16"' in Path("r.toml").read_text()


@pytest.mark.parametrize("name", ["a\u3000b", "a\tb", "it's\n100% \\c $x", "caf\udce9", "-a\u200b"])
def test_its_paths_survive_the_terminal_and_the_shell(name):
    Path(f"{name}.onnx").write_bytes(fragile().SerializeToString())
    assert cli(*offered(cli("convert", f"./{name}.onnx", *FAILING))).exit_code == 0
    assert set(files(Path())) == {f"{name}.onnx", f"{name}.bf16.onnx"}


def test_on_windows_it_is_quoted_for_powershell(monkeypatch):
    monkeypatch.setattr("bf16conv.report.quoting.sys", type("sys", (), {"platform": "win32"}))
    words = ["-o", "C:\\m\\a.onnx", "C:\\my models\\a&b.onnx", "*", "it's $x", "a\u3000b"]
    assert command_line(words) == '-o C:\\m\\a.onnx "C:\\my models\\a&b.onnx" "*" "it\'s `$x" "a$([char]0x3000)b"'


def shifted():
    """Its input lies far from zero, where 16 bits lose the differences."""
    np.savez("x.npz", x=100 + randn(32) + randn(4, 32, scale=0.3))
    text = "(float[4, 32] x) => (float[4, 32] y) { [shift] a = Sub (x, level)  y = MatMul (a, w) }"
    return parse(text, level=100 + randn(32), w=weight(32, 32))


@pytest.mark.parametrize("blames", [(), ("--layers",)])
def test_it_gives_up_a_16_bit_interface_that_alone_is_too_far_off(blames):
    saved(shifted(), "m.onnx")
    done = cli("convert", "m.onnx", "--narrow-all-io", "--data", "x.npz", "--tolerance", "0.02", *blames)
    assert "The inputs and outputs then stay float32." in done.stdout
    assert cli(*offered(done)).exit_code == 0
    Path("r.toml").write_text("version = 1\n[options]\nbf16_io = true")
    done = cli("convert", "m.onnx", "--rules", "r.toml", "--data", "x.npz", "--tolerance", "0.02", *blames)
    assert ("too far off already" in done.stdout, "bf16conv convert" in done.stdout) == (True, False)


def test_its_promise_counts_a_16_bit_interface_that_stays():
    np.savez("x.npz", x=randn(4, 32))
    text = "(float[4, 32] x) => (float[4, 32] y) { [it] big = Add (x, level)  [back] y = Sub (big, again) }"
    saved(parse(text, level=100 + randn(32), again=100 + randn(32)), "m.onnx")
    done = cli(
        "convert",
        "m.onnx",
        "--narrow-all-io",
        *FAILING,
        "--layers",
        "--target",
        "openvino,INFERENCE_PRECISION_HINT=f32",
    )
    promised = float(re.search(r"passes with an error of ([\d.]+)%", done.stdout)[1]) / 100
    assert cli(*(words := offered(done)), "--json", "r.json").exit_code == 0
    assert "--narrow-all-io" in words
    assert json.loads(Path("r.json").read_text())["outputs"][0]["rel_l2"] == pytest.approx(promised, rel=0.01)


def test_it_never_puts_its_own_tolerance_in_place_of_the_users():
    folder_of(Path("export"), {"a.onnx": fragile(), "b.onnx": decoder()})
    command = ["convert", "export", "--force-narrow", "*", "--generate", 3, "--metric", "kl", "--tolerance"]
    assert shlex.join(offered(cli(*command, "1e-09"))).count("--tolerance") == 1
    assert "bf16conv convert" not in cli(*command, "0.001", "--html", "r.html").stdout
    assert "a.onnx alone, with --tune" in re.sub("<.*?>", "", Path("r.html").read_text())
