"""Convert MiniLM from the Hugging Face hub, and verify it on real sentences.

pip install '.[cpu,preprocess]'
python examples/minilm.py FOLDER
"""

import os
import sys
from pathlib import Path

os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")

from huggingface_hub import hf_hub_download

import bf16conv

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
SENTENCES = """The train to Lyon leaves at seven.
Half of the bridge was closed for repairs all summer, so the buses went round by the harbour.
How do I reset my password?
Knead the dough for ten minutes, cover it, and let it rise somewhere warm.
"""


def main(folder: Path) -> None:
    for name in ("config.json", "tokenizer.json", "tokenizer_config.json"):  # with these, bf16conv takes plain text
        hf_hub_download(REPOSITORY, name)
    model = hf_hub_download(REPOSITORY, "onnx/model.onnx")

    folder.mkdir(parents=True, exist_ok=True)
    (folder / "sentences.txt").write_text(SENTENCES)
    result = bf16conv.convert(model)
    result.save(folder / "minilm.bf16.onnx")
    report = bf16conv.diff(model, result, data=folder / "sentences.txt", layers=True)
    report.save_html(folder / "minilm.html")
    print(report)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
