"""Whether an embedding model still finds the same nearest neighbours."""

import json
import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from itertools import dropwhile

import numpy as np

from bf16conv.backends.interface import Outputs
from bf16conv.data.batches import Batch
from bf16conv.data.export import Export, library
from bf16conv.numerics.formats import Array, is_real
from bf16conv.support.errors import Error, brief
from bf16conv.verify.task import real_tokens

FEWEST_SAMPLES = 5
_NEAREST = 10
_OTHERS_FOR_EACH = 4  # so that in a small set, chance keeps a quarter of the neighbours at most
_TIE = 1e-6  # cosines this close are equal, as those of a text and its copy are
_QUERIES = 2000  # more would cost quadratic time, and these give the recall to about half a point
_BLOCK = 256  # rows of the similarity matrix in memory
_POOLINGS = {  # as sentence-transformers named its switches, and as it now names its modes
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
_ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "Identity": np.asarray,
    "Tanh": np.tanh,
    "ReLU": lambda x: np.maximum(x, 0),
    "Sigmoid": lambda x: (1 + np.tanh(x / 2)) / 2,
}


@dataclass(frozen=True, kw_only=True)
class Neighbours:
    output: str
    pooling: str | None  # None if the output is one vector a sample
    modules: tuple[str, ...]  # the Dense ones of sentence-transformers that followed the pooling
    left_out: str | None  # the first module that could not
    samples: int
    queries: int  # the samples, evenly spread, whose neighbours are looked for among all
    nearest: int  # how many of each sample's are looked for
    recall: float  # the share of them that stay


def _pooling_of(export: Export) -> str:
    given = export.settings("1_Pooling/config.json")
    named = given.get("pooling_mode") or [mode for switch, mode in _POOLINGS.items() if given.get(switch)] or "mean"
    modes = named if isinstance(named, list) else [named]
    if len(modes) > 1 or modes[0] not in _POOLINGS.values():
        raise Error(f"{export.folder}: --metric recall cannot pool by {named}; give a metric of your own")
    return str(modes[0])


