"""TensorRT-RTX, which tells with no GPU whether a file builds."""

from dataclasses import dataclass
from typing import Any

from bf16conv.backends.interface import Machine
from bf16conv.backends.runtime import Program, Runtime, Samples
from bf16conv.backends.worker import Unavailable


class TensorRt(Runtime):
    name, title, module = "tensorrt", "TensorRT-RTX", "tensorrt_rtx_bindings"
    install = "see docs/deploy-tensorrt.md"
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
        raise RuntimeError(f"{error.node_operator()}: {error.desc()}".removeprefix(": "))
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
        raise RuntimeError(next((error for error in errors if "CUDA" not in error), "the build failed"))
    return str(trt.__version__)
