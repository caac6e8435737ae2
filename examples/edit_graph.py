"""Edit a converted model with onnx-graphsurgeon, and verify it again.

python examples/edit_graph.py OUT.onnx
"""

import sys
from pathlib import Path

import numpy as np
import onnx
import onnx_graphsurgeon as gs

import bf16conv

MODEL = Path(__file__).parent / "digits" / "model.onnx"


def main(destination: str) -> None:
    graph = bf16conv.convert(MODEL).to_graphsurgeon()

    # Let the model also return the digit that it read.
    digit = gs.Variable("digit", np.int64, ["batch"])
    graph.nodes.append(gs.Node("ArgMax", "best", {"axis": 1, "keepdims": 0}, [graph.outputs[0]], [digit]))
    graph.outputs.append(digit)

    report = bf16conv.diff(MODEL, graph, data=MODEL.parent / "data", outputs="logits")
    print(report)
    if report.passed:
        onnx.save(gs.export_onnx(graph), destination)


if __name__ == "__main__":
    main(sys.argv[1])
