"""Tuning on a runtime's own times. A simulated runtime gives times of our choosing, so no test reads a clock."""

import time
from itertools import cycle

import numpy as np
import pytest
from helpers import mlp, parse, precisions, randn, weight

import bf16conv
from bf16conv.backends.emulator.engine import Engine
from bf16conv.backends.emulator.runner import Emulator, Runner
from bf16conv.backends.interface import KernelTime
from bf16conv.backends.registry import real_runtime
from bf16conv.ir.io.load import load
from bf16conv.search import search
from bf16conv.search.speed import node_seconds

DATA = [{"x": randn(64, 32, seed=seed)} for seed in range(4)]
# Two branches with equal errors. Either one in float32 meets the tolerance, and `small` has half the multiply-adds.
MODEL = parse(
    """(float[N, 32] x) => (float[N, 96] y) {
        [small] a = MatMul (x, w_small)  [large] b = MatMul (x, w_large)  y = Concat <axis = 1> (a, b) }""",
    w_small=weight(32, 32) * np.float32(2**0.5),
    w_large=weight(32, 64),
)


def tuned(**options):
    error = bf16conv.diff(MODEL, bf16conv.convert(MODEL), data=DATA).outputs[0].rel_l2
    return bf16conv.tune(MODEL, data=DATA, tolerance=0.85 * error, **options)


def in_float32(result):
    return [node for node in ("small", "large") if precisions(result)[node] == "float32"]


def said(result):
    return {each["code"]: each for each in result.report.to_dict()["diagnostics"]}


@pytest.fixture
def simulate(monkeypatch):
    """By weight, a MatMul's seconds in 16 bits; in float32 each takes 10. `profiled` is what the profile claims."""

    def install(seconds, profiled=None, cast=lambda node: 0.0, noise=(0.0,)):
        delays = cycle(noise)

        def kernels(model, table):
            for node in model.graph.walk():
                if node.op == "MatMul":
                    name = node.inputs[1].name.split("_")[1]
                    yield KernelTime(f"fused({node.id})", table[name] if node.outputs[0].format else 10.0)
                elif node.op == "Cast":
                    yield KernelTime(node.outputs[0].name, cast(node))

        class Timed(Runner):
            def profile(self, feed):
                return list(kernels(self.model, profiled or seconds))

            def seconds(self, feed, repeats):
                return sum(kernel.seconds for kernel in kernels(self.model, seconds)) + next(delays)

        class Simulated(Emulator):
            def open(self, model):
                return Timed(model, self.engine)

            def for_trials(self):
                return self

            def shows_speed(self, dtype):
                return True

        engine = Engine(None, None)
        monkeypatch.setattr("bf16conv.verify.check.backends_for", lambda *_: (Emulator(engine), Simulated(engine)))

    return install


def test_without_times_the_node_with_less_work_stays_float32():
    result = tuned()
    assert in_float32(result) == ["small"]
    assert not {"times_mean_nothing", "faster_than_float32"} & said(result).keys()


def test_the_node_that_gains_least_time_stays_float32_and_the_speed_up_is_reported(simulate, monkeypatch):
    monkeypatch.setattr("bf16conv.search.tuning._FINALISTS", 1)
    simulate({"small": 2.0, "large": 9.0})
    result = tuned()
    assert in_float32(result) == ["large"]
    figures = said(result)["faster_than_float32"]["figures"]
    assert [figures[key] for key in ("low", "speed_up", "high")] == pytest.approx([20 / 12] * 3)


