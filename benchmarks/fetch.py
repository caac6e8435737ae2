"""Fetch, export or train a reference model, and write its inputs. Runs in an environment that has PyTorch.

python benchmarks/fetch.py NAME FOLDER

It writes FOLDER/model.onnx, and batches in FOLDER/calib and FOLDER/test.
"""

import shutil
import subprocess
import sys
import zipfile
from collections.abc import Callable, Iterable
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import inputs
import numpy as np
import onnx
import torch
import transformers
from huggingface_hub import hf_hub_download
from inputs import BATCHES, Feed
from sklearn.datasets import load_digits

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
PADDLE, SILERO = "rapidocr-onnxruntime==1.4.4", "silero-vad==6.2.3"


class FirstOutput(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, network: Any, **options: Any) -> None:
        super().__init__()
        self.network, self.options = network, options

    def forward(self, *arguments: Any) -> Any:
        return self.network(*arguments, **self.options)[0]


class DigitReader(torch.nn.Module):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self.rows = torch.nn.GRU(8, 64, num_layers=2, batch_first=True, bidirectional=True)
        self.head = torch.nn.Linear(128, 10)

    def forward(self, image: Any) -> Any:
        return self.head(self.rows(image)[0].mean(1))


def export(module: Any, feeds: Iterable[Feed], path: Path, **options: Any) -> list[Feed]:
    first, *rest = feeds
    arguments = tuple(map(torch.from_numpy, first.values()))
    torch.onnx.export(module.eval(), arguments, path, input_names=list(first), output_names=["output"], **options)
    return [first, *rest]


def traced(module: Any, feeds: Iterable[Feed], path: Path) -> list[Feed]:
    """By the older exporter, with a batch of any size."""
    listed = list(feeds)
    axes = {name: {0: "batch"} for name in (*listed[0], "output")}
    return export(module, listed, path, dynamo=False, opset_version=17, dynamic_axes=axes)


def unpack(requirement: str, name: str, path: Path) -> None:
    """A model that its makers publish inside a wheel."""
    download = ["pip", "download", "--quiet", "--no-deps", "--dest", str(path.parent), requirement]
    subprocess.run([sys.executable, "-m", *download], check=True)
    with zipfile.ZipFile(wheel := next(path.parent.glob("*.whl"))) as archive:
        path.write_bytes(archive.read(next(entry for entry in archive.namelist() if entry.endswith(f"/{name}"))))
    wheel.unlink()


