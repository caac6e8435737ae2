"""A project file converts and gates several models, and skips those that are unchanged."""

import hashlib
import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from exports import encoder_decoder
from folders import files, folder_of
from helpers import assert_refused, cli, mlp, parse, randn, saved, weight
from markdown_it import MarkdownIt

import bf16conv

PROJECT = """version = 1
[defaults]
tolerance = "2%"
data = "samples"
[[model]]
path = "a.onnx"
output = "dist/a.onnx"
rules = "rules.toml"
[[model]]
path = "b.onnx"
output = "dist/b.onnx"
dtype = "float16"
data = "loader.py:batches"
metric = "metric.py:score"
"""
LOADER = "import numpy, pathlib\ndef batches():\n    yield numpy.load(pathlib.Path(__file__).with_name('own.npy'))\n"


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.setattr("sys.path", [*sys.path])
    monkeypatch.delitem(sys.modules, "scoring", raising=False)
    texts = {
        "bf16conv.toml": PROJECT,
        "rules.toml": "version = 2\n",
        "loader.py": LOADER,
        "metric.py": "from scoring import score\n",
        "scoring.py": "def score(outputs, batch):\n    return 1.0\n",
    }
    folder = folder_of(tmp_path / "team", {"a.onnx": mlp(), "b.onnx": mlp(), "samples": None, **texts})
    np.savez(folder / "samples/0.npz", x=randn(4, 32))
    np.save(folder / "own.npy", randn(4, 32))
    return folder / "bf16conv.toml"


def append(path, text="\n# changed\n"):
    path.write_bytes(path.read_bytes() + text.encode())


def sha256(path):
    return hashlib.sha256(Path(path).read_bytes()).hexdigest()


def test_each_model_gets_what_its_own_command_would(project, tmp_path):
    assert bf16conv.convert_project(project).verdicts == {"dist/a.onnx": "pass", "dist/b.onnx": "pass"}
    flags = ("--data", project.with_name("samples"), "--tolerance", "2%", "-o", tmp_path / "alone.onnx")
    assert cli("convert", project.with_name("a.onnx"), *flags).exit_code == 0
    assert sha256(tmp_path / "alone.onnx") == sha256(project.parent / "dist/a.onnx")


def test_unchanged_models_are_skipped_wherever_the_project_lies_and_are_still_reported(project, tmp_path):
    cli("convert", project, "--json", tmp_path / "first.json")
    moved = shutil.copytree(project.parent, tmp_path / "checkout") / project.name
    sys.modules.pop("scoring"), sys.path.remove(str(project.parent))
    before = files(moved.parent / "dist")
    reports = [word for form in ("json", "markdown", "html") for word in (f"--{form}", tmp_path / f"second.{form}")]
    done = cli("convert", moved, *reports)
    first, second = (json.loads((tmp_path / f"{name}.json").read_text())["models"] for name in ("first", "second"))
    assert (done.exit_code, files(moved.parent / "dist")) == (0, before)
    assert second == [each | {"skipped": True} for each in first]
    for text in (done.stdout, (tmp_path / "second.markdown").read_text(), (tmp_path / "second.html").read_text()):
        assert "dist/a.onnx" in text and "dist/b.onnx" in text


