"""A project's page, in a real browser."""

import json
from pathlib import Path

import numpy as np
import pytest
from helpers import cli, mlp, randn, saved
from pages import cells, copied, facts, words_of

import bf16conv

GOOD = '[[model]]\npath = "good.onnx"\ndata = "x.npz"\ntarget = "ort-cuda"\n'
TIGHT = '[[model]]\npath = "tight.onnx"\ndata = "x.npz"\ntolerance = "0.2%"\n'


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.savez("x.npz", x=randn(4, 32))
    for name in ("good", "tight"):
        saved(mlp(), f"{name}.onnx")


def write(*entries):
    Path("p.toml").write_text("version = 1\n" + "".join(entries))


def test_every_model_is_listed_whether_it_ran_was_skipped_or_is_broken(show):
    write(GOOD)
    first = bf16conv.convert_project("p.toml").to_dict()["models"][0]
    Path("broken.onnx").write_text("no model")
    write(GOOD, TIGHT, '[[model]]\npath = "broken.onnx"\n')
    page = show(report := bf16conv.convert_project("p.toml"))
    assert [row[:2] for row in cells(page, "#models")] == [
        ["tight.bf16.onnx", "Failed"],
        ["broken.bf16.onnx", "Failed"],
        ["good.bf16.onnx", "Passed"],
    ]
    assert report.errors["broken.bf16.onnx"] in page.inner_text("header .problems")
    assert facts(page)["Data"] == "tight.bf16.onnx: x.npz"  # nothing is said of those that did not run
    assert "not checked again" in page.inner_text("#model-3")
    assert first["proof"]["converted"]["good.bf16.onnx"] in facts(page, "#model-3 .proof")["Converted"]


def test_a_skipped_model_keeps_its_conditions(show):
    write('[[model]]\npath = "good.onnx"\n')
    first, second = (bf16conv.convert_project("p.toml") for _ in range(2))
    assert second.skipped and not second.models
    assert show(first).inner_text(".answer") == show(second).inner_text(".answer")
    assert "synthetic" in (page := show(second)).inner_text(".answer")
    assert "ort-cpu" in facts(page, ".banner")["Not on"]


def test_a_model_has_its_own_fix_and_the_projects_command_renews_the_reports(show, tmp_path):
    write(GOOD, TIGHT)
    done = cli("convert", "p.toml", "--html", "r.html", "--json", "r.json")
    page = show(tmp_path / "r.html")
    page.click("#copy-1")
    page.wait_for_selector("#copy-1:has-text('Copied')")
    assert " --dtype float16 " in page.evaluate("navigator.clipboard.readText()")
    assert "Not on" not in facts(page) and "Not on" in facts(page, "#model-1 .banner")
    command = copied(page)
    assert done.stdout.endswith(f"{command}\n")
    write(GOOD, TIGHT + 'dtype = "float16"\n')
    assert cli(*words_of(command)).exit_code == 0
    assert show(tmp_path / "r.html").inner_text(".answer").startswith("You can ship it")
    assert json.loads(Path("r.json").read_text())["next_step"] is None
