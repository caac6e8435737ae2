"""PASSED means that the model still does its job, and honest rounding raises no alarm."""

import json
import re

import numpy as np
import pytest
import subtle
from helpers import assert_refused, carelessly, cli, compared, mlp, parse, randn, rounded, saved, sigmoid, weight

import bf16conv

F = np.float32


def assert_found(report, *words):
    assert report.verdict != "pass"
    assert any(all(word in finding for word in words) for finding in report.findings), report.findings
    assert "tightest limit" not in str(report)


def masked(mask, body):
    text = f"(float[8, 32] x) => (float[8, 32] y) {{ {body}  c = Greater (x, one)  y = Where (c, mask, v) }}"
    return parse(text, mask=F(mask), one=F(1), w=weight(32, 32), big=F(300))


@pytest.mark.parametrize(("mask", "tolerance"), [(-1e9, 1e-6), (-1e4, 0.01), (-1e4, None), (3.4e38, 0.5), (-300, 0.05)])
def test_a_few_huge_values_do_not_hide_the_rest(mask, tolerance):
    report = bf16conv.diff(masked(mask, "v = Identity (x)"), masked(mask, "v = Neg (x)"), tolerance=tolerance)
    assert_found(report, "everything but the values near", "is 200% off", "--tune")
    assert report.verdict == "fail"
    assert report.outputs[0].rel_l2 < 0.02


def test_tuning_does_not_hide_behind_a_mask():
    model = masked(-1e9, "m = MatMul (x, w)  u = Add (m, big)  d = Sub (u, big)  v = MatMul (d, w)")
    tuned = bf16conv.tune(model, data=[{"x": randn(8, 32, seed=seed)} for seed in range(4)])
    (rest,) = (part for part in tuned.report.outputs[0].parts if part.kind == "ordinary values")
    assert (tuned.report.verdict, rest.error < 0.01) == ("pass", True)


def test_a_level_does_not_hide_the_signal():
    model, batch = subtle.forecaster()
    report = bf16conv.diff(model, carelessly(model), data=batch, tolerance=0.01)
    assert_found(report, "'future': the variation", "an offset")
    assert report.outputs[0].rel_l2 < 0.005


@pytest.mark.parametrize(
    "batches",
    [
        [5000 + randn(2, 24, 3).cumsum(1)],
        [300 + randn(40, 1, scale=0.5)],
        [300 + randn(1, 1, seed=seed, scale=0.5) for seed in range(12)],
        [np.stack([randn(50) * 100, 2020 + randn(50, seed=1)], 1)],
    ],
    ids=["along time", "a column", "a sample a batch", "one column of two"],
)
def test_other_levels(batches):
    assert_found(compared(batches, [*map(rounded, batches)]), "an offset")


def test_a_ranking_that_collapses_does_not_pass():
    model, batch = subtle.reranker()
    assert_found(bf16conv.diff(model, carelessly(model), data=batch, tolerance=0.01), "different scores became")


HALF_RELEVANT = sigmoid(np.concatenate([8 + randn(10) / 2, -4 + randn(10)]))


@pytest.mark.parametrize(
    "batches",
    [
        [HALF_RELEVANT],
        [np.stack([HALF_RELEVANT, HALF_RELEVANT[::-1]])],
        [np.stack([1 - HALF_RELEVANT, HALF_RELEVANT], 1)],
        [*HALF_RELEVANT.reshape(20, 1, 1)],
        [np.sort(sigmoid(4 + 3 * randn(300)))],
    ],
    ids=["a list", "a list a row", "two classes", "a score a batch", "a long sorted list"],
)
def test_other_rankings(batches):
    assert_found(compared(batches, [*map(rounded, batches)]), "became one tie")


def test_a_saturated_signal_over_time_is_no_ranking():
    speech = sigmoid(9 * np.sin(np.arange(400) / 20) + 3 + randn(400) / 4)
    assert compared([speech], [rounded(speech)]).verdict == "pass"


@pytest.mark.parametrize("shape", [(4, 32), (1, 1)])
def test_one_loud_batch_does_not_hide_wrong_ones(shape):
    batches = [abs(randn(*shape)) * 1000, *(-abs(randn(*shape, seed=seed)) for seed in range(1, 10))]
    report = compared(batches, [np.maximum(batch, 0) for batch in batches], tolerance=0.01)
    assert_found(report, "100% off")


def test_one_wrong_batch_among_many():
    batches = [randn(4, 8, seed=seed) for seed in range(400)]
    wrong = [batch * F(0.8 if index == 123 else 1) for index, batch in enumerate(batches)]
    assert_found(compared(batches, wrong), "batch 123 is 20% off")