CHANGES = {
    "source": ("a", lambda at: saved(mlp(18), at / "a.onnx")),
    "batch": ("a", lambda at: np.savez(at / "samples/0.npz", x=randn(4, 32, seed=1))),
    "new batch": ("a", lambda at: np.savez(at / "samples/1.npz", x=randn(4, 32))),
    "new batch in capitals": ("a", lambda at: shutil.copy(at / "samples/0.npz", at / "samples/1.NPZ")),
    "rule file": ("a", lambda at: append(at / "rules.toml")),
    "result": ("a", lambda at: saved(mlp(), at / "dist/a.onnx")),
    "lost result": ("b", lambda at: (at / "dist/b.onnx").unlink()),
    "option": ("b", lambda at: append(at / "bf16conv.toml", "no_fold = true\n")),
    "loader": ("b", lambda at: append(at / "loader.py")),
    "what the loader reads": ("b", lambda at: np.save(at / "own.npy", randn(4, 32, seed=1))),
    "metric": ("b", lambda at: append(at / "metric.py")),
    "what the metric imports": ("b", lambda at: append(at / "scoring.py")),
    "damaged record": ("ab", lambda at: append(at / ".bf16conv.passed.json")),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_runs_its_model_again_and_no_other(change, project):
    bf16conv.convert_project(project)
    again, make = CHANGES[change]
    make(project.parent)
    assert list(bf16conv.convert_project(project).models) == [f"dist/{name}.onnx" for name in again]


def test_a_module_that_a_metric_imports_only_when_called_counts_too(project):
    project.with_name("metric.py").write_text("def score(outputs, batch):\n    import scoring\n    return 1.0\n")
    bf16conv.convert_project(project)
    sys.modules.pop("scoring")
    append(project.with_name("scoring.py"))
    assert bf16conv.convert_project(project).skipped == ["dist/a.onnx"]


def test_a_path_may_be_written_as_on_windows(project):
    project.write_text(PROJECT.replace('"dist/a.onnx"', r"'dist\a.onnx'"))
    assert bf16conv.convert_project(project).passed and (project.parent / "dist/a.onnx").exists()


def test_another_version_runs_all_again(project, monkeypatch):
    bf16conv.convert_project(project)
    monkeypatch.setattr(bf16conv, "__version__", "9.9")
    assert bf16conv.convert_project(project).skipped == []


def test_a_recorded_verdict_that_is_no_pass_runs_again(project):
    bf16conv.convert_project(project)
    record = project.with_name(".bf16conv.passed.json")
    record.write_text(record.read_text().replace('"pass"', '"unverified"'))
    assert bf16conv.convert_project(project).skipped == []


def test_a_failure_stops_no_other_model_and_is_never_skipped(project):
    project.write_text(PROJECT.replace('rules = "rules.toml"', "tolerance = 0"))
    assert [cli("convert", project).exit_code for _ in range(2)] == [1, 1]
    report = bf16conv.convert_project(project)
    assert (report.verdicts["dist/a.onnx"], report.skipped) == ("fail", ["dist/b.onnx"])


def test_a_broken_model_stops_no_other_and_exits_as_bad_input(project):
    project.with_name("a.onnx").write_text("no model")
    assert cli("convert", project).exit_code == 2
    report = bf16conv.convert_project(project)
    assert (report.passed, list(report.errors), report.skipped) == (False, ["dist/a.onnx"], ["dist/b.onnx"])


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("version = 1", "version = 2", ["version 2"]),
        ('dtype = "float16"', 'dtpye = "float16"', ["model 2", "'dtype'"]),
        ('dtype = "float16"', 'dtype = "half"', ["model 2", "half"]),
        ('dtype = "float16"', "tune = 'yes'", ["model 2", "tune"]),
        ('dtype = "float16"', "tolerance = 'one'", ["model 2", "tolerance", "one"]),
        ('dtype = "float16"', "no_verify = true", ["model 2", "--no-verify"]),
        ('dtype = "float16"', "no_fold = true\nno-fold = false", ["model 2", "twice"]),
        ('"b.onnx"', '"c.onnx"', ["model 2", "c.onnx"]),
        ("loader.py:batches", "missing.npz", ["model 2", "missing.npz"]),
        ("dist/b.onnx", "dist/a.onnx", ["model 2", "two outputs"]),
        ("dist/a.onnx", "b.onnx", ["model 1", "overwrite"]),
        ('"2%"', "2", ["model 1", '"2%"']),
        ('"2%"', '["1%", "2%"]', ["model 1", "two tolerances"]),
        ('"samples"', "[]", ["model 1", "data is empty"]),
        ("dist/b.onnx", r"dist\new.onnx", ["model 2", "backslash"]),
        ("[defaults]", "[default]", ["'defaults'"]),
    ],
)
def test_the_whole_file_is_checked_before_any_work(old, new, words, project):
    project.write_text(PROJECT.replace(old, new))
    assert_refused(cli("convert", project), *words)
    assert not (project.parent / "dist").exists()


def test_an_option_beside_the_file_is_not_dropped(project):
    assert_refused(cli("convert", project, "--tune"), "--tune")


def test_a_folder_in_a_project_and_tables_as_values(tmp_path):
    encoder_decoder(tmp_path / "speech")
    text = 'version = 1\n[[model]]\npath = "speech"\ntolerance = {logits = "5%"}\nshape = {features = [1, 6, 32]}\n'
    (project := tmp_path / "p.toml").write_text(text, "utf-8-sig", newline="\r\n")
    first = bf16conv.convert_project(project)
    assert first.models["speech.bf16/decoder_model.onnx"].to_dict()["tolerance"] == {"logits": 0.05}
    assert len(bf16conv.convert_project(project).skipped) == len(first.models) == 4
    (tmp_path / "speech.bf16/config.json").unlink()
    assert not bf16conv.convert_project(project).skipped


