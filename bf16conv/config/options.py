"""How to convert: a request's choices, with the rule files and the target table that they name."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from bf16conv.config.request import AUTO, CHOICES, Choices, Request
from bf16conv.config.rule_files import read_rules
from bf16conv.config.rules import Globs, RuleFile
from bf16conv.config.target_lint import dead_entries
from bf16conv.config.targets import ANY_RUNTIME, RUNTIMES, TARGETS, Target, load_target, split_settings
from bf16conv.numerics.formats import FORMATS, Format
from bf16conv.support.diagnostics import Diagnostic, note
from bf16conv.support.errors import Error, suggest


@dataclass(frozen=True)
class Options:
    choices: Choices  # with the rule files' values and the defaults filled in
    user: RuleFile
    target: Target
    diagnostics: tuple[Diagnostic, ...] = ()
    types: Sequence[str] = ()  # that the model's runtime computes in

    @property
    def chooses_type(self) -> bool:
        """Whether both types are to be run, and the better one kept. Until then, `format` is the first."""
        return self.choices.dtype == AUTO

    @property
    def format(self) -> Format:
        return FORMATS[self.types[0] if self.chooses_type else self.choices.dtype]

    def choosing(self, **choices: Any) -> "Options":
        return replace(self, choices=replace(self.choices, **choices))

    @property
    def stores_weights(self) -> bool:
        """Weights are stored in 16 bits even where float32 nodes read them."""
        return self.choices.preset == "weights" or self.target.weights_only

    def narrows(self, name: str) -> bool:
        """Whether the user wants that input or output in 16 bits."""
        return self.choices.narrow_all_io or Globs(self.choices.narrow_io).match([name])

    def files(self) -> list[Path]:
        return [*self.user.files, Path(split_settings(self.choices.target)[0])]

    def with_measured(self, measured: RuleFile) -> "Options":
        """With what a run has shown, as if it came from one more rule file."""
        user = RuleFile()
        for layer in (self.user, measured):
            user.extend(layer)
        return replace(self, user=user)


def resolve_options(request: Request) -> Options:
    """Reads the files that a request names. Its own choice wins over a rule file's, and lists from both apply."""
    user, chosen = read_rules(request.rules), dict[str, Any]()
    for name, spec in CHOICES.items():
        given, saved = getattr(request, name), user.options.get(name, spec.default)
        chosen[name] = (*(saved or ()), *given) if spec.kind.form == "list" else given or saved or given
        if spec.values and chosen[name] not in spec.values:
            hint = suggest(chosen[name], spec.values) or f" Use one of {', '.join(spec.values)}."
            raise Error(f"unknown {name} {chosen[name]!r}.{hint}")
    choices = Choices(**chosen)
    target = load_target(choices.target)
    table, (engine, _) = split_settings(choices.target)[0], split_settings(request.engine or "")
    doubts = () if table in TARGETS else tuple(dead_entries(target, table))
    runtime = load_target(engine) if choices.target == ANY_RUNTIME and engine in RUNTIMES else target
    if not (request.dtype or "dtype" in user.options):
        choices = replace(choices, dtype=runtime.types[0])
    if choices.dtype != AUTO and (better := target.other_type(choices.dtype)):
        raise Error(f"{target.name} has no {choices.dtype} arithmetic; use --dtype {better}, which is its default")
    if choices.dtype == AUTO and len(runtime.types) == 1:
        choices = replace(choices, dtype=runtime.types[0])
        doubts += (note("only_one_type", dtype=choices.dtype, target=runtime.name),)
    return Options(choices, user, target, doubts, runtime.types)


def default_output(source: Path, format: Format) -> Path:
    if os.path.isdir(source):
        return Path(f"{source if source.name not in {'', '..'} else source.resolve()}.{format.suffix}")
    return source.parent / f"{source.name.removesuffix('.onnx')}.{format.suffix}.onnx"
