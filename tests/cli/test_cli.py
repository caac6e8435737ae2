"""The commands, as they are installed and typed."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import assert_refused, between_matmuls, cli, saved

import bf16conv

ROOT = Path(__file__).parents[2]
DIGITS = ROOT / "examples" / "digits"


def python(*arguments, **options):
    return subprocess.run([sys.executable, *arguments], capture_output=True, text=True, check=True, **options).stdout


@pytest.fixture
def path(tmp_path):
    return saved(between_matmuls("[cosine] b = Cos (a)"), tmp_path / "m.onnx")


@pytest.mark.parametrize("entry", [("-m", "bf16conv"), ("cli.py",)])
def test_version(entry):
    assert python(*entry, "--version", cwd=ROOT) == f"bf16conv, version {bf16conv.__version__}\n"


def test_convert_writes_verifies_and_sums_up(path, tmp_path):
    done = cli("convert", path, "--json", tmp_path / "r.json")
    assert (done.exit_code, done.stderr) == (0, "")
    for line in ("PASSED on synthetic", "Size: 8.", "50% of the multiply-adds"):
        assert line in done.stdout
    assert "2 nodes: handles an angle" in cli("convert", path, "-v").stdout
    report = json.loads((tmp_path / "r.json").read_text())
    assert (report["format_version"], report["conversion"]["casts_added"]) == (2, 2)
    again = bf16conv.diff(path, tmp_path / "m.bf16.onnx").outputs[0]
    assert (report["outputs"][0]["name"], report["outputs"][0]["rel_l2"]) == ("y", again.rel_l2)


def test_a_failed_check_exits_1_and_keeps_the_file(path, tmp_path):
    done = cli("convert", path, "--tolerance", "y=0.001%")
    assert done.exit_code == 1
    assert "although it failed the check" in done.stdout
    assert cli("diff", path, tmp_path / "m.bf16.onnx").exit_code == 0


def test_explain_filters_and_writes_nothing(path, tmp_path):
    _, row = cli("explain", path, "--filter", "MatMul", "--precision", "float32").stdout.splitlines()
    assert row.split(maxsplit=2) == [
        "a",
        "MatMul",
        "float32: handles an angle, which 16 bits would round too coarsely, for Cos at cosine",
    ]
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize("name", ["Square", "Sum", "SparseSegmentSqrtN"])
def test_rules_lists_the_three_names_as_safe(name):
    assert cli("rules", name).stdout.splitlines()[-1].startswith("safe")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (("--keep-fp32", "cosin"), "Did you mean 'cosine'"),
        (("--target", "tensort"), "Did you mean 'tensorrt'"),
        (("--no-verify", "--tolerance", "0"), "--no-verify runs nothing"),
        (("--tolerance", "z=1"), "no output"),
        (("--metric", "cosine"), "needs a tolerance"),
    ],
)
def test_options_that_cannot_work_are_refused(path, arguments, cause):
    assert_refused(cli("convert", path, *arguments), cause)


def test_diff_refuses_models_that_do_not_match(path):
    assert_refused(cli("diff", path, DIGITS / "model.onnx"), "different inputs")


def test_the_same_input_gives_the_same_bytes_in_any_process(path, tmp_path):
    for seed in "12":
        python(
            "-m",
            "bf16conv",
            "convert",
            path,
            "--no-verify",
            "-o",
            tmp_path / seed,
            env=os.environ | {"PYTHONHASHSEED": seed},
        )
    assert (tmp_path / "1").read_bytes() == (tmp_path / "2").read_bytes()


def test_converting_imports_no_heavy_library_that_it_does_not_need(path):
    program = "import sys, atexit; atexit.register(lambda: print(*sys.modules)); from bf16conv.cli import main; main()"
    imported = set(python("-c", program, "convert", path, "--no-verify").splitlines()[-1].split())
    assert "onnx" in imported
    assert not imported & {"onnxruntime", "openvino", "matplotlib", "jinja2", "onnx_graphsurgeon", "onnx.reference"}
    assert "onnx" not in python("-c", program, "--version").split()


def test_the_examples_run(tmp_path):
    assert "accuracy: True" in python(ROOT / "examples" / "api.py", tmp_path / "out.onnx")
    assert python(ROOT / "examples" / "edit_graph.py", tmp_path / "edited.onnx").startswith("PASSED")
    assert bf16conv.run(tmp_path / "edited.onnx", {"pixels": [[0] * 64]}).keys() == {"logits", "digit"}
    explained = cli("explain", DIGITS / "model.onnx", "--rules", ROOT / "examples" / "rules.toml").stdout
    assert "float32: the logits are calibrated afterwards" in explained


def test_a_built_wheel_works_outside_the_checkout(path, tmp_path):
    source = tmp_path / "source"
    shutil.copytree(ROOT, source, ignore=shutil.ignore_patterns(".*", "build", "*.egg-info", "__pycache__"))
    python("-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path, source)
    shutil.unpack_archive(next(tmp_path.glob("*.whl")), site := tmp_path / "site", "zip")
    assert {entry.name for entry in site.iterdir() if entry.suffix != ".dist-info"} == {"bf16conv"}
    assert (site / "bf16conv" / "py.typed").exists()
    program = "import bf16conv.cli; print(bf16conv.__file__); bf16conv.cli.main()"
    output = python("-c", program, "convert", path, "--target", "tensorrt", "--html", tmp_path / "r.html", cwd=site)
    assert output.startswith(f"{site}/bf16conv/__init__.py\nPASSED")
