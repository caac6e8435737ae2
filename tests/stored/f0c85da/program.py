"""A user's program, written against release f0c85da. Run with that release, it wrote the files beside it.

    python program.py FOLDER

Later releases must run it with no change but the upgrade steps of CHANGELOG.md.
"""

import json
import os
import runpy
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import onnx

import bf16conv

OUTPUT = """name rel_l2 snr_db cosine max_abs mean_abs top1 top5 mismatches not_close elements new_nan new_inf lost_inf
    lost_nan old_non_finite shape_change type_change worst_batch worst_rel_l2 spread parts histogram"""
LAYER = "node op tensor precision rel_l2 local_rel_l2 cosine max_abs new_nan new_inf shape_change original converted"
CULPRIT = "node op effect local_rel_l2 cause detail keep_fp32 rel_l2_after"


def noise(*shape, seed):
    """NumPy keeps RandomState's stream the same in all its releases."""
    return np.random.RandomState(seed).standard_normal(shape).astype(np.float32)


def parsed(text, **weights):
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 17]> stored {text}')
    model.graph.initializer.extend(onnx.numpy_helper.from_array(array, name) for name, array in weights.items())
    return model


def pooling():
    """In float16, `conv` needs its inputs' levels and `large` needs its weight scaled."""
    text = """(float[N, 64, 4, 4] x) => (float[N, 32] logits) {
        [conv] c = Conv (x, w, b)  [pool] p = GlobalAveragePool (c)  [flat] f = Flatten (p)
        [large] h = MatMul (f, big)  [norm] n = LayerNormalization (h, g)  [last] logits = MatMul (n, v) }"""
    w, level = np.round(noise(32, 64, 1, 1, seed=0) * 2**16) / 2**16, np.round(12 + 4 * noise(64, 1, 1, seed=1)) / 4
    bias = -(w.astype(np.float64) * level).sum((1, 2, 3)).astype(np.float32)
    weights = {"big": noise(32, 32, seed=2) * 2**12, "g": np.ones(32, np.float32), "v": noise(32, 32, seed=3) / 4}
    batches = [{"x": level + noise(8, 64, 4, 4, seed=10 + index)} for index in range(4)]
    return parsed(text, w=w, b=bias, **weights), batches


def overflowing():
    text = "(float[4, 32] x) => (float[4, 32] y) { [m] h = MatMul (x, w)  [norm] y = LayerNormalization (h, g) }"
    return parsed(text, w=noise(32, 32, seed=0) * 2**13, g=np.ones(32, np.float32)), {"x": noise(4, 32, seed=1)}


def smoother():
    text = """(float[4, 32] x, float[4, 32] state) => (float[4, 32] y, float[4, 32] new_state) {
        [mix] u = MatMul (x, w)  [add] new_state = Add (state, u)  [out] y = MatMul (new_state, w) }"""
    return parsed(text, w=noise(32, 32, seed=0) / 4), {"x": noise(4, 32, seed=1), "state": noise(4, 32, seed=2)}


def decoder():
    text = """(int64[1, S] input_ids, float[1, 1, P, 32] "past_key_values.0.key")
        => (float[1, S, 40] logits, float[1, 1, T, 32] "present.0.key") {
        x = Gather (table, input_ids)  k = Unsqueeze (x, one)
        "present.0.key" = Concat <axis = 2> ("past_key_values.0.key", k)
        m = ReduceMean <axes = [2], keepdims = 0> ("present.0.key")  h = Add (x, m)  logits = MatMul (h, head) }"""
    model = parsed(text, table=noise(40, 32, seed=0), head=noise(32, 40, seed=1), one=np.array([1]))
    return model, {"input_ids": np.array([[3, 14, 15]])}


def attributes(result, names):
    return {name: getattr(result, name) for name in names.split()}


