"""Target tables: which kernels a runtime has, and how they compute."""

import json
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from pathlib import Path
from typing import Any

from bf16conv.config.schema import (
    DATA,
    FLAG,
    NUMBER,
    RANGE,
    REAL,
    TABLE,
    TABLES,
    TEXT,
    TEXTS,
    check_table,
    read_version,
)
from bf16conv.support.errors import Error, suggest
from bf16conv.support.files import StrPath

RUNTIMES = ("ort-cpu", "ort-cuda", "tensorrt", "openvino", "ort-webgpu", "ort-arm64")
ANY_RUNTIME = "onnx"
TARGETS = (ANY_RUNTIME, *RUNTIMES)

FORMAT_VERSION = 2
_TYPES = ("bfloat16", "float16")
_TARGET = {
    "version": NUMBER,
    "name": TEXT,
    "source": TEXT,
    "note": TEXT,
    "max_opset": NUMBER,
    "weights_only": FLAG,
    "fallback": TEXT,
    "widens": TEXTS,
    "one_type": TEXTS,
    "slow": TEXTS,
    "plugins": TEXTS,
    "narrows_quantized": TEXTS,
    "computes_in": TABLE,
    "compute_capability": TABLE,
    "refuses": TABLES,
    "converts_widened": FLAG,
    "covers": TEXTS,
    "loads_on": TEXTS,
    "float32": TABLE,
    "arithmetic": TABLES,
    "kernels": TABLE,
}
_REFUSAL = {"what": TEXT, "op": TEXTS, "types": TEXTS, "attribute": TEXT, "values": TEXTS, "plugin": FLAG}
_REFUSAL |= dict.fromkeys(("input", "computed_input", "unstored_input", "output"), NUMBER) | {"opsets": RANGE}
_METHOD = {"op": TEXTS, "types": TEXTS, "accumulator": TEXT, "partial_sums": NUMBER, "throughout": FLAG}
_METHOD |= {"starts_at_bias": FLAG, "evidence": TEXT, "source": TEXT}
_FLOAT32 = {"computed_in": TEXT, "setting": TEXT, "default": TEXT, "off": TEXT, "how": TEXT}
_KERNEL = {"opsets": RANGE, "types": TABLE}


@dataclass(frozen=True, kw_only=True)
class Refusal:
    """A use of an op that the runtime does not load. All the conditions that are set must hold."""

    what: str  # as it ends the sentence "which has no ..."
    op: Sequence[str] = ()  # none means any
    types: Sequence[str] = ()  # of an input or an output
    attribute: str | None = None
    values: Sequence[str] = ()  # of the attribute
    input: int | None = None  # is given
    computed_input: int | None = None  # does not follow from constants and shapes
    unstored_input: int | None = None  # is no constant, not even behind a Cast or an Identity
    output: int | None = None
    opsets: Sequence[int] = (0, 2**31)  # the first and the last, of the model
    plugin: bool = False  # it loads where a plugin is at hand, so we only avoid writing it

    def holds_at(self, opset: int) -> bool:
        return self.opsets[0] <= opset <= self.opsets[1]


@dataclass(frozen=True, kw_only=True)
class Method:
    """How a runtime computes some ops, where it does not work in float32 and round once."""

    op: Sequence[str]
    types: Sequence[str]
    evidence: str  # "measured" or "read"
    source: str = ""
    accumulator: str = "float"  # the type of a running sum
    partial_sums: int = 1  # among which the terms are shared out
    starts_at_bias: bool = False  # and does not add the bias last
    throughout: bool = False  # every step of an activation is rounded


@dataclass(frozen=True, kw_only=True)
class Float32Default:
    """What a runtime does to float32 nodes, unless its user turns that off with `setting`=`off`."""

    # "tf32" rounds the operands of products. "bfloat16" rounds every node, but the light ones that lead to an output.
    computed_in: str
    setting: str
    default: str
    off: str
    how: str  # to open a file with it turned off


