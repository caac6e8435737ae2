"""Blame in a model with too many nodes to probe each one."""

import json

import numpy as np
import onnx
import pytest
from helpers import ANY, cli, parse, randn, saved

import bf16conv
from bf16conv.blame.effects import Prober

FAULT = "[fault] up = Add (h20, level)  f = Sub (up, level)"


def deep(inputs="float[N, 32] h0", start="", fault="f = Identity (h20)", **constants):
    """Forty layers that keep the size of their input, with `fault` in the middle."""
    lines = [start]
    for i in range(40):
        lines += [f"m{i} = MatMul ({'f' if i == 20 else f'h{i}'}, w{i})  h{i + 1} = LeakyRelu <alpha = 0.9> (m{i})"]
        lines += [fault] * (i == 19)
    weights = {f"w{i}": np.float32(1.05 * np.linalg.qr(randn(32, 32, seed=i))[0]) for i in range(40)}
    return parse(f"({inputs}) => (float[] h40) {{ {' '.join(lines)} }}", **weights | constants)


@pytest.fixture
def probes(monkeypatch):
    """The shape of the first input of each probe."""
    shapes, run = [], Prober.run

    def counting(self, overrides, report=None):
        shapes.extend([next(iter(self._feeds[0].values())).shape] * len(overrides))
        return run(self, overrides, report)

    monkeypatch.setattr(Prober, "run", counting)
    return shapes


def blamed(model, data):
    return bf16conv.diff(model, bf16conv.convert(model, force_narrow="*"), data=data, layers=True)


def test_an_error_that_is_spread_is_said_to_be_after_a_few_probes(probes):
    model = deep()
    report = bf16conv.diff(model, bf16conv.convert(model, target=ANY), data={"h0": randn(8, 32)}, layers=True)
    assert not report.culprits
    assert "No single node is to blame" in str(report)
    assert len(probes) <= 20


def test_a_fault_in_one_sample_is_found_on_that_sample_and_confirmed_on_the_batch(probes):
    model, level = deep("float[N, 32] h0, float[N, 1] level", fault=FAULT), np.zeros((8, 1), "f")
    level[5] = 256
    report = blamed(model, {"h0": randn(8, 32), "level": level})
    assert report.culprits[0].node == "fault"
    assert report.culprits[0].effect == pytest.approx(report.outputs[0].rel_l2, rel=0.2)
    assert probes.count((1, 32)) > probes.count((8, 32)) / 2 > 0


@pytest.mark.parametrize(("first", "length"), [(0, 64), (400, 512)], ids=["everywhere", "only at late positions"])
def test_a_text_is_cut_short_only_if_its_start_shows_the_error(probes, first, length):
    start = "h0 = Gather (table, ids)  level = Gather (levels, positions)"
    levels = np.float32(256 * (np.arange(512) >= first))[:, None]
    model = deep("int64[1, T] ids, int64[1, T] positions", start, FAULT, table=randn(100, 32), levels=levels)
    report = blamed(model, {"ids": np.arange(512)[None] % 100, "positions": np.arange(512)[None]})
    assert report.culprits[0].node == "fault"
    assert probes[0] == (1, length)


@pytest.mark.parametrize(
    ("flags", "seeks"),
    [((), False), (("--layers",), True), (("--json", "r.json"), True), (("--tolerance", "0.1%"), True)],
)
def test_a_page_gets_culprits_only_if_they_are_asked_for_or_needed(probes, tmp_path, monkeypatch, flags, seeks):
    monkeypatch.chdir(tmp_path)
    cli("convert", saved(deep(), "m.onnx"), "--html", "r.html", "--tolerance", "5%", *flags)
    assert bool(probes) == seeks
    assert json.dumps("m39") in (tmp_path / "r.html").read_text()


def with_faults(layers):
    """Each fault adds and subtracts its own column of the input `level`."""
    model = deep(f"float[N, 32] h0, {', '.join(f'float[N, 1] level{i}' for i in layers)}")
    for i in layers:
        (reader,) = (node for node in model.graph.node if node.output[0] == f"m{i}")
        up = onnx.helper.make_node("Add", [reader.input[0], f"level{i}"], [f"up{i}"], f"fault{i}")
        model.graph.node.extend([up, onnx.helper.make_node("Sub", [f"up{i}", f"level{i}"], [f"down{i}"])])
        reader.input[0] = f"down{i}"
    return model


def test_faults_in_different_samples_are_both_found():
    first, second = np.zeros((2, 8, 1), "f")
    first[:7], second[7] = 128, 256
    report = blamed(with_faults([10, 30]), {"h0": randn(8, 32), "level10": first, "level30": second})
    assert {culprit.node for culprit in report.culprits[:2]} == {"fault10", "fault30"}


def test_the_same_fault_in_many_layers_is_no_spread_error():
    layers = range(2, 40, 4)
    report = blamed(with_faults(layers), {"h0": randn(8, 32)} | {f"level{i}": np.full((8, 1), 48, "f") for i in layers})
    assert {culprit.node for culprit in report.culprits} == {f"fault{i}" for i in layers}
