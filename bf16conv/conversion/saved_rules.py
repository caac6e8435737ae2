"""All the options of a conversion as one rule file."""

import os
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from bf16conv.config.request import CHOICES, Selector
from bf16conv.config.rule_files import to_toml
from bf16conv.config.rules import PlacedRule, Rule, RuleFile
from bf16conv.config.targets import TARGETS, split_settings
from bf16conv.conversion.build import Candidate
from bf16conv.ir.graph import Node
from bf16conv.ir.selectors import EXACT


def rules_as_text(converted: Candidate, folder: Path) -> str:
    """Writes the rule file that is to lie in `folder`. A Python predicate becomes the ids that it matched."""
    options, matched = converted.options, converted.plan.matched
    rules = []
    for placed in options.user.rules:
        if not placed.rule.when:
            rules.append(placed)
        elif ids := exact_ids(matched[placed]):
            rules.append(PlacedRule(Rule(class_=placed.rule.class_, node=ids, reason=placed.reason), placed.source))

    def as_text(selectors: tuple[Selector, ...]) -> list[str]:
        nodes = dict.fromkeys(node for selector in filter(callable, selectors) for node in matched[id(selector)])
        return [selector for selector in selectors if isinstance(selector, str)] + exact_ids(nodes)

    saved = {}
    for name, spec in CHOICES.items():
        if (chosen := getattr(options.choices, name)) and (chosen != spec.default or name == "dtype"):
            saved[name] = as_text(chosen) if spec.kind.form == "list" else chosen
    if split_settings(options.choices.target)[0] not in TARGETS:
        saved["target"] = os.path.relpath(options.choices.target, folder)
    measured = options.user.measured or converted.ranges is not None
    return to_toml(replace(options.user, rules=rules, options=saved, measured=measured))


def exact_ids(nodes: Iterable[Node]) -> list[str]:
    return [EXACT + node.id for node in nodes]


def keeping(nodes: Iterable[Node], reason: str, source: str) -> RuleFile:
    """The rule that keeps them in float32, if there are any."""
    ids = exact_ids(nodes)
    return RuleFile([PlacedRule(Rule(class_="fp32", node=ids, reason=reason), source)] if ids else [])