def test_a_move_is_charged_for_the_casts_that_it_adds(simulate, monkeypatch):
    monkeypatch.setattr("bf16conv.search.tuning._FINALISTS", 1)

    def cast(node):
        """Only keeping `small` in float32 needs a 16-bit result of `large` to be cast."""
        made = node.inputs[0].producer
        return (
            5.0 if made and made.op == "MatMul" and made.outputs[0].format and "large" in made.inputs[1].name else 0.0
        )

    text = (
        """(float[N, 32] x) => (float[N, 64] y) { [large] a = MatMul (x, w_large)  [small] y = MatMul (a, w_small) }"""
    )
    model = parse(text, w_large=weight(32, 64), w_small=weight(64, 64))
    tolerance = 0.95 * bf16conv.diff(model, bf16conv.convert(model), data=DATA).outputs[0].rel_l2
    simulate({"small": 8.0, "large": 6.0})
    assert in_float32(bf16conv.tune(model, data=DATA, tolerance=tolerance)) == ["small"]
    simulate({"small": 8.0, "large": 6.0}, cast=cast)
    assert in_float32(bf16conv.tune(model, data=DATA, tolerance=tolerance)) == ["large"]


@pytest.mark.parametrize(("noise", "kept"), [((0.0,), "large"), ((0.0, 0.0, 0.0, 10.0), "small")])
def test_timing_the_finalists_overrules_a_profile_unless_it_is_too_noisy(simulate, monkeypatch, noise, kept):
    def both(self, order):
        for move in self.moves:
            self.passes([move])

    monkeypatch.setattr(search.Search, "_give_back", both)
    simulate({"small": 2.0, "large": 9.0}, profiled={"small": 9.0, "large": 2.0}, noise=noise)
    assert in_float32(tuned()) == [kept]


def test_a_plan_that_is_slower_than_float32_warns(simulate):
    simulate({"small": 12.0, "large": 12.0})
    result = bf16conv.tune(MODEL, data=DATA, tolerance=0.02)
    assert (result.report.verdict, said(result)["slower_than_float32"]["severity"]) == ("warn", "warn")
    assert "0.83 times" in str(result.report)


def test_a_speed_up_over_a_baseline_on_the_cpu_says_so_and_still_passes(simulate, monkeypatch):
    def fallback(session):
        return [(n.id, n.op) for n in session.model.graph.walk() if n.op == "MatMul" and not n.outputs[0].format]

    simulate({"small": 2.0, "large": 2.0})
    monkeypatch.setattr(Runner, "fallback", fallback)
    result = bf16conv.tune(MODEL, data=DATA, tolerance=0.02)
    figures = said(result)["timed_on_cpu"]["figures"]
    assert (result.report.verdict, figures["model"], figures["share"]) == ("pass", "float32", 1)


def test_a_runtime_without_the_hardware_is_not_timed(monkeypatch):
    monkeypatch.setattr("bf16conv.backends.openvino.cpu_has_bf16", lambda: False)
    codes = said(bf16conv.tune(mlp(), data=DATA, tolerance=0.05, engine="openvino")).keys()
    assert {"times_mean_nothing", "faster_than_float32", "slower_than_float32"} & codes == {"times_mean_nothing"}


@pytest.mark.parametrize("engine", ["ort-cpu", "openvino"])
def test_a_real_profile_is_traced_back_to_nodes_without_names(engine):
    text = "(float[1, 16, 64, 64] x) => (float[] y) { a = Conv (x, w1)  b = Relu (a)  c = Conv (b, w2)  y = Relu (c) }"
    model = load(parse(text, w1=randn(16, 16, 3, 3), w2=randn(16, 16, 3, 3, seed=1)))
    seconds = node_seconds(model, real_runtime(engine), {"x": randn(1, 16, 64, 64)})
    assert all(seconds[node.id] > 0 for node in model.graph.nodes if node.op == "Conv")


@pytest.mark.parametrize("limit", [15, 25, 35, 45, 55, 65])
def test_the_time_limit_leaves_room_for_the_last_verification(monkeypatch, limit):
    """On a clock that only moves when a model is built and checked."""
    now, compare = [0.0], bf16conv.verify.comparison.compare

    def slow(*arguments):
        now[0] += 10
        return compare(*arguments)

    monkeypatch.setattr(time, "monotonic", lambda: now[0])
    monkeypatch.setattr("bf16conv.verify.evaluator.compare", slow)
    result = bf16conv.tune(MODEL, data=DATA, tolerance=1e-5, max_seconds=limit)
    assert bool(result.report.to_dict()["tuning"]["trials"]) == (limit > 50)
    assert now[0] <= limit