class NeighbourWatch:
    def __init__(self, names: list[str], export: Export) -> None:
        self._names, self._export, self._pooling = names, export, _pooling_of(export)
        self._chosen: tuple[str, bool] | None = None  # the output, and whether it needs pooling
        self._vectors: list[tuple[Array, Array]] = []

    def add(self, batch: Batch, expected: Outputs, actual: Outputs) -> None:
        name, _ = self._chosen = self._chosen or self._choose(expected)
        before = expected[name]
        after = actual[name] if np.shape(actual[name]) == before.shape else before * np.nan
        mask = real_tokens(batch, before.shape[:2])
        vectors = self._pooled(before, mask), self._pooled(after, mask)
        if self._vectors and vectors[0].shape[1] != self._vectors[0][0].shape[1]:
            raise Error(f"{batch.label}: --metric recall needs vectors of one length, and those of {name!r} vary")
        self._vectors.append(vectors)

    def result(self) -> Neighbours | None:
        if not self._chosen:
            return None
        vectors: Array = np.stack([np.concatenate(side) for side in zip(*self._vectors, strict=True)])
        applied, left_out = list[str](), None
        for kind, path in _modules_after_pooling(self._export) if self._chosen[1] else ():
            if kind == "Dense" and (made := _dense(vectors, self._export, path)) is not None:
                vectors, applied = made, [*applied, path]
            elif kind == "Normalize":
                vectors = _unit(vectors)
            elif kind != "Dropout":
                left_out = path or kind
                break
        before, after = _unit(vectors)
        count = len(before)
        nearest = min(max((count - 1) // _OTHERS_FOR_EACH, 1), _NEAREST, count - 1)
        queries = np.linspace(0, count - 1, min(count, _QUERIES)).round().astype(int)
        blocks = np.array_split(queries, math.ceil(len(queries) / _BLOCK)) if nearest > 0 else []
        stay = sum(_staying(before, after, rows, nearest) for rows in blocks)
        return Neighbours(
            output=self._chosen[0],
            pooling=self._pooling if self._chosen[1] else None,
            modules=tuple(applied),
            left_out=left_out,
            samples=count,
            queries=len(queries),
            nearest=nearest,
            recall=stay / (len(queries) * nearest) if nearest > 0 else 1.0,
        )

    def _choose(self, outputs: Outputs) -> tuple[str, bool]:
        """A model that pools for itself names that output an embedding."""
        real = [name for name in self._names if np.ndim(outputs[name]) > 1 and is_real(np.asarray(outputs[name]).dtype)]
        pooled = [name for name in real if np.ndim(outputs[name]) == 2 and "embed" in name.lower()]
        if not real or np.size(outputs[name := (pooled or real)[0]]) <= len(outputs[name]):
            raise Error(f"--metric recall needs an output with a vector for each sample, not {self._names[0]!r}")
        return name, np.ndim(outputs[name]) == 3

    def _pooled(self, output: Array, mask: Array) -> Array:
        if output.ndim != 3:
            return np.asarray(output.reshape(*output.shape[:2], -1).mean(-1))
        rows = np.arange(len(output))
        match self._pooling:
            case "cls":
                return np.asarray(output[rows, mask.argmax(1)])
            case "lasttoken":
                return np.asarray(output[rows, -1 - mask[:, ::-1].argmax(1)])
            case "max":
                return np.asarray(np.where(mask[..., None], output, -np.inf).max(1))
        weights = mask[..., None] * (
            np.arange(1, output.shape[1] + 1)[:, None] if self._pooling == "weightedmean" else 1
        )
        total = np.maximum(weights.sum(1), 1) ** (0.5 if self._pooling == "mean_sqrt_len_tokens" else 1)
        return np.asarray(np.where(mask[..., None], output * weights, 0).sum(1) / total, np.float32)


def _modules_after_pooling(export: Export) -> list[tuple[str, str]]:
    """The class and the folder of each, as modules.json lists them."""
    if not (export.folder and (file := export.folder / "modules.json").is_file()):
        return []
    try:
        listed = [(each["type"].rpartition(".")[2], str(each["path"])) for each in json.loads(file.read_bytes())]
    except (OSError, ValueError, TypeError, KeyError, AttributeError) as error:
        raise Error(f"{file}: is no list of modules: {brief(error)}") from error
    return list(dropwhile(lambda module: module[0] != "Pooling", listed))[1:]


def _dense(vectors: Array, export: Export, path: str) -> Array | None:
    """None if the module's files are missing, or do not fit."""
    safetensors, settings = library("safetensors"), export.settings(f"{path}/config.json")
    activation = str(settings.get("activation_function", "Tanh")).rpartition(".")[2]
    with suppress(OSError, KeyError, ValueError, TypeError, safetensors.SafetensorError):
        stored = library("safetensors.numpy").load_file(f"{export.folder}/{path}/model.safetensors")
        if stored.keys() <= {"linear.weight", "linear.bias"}:
            held = {name: array.astype(np.float32) for name, array in stored.items()}
            return _ACTIVATIONS[activation](vectors @ held["linear.weight"].T + held.get("linear.bias", 0))
    return None


def _unit(vectors: Array) -> Array:
    with np.errstate(all="ignore"):
        return np.asarray(vectors / np.linalg.norm(vectors.astype(np.float64), axis=-1, keepdims=True))


def _staying(before: Array, after: Array, rows: Array, nearest: int) -> int:
    """A neighbour that the converted model finds counts if, in float32, it is as near as one of the true ones."""
    exact, rounded = (np.nan_to_num(side[rows] @ side.T, nan=-np.inf, neginf=-np.inf) for side in (before, after))
    for cosines in (exact, rounded):
        cosines[np.arange(len(rows)), rows] = -np.inf
    found = np.argpartition(-rounded, nearest - 1, axis=1)[:, :nearest]
    furthest = -np.partition(-exact, nearest - 1, axis=1)[:, nearest - 1, None]
    true, own = (np.take_along_axis(cosines, found, 1) for cosines in (exact, rounded))
    return int(np.count_nonzero((true >= furthest - _TIE) & (true > -2) & (own > -2)))