def detections(rows=100, seed=0):
    rng = np.random.default_rng(seed)
    corners = rng.uniform(0, 500, (1, rows, 2))
    return F(np.concatenate([corners, corners + rng.uniform(40, 140, corners.shape), rng.random((1, rows, 1))], -1))


@pytest.mark.parametrize(("axes", "column"), [((0, 1, 2), "[:, :, 4]"), ((0, 2, 1), "[:, 4, :]")])
@pytest.mark.parametrize("rows", [5, 100, 300_000])
def test_large_columns_do_not_hide_a_small_one(rows, axes, column):
    boxes = detections(rows)
    without = boxes * F([1, 1, 1, 1, 0])
    assert_found(compared([boxes.transpose(axes)], [without.transpose(axes)], tolerance=0.01), f"{column} is 100% off")


def test_logits_that_shift_together_are_no_finding():
    level = np.where(np.arange(40) == 7, 0, -80)[:, None]
    logits = F(level + 3 * randn(1, 40, 500))
    assert compared([logits], [rounded(logits + 0.6)], "logits").findings == []
    assert compared([logits], [rounded(logits + 0.6)], "forecast").verdict == "warn"


@pytest.mark.parametrize("shape", [(8, 40), (8, 500), (2, 20, 40), (2, 20, 500), (2, 200, 3, 3)])
@pytest.mark.parametrize("damage", ["shifted", "rounded", "one row shifted"])
def test_a_name_never_decides_whether_an_output_fails(shape, damage):
    first = F(1000 * (1 + np.arange(shape[0])).reshape(-1, *[1] * (len(shape) - 1)) + randn(*shape))
    if damage == "one row shifted":
        first[0] = randn(*shape[1:])
    second = rounded(first) if damage == "rounded" else first + 3
    verdicts = {name: compared([first], [second], name).verdict for name in ("y", "features", "logits", "forecast")}
    assert len({verdict == "fail" for verdict in verdicts.values()}) == 1, verdicts
    assert verdicts["y"] == verdicts["features"]
    assert damage != "rounded" or verdicts["y"] == "fail"


def test_a_small_row_that_is_shifted_is_a_finding_unless_it_holds_scores():
    boxes = detections(1000).transpose(0, 2, 1)
    shifted = boxes + F([0, 0, 0, 0, 0.5])[:, None]
    assert_found(compared([boxes], [shifted], "boxes"), "[:, 4, :]", "a shift of the whole row")
    assert compared([boxes], [shifted], "logits").verdict == "pass"


RAMP = np.linspace(0.2, 0.9, 64)
FAINT = {
    "like rows": RAMP + randn(1, 3, 16, 64, scale=1e-4),
    "like rows of one channel": RAMP + randn(1, 1, 32, 64, scale=1e-4),
    "like columns": RAMP[:, None] + randn(1, 64, 16, scale=1e-4),
    "like samples": RAMP[::8] + randn(32, 8, scale=1e-4),
    "a forecast of several channels": F([1000, 3000, 5000]) + randn(2, 24, 3),
}


@pytest.mark.parametrize("tolerance", [None, 0.02])
@pytest.mark.parametrize("output", FAINT.values(), ids=FAINT)
def test_a_lost_movement_beside_one_that_is_kept_only_warns(output, tolerance):
    report = compared([F(output)], [rounded(output)], tolerance=tolerance)
    assert report.verdict == "warn"
    assert_found(report, "an offset", "That matters if")


@pytest.mark.parametrize(
    "output",
    [
        1000 * np.arange(1, 9)[:, None] + randn(8, 24),
        5000 + randn(2, 24, 3),
        np.stack([randn(50) * 100, 2020 + randn(50, seed=1)], 1),
    ],
    ids=["a level a sample", "channels at one level", "a column of samples that differ"],
)
def test_a_lost_movement_that_is_all_there_is_to_read_fails(output):
    assert compared([F(output)], [rounded(output)]).verdict == "fail"


def test_state_that_is_fed_back_drifts(tmp_path):
    model, batch = subtle.smoother()
    np.savez(data := tmp_path / "d.npz", **batch)
    paths = saved(model, tmp_path / "m.onnx"), saved(carelessly(model), tmp_path / "c.onnx")
    once = cli("diff", *paths, "--data", data).stdout
    assert once.startswith("PASSED")
    assert "--carry new_state=state --steps 100" in once
    done = cli("diff", *paths, "--data", data, "--carry", "new_state=state", "--steps", 500, "--json", tmp_path / "r")
    report = json.loads((tmp_path / "r").read_text())
    assert (done.exit_code, report["notes"], len(report["steps"])) == (1, [], 500)
    assert report["steps"][0]["rel_l2"] < 0.01 < 0.4 < report["steps"][-1]["rel_l2"]
    assert report["steps"][-1]["rel_l2"] == pytest.approx(max(output["rel_l2"] for output in report["outputs"]), 1e-4)


