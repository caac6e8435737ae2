"""Converting to a tolerance."""

import itertools
import json
import math
from types import SimpleNamespace

import numpy as np
import pytest
from helpers import cli, mlp, parse, plain_run, randn, saved, weight

import bf16conv
from bf16conv.backends.emulator.runner import Runner
from bf16conv.blame.effects import Suspect
from bf16conv.search.moves import Move
from bf16conv.search.search import THOROUGH, Score, Search
from bf16conv.verify.budget import Deadline, OutOfTime

BATCHES = [{"x": randn(32, 32, seed=seed)} for seed in range(4)]
NEAR_ONE = np.float32(1 + randn(32, 32, scale=0.002))
TOUCHY = np.concatenate([8 * NEAR_ONE + np.eye(32, dtype="f"), -8 * NEAR_ONE.T])


def network(fault="c = Concat <axis = 1> (h, h) f = MatMul (c, touchy)"):
    """No node has a name. One step in the middle loses far more than the others."""
    text = f"""(float[N, 32] x) => (float[N, 32] y) {{
        a = MatMul (x, w0) r = Tanh (a) h = MatMul (r, w1) {fault} g = MatMul (f, w2) y = MatMul (g, w3) }}"""
    return parse(
        text, touchy=TOUCHY, big=np.float32(64), yes=True, **{f"w{i}": weight(32, 32, seed=i) for i in range(4)}
    )


def heavy_in_float32(tuned):
    return [d.id for d in tuned.plan.nodes.values() if d.op == "MatMul" and d.precision == "float32"]


@pytest.fixture
def files(tmp_path):
    (tmp_path / "data").mkdir()
    for index, batch in enumerate(BATCHES):
        np.savez(tmp_path / "data" / f"{index}.npz", **batch)
    return saved(network(), tmp_path / "m.onnx"), "--data", tmp_path / "data"


def test_only_the_node_to_blame_moves_and_the_plan_holds_on_new_data():
    model = network()
    assert not bf16conv.diff(model, bf16conv.convert(model), data=BATCHES, tolerance=0.01).passed
    tuned = bf16conv.tune(model, data=iter(BATCHES))
    assert tuned.passed
    assert heavy_in_float32(tuned) == ["f"]
    assert bf16conv.diff(model, tuned, data={"x": randn(64, 32, seed=9)}, tolerance=0.01).passed
    tuning = tuned.report.to_dict()["tuning"]
    assert tuning["held_out_batches"] == 1
    assert tuning["search_error"] != tuning["held_out_error"] < 0.01
    assert tuning["curve"][0]["narrow_share"] == 1


def test_a_loss_that_an_outputs_error_hides_leads_the_search_to_that_output():
    text = """(float[N, 32] x, float[N, 32] level) => (float[N, 32] y, float[N, 32] forecast) {
        a = MatMul (x, w0) b = MatMul (a, w1) y = MatMul (b, w2) forecast = MatMul (level, mixing) }"""
    mixing = np.roll(np.eye(32, dtype="f"), 1, 0)
    model = parse(text, mixing=mixing, **{f"w{i}": weight(32, 32, seed=i) for i in range(3)})
    data = [batch | {"level": 100 + 0.3 * randn(32, 32, seed=9 + i)} for i, batch in enumerate(BATCHES)]
    tuned = bf16conv.tune(model, data=data, tolerance=0.02)
    assert tuned.passed
    assert heavy_in_float32(tuned) == ["forecast"]


def test_a_loader_may_refill_one_buffer():
    def loader():
        buffer = np.empty((32, 32), "f")
        for batch in BATCHES:
            buffer[:] = batch["x"]
            yield {"x": buffer}

    refilled, fresh = (bf16conv.tune(mlp(), data=data).report.outputs[0].rel_l2 for data in (loader(), BATCHES))
    assert refilled == fresh


def test_light_nodes_move_before_heavy_ones():
    tuned = bf16conv.tune(network("u = Add (h, big) f = Sub (u, big)"), data=BATCHES)
    assert tuned.passed
    assert heavy_in_float32(tuned) == []


def test_it_searches_inside_subgraphs():
    fault = """f = If (yes) <else_branch = e () => (float[N, 32] q) { q = Neg (h) },
        then_branch = t () => (float[N, 32] p) { c = Concat <axis = 1> (h, h) p = MatMul (c, touchy) }>"""
    assert heavy_in_float32(bf16conv.tune(network(fault), data=BATCHES)) == ["f/then_branch/p"]


