"""Gives Polygraphy the batches that `--save-inputs build/inputs` wrote: its --data-loader-script."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np


def load_data() -> Iterator[dict[str, Any]]:
    for file in sorted(Path("build/inputs").glob("[0-9]*.npz"), key=lambda file: int(file.stem)):
        yield dict(np.load(file))