def test_an_error_that_peaks_before_the_last_step():
    text = "(float[4] x, float[4] s) => (float[4] y, float[4] t) { t = Mul (s, half)  e = Mul (s, k)  y = Add (x, e) }"
    models = [parse(text, half=F(0.5), k=F(k)) for k in (1, 2)]
    report = bf16conv.diff(*models, data={"x": randn(4), "s": randn(4)}, carry={"t": "s"}, steps=40)
    assert report.findings[0].startswith("'y': at step 1 the relative error is 50%")


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (("--carry", "state=new_state"), "Write the output first: new_state=state"),
        (("--carry", "new_state=stat"), "Did you mean 'state'"),
        (("--steps", "5"), "--steps needs --carry"),
        (("--outputs", "z*"), "matches no output"),
    ],
)
def test_flags_that_cannot_work_are_refused(flags, cause, tmp_path):
    assert_refused(cli("convert", saved(subtle.smoother()[0], tmp_path / "m.onnx"), *flags), cause)


def test_a_plain_network_is_not_taken_for_a_state():
    assert "--carry" not in str(bf16conv.diff(mlp(), mlp()))


CONDITIONS = {
    "a flag": ("bool[1] flag", "c = Identity (flag)"),
    "a setting": ("int64 flag", "c = Equal (flag, three)"),
    "an integer as a flag": ("int32 flag", "c = Cast <to = 9> (flag)"),
    "the data": ("bool flag", "t = ReduceSum <keepdims = 0> (x)  c = Greater (t, zero)"),
    "a value that is never reached": ("bool flag", "t = ReduceSum <keepdims = 0> (x)  c = Less (t, far)"),
}


def branching(condition, other="Add"):
    flag, decides = CONDITIONS[condition]
    text = f"""(float[4, 32] x, {flag}) => (float[4, 32] y) {{ {decides}
        [pick] y = If (c) <then_branch = a () => (float[4, 32] p) {{ p = MatMul (x, w) }},
            else_branch = b () => (float[4, 32] q) {{ m = MatMul (x, w)  q = {other} (m, m) }}> }}"""
    return parse(text, w=weight(32, 32), three=3, zero=F(0), far=F(1e6))


@pytest.mark.parametrize("condition", list(CONDITIONS)[:4])
def test_synthetic_inputs_take_both_branches(condition):
    model = branching(condition)
    assert bf16conv.diff(model, bf16conv.convert(model)).verdict == "pass"
    assert bf16conv.diff(model, bf16conv.convert(branching(condition, "Sub"))).verdict == "fail"


@pytest.mark.parametrize(
    ("condition", "flag", "other", "verdict"),
    [
        ("a value that is never reached", None, "Add", "warn"),
        ("a flag", [True], "Add", "warn"),
        ("a setting", 3, "Sub", "warn"),
        ("a setting", 3, "Add", "pass"),
    ],
)
def test_nodes_that_never_ran_are_counted(condition, flag, other, verdict):
    data = flag and {"x": randn(4, 32), "flag": flag}
    report = bf16conv.diff(branching(condition), bf16conv.convert(branching(condition, other)), data=data)
    assert (report.verdict, report.to_dict()["never_ran"]) == (verdict, 2)
    assert "2 nodes in 16 bits never ran" in str(report)


def test_a_pass_on_synthetic_inputs_says_what_it_does_not_prove():
    assert "Synthetic inputs do not show" in str(bf16conv.diff(mlp(), mlp()))
    assert "Synthetic inputs do not show" not in str(bf16conv.diff(mlp(), mlp(), data={"x": randn(4, 32)}))


@pytest.mark.parametrize("instead", [0.0, np.inf])
def test_a_nan_that_became_something_else(instead):
    assert compared([[np.nan, 1.0]], [[instead, 1.0]], tolerance=1).findings == ["'y': 1 NaN lost"]


@pytest.mark.parametrize("rare", [True, False])
def test_a_rare_boolean_that_is_lost(rare):
    flags = (np.arange(1000) % 300 == 0) == rare
    assert_found(compared([flags], [np.full(1000, not rare)], tolerance=0.01), f"of 4 that are {rare}, 4 were lost")


def test_a_rare_class_that_is_lost():
    classes = np.where(np.arange(2000) % 100 == 0, 7, np.arange(2000) % 3)
    assert_found(compared([classes], [np.where(classes == 7, 0, classes)]), "of 20 that are 7, 20 were lost")


