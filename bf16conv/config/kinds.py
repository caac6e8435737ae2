"""The kinds of value that an option takes: what Python may pass, and how a command line spells it."""

import os
import re
import reprlib
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from decimal import Decimal
from functools import partial
from numbers import Integral, Real
from pathlib import Path
from typing import Any, Literal, NamedTuple

from bf16conv.config import schema
from bf16conv.config.rules import Rule
from bf16conv.support.errors import Error

Test = Callable[[Any], bool]


def _is(*kinds: Any) -> Test:
    return lambda given: isinstance(given, kinds)


def _or_none(test: Test) -> Test:
    return lambda given: given is None or test(given)


def _list_of(test: Test) -> Test:
    return lambda given: (
        isinstance(given, Iterable) and not isinstance(given, str | bytes | Mapping) and all(map(test, given))
    )


def _one_or_more(test: Test) -> Test:
    return lambda given: test(given) or _list_of(test)(given)


def _one_or_several(test: Test) -> Test:
    return lambda given: test(given) or (isinstance(given, list | tuple) and bool(given) and all(map(test, given)))


def _table_of(test: Test) -> Test:
    return lambda given: isinstance(given, Mapping) and all(isinstance(k, str) and test(v) for k, v in given.items())


def _is_flag(given: Any) -> bool:
    return given is None or (
        (isinstance(given, Integral) or getattr(given, "dtype", None) == "bool") and given in (0, 1)
    )


def _is_amount(given: Any) -> bool:
    return isinstance(given, Real) and not isinstance(given, bool) and float(given) >= 0


def _number(text: str, least: int, kind: type = float) -> Any:
    with suppress(ValueError):
        if (number := kind(text)) >= least:
            return number
    raise ValueError(f"{text!r} is not a {'whole ' * (kind is int)}number from {least} up")


def _shape(text: str) -> tuple[str, list[int]]:
    name, _, dims = text.rpartition("=")
    if not name or not re.fullmatch(r"[\[(]?\s*(\d+\s*[x,]\s*)*\d*\s*[\])]?", dims):
        raise ValueError(f"{text!r} is not NAME=DIMS, such as image=1x3x224x224")
    return name, [int(size) for size in re.findall(r"\d+", dims)]


def _dim(text: str) -> tuple[str, int]:
    name, _, size = text.rpartition("=")
    if not name or not size.strip().isdecimal():
        raise ValueError(f"{text!r} is not NAME=N, such as sequence_length=128")
    return name, int(size)


def _pair(form: str, text: str) -> tuple[str, str]:
    if not all(pair := text.partition("=")[::2]):
        raise ValueError(f"{text!r} is not {form}")
    return pair


def _tolerance(text: str) -> dict[str, float]:
    name, _, number = text.rpartition("=")
    try:
        return {name or "*": float(Decimal(number[:-1]).scaleb(-2) if number.endswith("%") else number)}
    except (ValueError, ArithmeticError):
        raise ValueError(f"{text!r} is not a number such as 0.01 or 1%, nor OUTPUT=NUMBER") from None


class Kind(NamedTuple):
    expected: str  # as it ends "must be ..."
    accepts: Test
    form: Literal["switch", "one", "list", "table"] = "one"  # the last two repeat their flag
    parse: Callable[[str], Any] = str  # one flag's text, for a table as a key and a value; raises ValueError
    placeholder: tuple[str, str] = ("--rules", "RULES.toml")  # stands for a value that exists only inside a program
    stored: str = schema.TEXT  # in a rule file


is_path = _is(str, os.PathLike)
_WHOLE = _is(Integral)
SWITCH = Kind("True or False", _is_flag, "switch", stored=schema.FLAG)
NAME = Kind("a string", _or_none(_is(str)))
NAME_OR_FILE = Kind("a string", _or_none(is_path))
FILE = Kind("a path", _or_none(is_path), parse=Path)
PATH = FILE._replace(accepts=is_path)
GLOBS = Kind("a glob, or a list of them", _one_or_more(_is(str)), "list", stored=schema.TEXTS)
SELECTORS = Kind(
    "a glob or a predicate, or a list of them", _one_or_more(_is(str, Callable)), "list", stored=schema.TEXTS
)
AMOUNT = Kind("a number from 0 up", _or_none(_is_amount), parse=partial(_number, least=0))
TIMES = Kind(
    "a whole number from 1 up", _or_none(lambda n: _WHOLE(n) and n >= 1), parse=partial(_number, least=1, kind=int)
)
RULES = Kind(
    "a path or a Rule, or a list of them; a predicate goes in Rule(when=)",
    _one_or_more(_is(str, os.PathLike, Rule)),
    "list",
    Path,
)
BATCHES = Kind(
    "a path or a list of paths, a dict of arrays by input name, or an iterable or a reader of such dicts",
    _or_none(lambda given: isinstance(given, os.PathLike | Iterable) or hasattr(given, "get_next")),
    "list",
    Path,
    placeholder=("--data", "DATA"),
)
FEED = Kind("a dict of arrays by input name", _is(Mapping))
SHAPES = Kind("a dict of whole-number dims by input name", _or_none(_table_of(_list_of(_WHOLE))), "table", _shape)
DIMS = Kind("a dict of whole numbers by axis name", _or_none(_table_of(lambda n: _WHOLE(n) and n >= 0)), "table", _dim)
TOLERANCE = Kind(
    "a number from 0 up, or a dict of such numbers by output name, or a list with one for each metric",
    _or_none(_one_or_several(lambda given: _is_amount(given) or _table_of(_is_amount)(given))),
    "list",
    _tolerance,
)
METRIC = Kind(
    "a metric's name or a function, or a list of them",
    _one_or_several(_is(str, Callable)),
    "list",
    placeholder=("--metric", "FILE.py:FUNCTION"),
)
CARRY = Kind(
    "a dict of input names by output name",
    _or_none(_table_of(_is(str))),
    "table",
    partial(_pair, "OUTPUT=INPUT, such as new_state=state"),
)
FUNCTIONS = Kind('a dict of functions by "domain::Op"', _or_none(_table_of(callable)), "table")
PLACEHOLDERS = {kind.placeholder for kind in (RULES, BATCHES, METRIC)}
EITHER = Kind("True, False or None", _is_flag)


def check(name: str, given: object, kind: Kind) -> None:
    """Refuses a Python argument of the wrong kind, by its name, before it can be misread."""
    if not kind.accepts(given):
        raise Error(f"{name} must be {kind.expected}, not {reprlib.repr(given)}")


def as_typed_percent(share: float) -> str:
    """Writes a share with all its digits, and none of the noise that 0.9 / 100 has as a float."""
    return f"{Decimal(f'{share:.12g}').scaleb(2).normalize():f}%"
