"""Matches the rules and the user's overrides against nodes."""

import math
from collections.abc import Iterator
from typing import Any

from bf16conv.config.options import Options
from bf16conv.config.rule_files import built_in, preset_rules
from bf16conv.config.rules import PlacedRule
from bf16conv.conversion.plan.analysis import Analysis
from bf16conv.ir.graph import Node
from bf16conv.support.diagnostics import Diagnostic, warning


class Policy:
    def __init__(self, analysis: Analysis, options: Options) -> None:
        self._model, self._idioms, self._selection = analysis.model, analysis.idioms, analysis.selection
        self._defaults = built_in("default").rules
        self._ours = [*self._defaults, *preset_rules(options.choices.preset)]
        self._users = options.user.rules
        self._named = {placed: self._selection.named(placed.nodes.patterns) for placed in self._users}
        self._by_kind: dict[tuple[str, tuple[str, ...]], tuple[PlacedRule | None, bool]] = {}
        self._selectors = (*options.choices.keep_fp32, *options.choices.force_narrow)
        self.kept = self._selection.nodes(options.choices.keep_fp32)
        self.forced = self._selection.nodes(options.choices.force_narrow)

    def users_rule(self, node: Node) -> PlacedRule | None:
        for placed in reversed(self._users):
            if self.matches(placed, node):
                return placed
        return None

    def keeps(self, node: Node) -> bool:
        """Whether the user asks for the node in float32."""
        placed = None if node in self.forced else self.users_rule(node)
        return node in self.kept or bool(placed and placed.rule.class_ == "fp32")

    def our_rule(self, node: Node) -> PlacedRule | None:
        return self._ours_for(node)[0]

    def is_heavy(self, node: Node) -> bool:
        """Whether the default rules give it the class bf16, whatever the preset and the user's rules say."""
        return self._ours_for(node)[1]

    def matches(self, placed: PlacedRule, node: Node) -> bool:
        rule = placed.rule
        return (
            (not rule.node or node in self._named[placed])
            and placed.matches_kind(node.op, node.domain, (*self._idioms.of(node), *node.origin_ops))
            and all(_same(self._attribute(node, name), wanted) for name, wanted in rule.attribute.items())
            and (rule.when is None or bool(rule.when(self._selection.info(node))))
        )

    def matched_by_predicates(self) -> dict[object, tuple[Node, ...]]:
        walk, found = self._model.graph.walk, dict[object, tuple[Node, ...]]()
        for placed in (placed for placed in self._users if placed.rule.when):
            found[placed] = tuple(node for node in walk() if self.matches(placed, node))
        for selector in filter(callable, self._selectors):
            found[id(selector)] = tuple(node for node in walk() if selector(self._selection.info(node)))
        return found

    def unmatched(self) -> Iterator[Diagnostic]:
        """A warning for each of the user's rules, and each entry of a `node` list, that reaches no node."""
        for placed in self._users:
            if absent := [pattern for pattern in placed.nodes.patterns if not self._selection.named([pattern])]:
                near = self._selection.nearest(absent[0])
                yield warning("rule_name_unmatched", rule=placed.place, name=absent[0], more=len(absent) - 1, near=near)
            elif not any(self.matches(placed, node) for node in self._model.graph.walk()):
                if any(map(self._selection.was_folded, placed.ops.patterns)):
                    continue
                missing = [
                    name
                    for name in (*placed.ops.patterns, *placed.idioms.patterns)
                    if not self._selection.nodes([name])
                ]
                near = self._selection.nearest(missing[0], ops_only=True) if missing else ()
                yield warning("rule_unmatched", rule=placed.place, matchers=placed.matchers, near=near)

    def _attribute(self, node: Node, name: str) -> Any:
        """As the node has it, or else the schema's default."""
        signature = self._model.signature(node)
        if name in node.attributes or not signature or not signature.schema or name not in signature.schema.attributes:
            return node.get(name)
        default = signature.schema.attributes[name].default_value
        return Node("", "", "", 0, [], [], {name: default}).get(name) if default.type else None

    def _ours_for(self, node: Node) -> tuple[PlacedRule | None, bool]:
        idioms = self._idioms.of(node)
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
