"""A gate for a text classifier whose classes are unevenly filled, where accuracy would hide the loss of a rare one.

    bf16conv diff model.onnx model.bf16.onnx --data texts/ --metric examples/metrics/classifier.py:macro_f1

It expects an output `logits`, and a key `label` beside the inputs.
Scores are averaged over the batches, so make those large.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np


def macro_f1(outputs: Mapping[str, Any], batch: Mapping[str, Any]) -> float:
    predicted, labels = outputs["logits"].argmax(-1), batch["label"]
    scores = [
        2 * np.sum((predicted == label) & (labels == label)) / (np.sum(predicted == label) + np.sum(labels == label))
        for label in np.union1d(predicted, labels)
    ]
    return float(np.mean(scores))
