"""Checks the keys and value types of a table that a user wrote."""

import tomllib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from bf16conv.support.errors import Error, suggest

_PACKAGE = Path(__file__).parent.parent
# Installed, the data lies inside the package; in a checkout, beside it.
DATA = _PACKAGE / "rules" if (_PACKAGE / "rules").is_dir() else _PACKAGE.parent / "rules"

TEXT, FLAG, NUMBER, TABLE = "a string", "true or false", "a whole number", "a table"
TEXTS, NAMES, TABLES = "a list of strings", "a string or a list of strings", "a list of tables"
RANGE, REAL, REALS = "two whole numbers", "a number with a point", "a list of numbers with a point"


def check_table(table: object, kinds: Mapping[str, str], required: Iterable[str] = ()) -> dict[str, Any]:
    if not isinstance(table, dict):
        raise Error(f"expected a table, not {type(table).__name__}")
    for key, value in table.items():
        if key not in kinds:
            raise Error(f"unknown key {key!r}.{suggest(key, kinds) or ' The keys are ' + ', '.join(kinds) + '.'}")
        if not _is(value, kinds[key]):
            raise Error(f"{key!r} must be {kinds[key]}")
    for key in required:
        if key not in table:
            raise Error(f"the key {key!r} is missing")
    return table


def read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise Error(f"cannot be read: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise Error("is not UTF-8, as TOML must be; save it with that encoding") from error
    except tomllib.TOMLDecodeError as error:
        raise Error(f"is not valid TOML: {error}") from error


def read_version(table: object, newest: int) -> int:
    """Returns a file's format version. Call it before the keys are checked, since a newer format may have new ones."""
    version = table.get("version") if isinstance(table, dict) else None
    if version is None:
        raise Error(f"the key 'version' is missing; it is {newest} for this format, and comes first")
    if type(version) is not int:
        raise Error(f"'version' must be {NUMBER}, with no quotes")
    if not 1 <= version <= newest:
        raise Error(f"has format version {version!r}, and this bf16conv reads up to version {newest}")
    return version


def _is(value: object, kind: str) -> bool:
    if isinstance(value, list):
        item = {TEXTS: str, NAMES: str, TABLES: dict, RANGE: int, REALS: float}.get(kind)
        return item is not None and all(type(entry) is item for entry in value) and (kind != RANGE or len(value) == 2)
    return type(value) is {TEXT: str, NAMES: str, FLAG: bool, NUMBER: int, TABLE: dict, REAL: float}.get(kind)
