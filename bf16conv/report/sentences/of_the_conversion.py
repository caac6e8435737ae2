"""Sentences on options, rules, opsets and targets."""

from collections.abc import Callable
from typing import Any

from bf16conv.ir.selectors import EXACT
from bf16conv.report.numbers import counted
from bf16conv.report.reasons import reason_text

_CANNOT_RAISE = "The opset cannot be raised to {opset}, so {stay} stay float32: "


def _little_converted(share: float, dtype: str, nodes: str, reason: str, better: str | None, **_: Any) -> str:
    text = f"only {share:.0%} of the multiply-adds are {dtype}: float32 is kept at {nodes} ({reason})"
    return f"{text}; --dtype {better} would convert them" if better else text


UNCHANGED = {
    "already_converted": "the model is {dtype} already, as far as these options allow",
    "no_float32": "the model computes nothing in float32",
    "no_weights": "only weights were to be stored in 16 bits, and it has none of {least:,} elements or more",
    "all_kept": "every node stays float32, most for this reason: {reason}",
}
SENTENCES: dict[str, str | Callable[..., str]] = {
    **{code: f"nothing was converted: {cause}" for code, cause in UNCHANGED.items()},
    # Most of the work stays float32.
    "little_converted": _little_converted,
    # A node that was kept for a reason has been forced.
    "hazard_overridden": lambda flag, nodes, reasons, **_: (
        f"{flag} overrides a hazard at {nodes} that would have stayed float32: {'; '.join(map(reason_text, reasons))}."
    ),
    "cannot_force": "{flag} cannot convert {nodes}: {reason}.",
    "io_stays_float32": "Despite {flag}, rounding would damage these, so they stay float32: {names}.",
    "io_out_of_range": "These were measured near or beyond {dtype}'s range, so they stay float32: {names}.",
    "overridable_weights": (
        "Weights that are also graph inputs stay float32, since a caller may override them: {count}."
    ),
    # A name in a rule selects no node.
    "rule_name_unmatched": lambda rule, name, more, near, **_: (
        f"in {rule}, {name!r} matches no node{f', nor do {more} more of its names' * bool(more)}.{near}"
    ),
    "rule_unmatched": "{rule} ({matchers}) matches no node.{near}",
    # A glob selects more than the node of that name.
    "id_selects_more": lambda node, flag, others: (
        f"{flag} {node!r} is a node's id, and also selects {counted(others, 'other node')}. "
        f"For that node alone, write {EXACT + node!r}."
    ),
    # A node prevents a newer opset.
    "opset_obstacle": _CANNOT_RAISE + "{obstacle}.",
    # The target would lose a kernel at the newer opset.
    "opset_loses_kernel": _CANNOT_RAISE + "{target} has no {op} there.",
    # The newer opset would cost more time than it saves.
    "opset_not_worth_it": _CANNOT_RAISE
    + "{moved} would move to {fallback}, at an estimated {ratio:.1f} times the time saved. "
    "{flag} {op} raises it all the same.",
    "opset_moves_nodes": "at opset {opset}, {moved} run on {fallback}, not on {target}.",
    "expanded": "Expanded into standard ops: {ops}.",
    "cannot_expand": "{ops} cannot be expanded, which needs opset {opset}: {obstacle}.",
    "shape_corrected": "The output {output!r} was declared as {declared}; its shape is {shape}, and now says so.",
    "ranges_unmeasured": "No ranges were measured, so the model may overflow {dtype}: give data, or verify it.",
    "needs_plugin": "{target} needs a plugin for {ops}.",
    "search_unseen": "Inside {op}, the check rounds each result, but measures no ranges and adds in float32.",
    "target_note": "{text}",
    "target_unknown_op": "{file}: {op!r} is no known op.{near}",
    "target_empty_opsets": "{file}: {op}'s opsets [{first}, {last}] hold no opset. Did you mean [{last}, {first}]?",
    # A target table names a type parameter that the op lacks.
    "target_unknown_parameter": lambda file, op, name, near, known, **_: (
        f"{file}: {op} has no type parameter {name!r}.{near or f' It has {known}.'}"
    ),
    "target_unknown_type": "{file}: {op} lists the unknown type {name!r}.{near}",
}
