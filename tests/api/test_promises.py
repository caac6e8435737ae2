"""What released programs and stored files rely on. A line changes only with an upgrade step in CHANGELOG.md."""

import hashlib
import inspect
import json
import shutil
import tomllib
from pathlib import Path

import numpy as np
import onnx
import pytest
from helpers import assert_refused, between_matmuls, cli, convert, ops, precisions
from stored.f0c85da import program

import bf16conv
from bf16conv.cli import main

ROOT = Path(__file__).parents[2]
STORED = ROOT / "tests" / "stored" / "version_1"  # as release 0.1.0 wrote them
F0C85DA = Path(program.__file__).parent  # as that release wrote them, by running the program
DIGITS = Path(__file__).parents[2] / "examples" / "digits"
PLANNING = "preset rules keep_fp32 force_narrow narrow_all_io target expand_rnn"
KEYWORDS = {
    "convert": f"data no_mend engine {PLANNING}",
    "convert_folder": "beside tune no_verify external_data",
    "diff": "recorded target data shapes tolerance metric atol rtol layers engine rules kernels",
    "run": "engine rules kernels",
    "tune": f"data tolerance metric max_seconds shapes layers engine kernels {PLANNING}",
    "Rule": "class_ reason op idiom domain node attribute when",
    "NodeInfo": "id op domain idioms attributes",
}
PLANNING_FLAGS = "--preset --rules --keep-fp32 --force-narrow --narrow-all-io --target --expand-rnn"
CHECKING_FLAGS = "--data --shape --tolerance --metric --atol --rtol --engine --layers --json --html"
FLAGS = {
    "convert": f"-o --output --no-verify --tune --max-seconds --save-rules --external-data --single-file "
    f"--beside --no-mend --save-inputs {PLANNING_FLAGS} {CHECKING_FLAGS}",
    "diff": f"--rules --recorded --target --save-inputs {CHECKING_FLAGS}",
    "explain": f"--filter --precision {PLANNING_FLAGS}",
    "rules": "--preset --rules",
    "bench": "--data --shape --runtime --rounds",
}
RULE_FILE_VERSION_1 = """
version = 1

[options]
preset = "all"
target = "onnx"
keep_fp32 = ["y"]
force_bf16 = ["Floor"]
bf16_io = false
expand_rnn = false

[[op]]
domain = "custom"
name = ["Scale"]
inputs = ["T"]
outputs = ["T"]
types.T = ["float", "bfloat16"]

[[rule]]
op = "Mul"
idiom = ["Square"]
domain = ""
node = ["s*"]
class = "fp32"
reason = "stored"

[[rule]]
attribute = { alpha = 0.5 }
class = "fp32"
"""


def test_keyword_arguments():
    for name, keywords in KEYWORDS.items():
        parameters = inspect.signature(getattr(bf16conv, name)).parameters.values()
        assert {p.name for p in parameters if p.kind is p.KEYWORD_ONLY} >= set(keywords.split())


def test_flags():
    for name, flags in FLAGS.items():
        offered = {flag for option in main.commands[name].params for flag in (*option.opts, *option.secondary_opts)}
        assert offered >= set(flags.split())


def test_a_rule_file_of_version_1_opens_whole(tmp_path):
    (path := tmp_path / "rules.toml").write_text(RULE_FILE_VERSION_1)
    model = between_matmuls(
        "c = custom.Scale (a) s = Mul (c, c) e = Elu <alpha = 0.5> (s) f = Floor (a) b = Add (e, f)"
    )
    kept = {node for node, precision in precisions(convert(model, rules=path)).items() if precision == "float32"}
    assert kept == {"s", "e", "y"}


def test_saved_rules_and_a_target_table_of_version_1_open_whole():
    result = bf16conv.convert(DIGITS / "model.onnx", rules=STORED / "saved_rules.toml")
    narrow = [node for node, precision in precisions(result).items() if precision == "bfloat16"]
    assert (narrow, result.notes) == (["dense1", "relu1", "dense2"], ())