def test_a_few_close_calls_are_no_finding():
    scores = randn(2000, 10)
    assert compared([scores.argmax(1)], [rounded(scores).argmax(1)]).verdict == "pass"
    assert compared([scores > 1], [rounded(scores) > 1]).verdict == "pass"


@pytest.mark.parametrize("options", [{}, {"atol": 0}, {"metric": "max_abs", "tolerance": 0.5}])
def test_large_integers_are_compared_exactly(options):
    ids = np.full(1000, 2**60)
    report = compared([ids], [ids + (np.arange(1000) == 7)], **options)
    assert (report.verdict, report.outputs[0].max_abs) == ("fail", 1)


def giving(type_name, node):
    return parse(f"(float[2, 2] x) => ({type_name} y) {{ {node} }}")


ZIP = "y = ai.onnx.ml.ZipMap <classlabels_int64s = [{}]> (x)"
PLAIN = ("float[2, 2]", "y = Identity (x)")


@pytest.mark.parametrize(
    ("first", "second", "change"),
    [
        (PLAIN, ("int64[2, 2]", "y = Cast <to = 7> (x)"), "float became int64"),
        (("int64[2, 2]", "y = Cast <to = 7> (x)"), ("int32[2, 2]", "y = Cast <to = 6> (x)"), "int64 became int32"),
        (("seq(float[2, 2])", "y = SequenceConstruct (x)"), PLAIN, "a sequence of float became float"),
        (("seq(map(int64, float))", ZIP.format("1, 2")), ("seq(map(int64, float))", ZIP.format("1, 3")), "labels 1, 3"),
        (PLAIN, ("double[2, 2]", "y = Cast <to = 11> (x)"), None),
        (PLAIN, ("float16[2, 2]", "y = Cast <to = 10> (x)"), None),
    ],
)
def test_a_changed_type_fails_unless_it_is_a_floats_width(first, second, change):
    report = bf16conv.diff(giving(*first), giving(*second), data={"x": [[1, 2], [3, 4]]}, tolerance=0.1)
    assert report.verdict == ("fail" if change else "pass")
    assert not change or change in report.findings[0]


@pytest.mark.parametrize("metric", ["top1", "cosine"])
def test_a_gate_that_was_misread_warns(metric):
    scores = randn(200, 10)
    report = compared(
        [scores], [0 * scores + F(1e-3) * (scores + 9 * randn(200, 10, seed=1))], metric=metric, tolerance=0.01
    )
    assert report.verdict == "warn"
    assert "type --tolerance 99%" in report.findings[0]


@pytest.mark.parametrize(
    ("name", "shape", "shown"),
    [("logits", (2, 5, 9), True), ("y", (5, 9), True), ("y", (2, 5, 9), False), ("embedding", (5, 9), False)],
)
def test_top1_is_shown_only_for_classes(name, shape, shown):
    report = compared([randn(*shape)], [randn(*shape)], name)
    assert ("top-1" in str(report)) == (report.outputs[0].top1 is not None) == shown
    assert compared([randn(*shape)], [randn(*shape)], name, metric="top1", tolerance=1).outputs[0].top1 == 1


def test_a_row_of_nans_agrees_with_nothing():
    (found,) = compared([[[9.0, 1, 1, 1, 1, 1]]], [np.full((1, 6), np.nan)]).outputs
    assert (found.top1, found.top5) == (0, 0)


def test_ties_do_not_put_every_class_among_the_best_five():
    (found,) = compared([np.eye(10)], [np.zeros((10, 10))]).outputs
    assert (found.top1, found.top5) == (0.1, 0.5)


def test_the_distance_between_labels_is_shown_as_no_batchs_error():
    report = compared([np.array([4, 3])] * 2, [np.array([4, 3]), np.array([4, 7])])
    assert report.outputs[0].worst_rel_l2 == 0.8
    assert not re.search(r"80(\.0+)?%", str(report) + report._repr_html_())


def test_an_integer_output_shows_mismatches_and_no_norm():
    text = str(compared([np.arange(100)], [np.minimum(np.arange(100), 98)]))
    assert ("1 of 100" in text, "mismatches" in text, "SNR" in text) == (True, True, False)


def test_some_outputs_can_be_compared_alone():
    more = parse("(float[2, 2] x) => (float[2, 2] y, float[2, 2] extra) { y = Identity (x)  extra = Neg (x) }")
    with pytest.raises(bf16conv.Error, match="only one has 'extra'; choose some with --outputs"):
        bf16conv.diff(giving(*PLAIN), more)
    for models in ((giving(*PLAIN), more), (more, giving(*PLAIN))):
        assert [output.name for output in bf16conv.diff(*models, outputs="y*", layers=True).outputs] == ["y"]
