"""ONNX Runtime, with any one of its execution providers."""

import ctypes
import importlib
import json
import os
import platform
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import ml_dtypes
import numpy as np

from bf16conv.backends.interface import Feed, KernelTime, Machine
from bf16conv.backends.runtime import Program, Runtime, Samples
from bf16conv.backends.timing import seconds_per_call
from bf16conv.backends.worker import Unavailable
from bf16conv.config.targets import Target
from bf16conv.support.diagnostics import Diagnostic, note
from bf16conv.support.errors import brief

_ENDING = "ExecutionProvider"
_CPU = f"CPU{_ENDING}"
_SOFTWARE = "a software GPU"
_BFLOAT16 = 16  # as TensorProto numbers it


def import_onnxruntime() -> Any:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime

    return onnxruntime


class OnnxRuntime(Runtime):
    module = "onnxruntime"

    def __init__(self, name: str, provider: str, install: str, *, plugin: str | None = None) -> None:
        """`provider` may lack its ending, as "CoreML" does. `plugin` is the package that holds it, if one does."""
        self.name, self.install, self._plugin = name, install, plugin
        self._provider = re.sub(f"(?i){_ENDING}$", "", provider)
        self._is_cpu = self._provider.lower() == "cpu"
        self.title = "ONNX Runtime" if self._is_cpu else f"ONNX Runtime's {self._provider} provider"
        self._options: Mapping[str, str] = {}

    def with_options(self, options: Mapping[str, str]) -> Runtime:
        runtime = OnnxRuntime(self.name, self._provider, self.install, plugin=self._plugin)
        runtime._options = options
        return runtime

    def in_float32(self) -> Runtime:
        return self.with_options({**self._options, "use_tf32": "0"}) if self._provider.lower() == "cuda" else self

    def for_target(self, target: Target | None) -> Runtime:
        return self.in_float32() if target and target.keeps_float32 and "use_tf32" not in self._options else self

    def is_installed(self) -> bool:
        return super().is_installed() and (not self._plugin or importlib.util.find_spec(self._plugin) is not None)

    def load(self, path: str, samples: Samples) -> Program:
        ort = import_onnxruntime()
        provider = self._registered(ort)
        device = next((device for device in ort.get_ep_devices() if device.ep_name == provider), None)
        return _Loaded(partial(self._start, path, provider, device), provider, device)

    def _start(self, path: str, provider: str, device: Any, profile_to: str = "") -> Any:
        ort = import_onnxruntime()
        settings = ort.SessionOptions()
        settings.enable_profiling, settings.profile_file_prefix = bool(profile_to), profile_to
        settings.log_severity_level = 4
        settings.add_session_config_entry("session.force_spinning_stop", "1")  # or an idle session slows another
        settings.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
        if self._plugin:
            settings.add_provider_for_devices([device] if device else [], dict(self._options))
        providers = None if self._plugin else [(provider, dict(self._options))]
        try:
            session = ort.InferenceSession(path, settings, providers=providers, enable_fallback=False)
        except Exception as error:
            if "CreateProvider" in str(error):  # before it looked at the model
                raise Unavailable(f"{self.title} cannot start; {self.install}. It says: {brief(error)}") from error
            raise
        if provider not in session.get_providers():  # it would run all on the CPU, with only a log line to say so
            raise Unavailable(f"{self.title} cannot start: it finds no device, driver or library; {self.install}")
        return session

    def accuracy_caveats(self, dtype: str) -> Iterator[Diagnostic]:
        if self._is_cpu and dtype == "float16" and platform.machine().lower() in {"x86_64", "amd64"}:
            yield note("x86_computes_in_float32")

    def speed_caveats(self, dtype: str) -> Iterator[Diagnostic]:
        if self._is_cpu and (dtype != "float16" or any(self.accuracy_caveats(dtype))):
            yield note("no_fast_kernels", runtime=self.name, dtype=dtype)
        if self.machine().device == _SOFTWARE:
            yield note("software_gpu")
        if self._provider.lower() == "cuda":
            yield note("baseline_in_float32" if self._options.get("use_tf32") == "0" else "baseline_in_tf32")
        elif "tensorrt" in self._provider.lower():
            yield note("baseline_in_tf32")

    def _registered(self, ort: Any) -> str:
        """The provider's full name."""
        if self._plugin:
            os.environ.setdefault("ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER", "1")  # only where it finds no GPU
            ort.register_execution_provider_library(self.name, importlib.import_module(self._plugin).get_library_path())
        installed = [*ort.get_available_providers(), *(device.ep_name for device in ort.get_ep_devices())]
        by_word = {name.removesuffix(_ENDING).lower(): name for name in installed}
        if not (name := by_word.get(self._provider.lower().replace("directml", "dml"))):
            others = ", ".join(name.removesuffix(_ENDING) for name in by_word.values())
            raise Unavailable(f"{self.title} is not installed; {self.install}. This build has: {others}")
        return str(name)


