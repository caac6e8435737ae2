"""Run a model on its data in a default ONNX Runtime session, which is the least that any check must do.

python benchmarks/plain_run.py MODEL FOLDER [TOKENS]      with TOKENS, a decoder continues each batch's input_ids
"""

import sys
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime


def decode(session: Any, ids: Any, tokens: int) -> None:
    ports = {port.name: port.shape for port in session.get_inputs()}
    cache = {name: np.zeros((1, dims[1], 0, dims[3]), "f") for name, dims in ports.items() if len(dims) == 4}
    places = np.arange(ids.size)[None]
    for _ in range(tokens):
        mask = np.ones((1, places.max() + 1), np.int64)
        feed = {"input_ids": ids, "position_ids": places, "attention_mask": mask}
        logits, *grown = session.run(None, cache | {name: feed[name] for name in feed.keys() & ports})
        cache, ids, places = dict(zip(cache, grown, strict=True)), logits[:, -1:].argmax(-1), places[:, -1:] + 1


def main(model: str, folder: str, tokens: str = "") -> None:
    session = onnxruntime.InferenceSession(model)
    for batch in map(np.load, sorted(Path(folder).glob("*.npz"))):
        if tokens:
            decode(session, batch["input_ids"], int(tokens))
        else:
            session.run(None, {port.name: batch[port.name] for port in session.get_inputs()})


if __name__ == "__main__":
    main(*sys.argv[1:])
