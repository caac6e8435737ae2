"""The tables of time and memory. Each function yields its header, then its rows."""

import json
import sys
from pathlib import Path

from measure import Command, cost, side_by_side
from workbench import BF16CONV, HERE, Rows, Workbench, call

_LOAD_AND_SAVE = "import onnx, sys; onnx.save(onnx.load(sys.argv[1]), sys.argv[2])"


def converting(bench: Workbench) -> Rows:
    yield "Model", "onnx.load + save", "bf16conv", "bf16conv / load + save", "ONNX Runtime's rewriter", "AutoCast"
    for name in bench.choose(("minilm", "resnet50", "distilgpt2")):
        model = bench.model(name)
        bare = (sys.executable, "-c", _LOAD_AND_SAVE, model, bench.scratch / "bare.onnx")
        copy, ours = side_by_side({"bare": bare, "ours": bench.convert(model)}, 9).values()
        peers = (cost(bench.peer(peer, model)) for peer in ("rewriter", "autocast"))
        yield name, copy, ours, f"{ours.seconds / copy.seconds:.2f}", *peers


def verifying(bench: Workbench) -> Rows:
    yield "Model", "Emulated / plain run", "diff", "diff --layers", "--layers / diff"
    for name in bench.choose(("minilm", "resnet50", "smollm2")):
        model = bench.model(name)
        call(*bench.convert(model))
        diff = (*BF16CONV, "diff", model, bench.out, "--data", data := model.parent / "test")
        emulation = call(sys.executable, HERE / "emulate.py", model, min(data.glob("*.npz")))
        plain, layers = side_by_side({"diff": diff}, 3)["diff"], cost((*diff, "--layers"))
        yield name, emulation, plain, layers, f"{layers.seconds / plain.seconds:.1f}"


def choosing(bench: Workbench) -> Rows:
    yield "Model", "Chosen", "--dtype auto", "Over convert in that type", "Over convert in bfloat16"
    for name in bench.choose(("minilm", "resnet50", "ocr_det", "ocr_rec")):
        model, report = bench.model(name), bench.scratch / "auto.json"
        convert = (*BF16CONV, "convert", model, "-o", bench.out, "--data", model.parent / "calib", "--json", report)
        costs = side_by_side({dtype: (*convert, "--dtype", dtype) for dtype in ("bfloat16", "float16", "auto")}, 1)
        chosen = json.loads(report.read_text())["dtype"]
        ratios = (f"{costs['auto'].seconds / costs[dtype].seconds:.1f}" for dtype in (chosen, "bfloat16"))
        yield name, chosen, costs["auto"], *ratios


def decoding(bench: Workbench) -> Rows:
    yield "Decoder", "Session step / ONNX Runtime's", "Next tokens that agree", "KL divergence"
    model, narrow = bench.decoder(), ("--narrow-io", "past*", "--narrow-io", "present*")
    found = bench.report("convert", model, "-o", bench.out, *narrow, "--generate", 32)["generation"]
    ratio = call(sys.executable, HERE / "emulate.py", model)
    yield "smollm2 with its cache", ratio, f"{found['agreeing']} of {found['tokens']}", f"{found['kl']:.2g}"


def scaling(bench: Workbench) -> Rows:
    yield "Job", "Cost", "Baseline", "Time / baseline"
    for kind, title in (("chain", "a chain"), ("fan", "readers of one tensor")):
        commands = {n: bench.convert(bench.generated(kind, int(n), n)) for n in ("10000", "100000")}
        few, many = side_by_side(commands, 3).values()
        yield f"convert 100,000 nodes, {title}", many, f"10,000 nodes: {few}", f"{many.seconds / few.seconds:.1f}"
    model = bench.generated("lopsided", 32)
    commands = {"ours": bench.convert(model), "copy": ("cp", model.with_suffix(".data"), bench.scratch / "copy")}
    ours, copy, start = side_by_side(commands | {"start": (sys.executable, "-c", "import onnx")}, 3).values()
    baseline = f"cp: {copy.seconds:.2f} s, start-up: {start.seconds:.2f} s"
    yield (
        "convert 3 GiB, 1 GiB of it one tensor",
        ours,
        baseline,
        f"{(ours.seconds - start.seconds) / copy.seconds:.1f}",
    )
    call(*bench.convert(model := bench.generated("layers", 48)))
    yield "diff 3 GiB in 48 layers", cost((*BF16CONV, "diff", model, bench.out)), "", ""


def wide_search(bench: Workbench) -> Rows:
    yield "Search on 10,000 nodes", "Cost", "Tolerance met", "Plans run", "Multiply-adds in bfloat16"
    model, report = bench.generated("branches", 2500), bench.scratch / "wide.json"
    for seconds in (10, 30, 90):
        tune = ("--tune", "--tolerance", 0.002, "--max-seconds", seconds, "--json", report)
        spent = cost((*BF16CONV, "convert", model, "-o", bench.out, *tune), allowed=(0, 1))
        found = json.loads(report.read_text())
        met, share = "no" if found["verdict"] == "fail" else "yes", found["conversion"]["narrow_share"]
        yield f"--max-seconds {seconds}", spent, met, found["tuning"]["trials"], f"{share:.0%}"


def linked_form(bench: Workbench) -> Rows:
    yield "Load, then save", "bf16conv", "onnx-ir", "bf16conv / onnx-ir"

    def round_trip(python: object, which: str, model: Path) -> Command:
        return (python, HERE / "onnx_ir_round_trip.py", which, model, bench.out)

    for title, kind, count in (("100,000 nodes", "chain", 100_000), ("3 GiB", "lopsided", 32)):
        model, pythons = bench.generated(kind, count), {"ours": sys.executable, "onnx-ir": bench.python("onnx-ir")}
        ours, theirs = side_by_side({which: round_trip(pythons[which], which, model) for which in pythons}, 3).values()
        yield title, ours, theirs, f"{ours.seconds / theirs.seconds:.2f}"