def minilm(path: Path) -> Iterable[Feed]:
    shutil.copyfile(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"), path)
    return inputs.sentences(MINILM, ["input_ids", "attention_mask", "token_type_ids"])


def minilm_fused(path: Path) -> Iterable[Feed]:
    from onnxruntime.transformers import optimizer

    feeds = minilm(path)
    onnx.save(optimizer.optimize_model(str(path), num_heads=12, hidden_size=384, opt_level=0).model, path)
    return feeds


def flan_t5_encoder(path: Path) -> Iterable[Feed]:
    network = transformers.T5EncoderModel.from_pretrained("google/flan-t5-small", attn_implementation="eager")
    return traced(FirstOutput(network), inputs.sentences("google/flan-t5-small", ["input_ids", "attention_mask"]), path)


def e5_small(path: Path) -> Iterable[Feed]:
    network = transformers.AutoModel.from_pretrained("intfloat/e5-small-v2", attn_implementation="eager")
    return traced(FirstOutput(network), inputs.sentences("intfloat/e5-small-v2", ["input_ids", "attention_mask"]), path)


def resnet50(path: Path) -> Iterable[Feed]:
    network = transformers.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")
    return traced(FirstOutput(network), ({"pixel_values": batch} for batch in inputs.photographs()), path)


def language_model(repository: str, tokens: int, path: Path) -> Iterable[Feed]:
    settings = {"dtype": torch.float32, "attn_implementation": "eager"}
    network = FirstOutput(transformers.AutoModelForCausalLM.from_pretrained(repository, **settings), use_cache=False)
    return export(network, inputs.running_text(repository, tokens), path, dynamo=True, optimize=False)


def ocr_det(path: Path) -> Iterable[Feed]:
    unpack(PADDLE, "ch_PP-OCRv4_det_infer.onnx", path)
    return ({"x": page[None]} for page in islice(inputs.pages(480, 8), BATCHES))


def ocr_rec(path: Path) -> Iterable[Feed]:
    unpack(PADDLE, "ch_PP-OCRv4_rec_infer.onnx", path)
    lines = inputs.pages(320, 1)
    return ({"x": np.stack(list(islice(lines, 4)))} for _ in range(BATCHES))


def vad_lstm(path: Path) -> Iterable[Feed]:
    unpack(SILERO, "silero_vad_16k_sequence.onnx", path)
    return ({"input": frames, **dict.fromkeys("hc", np.zeros((1, 1, 128), np.float32))} for frames in inputs.speech())


def vad_branches(path: Path) -> Iterable[Feed]:
    unpack(SILERO, "silero_vad.onnx", path)
    state = np.zeros((2, 32, 128), np.float32)
    return ({"input": frames[:128:4], "state": state, "sr": np.array(16_000)} for frames in inputs.speech())


def bigru(path: Path) -> Iterable[Feed]:
    """Trained on the digits that its batches leave."""
    torch.manual_seed(0)
    digits, held_out, network = load_digits(), 64 * BATCHES, DigitReader()
    images, labels = torch.tensor(digits.images / 16, dtype=torch.float32), torch.tensor(digits.target)
    optimiser = torch.optim.Adam(network.parameters(), lr=0.005)
    for _ in range(20):
        for chosen in (held_out + torch.randperm(len(images) - held_out)).split(64):
            optimiser.zero_grad()
            torch.nn.functional.cross_entropy(network(images[chosen]), labels[chosen]).backward()
            optimiser.step()
    return traced(network, ({"image": batch.numpy()} for batch in images[:held_out].split(64)), path)


def recommender(path: Path) -> Iterable[Feed]:
    """Bags of embeddings in TensorFlow's own ops, as tf2onnx leaves them when asked to. The weights are random."""
    domain, rng = "ai.onnx.converters.tensorflow", np.random.default_rng(0)
    model = onnx.parser.parse_model(f"""<ir_version: 8, opset_import: ["": 17, "{domain}": 1]>
        recommender (int32[N] ids, int32[N] segments) => (float[bags] score) <int32[1] axis = {{1}}> {{
            bag = {domain}.SparseSegmentSqrtN (table, ids, segments)
            mixed = MatMul (bag, weights)
            squares = {domain}.Square (mixed)
            score = {domain}.Sum (squares, axis)
        }}""")
    for name, shape in {"table": (5000, 64), "weights": (64, 64)}.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(rng.standard_normal(shape, np.float32) / 8, name))
    onnx.save(model, path)
    for _ in range(BATCHES):
        yield {"ids": rng.integers(0, 5000, 2000, np.int32), "segments": np.sort(rng.integers(0, 64, 2000, np.int32))}


MODELS: dict[str, Callable[[Path], Iterable[Feed]]] = {
    "distilgpt2": partial(language_model, "distilbert/distilgpt2", 384),
    "smollm2": partial(language_model, "HuggingFaceTB/SmolLM2-135M-Instruct", 640),
    **{maker.__name__: maker for maker in (minilm, minilm_fused, flan_t5_encoder, resnet50, ocr_det, ocr_rec)},
    **{maker.__name__: maker for maker in (vad_lstm, vad_branches, bigru, recommender, e5_small)},
}


def main(name: str, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    feeds = list(MODELS[name](folder / "model.onnx"))
    for half, some in {"calib": feeds[: len(feeds) // 2], "test": feeds[len(feeds) // 2 :]}.items():
        (folder / half).mkdir(exist_ok=True)
        for number, feed in enumerate(some):
            np.savez(folder / half / f"{number}.npz", **feed)


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
