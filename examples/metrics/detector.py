"""A gate for a detector: are float32's confident boxes still there?

    bf16conv diff model.onnx model.bf16.onnx --data images/ --metric examples/metrics/detector.py:box_iou --tolerance 2%

It expects one output of rows (x1, y1, x2, y2, score, ...), and needs no labels.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

CONFIDENT, FOUND = 0.5, 0.4  # a little apart, so that a score on the threshold does not count as a lost box


def box_iou(outputs: Mapping[str, Any], batch: Mapping[str, Any], reference: Mapping[str, Any]) -> float:
    """The mean IoU of each of float32's boxes with its best match."""
    (name,) = reference
    best = []
    for wanted, found in zip(reference[name], outputs[name], strict=True):
        wanted, found = wanted[wanted[:, 4] >= CONFIDENT], found[found[:, 4] >= FOUND]
        best += iou(wanted[:, None, :4], found[None, :, :4]).max(axis=1, initial=0).tolist()
    return float(np.mean(best)) if best else 1.0


def iou(first: Any, second: Any) -> Any:
    def area(low: Any, high: Any) -> Any:
        return np.clip(high - low, 0, None).prod(-1)

    shared = area(np.maximum(first[..., :2], second[..., :2]), np.minimum(first[..., 2:], second[..., 2:]))
    return shared / (area(first[..., :2], first[..., 2:]) + area(second[..., :2], second[..., 2:]) - shared)
