"""Measure bf16conv's time and memory beside its peers and beside bare baselines. Prints Markdown tables."""

import subprocess
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

import click
from measure import Command, cost, print_table, side_by_side

HERE = Path(__file__).parent
BF16CONV = (sys.executable, "-m", "bf16conv")
PEERS = ("nvidia-modelopt[onnx]==0.49.0", "transformers")
LOAD_AND_SAVE = "import onnx, sys; onnx.save(onnx.load(sys.argv[1]), sys.argv[2])"
ORT_FLOAT16 = (
    "import onnx, sys; from onnxruntime.transformers.float16 import convert_float_to_float16 as convert;"
    "onnx.save(convert(onnx.load(sys.argv[1]), keep_io_types=True), sys.argv[2])"
)
Rows = Iterator[Sequence[object]]


def call(*command: object) -> str:
    return subprocess.run(list(map(str, command)), check=True, stdout=subprocess.PIPE, text=True).stdout.strip()


class Bench:
    def __init__(self, cache: Path, models: Path, scratch: Path) -> None:
        self.cache, self.models, self.scratch, self.out = cache, models, scratch, scratch / "out.onnx"

    def peers_python(self) -> Path:
        environment = self.cache / "peers"
        python, ready = environment / "bin" / "python", environment / "ready"
        if not ready.exists():
            call(sys.executable, "-m", "venv", environment)
            call(python, "-m", "pip", "install", "--quiet", *PEERS)
            ready.touch()
        return python

    def model(self, name: str) -> Path:
        if not any((self.models / name / "test").glob("*.npz")):
            call(self.peers_python(), HERE / "fetch.py", name, self.models / name)
        return self.models / name / "model.onnx"

    def generated(self, kind: str, count: int, name: str = "large") -> Path:
        call(sys.executable, HERE / "generate.py", kind, count, path := self.scratch / f"{name}.onnx")
        return path

    def convert(self, model: Path) -> Command:
        return (*BF16CONV, "convert", model, "-o", self.out, "--no-verify")

    def converting(self) -> Rows:
        python = self.peers_python()
        autocast = (python, "-m", "modelopt.onnx.autocast", "--low_precision_type", "bf16", "--keep_io_types")
        for name in ("minilm", "resnet50", "distilgpt2"):
            model = self.model(name)
            commands = {
                "bare": (sys.executable, "-c", LOAD_AND_SAVE, model, self.out),
                "ours": self.convert(model),
                "float16": (python, "-c", ORT_FLOAT16, model, self.out),
                "autocast": (*autocast, "--onnx_path", model, "--output_path", self.out),
            }
            costs = side_by_side(commands, 5)
            yield name, *costs.values(), f"{costs['ours'].seconds / costs['bare'].seconds:.2f}"

    def verifying(self) -> Rows:
        for name in ("minilm", "resnet50", "smollm2"):
            model = self.model(name)
            call(*self.convert(model))
            diff = (*BF16CONV, "diff", model, self.out, "--data", data := model.parent / "test")
            emulation = call(sys.executable, HERE / "emulate.py", model, min(data.glob("*.npz")))
            plain, layers = cost(diff), cost((*diff, "--layers"))
            yield name, emulation, plain, layers, f"{layers.seconds / plain.seconds:.1f}"

    def scaling(self) -> Rows:
        for kind, title in (("chain", "a chain"), ("fan", "readers of one tensor")):
            commands = {n: self.convert(self.generated(kind, int(n), n)) for n in ("10000", "100000")}
            few, many = side_by_side(commands, 3).values()
            yield f"convert 100,000 nodes, {title}", many, f"10,000 nodes: {few}", f"{many.seconds / few.seconds:.1f}"
        model = self.generated("lopsided", 32)
        commands = {"ours": self.convert(model), "copy": ("cp", model.with_suffix(".data"), self.scratch / "copy")}
        ours, copy, start = side_by_side(commands | {"start": (sys.executable, "-c", "import onnx")}, 3).values()
        baseline = f"cp: {copy.seconds:.2f} s, start-up: {start.seconds:.2f} s"
        yield (
            "convert 3 GiB, 1 GiB of it one tensor",
            ours,
            baseline,
            f"{(ours.seconds - start.seconds) / copy.seconds:.1f}",
        )
        call(*self.convert(model := self.generated("layers", 48)))
        yield "diff 3 GiB in 48 layers", cost((*BF16CONV, "diff", model, self.out)), "", ""


TABLES = {
    "converting": (
        "Model",
        "onnx.load + save",
        "bf16conv",
        "ONNX Runtime float16",
        "AutoCast",
        "bf16conv / load + save",
    ),
    "verifying": ("Model", "Emulated / plain run", "diff", "diff --layers", "--layers / diff"),
    "scaling": ("Job", "Cost", "Baseline", "Time / baseline"),
}


@click.command(help=__doc__)
@click.argument("tables", nargs=-1, type=click.Choice(list(TABLES)))
@click.option("--cache", type=Path, default=Path.home() / ".cache" / "bf16conv" / "benchmarks", help="For downloads.")
@click.option("--models", type=Path, help="A folder with NAME/model.onnx and NAME/test/*.npz, to use as they are.")
def main(tables: tuple[str, ...], cache: Path, models: Path | None) -> None:
    cache.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(dir=cache) as scratch:
        bench = Bench(cache, models or cache / "models", Path(scratch))
        for name in tables or TABLES:
            print_table(TABLES[name], getattr(bench, name)())


if __name__ == "__main__":
    main()
