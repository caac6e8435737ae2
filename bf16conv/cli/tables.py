"""The two commands that write no model and give no verdict: `explain` and `bench`."""

from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from bf16conv.backends.registry import real_runtime
from bf16conv.backends.timing import side_by_side
from bf16conv.cli.shell import working
from bf16conv.config.options import resolve_options
from bf16conv.config.request import Request
from bf16conv.config.rules import Globs
from bf16conv.conversion.build import build
from bf16conv.ir.io.load import load
from bf16conv.ir.selectors import EXACT
from bf16conv.pipeline.publication import check_destinations, files_read
from bf16conv.report.as_json import Json, as_text, diagnostics_as_json
from bf16conv.report.console import make_console, print_table, say
from bf16conv.report.decisions import public_plan
from bf16conv.report.sentences import remarks
from bf16conv.search.speed import report_fallback
from bf16conv.support.collector import collector_paused
from bf16conv.support.diagnostics import Diagnostic, note
from bf16conv.support.errors import refuse
from bf16conv.support.files import write_text
from bf16conv.verify.check import Check
from bf16conv.verify.evaluator import Evaluator, narrow_type
from bf16conv.verify.verification import check_interfaces


def print_decisions(path: Path, request: Request, globs: Sequence[str], precision: str | None) -> None:
    """Lists the precision of the nodes that match any glob, or of all, each with its reason."""
    options = resolve_options(request)
    with collector_paused():
        converted = build(load(path, options.user.ops, in_place=True), options)
    check_destinations(request, files_read([converted.original], options))
    selection, plan, dtype = converted.analysis.selection, public_plan(converted), options.format.name
    refuse(selection.unmatched("filter", globs))
    shown = {node.id for node in selection.nodes(globs)}
    folded = (entry for node in converted.model.graph.walk() for entry in node.folded)
    shown |= {name for name, op in folded if Globs(globs).match([name, op, EXACT + name])}
    nodes = [d for d in plan.nodes.values() if (not globs or d.id in shown) and precision in {None, d.precision}]
    rows = [
        (d.id, " ".join([d.op, *(f"({idiom})" for idiom in d.idioms if idiom != d.op)]), f"{d.precision}: {d.reason}")
        for d in nodes
    ]
    table = {"model": str(path), "dtype": dtype, "target": options.target.name, "opset": plan.opset, "nodes": nodes}
    _show(request, table, [("node", "op", f"precision after converting to {dtype}"), *rows], converted.diagnostics)


def print_timings(first: Path, second: Path, request: Request, name: str, rounds: int) -> None:
    """Times two files on the first batch. A runtime's own automatic precision runs beside them."""
    check, runtime = Check.of(request, rereads=False), real_runtime(name)
    original, converted = load(first, in_place=True), load(second, in_place=True)
    check_destinations(request, files_read([original, converted], resolve_options(request), check))
    check_interfaces(original, converted, check)
    with working(), ExitStack() as stack:
        feed = next(iter(Evaluator(original, check).batches)).feed
        # TF32 is how people run float32 on a GPU. OpenVINO's default is a conversion of its own, and so a rival.
        sessions = {"float32": (runtime.in_float32() if runtime.name == "openvino" else runtime).open(original)}
        sessions |= {"converted": runtime.open(converted)} | {
            title: each.open(original) for title, each in runtime.rivals().items()
        }
        runs = {title: partial(stack.enter_context(session).seconds, feed) for title, session in sessions.items()}
        timings = side_by_side(runs, rounds)
        said = [each for title in ("float32", "converted") for each in report_fallback(sessions[title], title)]
    said += [*runtime.speed_caveats(narrow_type(converted)), *[note("timed_on_synthetic_inputs")] * check.is_synthetic]
    rows = [
        (t.name, f"{t.seconds * 1000:.3g}", f"{t.speed_up:.2f}x", f"{t.speed_up_low:.2f} to {t.speed_up_high:.2f}")
        for t in timings
    ]
    table: Json = {"original": str(first), "converted": str(second), "runtime": name, "rounds": rounds}
    table |= {"synthetic": check.is_synthetic, "timings": timings}
    _show(request, table, [(f"on {name}", "median ms", "speed-up", "10th to 90th percentile"), *rows], said)


def _show(request: Request, table: Json, rows: Sequence[Sequence[str]], said: Sequence[Diagnostic]) -> None:
    if request.json:
        write_text(
            request.json, as_text(table | {"notes": remarks(said), "diagnostics": diagnostics_as_json(said)}), ()
        )
    print_table(console := make_console(), rows[0], rows[1:])
    for line in remarks(said):
        say(console, line, "yellow")
