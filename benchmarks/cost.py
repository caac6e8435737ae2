"""What a checked conversion costs, over a floor: a plain ONNX Runtime process on the same data, twice."""

import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from measure import Cost, cost, side_by_side
from workbench import BF16CONV, HERE, Rows, Workbench

FREE = 3_000_000_000  # bytes
_STEPS = 4  # that a check gives a prompt by default
_FLOAT16 = ("--dtype", "float16")
_HOG = (
    "import psutil, sys; held = []\n"
    f"while psutil.virtual_memory().available > {FREE}: held.append(b'x' * 50_000_000)\n"
    "print(flush=True); sys.stdin.read()"
)


def checking(bench: Workbench) -> Rows:
    yield "Model", "Flags", "convert --data", "Floor", "Time / floor"
    jobs = {"minilm": (), "resnet50": _FLOAT16, "flan_t5_encoder": _FLOAT16, "ocr_rec": ()}
    for name in bench.choose(jobs):
        model = bench.model(name)
        yield name, " ".join(jobs[name]), *_beside_floor(bench, model, model.parent / "test", (), jobs[name])
    for name in bench.choose(["smollm2_cache"]):
        flags = ("--generate", "24")
        yield name, " ".join(flags), *_beside_floor(bench, bench.decoder(), _prompts(bench), (24,), flags)


def checking_large(bench: Workbench) -> Rows:
    """The floor always has all the memory."""
    yield "Weights", "Free memory", "convert --data", "Floor", "Time / floor"
    for title, layers in (("1.2 billion", 16), ("3.0 billion", 43)):
        model, data = bench.generated("decoder", layers), _prompts(bench)
        floor = 2 * cost((sys.executable, HERE / "plain_run.py", model, data, _STEPS)).seconds
        yield title, "all", *_row(cost(_convert(bench, model, data)), floor)
        with _short_of_memory():
            yield title, f"{FREE / 1e9:g} GB", *_row(cost(_convert(bench, model, data)), floor)


def _beside_floor(
    bench: Workbench, model: Path, data: Path, tokens: tuple[int, ...], flags: tuple[str, ...]
) -> tuple[object, ...]:
    plain = (sys.executable, HERE / "plain_run.py", model, data, *tokens)
    once, ours = side_by_side({"plain": plain, "ours": (*_convert(bench, model, data), *flags)}, 3).values()
    return _row(ours, 2 * once.seconds)


def _convert(bench: Workbench, model: Path, data: Path) -> tuple[object, ...]:
    bench.clear()
    return (*BF16CONV, "convert", model, "-o", bench.out, "--data", data, "--target", "ort-cuda")


def _row(ours: Cost, floor: float) -> tuple[object, ...]:
    return ours, f"{floor:.1f} s", f"{ours.seconds / floor:.1f}"


def _prompts(bench: Workbench) -> Path:
    (folder := bench.scratch / "prompts").mkdir(exist_ok=True)
    for seed in range(2):
        np.savez(folder / f"{seed}.npz", input_ids=np.random.default_rng(seed).integers(200, 2000, (1, 7)))
    return folder


@contextmanager
def _short_of_memory() -> Iterator[None]:
    """Another process holds the rest, so the file cache is as small as on such a machine."""
    with subprocess.Popen([sys.executable, "-c", _HOG], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as hog:
        assert hog.stdout
        hog.stdout.readline()
        yield
