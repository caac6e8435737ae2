"""Several gates at once, gates that ask for nothing, and the gate on nearest neighbours."""

import shlex
from pathlib import Path

import numpy as np
import pytest
from exports import codes, embedder, export, reported, text_export, write_json
from helpers import assert_refused, cli, compared, mlp, parse, randn, saved

import bf16conv

EXAMPLES = Path(__file__).parents[2] / "examples"
DIGITS = (EXAMPLES / "digits" / "model.onnx", "--data", EXAMPLES / "digits" / "data", "--labels", "label")
MODELS = [parse(f"(float[] a, float[] b, int64[] mask) => (float[] y) {{ y = Identity ({x}) }}") for x in "ab"]


def pair(a, b, mask=0, label=0, **options):
    return bf16conv.diff(*MODELS, data={"a": a, "b": b, "mask": mask, "label": label}, **options)


@pytest.mark.parametrize("order", [1, -1])
def test_every_metric_must_meet_its_own_tolerance(order, tmp_path):
    def run(error, *more):
        gates = [("--metric", "rel_l2", "--tolerance", error), ("--metric", "accuracy", "--tolerance", "1%")][::order]
        return reported(tmp_path, "convert", *DIGITS, "-o", tmp_path / "out.onnx", *gates[0], *gates[1], *more)

    done, found = run("1%")
    assert (done.exit_code, [gate["metric"] for gate in found["gates"]][::order]) == (0, ["rel_l2", "accuracy"])
    tighter = round(found["outputs"][0]["rel_l2"] * 0.8, 6)
    done, found = run(tighter)
    assert (done.exit_code, codes(found)) == (1, ["misses_tolerance", "other_type_passes"])
    assert "tightest limit" not in done.stdout
    mended = reported(tmp_path, *shlex.split(done.stdout.splitlines()[-1])[1:])[1]
    assert [gate["tolerance"] for gate in mended["gates"]] == [gate["tolerance"] for gate in found["gates"]]
    done, found = run(tighter, "--tune")
    assert (done.exit_code, found["outputs"][0]["rel_l2"] <= tighter) == (0, True)


def test_two_functions_of_one_name_are_gated_apart():
    metrics = [lambda outputs, batch: 1.0, lambda outputs, batch: -float(outputs["y"][0])]
    verdicts = [pair([1.0], [1.5], metric=metrics, tolerance=limits).verdict for limits in ([0, 0.6], [0.6, 0.4])]
    assert verdicts == ["pass", "fail"]


def test_tolerances_that_belong_to_no_metric_or_are_overridden(tmp_path):
    path = saved(mlp(), tmp_path / "m.onnx")
    flags = ["--tolerance", "1%", "--tolerance", "y=3%", "--tolerance", "2%"]
    done, found = reported(tmp_path, "diff", path, path, *flags)
    assert (found["tolerance"], "the last wins. Not used: 1%." in done.stdout) == ({"*": 0.02, "y": 0.03}, True)
    assert "last wins" not in cli("diff", path, path, *flags[:4]).stdout
    assert_refused(cli("diff", path, path, "--metric", "rel_l2", "--metric", "max_abs", *flags), "3 tolerances")


def test_a_tolerance_that_names_another_models_output_leaves_no_empty_gate(tmp_path):
    folder = export(tmp_path / "export", mlp())
    saved(parse("(float[2] x) => (float[2] z) { z = Relu (x) }"), folder / "other.onnx")
    assert cli("diff", folder, folder, "--metric", "cosine", "--tolerance", "y=99%").exit_code == 0


@pytest.mark.parametrize(("limit", "meant"), [(0.99, "1%"), (1, "1%"), (2, "2%")])
def test_a_tolerance_that_allows_ruin_warns(limit, meant):
    scores, labels = np.eye(3)[[0, 1, 2, 0]], [0, 1, 2, 0]
    for metric in ("accuracy", "rel_l2"):
        report = pair(scores, scores * 0.1, label=labels, labels="label", metric=metric, tolerance=limit)
        assert (report.verdict, report.findings[0].endswith(f"you may mean --tolerance {meant}")) == ("warn", True)


