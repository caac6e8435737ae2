"""ONNX Runtime, with any one of its execution providers."""

import copy
import ctypes
import importlib
import json
import os
import pkgutil
import platform
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import ml_dtypes
import numpy as np

from bf16conv.backends.interface import Feed, KernelTime, Machine
from bf16conv.backends.runtime import Program, Runtime, Samples
from bf16conv.backends.timing import seconds_per_call
from bf16conv.backends.worker import Unavailable, take_printed
from bf16conv.config.targets import Target
from bf16conv.support.diagnostics import Diagnostic, note

_ENDING = "ExecutionProvider"
_CPU = f"CPU{_ENDING}"
_SOFTWARE = "a software GPU"
_BFLOAT16 = 16  # as TensorProto numbers it
_LOGGED_ERROR = re.compile(r"\[E:onnxruntime:.*?\] (.*?)(?:\x1b|$)", re.MULTILINE)
# Places in the runtime's sources, and the library that needed a missing one.
_PLACES = re.compile(r"(?s)^.*(with error: | : FAIL : |(?=CUDA failure))| ; GPU=.*")
_NVIDIA = {"cuda", "tensorrt", "nvtensorrtrtx"}
_KEEP_TYPES = {"cpu", "cuda", "webgpu", "nvtensorrtrtx"}  # others may pick a precision of their own


def import_onnxruntime() -> Any:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime

    return onnxruntime


def provider_key(name: str) -> str:
    """Gives one spelling to WebGPU, WebGpuExecutionProvider and the package onnxruntime_ep_webgpu."""
    return re.sub(f"^onnxruntime_(ep_)?|_|{_ENDING.lower()}$", "", name.lower()).replace("directml", "dml")


def _installed_plugins() -> dict[str, str]:
    """Lists their packages by provider, and imports none."""
    names = (module.name for module in pkgutil.iter_modules())
    return {provider_key(name): name for name in names if re.fullmatch(r"onnxruntime_(ep_\w+|qnn)", name)}


