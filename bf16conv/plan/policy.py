"""Matches the rules and the user's overrides against nodes."""

import math
from collections.abc import Iterable
from typing import Any

from bf16conv.errors import Error, suggest
from bf16conv.model.graph import Model, Node
from bf16conv.plan.idioms import Idioms
from bf16conv.plan.options import Options, Selector
from bf16conv.rulebook.files import built_in, preset_rules
from bf16conv.rulebook.rules import Globs, NodeInfo, PlacedRule


class Policy:
    def __init__(self, model: Model, idioms: Idioms, options: Options) -> None:
        self._model, self._idioms, self._options = model, idioms, options
        self._defaults = built_in("default").rules
        self._ours = [*self._defaults, *preset_rules(options.preset)]
        self._by_kind: dict[tuple[str, tuple[str, ...]], tuple[PlacedRule | None, bool]] = {}
        self.kept = self.select(options.keep_fp32)
        self.forced = self.select(options.force_bf16)

    def names(self, node: Node) -> tuple[str, ...]:
        """Everything that a glob can call the node."""
        return (node.id, node.op, node.kind, *self._idioms.names[node], *node.origins)

    def select(self, selectors: Iterable[Selector]) -> set[Node]:
        globs = Globs([selector for selector in selectors if isinstance(selector, str)])
        predicates = [selector for selector in selectors if not isinstance(selector, str)]
        if not globs.patterns and not predicates:
            return set()
        nodes = self._model.graph.walk()
        return {n for n in nodes if globs.match(self.names(n)) or any(test(self.info(n)) for test in predicates)}

    def check_globs(self, flag: str, selectors: Iterable[Selector]) -> None:
        patterns = [selector for selector in selectors if isinstance(selector, str)]
        names = {name for node in self._model.graph.walk() for name in self.names(node)} if patterns else set()
        for pattern in patterns:
            if pattern not in names and not Globs(pattern).match(names):
                hint = suggest(pattern.strip("*"), sorted(names))
                raise Error(f"{flag} {pattern!r} matches no node, op or idiom in {self._model.label}.{hint}")

    def info(self, node: Node) -> NodeInfo:
        attributes = {name: node.get(name) for name in node.attributes}
        return NodeInfo(
            id=node.id, op=node.op, domain=node.domain, idioms=self._idioms.names[node], attributes=attributes
        )

    def users_rule(self, node: Node) -> PlacedRule | None:
        return next((placed for placed in reversed(self._options.user.rules) if self.matches(placed, node)), None)

    def our_rule(self, node: Node) -> PlacedRule | None:
        return self._ours_for(node)[0]

    def is_heavy(self, node: Node) -> bool:
        """Heavy by the default rules, whatever the user's say."""
        return self._ours_for(node)[1]

    def matches(self, placed: PlacedRule, node: Node) -> bool:
        rule = placed.rule
        return (
            placed.matches_kind(node.op, node.domain, (*self._idioms.names[node], *node.origins))
            and (not rule.node or placed.nodes.match((node.id, *node.origins)))
            and all(_same(self._attribute(node, name), wanted) for name, wanted in rule.attribute.items())
            and (rule.when is None or bool(rule.when(self.info(node))))
        )

    def _attribute(self, node: Node, name: str) -> Any:
        signature = self._model.signature(node)
        if name in node.attributes or not signature or not signature.schema or name not in signature.schema.attributes:
            return node.get(name)
        default = signature.schema.attributes[name].default_value
        return Node("", "", "", 0, [], [], {name: default}).get(name) if default.type else None

    def _ours_for(self, node: Node) -> tuple[PlacedRule | None, bool]:
        idioms = self._idioms.names[node]
        if (key := (node.kind, idioms)) not in self._by_kind:
            matching = [placed for placed in self._ours if placed.matches_kind(node.op, node.domain, idioms)]
            heavy = any(placed.rule.class_ == "bf16" and placed in self._defaults for placed in matching)
            self._by_kind[key] = (matching[-1] if matching else None, heavy)
        return self._by_kind[key]


def _same(actual: Any, wanted: Any) -> bool:
    if isinstance(actual, list) and isinstance(wanted, list):
        return len(actual) == len(wanted) and all(map(_same, actual, wanted))
    if isinstance(actual, float) and isinstance(wanted, int | float):
        return math.isclose(actual, wanted, rel_tol=1e-6)  # attributes are float32
    return bool(actual == wanted)