class _Loaded(Program):
    def __init__(self, start: Callable[..., Any], provider: str, device: Any) -> None:
        self._start, self._provider, self._device, self._ort = start, provider, device, import_onnxruntime()
        self._session = start()

    def machine(self) -> Machine:
        machine = Machine(how="measured", runtime="ONNX Runtime", version=self._ort.__version__)
        if self._provider == _CPU:
            return replace(machine, device=f"an {platform.machine()} CPU")
        machine = replace(
            machine, runtime=f"ONNX Runtime's {self._provider.removesuffix(_ENDING).replace('Gpu', 'GPU')} provider"
        )
        if not self._device:
            return machine
        hardware, own = self._device.device, self._device.ep_metadata.get("version", machine.version)
        is_software = hardware.type.name == "CPU" and self._provider.startswith("WebGpu")
        name = hardware.metadata.get("Description") or f"{hardware.vendor} {hardware.type.name}".strip()
        version = machine.version if own == machine.version else f"{own}, in ONNX Runtime {machine.version}"
        return replace(machine, version=version, device=_SOFTWARE if is_software else name)

    def fallback(self) -> list[tuple[str, str]] | None:
        if self._provider == _CPU:
            return None
        parts = (part for part in self._session.get_provider_graph_assignment_info() if part.ep_name == _CPU)
        return [(node.name, node.op_type) for part in parts for node in part.get_nodes()]

    def seconds(self, feed: Feed, repeats: int) -> float:
        """Binding copies the inputs to the device once. The outputs come back each time, which waits for the device."""
        if self._provider == _CPU or not all(isinstance(a, np.ndarray) and a.dtype.kind != "O" for a in feed.values()):
            return super().seconds(feed, repeats)
        binding, values = self._session.io_binding(), {name: self._value(array) for name, array in feed.items()}
        for name, value in values.items():
            binding.bind_ortvalue_input(name, value)
        for port in self._session.get_outputs():
            binding.bind_output(port.name)
        return seconds_per_call(partial(self._session.run_with_iobinding, binding), repeats)

    def profile(self, feed: Feed, runs: int) -> list[KernelTime]:
        with TemporaryDirectory() as folder:
            self._session = self._start(str(Path(folder, "profile")))
            for _ in range(runs):
                self.run(feed)
            events = json.loads(Path(self._session.end_profiling()).read_bytes())
        kernels = (event for event in events if event["name"].endswith("_kernel_time"))
        return [
            KernelTime(event["name"], event["dur"] / 1e6, bool(re.search("Conv|MatMul|Gemm", event["args"]["op_name"])))
            for event in kernels
        ]

    def run(self, feed: Feed) -> dict[str, Any]:
        session = self._session
        if all("bfloat16" not in port.type for port in (*session.get_inputs(), *session.get_outputs())):
            results = session.run(None, dict(feed))
        else:  # `run` neither takes nor returns bfloat16
            results = map(_array, session.run_with_ort_values(None, {name: self._value(a) for name, a in feed.items()}))
        return dict(zip((port.name for port in session.get_outputs()), results, strict=True))

    def _value(self, array: Any) -> Any:
        if array.dtype == ml_dtypes.bfloat16:
            return self._ort.OrtValue.ortvalue_from_numpy_with_onnx_type(array.view(np.uint16), _BFLOAT16)
        return self._ort.OrtValue.ortvalue_from_numpy(array)


def _array(value: Any) -> Any:
    if value.data_type() != "tensor(bfloat16)":
        return value.numpy()
    raw = ctypes.string_at(value.data_ptr(), value.tensor_size_in_bytes())
    return np.frombuffer(raw, ml_dtypes.bfloat16).reshape(value.shape())
