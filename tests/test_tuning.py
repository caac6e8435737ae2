"""Converting to a tolerance."""

import json

import numpy as np
import pytest
from helpers import cli, mlp, parse, plain_run, randn, saved, weight

import bf16conv
from bf16conv.execute.runner import Runner
from bf16conv.tuning.search import Search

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
    assert tuning["curve"][0]["bf16_share"] == 1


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


@pytest.mark.parametrize("options", [(), ("--target", "ort-cpu"), ("--bf16-io", "--keep-fp32", "Tanh")])
def test_saved_rules_give_the_same_bytes(files, tmp_path, options):
    rules = tmp_path / "tuned.toml"
    done = cli("convert", *files, "--tune", "--save-rules", rules, *options, "-o", tmp_path / "a.onnx")
    assert done.exit_code == 0, done.output
    assert "moved to float32" in done.stdout
    cli("convert", files[0], "--rules", rules, "--no-verify", "-o", tmp_path / "b.onnx")
    assert (tmp_path / "a.onnx").read_bytes() == (tmp_path / "b.onnx").read_bytes()


def test_without_tune_a_tolerance_only_gates(files):
    done = cli("convert", *files, "--tolerance", "0.01")
    assert done.exit_code == 1
    assert "--tune" in done.stdout


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (("--tolerance", "1e-6"), "Only an all-float32 model"),
        (("--max-seconds", "0"), "ran out of time"),
        (("--force-bf16", "f"), "while --force-bf16 holds"),
    ],
)
def test_a_search_that_finds_nothing_says_so(files, options, message):
    done = cli("convert", *files, "--tune", *options)
    assert done.exit_code == 1
    assert message in done.stdout
    assert "The best rel_l2 found is" in done.stdout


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
