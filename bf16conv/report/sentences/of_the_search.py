"""Sentences on mending, tuning, the choice of type, and the next step."""

import shlex
from collections.abc import Callable, Sequence
from typing import Any

from bf16conv.report.numbers import counted, figure, percent

_PARTS = {
    "whole": "the error of {!r}",
    "ranking": "the share of scores in {!r} that became ties",
    "rare value": "the share of rare values in {!r} that were lost",
    "batch": "the worst batch's error in {!r}",
    "movement": "the error in the variation of {!r}",
    "faint movement": "the error in the variation of {!r}",
}
_MATTERS = {
    "faint movement": "if you read such small changes, as in a forecast of several channels, but not in a picture",
    "shifted column": "unless these are scores for a softmax, as much of it is a shift of the whole row",
}


def _mended(
    node: str,
    count: int,
    nodes: str,
    moved: str,
    share: float,
    output: str | None,
    kind: str,
    before: float | None,
    after: float,
    **_: Any,
) -> str:
    which = f"{nodes} stay float32, such as {node!r}" if count > 1 else f"the node {node!r} stays float32"
    cost = f"with {percent(share)} of the work" if share else "with none of the multiply-adds"
    if before is None:
        gain = f"repairs {output!r}, now {percent(after)} off" if kind == "whole" else f"ends the finding {kind}"
    else:
        if kind == "next_tokens_differ":
            return f"Mended: {which} ({moved}), {cost}. The KL divergence goes from {before**2:.3g} to {after**2:.3g}."
        what = _PARTS.get(kind, "the error in the worst part of {!r}").format(output)
        gain = f"takes {what} from {percent(before)} to {percent(after)}"
    return f"Mended: {which} ({moved}), {cost}. That {gain}."


def _missed(why: str) -> Callable[..., str]:
    def words(measure: str, error: float, is_share: bool, **figures: Any) -> str:
        return f"{why.format(**figures)}. At best, {measure} was {figure(error, is_share=is_share)}."

    return words


def _speed(speed_up: float, low: float, high: float, engine: str, **_: Any) -> str:
    return f"on {engine} it runs at {speed_up:.2f} times the speed of float32 ({low:.2f} to {high:.2f} in most rounds)"


def _chosen(dtype: str, tried: Sequence[Any], synthetic: bool, **_: object) -> str:
    won, lost = sorted(tried, key=lambda standing: standing.dtype != dtype)
    if synthetic and dtype == "bfloat16" and won.verdict != "fail":
        why = "without --data, nothing shows that float16 would not overflow"
    elif won.verdict == "unverified":
        why = "neither type could be checked"
    elif won.passes and lost.rel_l2 is None:
        why = f"{lost.dtype} did not run"
    elif not won.passes:
        why = "neither type is accurate enough, and it comes closer"
    elif not lost.passes:
        why = f"it is accurate enough, and {lost.dtype} is not"
    elif won.work > lost.work:
        why = "both are accurate enough, and it leaves less of the work in float32"
    else:
        why = "both convert as much of the work, and it is at least as accurate"
    return f"Chose {dtype}: {why}."


def _other_passes(
    dtype: str, rel_l2: float | None, share: float | None, names: str = "", error: float = 0, **_: object
) -> str:
    work = f" and {percent(share)} of the work in 16 bits" * (share is not None)
    elsewhere = f" On {names} the error is about {percent(error)}; to convert for one of those, give it as --target."
    return f"In {dtype} it passes, with an error of {percent(rel_l2)}{work}.{elsewhere * bool(names)}"


def _interface_error(rel_l2: float, too_much: bool, **_: object) -> str:
    verdict = ", and that result is too far off already" if too_much else ""
    return f"With every node in float32, the 16-bit inputs and outputs leave an error of {percent(rel_l2)}{verdict}."


def _fix_passes(rel_l2: float, undoes: bool, **_: object) -> str:
    undoing = " But that undoes the conversion: no work is left in 16 bits." * undoes
    return f"Keep the nodes to blame in float32, which passes with an error of {percent(rel_l2)}.{undoing}"


def _setting_passes(rel_l2: float, setting: str, **_: object) -> str:
    return (
        f"The runtime narrows float32 nodes too. Opened with {setting}, it passes, with an error of {percent(rel_l2)}."
    )


def _left_out(job: str, why: str, flags: Sequence[str], **_: object) -> str:
    cause = {"budget": "it would take longer than the check", "time": "of --max-seconds", "interrupt": "of Ctrl-C"}[why]
    way = f" To have it done, add {shlex.join(flags)}." * bool(flags and why == "budget")
    return f"Left out, because {cause}: {_JOBS[job]}.{way}"


def _other_in_vain(dtype: str, rel_l2: float | None, share: float | None, passes: bool, **_: object) -> str:
    result = f"leaves only {percent(share)} of the work in 16 bits" if passes else "is not accurate enough either"
    return f"Tried in vain: {dtype}, which {result}" + f" ({percent(rel_l2)} off)" * (rel_l2 is not None) + "."


