"""With data, the few cheap nodes that make most of the error stay float32, and nothing else changes."""

import numpy as np
import pytest
from decoders import PROMPT, decoder
from helpers import mlp, parse, randn, weight

import bf16conv
from bf16conv.backends.emulator.runner import Runner
from bf16conv.config.request import Request
from bf16conv.ir.io.load import load
from bf16conv.search.mending import Losses
from bf16conv.support.diagnostics import failure
from bf16conv.verify.check import Check
from bf16conv.verify.evaluator import Evaluator

F = np.float32
WIDTH = 128


def batches(count=3, rows=16):
    return [{"x": randn(rows, WIDTH, seed=seed)} for seed in range(count)]


def touchy(columns):
    """Its two halves cancel, so rounding it loses what is left."""
    near_one = F(1 + randn(columns, columns, scale=0.002))
    return np.concatenate([256 * near_one + np.eye(columns, dtype="f"), -256 * near_one])


def network(fault="c = Concat <axis = 1> (h, h)  [fault] f = MatMul (c, touchy)", columns=16, **constants):
    """With 16 columns the fault has 1.4% of the work, and with 64 it has 14%."""
    text = f"""(float[N, {WIDTH}] x) => (float[N, {WIDTH}] y) {{
        a = MatMul (x, w0)  r = Tanh (a)  h = MatMul (r, w1)  {fault}  g = MatMul (f, w2)  y = MatMul (g, w3) }}"""
    shapes = [(WIDTH, WIDTH), (WIDTH, columns), (columns, WIDTH), (WIDTH, WIDTH)]
    weights = {f"w{i}": weight(*shape, seed=i) for i, shape in enumerate(shapes)}
    return parse(text, touchy=touchy(columns), **weights, **constants)


def mend(model, options=None, **check):
    return bf16conv.convert(model, **{"data": batches()} | (options or {}) | check)


def kept(result):
    return [node for node, decision in result.plan.nodes.items() if "mended" in decision.reason]


def said(result, code):
    return [each["figures"] for each in result.report.to_dict()["diagnostics"] if each["code"] == code]


def codes(result):
    found = result.report.to_dict()["diagnostics"]
    return [each["code"] for each in found if each["severity"] != "note" and each["code"] != "hazard_overridden"]


def share(result):
    return result.report.to_dict()["conversion"]["narrow_share"]


def runs_of(monkeypatch):
    started, start = [], Runner.start
    monkeypatch.setattr(Runner, "start", lambda *given, **named: started.append(1) or start(*given, **named))
    return started


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_the_node_to_blame_is_kept_and_no_other(dtype):
    result = mend(network(), {"dtype": dtype})
    assert (kept(result), codes(result)) == (["fault"], [])
    (figures,) = said(result, "mended")
    assert figures["share"] == pytest.approx(1 - share(result))
    assert figures["before"] > 0.02 > figures["after"] == result.report.outputs[0].rel_l2
    assert "the node 'fault' stays float32 (1 MatMul node), with 1.37%" in result.notes[0]


def test_light_nodes_are_mended_at_no_cost_in_work():
    text = """(float[N, 128] x, float[N, 128] level, float[N, 128] minus) => (float[N, 128] y) {
        a = MatMul (x, w)  [up] u = Add (a, level)  [down] d = Mul (u, one)  [less] f = Add (d, minus)
        y = MatMul (f, w) }"""
    model = parse(text, w=weight(128, 128), one=F(1))
    data = [batch | {"level": np.full((16, 128), 300, F), "minus": np.full((16, 128), -300, F)} for batch in batches()]
    result = mend(model, data=data)
    assert "less" in kept(result) and not codes(result) and share(result) == 1


def test_what_costs_over_a_twentieth_of_the_work_is_left_to_tuning():
    result = mend(network(columns=64))
    assert not kept(result) and "large_error" in codes(result)


def test_the_budget_holds_for_all_the_nodes_together():
    def faults(count):
        steps = (f"c{i} = Concat <axis = 1> (f{i}, f{i})  f{i + 1} = MatMul (c{i}, touchy)" for i in range(count))
        return network(f"f0 = Identity (h)  {' '.join(steps)}  f = Identity (f{count})")

    assert len(kept(mend(faults(3)))) == 3
    result = mend(faults(12))
    assert share(result) >= 0.95 and "large_error" in codes(result)


def test_a_forced_node_stays_forced():
    result = mend(network(), {"force_narrow": "fault"})
    assert not kept(result) and "large_error" in codes(result)