DROPPED = {"fp32", "bf16", "bf16_share", "bf16_weight_share"}  # the second keys of the report's version 1


def kinds_by_path(data, path=""):
    if isinstance(data, list):
        return {entry for item in data for entry in kinds_by_path(item, f"{path}[]")}
    if isinstance(data, dict) and not path.endswith("histogram"):
        return {
            entry for key, item in data.items() if key not in DROPPED for entry in kinds_by_path(item, f"{path}.{key}")
        }
    return {(path, type(data))}


def test_a_report_has_every_key_of_version_1():
    options = {"target": STORED / "target.json", "keep_fp32": "relu2", "layers": True}
    today = bf16conv.tune(DIGITS / "model.onnx", data=DIGITS / "data", tolerance=0.002, **options).report.to_dict()
    assert kinds_by_path(json.loads((STORED / "report.json").read_text())) <= kinds_by_path(today)


def test_the_lowest_tested_versions_are_the_declared_floors():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    floors = dict(need.split(">=") for need in (*project["dependencies"], *project["optional-dependencies"]["cpu"]))
    pins = dict(line.split("==") for line in (ROOT / "tests" / "lowest.txt").read_text().splitlines()[1:])
    assert pins.keys() == floors.keys()
    assert all(f"{pins[name]}.".startswith(f"{floor}.") for name, floor in floors.items())


def test_what_was_added_after_the_first_release():
    planning = "dtype force_narrow narrow_all_io narrow_io no_fold"
    checking = "dims labels outputs carry steps generate"
    added = {"convert": f"{planning} data kernels", "diff": checking, "tune": f"{planning} {checking}"}
    added |= {"Session": "engine rules kernels", "NodeInfo": "input_shapes output_shapes weight_elements"}
    for name, keywords in added.items():
        assert inspect.signature(getattr(bf16conv, name)).parameters.keys() >= set(keywords.split())
    checking = checking.replace("dims", "dim")
    commands = {
        "convert": f"{planning} {checking}",
        "diff": checking,
        "explain": f"{planning} json",
        "bench": "dim json",
    }
    for name, words in commands.items():
        offered = {flag for option in main.commands[name].params for flag in option.opts}
        assert offered >= {f"--{word.replace('_', '-')}" for word in (*words.split(), "verbose")}


def test_a_program_written_against_f0c85da_runs_and_its_reports_have_every_key(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    program.main()
    for name in ("tuned", "searched", "stepped", "failed", "generated", "command"):
        then, now = (kinds_by_path(json.loads((folder / f"{name}.json").read_text())) for folder in (F0C85DA, tmp_path))
        keys = {path for path, _ in now}
        for path, kind in then - now:
            assert kind is type(None) or path.endswith(".loaded_in"), (name, path)  # no runtime is tried here
            assert any(f"{key}.".startswith(f"{path}.") for key in keys), (name, path)


def test_the_rules_that_each_format_version_saved_make_the_same_model(tmp_path):
    model, stored = between_matmuls("s = Mul (a, a)  b = Floor (s)"), ROOT / "tests" / "stored"
    first, second = (bf16conv.convert(model, rules=stored / each / "rules.toml") for each in ("50fc4f9", "version_2"))
    assert first.model == second.model == bf16conv.convert(model, force_narrow="Floor", narrow_all_io=True).model
    first.save_rules(tmp_path / "r.toml")
    assert (tmp_path / "r.toml").read_text() == (stored / "version_2" / "rules.toml").read_text()


def weights_of(model):
    arrays = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in model.graph.initializer}
    return {name: (a.dtype.name, hashlib.sha256(a.tobytes()).hexdigest()[:12]) for name, a in arrays.items()}


def test_scales_and_levels_that_f0c85da_saved_give_its_plan_and_its_weights():
    result = bf16conv.convert(program.pooling()[0], rules=F0C85DA / "rules.toml")
    narrow, wide = ("conv", "pool", "flat", "large", "last"), ("large/unscale", "norm")
    assert precisions(result) == dict.fromkeys(narrow, "float16") | dict.fromkeys(wide, "float32")
    assert weights_of(result.model) == {
        "w": ("float16", "2529904fdaa5"),
        "b": ("float16", "8444d17196e7"),
        "big": ("float16", "7685fb15a13b"),
        "large/scale": ("float32", "140efb356462"),
        "g": ("float32", "b638277a8690"),
        "v": ("float16", "075fd6bb20c7"),
    }


