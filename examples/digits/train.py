"""Train the example model and save its held-out inputs.

    pip install scikit-learn
    python examples/digits/train.py

The data is "Optical Recognition of Handwritten Digits" by E. Alpaydin and C. Kaynak (UCI, CC BY 4.0).
"""

from pathlib import Path

import numpy as np
import onnx
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from sklearn.neural_network import MLPClassifier

HERE = Path(__file__).parent
BATCHES = 4
GRAPH = """
<ir_version: 8, opset_import: ["": 17]>
digits (float[batch, 64] pixels) => (float[batch, 10] logits) {
    [scale] sixteen = Constant <value_float = 16.0> ()
    [normalise] x = Div (pixels, sixteen)
    [dense1] h1 = Gemm (x, w1, b1)
    [relu1] a1 = Relu (h1)
    [dense2] h2 = Gemm (a1, w2, b2)
    [relu2] a2 = Relu (h2)
    [dense3] logits = Gemm (a2, w3, b3)
}
"""


def main() -> None:
    pixels, labels = load_digits(return_X_y=True)
    train_x, test_x, train_y, test_y = train_test_split(pixels.astype(np.float32), labels, random_state=0)
    network = MLPClassifier((128, 128), max_iter=500, random_state=0).fit(train_x / 16, train_y)
    print(f"accuracy on held-out digits: {network.score(test_x / 16, test_y):.1%}")

    model = onnx.parser.parse_model(GRAPH)
    for prefix, arrays in (("w", network.coefs_), ("b", network.intercepts_)):
        for layer, array in enumerate(arrays, 1):
            model.graph.initializer.append(onnx.numpy_helper.from_array(array, f"{prefix}{layer}"))
    onnx.save(model, HERE / "model.onnx")

    (HERE / "data").mkdir(exist_ok=True)
    for batch in range(BATCHES):
        np.savez_compressed(HERE / "data" / f"{batch}.npz", pixels=test_x[batch::BATCHES], label=test_y[batch::BATCHES])


if __name__ == "__main__":
    main()
