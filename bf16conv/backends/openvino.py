"""OpenVINO on the CPU."""

import sys
from collections.abc import Iterator, Mapping
from typing import Any

import ml_dtypes
import numpy as np

from bf16conv.backends.interface import Backend, Feed, KernelTime, Machine
from bf16conv.backends.runtime import Program, Runtime, Samples, from_extra
from bf16conv.backends.worker import Unavailable
from bf16conv.config.targets import Target, load_target
from bf16conv.support.diagnostics import Diagnostic, note, warning


def import_openvino() -> Any:
    # OpenVINO reports its own import unless this package is missing, and has no switch for that.
    sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]
    import openvino

    return openvino


def cpu_has_bf16() -> bool:
    return "BF16" in import_openvino().Core().get_property("CPU", "OPTIMIZATION_CAPABILITIES")


def _takes_bf16() -> bool:
    """With AVX-512 it computes as a CPU with bfloat16 does, only slowly."""
    return cpu_has_bf16() or "WINOGRAD" in import_openvino().Core().get_property("CPU", "OPTIMIZATION_CAPABILITIES")


class OpenVino(Runtime):
    name, title, module, install = "openvino", "OpenVINO", "openvino", from_extra("openvino")

    def __init__(self, precision: str | None = None) -> None:
        """By default it narrows float32 nodes too, as on a CPU with bfloat16, unless a file's target says not."""
        self._precision = precision

    def with_options(self, options: Mapping[str, str]) -> Runtime:
        return OpenVino(
            "f32" if load_target(",".join([self.name, *map("=".join, options.items())])).keeps_float32 else "bf16"
        )

    def in_float32(self) -> Runtime:
        return OpenVino("f32")

    def load(self, path: str, samples: Samples) -> Program:
        precision = self._precision or ("bf16" if _takes_bf16() else "f32")
        return _Compiled(path, precision, {name: sample["shape"] for name, sample in samples.items()})

    def for_target(self, target: Target | None) -> Runtime:
        return self.in_float32() if target and target.keeps_float32 and not self._precision else self

    def accuracy_caveats(self, dtype: str) -> Iterator[Diagnostic]:
        if dtype == "float16":
            yield warning("computed_in_float32", runtime=self.title, dtype=dtype)
        elif not _takes_bf16():
            yield warning("bfloat16_emulated", runtime=self.title)

    def speed_caveats(self, dtype: str) -> Iterator[Diagnostic]:
        if dtype == "float16":
            yield note("no_fast_kernels", runtime=self.name, dtype=dtype)
        elif not cpu_has_bf16():
            yield note("no_bfloat16_instructions")

    def rivals(self) -> Mapping[str, Backend]:
        return {"OpenVINO's automatic bfloat16": OpenVino("bf16")} if cpu_has_bf16() else {}


class _Compiled(Program):
    """With the file's own shapes, as its users compile it. Only a graph that needs them gets the sizes in hand."""

    def __init__(self, path: str, precision: str, shapes: dict[str, list[int]]) -> None:
        self._openvino, self._path, self._precision = import_openvino(), path, precision
        self._core = self._openvino.Core()
        self._shapes: dict[str, list[int]] | None = None  # if they had to be fixed
        self._compile(shapes)

    def machine(self) -> Machine:
        version, device = (
            self._openvino.__version__.partition("-")[0],
            self._core.get_property("CPU", "FULL_DEVICE_NAME"),
        )
        return Machine(how="measured", runtime="OpenVINO", version=version, device=device.strip())

    def run(self, feed: Feed) -> dict[str, Any]:
        ov = self._openvino
        if self._shapes not in (None, shapes := {name: list(np.shape(array)) for name, array in feed.items()}):
            self._compile(shapes)
        # It exchanges bfloat16 as float16 arrays that hold the same bits.
        tensors = {
            name: ov.Tensor(a.view(np.float16), list(a.shape), ov.Type.bf16) if a.dtype == ml_dtypes.bfloat16 else a
            for name, a in feed.items()
            if name in self._inputs
        }
        return {
            name: array.view(ml_dtypes.bfloat16) if port.element_type == ov.Type.bf16 else array
            for port, array in self._request.infer(tensors).items()
            for name in port.names
        }

    def profile(self, feed: Feed, runs: int) -> list[KernelTime]:
        self._compile({name: list(np.shape(array)) for name, array in feed.items()}, PERF_COUNT=True)
        steps, found = self._compiled.get_runtime_model().get_ops(), list[KernelTime]()
        fused = {step.friendly_name: step.rt_info["originalLayersNames"].astype(str) for step in steps}
        for _ in range(runs):
            self.run(feed)
            for step in self._request.profiling_info:
                found.append(
                    KernelTime(f"{step.node_name} {fused.get(step.node_name)}", step.real_time.total_seconds())
                )
        return found

    def _compile(self, shapes: dict[str, list[int]], **settings: object) -> None:
        network = self._core.read_model(self._path)
        self._inputs = {name for port in network.inputs for name in port.names}
        settings["INFERENCE_PRECISION_HINT"] = self._precision
        if self._shapes is not None:
            network.reshape({name: shape for name, shape in shapes.items() if name in self._inputs})
            self._shapes = shapes
        try:
            self._compiled = self._core.compile_model(network, "CPU", settings)
        except RuntimeError as error:
            if self._shapes is not None or not network.is_dynamic():
                raise
            if not shapes:
                raise Unavailable("OpenVINO needs the inputs' sizes") from error
            self._shapes = shapes
            self._compile(shapes, **settings)
        self._request = self._compiled.create_infer_request()
