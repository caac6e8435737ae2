"""What a conversion or a check has to say, as data that cannot change. `report/sentences/` words each code."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NoReturn, TypeVar

Key = TypeVar("Key")
Item = TypeVar("Item")


class FrozenDict(dict[Key, Item]):
    """Unlike a MappingProxyType, it still goes through json, pickle and dataclasses.asdict."""

    def _refuse(self, *arguments: object, **options: object) -> NoReturn:
        raise TypeError("a result cannot be changed; copy it with dict()")

    __setitem__ = __delitem__ = __ior__ = clear = pop = popitem = setdefault = update = _refuse

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (dict(self),)


Severity = Literal["fail", "warn", "note"]  # the first two decide the verdict
Verdict = Literal["pass", "warn", "fail", "unverified"]


@dataclass(frozen=True)
class Diagnostic:
    code: str  # programs act on it, so it stays the same in later releases
    severity: Severity
    node: str | None = None
    figures: Mapping[str, Any] = field(default_factory=FrozenDict)


def failure(code: str, node: str | None = None, **figures: Any) -> Diagnostic:
    return Diagnostic(code, "fail", node, FrozenDict(figures))


def warning(code: str, node: str | None = None, **figures: Any) -> Diagnostic:
    return Diagnostic(code, "warn", node, FrozenDict(figures))


def note(code: str, node: str | None = None, **figures: Any) -> Diagnostic:
    return Diagnostic(code, "note", node, FrozenDict(figures))


def verdict_of(diagnostics: Collection[Diagnostic], *, compared: bool = True) -> Verdict:
    """Decides the verdict. If too little was `compared`, nothing has passed."""
    severities = {each.severity for each in diagnostics}
    compared = compared and all(each.code not in {"empty_outputs", "reference_not_finite"} for each in diagnostics)
    return (
        "fail" if "fail" in severities else "unverified" if not compared else "warn" if "warn" in severities else "pass"
    )


def worst_verdict(verdicts: Iterable[Verdict]) -> Verdict:
    return max(verdicts, key=("pass", "warn", "unverified", "fail").index)
