"""The tables that need a GPU: our errors and speed-ups there, and what it says of the target tables."""

import json
import sys
from collections.abc import Iterator
from functools import cache
from pathlib import Path

import click
from measure import cost
from workbench import HERE, MODELS, Rows, Workbench, call, worst_error

from bf16conv.backends.registry import real_runtime
from bf16conv.config.targets import load_target
from bf16conv.support.errors import Error

_PEERS = {
    "bfloat16": {"AutoCast": "autocast", "Quark": "quark"},
    "float16": {"ONNX Runtime's rewriter": "rewriter", "onnxconverter-common": "onnxconverter"},
}


@cache
def _find_running(engines: tuple[str, ...]) -> list[str]:
    """Says of each engine what it runs on, or why it does not start."""
    running = []
    for engine in engines:
        try:
            machine = real_runtime(engine).machine()
        except Error as error:
            click.echo(f"{engine}: nothing is measured. {error}")
        else:
            click.echo(f"{engine}: {machine.runtime} {machine.version}, on {machine.device}")
            running.append(engine)
    return running


def gpu(bench: Workbench) -> Rows:
    if not (engines := _find_running(bench.gpus)):
        return
    yield "Model", "Engine", "Type", "Converter", "Emulated error", "Real error", "Speed-up over float32"
    for name in bench.choose(MODELS):
        model = bench.model(name)
        for dtype in _PEERS:
            able = [engine for engine in engines if dtype in load_target(engine).types]
            for converter, where in _write_files(bench, model, dtype, able):
                for engine in where:
                    yield name, engine, dtype, converter, *_measure(bench, model, engine)


def _write_files(bench: Workbench, model: Path, dtype: str, engines: list[str]) -> Iterator[tuple[str, list[str]]]:
    """Writes each converter's file in turn, and yields its name and the engines that the file is for."""
    for engine in engines:
        bench.out.unlink(missing_ok=True)
        cost(bench.convert(model, "--dtype", dtype, "--target", engine, "--data", model.parent / "calib"))
        yield "bf16conv", [engine]
    for title, peer in _PEERS[dtype].items() if engines else ():
        bench.out.unlink(missing_ok=True)
        if cost(bench.peer(peer, model)).failed:
            bench.out.unlink(missing_ok=True)
        yield title, engines


def _measure(bench: Workbench, model: Path, engine: str) -> tuple[str, str, str]:
    if not bench.out.exists():
        return "fails", "", ""
    files = (model, bench.out, "--data", model.parent / "test")
    real, timed = bench.report("diff", *files, "--engine", engine), bench.report("bench", *files, "--runtime", engine)
    error, speed_up = worst_error(real), "does not run"
    if real and real["fallback"] and real["fallback"]["share"] != 0:
        error += ", partly on the CPU"
    if real and any(said["code"] == "runtime_wrong_in_float32" for said in real["diagnostics"]):
        error += ", and wrong in float32 too"
    if timed:
        speed_up = "{speed_up:.2f} ({speed_up_low:.2f} to {speed_up_high:.2f})".format(**timed["timings"][1])
        for said in timed["diagnostics"]:
            if said["code"] == "timed_on_cpu":
                speed_up += f", {said['figures']['model']} partly on the CPU"
            elif said["code"] == "software_gpu":
                speed_up += ", on a software GPU"
    return bench.error(model, "--target", engine), error, speed_up


def contradictions(bench: Workbench) -> Rows:
    if not (engines := _find_running(bench.gpus)):
        return
    yield "Target", "Entry", "The table says", "The hardware shows"
    for engine in engines:
        for line in call(sys.executable, HERE / "probe_target.py", engine).splitlines():
            yield engine, *json.loads(line)