@pytest.mark.parametrize("gate", [{"tolerance": 10}, {"atol": 1e3}])
def test_a_loose_tolerance_does_not_stop_it(gate):
    result = mend(network(), **gate)
    assert kept(result) == ["fault"]


@pytest.mark.parametrize(("drop", "mended"), [(0.004, []), (0.009, ["fault"])])
def test_nothing_better_is_sought_if_the_users_metric_passes_with_room(drop, mended):
    def score(outputs, batch, reference):
        return 1 - drop * float(abs(outputs["y"] - reference["y"]).mean() > 0.01)

    assert kept(mend(network(), metric=score, tolerance=0.01)) == mended


@pytest.mark.parametrize("gate", [{}, {"tolerance": 1e-4}, {"atol": 1e-9}])
def test_a_sound_conversion_costs_one_verification_whatever_the_tolerance(gate, monkeypatch):
    runs = runs_of(monkeypatch)
    assert not kept(mend(network("f = Relu (h)"), {"target": "openvino,INFERENCE_PRECISION_HINT=f32"}, **gate))
    assert len(runs) == 2 * len(batches())


def test_a_model_that_met_the_users_gate_is_not_made_to_miss_it():
    def likes_the_error(outputs, batch, reference):
        return -float(0 < abs(outputs["y"] - reference["y"]).mean() < 0.01)

    result = mend(network(), metric=likes_the_error, tolerance=0.5)
    assert not kept(result) and not codes(result)


def deep(layers):
    steps = " ".join(f"m{i} = MatMul (h{i}, w{i})  h{i + 1} = Neg (m{i})" for i in range(layers))
    turns = {f"w{i}": F(np.linalg.qr(randn(32, 32, seed=i))[0]) for i in range(layers)}
    return parse(f"(float[N, 32] h0) => (float[N, 32] h{layers}) {{ {steps} }}", **turns)


def test_an_error_that_is_spread_is_given_up_on_in_a_few_runs(monkeypatch):
    finished, finish = [], Runner.finish
    monkeypatch.setattr(Runner, "finish", lambda *given: finished.append(1) or finish(*given))
    result = mend(deep(120), {"target": "openvino"}, data={"h0": randn(16, 32)})
    assert not kept(result) and codes(result) == ["large_error"]
    assert 2 < len(finished) <= 10


def test_an_ordinary_error_that_grows_far_downstream_is_found():
    """A side branch adds a large level, which an input takes off again several nodes later."""
    steps = " ".join(f"h{i + 1} = MatMul (h{i}, w{i})" for i in range(60))
    text = f"""(float[N, 32] h0, float[N, 32] minus) => (float[N, 32] y) {{ {steps}
        both = Concat <axis = 1> (h0, h0)  [side] s = MatMul (both, large)  n = Neg (s)  m = Neg (n)
        small = Add (m, minus)  y = Add (h60, small) }}"""
    turns = {f"w{i}": F(np.linalg.qr(randn(32, 32, seed=i))[0]) for i in range(60)}
    large, x = 200 * weight(64, 32), randn(16, 32)
    data = {"h0": x, "minus": -np.concatenate([x, x], 1) @ large}
    assert "side" in kept(mend(parse(text, large=large, **turns), data=data))


def test_a_fault_that_only_a_late_batch_shows_is_mended():
    text = """(float[N, 128] x, float[N, 16] z) => (float[N, 128] y) { a = MatMul (x, w)
        c = Concat <axis = 1> (z, z)  [fault] f = MatMul (c, touchy)  g = MatMul (f, v)  y = Add (a, g) }"""
    model = parse(text, w=weight(128, 128), v=weight(16, 128), touchy=touchy(16))
    data = [batch | {"z": randn(2, 16) * 4 * (index == 38)} for index, batch in enumerate(batches(40, rows=2))]
    result = mend(model, data=data)
    assert (kept(result), codes(result), result.report.to_dict()["batches"]) == (["fault"], [], 40)


