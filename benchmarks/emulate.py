"""Print how many times as long one emulated bfloat16 run takes as a plain ONNX Runtime float32 run.

python benchmarks/emulate.py MODEL BATCH.npz
"""

import sys

import numpy as np

import bf16conv
from bf16conv.compare.timing import interleaved
from bf16conv.conversion import opened
from bf16conv.execute.engine import Engine
from bf16conv.execute.native import OrtRunner
from bf16conv.execute.runner import Runner
from bf16conv.model.load import load


def main(path: str, batch: str) -> None:
    feed = dict(np.load(batch))
    plain = OrtRunner(load(path), "CPUExecutionProvider")
    emulated = Runner(opened(bf16conv.convert(path))[1], Engine("onnxruntime"))
    times = interleaved([lambda: plain.run(feed), lambda: emulated.run(feed)], rounds=7)
    print(f"{np.median(times[:, 1] / times[:, 0]):.2f}")


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2])