class OnnxRuntime(Runtime):
    module = "onnxruntime"

    def __init__(self, name: str, provider: str, install: str, *, tf32: str | None = None) -> None:
        """`provider` may lack its ending, as "CoreML" does. `tf32` is the option that turns TF32 off when it is 0."""
        self.name, self.install, self.provider, self._tf32 = name, install, provider_key(provider), tf32
        self._is_cpu = self.provider == "cpu"
        self.title = "ONNX Runtime" if self._is_cpu else f"ONNX Runtime's {provider.removesuffix(_ENDING)} provider"
        self._options: Mapping[str, str] = {}

    def can_be_tried(self) -> bool:
        if not self.is_installed():
            return False
        built_in = map(provider_key, import_onnxruntime().get_available_providers())
        return self.provider in built_in or self.provider in _installed_plugins()

    def with_options(self, options: Mapping[str, str]) -> Runtime:
        runtime = copy.copy(self)
        runtime._options, runtime._machine = {**self._options, **options}, None  # noqa: SLF001
        return runtime

    def in_float32(self) -> Runtime:
        return self.with_options({self._tf32: "0"}) if self._tf32 else self

    def for_target(self, target: Target | None) -> Runtime:
        return self.in_float32() if target and target.keeps_float32 and self._tf32 not in self._options else self

    def cannot_start(self, cause: str) -> Unavailable:
        return super().cannot_start(_PLACES.sub("", cause))

    def load(self, path: str, samples: Samples) -> Program:
        return self._load(path, dict(self._options))

    def _load(self, path: str, options: dict[str, str]) -> Program:
        ort = import_onnxruntime()
        provider, is_plugin = self._register(ort)
        devices = [device for device in ort.get_ep_devices() if device.ep_name == provider]
        for key in [key for key in options if any(key in each.ep_metadata for each in devices)]:  # as ov_device=NPU
            wanted = options.pop(key)
            devices = [each for each in devices if each.ep_metadata.get(key) == wanted]
        if is_plugin and not devices:
            raise self.cannot_start(_logged_error() or "it finds no such device")
        start = partial(self._start, path, provider, options, devices[:1] if is_plugin else [])
        return _Loaded(start, provider, next(iter(devices), None))

    def _start(self, path: str, provider: str, options: Any, devices: list[Any], profile_to: str = "") -> Any:
        ort = import_onnxruntime()
        settings = ort.SessionOptions()
        settings.enable_profiling, settings.profile_file_prefix = bool(profile_to), profile_to
        settings.log_severity_level = 3  # errors, for `_logged_error`
        settings.add_session_config_entry("session.force_spinning_stop", "1")  # or an idle session slows another
        settings.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
        if devices:
            settings.add_provider_for_devices(devices, options)
        providers = None if devices else [(provider, options)]
        try:
            session = ort.InferenceSession(path, settings, providers=providers, enable_fallback=False)
        except Exception as error:
            if (cause := _logged_error()) and cause[-40:] not in str(error):  # it only says that a step failed
                raise RuntimeError(f"{_PLACES.sub('', str(error))} It logged: {cause}") from error
            raise
        if provider not in session.get_providers():  # it would run all on the CPU, with only a log line to say so
            raise self.cannot_start(_logged_error() or "it finds no device")
        return session

    def accuracy_caveats(self, dtype: str) -> Iterator[Diagnostic]:
        if self._is_cpu and dtype == "float16" and platform.machine().lower() in {"x86_64", "amd64"}:
            yield note("x86_computes_in_float32")
        if self.provider not in _KEEP_TYPES:
            yield note("provider_may_widen", runtime=self.title, dtype=dtype)

    def speed_caveats(self, dtype: str) -> Iterator[Diagnostic]:
        if self._is_cpu and (dtype != "float16" or any(self.accuracy_caveats(dtype))):
            yield note("no_fast_kernels", runtime=self.name, dtype=dtype)
        if self.machine().device == _SOFTWARE:
            yield note("software_gpu")
        if self.provider in _NVIDIA:
            yield note("baseline_in_float32" if self._options.get(self._tf32 or "") == "0" else "baseline_in_tf32")

    def _register(self, ort: Any) -> tuple[str, bool]:
        """Loads the provider's libraries. Returns its full name, and whether it is a plugin."""
        built_in = {provider_key(name): name for name in ort.get_available_providers()}
        if self.provider in built_in:
            if self.provider in _NVIDIA:
                ort.preload_dlls()  # CUDA and cuDNN from pip are on no search path
            return built_in[self.provider], False
        if self.provider not in (plugins := _installed_plugins()):
            others = ", ".join(name.removesuffix(_ENDING) for name in [*built_in.values(), *plugins])
            raise Unavailable(f"{self.title} is not installed; {self.install}. This build has: {others}")
        try:
            return _register_plugin(plugins[self.provider]), True
        except Exception as error:
            raise self.cannot_start(str(error)) from error


@cache
def _register_plugin(package: str) -> str:
    os.environ.setdefault("ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER", "1")  # only where it finds no GPU
    plugin = importlib.import_module(package)
    for library in Path(plugin.get_library_path()).parent.glob("libcudart.so*"):
        ctypes.CDLL(str(library))  # NVIDIA's plugin brings it, and looks for it only in the system's folders
    import_onnxruntime().register_execution_provider_library(plugin.get_ep_name(), plugin.get_library_path())
    return str(plugin.get_ep_name())


def _logged_error() -> str | None:
    """Gives the first error in the log. Often only that tells why a provider failed."""
    logged = _LOGGED_ERROR.search(take_printed())
    return _PLACES.sub("", logged[1]) if logged else None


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
        if provider_key(self._provider) in _NVIDIA:  # it would time each kernel's launch, and not its work
            return []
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
