"""What the commands do with files: the order of checks and writes that leaves nothing half done."""

import os
from collections import deque
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from bf16conv.compare.comparison import Runs, check_interfaces
from bf16conv.compare.timing import interleaved
from bf16conv.conversion import Conversion, collector_paused
from bf16conv.errors import Error, ExecutionError, NoKernelError
from bf16conv.execute.batches import batches
from bf16conv.execute.native import OpenVinoRunner, OrtRunner, cpu_has_bf16
from bf16conv.execute.sources import data_files
from bf16conv.files import check_writable
from bf16conv.model.graph import Model
from bf16conv.model.load import load
from bf16conv.model.save import data_path
from bf16conv.plan.options import Options
from bf16conv.plan.plan import Decision
from bf16conv.plan.policy import Policy
from bf16conv.plan.prepare import prepare
from bf16conv.report.report import Report
from bf16conv.report.verify import Check, unverified, verify
from bf16conv.rulebook.files import read_rules
from bf16conv.tuning.tuner import Tuning, tune


@dataclass(frozen=True)
class Destinations:
    model: Path | None = None
    json: Path | None = None
    html: Path | None = None
    rules: Path | None = None

    def check(self, inputs: Iterable[Path], check: Check) -> None:
        inputs = [*inputs, *data_files(check.data)]
        paths = [path for path in (self.model, self.json, self.html, self.rules) if path]
        for path in paths:
            check_writable(path, inputs)
        taken = [os.path.realpath(path) for path in (*paths, *([data_path(self.model)] if self.model else []))]
        if len(set(taken)) < len(taken):
            raise Error(f"{max(taken, key=taken.count)}: is named for two outputs")

    def write(self, report: Report) -> None:
        if self.json:
            report.save_json(self.json)
        if self.html:
            report.save_html(self.html)


def convert_file(
    path: Path,
    options: Options,
    check: Check,
    to: Destinations,
    *,
    external: bool | None,
    verifies: bool,
    tunes: bool,
    max_seconds: float | None,
) -> Report:
    assert to.model
    declared = options.user.ops
    with collector_paused():
        model = load(path, declared)
        to.check([*model.files(), *options.files()], check)
        check.validate(model)
        if check.data is not None and not tunes:  # bad data must show before anything is written
            deque(batches(model, check.data), maxlen=0)

        def original() -> Model:
            return load(model.source, declared, path)

        conversion = None if tunes else Conversion(prepare(model, options), options)
    conversion = conversion or tune(original, options, check, None, 0.0, max_seconds)
    written = conversion._save(to.model, external)
    if isinstance(conversion, Tuning):
        report = conversion.report
        report._bf16 = str(to.model)
        if to.rules:
            conversion.save_rules(to.rules)
    elif not verifies:
        report = unverified(str(path), str(to.model), check.gate, "--no-verify was given")
    else:
        report = _verify_written(original(), load(to.model, declared), check)
    sizes = {"size_before": _size(model.files()), "size_after": _size(written)}
    report._conversion, report._reasons = conversion._summary() | sizes, conversion._reasons()
    to.write(report)
    return report


def _verify_written(original: Model, written: Model, check: Check) -> Report:
    try:
        return verify(original, written, check)
    except ExecutionError as error:
        if check.data is not None and not isinstance(error, NoKernelError):
            raise Error(f"{error}. {written.label} was written, but is unverified") from error
        return unverified(original.label, written.label, check.gate, str(error))


def _size(files: Iterable[Path]) -> int:
    return sum(file.stat().st_size for file in files)


def diff_files(fp32: Path, bf16: Path, rules: Iterable[Path], check: Check, to: Destinations) -> Report:
    declared = read_rules(rules).ops
    original, converted = load(fp32, declared), load(bf16, declared)
    to.check([*original.files(), *converted.files(), *rules], check)
    report = verify(original, converted, check)
    to.write(report)
    return report


def explain_file(path: Path, options: Options, globs: Iterable[str]) -> tuple[list[Decision], tuple[str, ...]]:
    """The decisions for the nodes that match any glob, or for all, and the conversion's notes."""
    with collector_paused():
        prepared = prepare(load(path, options.user.ops), options)
        conversion = Conversion(prepared, options)
    policy = Policy(prepared.analysis.model, prepared.analysis.idioms, options)
    policy.check_globs("--filter", globs)
    shown = {node.id for node in policy.select(globs)}
    return [d for d in conversion.plan.nodes.values() if not globs or d.id in shown], conversion.notes


def bench_files(fp32: Path, bf16: Path, check: Check, runtime: str, rounds: int) -> Mapping[str, Any]:
    """Times on the first batch. On OpenVINO, its own automatic bfloat16 runs beside the two."""
    original, converted = load(fp32), load(bf16)
    check_interfaces(original, converted)
    check.validate(original)
    runners: dict[str, Runs]
    if runtime == "openvino":
        runners = {"float32": OpenVinoRunner(original), "converted": OpenVinoRunner(converted)}
        if cpu_has_bf16():
            runners["OpenVINO's automatic bfloat16"] = OpenVinoRunner(original, precision="bf16")
        note = None if cpu_has_bf16() else "This CPU has no bfloat16 instructions (avx512_bf16 or AMX): expect no gain."
    else:
        provider = "CUDAExecutionProvider" if runtime == "ort-cuda" else "CPUExecutionProvider"
        runners = {"float32": OrtRunner(original, provider), "converted": OrtRunner(converted, provider)}
        note = "ort-cpu uses no bfloat16 instructions, on any CPU: expect no gain." if runtime == "ort-cpu" else None
    feed = next(iter(check.batches(runners["float32"]))).feed
    times = interleaved([partial(runner.run, feed) for runner in runners.values()], rounds)
    rows = [
        (name, float(np.median(times[:, i])), np.percentile(times[:, 0] / times[:, i], [50, 10, 90]).tolist())
        for i, name in enumerate(runners)
    ]
    return {"rows": rows, "note": note}
