"""What a rule file holds: rules, declarations of foreign ops, and options."""

import fnmatch
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

from bf16conv.support.errors import Error, suggest

Class = Literal["bf16", "safe", "transparent", "fp32"]
CLASSES: tuple[Class, ...] = ("bf16", "safe", "transparent", "fp32")
# Each idiom, with the ops that are one on their own. The planner also finds their decomposed forms.
IDIOMS: dict[str, tuple[str, ...]] = {
    "Square": ("Square",),
    "Sum": ("Sum", "ReduceSum"),
    **{
        name: (name, f"{name}WithNumSegments")
        for name in ("SparseSegmentSqrtN", "SparseSegmentMean", "SparseSegmentSum")
    },
    "LayerNorm": ("LayerNormalization", "SkipLayerNormalization"),
    "RMSNorm": ("RMSNormalization", "SimplifiedLayerNormalization", "SkipSimplifiedLayerNormalization"),
    "Softmax": ("Softmax",),
    "GELU": ("Gelu", "BiasGelu", "FastGelu", "QuickGelu"),
    "Lookup": (),
    "Residual": (),
}
IDIOMS_BY_OP = {op: idiom for idiom, ops in IDIOMS.items() for op in ops}


@dataclass(frozen=True, kw_only=True, slots=True)
class NodeInfo:
    """What a predicate is told about a node."""

    id: str
    op: str
    domain: str
    idioms: tuple[str, ...]
    attributes: Mapping[str, Any]
    # None stands for a dynamic axis, and for a shape that is unknown or an operand that is absent.
    input_shapes: tuple[tuple[int | None, ...] | None, ...] = ()
    output_shapes: tuple[tuple[int | None, ...] | None, ...] = ()
    weight_elements: int = 0  # in the floating constants that it reads


Predicate = Callable[[NodeInfo], bool]


class Globs:
    """Shell-style patterns. Each also matches itself to the letter, since ids may hold brackets."""

    def __init__(self, patterns: str | Iterable[str]) -> None:
        self.patterns = (patterns,) if isinstance(patterns, str) else tuple(patterns)
        self._literal = frozenset(self.patterns)
        wild = [fnmatch.translate(pattern) for pattern in self.patterns if re.search(r"[*?[]", pattern)]
        self._wild = re.compile("|".join(wild)) if wild else None

    @property
    def is_wild(self) -> bool:
        return self._wild is not None

    def match(self, names: Iterable[str]) -> bool:
        return any(name in self._literal or (self._wild and self._wild.match(name)) for name in names)


@dataclass(frozen=True, kw_only=True)
class Rule:
    """Puts the nodes that match all of its matchers in a class. A list matches if any entry does."""

    class_: Class
    reason: str = ""
    op: str | Sequence[str] = ()
    idiom: str | Sequence[str] = ()
    domain: str | None = None
    node: str | Sequence[str] = ()
    attribute: Mapping[str, Any] = field(default_factory=dict)
    when: Predicate | None = None

    def __post_init__(self) -> None:
        if self.class_ not in CLASSES:
            hint = suggest(str(self.class_), CLASSES) or f" Use one of {', '.join(CLASSES)}."
            raise Error(f"unknown class {self.class_!r}.{hint}")
        for name in ("op", "idiom", "node"):
            given = getattr(self, name)
            if not isinstance(given, Collection) or not all(isinstance(entry, str) for entry in given):
                raise Error(f"{name} must be a string or a list of strings, not {given!r}")
        kinds: dict[str, Any] = {
            "reason": str | None,
            "domain": str | None,
            "attribute": Mapping,
            "when": Callable | None,
        }
        for name, kind in kinds.items():
            if not isinstance(getattr(self, name), kind):
                raise Error(f"{name} cannot be {getattr(self, name)!r}")
        if not (self.op or self.idiom or self.node or self.attribute or self.when) and self.domain is None:
            raise Error('a rule needs a matcher: op, idiom, domain, node or attribute. op = "*" matches every node')


@dataclass(frozen=True, eq=False)
class PlacedRule:
    """A rule, ready to match, with where it came from."""

    rule: Rule
    source: str
    number: int = 1  # within its source

    @cached_property
    def ops(self) -> Globs:
        return Globs(self.rule.op)

    @cached_property
    def idioms(self) -> Globs:
        return Globs(self.rule.idiom)

    @cached_property
    def nodes(self) -> Globs:
        return Globs(self.rule.node)

    @property
    def reason(self) -> str:
        return self.rule.reason or f"a rule in {self.source}"

    @property
    def place(self) -> str:
        return f"rule {self.number} of {self.source}"

    @property
    def matchers(self) -> str:
        """Its conditions, in words."""
        rule = self.rule
        lists = {"op": self.ops, "idiom": self.idioms, "node": self.nodes}
        parts = [f"{key}: {', '.join(globs.patterns)}" for key, globs in lists.items() if globs.patterns]
        parts += [f"domain: {rule.domain!r}"] if rule.domain is not None else []
        parts += [f"{name} = {value!r}" for name, value in rule.attribute.items()]
        return "; ".join([*parts, "a predicate"] if rule.when else parts)

    def matches_kind(self, op: str, domain: str, idioms: Sequence[str]) -> bool:
        """Whether the matchers that need no particular node agree."""
        rule = self.rule
        return (
            (not rule.op or self.ops.match((op, f"{domain}::{op}", *idioms) if domain else (op, *idioms)))
            and (not rule.idiom or self.idioms.match(idioms))
            and (rule.domain is None or (rule.domain or "ai.onnx") == (domain or "ai.onnx"))
        )


@dataclass(frozen=True)
class OpDeclaration:
    domain: str
    name: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    types: Mapping[str, Sequence[str]]

    @property
    def kind(self) -> str:
        return f"{self.domain}::{self.name}" if self.domain else self.name


@dataclass(frozen=True)
class InputLevels:
    """What tuning measured of a Conv's input."""

    means: tuple[float, ...]  # by channel
    deviation: float


@dataclass
class RuleFile:
    rules: list[PlacedRule] = field(default_factory=list)
    ops: list[OpDeclaration] = field(default_factory=list)
    options: dict[str, Any] = field(default_factory=dict)
    scales: dict[str, int] = field(default_factory=dict)  # by node id: its weights are divided by 2 to this power
    levels: dict[str, InputLevels] = field(default_factory=dict)  # by node id
    files: list[Path] = field(default_factory=list)
    measured: bool = False  # it holds what float16's ranges called for, so made-up inputs must not add to that

    def extend(self, other: "RuleFile") -> None:
        self.rules += other.rules
        self.ops += other.ops
        self.scales |= other.scales
        self.levels |= other.levels
        self.files += other.files
        self.measured |= other.measured
        self.options |= other.options
