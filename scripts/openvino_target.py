"""Write OpenVINO's target table by compiling one-node models with the installed version.

    python scripts/openvino_target.py [FOLDER]

OpenVINO has no kernel registry to read. An op is listed unless OpenVINO says that it has no rule for it. It is listed
in a 16-bit type if its test cases that compile in float32 still do once they are converted.
"""

import re
import resource
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import onnx
from probes import DTYPES, FOREIGN, UNTESTED, backend_models, by_kind, checked, forced, in_isolation
from target_table import FOLDER, Kernels, write_table

from bf16conv.backends.openvino import import_openvino

MAX_OPSET = 28
PROBE_MEMORY = 3 << 30
CASES_PER_OP = 4
HEADER: dict[str, object] = {
    "name": "openvino",
    "computes_in": {"bfloat16": "a CPU with avx512_bf16 or AMX"},  # it takes float16, and computes that in float32
    "float32": {
        "computed_in": "bfloat16",
        "setting": "INFERENCE_PRECISION_HINT",
        "default": "bf16",
        "off": "f32",
        "how": 'core.compile_model(path, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})',
    },
    "narrows_quantized": ["weights"],
    "slow": ["HardSigmoid"],  # a reference kernel; `benchmarks/run.py spelling` shows such ops
}


def one_node_models() -> dict[str, list[onnx.ModelProto]]:
    found = by_kind([*backend_models(), *map(checked, FOREIGN)])
    for model in map(checked, UNTESTED):
        for node in model.graph.node:
            found.setdefault(node.op_type, [model])
    if missing := {schema.name for schema in onnx.defs.get_all_schemas() if not schema.domain} - found.keys():
        raise SystemExit(f"no probe has {', '.join(sorted(missing))}")
    return {kind: models[:CASES_PER_OP] for kind, models in found.items()}


def refusal(model: onnx.ModelProto) -> str:
    core = import_openvino().Core()
    try:
        core.compile_model(core.read_model(model.SerializeToString()), "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    except Exception as error:  # its exceptions share no base class
        return str(error)
    return ""


def support(kind: str, models: list[onnx.ModelProto]) -> tuple[list[str], bool]:
    """The types that it takes, and whether its floating inputs must all have one."""
    resource.setrlimit(resource.RLIMIT_DATA, (PROBE_MEMORY, PROBE_MEMORY))
    refusals = [refusal(model) for model in models]
    if re.search(rf"No conversion rule found for operations: .*\b{kind.rpartition(':')[2]}\b", refusals[0]):
        return [], False
    working = [model for model, refused in zip(models, refusals, strict=True) if not refused]
    if not working and models[0].graph.name == "probe":
        raise SystemExit(f"the probe of {kind} fails in float32: {refusals[0]}")
    # MaxPool fails with its second output, but a hazard keeps that form in float32.
    working = [model for model in working if len(model.graph.output) == 1] or working

    def types(one_type: list[str]) -> list[str]:
        compiling = (d for d in DTYPES if not any(refusal(forced(m, d, MAX_OPSET, one_type).model) for m in working))
        return ["float", *(compiling if working else ())]

    mixed = types([])
    alike = mixed if len(mixed) > len(DTYPES) else types([kind])
    return (alike, True) if len(alike) > len(mixed) else (mixed, False)


def main(folder: Path) -> None:
    # Checking the probes starts ONNX Runtime's threads, and a process that has any must not fork.
    with ProcessPoolExecutor(1) as pool:
        probes = pool.submit(one_node_models).result()
    # OpenVINO has a rule for an op whose probe crashes it, but no more is known.
    found = {kind: in_isolation(support, kind, models) or (["float"], False) for kind, models in probes.items()}
    kernels: Kernels = {kind: [{"types": {"*": types}}] for kind, (types, _) in found.items() if types}
    one_type = [kind for kind, (_, needs_one) in found.items() if needs_one]
    source = f"one-node models compiled for the CPU by OpenVINO {import_openvino().__version__.partition('-')[0]}"
    write_table(folder, HEADER | {"source": source, "max_opset": MAX_OPSET, "one_type": one_type}, kernels)


if __name__ == "__main__":
    main(Path(sys.argv[1]) if len(sys.argv) > 1 else FOLDER)