_JOBS = {
    "mending": "looking for a few nodes that make most of the error",
    "other_type": "trying the other type",
    "setting": "trying it with the runtime's narrowing of float32 nodes turned off",
    "interface": "measuring the error of the 16-bit inputs and outputs alone",
    "float16_sums": "the figure for runtimes that add in float16",
    "layers": "the table of tensors, and the nodes to blame",
    "fixes": "trying the fixes for the nodes to blame",
}
_SEARCH = "Let the search find the nodes to keep in float32"
SENTENCES: dict[str, str | Callable[..., str]] = {
    # The verdict before mending, shown with the progress.
    "first_verdict": lambda verdict, error, count, **_: (
        f"First verdict: {verdict}, with an error of {percent(error)} on {counted(count, 'batch')}. "
        "Trying alternatives; Ctrl-C keeps what is verified."
    ),
    # Work that the budget, the time limit or Ctrl-C ended, and the flags that do it.
    "left_out": _left_out,
    "mending_in_vain": "Tried in vain: up to {share:.0%} of the work in float32 does not remove most of the error.",
    # The other type was tried, and is no better.
    "other_type_in_vain": _other_in_vain,
    # What mending kept in float32, with its cost and gain.
    "mended": _mended,
    # A part of an output is lost, which may not matter.
    "possible_loss": lambda output, kind, where, error, **_: (
        f"{output!r}: {where} is {percent(error)} off. That matters {_MATTERS[kind]}; if it does, keep the nodes "
        "that carry the offset in float32"
    ),
    "met_by_rules": "The plain conversion meets the tolerance, so nothing was searched.",
    "met_by_counts": "The tolerance is met with the nodes that decide a length or a count in float32 ({count}).",
    "met_by_levels": "The tolerance is met by rounding the Conv weights so that their errors cancel on this data.",
    # The search met the tolerance.
    "met_by_search": lambda trials, stopped, **_: (
        f"The search met the tolerance in {counted(trials, 'trial')}{f', then {stopped}' * bool(stopped)}."
    ),
    # The search ended before it met the tolerance.
    "search_stopped": _missed("The search {stopped} with no plan that passes"),
    # Forced nodes keep the search from the tolerance.
    "search_forced": _missed("No plan meets the tolerance while {flag} holds nodes in {dtype}"),
    # The search found no 16-bit plan that meets the tolerance.
    "search_failed": _missed("The search found no 16-bit plan that meets the tolerance"),
    "tuned_on_synthetic_inputs": "it was tuned on synthetic inputs, which says little about real ones",
    # The plan may not hold on other data.
    "tuned_on_few_batches": lambda count, least, **_: (
        f"it was tuned on only {counted(count, 'batch')}, and may not hold on others; give at least {least}"
    ),
    "thin_margin": "it meets the tolerance so narrowly that other data may miss it; give more data or time",
    # The tuned model's measured speed-up.
    "faster_than_float32": lambda **figures: f"Timed: {_speed(**figures)}.",
    # The tuned model was measured to be slower.
    "slower_than_float32": lambda **figures: f"it is slower than the original: {_speed(**figures)}",
    "times_mean_nothing": (
        "Here {engine} has no hardware for {dtype}, so times would mean nothing. Speed was judged by counting "
        "multiply-adds, and the result was not timed."
    ),
    "not_timed": "The result could not be timed: {why}",
    # The type that --dtype auto kept, and how each did.
    "type_chosen": _chosen,
    # The model would pass in the other type.
    "other_type_passes": _other_passes,
    "only_one_type": "Only {dtype} was tried, since {target} computes in no other 16-bit type.",
    # The error that 16-bit inputs and outputs cause by themselves.
    "interface_error": _interface_error,
    # Keeping the nodes to blame in float32 was tried, and passes.
    "fix_passes": _fix_passes,
    # The model would pass with the runtime's float32 default turned off.
    "setting_passes": _setting_passes,
    # The next step
    "try_another_runtime": "Try another runtime or version: no conversion mends what it gets wrong in float32.",
    "record_again": "Convert with --tune or --keep-fp32, or in the other type, and record the outputs again.",
    "tune_alone": "Convert {model} alone, with --tune: the folder's --metric does not apply to it.",
    "widen_in_rule_file": "Leave the inputs and outputs in float32: remove the rule file's option that narrows them.",
    "give_data": "Check it on real inputs. Made-up ones cannot show what to keep in float32.",
    # Next step: open the file with that setting.
    "use_setting": _setting_passes,
    "tune_with_setting": f"{_SEARCH}. The runtime narrows those too, unless you open the file with {{setting}}.",
    # Next step: convert to the other type.
    "use_other_type": lambda **figures: f"Use the other type. {_other_passes(**figures)}",
    "try_both_types": "The models that miss would pass in {dtype}. Try both types on the folder.",
    "measure_ranges": "Convert it with these inputs, which measures the values and keeps them within float16's range.",
    # Next step: keep the nodes to blame in float32.
    "keep_culprits": _fix_passes,
    "tune": f"{_SEARCH}.",
    "tune_unforced": f"{_SEARCH}, with no node forced.",
    "tune_longer": f"{_SEARCH}, with no time limit.",
    "tune_in_float16": "Search again in float16, which has three more bits of precision.",
    "edit_project": (
        "Each model's own next step only tries a fix. Put the options that it changes into the project file, then run "
        "the project again."
    ),
    "no_plan": "No 16-bit plan meets this tolerance. Loosen it, or deploy the original.",
}
