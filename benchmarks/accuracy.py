"""The tables of errors and of real runtimes. Each function yields its header, then its rows."""

import json
from pathlib import Path

from measure import Command, cost, side_by_side
from workbench import BF16CONV, MODELS, Rows, Workbench

_TOLERANCES = {"minilm": 0.009, "distilgpt2": 0.005, "ocr_det": 0.01, "ocr_rec": 0.03, "vad_lstm": 0.006}


def _error_after(bench: Workbench, model: Path, command: Command) -> str:
    bench.clear()
    return "fails" if cost(command).failed or not bench.out.exists() else bench.error(model)


def bfloat16(bench: Workbench) -> Rows:
    yield "Model", "bf16conv", "Multiply-adds in bfloat16", "Size", "AutoCast", "Quark"
    for name in bench.choose(MODELS):
        model = bench.model(name)
        made = bench.report(*bench.convert(model)[len(BF16CONV) :])["conversion"]
        ours = bench.error(model), f"{made['narrow_share']:.0%}", f"{made['size_after'] / made['size_before']:.2f}"
        yield name, *ours, *(_error_after(bench, model, bench.peer(peer, model)) for peer in ("autocast", "quark"))


def float16(bench: Workbench) -> Rows:
    yield "Model", "bf16conv", "Multiply-adds in float16", "ONNX Runtime's rewriter"
    for name in bench.choose(MODELS):
        model = bench.model(name)
        command = bench.convert(model, "--dtype", "float16", "--data", model.parent / "calib")
        share = bench.report(*command[len(BF16CONV) :])["conversion"]["narrow_share"]
        yield name, bench.error(model), f"{share:.0%}", _error_after(bench, model, bench.peer("rewriter", model))


def tuning(bench: Workbench) -> Rows:
    yield "Model", "Tolerance", "Error on unseen data", "Multiply-adds in bfloat16", "Plans run", "Time / diff"
    for name in bench.choose(_TOLERANCES):
        model, tolerance, report = bench.model(name), _TOLERANCES[name], bench.scratch / "tuned.json"
        data = ("--data", model.parent / "calib")
        search = ("--tune", "--tolerance", tolerance, "--json", report)
        tuned = cost((*BF16CONV, "convert", model, "-o", bench.out, *data, *search))
        diff = side_by_side({"diff": (*BF16CONV, "diff", model, bench.out, *data)}, 3)["diff"]
        found = json.loads(report.read_text())
        share, trials = f"{found['conversion']['narrow_share']:.0%}", found["tuning"]["trials"]
        yield name, f"{tolerance:.1%}", bench.error(model), share, trials, f"{tuned.seconds / diff.seconds:.1f}"


def openvino(bench: Workbench) -> Rows:
    """It has no rows on a CPU without bfloat16 instructions, so that the figures of one that has them stay."""
    yield "Model", "Speed-up", "OpenVINO's automatic bfloat16", "Emulated error", "Real error"
    cases = [("resnet50", None), ("minilm", None), ("ocr_det", None), ("ocr_rec", None), ("ocr_det", 2), ("ocr_rec", 3)]
    for name, percent in (case for case in cases if bench.choose(case[:1])):
        model = bench.model(name)
        command = ["convert", model, "-o", bench.out, "--target", "openvino"]
        tuning = ("--tune", "--tolerance", f"{percent}%", "--engine", "openvino", "--data", model.parent / "calib")
        bench.report(*command, *tuning if percent else ["--no-verify"])
        timings = bench.report("bench", model, bench.out, "--data", model.parent / "test", "--rounds", 40)["timings"]
        gains = [f"{t['speed_up']:.2f} ({t['speed_up_low']:.2f} to {t['speed_up_high']:.2f})" for t in timings[1:]]
        if len(gains) < 2:  # `bench` times the automatic bfloat16 only on a CPU that has the instructions
            return
        title = name + f", tuned to {percent}%" * bool(percent)
        yield title, *gains, bench.error(model), bench.error(model, "--engine", "openvino")


def loading(bench: Workbench) -> Rows:
    targets = ("ort-cpu", "openvino", "tensorrt")
    yield "Model", *targets
    for name in bench.choose(MODELS):
        model = bench.model(name)
        data = ("--data", min((model.parent / "test").glob("*.npz")))
        reports = (bench.report("convert", model, "-o", bench.out, *data, "--target", target) for target in targets)
        yield name, *(_outcome(**report["conversion"]["runtimes"][0]) for report in reports)


def _outcome(loaded_in: str | None, refusal: str | None, target_helps: bool, **others: object) -> str:
    if refusal:
        return "refused" if target_helps else "refused, as the original is"
    return "loads" if loaded_in else "not tried"
