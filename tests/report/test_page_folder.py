"""A folder's page, in a real browser."""

import re

import onnx
import pytest
from helpers import between_matmuls, mlp, saved
from pages import NETWORK, cells, copied, drifting, facts, fragile, is_in_view, long_model, printed

import bf16conv


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    """The folder, and its report. The model that fails is last by name, and its first output is fine."""
    folder = tmp_path_factory.mktemp("page") / "export"
    folder.mkdir()
    bad = fragile()
    bad.graph.output.insert(0, onnx.helper.make_tensor_value_info("a", onnx.TensorProto.FLOAT, [4, 32]))
    bad.graph.node.append(onnx.helper.make_node("Neg", ["y"], ["z"]))
    bad.graph.output.append(onnx.helper.make_tensor_value_info("z", onnx.TensorProto.FLOAT, [4, 32]))
    for name, model in {"a_good": mlp(), "b_forced": drifting()[0], "c_bad": bad}.items():
        saved(model, folder / f"{name}.onnx")
    report = bf16conv.convert_folder(folder, force_narrow="*", tolerance=0.03, layers=True)
    return folder, report


def test_failing_models_come_first_with_their_worst_output(written, show):
    page = show(written[1])
    names, verdicts, errors, outputs, _ = zip(*cells(page, "#models"), strict=True)
    assert names == ("c_bad.onnx", "b_forced.onnx", "a_good.onnx")
    assert (verdicts[0], outputs[0]) == ("Failed", "y") and float(errors[0].removesuffix("%")) > 3
    assert [text.partition(":")[0] for text in page.locator(".banner h2").all_inner_texts()] == list(names)
    assert page.locator(NETWORK).count() == 3


def test_the_banner_speaks_for_all_the_models(written, show):
    folder, report = written
    page = show(report)
    said, problems = facts(page), page.locator("header li").all_inner_texts()
    assert "synthetic" in said["Evidence"]
    assert "ONNX Runtime on a CPU" in said["Not on"]
    assert said["Tolerance"] == "The relative error must be at most 3%."
    assert "b_forced.onnx: " in said["Notes"]
    findings = {model["name"]: model["findings"] for model in report.to_dict()["models"]}
    assert len(findings["c_bad.onnx"]) > 1
    assert set(problems) == {f"{name}: {finding}" for name, each in findings.items() for finding in each}
    assert copied(page).startswith(f"bf16conv convert {folder} ")


def test_each_model_that_does_not_load_is_named_with_its_own_obstacle(show, tmp_path):
    (folder := tmp_path / "export").mkdir()
    unsigned = between_matmuls("u = Cast <to = 12> (a)  b = Cast <to = 1> (u)")
    unique = between_matmuls("u = Unique (a)  m = ReduceMax (u)  b = Add (a, m)")
    for name, model in {"fine": mlp(), "unsigned": unsigned, "unique": unique}.items():
        saved(model, folder / f"{name}.onnx")
    page = show(bf16conv.convert_folder(folder, tolerance=0.5))
    said = facts(page)
    assert re.findall(r"TensorRT \(for (\S+): has no (\w+)", said["Not on"]) == [
        ("unique.onnx", "Unique"),
        ("unsigned.onnx", "uint32"),
    ]
    assert "TensorRT" not in said["Should load on"] and "Loads on" not in said  # none was tried
    for name in ("fine", "unsigned", "unique"):
        own = facts(page, f".banner:has(h2:has-text('{name}.onnx'))")
        assert ("TensorRT" in own["Not on"], "TensorRT" in own["Should load on"]) == (name != "fine", name == "fine")


def test_a_model_says_where_it_does_not_load_even_if_no_other_does(written, show):
    page = show(written[1])
    assert "ARM64" in facts(page, "#model-3 .banner")["Not on"]


def test_no_models_own_command_writes_over_the_folders_reports(written):
    found = written[1].to_dict()
    assert found["next_step"] and not any(model["next_step"] for model in found["models"])


def test_every_models_findings_are_printed_before_the_long_tables(show, tmp_path):
    (folder := tmp_path / "export").mkdir()
    for name in "ab":
        saved(long_model(60), folder / f"{name}.onnx")
    page = show(bf16conv.convert_folder(folder, tolerance=1e-5, layers=True))
    banners, rows = printed(page, ".banner h2", "td.op")
    assert len(banners) == 2 and len(rows) > 2 and banners[-1] <= rows[0]
    assert page.locator(".tensors h2").all_inner_texts() == ["Nodes of a.onnx", "Nodes of b.onnx"]


def test_a_model_has_a_way_back_to_the_list(written, show):
    page = show(written[1])
    page.click("#models a:text('b_forced.onnx')")
    assert is_in_view(page.locator("#model-2 .banner h2"))
    page.locator("#nodes-2").scroll_into_view_if_needed()
    back = page.locator("#model-2 nav a")
    assert is_in_view(back)
    back.click()
    assert is_in_view(page.locator("#models h2"))
