"""Graphs whose careless conversion looks close and is useless, each with a batch."""

import numpy as np
from helpers import parse, randn, weight

F = np.float32


def forecaster():
    text = """(float[8, 64] past) => (float[8, 16] future) {
        level = ReduceMean <axes = [1]> (past)  moves = Sub (past, level)
        [heavy] h = MatMul (moves, w)  future = Add (h, level) }"""
    return parse(text, w=weight(64, 16)), {"past": 5000 + randn(8, 64).cumsum(1)}


def reranker():
    text = """(float[100, 64] x) => (float[100, 1] score) {
        [heavy] h = MatMul (x, w)  logit = Add (h, bias)  score = Sigmoid (logit) }"""
    return parse(text, w=weight(64, 1), bias=F(7)), {"x": randn(100, 64)}


def smoother():
    text = """(float[1, 32] x, float[1, 32] state) => (float[1, 32] y, float[1, 32] new_state) {
        [heavy] u = MatMul (x, w)  old = Mul (state, keep)  new = Mul (u, step)  new_state = Add (old, new)
        y = MatMul (new_state, v) }"""
    model = parse(text, w=weight(32, 32), v=weight(32, 32, seed=1), keep=F(0.999), step=F(0.001))
    return model, {"x": randn(1, 32), "state": randn(1, 32, seed=1)}
