"""Reads, writes and lists rule files."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from functools import cache
from pathlib import Path
from typing import Any

from bf16conv.config.request import CHOICES, PRESETS
from bf16conv.config.rules import IDIOMS, Globs, InputLevels, OpDeclaration, PlacedRule, Rule, RuleFile
from bf16conv.config.schema import (
    DATA,
    FLAG,
    NAMES,
    NUMBER,
    REAL,
    REALS,
    TABLE,
    TABLES,
    TEXT,
    TEXTS,
    check_table,
    read_toml,
    read_version,
)
from bf16conv.config.targets import TARGETS, split_settings
from bf16conv.support.errors import Error, suggest
from bf16conv.support.files import StrPath

RuleSource = StrPath | Rule
FORMAT_VERSION = 2

_FILE = {"version": NUMBER, "rule": TABLES, "op": TABLES, "options": TABLE, "scales": TABLE, "levels": TABLE}
_FILE |= {"measured": FLAG}
_LEVELS = {"means": REALS, "deviation": REAL}
_RULE = {"op": NAMES, "idiom": NAMES, "domain": TEXT, "node": NAMES, "attribute": TABLE, "class": TEXT, "reason": TEXT}
_OP = {"domain": TEXT, "name": NAMES, "inputs": TEXTS, "outputs": TEXTS, "types": TABLE}
_OPTIONS = {name: spec.kind.stored for name, spec in CHOICES.items()}
TYPES = (
    *("float", "bfloat16", "float16", "double", "complex64", "complex128", "bool", "string"),
    *("float8e4m3fn", "float8e4m3fnuz", "float8e5m2", "float8e5m2fnuz", "float8e8m0", "float4e2m1"),
    *(f"{sign}int{bits}" for sign in ("", "u") for bits in (2, 4, 8, 16, 32, 64)),
)


@cache
def built_in(name: str) -> RuleFile:
    """One of our own files: `default`, `ops` or `presets/NAME`."""
    return _read(DATA / f"{name}.toml", f"{name}.toml")


def preset_rules(name: str) -> list[PlacedRule]:
    if name not in PRESETS:
        raise Error(f"unknown preset {name!r}.{suggest(name, PRESETS) or ' Use one of ' + ', '.join(PRESETS) + '.'}")
    return built_in(f"presets/{name}").rules


def read_rules(sources: Iterable[RuleSource]) -> RuleFile:
    """The user's files and Rule objects, layered in order."""
    layered = RuleFile()
    for number, source in enumerate(sources, 1):
        if isinstance(source, Rule):
            layered.rules.append(PlacedRule(source, "the rules argument", number))
        else:
            layered.extend(_read(Path(source), os.fspath(source)))
    return layered


def known_ops(declared: Iterable[OpDeclaration]) -> set[str]:
    from onnx import defs

    names = {schema.name for schema in defs.get_all_schemas_with_history()} | set(IDIOMS)
    return names | {name for op in (*built_in("ops").ops, *declared) for name in (op.name, op.kind)}


def check_spelling(user: RuleFile, ops_in_model: Iterable[str] = ()) -> None:
    """Refuse an op or idiom that exists nowhere. A rule that names a foreign domain may name any op in it."""
    ops = known_ops(user.ops) | set(ops_in_model) if user.rules else set()
    for placed in user.rules:
        foreign = placed.rule.domain not in {None, "", "ai.onnx", "ai.onnx.ml"}
        for what, globs, known in (("op", placed.ops, ops), ("idiom", placed.idioms, set(IDIOMS))):
            for pattern in globs.patterns:
                if not Globs(pattern).match(known) and not (foreign and what == "op"):
                    raise Error(f"{placed.source}: unknown {what} {pattern!r}.{suggest(pattern, known)}")
        if placed.rule.attribute and not foreign:
            _check_attributes(placed)


def _check_attributes(placed: PlacedRule) -> None:
    """Only ONNX's own ops say which attributes they have."""
    from onnx import defs

    schemas = [schema for schema in defs.get_all_schemas_with_history() if schema.name in placed.ops.patterns]
    named = {schema.name for schema in schemas}
    if named and named == set(placed.ops.patterns) and named.isdisjoint(op.name for op in built_in("ops").ops):
        known = {name for schema in schemas for name in schema.attributes}
        for name in sorted(placed.rule.attribute.keys() - known):
            raise Error(f"{placed.source}: unknown attribute {name!r}.{suggest(name, known)}")