def test_a_model_that_meets_the_tolerance_costs_one_verification(monkeypatch):
    runs, run = [], Runner.run
    monkeypatch.setattr(Runner, "run", lambda self, feed: runs.append(self) or run(self, feed))
    assert bf16conv.tune(mlp(), data=BATCHES).passed
    assert len(runs) == 2 * len(BATCHES)


def test_a_metric_of_the_users_own():
    model = network()
    labelled = [batch | {"label": plain_run(model, batch)["y"].argmax(1)} for batch in BATCHES]

    def accuracy(outputs, batch):
        return np.mean(outputs["y"].argmax(1) == batch["label"])

    assert heavy_in_float32(bf16conv.tune(model, data=labelled, metric=accuracy, tolerance=0.5)) == []
    strict = bf16conv.tune(model, data=labelled, metric=accuracy, tolerance=0.04)
    assert strict.passed
    assert "f" in heavy_in_float32(strict)


@pytest.mark.parametrize("options", [(), ("--target", "ort-cpu"), ("--narrow-all-io", "--keep-fp32", "Tanh")])
def test_saved_rules_give_the_same_bytes(files, tmp_path, options):
    rules = tmp_path / "tuned.toml"
    done = cli("convert", *files, "--tune", "--save-rules", rules, *options, "-o", tmp_path / "a.onnx")
    assert done.exit_code == 0, done.output
    assert " back to float32." in done.stdout
    cli("convert", files[0], "--rules", rules, "--no-verify", "-o", tmp_path / "b.onnx")
    assert (tmp_path / "a.onnx").read_bytes() == (tmp_path / "b.onnx").read_bytes()


def test_without_tune_a_tolerance_only_gates(files):
    done = cli("convert", *files, "--tolerance", "0.01")
    assert done.exit_code == 1
    assert "--tune" in done.stdout


@pytest.mark.parametrize(
    ("options", "code"),
    [
        (("--tolerance", "1e-6"), "search_failed"),
        (("--max-seconds", "0"), "search_stopped"),
        (("--force-narrow", "f"), "search_forced"),
    ],
)
def test_a_search_that_finds_nothing_says_so(files, options, code, tmp_path):
    done = cli("convert", *files, "--tune", *options, "--json", tmp_path / "r.json")
    assert done.exit_code == 1
    said = {each["code"]: each["figures"] for each in json.loads((tmp_path / "r.json").read_text())["diagnostics"]}
    assert said[code]["metric"] == "rel_l2" and said[code]["error"] > 0
    assert "At best, the relative error was" in done.stdout


def test_ctrl_c_keeps_the_best_plan_that_passed(files, tmp_path, monkeypatch):
    passes = Search.passes

    def interrupted(search, moves):
        if search.best():
            raise KeyboardInterrupt
        return passes(search, moves)

    monkeypatch.setattr(Search, "passes", interrupted)
    assert cli("convert", *files, "--tune", "--json", tmp_path / "r.json").exit_code == 0
    assert "interrupted" in json.loads((tmp_path / "r.json").read_text())["tuning"]["outcome"]
    assert cli("diff", files[0], tmp_path / "m.bf16.onnx", *files[1:], "--tolerance", "0.01").exit_code == 0


@pytest.mark.parametrize(("data", "warning"), [(None, "synthetic"), (BATCHES[0], "only 1 batch")])
def test_too_little_data_warns(data, warning):
    assert warning in bf16conv.tune(network(), data=data).report.findings[0]


def summary(tuned):
    return tuned.report.to_dict()["tuning"]


def test_the_margin_follows_the_spread_and_the_plan_leaves_it():
    model = network()
    calm = [{"x": randn(256, 32, seed=seed)} for seed in range(8)]
    uneven = [{"x": randn(2, 32, seed=seed)} for seed in range(4)]
    small, large = (bf16conv.tune(model, data=data) for data in (calm, uneven))
    assert 0 < summary(small)["margin"] < 0.05 < 0.1 < summary(large)["margin"]
    assert f"may be {1 + summary(large)['margin']:.2f} times as large" in str(large.report)
    error = bf16conv.diff(mlp(), bf16conv.convert(mlp()), data=uneven).outputs[0].rel_l2
    assert summary(bf16conv.tune(mlp(), data=uneven, tolerance=1.05 * error))["trials"]
    assert not summary(bf16conv.tune(mlp(), data=uneven, tolerance=1.5 * error))["trials"]


