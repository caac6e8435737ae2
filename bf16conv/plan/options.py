"""The user's choices for one conversion, with rule files read and layered."""

import os
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path

from bf16conv.files import StrPath
from bf16conv.rulebook.files import RuleSource, preset_rules, read_rules
from bf16conv.rulebook.rules import PlacedRule, Predicate, RuleFile
from bf16conv.rulebook.targets import Target, load_target

Selector = str | Predicate


@dataclass(frozen=True)
class Options:
    preset: str
    user: RuleFile
    keep_fp32: tuple[Selector, ...]
    force_bf16: tuple[Selector, ...]
    bf16_io: bool
    expand_rnn: bool
    target: Target
    target_source: str  # its name, or the path of its file

    @property
    def stores_weights(self) -> bool:
        """Weights are stored in bfloat16 even where float32 nodes read them."""
        return self.preset == "weights" or self.target.weights_only

    def files(self) -> list[Path]:
        return [Path(name) for name in {self.target_source, *(placed.source for placed in self.user.rules)}]

    def with_rule(self, rule: PlacedRule) -> "Options":
        return replace(self, user=replace(self.user, rules=[*self.user.rules, rule]))


def resolve_options(
    *,
    preset: str | None = None,
    rules: RuleSource | Iterable[RuleSource] = (),
    keep_fp32: Selector | Iterable[Selector] = (),
    force_bf16: Selector | Iterable[Selector] = (),
    bf16_io: bool = False,
    expand_rnn: bool = False,
    target: StrPath | None = None,
) -> Options:
    """An argument wins over the same option in a rule file; globs from both apply."""
    user = read_rules(rules)
    saved = user.options
    preset = preset or saved.get("preset", "balanced")
    preset_rules(preset)
    target_source = os.fspath(target or saved.get("target", "onnx"))
    return Options(
        preset=preset,
        user=user,
        keep_fp32=(*saved.get("keep_fp32", ()), *_listed(keep_fp32)),
        force_bf16=(*saved.get("force_bf16", ()), *_listed(force_bf16)),
        bf16_io=bf16_io or saved.get("bf16_io", False),
        expand_rnn=expand_rnn or saved.get("expand_rnn", False),
        target=load_target(target_source),
        target_source=target_source,
    )


def _listed(selectors: Selector | Iterable[Selector]) -> Iterable[Selector]:
    return [selectors] if isinstance(selectors, str) or callable(selectors) else selectors