def to_toml(content: RuleFile) -> str:
    import tomli_w

    rules = []
    for placed in content.rules:
        fields = {key: getattr(placed.rule, "class_" if key == "class" else key) for key in _RULE}
        rules.append({key: value for key, value in fields.items() if value or (key == "domain" and value is not None)})
    tables = {
        "measured": content.measured,
        "options": content.options,
        "op": [asdict(op) for op in content.ops],
        "rule": rules,
        "scales": content.scales,
    }
    text = tomli_w.dumps({"version": FORMAT_VERSION} | {key: table for key, table in tables.items() if table})
    for node, levels in content.levels.items():  # tomli_w would give each of thousands of numbers a line
        text += f"\n{tomli_w.dumps({'levels': {node: {'deviation': levels.deviation}}})}means = {list(levels.means)}\n"
    return text


@contextmanager
def _inside(place: str) -> Iterator[None]:
    try:
        yield
    except Error as error:
        raise Error(f"{place}: {error}") from error


def _read(path: Path, label: str) -> RuleFile:
    with _inside(label):
        table = read_toml(path)
        version = read_version(table, FORMAT_VERSION)
        check_table(table, _FILE)
        if version == 1:
            _migrate(table)
        content = RuleFile(files=[path], measured=table.get("measured", False))
        with _inside("options"):
            content.options = check_table(table.get("options", {}), _OPTIONS)
        name, _ = split_settings(content.options.get("target", "onnx"))
        if name not in TARGETS and (path.parent / name).is_file():
            content.options["target"] = str(path.parent / content.options["target"])
        for number, entry in enumerate(table.get("rule", []), 1):
            with _inside(f"rule {number}"):
                fields = dict(check_table(entry, _RULE, required=["class"]))
                if empty := [key for key in ("op", "idiom", "node") if key in fields and not fields[key]]:
                    raise Error(f"{empty[0]!r} is empty")
                content.rules.append(PlacedRule(Rule(class_=fields.pop("class"), **fields), label, number))
        for number, entry in enumerate(table.get("op", []), 1):
            with _inside(f"op {number}"):
                content.ops += _declarations(check_table(entry, _OP, required=_OP))
        with _inside("scales"):
            content.scales = check_table(table.get("scales", {}), dict.fromkeys(table.get("scales", {}), NUMBER))
            if not all(0 < exponent < 100 for exponent in content.scales.values()):
                raise Error("an exponent must be from 1 to 99")
        for node, entry in table.get("levels", {}).items():
            with _inside(f"levels of {node!r}"):
                check_table(entry, _LEVELS, required=_LEVELS)
                content.levels[node] = InputLevels(tuple(entry["means"]), entry["deviation"])
        return content


def _migrate(table: dict[str, Any]) -> None:
    """Brings version 1 up to version 2, in which two options have names that suit either type.

    It did not say whether ranges were measured, but only a measurement wrote scales, levels and such reasons.
    """
    by_range = any("measured" in str(rule.get("reason")) for rule in table.get("rule", ()))
    table["measured"] = by_range or "scales" in table or "levels" in table
    renamed = {"force_bf16": "force_narrow", "bf16_io": "narrow_all_io"}
    table["options"] = {renamed.get(key, key): value for key, value in table.get("options", {}).items()}


def _declarations(entry: dict[str, Any]) -> list[OpDeclaration]:
    types = check_table(entry["types"], dict.fromkeys(entry["types"], TEXTS))
    for name in (name for names in types.values() for name in names):
        if name not in TYPES:
            raise Error(f"unknown type {name!r}.{suggest(name, TYPES)}")
    for parameter in (*entry["inputs"], *entry["outputs"]):
        if not types.get(parameter):
            raise Error(f"the type parameter {parameter!r} is not in 'types'")
    domain = "" if entry["domain"] == "ai.onnx" else entry["domain"]
    names = Globs(entry["name"]).patterns
    return [OpDeclaration(domain, name, tuple(entry["inputs"]), tuple(entry["outputs"]), types) for name in names]


def rules_in_force(preset: str | None, sources: Iterable[RuleSource], op: str | None) -> list[PlacedRule]:
    """Weakest first. With `op`, only those that name it, or an idiom that it always is."""
    user = read_rules(sources)
    check_spelling(user)
    rules = [*built_in("default").rules, *preset_rules(preset or user.options.get("preset", "balanced")), *user.rules]
    if op is None:
        return rules
    name = op.rpartition("::")[2]
    idioms = [idiom for idiom, ops in IDIOMS.items() if name in (idiom, *ops)]
    found = [p for p in rules if p.matches_kind(name, p.rule.domain or "", idioms) and (p.rule.op or p.rule.idiom)]
    if not any(name in p.ops.patterns for p in found) and not idioms and op not in (known := known_ops(user.ops)):
        raise Error(f"unknown op {op!r}.{suggest(op, known)}")
    return found
