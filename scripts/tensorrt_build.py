"""Check that TensorRT-RTX builds an engine from each model's conversion, if it builds one from the original.

    pip install --no-deps tensorrt-rtx-cu13-libs tensorrt-rtx-cu13-bindings
    python scripts/tensorrt_build.py MODEL.onnx BATCH.npz [MODEL.onnx BATCH.npz ...]

It needs no GPU, and runs nothing. The batch gives the input shapes.
TensorRT-RTX is proprietary, so it is no dependency.
"""

import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import tensorrt_rtx_bindings as trt

import bf16conv


def refusal(model: Path, batch: Path) -> str:
    logger = trt.Logger(trt.Logger.ERROR)
    builder = trt.Builder(logger)
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser = trt.OnnxParser(network, logger)
    if not parser.parse_from_file(str(model)):
        return f"not parsed: {parser.get_error(0).desc()[:150]}"
    config, profile, feed = builder.create_builder_config(), builder.create_optimization_profile(), np.load(batch)
    config.num_compute_capabilities = 1
    config.set_compute_capability(trt.ComputeCapability.SM89, 0)
    for tensor in map(network.get_input, range(network.num_inputs)):
        given = feed[tensor.name]
        if tensor.is_shape_tensor:
            profile.set_shape_input(tensor.name, *[given.ravel().tolist()] * 3)
        else:
            profile.set_shape(tensor.name, *[given.shape] * 3)
    config.add_optimization_profile(profile)
    return "" if builder.build_serialized_network(network, config) else "not built"


def main(paths: list[Path]) -> int:
    failures = 0
    for model, batch in zip(paths[::2], paths[1::2], strict=True):
        with TemporaryDirectory() as folder:
            bf16conv.convert(model, target="tensorrt").save(converted := Path(folder, "model.onnx"))
            before, after = refusal(model, batch), refusal(converted, batch)
        print(f"{model}: float32 {before or 'builds'}; bfloat16 {after or 'builds'}", flush=True)
        failures += bool(after and not before)
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main([Path(argument) for argument in sys.argv[1:]]))
