"""The error along the steps of a model that is fed its own state, and in a decoder's cache."""

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from bf16conv.backends.interface import Feed, Outputs
from bf16conv.ir.state import Decoder
from bf16conv.metrics.difference import relative_error
from bf16conv.numerics.formats import widen


@dataclass(frozen=True, kw_only=True)
class StepError:
    """Of the worst output, on the worst batch."""

    step: int  # from 1
    output: str
    rel_l2: float


class Drift:
    def __init__(self) -> None:
        self._worst: dict[int, StepError] = {}

    def add(self, step: int, errors: Mapping[str, float]) -> None:
        error, name = max((error, name) for name, error in errors.items())
        if step not in self._worst or error > self._worst[step].rel_l2:
            self._worst[step] = StepError(step=step + 1, output=name, rel_l2=math.inf if math.isnan(error) else error)

    def result(self) -> tuple[StepError, ...]:
        return tuple(self._worst.values()) if len(self._worst) > 1 else ()


@dataclass(frozen=True, kw_only=True)
class CacheError:
    """Of the steps after the prompt. Beside a long past, a wrong new entry hardly shows in the output's error."""

    output: str
    appended: float  # relative L2 error of the new entries
    kept: float  # how much the converted model changes the entries that the original keeps as they are


class CacheWatch:
    def __init__(self, decoder: Decoder, outputs: list[str]) -> None:
        self._slots = [s for s in decoder.slots if s.grows and s.present and s.present.name in outputs]
        self._appended: defaultdict[str, list[float]] = defaultdict(list)
        self._kept: defaultdict[str, float] = defaultdict(float)

    def add(self, feeds: tuple[Feed, Feed], expected: Outputs, actual: Outputs) -> None:
        for slot in self._slots:
            assert slot.present and slot.axis is not None
            name, pasts = slot.present.name, [widen(feed[slot.past.name]) for feed in feeds]
            if np.shape(expected[name]) != np.shape(actual[name]) or pasts[0].shape != pasts[1].shape:
                continue  # a changed shape fails on its own
            length = pasts[0].shape[slot.axis]
            (old, new), (own_old, own_new) = (np.split(side[name], [length], slot.axis) for side in (expected, actual))
            self._appended[name].append(relative_error(new, own_new))
            if np.array_equal(old, pasts[0]):
                self._kept[name] = max(self._kept[name], relative_error(pasts[1], own_old))

    def result(self) -> tuple[CacheError, ...]:
        return tuple(
            CacheError(output=name, appended=float(np.median(errors)), kept=self._kept[name])
            for name, errors in self._appended.items()
        )
