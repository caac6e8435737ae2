"""TensorRT-RTX: its builder, which tells with no GPU whether a file builds, and its plugin, which runs one."""

import os
import re
from dataclasses import dataclass
from typing import Any

import numpy as np

from bf16conv.backends.interface import Feed, Machine
from bf16conv.backends.onnxruntime import OnnxRuntime
from bf16conv.backends.runtime import Program, Runtime, Samples, samples_of
from bf16conv.backends.worker import Unavailable

_FOR_PLUGIN = "it needs the package onnxruntime-ep-nv-tensorrt-rtx, and a GPU of compute capability 8.6, 8.9 or 12.0 up"
_NOISE = re.compile(
    r".*(catchCudaError|CUDA driver).*"  # a line that follows other errors wherever there is no GPU
    r"|^(Assertion failed: )?.*? && (?=\")|^Assertion failed: .*?: (?=[A-Z])"  # the C++ condition before a sentence
    r"|(\S+: |\[\S+\] )Error Code \d+: [\w ]+\(|Invalid Node - .*"
    r"|(?s:\[myelin_graph.*?CHECK\(.*? failed\. |\[\S+: \w+\] )| +In \S+ at /\S+"  # places in its sources
)
_LONGEST_CAUSE = 240  # characters; it comes first, and a dump of the layer may follow


class TensorRtPlugin(OnnxRuntime):
    """Builds each engine for the sizes that its inputs have had so far. The plugin's own guess is 0 to 32,767."""

    def __init__(self) -> None:
        super().__init__("tensorrt", "NvTensorRTRTX", _FOR_PLUGIN, tf32="tf32")
        self.title = "TensorRT-RTX"
        self._ranges: dict[tuple[str, int], dict[str, list[int]]] = {}  # by an input's name and rank

    def admit(self, feed: Feed) -> object:
        """An axis that varies gets room to spare, so that a growing cache needs only a few builds."""
        shapes = {(name, len(each["shape"])): each["shape"] for name, each in samples_of(feed).items()}
        for key, shape in shapes.items():
            old = self._ranges.get(key, {"min": shape, "max": shape})
            self._ranges[key] = {
                "min": np.where(np.less(shape, old["min"]), np.minimum(shape, 1), old["min"]).tolist(),
                "max": np.where(np.greater(shape, old["max"]), np.multiply(shape, 2), old["max"]).tolist(),
            }
        return {key: self._ranges[key] for key in shapes}

    def load(self, path: str, samples: Samples) -> Program:
        options = dict(self._options)
        if options.pop("tf32", None) == "0":  # the plugin has no option for it
            os.environ["NVIDIA_TF32_OVERRIDE"] = "0"
        profile = {
            name: self._ranges[name, len(each["shape"])] | {"opt": each["shape"]}
            for name, each in samples.items()
            if each["shape"] and not re.search("[:,]", name)  # the options' syntax has no room for the others
        }
        for end in ("min", "opt", "max"):
            shapes = (f"{name}:{'x'.join(map(str, sizes[end]))}" for name, sizes in profile.items())
            options.setdefault(f"nv_profile_{end}_shapes", ",".join(shapes))
        return self._load(path, options)


class TensorRt(Runtime):
    name, title, module = "tensorrt", "TensorRT-RTX", "tensorrt_rtx_bindings"
    install = "see docs/ship.md"
    runs = False

    def load(self, path: str, samples: Samples) -> Program:
        return _Built(build_tensorrt(path, samples))


@dataclass
class _Built(Program):
    version: str

    def machine(self) -> Machine:
        return Machine(how="measured", runtime=TensorRt.title, version=self.version)


def build_tensorrt(path: str, samples: Samples, capability: str = "SM89") -> str:
    """TensorRT-RTX builds for a named GPU with none at hand. Returns its version."""
    import tensorrt_rtx_bindings as trt

    errors = []

    class Errors(trt.ILogger):  # type: ignore[misc]
        def log(self, severity: Any, message: str) -> None:
            if severity.value <= trt.ILogger.ERROR.value:
                errors.append(message)

    logger = Errors()
    builder = trt.Builder(logger)
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser = trt.OnnxParser(network, logger)
    if not parser.parse_from_file(path):
        error = parser.get_error(0)
        raise RuntimeError(f"{error.node_operator()}: {find_cause(error.desc())}".removeprefix(": "))
    config, profile = builder.create_builder_config(), builder.create_optimization_profile()
    config.num_compute_capabilities = 1
    config.set_compute_capability(getattr(trt.ComputeCapability, capability), 0)
    for tensor in map(network.get_input, range(network.num_inputs)):
        if tensor.name not in samples:
            if tensor.is_shape_tensor or -1 in tensor.shape:
                raise Unavailable("TensorRT needs the inputs' sizes")
        elif tensor.is_shape_tensor:
            profile.set_shape_input(tensor.name, *[samples[tensor.name]["values"]] * 3)
        else:
            profile.set_shape(tensor.name, *[samples[tensor.name]["shape"]] * 3)
    config.add_optimization_profile(profile)
    if not builder.build_serialized_network(network, config):
        raise RuntimeError(next(filter(None, map(find_cause, errors)), "the build failed"))
    return str(trt.__version__)


def find_cause(message: str) -> str:
    """Cuts one of TensorRT's errors down to what it says of the model."""
    cause = " ".join(_NOISE.sub("", message).split())
    return "it has no such op" if cause == "false" else cause[:_LONGEST_CAUSE]