@pytest.mark.parametrize(
    ("labels", "verdict"),
    [
        (np.arange(200) % 4, "pass"),
        (np.where(np.arange(200) < 80, np.arange(200) % 4, 0), "pass"),
        (np.where(np.arange(200) < 12, np.arange(200) % 4, np.arange(200) // 4 % 4), "warn"),
        (np.zeros(200), "warn"),
    ],
    ids=["right", "a weak model", "a little luck", "one class"],
)
def test_labels_that_float32_only_guesses_warn(labels, verdict):
    scores = np.eye(4)[np.arange(200) % 4]
    report = pair(scores, scores, label=labels, labels="label", metric="accuracy")
    assert (report.verdict, codes(report.to_dict())) == (verdict, ["labels_by_chance"] * (verdict == "warn"))


def test_a_model_that_always_names_the_commonest_class_is_at_chance():
    scores = np.eye(2)[[0] * 100]
    assert pair(scores, scores, label=[0] * 95 + [1] * 5, labels="label").verdict == "warn"
    assert pair(scores, scores, label=[0] * 100, labels="label").verdict == "pass"


@pytest.mark.parametrize("options", [{}, {"metric": "max_abs", "tolerance": 0}, {"metric": "cosine", "tolerance": 1}])
def test_no_tolerance_is_offered_for_a_ruined_model(options):
    exact, noise = randn(20, 8), randn(20, 8, seed=1)
    assert "tightest limit" in str(compared([exact], [exact + noise * 0.01], **options))
    assert "tightest limit" not in str(compared([exact], [exact + noise], **options))


def test_a_16_bit_source_is_said_to_be_the_reference():
    source = bf16conv.convert(mlp(), dtype="float16").model
    assert "has float16 weights already" in str(bf16conv.diff(source, bf16conv.convert(source)))
    assert "narrow_reference" not in codes(bf16conv.diff(mlp(), source).to_dict())


def test_labels_can_be_a_file_beside_arrays(tmp_path):
    files = sorted((EXAMPLES / "digits" / "data").iterdir())
    np.save(tmp_path / "y.npy", np.concatenate([np.load(file)["label"] for file in files]))
    command = ("diff", DIGITS[0], *DIGITS[:-1])
    by_key, by_file = (reported(tmp_path, *command, labels)[1]["task"] for labels in ("label", tmp_path / "y.npy"))
    assert by_key == by_file
    assert bf16conv.diff(DIGITS[0], DIGITS[0], data=DIGITS[2], labels=tmp_path / "y.npy").to_dict()["task"] == by_key
    assert_refused(cli(*command, tmp_path / "y.npy", "--json", tmp_path / "y.npy"), "overwrite")


def test_named_figures_are_shown_and_the_first_gates(tmp_path):
    box, twin, other, extra = [100, 100, 120, 120], [101, 100, 121, 120], [300, 310, 330, 340], [0, 0, 9, 9]
    a = np.float32([[[*box, 0.9, 0], [*twin, 0.8, 0], [*twin, 0.7, 1], [*other, 0.8, 0], [*extra, 0.1, 0]]])
    b = np.float32([[[*box, 0.8, 0], [*twin, 0.9, 0], [*twin, 0.45, 1], [*other, 0.1, 0], [*extra, 0.9, 0]]])
    for name in "01":
        np.savez(tmp_path / f"{name}.npz", a=a, b=b, mask=0)
    paths = [saved(model, tmp_path / f"{index}.onnx") for index, model in enumerate(MODELS)]
    metric = f"{EXAMPLES / 'metrics' / 'detector.py'}:boxes"
    done, found = reported(tmp_path, "diff", *paths, "--data", tmp_path, "--metric", metric)
    figures = {each["name"]: (each["original"], each["converted"]) for each in found["task"]["figures"]}
    assert figures == {"agreement": (1, 0.5), "matched": (6, 4), "lost": (0, 2), "new": (0, 2)}
    assert (done.exit_code, "lost: 0 in float32, 2 converted" in done.stdout) == (1, True)


def test_figures_whose_names_change_are_refused():
    with pytest.raises(bf16conv.Error, match="same names"):
        pair([1.0], [2.0], metric=lambda outputs, batch: {str(outputs["y"]): 1})


def nearest(vectors, count):
    unit = vectors / np.linalg.norm(vectors, axis=1, keepdims=True)
    return [set(row[1 : count + 1]) for row in np.argsort(-unit @ unit.T)]


@pytest.mark.parametrize(("samples", "count"), [(300, 10), (13, 3), (5, 1)])
def test_recall_is_the_share_of_neighbours_that_stay(samples, count):
    a = randn(samples, 8)
    b = a + randn(samples, 8, seed=1, scale=0.8)
    share = np.mean([len(x & y) / count for x, y in zip(nearest(a, count), nearest(b, count), strict=True)])
    report = pair(a, b, metric="recall", tolerance=min(share + 0.01, 1)).to_dict()
    assert (report["neighbours"]["recall"], report["neighbours"]["nearest"]) == (pytest.approx(share), count)
    assert (report["verdict"], codes(report)[0]) == ("fail", "neighbours_lost")
    assert pair(a, b, metric="recall", tolerance=share).passed


def test_recall_is_not_met_by_too_few_samples_or_by_collapse_and_not_lost_to_copies():
    def verdict(a, b):
        return pair(a, b, metric="recall", tolerance=0.9).verdict

    copies = np.repeat(randn(3, 8), 10, 0)
    assert verdict(copies, copies + randn(30, 8, scale=1e-3)) == "pass"
    assert verdict(randn(4, 8), randn(4, 8)) == verdict(randn(1, 8), randn(1, 8)) == "fail"
    assert verdict(randn(30, 8), np.ones((30, 8))) == verdict(randn(30, 8), np.zeros((30, 8))) == "fail"
    with pytest.raises(bf16conv.Error, match="needs a tolerance"):
        pair(copies, copies, metric="recall")
    with pytest.raises(bf16conv.Error, match="a vector for each sample"):
        verdict(randn(9, 1), randn(9, 1))


@pytest.mark.parametrize(
    ("settings", "read"),
    [
        ({}, [0, 1, 2]),
        ({"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False}, [0]),
        ({"pooling_mode": "lasttoken"}, [2]),
        ({"pooling_mode_max_tokens": True}, [0, 1, 2]),
    ],
)
def test_recall_pools_as_the_folder_says(settings, read, tmp_path):
    (folder := export(tmp_path / "export", MODELS[0]) / "1_Pooling").mkdir()
    write_json(folder, config=settings)
    a, counts = randn(40, 4, 8), []
    for token in range(4):
        b = np.where(np.arange(4)[:, None] == token, randn(40, 4, 8, seed=1), a)
        data = {"a": a, "b": b, "mask": np.tile([1, 1, 1, 0], (40, 1))}
        counts.append(
            not bf16conv.diff(folder.parent / "model.onnx", MODELS[1], data=data, metric="recall", tolerance=1).passed
        )
    assert np.flatnonzero(counts).tolist() == read


def test_recall_from_a_table_fails_a_damaged_model_and_is_what_tuning_seeks(tmp_path):
    good, damaged = (text_export(tmp_path / f"e{seed}", embedder(seed)) for seed in (0, 1))
    rows = np.random.default_rng(0).integers(10, 50, (200, 2))
    (data := tmp_path / "a.csv").write_text("text\n" + "".join(f"w{a} w{b}\n" for a, b in rows))
    gate = ("--data", data, "--metric", "recall", "--tolerance")
    done, found = reported(tmp_path, "convert", good, *gate, "90%")
    assert (done.exit_code, 0.9 < found["model"]["neighbours"]["recall"] < 1) == (0, True)
    assert cli("diff", good, damaged, *gate, "90%").exit_code == 1
    done, found = reported(tmp_path, "convert", good, *gate, "100%", "--tune")
    assert (done.exit_code, "At best, recall was 99" in done.stdout) == (1, True)
