"""Outputs that are lists: their rows are matched before they are compared, and a wrong list still fails."""

import numpy as np
import pytest
from exports import codes
from helpers import parse, randn, weight

import bf16conv
from bf16conv.metrics import matching

CHOOSERS = {
    "TopK": "top, at = TopK (rank, k)",
    "NonZero": "found = NonZero (rank)  at = Squeeze (found, zero)",
    "a cut": "top, all = TopK (rank, k)  big = Sign (top)  n = ReduceSum (big)  m = Cast <to = 7> (n)"
    "  at = Slice (all, zero, m)",
    "nothing": "count = Shape (rank)  n = Squeeze (count)  at = Range (none, n, one)",
}
TYPES = {"f": "float", "i": "int64", "U": "string"}


def lists(before, after, chooser="TopK", axis=0, **options):
    """A report on a model that chooses the rows `before`, and one that gives `after`. Each may be several batches."""
    before, after = ([side] if isinstance(side, dict) else side for side in (before, after))
    types = {name: TYPES[array.dtype.kind] for name, array in before[0].items()}
    inputs = ", ".join(f"{kind}[] {side}_{name}" for name, kind in types.items() for side in "ab")
    head = f"(float[] rank, {inputs}) => ({', '.join(f'{kind}[] {name}' for name, kind in types.items())})"
    count = next(iter(before[0].values())).shape[axis]
    picks = " ".join(f"{name} = Gather <axis = {axis}> (a_{name}, at)" for name in types)
    original = parse(f"{head} {{ {CHOOSERS[chooser]} {picks} }}", k=[count], zero=[0], none=0, one=1)
    other = parse(f"{head} {{ {' '.join(f'{name} = Identity (b_{name})' for name in types)} }}")
    data = [
        {"rank": np.arange(next(iter(a.values())).shape[axis], 0, -1, dtype="f")}
        | {f"{side}_{name}": held[name] for side, held in (("a", a), ("b", b)) for name in types}
        for a, b in zip(before, after, strict=True)
    ]
    return bf16conv.diff(original, other, data=data, **options).to_dict()


def detections(count=40, seed=0):
    rng = np.random.default_rng(seed)
    scores = np.linspace(0.95, 0.3, count, dtype="f")
    return {"boxes": rng.uniform(0, 640, (count, 4)).astype("f"), "scores": scores, "labels": rng.integers(0, 3, count)}


def taken(held, rows):
    return {name: array[rows] for name, array in held.items()}


def with_rows(held, rows, other):
    mask = np.isin(np.arange(len(held["scores"])), rows)
    return {name: np.where(mask.reshape(-1, *[1] * (a.ndim - 1)), other[name], a) for name, a in held.items()}


def counts(report):
    return [[rows[key] for key in ("matched", "lost", "new")] for rows in report["lists"]]


FOUND, OTHERS = detections(), detections(seed=1)


@pytest.mark.parametrize("chooser", ["TopK", "NonZero", "a cut"])
def test_close_calls_are_no_error_and_the_matched_rows_keep_theirs(chooser):
    after = with_rows(taken(FOUND, [1, 0, *range(2, 40)]), [39], OTHERS) | {"scores": FOUND["scores"]}
    after["boxes"] = after["boxes"] * np.float32(1.003)
    report = lists(FOUND, after, chooser, tolerance=0.01)
    assert (report["verdict"], counts(report)) == ("pass", [[39, 1, 1]])
    assert report["lists"][0]["outputs"] == ["boxes", "scores", "labels"]
    assert report["outputs"][0]["rel_l2"] == pytest.approx(0.003, rel=1e-3)
    assert lists(FOUND, after, chooser, tolerance=0.002)["verdict"] == "fail"
    assert lists(FOUND, after, chooser, atol=1e3)["verdict"] == "fail"
    assert lists(FOUND, after, "nothing", tolerance=0.01)["verdict"] == "fail"


