"""Measure bf16conv beside its peers and beside bare baselines. Prints Markdown tables; with no TABLES, all of them."""

import compileall
import re
from collections.abc import Callable
from contextlib import chdir
from pathlib import Path
from tempfile import TemporaryDirectory

import accuracy
import autocast
import click
import cost
import gpu
import real_runtimes
import speed
import spelling
from workbench import HERE, MODELS, Rows, Workbench

PAGE = HERE.parent / "docs" / "benchmarks.md"
_MAKERS: list[Callable[[Workbench], Rows]] = [
    *(accuracy.bfloat16, accuracy.float16, accuracy.tuning, accuracy.openvino, accuracy.loading),
    *(real_runtimes.real_runtimes, real_runtimes.target_emulation, spelling.spelling),
    *(autocast.autocast, gpu.gpu, gpu.contradictions),
    *(
        speed.converting,
        cost.checking,
        cost.checking_large,
        speed.verifying,
        speed.choosing,
        speed.decoding,
        speed.scaling,
        speed.wide_search,
        speed.linked_form,
    ),
]
TABLES = {maker.__name__: maker for maker in _MAKERS}


def printed(rows: Rows) -> str:
    lines = [""]
    for row in rows:
        lines.append(f"| {' | '.join(map(str, row))} |" + f"\n{'|---' * len(row)}|" * (len(lines) == 1))
        click.echo(lines[-1])
    click.echo()
    return "\n".join(lines)


def update_page(name: str, table: str) -> None:
    """A comment with the table's name stands above it."""
    place = rf"(<!-- {name} -->\n)(\n(\|.*\n)+)?"
    PAGE.write_text(re.sub(place, lambda found: f"{found[1]}{table}\n", PAGE.read_text()))


@click.command(help=__doc__)
@click.argument("tables", nargs=-1, type=click.Choice(list(TABLES)))
@click.option("--cache", type=Path, default=Path.home() / ".cache" / "bf16conv" / "benchmarks", help="For downloads.")
@click.option(
    "--models", type=Path, help="A folder with NAME/model.onnx, NAME/calib and NAME/test, to use as they are."
)
@click.option("--webgpu", type=Path, help="A Python that has onnxruntime and its WebGPU plugin.")
@click.option("--arm64", type=Path, help="An ARM64 Python that has onnxruntime; QEMU will do.")
@click.option(
    "--gpu",
    "gpus",
    multiple=True,
    type=click.Choice(["ort-cuda", "tensorrt", "ort-webgpu"]),
    default=("ort-cuda", "tensorrt"),
    show_default=True,
    help="An engine for the table gpu.",
)
@click.option("--only", multiple=True, type=click.Choice(MODELS), help="Leave out the other reference models.")
@click.option("--update", is_flag=True, help="Also write the tables into docs/benchmarks.md.")
def main(
    tables: tuple[str, ...],
    cache: Path,
    models: Path | None,
    gpus: tuple[str, ...],
    only: tuple[str, ...],
    update: bool,
    **pythons: Path | None,
) -> None:
    if update and only:
        raise click.UsageError("--update would drop the rows that --only leaves out")
    if "gpu" in tables and "contradictions" not in tables:  # one command for whoever has the hardware
        tables += ("contradictions",)
    runtimes = {f"ort-{name}": python.absolute() for name, python in pythons.items() if python}
    cache.mkdir(parents=True, exist_ok=True)
    compileall.compile_dir(HERE.parent / "bf16conv", quiet=1)  # as pip does, and has done for the peers
    cache, models = cache.absolute(), (models or cache / "models").absolute()
    with TemporaryDirectory(dir=cache) as scratch, chdir(scratch):  # Quark leaves a file wherever it runs
        bench = Workbench(cache, models, Path(scratch), runtimes, gpus, only)
        for name in tables or TABLES:
            table = printed(TABLES[name](bench))
            if update and table.count("\n") > 2:  # with no runtime given, its table has no rows
                update_page(name, table)


if __name__ == "__main__":
    main()