def test_the_example_passes(tmp_path):
    examples = shutil.copytree(Path(__file__).parents[2] / "examples", tmp_path / "examples")
    report = bf16conv.convert_project(examples / "bf16conv.toml")
    assert list(report.verdicts.values()) == ["pass", "pass"]


def test_the_proof_names_the_files_and_the_data(tmp_path):
    model = saved(mlp(), tmp_path / "m.onnx", save_as_external_data=True, location="weights")
    proofs = []
    for seed, command in ((0, "convert"), (0, "diff"), (1, "diff")):
        np.savez(tmp_path / "x.npz", x=randn(4, 32, seed=seed))
        result = ["-o"] * (command == "convert") + [tmp_path / "r.onnx"]
        cli(command, model, *result, "--data", tmp_path / "x.npz", "--json", tmp_path / "r.json")
        proofs.append(json.loads((tmp_path / "r.json").read_text())["proof"])
    for proof in proofs:
        assert proof["original"] == {name: sha256(tmp_path / name) for name in ("m.onnx", "weights")}
        assert proof["converted"] == {name: sha256(tmp_path / name) for name in ("r.onnx", "r.onnx.data")}
        assert proof["version"] == bf16conv.__version__
    assert proofs[0]["data"] == proofs[1]["data"] != proofs[2]["data"]


def test_a_program_gets_the_hash_of_what_it_saves_and_none_of_a_file_that_has_changed(tmp_path):
    result = bf16conv.convert(path := saved(mlp(), tmp_path / "m.onnx"))
    saved(mlp(18), tmp_path / "other.onnx").replace(path)
    result.save(tmp_path / "r.onnx")
    proof = result.report.to_dict()["proof"]
    assert (proof["original"], list(proof["converted"].values())) == ({}, [sha256(tmp_path / "r.onnx")])


def test_names_stay_text_in_markdown(tmp_path):
    name = "<img src=x> | [a](b) `` **c** @team \\\\| ```\n# d"
    model = parse("(float[4, 32] x) => (float[4, 32] y) { y = MatMul (x, w) }", w=weight(32, 32))
    model.graph.output[0].name = model.graph.node[0].output[0] = name
    cli("convert", saved(model, tmp_path / "[m](n)|.onnx"), "--tolerance", "0", "--markdown", tmp_path / "s.md")
    tokens = MarkdownIt("commonmark").enable("table").parse((tmp_path / "s.md").read_text())
    inline = [child for token in tokens for child in token.children or ()]
    assert [token.type for token in tokens].count("td_open") == 4
    assert {child.type for child in inline} == {"text", "code_inline", "strong_open", "strong_close"}
    holders = [each.type for each in (*tokens, *inline) if each.type != "inline" and "@team" in each.content]
    assert sorted(holders) == ["code_inline", "fence"]


def test_githubs_summary_keeps_what_the_step_wrote_before(tmp_path, monkeypatch):
    (summary := tmp_path / "summary").write_text("# Models\n")
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", str(summary))
    cli("diff", model := saved(mlp(), tmp_path / "m.onnx"), model, "--markdown", summary)
    assert summary.read_text().startswith("# Models\n\n### bf16conv")


@pytest.mark.parametrize("kind", ["unrelated", "encoder-decoder"])
def test_a_folder_takes_the_data_that_it_saved(kind, tmp_path):
    other = parse("(float[2, 8] z) => (float[2, 8] y) { y = MatMul (z, w) }", w=weight(8, 8))
    folder = tmp_path / "export"
    folder_of(folder, {"a.onnx": mlp(), "in/b.onnx": other}) if kind == "unrelated" else encoder_decoder(folder)
    cli("convert", folder, "--save-inputs", data := tmp_path / "data", "--json", tmp_path / "first.json")
    assert cli("convert", folder, "--data", data, "--json", tmp_path / "second.json").exit_code == 0
    first, second = (json.loads((tmp_path / f"{name}.json").read_text())["models"] for name in ("first", "second"))
    assert [each["batches"] for each in first] == [each["batches"] for each in second]
    assert not any(each["synthetic"] for each in second)
    shutil.rmtree(data / ("a" if kind == "unrelated" else "decoder_model"))
    assert cli("convert", folder, "--data", data).exit_code == (2 if kind == "unrelated" else 0)
