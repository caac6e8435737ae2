"""Metrics of your own that compare with float32. For a detector, try the built-in `--metric boxes` first.

    bf16conv diff model.onnx model.bf16.onnx --data images/ --metric examples/metrics/detector.py:boxes --tolerance 2%

Both expect one output of rows (x1, y1, x2, y2, score, ...). `boxes` suits a model that leaves non-maximum suppression
to its caller, and takes a sixth column for the class. `box_iou` shows how far the boxes moved.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

CONFIDENT, FOUND = 0.5, 0.4  # a little apart, so that a score on the threshold does not count as a lost box
SAME_BOX = 0.5  # an IoU


def boxes(outputs: Mapping[str, Any], batch: Mapping[str, Any], reference: Mapping[str, Any]) -> dict[str, float]:
    """The first figure gates, and is averaged over the batches. The whole numbers after it are added up."""
    (name,) = reference
    matched = lost = new = 0
    for wanted, found in zip(map(suppressed, reference[name]), map(suppressed, outputs[name]), strict=True):
        free = np.ones(len(found), bool)
        for box in wanted:
            overlaps = np.where(free, overlap(box, found), 0)
            if overlaps.max(initial=0) >= SAME_BOX:
                free[overlaps.argmax()] = False
                matched += 1
            else:
                lost += int(box[4] >= CONFIDENT)
        new += int(np.sum(found[free, 4] >= CONFIDENT))
    agreement = matched / total if (total := matched + lost + new) else 1.0
    return {"agreement": agreement, "matched": matched, "lost": lost, "new": new}


def suppressed(rows: Any) -> Any:
    """Non-maximum suppression: of the boxes that show one thing, the best."""
    left, kept = rows[rows[:, 4] >= FOUND], rows[:0]
    left = left[np.argsort(-left[:, 4], kind="stable")]
    while len(left):
        kept = np.concatenate([kept, left[:1]])
        left = left[1:][overlap(left[0], left[1:]) < SAME_BOX]
    return kept


def overlap(box: Any, others: Any) -> Any:
    """Boxes of different classes have none."""
    return iou(box[:4], others[:, :4]) * (others[:, 5:6] == box[5:6]).all(1)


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
