"""The tables that set our float16 figures beside real runtimes', and the cost of emulating those."""

import sys
from pathlib import Path

from measure import cost
from workbench import HERE, Rows, Workbench, call, worst_error

_MODELS = {
    "ort-webgpu": ("minilm", "flan_t5_encoder", "resnet50", "ocr_det", "ocr_rec", "bigru"),
    "ort-arm64": ("minilm", "ocr_det", "vad_lstm", "bigru"),
}


def real_runtimes(bench: Workbench) -> Rows:
    yield "Model", "Runtime", "We report", "Real", "ONNX Runtime's rewriter", "onnxconverter-common"
    for target, python in bench.runtimes.items():
        for name in bench.choose(_MODELS[target]):
            model = bench.model(name)
            batch = min((model.parent / "test").glob("*.npz"))
            made = bench.report(
                "convert", model, "-o", bench.out, "--dtype", "float16", "--target", target, "--data", batch
            )
            errors = [_real_error(bench, python, model, batch)]
            for peer in ("rewriter", "onnxconverter"):
                bench.clear()
                failed = cost(bench.peer(peer, model)).failed
                errors.append("fails" if failed else _real_error(bench, python, model, batch))
            bench.clear()
            yield name, target, worst_error(made), *errors


def _real_error(bench: Workbench, python: Path, model: Path, batch: Path) -> str:
    """Of what was written last. The runtime's own Python records the outputs."""
    (recorded := bench.scratch / "recorded.npz").unlink(missing_ok=True)
    if cost((python, HERE / "record.py", bench.out, batch, recorded)).failed:
        return "does not run"
    return worst_error(bench.report("diff", model, "--data", batch, "--recorded", recorded))


def target_emulation(bench: Workbench) -> Rows:
    yield "Model", "Emulated for ort-webgpu / plain emulation"
    for name in bench.choose(("minilm", "resnet50", "ocr_det", "ocr_rec")):
        model = bench.model(name)
        yield name, call(sys.executable, HERE / "emulate_target.py", model, min((model.parent / "test").glob("*.npz")))
