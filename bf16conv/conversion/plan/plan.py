"""The frozen outcome of planning: each node's precision, and the reason for it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from bf16conv.ir.graph import Node, Value
from bf16conv.ir.ports import Use
from bf16conv.numerics.filters import Filters
from bf16conv.numerics.formats import Format
from bf16conv.support.diagnostics import Diagnostic


class Reason(NamedTuple):
    """A code, with the op and the id of the node that asked for the precision: "angle", and the Cos that reads it."""

    code: str
    op: str = ""
    node: str = ""
    about: tuple[str, ...] = ()  # what else the words name: a type, a target, an opset

    @classmethod
    def at(cls, code: str, node: Node, *about: str) -> "Reason":
        return cls(code, node.op, node.id, about)

    def anywhere(self) -> "Reason":
        """The same reason without its place, for grouping."""
        return self._replace(node="")


class Ruling(NamedTuple):
    """One node's precision: the format's name, "float32", or "other" if it touches neither."""

    precision: str
    reason: Reason


@dataclass(frozen=True)
class TypeAssignment:
    """All that the rewrite needs: wherever a value and a use of it differ, a Cast goes in."""

    format: Format
    values: frozenset[Value]  # computed or stored in the 16-bit format
    uses: frozenset[Use]  # read in the format
    copied: frozenset[Value]  # small constants that are stored in both types
    clamped: frozenset[Value]  # clipped to the format's range before their Cast
    marking: frozenset[Value]  # clamped so that float32's lowest value becomes the format's
    filters: Mapping[Value, Filters]  # convolution weights, whose filters are each rounded as a whole


@dataclass(frozen=True, kw_only=True)
class PrecisionPlan:
    """All that the rewrite, the search and the reports know of the planning."""

    types: TypeAssignment
    rulings: Mapping[Node, Ruling]  # for every node, in running order
    narrow: frozenset[Node]  # that the conversion moves to 16 bits
    only_moving: frozenset[Node]  # those of `narrow` that only copy or reshape data
    forced: frozenset[Node]
    refused: frozenset[Node]  # the rules want them narrow, and the schema or the target does not allow that
    rounded: frozenset[Value]  # made or read in 16 bits
    masked: frozenset[Value]  # scores to which a mask has been added, and which may therefore be clamped
    matched: Mapping[object, tuple[Node, ...]]  # by the id of each Python predicate, and by each rule that has one
    diagnostics: tuple[Diagnostic, ...]
