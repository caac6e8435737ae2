"""What a search measures is what it ships."""

import numpy as np
from helpers import ops, parse, randn, weight

import bf16conv
from bf16conv.ir.io.write import to_proto
from bf16conv.verify.evaluator import Evaluator


def test_the_shipped_model_is_one_of_the_trials_fences_and_all(monkeypatch):
    text = """(float[N, 32] x) => (float[N, 32] y) {
        a = MatMul (x, w)  m = ReduceMean <axes = [-1]> (a)  c = Sub (a, m)  p = Pow (c, two)
        v = ReduceMean <axes = [-1]> (p)  e = Add (v, eps)  s = Sqrt (e)  n = Div (c, s)  k = Mul (n, g)  b = Add (k, g)
        twice = Concat <axis = 1> (b, b)  f = MatMul (twice, touchy)  y = MatMul (f, w) }"""
    near_one = 1 + randn(32, 32, scale=0.002)
    touchy = np.concatenate([8 * near_one + np.eye(32, dtype="f"), -8 * near_one.T])
    model = parse(text, w=weight(32, 32), g=1 + randn(32) / 9, two=np.float32(2), eps=np.float32(1e-5), touchy=touchy)
    trials, measure = [], Evaluator.try_model

    def recorded(evaluator, candidate, *others):
        trials.append(to_proto(candidate))
        return measure(evaluator, candidate, *others)

    monkeypatch.setattr(Evaluator, "try_model", recorded)
    data = [{"x": randn(32, 32, seed=seed)} for seed in range(4)]
    tuned = bf16conv.tune(model, data=data, tolerance=0.02, engine="numpy")
    assert (tuned.passed, tuned.plan.nodes["f"].precision, ops(tuned.model)["Reshape"]) == (True, "float32", 1)
    assert tuned.model.graph in [trial.graph for trial in trials]
