"""Fetch or export a real model, with seeded inputs. Runs in the peers' environment, which has PyTorch.

python benchmarks/fetch.py NAME FOLDER
"""

import shutil
import sys
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from huggingface_hub import hf_hub_download

LANGUAGE_MODELS = {"distilgpt2": "distilbert/distilgpt2", "smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct"}


class Logits(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, network: Any, **options: Any) -> None:
        super().__init__()
        self.network, self.options = network, options

    def forward(self, x: Any) -> Any:
        return self.network(x, **self.options).logits


def export(module: Logits, feed: dict[str, Any], path: Path, **options: Any) -> None:
    arguments = tuple(map(torch.from_numpy, feed.values()))
    torch.onnx.export(module.eval(), arguments, path, input_names=list(feed), output_names=["logits"], **options)


def main(name: str, folder: Path) -> None:
    rng, path = np.random.default_rng(0), folder / "model.onnx"
    (folder / "test").mkdir(parents=True, exist_ok=True)
    feed: dict[str, Any]
    if name == "minilm":
        shutil.copyfile(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"), path)
        ids = rng.integers(1000, 20_000, (8, 128))
        mask = np.arange(128) < rng.integers(32, 129, (8, 1))
        feed = {"input_ids": ids, "attention_mask": mask.astype(np.int64), "token_type_ids": 0 * ids}
    elif name == "resnet50":
        feed = {"pixel_values": rng.standard_normal((4, 3, 224, 224), np.float32)}
        network = transformers.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")
        export(Logits(network), feed, path, dynamo=False, opset_version=17)
    else:
        feed = {"input_ids": rng.integers(1000, 20_000, (1, 512))}
        network = transformers.AutoModelForCausalLM.from_pretrained(
            LANGUAGE_MODELS[name], dtype=torch.float32, attn_implementation="eager"
        )
        export(Logits(network, use_cache=False), feed, path, dynamo=True, optimize=False)
    np.savez(folder / "test" / "0.npz", **feed)


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
