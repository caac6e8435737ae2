"""Pictures for an ImageNet classifier. Needs Pillow.

    PICTURES=photos bf16conv convert resnet.onnx --data examples/loaders/pictures.py:batches

Prepare them as your deployment does: the size, the mean and the deviation here are ImageNet's.
"""

import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

SIZE, MEAN, DEVIATION = (224, 224), (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def batches() -> Iterator[NDArray[np.float32]]:
    """A model with one input needs no name for it."""
    for path in sorted(Path(os.environ["PICTURES"]).rglob("*")):
        if path.suffix.lower() in {".jpg", ".jpeg", ".png"}:
            with Image.open(path) as picture:
                pixels = np.asarray(ImageOps.fit(picture.convert("RGB"), SIZE)) / 255
            yield ((pixels - MEAN) / DEVIATION).transpose(2, 0, 1)[None].astype(np.float32)
