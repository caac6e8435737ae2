"""Convert, compare, run and tune the digits model from Python.

python examples/api.py OUT.onnx
"""

import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

import bf16conv

MODEL = Path(__file__).parent / "digits" / "model.onnx"
DATA = MODEL.parent / "data"


def accuracy(outputs: Mapping[str, Any], batch: Mapping[str, Any]) -> float:
    return float(np.mean(outputs["logits"].argmax(1) == batch["label"]))


def main(destination: str) -> None:
    result = bf16conv.convert(MODEL, keep_fp32="dense3")
    for decision in result.plan.nodes.values():
        print(f"{decision.id:10} {decision.precision}: {decision.reason}")
    result.save(destination)

    report = bf16conv.diff(MODEL, destination, data=DATA, tolerance=0.01, layers=True)
    print(f"{report.verdict}: error {report.outputs[0].rel_l2:.2%}, most of it from {report.culprits[0].node}")

    batch = dict(np.load(DATA / "0.npz"))
    print(f"accuracy in bfloat16: {accuracy(bf16conv.run(destination, batch), batch):.1%}")

    tuned = bf16conv.tune(MODEL, data=DATA, metric=accuracy, tolerance=0.005)
    print(f"within half a point of float32's accuracy: {tuned.passed}")


if __name__ == "__main__":
    main(sys.argv[1])
