"""The commands."""

import os
import sys
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

import bf16conv
from bf16conv.cli import flags
from bf16conv.cli.shell import BAD_INPUT, Commands, keeping_everything, working
from bf16conv.config.request import CHOICES, DTYPES, OPTIONS, REPORTS, Request
from bf16conv.support.errors import Error

if TYPE_CHECKING:
    from bf16conv.report.data import FolderData, ReportData

_INPUTS = ("data", "shapes", "dims")
_CHECKS = ("tolerance", "metric", "labels", "outputs", "carry", "steps", "generate", "atol", "rtol", "engine", "layers")


@click.group(cls=Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@flags.verbose
@click.version_option(bf16conv.__version__, prog_name="bf16conv")
def main() -> None:
    """Convert an ONNX model to bfloat16 or float16 mixed precision, and prove how close the result is.

    Exits 0 on success, 1 if the accuracy check fails, and 2 for bad input.
    """


@main.command()
@flags.verbose
@click.argument("model", type=flags.PATH)
@flags.declared(*(name for name, spec in OPTIONS.items() if spec.help and name != "recorded"))
def convert(model: Path, **given: Any) -> None:
    """Convert MODEL, then verify what was written. MODEL is a file, an export folder, or a project file (.toml)."""
    request = Request.of(**given)
    if request.no_verify and not os.path.isdir(model):
        click.get_current_context().with_resource(keeping_everything())
    from bf16conv.folders.convert import convert_path
    from bf16conv.folders.project import convert_project
    from bf16conv.verify.check import Check

    with working():
        if model.suffix.lower() == ".toml":
            report: ReportData | FolderData = convert_project(model, request)
        else:
            report = convert_path(model, replace(Check.of(request), proves=bool(request.reports)))
    _finish(report, request)


@main.command()
@flags.verbose
@click.argument("original", type=flags.PATH)
@click.argument("converted", type=flags.PATH, required=False)
@flags.declared(*_INPUTS, *_CHECKS, "rules", "recorded", "max_seconds", "save_inputs", *REPORTS)
@click.option("--target", metavar="NAME|FILE", help="Emulate this runtime's arithmetic.  [default: CONVERTED's own]")
def diff(original: Path, converted: Path | None, **given: Any) -> None:
    """Report how far CONVERTED's outputs are from ORIGINAL's. Any two models with one interface will do, or folders.

    ORIGINAL is always computed in float32. So to check a 16-bit file whose original is lost, give it twice.
    """
    from bf16conv.folders.each_model import diff_folders
    from bf16conv.pipeline.diff import diff_files

    if bool(converted) == bool(given["recorded"]):
        raise Error("give either CONVERTED or its --recorded outputs; to check a 16-bit file by itself, give it twice")
    request = Request.of(**given)
    with working():
        if converted and os.path.isdir(original) and os.path.isdir(converted):
            report: ReportData | FolderData = diff_folders(original, converted, request)
        else:
            report = diff_files(original, converted, request)
    _finish(report, request)


@main.command()
@flags.verbose
@click.argument("model", type=flags.PATH)
@flags.declared(*CHOICES, "rules", "json")
@click.option("--filter", "globs", multiple=True, metavar="GLOB", help="Show only these node ids, ops or idioms.")
@click.option("--precision", type=click.Choice([*DTYPES, "float32", "other"]), help="Show only nodes of this one.")
def explain(model: Path, globs: tuple[str, ...], precision: str | None, **given: Any) -> None:
    """Show the precision that convert would give each node with no --data, and why. Writes no model."""
    from bf16conv.cli.tables import print_decisions

    print_decisions(model, Request.of(**given), globs, precision)


@main.command(name="rules")
@click.argument("op", required=False)
@flags.declared("preset", "rules")
def list_rules(op: str | None, **given: Any) -> None:
    """List the rules in force, or those that can match OP. The last match wins."""
    from bf16conv.config.rule_files import rules_in_force
    from bf16conv.report.console import make_console, print_table, say

    request = Request.of(**given)
    if found := rules_in_force(request.preset, request.rules, op):
        rows = ((placed.rule.class_, placed.source, placed.reason, placed.matchers) for placed in found)
        print_table(make_console(), ["class", "from", "reason", "matches"], rows)
    else:
        say(make_console(), f"No rule covers {op}, so it stays float32.")


@main.command()
@flags.verbose
@click.argument("original", type=flags.PATH)
@click.argument("converted", type=flags.PATH)
@flags.declared(*_INPUTS, "json")
@click.option(
    "--runtime", default="openvino", show_default=True, metavar="NAME", help="A real runtime, as --engine names it."
)
@click.option(
    "--rounds", type=click.IntRange(min=3), default=30, show_default=True, help="How often each model is timed."
)
def bench(original: Path, converted: Path, runtime: str, rounds: int, **given: Any) -> None:
    """Time both models on a real runtime, in turns, after a warm-up."""
    from bf16conv.cli.tables import print_timings

    print_timings(original, converted, Request.of(**given), runtime, rounds)


def _finish(report: "ReportData | FolderData", request: Request) -> None:
    from bf16conv.report.console import make_console
    from bf16conv.report.data import ProjectData
    from bf16conv.report.terminal import View, print_report

    verbose = flags.is_verbose()
    print_report(make_console(), report, View(details=verbose, culprits=request.layers or verbose))
    has_error = isinstance(report, ProjectData) and any(row.error for row in report.rows)
    sys.exit(BAD_INPUT if has_error else int(report.verdict == "fail"))
