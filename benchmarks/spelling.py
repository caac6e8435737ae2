"""The table of what our rewrites cost by themselves: a result, widened to float32 again, beside its original."""

from pathlib import Path

from workbench import MODELS, Rows, Workbench, call

from bf16conv.ir.io.load import load
from bf16conv.ir.io.save import save
from bf16conv.numerics.formats import FORMATS
from bf16conv.passes.widen import widened

_OPENVINO = "openvino,INFERENCE_PRECISION_HINT=f32"  # by default it would narrow the widened result again
_CASES = (("openvino", _OPENVINO), ("onnx", "ort-cpu"), ("onnx", _OPENVINO))  # the target, and where it is timed


def spelling(bench: Workbench) -> Rows:
    yield "Model", "--target openvino, on OpenVINO", "No target, on ONNX Runtime", "No target, on OpenVINO"
    for name in bench.choose(MODELS):
        yield name, *(_ratio(bench, bench.model(name), target, runtime) for target, runtime in _CASES)


def _ratio(bench: Workbench, model: Path, target: str, runtime: str) -> str:
    call(*bench.convert(model, "--target", target))
    save(widened(load(bench.out), FORMATS.values()), wide := bench.scratch / "wide.onnx", external=None)
    report = bench.report("bench", model, wide, "--runtime", runtime, "--data", model.parent / "test", "--rounds", 9)
    return f"{1 / report['timings'][1]['speed_up']:.2f}" if report else "does not run"