@dataclass(frozen=True, eq=False)
class Target:
    name: str
    source: str
    max_opset: int
    kernels: Mapping[str, list[dict[str, Any]]] | None = None  # None: whatever the schemas allow
    note: str = ""
    weights_only: bool = False
    one_type: frozenset[str] = field(default_factory=frozenset)  # ops whose float operands must all agree
    slow: frozenset[str] = frozenset()  # ops that it runs slowly, so that no rewrite of ours may add them
    plugins: Sequence[str] = ()  # patterns of the unknown ops that it takes from a plugin
    # "weights" and "activations": which quantized tensors it still fuses into their readers if the scales are 16-bit
    narrows_quantized: Sequence[str] = ()
    computes_in: Mapping[str, str] = field(default_factory=dict)  # by 16-bit type, the hardware that it needs
    widens: frozenset[str] = frozenset()  # types that it computes in float32 where it has no kernel for them
    fallback: "Target | None" = None  # where a node with no kernel runs instead
    compute_capability: Mapping[str, float] = field(default_factory=dict)  # the least that a GPU needs, by type
    refuses: tuple[Refusal, ...] = ()
    converts_widened: bool = False  # an op that it computes in float32 anyway may still be given 16-bit tensors
    methods: tuple[Method, ...] = ()
    covers: tuple["Target", ...] = ()  # on which a conversion must be safe too
    loads_on: tuple["Target", ...] = ()  # whose kernels a conversion keeps to, where that costs little
    float32: Float32Default | None = None
    keeps_float32: bool = False  # the user has turned that default off

    @property
    def float32_in(self) -> str | None:
        """What the runtime computes float32 nodes in, as this user opens it, if not in float32."""
        return self.float32.computed_in if self.float32 and not self.keeps_float32 else None

    @property
    def suffix(self) -> str:
        """The user's setting, as it follows the target's name."""
        return f",{self.float32.setting}={self.float32.off}" if self.float32 and self.keeps_float32 else ""

    def method(self, kind: str, type_name: str) -> Method | None:
        return next((method for method in self.methods if kind in method.op and type_name in method.types), None)

    @cached_property
    def at_worst(self) -> "Target":
        """With the refusals of those that it covers, and for each op the least accurate of their methods."""
        members = (self, *self.covers)
        methods = [method for target in members for method in target.methods]
        methods.sort(key=lambda method: (method.partial_sums, not method.starts_at_bias))
        return replace(self, methods=tuple(methods), refuses=tuple(r for t in members for r in t.refuses), covers=())

    @property
    def types(self) -> Sequence[str]:
        """The 16-bit types worth converting to. For a target that computes in neither, both halve the file."""
        return [name for name in _TYPES if name in self.computes_in] or self._multiplies_in or _TYPES

    @property
    def _multiplies_in(self) -> list[str]:
        return [each for each in _TYPES if self.has_kernel("MatMul", 13, {"T": each})]

    def other_type(self, name: str) -> str | None:
        """The other 16-bit type, if it multiplies matrices in that one and not in this."""
        able = self._multiplies_in
        return able[0] if able and name not in able else None

    def takes(self, kind: str, since: int, types: Mapping[str, str]) -> bool:
        """Whether to convert a node to these types. It must not leave the device for that."""
        if self.has_kernel(kind, since, types):
            return True
        leaves = self.fallback and self.has_kernel(kind, since, dict.fromkeys(types, "float"))
        return self.converts_widened and not leaves and self.runs(kind, since, types)

    def has_kernel(self, kind: str, since: int, types: Mapping[str, str]) -> bool:
        """`types` gives "float" or a format's name for each type parameter that holds one."""
        if self.kernels is None:
            return True
        for kernel in self.kernels.get(kind, ()):
            first, last = kernel.get("opsets", (since, since))
            table = kernel.get("types", {})
            if first <= since <= last and all(
                name in table.get(parameter, table.get("*", ("float",))) for parameter, name in types.items()
            ):
                return True
        return False

    def runs(self, kind: str, since: int, types: Mapping[str, str]) -> bool:
        wide = {parameter: "float" if name in self.widens else name for parameter, name in types.items()}
        own = self.has_kernel(kind, since, types) or self.has_kernel(kind, since, wide)
        return own or bool(self.fallback and self.fallback.runs(kind, since, types))


def split_settings(text: str) -> tuple[str, dict[str, str]]:
    """Reads NAME,KEY=VALUE,... as a target or an engine is written."""
    name, *settings = re.split(r",\s*(?=[\w.]+=)", text)
    return name, dict(setting.split("=", 1) for setting in settings)


def load_target(source: StrPath) -> Target:
    name, settings = split_settings(os.fspath(source))
    target = _load_table(name)
    for key, value in settings.items():
        known = target.float32
        if not known or key.lower() != known.setting.lower() or value.lower() not in {known.default, known.off}:
            only = f"only {known.setting}={known.off}" if known else "no setting"
            raise Error(f"the target {target.name} takes {only}, not {key}={value}")
        target = replace(target, keeps_float32=value.lower() == known.off)
    return target