def test_a_weight_that_f0c85da_scaled_is_not_scaled_twice(tmp_path):
    (rules := tmp_path / "rules.toml").write_text("version = 1\n[scales]\nm = 3")
    original, batch = program.overflowing()
    again = bf16conv.convert(F0C85DA / "scaled.onnx", dtype="float16", rules=rules)
    assert weights_of(again.model) == weights_of(onnx.load(F0C85DA / "scaled.onnx"))
    assert ops(again.model)["Mul"] == 1
    assert bf16conv.diff(original, again, data=batch, tolerance=0.002).passed


def test_the_mul_that_undoes_a_scaling_of_f0c85da_stays_float32_however_often_it_is_converted():
    result = F0C85DA / "scaled.onnx"
    for _ in range(2):
        result = bf16conv.convert(result, dtype="float16", preset="all")
        decision = result.plan.nodes["m/unscale"]
        assert (decision.precision, decision.reason_code) == ("float32", "undoes_scaling")


def test_layers_pair_across_a_scaling_of_f0c85da():
    original, batch = program.overflowing()
    layers = bf16conv.diff(original, F0C85DA / "scaled.onnx", data=batch, layers=True).layers
    assert [layer.node for layer in layers] == ["m", "m/unscale", "norm"]
    assert max(layer.rel_l2 for layer in layers) < 0.002


@pytest.mark.parametrize("converted_before", [False, True])
def test_a_users_mul_is_not_pinned_by_the_name_that_marked_a_scaling(converted_before):
    model = between_matmuls('b = Mul (a, "m/scale")', **{"m/scale": np.float32(8)})
    model.graph.node[0].name, model.graph.node[1].name = "m", "m/unscale"
    if converted_before:
        model = bf16conv.convert(model, dtype="float16", no_fold=True).model
    assert precisions(bf16conv.convert(model, dtype="float16", no_fold=True))["m/unscale"] == "float16"


def test_saved_inputs_of_0_2_0_open_with_their_labels_and_may_be_saved_over(tmp_path):
    stored = shutil.copytree(STORED.with_name("50fc4f9"), tmp_path / "stored")
    report = bf16conv.convert(model := stored / "export/model.onnx", data=stored / "inputs", labels="label").report
    assert report.to_dict()["task"]["samples"] == 3
    assert cli("convert", model, "--save-inputs", stored / "inputs").exit_code == 0


def test_a_folders_record_of_0_2_0_still_tells_its_copies_from_the_users_files(tmp_path):
    stored = shutil.copytree(STORED.with_name("50fc4f9"), tmp_path / "stored")
    command = ("convert", stored / "export", "-o", stored / "folder")
    assert_refused(cli(*command), "model.onnx", "0.2.0")
    (stored / "folder/model.onnx").unlink()
    assert cli(*command).exit_code == 0


def test_a_project_file_of_version_1_opens_with_a_target_table_of_version_2(tmp_path):
    stored = shutil.copytree(STORED.parent, tmp_path / "stored")
    report = bf16conv.convert_project(stored / "project_1/bf16conv.toml").models["dist/model.onnx"].to_dict()
    assert (report["verdict"], report["tolerance"], report["dtype"]) == ("pass", {"y": 0.01}, "float16")
    assert (report["conversion"]["target"], report["conversion"]["narrow_share"]) == ("npu", 1)


def test_a_report_still_has_every_key_of_version_2():
    today = bf16conv.tune(DIGITS / "model.onnx", data=DIGITS / "data", tolerance=0.002, layers=True).report.to_dict()
    assert kinds_by_path(json.loads((STORED.with_name("version_2") / "report.json").read_text())) <= kinds_by_path(
        today
    )
