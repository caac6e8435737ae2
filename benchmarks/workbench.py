"""The environments, models and commands that the tables share."""

import json
import subprocess
import sys
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from measure import ENVIRONMENT, Command

HERE = Path(__file__).parent
BF16CONV = (sys.executable, "-m", "bf16conv")
MODELS = (
    *("minilm", "minilm_fused", "flan_t5_encoder", "distilgpt2", "smollm2", "resnet50"),
    *("ocr_det", "ocr_rec", "vad_lstm", "vad_branches", "bigru", "recommender"),
)
Rows = Iterator[Sequence[object]]

# Each gets an environment of its own, since their pins conflict.
_TORCH = "torch==2.13.0"
_REQUIREMENTS = {
    "builder": (_TORCH, "transformers", "onnx", "onnxscript", "onnxruntime", "pillow", "scikit-learn", "scikit-image"),
    "optimum": (_TORCH, "optimum-onnx", "onnxruntime"),
    "autocast": (_TORCH, "nvidia-modelopt[onnx]==0.49.0"),
    "quark": (_TORCH, "amd-quark==0.13", "onnxruntime"),
    "onnxconverter": ("onnxconverter-common", "onnxruntime"),
    "onnx-ir": ("onnx-ir==1.2.0",),
}
_TO_FLOAT16 = (
    "import onnx, sys; from {}.float16 import convert_float_to_float16 as convert;"
    "onnx.save(convert(onnx.load(sys.argv[1]), keep_io_types=True), sys.argv[2])"
)


def call(*command: object) -> str:
    done = subprocess.run(list(map(str, command)), check=True, stdout=subprocess.PIPE, text=True, env=ENVIRONMENT)
    return done.stdout.strip()


@dataclass
class Workbench:
    cache: Path
    models: Path
    scratch: Path
    runtimes: Mapping[str, Path]  # by target, a Python whose ONNX Runtime runs there
    gpus: tuple[str, ...] = ()  # engines
    only: Collection[str] = ()  # of the reference models; none means all

    @property
    def out(self) -> Path:
        return self.scratch / "out.onnx"

    def choose(self, names: Iterable[str]) -> list[str]:
        return [name for name in names if not self.only or name in self.only]

    def python(self, name: str) -> Path:
        environment = self.cache / name
        python, ready = environment / "bin" / "python", environment / "ready"
        if not ready.exists():
            call(sys.executable, "-m", "venv", environment)
            call(python, "-m", "pip", "install", "--quiet", *_REQUIREMENTS[name])
            ready.touch()
        return python

    def model(self, name: str) -> Path:
        if not any((self.models / name / "test").glob("*.npz")):
            call(self.python("builder"), HERE / "fetch.py", name, self.models / name)
        return self.models / name / "model.onnx"

    def decoder(self) -> Path:
        """SmolLM2 with its key-value cache, as Optimum exports it."""
        if not (folder := self.models / "smollm2_cache").exists():
            export = ("export", "onnx", "--task", "text-generation-with-past", "--library-name", "transformers")
            optimum, draft = self.python("optimum").with_name("optimum-cli"), folder.with_suffix(".draft")
            call(optimum, *export, "--model", "HuggingFaceTB/SmolLM2-135M-Instruct", draft)
            draft.rename(folder)
        return folder / "model.onnx"

    def generated(self, kind: str, count: int, name: str = "large") -> Path:
        call(sys.executable, HERE / "generate.py", kind, count, path := self.scratch / f"{name}.onnx")
        return path

    def clear(self) -> None:
        """Removes the last result. A data file that a peer left would make bf16conv refuse to write there."""
        for file in self.scratch.glob(f"{self.out.name}*"):
            file.unlink()

    def convert(self, model: Path, *flags: object) -> Command:
        self.clear()
        return (*BF16CONV, "convert", model, "-o", self.out, "--no-verify", *flags)

    def peer(self, name: str, model: Path) -> Command:
        """As its documentation converts, with no calibration data, and with float32 inputs and outputs."""
        if name == "rewriter":
            return (sys.executable, "-c", _TO_FLOAT16.format("onnxruntime.transformers"), model, self.out)
        if name == "onnxconverter":
            return (self.python(name), "-c", _TO_FLOAT16.format("onnxconverter_common"), model, self.out)
        if name == "quark":
            tool = ("quark.onnx.tools.convert_fp32_to_bf16", "--format", "with_cast")
            return (self.python(name), "-m", *tool, "--input", model, "--output", self.out)
        tool = ("modelopt.onnx.autocast", "--low_precision_type", "bf16")
        return (self.python(name), "-m", *tool, "--keep_io_types", "--onnx_path", model, "--output_path", self.out)

    def report(self, *arguments: object) -> Any:
        """The JSON of a bf16conv command, or None if it refuses its input."""
        (path := self.scratch / "report.json").unlink(missing_ok=True)
        subprocess.run([*map(str, (*BF16CONV, *arguments, "--json", path))], capture_output=True, env=ENVIRONMENT)
        return json.loads(path.read_text()) if path.exists() else None

    def error(self, model: Path, *flags: object) -> str:
        """Of the worst output of what was written last, on the batches that nothing was tuned on."""
        return worst_error(self.report("diff", model, self.out, "--data", model.parent / "test", *flags))


def worst_error(report: Any) -> str:
    if not report or not report["outputs"]:
        return "does not run"
    errors = [output["rel_l2"] for output in report["outputs"]]
    return "NaN or Inf" if None in errors else f"{max(errors):.2%}"