def test_held_out_batches_tighten_the_plan():
    """Only the last batch reaches the columns that the second touchy node reads."""
    text = """(float[N, 32] x, float[N, 32] z) => (float[N, 32] y) {
        c = Concat <axis = 1> (x, x)  f = MatMul (c, touchy)  d = Concat <axis = 1> (z, z)  g = MatMul (d, other)
        s = Add (f, g)  h = MatMul (s, w)  y = MatMul (h, v) }"""
    model = parse(text, touchy=TOUCHY, other=TOUCHY, w=weight(32, 32), v=weight(32, 32, seed=1))
    data = [batch | {"z": randn(32, 32, seed=9) * (batch is BATCHES[-1])} for batch in BATCHES]
    tuned = bf16conv.tune(model, data=data)
    assert (tuned.passed, summary(tuned)["held_out_used"]) == (True, True)
    assert {"f", "g"} <= set(heavy_in_float32(tuned))


class Scripted:
    """Scores whose errors add in squares, as the search assumes."""

    def __init__(self, moves):
        self.moves = moves

    def __call__(self, chosen, held_out):
        error = math.hypot(*(move.suspect.effect for move in self.moves if move not in chosen))
        return Score(error, error)


def searched(*effects_and_work):
    moves = [Move([], Suspect({}, effect, effect), work, 0, 0) for effect, work in effects_and_work]
    search = Search(Scripted(moves), Deadline(None), THOROUGH)
    search.run(moves, lambda batches: SimpleNamespace(measure=lambda suspects, budget: None))
    return sorted(moves.index(move) for move in search.best().moves)


def test_a_move_that_the_last_one_made_needless_is_given_back():
    assert searched((0.6, 300), (3, 10_000), (0.7, 10_000), (0.01, 10_000)) == [1]


def test_moves_that_cost_almost_nothing_are_taken_if_they_pay():
    assert searched((3, 1000), (0.9, 10), (0.1, 100_000)) == [0, 1]
    assert searched((3, 1000), (0.2, 10), (0.9, 100_000)) == [0]


@pytest.mark.parametrize(("seconds", "has_a_plan"), [(60, True), (6000, False)])
def test_a_plan_comes_before_probing_that_might_outlast_the_time(seconds, has_a_plan, monkeypatch):
    def interrupted(suspects, budget):
        raise OutOfTime

    monkeypatch.setattr("bf16conv.search.search.time", SimpleNamespace(monotonic=itertools.count().__next__))
    moves = [Move([], Suspect({}, effect, effect), 1000, 0, 0) for effect in (3, 0.1, 0.1, 0.1)]
    search = Search(Scripted(moves), Deadline(seconds), THOROUGH)
    with pytest.raises(OutOfTime):
        search.run(moves, lambda batches: SimpleNamespace(measure=interrupted))
    assert (search.best() is not None) == has_a_plan


def test_a_move_that_was_never_probed_says_so(files, tmp_path, monkeypatch):
    def only_the_first_plan(search, moves, prober):
        search.moves = moves
        search.passes(())
        search.passes(moves[:-1])

    monkeypatch.setattr(Search, "run", only_the_first_plan)
    done = cli("convert", *files, "--tune", "--json", tmp_path / "r.json", "-v")
    assert "not measured" in done.stdout
    assert {move["effect"] for move in json.loads((tmp_path / "r.json").read_text())["tuning"]["moved"]} == {None}


def test_a_count_that_a_run_shows_to_change_is_protected():
    text = """(float[N, 32] x) => (float[M] y) { a = MatMul (x, w0)  r = Tanh (a)  d = MatMul (r, w1)
        keep = Greater (d, zero)  k = Reshape (keep, flat)  ones = Cast <to = 7> (k)  n = ReduceSum (ones)
        g = MatMul (x, w2)  all = Reshape (g, flat)  y = Slice (all, start, n) }"""
    weights = {f"w{i}": weight(32, 32, seed=i) for i in range(3)}
    model = parse(text, zero=np.float32(0), flat=[-1], start=[0], **weights)
    data = [{"x": randn(256, 32, seed=seed)} for seed in range(4)]
    assert "the shape" in bf16conv.diff(model, bf16conv.convert(model), data=data).findings[0]
    tuned = bf16conv.tune(model, data=data)
    assert (tuned.passed, heavy_in_float32(tuned), summary(tuned)["trials"]) == (True, ["a", "d"], 0)


