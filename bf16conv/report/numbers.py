"""How a figure reads, in a sentence or a table."""

import math

from bf16conv.config.kinds import as_typed_percent


def number(value: float | None, digits: int = 3) -> str:
    return "-" if value is None else f"{value:.{digits}g}"


def percent(value: float | None) -> str:
    if value is None or not math.isfinite(value):
        return number(value)
    if 0 < value < 1e-6:
        return "<0.0001%"
    return f"{value * 100:.3g}%" if value < 1 else f"{value * 100:,.0f}%" if value < 1e4 else f"{value * 100:.1e}%"


def how_far(error: float) -> str:
    return f"{percent(error)} off" if math.isfinite(error) else "broken"


def counted(count: int, noun: str) -> str:
    ending = "" if count == 1 else "es" if noun.endswith("ch") else "s"
    return f"{count:,} {noun}{ending}"


def figure(value: float, *, is_share: bool) -> str:
    """A metric's value."""
    if not math.isfinite(value):
        return "not a finite number"
    if not is_share:
        return number(value)
    return f"{value * 100:.6g}%" if 0.99 < value < 1 else percent(value)  # three digits would make 99.995% into 100%


def limit(value: float, *, is_share: bool) -> str:
    """A tolerance, with all the digits that the user typed."""
    return as_typed_percent(value) if is_share else f"{value:.10g}"


def beyond(value: float, bound: float, *, is_share: bool) -> str:
    """A value that misses its bound, with enough digits to show that."""
    short = figure(value, is_share=is_share)
    return short if short != figure(bound, is_share=is_share) else limit(float(f"{value:.6g}"), is_share=is_share)


def size(count: int) -> str:
    unit = min((len(str(count)) - 1) // 3, 3)
    return f"{count / 1000**unit:.1f} {('B', 'kB', 'MB', 'GB')[unit]}" if unit else f"{count} B"
