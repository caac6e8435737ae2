"""A converted model, with its plan and the figures that describe it."""

import gc
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import onnx

from bf16conv.files import StrPath
from bf16conv.model.graph import BF16, FLOAT, Model, Node, present
from bf16conv.model.load import load
from bf16conv.model.ops import HEAVY
from bf16conv.model.save import save
from bf16conv.model.shapes import infer_shapes
from bf16conv.model.work import estimated_multiply_adds
from bf16conv.model.write import to_proto
from bf16conv.plan.options import Options
from bf16conv.plan.plan import Plan
from bf16conv.plan.planner import Planner
from bf16conv.plan.prepare import Prepared
from bf16conv.plan.runtimes import what_stops
from bf16conv.rewrite import postcondition
from bf16conv.rewrite.casts import rewrite
from bf16conv.rulebook.targets import RUNTIMES, load_target


@contextmanager
def collector_paused() -> Iterator[None]:
    """A linked model is a great many objects that all stay alive; collecting meanwhile only scans them again."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


class Conversion:
    """What `convert` returns. Use `model`, `plan`, `notes` and `save`; it is not built directly."""

    def __init__(self, prepared: Prepared, options: Options) -> None:
        planner = Planner(prepared.analysis, options)
        self._prepared, self._options = prepared, options
        self._original = prepared.analysis.model
        self.plan: Plan = planner.plan()
        self.notes: tuple[str, ...] = (*prepared.notes, *planner.notes(), *filter(None, [options.target.note]))
        self._converted = replace(rewrite(self._original, self.plan._layout), path=None)
        postcondition.check(self._converted)
        self._measured_work: dict[str, int] | None = None

    @cached_property
    def model(self) -> onnx.ModelProto:
        """The converted model, with every weight in memory. It is built when first asked for."""
        return to_proto(self._converted)

    def save(self, path: StrPath, *, external_data: bool | None = None) -> None:
        """Write the conversion. By default its weights lie where the original's did: inside, or in PATH.data."""
        self._save(Path(path), external_data)

    def _save(self, path: Path, external: bool | None) -> list[Path]:
        inputs = [*self._original.files(), *self._options.files()]
        # Once handed out, the proto may have been edited, and that is what its owner expects to save.
        edited = load(self.model, self._options.user.ops) if "model" in vars(self) else None
        if external is None and any(weight.file for weight in self._converted.weights()):
            external = True
        return save(edited or self._converted, path, external=external, inputs=inputs)

    def _reasons(self) -> dict[str, str]:
        return {decision.id: decision.reason for decision in self.plan.nodes.values()}

    def _share(self) -> float | None:
        """Of the multiply-adds, in bfloat16. None if there are none."""
        heavy = [node for node in self._converted.graph.walk() if node.kind in HEAVY]
        narrow = [node for node in heavy if _is_bf16(node)]
        if len(narrow) in {0, len(heavy)}:
            return len(narrow) / len(heavy) if heavy else None
        work = self._measured_work
        if work is None:
            shapes = infer_shapes(self._converted, typical=True)
            work = {node.id: estimated_multiply_adds(node, shapes) for node in heavy}
        return sum(work.get(node.id, 0) for node in narrow) / max(sum(work.get(node.id, 0) for node in heavy), 1)

    def _summary(self) -> dict[str, Any]:
        """The `conversion` table of a report."""
        converted, target = self._converted, self._options.target
        stored: Counter[str | None] = Counter()
        for value in converted.values():
            stored[value.type] += value.weight.size if value.weight else 0
        kept = [d for d in self.plan.nodes.values() if d.precision == "float32" and d.op != "Constant"]
        runtimes = [target] if target.kernels is not None else [load_target(name) for name in RUNTIMES]
        stops = {runtime.name: what_stops(converted, self._prepared.opset_before, runtime) for runtime in runtimes}
        return {
            "preset": self._options.preset,
            "target": target.name,
            "opset_before": self._prepared.opset_before,
            "opset_after": converted.opset,
            "bf16_share": self._share(),
            "bf16_weight_share": stored[BF16] / total if (total := stored[BF16] + stored[FLOAT]) else None,
            "casts_added": _casts(converted) - _casts(self._original),
            "float32": [{"node": d.id, "op": d.op, "reason": d.reason} for d in kept],
            "runtimes": [
                {"name": name, "stopped_by": stop and stop.what, "target_helps": bool(stop and stop.target_helps)}
                for name, stop in stops.items()
            ],
            "notes": list(self.notes),
        }


def _is_bf16(node: Node) -> bool:
    return any(value.type == BF16 for value in present(node.outputs))


def _casts(model: Model) -> int:
    return sum(node.kind == "Cast" for node in model.graph.walk())