def test_filters_are_rounded_against_measured_levels_and_saved_rules_keep_that(tmp_path):
    w, level = randn(64, 128, 1, 1, scale=0.1), 3 + randn(128, 1, 1)
    bias = -(w[..., 0] * level[:, 0]).sum((1, 2))
    text = "(float[N, 128, 4, 4] x) => (float[N, 64, 1, 1] y) { c = Conv (x, w, b)  y = GlobalAveragePool (c) }"
    model = parse(text, w=w, b=bias)
    data = [{"x": level + randn(4, 128, 4, 4, seed=seed)} for seed in range(5)]
    plain = bf16conv.diff(model, bf16conv.convert(model), data=data[4]).outputs[0].rel_l2
    tuned = bf16conv.tune(model, data=data[:4], tolerance=plain / 2)
    assert (tuned.passed, tuned.plan.nodes["c"].precision) == (True, "bfloat16")
    assert bf16conv.diff(model, tuned, data=data[4]).outputs[0].rel_l2 < plain / 2
    tuned.save_rules(tmp_path / "r.toml")
    assert bf16conv.convert(model, rules=tmp_path / "r.toml").model == tuned.model


def test_tuning_against_openvino(monkeypatch):
    # Where it is timed, so small a model is no faster in 16 bits, and the clock would choose among the plans.
    monkeypatch.setattr("bf16conv.backends.openvino.OpenVino.shows_speed", lambda *_: False)
    tuned = bf16conv.tune(network(), data=BATCHES, engine="openvino", target="openvino,INFERENCE_PRECISION_HINT=f32")
    assert (tuned.passed, tuned.report.to_dict()["engine"], heavy_in_float32(tuned)) == (True, "openvino", ["f"])


@pytest.mark.parametrize(("batches", "held_out"), [(1, 0), (2, 1), (7, 1), (12, 3)])
def test_a_quarter_of_the_batches_is_held_out(batches, held_out):
    data = [{"x": randn(32, 32, seed=seed)} for seed in range(batches)]
    assert summary(bf16conv.tune(network(), data=data))["held_out_batches"] == held_out


def test_a_task_score_gets_no_margin():
    tuned = bf16conv.tune(mlp(), data=BATCHES, metric=lambda outputs, batch: outputs["y"].mean(), tolerance=0.1)
    assert summary(tuned)["margin"] == 0


def test_where_only_one_node_can_stay_narrow_it_is_the_most_harmless():
    assert searched((1.5, 100_000), (0.5, 10), (3, 1000)) == [0, 2]


def test_a_loss_that_may_not_matter_costs_no_work():
    text = "(float[1, 3, 16, 64] x) => (float[1, 3, 16, 64] y) { h = Conv (x, w)  r = Relu (h)  y = Conv (r, v) }"
    model = parse(text, w=weight(32, 3, 1, 1), v=weight(3, 32, 1, 1))
    data = [{"x": np.float32(np.linspace(0.2, 0.9, 64) + randn(1, 3, 16, 64, seed=i, scale=1e-4))} for i in range(4)]
    tuned = bf16conv.tune(model, data=data, tolerance=0.02)
    assert (tuned.passed, tuned.report.verdict, summary(tuned)["trials"]) == (True, "warn", 0)
    assert {d.precision for d in tuned.plan.nodes.values()} == {"bfloat16"}


def test_a_loss_that_may_not_matter_is_mended_if_that_is_cheap():
    text = """(float[N, 32] x, float[N, 1, 32] z) => (float[N, 64, 32] y) {
        h = MatMul (x, w)  r = Reshape (h, shape)  level = MatMul (z, v)  [add] y = Add (r, level) }"""
    model = parse(text, w=weight(32, 2048), shape=[-1, 64, 32], v=1000 * weight(32, 32))
    data = [batch | {"z": randn(32, 1, 32)} for batch in BATCHES]
    assert "That matters if" in bf16conv.diff(model, bf16conv.convert(model), data=data).findings[0]
    tuned = bf16conv.tune(model, data=data)
    assert (tuned.report.verdict, tuned.plan.nodes["add"].precision) == ("pass", "float32")
