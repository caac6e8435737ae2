"""Hashes batches by their content, whichever file or loader they came from."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np


def hash_batch(held: Any, update: Callable[[Any], None]) -> None:
    """Gives a hash's `update` each array's name, type, shape and values."""
    if isinstance(held, Mapping):
        held = sorted(held.items(), key=lambda entry: str(entry[0]))
    if isinstance(held, np.ndarray) and held.dtype.kind != "O":
        update(f"{held.dtype.name}{held.shape}".encode())
        update(np.ascontiguousarray(held).reshape(-1).view(np.uint8))
    elif isinstance(held, list | tuple | np.ndarray):
        update(f"[{len(items := held.ravel() if isinstance(held, np.ndarray) else held)}".encode())
        for item in items:
            hash_batch(item, update)
    else:
        update(ascii(held).encode())
