"""Gates on a task that need no script: boxes, entities and a CTC model's words. And metrics that are suspect."""

import json
from pathlib import Path

import numpy as np
import pytest
from exports import codes, export, reported, write_json
from helpers import assert_refused, cli, mlp, parse, randn, rel_l2
from safetensors.numpy import save_file

import bf16conv

DETECTOR = Path(__file__).parents[2] / "examples" / "metrics" / "detector.py"


def models(held):
    """One that gives its inputs a_NAME, and one that gives b_NAME."""
    types = {name: "float" if array.dtype.kind == "f" else "int64" for name, array in held.items()}
    inputs = ", ".join(f"{kind}[] {side}_{name}" for name, kind in types.items() for side in "ab")
    head = f"({inputs}, int64[] mask) => ({', '.join(f'{kind}[] {name}' for name, kind in types.items())})"
    return [parse(f"{head} {{ {' '.join(f'{name} = Identity ({x}_{name})' for name in types)} }}") for x in "ab"]


def fed(before, after, mask=0):
    return {f"{x}_{name}": held[name] for x, held in (("a", before), ("b", after)) for name in held} | {"mask": mask}


def gated(before, after, metric, mask=0, **options):
    return bf16conv.diff(*models(before), data=fed(before, after, mask), metric=metric, **options).to_dict()


def in_folders(tmp_path, before, after, mask=0, extras=None, **files):
    np.savez(tmp_path / "data.npz", **fed(before, after, mask), **extras or {})
    pair = [export(tmp_path / side, model, **files) for side, model in zip("ab", models(before), strict=True)]
    return ("diff", *pair, "--data", tmp_path / "data.npz")


def figures(report):
    return [each["converted"] for each in report["task"]["figures"][:3]]


def scene():
    """Rows of corners, a score and a class: three things, one on the threshold, and much that is none."""
    rows = np.zeros((1, 12, 6), "f")
    rows[0, :, :2] = np.arange(12)[:, None] * 50 + [10, 20]
    rows[..., 2:4], rows[..., 4] = rows[..., :2] + 30, 0.02
    rows[0, :4, 4], rows[0, :, 5] = [0.95, 0.9, 0.8, 0.51], np.arange(12) % 3
    return rows


def centred(rows):
    return np.concatenate([(rows[..., :2] + rows[..., 2:4]) / 2, rows[..., 2:4] - rows[..., :2]], -1)


def shares(rows):
    return (np.eye(3)[rows[..., 5].astype(int)] * (rows[..., 4:5] - 2e-3) + 1e-3).astype("f")


def with_background(rows):
    return np.concatenate([shares(rows), 1 - shares(rows).sum(-1, keepdims=True)], -1)


FORMS = {
    "rows": lambda r: {"y": r},
    "one picture's rows": lambda r: {"y": r[0]},
    "apart": lambda r: {"labels": r[..., 5].astype(int), "scores": r[..., 4], "dets": r[..., :4]},
    "DETR": lambda r: {"logits": np.log(with_background(r)) + 6, "pred_boxes": centred(r) / 700},
    "RT-DETR": lambda r: {"logits": np.log(shares(r) / (1 - shares(r))), "pred_boxes": centred(r) / 700},
    "SSD": lambda r: {"scores": np.roll(with_background(r), 1, -1), "boxes": r[..., :4]},
    "YOLOv5": lambda r: {"y": np.concatenate([centred(r), r[..., 4:5], shares(r) / r[..., 4:5]], -1)},
    "YOLOv8": lambda r: {"y": np.concatenate([centred(r), shares(r)], -1).swapaxes(1, 2)},
}


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_boxes_are_counted_as_matched_lost_and_new(form):
    sound, damaged = scene(), scene()
    sound[0, 3, 4], sound[..., :4] = 0.49, sound[..., :4] + 1
    report = gated(form(scene()), form(sound[:, ::-1]), "boxes")
    assert (report["verdict"] != "fail", figures(report)) == (True, [4, 0, 0])
    assert report["task"]["figures"][3]["converted"] == pytest.approx(29**2 / (2 * 30**2 - 29**2), rel=1e-3)
    damaged[0, 0, :4] += 12  # moved
    damaged[0, 1, 5] = 0  # of another class
    damaged[0, 8] = damaged[0, 2]  # twice
    report = gated(form(scene()), form(damaged), "boxes")
    assert (codes(report)[0], figures(report), report["gates"][0]["figure"]) == ("score_fell", [2, 2, 3], 1 - 2 / 7)


def test_a_box_whose_score_falls_far_is_lost():
    faint = scene()
    faint[0, 0, 4] = 0.55
    assert figures(gated({"y": scene()}, {"y": faint}, "boxes")) == [3, 1, 1]


def test_a_gate_that_compared_nothing_is_not_met():
    empty, tokens = {"y": scene()[:, 4:]}, {"logits": np.eye(3, dtype="f")[[[0, 0]]]}
    for report in (gated(empty, empty, "boxes"), gated(tokens, tokens, "entities")):
        assert (report["verdict"], codes(report)) == ("fail", ["nothing_found"])


def raw_yolox():
    rows = np.concatenate([randn(1, 200, 4), np.random.default_rng(0).random((1, 200, 3), "f")], -1)
    return {"y": rows}


@pytest.mark.parametrize("metric", ["boxes", "entities"])
def test_outputs_that_the_metric_cannot_read_are_refused(metric, tmp_path):
    held = raw_yolox() if metric == "boxes" else {"y": randn(2, 8)}
    assert_refused(cli(*in_folders(tmp_path, held, held), "--metric", metric), f"--metric {metric}", "'y'")