def _load_table(name: str) -> Target:
    if name in TARGETS:
        return _built_in(name)
    if not os.path.exists(name):
        hint = suggest(name, TARGETS) or f" Use one of {', '.join(TARGETS)}, or a target file."
        raise Error(f"unknown target {name!r}.{hint}")
    try:
        table = json.loads(Path(name).read_bytes())
        _check(table)
    except OSError as error:
        raise Error(f"{name}: cannot be read: {error.strerror}") from error
    except ValueError as error:
        raise Error(f"{name}: is not valid JSON: {error}") from error
    except Error as error:
        raise Error(f"{name}: {error}") from error
    return _target(table)


@cache
def _built_in(name: str) -> Target:
    return _target(json.loads((DATA / "targets" / f"{name}.json").read_bytes()))


def _check(table: Any) -> None:
    if read_version(table, FORMAT_VERSION) == 1 and isinstance(how := table.pop("tf32_switch", None), str):
        table["float32"] = {"computed_in": "tf32", "setting": "tf32", "default": "1", "off": "0", "how": how}
    check_table(table, _TARGET, required=["name", "source", "max_opset"])
    if table.get("fallback", RUNTIMES[0]) not in RUNTIMES:
        raise Error(f"'fallback' must be one of {', '.join(RUNTIMES)}")
    capabilities = table.get("compute_capability", {})
    check_table(capabilities, dict.fromkeys(capabilities, REAL))
    check_table(table.get("computes_in", {}), dict.fromkeys(_TYPES, TEXT))
    for refusal in table.get("refuses", ()):
        check_table(refusal, _REFUSAL, required=["what"])
    for key, known in {
        "covers": RUNTIMES,
        "loads_on": RUNTIMES,
        "narrows_quantized": ("weights", "activations"),
    }.items():
        if unknown := set(table.get(key, ())) - set(known):
            raise Error(f"{key!r} names {min(unknown)!r}; use any of {', '.join(known)}")
    if "float32" in table and check_table(table["float32"], _FLOAT32, _FLOAT32)["computed_in"] not in {
        "tf32",
        "bfloat16",
    }:
        raise Error('\'computed_in\' must be "tf32" or "bfloat16"')
    for entry in table.get("arithmetic", ()):
        method = Method(**check_table(entry, _METHOD, required=["op", "types", "evidence"]))
        if method.evidence not in {"measured", "read"}:
            raise Error('an \'evidence\' must be "measured" or "read"')
        if not set(method.types) <= set(_TYPES):
            raise Error("the 'types' of an entry in 'arithmetic' must be bfloat16 or float16")
        if method.partial_sums < 1 or (method.accumulator != "float" and list(method.types) != [method.accumulator]):
            raise Error("an 'accumulator' must be float or the entry's one type, with 'partial_sums' from 1 up")
    kernels = table.get("kernels", {})
    for entries in check_table(kernels, dict.fromkeys(kernels, TABLES)).values():
        for entry in entries:
            types = check_table(entry, _KERNEL).get("types", {})
            check_table(types, dict.fromkeys(types, TEXTS))


def _target(table: dict[str, Any]) -> Target:
    return Target(
        name=table["name"],
        source=table["source"],
        max_opset=table["max_opset"],
        kernels=table.get("kernels"),
        note=table.get("note", ""),
        weights_only=table.get("weights_only", False),
        one_type=frozenset(table.get("one_type", ())),
        slow=frozenset(table.get("slow", ())),
        plugins=table.get("plugins", ()),
        narrows_quantized=table.get("narrows_quantized", ()),
        computes_in=table.get("computes_in", {}),
        widens=frozenset(table.get("widens", ())),
        fallback=_built_in(table["fallback"]) if "fallback" in table else None,
        compute_capability=table.get("compute_capability", {}),
        refuses=tuple(Refusal(**entry) for entry in table.get("refuses", ())),
        converts_widened=table.get("converts_widened", False),
        methods=tuple(Method(**entry) for entry in table.get("arithmetic", ())),
        covers=tuple(map(_built_in, table.get("covers", ()))),
        loads_on=tuple(map(_built_in, table.get("loads_on", ()))),
        float32=Float32Default(**table["float32"]) if "float32" in table else None,
    )
