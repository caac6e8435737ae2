"""Try a target's table on its hardware with one-node models, and print each entry that is contradicted, as JSON.

python benchmarks/probe_target.py ENGINE [OP ...]

The last line counts the entries that were tried. An op with no valid probe is not.
"""

import json
import sys
from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

sys.path.insert(0, str(Path(__file__).parents[1] / "scripts"))

import numpy as np
import onnx
from ort_arithmetic import _INTEGERS, SUMS
from ort_float16_targets import cases_by_version
from probes import FOREIGN, REDUCTIONS, backend_models, by_kind, checked, forced, from_text, ones

import bf16conv
from bf16conv.backends.registry import real_runtime
from bf16conv.backends.runtime import samples_of
from bf16conv.backends.worker import Crashed, TimedOut, Unavailable, Worker
from bf16conv.config.targets import Target, load_target
from bf16conv.conversion.loadability import what_stops
from bf16conv.conversion.plan.legality import kernel_types
from bf16conv.ir.io.load import load
from bf16conv.numerics.formats import FORMATS

CASES_PER_ENTRY = 3
PATIENCE = 120  # seconds
APART = 2  # two correct runs agree on an error's size far better than by this factor
TF32_SHOWS = 5e-5  # between the errors of a product in float32 and in TF32
# Each activation, and a place where its last step cancels most bits.
ACTIVATIONS = {"Elu": 0, "Selu": 0, "Erf": 0, "Tanh": 0, "Sigmoid": -6, "HardSigmoid": -2.45, "HardSwish": -2.95}


class Finding(NamedTuple):
    entry: str
    claim: str
    seen: str | None  # None if the hardware agrees


class Device:
    """Runs one model after another in one process, since a GPU takes seconds to start."""

    def __init__(self, engine: str, folder: Path) -> None:
        self._runtime, self._file, self._worker = real_runtime(engine), folder / "probe.onnx", Worker()

    def run(self, model: onnx.ModelProto, feed: dict[str, Any]) -> tuple[dict[str, Any], list[str]] | None:
        """Returns the outputs and the ops that were left to the CPU, or None if the model is refused."""
        onnx.save(model, self._file)
        self._runtime.admit(feed)
        with suppress(RuntimeError, Crashed, TimedOut, Unavailable):
            try:
                self._worker.make(PATIENCE, self._runtime.load, str(self._file), samples_of(feed))
            except RuntimeError:
                return None
            return self._worker.call(PATIENCE, "run", feed), [op for _, op in self._worker.call(PATIENCE, "fallback")]
        self.close()  # after a failed kernel, CUDA fails every later call
        self._worker = Worker()
        return None

    def close(self) -> None:
        self._worker.close()


def in_type(case: onnx.ModelProto, dtype: str) -> onnx.ModelProto | None:
    """Gives the case with its inputs and outputs in that type, if that is a valid model."""
    with suppress(bf16conv.Error, onnx.checker.ValidationError, onnx.shape_inference.InferenceError):
        onnx.checker.check_model(case, full_check=True)
        if dtype == "float32":
            return case
        result = forced(case, dtype, case.opset_import[0].version, [], narrow_io=True)
        if len(result.model.graph.node) == 1 and any(d.precision == dtype for d in result.plan.nodes.values()):
            return result.model
    return None


def find_lack(target: Target, case: onnx.ModelProto, dtype: str) -> str | None:
    """Says why, by the table, the device does not run the case."""
    model, format = load(case), FORMATS.get(dtype, FORMATS["float16"])
    (node,) = model.graph.nodes
    signature = model.signature(node)
    types = kernel_types(node, signature, format) if signature else {}
    if not target.has_kernel(node.kind, signature.since if signature else 1, types):
        return "no kernel"
    (stop,) = what_stops(model, model.opset, [target], format)
    return f"no {stop.what}" if stop else None


def is_plain(model: onnx.ModelProto) -> bool:
    """Whether it reads and makes float32 or whole numbers. The tables say nothing of other types."""
    types = [info.type.tensor_type.elem_type for info in (*model.graph.input, *model.graph.output)]
    kinds = (onnx.helper.tensor_dtype_to_np_dtype(each) for each in types)
    return bool(model.graph.input) and all(types) and all(each == np.float32 or each.kind in "iub" for each in kinds)


