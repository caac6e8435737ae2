"""A check costs about what running the model does, and gives the same figures however it saves work."""

import time

import numpy as np
import pytest
from decoders import PROMPT, decoder
from helpers import cli, parse, randn, saved, weight

import bf16conv
from bf16conv.backends.emulator import carrier, runner
from bf16conv.backends.emulator.runner import Runner
from bf16conv.search import mending
from bf16conv.steps import forcing
from bf16conv.support import memory, progress
from bf16conv.verify import budget, evaluator

DATA = [{"x": randn(16, 64, seed=seed)} for seed in range(5)]
PROMPTS = [{"input_ids": PROMPT}, {"input_ids": PROMPT[:, ::-1][:, :3]}]


def chain(fault=False):
    """With the `fault`, one cheap MatMul whose halves cancel makes most of the error."""
    near_one = np.float32(1 + randn(8, 8, scale=0.002))
    touchy = np.concatenate([256 * near_one + np.eye(8, dtype="f"), -256 * near_one]) if fault else weight(16, 8)
    text = """(float[N, 64] x) => (float[N, 64] y) {
        a = MatMul (x, w0)  r = Tanh (a)  h = MatMul (r, w1)  c = Concat <axis = 1> (h, h)
        [fault] f = MatMul (c, touchy)  g = MatMul (f, w2)  y = MatMul (g, w3) }"""
    shapes = [(64, 64), (64, 8), (8, 64), (64, 64)]
    return parse(text, touchy=touchy, **{f"w{i}": weight(*shape, seed=i) for i, shape in enumerate(shapes)})


def with_logits(change, **constants):
    changed = decoder()
    changed.graph.node[-1].output[0] = "exact"
    last = parse(f"(float exact) => (float logits) {{ logits = {change} }}", **constants).graph
    changed.graph.node.extend(last.node), changed.graph.initializer.extend(last.initializer)
    return changed


def said(report, code):
    return [each["figures"] for each in report.to_dict()["diagnostics"] if each["code"] == code]


def figures(report):
    return {key: report.to_dict()[key] for key in ("verdict", "outputs", "steps", "generation", "next_tokens")}


def short_of_memory(monkeypatch):
    monkeypatch.setattr(runner, "_SEGMENT_BYTES", 8000)
    monkeypatch.setattr(runner, "free_memory", lambda: 0)


@pytest.mark.parametrize(
    ("model", "check"), [(chain(), {"data": DATA}), (decoder(), {"data": PROMPTS, "generate": 12})], ids=["one", "many"]
)
def test_a_streamed_check_gives_the_same_figures(model, check, monkeypatch):
    converted = bf16conv.convert(model).model
    resident = figures(bf16conv.diff(model, converted, **check))
    short_of_memory(monkeypatch)
    assert figures(bf16conv.diff(model, converted, **check)) == resident


def test_a_streamed_weight_is_read_once_for_all_the_batches(monkeypatch):
    converted, read, stored = bf16conv.convert(chain()).model, [], carrier.stored
    short_of_memory(monkeypatch)
    monkeypatch.setattr(carrier, "stored", lambda value, **how: read.append(value.name) or stored(value, **how))
    assert bf16conv.diff(chain(), converted, data=DATA).to_dict()["batches"] == 5
    assert read.count("w0") == 2  # by each model


@pytest.mark.parametrize(
    ("membership", "folder", "limit", "used"),
    [("0::/a/b", "a", "memory.max", "anon"), ("4:memory:/a", "memory", "memory.limit_in_bytes", "total_rss")],
)
def test_a_containers_limit_counts(membership, folder, limit, used, tmp_path, monkeypatch):
    (tmp_path / folder).mkdir()
    (tmp_path / folder / limit).write_text("5000\n")
    (tmp_path / folder / "memory.stat").write_text(f"{used} 1000\nfile 3000\n")
    (tmp_path / "own").write_text(f"{membership}\n")
    monkeypatch.setattr(memory, "_MEMBERSHIP", tmp_path / "own")
    monkeypatch.setattr(memory, "_CGROUPS", tmp_path)
    assert memory.free_memory() == 4000


def test_teacher_forcing_in_one_run_gives_the_figures_of_real_steps(monkeypatch):
    model, runs, run = decoder(), [], Runner.run
    converted = bf16conv.convert(model).model
    monkeypatch.setattr(Runner, "run", lambda own, feed: runs.append(own.model.made_with("dtype")) or run(own, feed))
    forced = bf16conv.diff(model, converted, data=PROMPTS[0], generate=24).to_dict()["generation"]
    assert runs.count("bfloat16") == forcing.STEPS
    monkeypatch.setattr(evaluator, "can_force", lambda decoding: False)
    stepped = bf16conv.diff(model, converted, data=PROMPTS[0], generate=24).to_dict()["generation"]
    assert (forced["tokens"], forced["agreeing"]) == (24, stepped["agreeing"])
    assert forced["kl"] == pytest.approx(stepped["kl"], rel=0.02)


def test_the_real_steps_after_one_forced_run_still_see_a_ruined_cache():
    ruined = decoder(result="PRESENT = Neg (joined)")
    assert bf16conv.diff(decoder(), ruined, data=PROMPTS, generate=24, outputs="logits").verdict == "fail"


