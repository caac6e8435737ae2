"""Every backend by name. A target is load-checked on the entry of `REAL_RUNTIMES` that has its name."""

import platform
import re
from collections.abc import Iterable

from bf16conv.backends.emulator.engine import KERNEL_SOURCES, Engine, UserKernels
from bf16conv.backends.emulator.runner import Emulator
from bf16conv.backends.interface import Backend
from bf16conv.backends.onnxruntime import OnnxRuntime, provider_key
from bf16conv.backends.openvino import OpenVino
from bf16conv.backends.runtime import Runtime, from_extra
from bf16conv.backends.tensorrt import TensorRt, TensorRtPlugin
from bf16conv.config.targets import split_settings
from bf16conv.support.errors import Error, suggest

_FOR_WEBGPU = f"{from_extra('webgpu')}; with no GPU, it needs a recent Mesa lavapipe (see docs/ship.md)"
_FOR_CUDA = f"uninstall onnxruntime, which onnxruntime-gpu replaces, and {from_extra('gpu')}"
_FOR_OTHERS = "it needs its plugin, or a build of ONNX Runtime that has it, and its own libraries"
REAL_RUNTIMES: dict[str, Runtime] = {
    runtime.name: runtime
    for runtime in (
        OnnxRuntime("ort-cpu", "CPU", from_extra("cpu")),
        OnnxRuntime("ort-webgpu", "WebGPU", _FOR_WEBGPU),
        OnnxRuntime("ort-cuda", "CUDA", _FOR_CUDA, tf32="use_tf32"),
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
    running = REAL_RUNTIMES | {"tensorrt": TensorRtPlugin()}  # a new one, as it learns the sizes of its inputs
    if provider := re.fullmatch(r"ort:(\w+)", name):
        ours = {each.provider: each for each in running.values() if isinstance(each, OnnxRuntime)}
        runtime: Runtime = ours.get(provider_key(provider[1])) or OnnxRuntime(name, provider[1], _FOR_OTHERS)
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