def try_kernels(device: Device, target: Target, ops: list[str]) -> Iterator[Finding]:
    models = [*map(checked, (*FOREIGN, *REDUCTIONS)), *backend_models(weights_too=True)]
    for kind, cases in by_kind(filter(is_plain, models)).items():
        if ops and kind not in ops:
            continue
        for since, stamped in cases_by_version(kind, cases, target.max_opset).items():
            valid = [case for case in stamped if in_type(case, "float32")]
            # Where the table refuses some uses of an op, every case is looked at, so that each such use is tried.
            valid = valid if any(kind in each.op for each in target.refuses) else valid[:CASES_PER_ENTRY]
            for dtype in ("float32", *target.types):
                by_claim = defaultdict(list)
                for case in filter(None, (in_type(each, dtype) for each in valid)):
                    with suppress(bf16conv.Error):
                        lack = find_lack(target, case, dtype)
                        by_claim[lack].append(case)
                for lack, some in by_claim.items():
                    yield from judge_kernel(device, some[:CASES_PER_ENTRY], f"{kind}-{since} in {dtype}", lack)


def judge_kernel(device: Device, cases: list[onnx.ModelProto], entry: str, lack: str | None) -> Iterator[Finding]:
    """An op that the runtime replaces by others, and runs partly on the CPU, decides nothing."""
    op, seen = cases[0].graph.node[0].op_type, "it is refused"
    for case in cases:
        if not (ran := device.run(case, ones(case))):
            continue
        if not ran[1]:
            yield Finding(entry, lack or "a kernel", "it runs on the device" if lack else None)
            return
        if op not in ran[1]:
            return
        seen = "it runs on the CPU"
    yield Finding(entry, lack or "a kernel", None if lack else seen)


def try_arithmetic(device: Device, target: Target, ops: list[str]) -> Iterator[Finding]:
    """Compares each op's real error with the one that is emulated from the table."""
    probes = {kind: (*each, 0.0, 1.0) for kind, each in SUMS.items()}
    probes |= {kind: (f"{kind} (x)", (4096,), (), centre, 0.01) for kind, centre in ACTIVATIONS.items()}
    probes |= {kind: (f"{kind} (x)", (2, 1 << 17), (), 0.0, 0.0) for kind in ("Softmax", "LogSoftmax")}
    for kind, (node, shape, weight, centre, spread) in probes.items():
        for dtype in target.types if not ops or kind in ops else ():
            normal, narrow = np.random.default_rng(0).standard_normal, FORMATS[dtype].dtype
            model = from_text(f"(float{list(shape)} x) => (float[] y) {{ y = {node} }}", 17)
            stored = {"w": np.asarray(normal(weight)).astype(narrow).astype(np.float32)} | _INTEGERS
            model.graph.initializer.extend(onnx.numpy_helper.from_array(w, k) for k, w in stored.items() if k in node)
            feed = {"x": (centre + spread * normal(shape)).astype(narrow)}
            settings: Any = {"force_narrow": "*", "narrow_all_io": True, "no_fold": True, "no_verify": True}
            result = bf16conv.convert(model, dtype=dtype, target=target.name, **settings)
            is_narrow = any(each.precision == dtype for each in result.plan.nodes.values())
            if is_narrow and (ran := device.run(result.model, feed)) and not ran[1]:
                exact = bf16conv.run(model, {"x": feed["x"].astype(np.float32)})["y"]
                emulated, real = (measure_error(exact, y["y"]) for y in (bf16conv.run(result, feed), ran[0]))
                agrees = emulated / APART <= real <= emulated * APART
                entry = f"the arithmetic of {kind} in {dtype}"
                yield Finding(entry, f"an error of {emulated:.3%}", None if agrees else f"an error of {real:.3%}")


def try_float32(device: Device, target: Target) -> Iterator[Finding]:
    x = np.random.default_rng(0).standard_normal((512, 512), np.float32)
    model = from_text("(float[512, 512] x) => (float[512, 512] y) { y = MatMul (x, x) }", 17)
    if ran := device.run(model, {"x": x}):
        claim = target.float32_in or "float32"
        seen = "tf32" if measure_error(x.astype(np.float64) @ x, ran[0]["y"]) > TF32_SHOWS else "float32"
        yield Finding("a float32 MatMul", f"it is computed in {claim}", None if seen == claim else f"in {seen}")


def measure_error(exact: Any, actual: Any) -> float:
    """Gives the relative L2 error, with 100% for anything worse."""
    return float(np.fmin(np.linalg.norm(actual.astype(np.float64) - exact) / np.linalg.norm(exact), 1))


def main(engine: str, ops: list[str]) -> None:
    target = load_target(engine)
    with TemporaryDirectory() as folder, closing(Device(engine, Path(folder))) as device:
        found = [*try_float32(device, target), *try_arithmetic(device, target, ops), *try_kernels(device, target, ops)]
    for finding in (wrong := [each for each in found if each.seen]):
        print(json.dumps(finding))
    print(json.dumps([f"{len(found)} entries tried", "", f"{len(wrong)} contradicted"]))


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2:])