@pytest.mark.parametrize(("level", "changes_tokens"), [(70.0, False), (1e4, True)])
def test_trials_generate_only_if_a_finding_needs_that(level, changes_tokens, monkeypatch):
    monkeypatch.setattr("bf16conv.verify.findings._FEW_TOKENS", 0.1 if changes_tokens else 1)
    hidden = f"""s = Add (x, mixed)  level = Constant <value = float {{{level}}}> ()  up = Mul (k, level)
        u = Add (s, up)  minus = Neg (up)  [back] h = Add (u, minus)"""
    model, options = decoder(hidden=hidden), {"data": {"input_ids": PROMPT}, "generate": 20}
    assert ("tokens_differ" in codes(mend(model, no_mend=True, **options))) == changes_tokens
    briefs, run = [], Evaluator.try_model
    monkeypatch.setattr(Evaluator, "try_model", lambda *given, brief: briefs.append(brief) or run(*given, brief=brief))
    result = mend(model, **options)
    assert "back" in kept(result) and not codes(result) and result.report.to_dict()["generation"]["tokens"] == 20
    assert set(briefs[1:]) == {not changes_tokens}


def test_data_that_can_be_read_only_once():
    result = mend(network(), data=iter(batches()))
    assert kept(result) == ["fault"] and result.report.to_dict()["batches"] == 3


def test_synthetic_inputs_mend_nothing():
    result = mend(network(), data=None)
    assert not kept(result) and "large_error" in codes(result)


def test_a_runtime_that_is_wrong_in_float32_mends_nothing(monkeypatch):
    wrong = failure("runtime_wrong_in_float32", runtime="it", error=1.0, crash=None)
    monkeypatch.setattr("bf16conv.verify.diagnosis.check_runtime", lambda *_: wrong)
    assert not kept(mend(network(), {"target": "openvino"}, engine="openvino"))


def test_on_a_real_runtime():
    result = mend(network(), {"target": "openvino,INFERENCE_PRECISION_HINT=f32"}, engine="openvino")
    assert (kept(result), result.report.to_dict()["engine"]) == (["fault"], "openvino")
    assert result.report.outputs[0].rel_l2 < 0.02


def test_a_model_that_only_stores_its_weights_in_16_bits_keeps_most_of_them_so():
    large = network(columns=24)
    assert kept(mend(large, {"preset": "weights"})) == ["fault"]
    assert not kept(mend(network(columns=64), {"preset": "weights"}))


def test_saved_rules_make_the_mended_model_with_no_data(tmp_path):
    result = mend(network())
    result.save_rules(tmp_path / "r.toml")
    assert bf16conv.convert(network(), rules=tmp_path / "r.toml").model == result.model
    assert bf16conv.convert(network()).model != result.model


def test_saved_rules_do_not_replace_an_input(tmp_path):
    (rules := tmp_path / "r.toml").write_text("# mine\n")
    with pytest.raises(bf16conv.Error, match=r"r\.toml"):
        bf16conv.convert(mlp(), rules=rules).save_rules(rules)
    assert rules.read_text() == "# mine\n"


@pytest.mark.parametrize("op", ["Conv", "com.microsoft.FusedConv"], ids=["standard", "contrib"])
def test_the_share_is_counted_at_the_sizes_that_ran(op, monkeypatch):
    text = f"""(float[1, 4, H, W] x) => (float[1, 8] y) {{ [first] c = {op} (x, w)  [second] d = {op} (c, v)
        p = GlobalAveragePool (d)  f = Flatten (p)  y = MatMul (f, u) }}"""
    model = parse(text, w=weight(8, 4, 1, 1), v=weight(8, 8, 1, 1), u=weight(8, 8))
    runs = runs_of(monkeypatch)
    result = mend(model, keep_fp32=["first", "second"], data={"x": randn(1, 4, 3, 2)})
    assert share(result) == pytest.approx(64 / (64 + 6 * 32 + 6 * 64))
    assert len(runs) == 2


def losses(first, second):
    """Of two outputs that are so far off."""
    text = "(float[64] x) => (float[64] y, float[64] z) { y = Mul (x, j)  z = Mul (x, k) }"
    exact, off = (load(parse(text, j=F(1 + j), k=F(1 + k)), ()) for j, k in ((0, 0), (first, second)))
    return Losses.of(Evaluator(exact, Check.of(Request())).try_model(off))


@pytest.mark.parametrize(
    ("before", "after", "is_cured"),
    [
        ((0.2, 0.03), (0.09, 0.033), True),
        ((0.2, 0.03), (0.11, 0.03), False),
        ((0.03, 0.01), (0.019, 0.01), True),
        ((0.022, 0.01), (0.019, 0.01), False),
        ((0.2, 0.01), (0.001, 0.03), False),
    ],
    ids=["halved", "not halved", "ended", "barely ended", "at another's expense"],
)
def test_what_counts_as_a_gain(before, after, is_cured):
    assert [place.output for place in losses(*before).cured_in(losses(*after))] == ["y"] * is_cured