def tuning():
    model, batches = pooling()
    tuned = bf16conv.tune(model, data=batches, dtype="float16", tolerance=0.002, layers=True, max_seconds=600)
    assert isinstance(tuned, bf16conv.Tuning) and isinstance(tuned, bf16conv.Conversion) and tuned.passed
    tuned.save_rules("rules.toml")
    tuned.report.save_json("tuned.json")
    tuned.report.save_html("tuned.html")
    assert bf16conv.convert(model, rules="rules.toml").model == tuned.model

    report = tuned.report
    assert isinstance(report, bf16conv.Report) and (report.verdict, report.passed) == ("pass", True)
    assert report.findings == [] and "PASSED" in str(report)
    assert attributes(report.outputs[0], OUTPUT)["rel_l2"] == report.to_dict()["outputs"][0]["rel_l2"]
    assert attributes(report.outputs[0].parts[0], "kind where error")["error"] > 0
    assert attributes(report.layers[0], LAYER)["original"].keys() == {"mean", "std", "min", "max"}
    assert attributes(report.culprits[0], CULPRIT)["node"] in report.culprits[0].keep_fp32


def scaling():
    model, batch = overflowing()
    result = bf16conv.convert(model, dtype="float16", data=batch)
    result.save("scaled.onnx", external_data=False)
    assert bf16conv.diff(model, "scaled.onnx", data=batch, tolerance={"y": 0.002}, outputs="y").passed


def choosing():
    model, batch = smoother()
    seen = []

    def is_last(node):
        assert isinstance(node, bf16conv.NodeInfo)
        seen.append(attributes(node, "id op domain idioms attributes input_shapes output_shapes weight_elements"))
        return node.id == "out"

    rule = bf16conv.Rule(op="MatMul", when=is_last, class_="fp32", reason="mine")
    result = bf16conv.convert(model, rules=[rule], preset="balanced", target="onnx", narrow_io="x", no_fold=True)
    decision = attributes(result.plan.nodes["out"], "id op precision reason idioms")
    assert (decision["precision"], result.plan.opset, result.notes) == ("float32", 17, ())
    assert "mine" in decision["reason"] and seen[0]["weight_elements"] == 1024
    assert isinstance(result.model, onnx.ModelProto)
    once = bf16conv.run(result.to_graphsurgeon(), batch, engine="numpy")
    assert (bf16conv.Session(result, engine="numpy").run(batch)["y"] == once["y"]).all()
    try:
        bf16conv.convert(model, preset="none such")
    except bf16conv.Error:
        return
    raise AssertionError("a bad preset was taken")


def judging():
    """Reports that fill the keys which are null or empty in a plain one."""
    model, batch = smoother()
    stepped = bf16conv.diff(model, bf16conv.convert(model), data=batch, carry={"new_state": "state"}, steps=2, atol=1)
    model, batches = pooling()
    labelled = [batch | {"label": np.arange(8)} for batch in batches]
    overflowed = bf16conv.convert(model, dtype="float16", force_narrow="*", no_verify=True)
    failed = bf16conv.diff(model, overflowed, data=labelled, labels="label")
    assert (failed.verdict, failed.passed) == ("fail", False)
    model, prompt = decoder()
    generated = bf16conv.diff(model, bf16conv.convert(model), data=prompt, generate=2)
    model, batch = smoother()
    batches = [batch | {"x": noise(4, 32, seed=seed)} for seed in range(4, 8)]
    searched = bf16conv.tune(model, data=batches, tolerance=0.0025).report
    for name, report in {"stepped": stepped, "failed": failed, "generated": generated, "searched": searched}.items():
        Path(f"{name}.json").write_text(json.dumps(report.to_dict()) + "\n")


def commanding():
    onnx.save(smoother()[0], "smoother.onnx")
    arguments = ["bf16conv", "convert", "smoother.onnx", "--keep-fp32", "out", "--json", "command.json"]
    with mock.patch.object(sys, "argv", arguments):
        try:
            runpy.run_module("bf16conv", run_name="__main__")
        except SystemExit as done:
            assert done.code == 0


def main():
    for step in (tuning, scaling, choosing, judging, commanding):
        step()


if __name__ == "__main__":
    os.chdir(sys.argv[1])
    main()
