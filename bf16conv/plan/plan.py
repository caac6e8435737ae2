"""The frozen outcome of planning."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from bf16conv.model.graph import Value
from bf16conv.model.ports import Use

Precision = Literal["bfloat16", "float32", "other"]


@dataclass(frozen=True, kw_only=True, slots=True)
class Decision:
    """One node's precision, and why. It is "other" for a node that touches neither type."""

    id: str
    op: str
    precision: Precision
    reason: str
    idioms: tuple[str, ...]


@dataclass(frozen=True)
class Layout:
    """All that the rewrite needs: wherever a value and a use of it differ, a Cast goes in."""

    values: frozenset[Value]  # made or stored in bfloat16
    uses: frozenset[Use]  # read as bfloat16
    copied: frozenset[Value]  # small constants that get a bfloat16 twin
    clamped: frozenset[Value]  # saturated before their Cast


@dataclass(frozen=True, kw_only=True)
class Plan:
    """Every node's precision, by id, and the opset of the converted model."""

    nodes: Mapping[str, Decision] = field(repr=False)
    opset: int
    _layout: Layout = field(repr=False, compare=False)
