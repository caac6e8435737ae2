"""Compares two models as the user asked, and judges the result."""

import logging
from collections.abc import Iterable
from dataclasses import dataclass, field

from bf16conv.compare.comparison import Runs, check_interfaces, compare, synthetic_batch
from bf16conv.compare.gate import Gate
from bf16conv.errors import Error
from bf16conv.execute.batches import Batch, batches
from bf16conv.execute.engine import Engine, UserKernels
from bf16conv.execute.native import OpenVinoRunner, cpu_has_bf16
from bf16conv.execute.runner import Runner
from bf16conv.execute.sources import Data, data_files
from bf16conv.execute.synthetic import Shapes, check_shapes
from bf16conv.model.graph import Model
from bf16conv.report.content import Verification

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Check:
    """How to verify."""

    data: Data | None = None
    shapes: Shapes = field(default_factory=dict)
    gate: Gate = field(default_factory=Gate)
    engine: str | None = None
    kernels: UserKernels | None = None
    layers: bool = False

    def validate(self, model: Model) -> None:
        self.gate.check_names(value.name for value in model.graph.outputs)
        check_shapes(model, self.shapes)
        if self.shapes and self.data is not None:
            raise Error("--shape sizes synthetic inputs, so it cannot go with --data")
        if self.engine != "openvino":
            Engine(self.engine)
        elif self.layers:
            raise Error("layers are compared by emulation; use the numpy or onnxruntime engine")

    def runners(self, *models: Model) -> list[Runs]:
        if self.engine == "openvino":
            return [OpenVinoRunner(model) for model in models]
        engine = Engine(self.engine, self.kernels)
        return [Runner(model, engine) for model in models]

    def batches(self, original: Runs) -> Iterable[Batch]:
        return [synthetic_batch(original, self.shapes)] if self.data is None else batches(original.model, self.data)


def verify(original: Model, converted: Model, check: Check) -> Verification:
    check_interfaces(original, converted)
    check.validate(original)
    first, second = check.runners(original, converted)
    return judge(first, second, check.batches(first), check)


def judge(original: Runs, converted: Runs, given: Iterable[Batch], check: Check) -> Verification:
    found = compare(original, converted, given, check.gate, layers=check.layers)
    failures, warnings = check.gate.findings(found.outputs)
    if found.crash:
        failures.insert(0, f"the converted model fails where the original runs: {found.crash}")
    if check.engine == "openvino" and not cpu_has_bf16():
        warnings.append("this CPU has no bfloat16 instructions, so OpenVINO did not compute in bfloat16")
    _log.info("verify: %d batches, %d failures, %d warnings", found.batches, len(failures), len(warnings))
    return Verification(
        original=original.model.label,
        converted=converted.model.label,
        engine=check.engine if check.engine == "openvino" else Engine(check.engine).name,
        gate=check.gate,
        synthetic=check.data is None,
        comparison=found,
        failures=tuple(failures),
        warnings=tuple(warnings),
        inputs=(*original.model.files(), *converted.model.files(), *data_files(check.data)),
    )


def unverified(original: str, converted: str, gate: Gate, why: str) -> Verification:
    """A tolerance that could not be checked has not been met."""
    finding = (f"the result is unverified: {why}",)
    failures, warnings = (finding, ()) if gate.is_set else ((), finding)
    return Verification(original=original, converted=converted, gate=gate, failures=failures, warnings=warnings)