@pytest.mark.parametrize(
    ("change", "verdict"),
    [("Add (exact, shift)", "pass"), ("Mul (exact, some)", "warn"), ("Neg (exact)", "fail")],
    ids=["shifted", "sharper", "ruined"],
)
def test_a_decoder_is_judged_by_its_next_tokens(change, verdict):
    changed = with_logits(change, shift=np.float32(0.2), some=np.float32(1.22))
    report = bf16conv.diff(decoder(), changed, data=PROMPTS)
    assert report.outputs[0].rel_l2 > 0.02
    assert (report.verdict, bool(said(report, "next_tokens_differ"))) == (verdict, verdict != "pass")


@pytest.mark.parametrize(
    ("factor", "tolerance", "verdict"), [(1.3, None, "pass"), (1.3, 0.02, "warn"), (-1, None, "fail")]
)
def test_a_logit_near_zero_is_left_to_the_next_tokens_unless_it_is_ruined(factor, tolerance, verdict):
    def with_one_logit_times(size):
        return with_logits("Mul (exact, some)", some=np.float32([size] + [1] * 49))

    data = {"input_ids": np.arange(40)[None]}
    report = bf16conv.diff(
        with_one_logit_times(0.03), with_one_logit_times(0.03 * factor), data=data, tolerance=tolerance
    )
    assert report.to_dict()["next_tokens"]["kl"] < 0.001
    assert (report.verdict, bool(said(report, "hidden_loss"))) == (verdict, verdict != "pass")


def test_one_prompt_that_is_far_off_warns_though_the_mean_divergence_hides_it():
    changed = with_logits("Mul (exact, some)", some=np.float32([1.25] + [1] * 63).reshape(-1, 1, 1))
    report = bf16conv.diff(decoder(), changed, data={"input_ids": np.random.default_rng(0).integers(0, 50, (64, 5))})
    assert report.to_dict()["next_tokens"]["kl"] < 0.01  # the limit of its warning
    assert (report.verdict, said(report, "hidden_loss")[0]["error"]) == ("warn", pytest.approx(0.25))


def test_a_large_model_says_what_it_left_out_and_the_flags_that_do_it(monkeypatch):
    assert said(bf16conv.convert(chain(fault=True), data=DATA).report, "mended")
    monkeypatch.setattr(budget, "SMALL_CHECK", 0)
    report = bf16conv.convert(chain(fault=True), data=DATA).report
    assert not said(report, "mended")
    assert {"job": "mending", "why": "budget", "flags": ["--tune"]} in said(report, "left_out")
    assert bf16conv.tune(chain(fault=True), data=DATA).passed  # what was asked for has no budget


def test_the_first_verdict_comes_before_the_search():
    heard = []
    with progress.listening(lambda task, *_: heard.append(task), lambda news: heard.append(news.code)):
        bf16conv.convert(chain(fault=True), data=DATA)
    assert heard.count("first_verdict") == 1
    assert heard.index("first_verdict") < next(at for at, task in enumerate(heard) if task.startswith("Mending"))


@pytest.mark.parametrize("during", ["search", "_trial", "check of the result"])
def test_ctrl_c_in_a_search_keeps_the_verified_result(during, tmp_path, monkeypatch):
    np.savez(tmp_path / "x.npz", **DATA[0])
    common = ("convert", saved(chain(fault=True), tmp_path / "m.onnx"), "--data", tmp_path / "x.npz", "-o")
    first = cli(*common, tmp_path / "first.onnx", "--no-mend")

    def interrupt(*_):
        raise KeyboardInterrupt

    if during == "check of the result":  # the draft then holds a model that has no verdict
        search = mending._Mender.search  # noqa: SLF001
        arm = lambda own: (search(own), monkeypatch.setattr(Runner, "run", interrupt))[0]  # noqa: E731
        monkeypatch.setattr("bf16conv.search.mending._Mender.search", arm)
    else:
        monkeypatch.setattr(f"bf16conv.search.mending._Mender.{during}", interrupt)
    assert cli(*common, tmp_path / "kept.onnx").exit_code == first.exit_code
    assert (tmp_path / "kept.onnx").read_bytes() == (tmp_path / "first.onnx").read_bytes()


@pytest.mark.parametrize("command", ["convert", "diff"])
def test_a_check_that_the_time_limit_ends_fails(command, monkeypatch):
    now, run = [0.0], Runner.run
    monkeypatch.setattr(time, "monotonic", lambda: now[0])
    monkeypatch.setattr(Runner, "run", lambda own, feed: now.append(now.pop() + 1) or run(own, feed))
    check = {"data": DATA, "max_seconds": 4.5}
    report = (
        bf16conv.diff(chain(), chain(), **check) if command == "diff" else bf16conv.convert(chain(), **check).report
    )
    assert (report.verdict, said(report, "out_of_time")) == ("fail", [{"count": 2}])


def test_recall_scores_a_fixed_number_of_queries_against_all_samples():
    model = parse("(float[N, 8] x) => (float[N, 8] y) { y = MatMul (x, w) }", w=weight(8, 8))
    report = bf16conv.diff(model, model, data={"x": randn(2500, 8)}, metric="recall", tolerance=0.9).to_dict()
    assert (report["neighbours"]["samples"], report["neighbours"]["queries"]) == (2500, 2000)


def test_the_pass_that_measures_ranges_is_also_the_originals_run(monkeypatch):
    started, start = [], Runner.start
    monkeypatch.setattr(Runner, "start", lambda own, feed, **how: started.append(own) or start(own, feed, **how))
    assert bf16conv.convert(chain(), data=DATA, dtype="float16", target="ort-cuda").passed
    assert len(started) == 2 * len(DATA)