def test_a_folders_summary_has_all_of_a_metrics_figures(tmp_path):
    command = in_folders(tmp_path, {"y": scene()}, {"y": scene()})
    for metric in ("boxes", f"{DETECTOR}:boxes"):
        assert "matched 4, lost 0, new 0" in " ".join(cli(*command, "--metric", metric).stdout.split())


@pytest.mark.parametrize(
    ("own", "other", "verdict", "said"),
    [
        (0.93, 0.9, "fail", ["metric_suspect"]),
        (0.93, 0.93, "warn", ["metric_suspect"]),
        (-0.2, -0.3, "fail", ["metric_suspect"]),
        (30, 31, "warn", ["metric_suspect"]),
        (1 - 1e-6, 0.9, "fail", ["score_fell"]),
        (0, -0.001, "pass", []),
        (100, 100, "pass", []),
    ],
)
def test_a_metric_that_faults_float32_itself_is_suspect(own, other, verdict, said):
    def score(outputs, batch, reference):
        return own if outputs["y"] == reference["y"] else other

    report = gated({"y": np.float32([1])}, {"y": np.float32([1.001])}, score)
    assert (report["verdict"], codes(report), bool(report["next_step"])) == (verdict, said, said == ["score_fell"])


def test_no_search_is_run_or_said_to_succeed_for_a_suspect_metric():
    def score(outputs, batch, reference):
        return 0.93 - 10 * rel_l2(reference["y"], outputs["y"])

    report = bf16conv.tune(mlp(), data={"x": randn(8, 32)}, metric=score).report
    assert (report.verdict, report.to_dict()["tuning"]["trials"], "Tuned:" in str(report)) == ("fail", 0, False)


@pytest.mark.parametrize("config", [{}, {"id2label": {"0": "B-PER", "1": "I-PER", "2": "O"}}])
def test_entities_leave_out_the_background_and_the_padding(config, tmp_path):
    background = [2] * (1 if config else 9)
    before = np.eye(3, dtype="f")[[[0, 0, 0, 1, 2, *background, 0, 2]]]
    after = np.eye(3, dtype="f")[[[0, 0, 0, 2, 1, *background, 1, 0]]]
    mask = np.int64([[1] * (5 + len(background)) + [0, 0]])
    command = in_folders(tmp_path, {"logits": before}, {"logits": after}, mask, config=config)
    done, found = reported(tmp_path, *command, "--metric", "entities", "--tolerance", "39%")
    assert (done.exit_code, figures(found["model"]), found["model"]["task"]["converted"]) == (1, [3, 1, 1], 0.6)
    assert cli(*command, "--metric", "entities", "--tolerance", "40%").exit_code == 0


LETTERS = ["<pad>", "<s>", "</s>", "<unk>", "|", *"ABEHLO"]


def frames(text):
    return {"logits": np.eye(len(LETTERS), dtype="f")[[[LETTERS.index(c) if c != "_" else 0 for c in text]]]}


@pytest.mark.parametrize(
    ("heard", "text", "wer"), [("_HHEL_LLO||BOB", "HELLO BOB", 0), ("HE_LLL_O_|BOB_", "HELO BOB", 0.5)]
)
@pytest.mark.parametrize("labels", [(), ("--labels", "text")])
def test_a_ctc_models_words_are_gated(heard, text, wer, labels, tmp_path):
    files = {
        "config": {"architectures": ["Wav2Vec2ForCTC"], "model_type": "wav2vec2"},
        "vocab": {letter: number for number, letter in enumerate(LETTERS)},
        "tokenizer_config": {"tokenizer_class": "Wav2Vec2CTCTokenizer"},
    }
    command = in_folders(tmp_path, frames("HE_L_L_O_|BOB_"), frames(heard), extras={"text": ["Hello, Bob"]}, **files)
    done, found = reported(tmp_path, *command, "--metric", "wer", *labels)
    generation = found["model"]["generation"]
    assert (done.exit_code, generation["words"]["converted"], generation["words"]["count"]) == (bool(wer), wer, 2)
    assert [generation["texts"][0][side] for side in ("original", "converted")] == ["HELLO BOB", text]
    write_json(command[1], config={})
    assert_refused(cli(*command, "--metric", "wer"), "CTC")


def test_recall_applies_the_dense_modules_that_follow_the_pooling(tmp_path):
    before = randn(40, 4, 8) + np.float32([0, 0, 0, 0, 9, 9, 9, 9])
    after = np.concatenate([before[..., :4], randn(40, 4, 4, seed=1) + 9], -1)
    command = in_folders(tmp_path, {"y": before}, {"y": after})
    modules = {"Transformer": "", "Pooling": "1_Pooling", "Dense": "2_Dense", "Normalize": "3_Normalize"}
    listed = [{"type": f"sentence_transformers.models.{kind}", "path": path} for kind, path in modules.items()]
    (command[1] / "modules.json").write_text(json.dumps(listed))
    (dense := command[1] / "2_Dense").mkdir()
    write_json(dense, config={"activation_function": "torch.nn.modules.activation.Tanh"})

    def run():
        return reported(tmp_path, *command, "--metric", "recall", "--tolerance", "99%")[1]["model"]

    assert codes(run())[:2] == ["neighbours_lost", "module_left_out"]
    for columns, bias, stays in ((slice(4), 0, True), (slice(4, 8), -9, False)):
        stored = {"linear.weight": np.eye(8, dtype="f")[columns], "linear.bias": np.full(4, bias, "f")}
        save_file(stored, dense / "model.safetensors")
        vectors = [np.tanh(side.mean(1)[:, columns] + bias) for side in (before, after)]
        plain, found = gated(*({"y": each} for each in vectors), "recall", tolerance=0.5), run()["neighbours"]
        assert (found["recall"], found["modules"]) == (plain["neighbours"]["recall"], ["2_Dense"])
        assert (found["recall"] == 1) == stays