SPOILT = {
    "moved": FOUND | {"boxes": FOUND["boxes"] + 150},
    "other things": OTHERS,
    "the boxes of other rows": FOUND | {"boxes": np.roll(FOUND["boxes"], 1, 0)},
    "the labels of other rows": FOUND | {"labels": np.roll(FOUND["labels"], 1)},
    "low scores": FOUND | {"scores": FOUND["scores"] / 2},
    "reversed": taken(FOUND, slice(None, None, -1)),
    "the worst comes first": taken(FOUND, np.roll(np.arange(40), 1)),
    "the best is lost": with_rows(taken(FOUND, [*range(1, 40), 0]), [39], OTHERS),
    "the worse half is wrong": with_rows(FOUND, range(20, 40), OTHERS),
    "one row throughout": taken(FOUND, [0] * 40),
    "each row twice": taken(FOUND, np.arange(40) // 2),
    "a NaN in the last row": with_rows(FOUND, [39], OTHERS | {"boxes": OTHERS["boxes"] * np.nan}),
    "a fifth is missing": taken(FOUND, slice(32)),
    "empty": taken(FOUND, slice(0)),
    "many more": detections(60) | {name: np.concatenate([FOUND[name], OTHERS[name][:20]]) for name in FOUND},
    "one output is shorter": FOUND | {"scores": FOUND["scores"][:39]},
    "a column is missing": FOUND | {"boxes": FOUND["boxes"][:, :3]},
}


@pytest.mark.parametrize("chooser", ["TopK", "NonZero"])
@pytest.mark.parametrize("how", SPOILT)
def test_a_spoilt_list_fails(how, chooser):
    assert lists(FOUND, SPOILT[how], chooser)["verdict"] == "fail"
    assert lists(FOUND, SPOILT[how], chooser, tolerance=0.02)["verdict"] == "fail"


def test_only_a_length_that_the_data_decides_may_change():
    shorter = taken(FOUND, slice(39))
    assert [lists(FOUND, shorter, chooser)["verdict"] for chooser in CHOOSERS] == ["fail", "pass", "pass", "fail"]
    assert lists(taken(FOUND, slice(1)), taken(FOUND, slice(0)), "NonZero")["verdict"] == "fail"


def test_a_wrong_row_in_its_own_place_is_an_error_and_no_exchange():
    report = lists(FOUND, with_rows(FOUND, [7], OTHERS), tolerance=0.02)
    assert (codes(report)[0], counts(report)) == ("misses_tolerance", [[40, 0, 0]])


@pytest.mark.parametrize(("row", "verdict"), [(39, "pass"), (3, "fail")])
def test_only_at_the_cut_may_a_row_give_way_to_its_neighbour(row, verdict):
    after = with_rows(FOUND, [row], FOUND | {"boxes": FOUND["boxes"] + 40})
    assert lists(FOUND, after, tolerance=0.005)["verdict"] == verdict


def test_rows_with_ids_are_matched_however_wrong_they_are():
    points = {"points": np.arange(200).reshape(100, 2), "vectors": randn(100, 8)}
    after = taken(points, slice(1, None))
    assert lists(points, after, "NonZero", tolerance=0.01)["verdict"] == "pass"
    after["vectors"] = after["vectors"] * np.where(np.arange(99) == 70, -1, 1)[:, None].astype("f")
    assert codes(lists(points, after, "NonZero", tolerance=0.01))[0] == "misses_tolerance"


@pytest.mark.parametrize(("chooser", "kept"), [("TopK", 2000), ("NonZero", 1999)])
def test_close_neighbours_do_not_stand_in_for_wrong_rows(chooser, kept):
    scores = np.linspace(2, 1, 2000, dtype="f")
    report = lists({"scores": scores}, {"scores": scores[:kept] * np.float32(1.01)}, chooser)
    assert report["outputs"][0]["rel_l2"] == pytest.approx(0.01, rel=0.01)


@pytest.mark.parametrize(("count", "width"), [(300, 1), (3000, 1), (3000, 4)])
def test_among_many_close_rows_the_order_tells_which_pairs_are_real(count, width):
    rows = randn(count, width)
    kept = np.delete(rows, count // 3, 0)
    sound = lists({"y": rows}, {"y": kept + randn(count - 1, width, scale=0.004)}, "NonZero", tolerance=0.01)
    assert (sound["verdict"], sound["outputs"][0]["rel_l2"]) == ("pass", pytest.approx(0.004, rel=0.15))
    assert lists({"y": rows}, {"y": randn(count - 1, width)}, "NonZero")["verdict"] == "fail"


def test_one_ruined_list_is_not_hidden_by_many_sound_ones():
    batches = [detections(seed=seed) for seed in range(30)]
    report = lists(batches, [taken(batches[0], slice(5)), *batches[1:]], "NonZero")
    assert (codes(report)[0], counts(report)) == ("rows_changed", [[1165, 35, 0]])


def test_each_sample_has_its_own_list_and_ids_alone_keep_their_order():
    ids = np.random.default_rng(0).permutation(1000)[:80].reshape(4, 20)
    close = ids.copy()
    close[0, [8, 9]], close[2, 19] = ids[0, [9, 8]], 1000
    report = lists({"ids": ids}, {"ids": close}, axis=1, tolerance=0.01)
    assert (report["verdict"], counts(report)) == ("pass", [[79, 1, 1]])
    for wrong in (ids[::-1], ids[:, ::-1], ids[:, [1, 0, *range(2, 20)]]):
        assert lists({"ids": ids}, {"ids": wrong}, axis=1, tolerance=0.01)["verdict"] == "fail"


def test_a_new_order_of_rows_that_hold_no_ranking_warns():
    queries = randn(50, 8)
    assert codes(lists({"y": queries}, {"y": queries[::-1]})) == ["rows_reordered"]


def test_an_output_that_counts_the_rows_may_change_with_them():
    def model(least, more):
        text = """(float[N] x) => (float[M] y, int64[1] count) {
            keep = Greater (x, least)  y = Compress (x, keep)  n = Shape (y)  count = Add (n, more) }"""
        return parse(text, least=np.float32(least), more=[more])

    data = {"x": np.random.default_rng(0).permutation(50).astype("f")}
    assert [bf16conv.diff(model(9, 0), model(10, more), data=data).verdict for more in (0, 2)] == ["pass", "fail"]


def test_a_list_that_is_padded_after_suppression_is_matched_without_its_padding():
    def model(least, scale=1.0):
        text = """(float[1, N, 4] x, float[1, 1, N] s) => (float[1, 300, 4] boxes, float[1, 300] scores, int64[1] n) {
            chosen = NonMaxSuppression (x, s, most, iou, least)  at = Gather <axis = 1> (chosen, two)  n = Shape (at)
            more = Sub (most, n)  pads = Concat <axis = 0> (zero, more)  big = Mul (x, scale)
            own = Gather <axis = 1> (big, at)  boxes = Pad (own, pads, "", one)
            flat = Squeeze (s, one)  best = Gather <axis = 1> (flat, at)  scores = Pad (best, pads, "", one) }"""
        floats = {"iou": np.float32([1]), "least": np.float32([least]), "scale": np.float32(scale)}
        return parse(text, 18, most=[300], two=2, zero=[0], one=[1], **floats)

    def run(*changes):
        data = {"x": FOUND["boxes"][None], "s": FOUND["scores"][None, None]}
        report = bf16conv.diff(model(0.31), model(*changes), data=data).to_dict()
        return report["verdict"], counts(report)

    assert run(0.29) == ("pass", [[39, 0, 1]])
    assert run(0.61) == ("fail", [[21, 18, 0]])
    assert run(0.31, 1.5)[0] == "fail"


def test_rows_that_are_scattered_back_or_chosen_by_a_given_mask_are_no_list():
    text = """(float[N, 8] x, bool[N] mask) => (float[] y, float[] z) {
        first = Gather <axis = 1> (x, zero)  at = NonZero (first)  rows = Transpose (at)  own = GatherND (x, rows)
        y = ScatterND (x, rows, own)  z = Compress <axis = 0> (x, mask) }"""
    model = parse(text, zero=0)
    assert bf16conv.diff(model, model, data={"x": randn(9, 8), "mask": np.ones(9, bool)}).to_dict()["lists"] == []


def test_a_long_list_is_matched_in_bounded_pieces(monkeypatch):
    monkeypatch.setattr(matching, "_PAIRS", 1 << 16)
    sizes = []

    def cost(rows, columns):
        sizes.append(len(rows) * len(columns))
        return np.where(rows[:, None] - 20 == columns, 0, np.inf)

    partners = matching.pair_rows(cost, np.full(20_000, -1), 19_980)
    assert (partners == np.maximum(np.arange(20_000) - 20, -1)).all()
    assert (max(sizes) <= 200_000, sum(sizes) <= 600 * 20_000) == (True, True)


def test_the_search_and_the_blame_see_the_matched_error():
    text = """(float[1, 512, 32] x) => (float[1, 100, 32] y) {
        [score] s = MatMul (x, w0)  best = ReduceMax <axes = [2], keepdims = 0> (s)  top, at = TopK (best, k)
        which = Squeeze (at, zero)  rows = Gather <axis = 1> (x, which)  [head] y = MatMul (rows, w1) }"""
    model = parse(text, k=[100], zero=[0], w0=weight(32, 32), w1=weight(32, 32, seed=1))
    data = [{"x": randn(1, 512, 32, seed=seed)} for seed in range(4)]
    tuned = bf16conv.tune(model, data=data)
    assert (tuned.passed, tuned.report.to_dict()["conversion"]["narrow_share"]) == (True, 1)
    culprits = bf16conv.diff(model, tuned.model, data=data, layers=True).culprits
    assert 0 < max(culprit.effect for culprit in culprits) < 0.01
