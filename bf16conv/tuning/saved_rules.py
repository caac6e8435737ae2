"""All the options of a conversion as one rule file."""

import glob
import os
from pathlib import Path

from bf16conv.plan.options import Options, Selector
from bf16conv.plan.planner import Planner
from bf16conv.plan.prepare import Prepared
from bf16conv.rulebook.rules import PlacedRule, Rule, RuleFile
from bf16conv.rulebook.targets import TARGETS


def as_rule_file(prepared: Prepared, options: Options, folder: Path) -> RuleFile:
    """Python predicates cannot be saved, so they become the ids that they matched."""
    policy, nodes = Planner(prepared.analysis, options).policy, list(prepared.analysis.model.graph.walk())
    rules = []
    for placed in options.user.rules:
        if not placed.rule.when:
            rules.append(placed)
        elif ids := [glob.escape(node.id) for node in nodes if policy.matches(placed, node)]:
            rules.append(PlacedRule(Rule(class_=placed.rule.class_, node=ids, reason=placed.reason), placed.source))

    def globs(selectors: tuple[Selector, ...]) -> list[str]:
        matched = policy.select([selector for selector in selectors if not isinstance(selector, str)])
        return [s for s in selectors if isinstance(s, str)] + [
            glob.escape(node.id) for node in nodes if node in matched
        ]

    target = options.target_source
    saved = {
        "preset": options.preset != "balanced" and options.preset,
        "target": target != "onnx" and (target if target in TARGETS else os.path.relpath(target, folder)),
        "keep_fp32": globs(options.keep_fp32),
        "force_bf16": globs(options.force_bf16),
        "bf16_io": options.bf16_io,
        "expand_rnn": options.expand_rnn,
    }
    return RuleFile(rules, options.user.ops, {key: value for key, value in saved.items() if value})
