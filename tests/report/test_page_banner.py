"""The top of the page, in a real browser: can it ship, on what evidence, and where does it not load?"""

import hashlib
import json
import re
from pathlib import Path

import numpy as np
import pytest
from decoders import decoder
from exports import embedder, text_export
from helpers import carelessly, cli, compared, mlp, parse, randn, saved, weight
from pages import DATA, NETWORK, copied, drifting, facts, fragile, words_of

import bf16conv


@pytest.mark.parametrize(
    ("flags", "mends_with"),
    [(["--force-narrow", "*"], "--keep-fp32"), (["--force-narrow", "*", "--metric", "max_abs"], "--keep-fp32")],
)
def test_the_copied_command_mends_the_model(flags, mends_with, show, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    saved(fragile(), Path("my model.onnx"))
    np.savez("my data.npz", x=randn(4, 32))
    checking = [
        "--data",
        "my data.npz",
        "--json",
        "r.json",
        "--tolerance",
        "0.03",
        "--target",
        "openvino,INFERENCE_PRECISION_HINT=f32",
    ]
    done = cli("convert", "my model.onnx", "-o", "out.onnx", *checking, *flags, "--html", "r.html")
    assert done.exit_code == 1

    def error():
        return bf16conv.diff("my model.onnx", "out.onnx", data="my data.npz").outputs[0].rel_l2

    before, page = error(), show(tmp_path / "r.html")
    assert page.inner_text("h1") == "Failed"
    assert "misses the tolerance" in page.inner_text("header")
    command = copied(page)
    assert mends_with in command
    assert command in done.stdout
    assert cli(*words_of(command)).exit_code == 0
    assert error() < min(before / 5, 0.03)
    assert show(tmp_path / "r.html").inner_text("h1").startswith("Passed")
    assert json.loads(Path("r.json").read_text())["verdict"] != "fail"


def test_the_command_renews_a_report_that_a_program_saved(show, tmp_path):
    path, page = saved(mlp(), tmp_path / "m.onnx"), tmp_path / "my report.html"
    np.savez(data := tmp_path / "x.npz", **DATA)
    report = bf16conv.diff(path, bf16conv.convert(path), data=data, tolerance=0.003)
    report.save_html(page)
    report.save_json(as_json := tmp_path / "r.json")
    assert json.loads(as_json.read_text())["next_step"]["command"][-2:] == [
        "--json",
        str(as_json),
    ]
    assert cli(*words_of(copied(show(page)))).exit_code == 0
    assert show(page).inner_text("h1").startswith("Passed")


def test_the_banner_names_the_data(show, tmp_path):
    np.savez(path := tmp_path / "x.npz", **DATA)
    assert facts(show(bf16conv.diff(mlp(), mlp(), data=path)))["Data"] == str(path)
    assert "Data" not in facts(show(bf16conv.diff(mlp(), mlp())))
    (texts := tmp_path / "a.csv").write_text("id,body\n" + "x,good\n" * 11)
    said = facts(show(bf16conv.convert_folder(text_export(tmp_path / "export", embedder()), data=texts)))
    assert "11 texts from the column 'body'" in said["Data"] and "11 texts" not in said.get("Notes", "")


def test_the_page_names_the_files_and_the_data_that_it_holds_for(show, tmp_path):
    np.savez(data := tmp_path / "x.npz", **DATA)
    reports = ["--html", tmp_path / "r.html", "--json", tmp_path / "r.json"]
    cli("convert", saved(mlp(), tmp_path / "m.onnx"), "--data", data, *reports)
    page, proof = show(tmp_path / "r.html", width=360), json.loads((tmp_path / "r.json").read_text())["proof"]
    said = facts(page, ".proof")
    for side, name in {"Original": "m.onnx", "Converted": "m.bf16.onnx"}.items():
        assert said[side].split() == [hashlib.sha256((tmp_path / name).read_bytes()).hexdigest(), name]
    assert proof["data"] in said["Batches"] and said["When"] == f"{proof['date']}, with bf16conv {bf16conv.__version__}"
    assert page.evaluate("document.documentElement.scrollWidth") == 360
    assert facts(show(bf16conv.diff(mlp(), mlp())), ".proof")["Original"].startswith("No sum")


def test_a_check_that_ends_at_a_plugin_is_no_ground_to_ship(show):
    text = "(float[4, 32] x) => (float[4, 32] y) { a = MatMul (x, w)  y = custom.Plugin (a) }"
    page = show(bf16conv.convert(parse(text, w=weight(32, 32)), data=DATA).report)
    assert page.inner_text(".answer").startswith("Do not ship it yet: only a part was compared")


def test_a_lists_rows_are_counted_and_the_chart_says_that_it_does_not_match_them(show):
    head = "(float[40] a, float[40] b, float[40, 4] rows) => (float[20] top, float[20, 4] y)"
    models = [parse(f"{head} {{ top, at = TopK ({x}, k)  y = Gather (rows, at) }}", k=[20]) for x in "ab"]
    scores = np.linspace(1, 0.9, 40, dtype="f")
    data = {"a": scores, "b": scores[[*range(19), 20, 19, *range(21, 40)]], "rows": randn(40, 4)}
    page = show(bf16conv.diff(*models, data=data, layers=True))
    assert re.findall(r"\d+", facts(page)["Rows"]) == ["19", "1", "1"]
    assert "compared in place" in page.inner_text(f".charted:has({NETWORK})")


def test_webgpu_is_said_to_mean_a_browser_once(show):
    result = bf16conv.convert(mlp(), target="ort-webgpu")
    for converted in (result, result.model):  # with and without the list of runtimes
        assert show(bf16conv.diff(mlp(), converted)).inner_text("header").count("in a browser") == 1


def test_the_tolerance_that_it_meets_is_no_condition(show):
    assert "--tolerance" not in show(compared([[1.0]], [[1.0]])).inner_text("body")
    text = show(compared([[1.0]], [[1.00123]])).inner_text("main")
    assert "The tightest limit that it meets is --tolerance 0.13%" in text


def test_the_command_after_a_diff_leaves_the_other_tools_model_alone(tmp_path):
    original, other = saved(fragile(), tmp_path / "m.onnx"), saved(carelessly(fragile()), tmp_path / "other.onnx")
    np.savez(data := tmp_path / "x.npz", x=randn(4, 32))
    assert (
        f"-o {tmp_path}/m.mended.onnx --data {data} --tolerance 2% --tune"
        in cli("diff", original, other, "--data", data).stdout
    )


def test_a_pass_has_conditions_and_says_where_it_does_not_load(show):
    data = DATA | {"label": bf16conv.run(mlp(), DATA)["y"].argmax(1)}
    report = bf16conv.diff(mlp(), bf16conv.convert(mlp()), data=data, labels="label", tolerance=0.009000000000000001)
    page = show(report)
    assert page.inner_text(".answer").startswith("You can ship it if your real inputs are like those checked")
    said = facts(page)
    assert said["Tolerance"] == "The relative error must be at most 0.9%."
    assert f"{report.outputs[0].rel_l2 * 100:.3g}% (relative L2)" in said["Error"]
    assert "100.00% in float32" in said["Task"]
    assert "1 batch" in said["Evidence"]
    assert "ONNX Runtime on a CPU (has no bfloat16 MatMul; use --target ort-cpu)" in said["Not on"]
    assert "TensorRT" in said["Should load on"] and "TensorRT" not in said["Not on"]
    assert "Next step" not in page.inner_text("header")


def test_synthetic_inputs_are_no_ground_to_ship(show):
    page = show(bf16conv.diff(mlp(), bf16conv.convert(mlp()).model))
    assert page.inner_text("h1") == "Passed"
    assert page.inner_text(".answer").startswith("Do not ship it yet: it was checked on synthetic inputs")
    assert "Loads on" not in facts(page)


def test_every_tolerance_is_given_with_what_was_reached(show):
    scores = np.float32([[3, 4]])
    page = show(
        compared([scores], [scores + np.float32([0, 0.05])], metric=["cosine", "max_abs"], tolerance=[0.9999, 0.5])
    )
    assert page.locator("header dt:text-is('Tolerance') + dd p").all_inner_texts() == [
        "The cosine similarity must be at least 99.99%. It is 99.9982%.",
        "The largest absolute error must be at most 0.5. It is 0.05.",
    ]


def test_an_overridden_hazard_and_an_untested_state_are_conditions(show, tmp_path):
    model, data = drifting()
    np.savez(tmp_path / "data.npz", **data)
    flags = ["--data", tmp_path / "data.npz", "--force-narrow", "*", "--json", tmp_path / "r.json"]
    cli("convert", saved(model, tmp_path / "m.onnx"), *flags, "--html", tmp_path / "r.html")
    page, report = show(tmp_path / "r.html"), json.loads((tmp_path / "r.json").read_text())
    (warning,) = (each["text"] for each in report["diagnostics"] if each["code"] == "hazard_overridden")
    assert warning in page.locator("header li").all_inner_texts()
    assert "you accept the warnings below" in page.inner_text(".answer")
    assert "the error does not build up" in page.inner_text(".answer")


def test_an_error_that_builds_up_limits_the_steps(show):
    model, data = drifting()
    result = bf16conv.convert(model, force_narrow="*")
    page = show(bf16conv.diff(model, result, data=data, carry={"next": "state"}, steps=30, tolerance=0.2))
    assert "it runs for no more than 30 steps" in page.inner_text(".answer")
    assert re.match(
        r"The error builds up over 30 steps: 0\.\d+% off at step 1, \d\.\d+% off at step 30", facts(page)["Steps"]
    )
    assert page.locator("[data-chart=steps] .dot").count() == 30


def test_a_decoder_has_its_tokens_and_its_steps_there(show):
    said = facts(show(bf16conv.diff(decoder(), bf16conv.convert(decoder()), generate=4)))
    assert "tokens" in said["Task"]
    assert said["Steps"].startswith("The model was fed its own state for")
