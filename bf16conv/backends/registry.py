"""Every backend, by the name that `--engine` takes. A target of the same name is load-checked on it."""

import platform
import re
from collections.abc import Iterable

from bf16conv.backends.emulator.engine import KERNEL_SOURCES, Engine, UserKernels
from bf16conv.backends.emulator.runner import Emulator
from bf16conv.backends.interface import Backend
from bf16conv.backends.onnxruntime import OnnxRuntime
from bf16conv.backends.openvino import OpenVino
from bf16conv.backends.runtime import Runtime
from bf16conv.backends.tensorrt import TensorRt
from bf16conv.config.targets import split_settings
from bf16conv.support.errors import Error, suggest

_FOR_WEBGPU = "install bf16conv's extra `webgpu` and, with no GPU, a recent Mesa lavapipe (see docs/engines.md)"
REAL_RUNTIMES: dict[str, Runtime] = {
    runtime.name: runtime
    for runtime in (
        OnnxRuntime("ort-cpu", "CPU", "install bf16conv's extra `cpu`"),
        OnnxRuntime("ort-webgpu", "WebGPU", _FOR_WEBGPU, plugin="onnxruntime_ep_webgpu"),
        OnnxRuntime("ort-cuda", "CUDA", "install bf16conv's extra `gpu`, with CUDA, cuDNN and a GPU's driver"),
        OpenVino(),
        TensorRt(),
    )
}

if platform.machine().lower() in {"aarch64", "arm64"}:
    REAL_RUNTIMES["ort-arm64"] = REAL_RUNTIMES["ort-cpu"]


def backends_for(engine: str | None, kernels: UserKernels) -> tuple[Emulator, Backend]:
    """Returns the emulator, which runs the original and every probe, and what runs the converted model."""
    if engine is None or engine in KERNEL_SOURCES:
        return (emulator := Emulator(Engine(engine, kernels))), emulator
    return Emulator(Engine(None, kernels)), real_runtime(engine, KERNEL_SOURCES)


def real_runtime(engine: str, others: Iterable[str] = ()) -> Runtime:
    """One that has been seen to start, from NAME or NAME,KEY=VALUE,... `others` are further names that may be meant."""
    name, options = split_settings(engine)
    running = {name: runtime for name, runtime in REAL_RUNTIMES.items() if runtime.runs}
    if provider := re.fullmatch(r"ort:(\w+)", name):
        ours = running.get(f"ort-{provider[1].lower().removesuffix('executionprovider')}")
        runtime = ours or OnnxRuntime(name, provider[1], "install a build of ONNX Runtime that has it")
    elif name in running:
        runtime = running[name]
    else:
        known = [*others, *running, "ort:PROVIDER"]
        hint = " Write options as NAME,KEY=VALUE." if "," in name else suggest(name, known)
        raise Error(f"unknown engine {name!r}.{hint or ' Use one of ' + ', '.join(known) + '.'}")
    if options:
        runtime = runtime.with_options(options)
    runtime.machine()
    return runtime
