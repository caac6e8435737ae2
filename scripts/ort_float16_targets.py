"""Write the target table of ONNX Runtime on WebGPU or on an ARM64 CPU, by probing the real build.

    python scripts/ort_float16_targets.py PYTHON [FOLDER]

PYTHON has onnxruntime and either the WebGPU plugin or an ARM64 CPU, which may be emulated. The CPU's kernels come from
its registry. The plugin shows none, so there an op is listed if a one-node model of it stays off the CPU.
A kernel may lack a type for some values of an attribute, and say so only when it runs, so each value is run too.
"""

import copy
import re
import sys
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

import onnx
from ort_arithmetic import measured
from ort_server import Remote
from ort_targets import add_functions, newest_opset, registered
from probes import FOREIGN, REDUCTIONS, backend_models, by_kind, checked, forced, refused_values, runs_on
from target_table import FOLDER, Kernels, write_table

import bf16conv

CASES_PER_OP, CASES_TRIED = 3, 30
OLDEST = 7
NO_KERNEL = re.compile("NOT_IMPLEMENTED|Provider type for .* is not set")


def cases_by_version(kind: str, models: list[onnx.ModelProto], newest: int) -> dict[int, list[onnx.ModelProto]]:
    """The op's cases, stamped with each opset that changed it. Some will be invalid there."""
    if "::" in kind:
        return {1: models}
    schemas = onnx.defs.get_all_schemas_with_history()
    found = {}
    for since in sorted({s.since_version for s in schemas if s.name == kind and not s.domain} or {1}, reverse=True):
        found[since] = copy.deepcopy(models)
        for model in found[since]:
            model.ir_version = min(model.ir_version, 11)
            model.opset_import[0].version = max(since, OLDEST)
    return {since: cases for since, cases in found.items() if since <= newest}


def in_float16(model: onnx.ModelProto) -> bytes | None:
    """With its inputs and outputs, so that no Cast stands around the node."""
    with suppress(bf16conv.Error):
        result = forced(model, "float16", model.opset_import[0].version, [], narrow_io=True)
        if any(node.precision == "float16" for node in result.plan.nodes.values()):
            return result.model.SerializeToString()
    return None


def probed(runtime: Remote, newest: int) -> tuple[Kernels, list[dict[str, Any]]]:
    """The kernels that are not the CPU's, and the ops that load in float32 but not in float16."""
    written, models = [*map(checked, (*FOREIGN, "y = Cast <to = 1> (ids)"))], backend_models(weights_too=True)
    for model in written:
        if (why := runtime("refusal", model.SerializeToString())) != "" and not NO_KERNEL.search(str(why)):
            raise SystemExit(f"the probe of {model.graph.node[0].op_type} fails in float32: {why or 'it crashes'}")
    kernels: Kernels = {}
    refusals: list[dict[str, Any]] = []
    for kind, listed in (by_kind(models) | by_kind(written)).items():
        op, types, refused, last = kind.rpartition("::")[2], list[str](), False, newest
        for since, cases in cases_by_version(kind, listed[:CASES_TRIED], newest).items():
            # An op's first cases may all be of a form that only a later opset has.
            placed = ((case, runtime("on_the_cpu", case.SerializeToString())) for case in cases)
            wide = list(islice(((case, on_cpu) for case, on_cpu in placed if on_cpu is not None), CASES_PER_OP))
            if wide:  # otherwise this version is taken to be like the next
                narrow = [runtime("on_the_cpu", half) for case, _ in wide if (half := in_float16(case))]
                types = ["float"] * any(op not in on_cpu for _, on_cpu in wide)
                types += ["float16"] * bool(
                    types and (not narrow or any(ops is not None and op not in ops for ops in narrow))
                )
                refused = bool(narrow) and all(ops is None for ops in narrow)
            if refused:
                what = f"float16 {op} at this opset"
                if refusals and refusals[-1]["what"] == what and refusals[-1]["opsets"][0] == last + 1:
                    last = refusals.pop()["opsets"][1]
                refusals.append({"what": what, "op": [kind], "types": ["float16"], "opsets": [since, last]})
            last = since - 1
            if types:
                kernels.setdefault(kind, []).append({"opsets": [since, since], "types": {"*": types}})
    others = (model for model in models if all(model.graph.node[0].op_type not in each["op"] for each in refusals))
    return kernels, refusals + refused_values([*map(checked, REDUCTIONS), *others], "float16", runs_on(runtime))


def main(python: str, folder: Path) -> None:
    runtime, newest = Remote(python), newest_opset()
    about = runtime("describe")
    kernels, refusals = probed(runtime, newest)
    if "webgpu" in about:
        source = f"one-node models on the WebGPU plugin {about['webgpu']}, in ONNX Runtime {about['onnxruntime']}"
        header: dict[str, Any] = {
            "name": "ort-webgpu",
            "computes_in": {"float16": "a GPU with shader-f16"},
            "fallback": "ort-cpu",
        }
    else:
        source = (
            f"the kernel registry of ONNX Runtime {about['onnxruntime']} for {about['machine']}, and one-node models"
        )
        header = {"name": "ort-arm64", "computes_in": {"float16": "an ARMv8.2 CPU with float16"}, "widens": ["float16"]}
        add_functions(kernels := registered(runtime("registry", "CPUExecutionProvider")))
    header |= {"converts_widened": True, "narrows_quantized": ["weights"], "source": source, "max_opset": newest}
    write_table(folder, header | {"refuses": refusals, "arithmetic": measured(runtime)}, kernels)


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]) if len(sys.argv) > 2 else FOLDER)
