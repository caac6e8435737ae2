"""Sentences on what a comparison found."""

import shlex
from collections.abc import Callable, Mapping
from typing import Any

from bf16conv.config.request import IN_PERCENT
from bf16conv.report import numbers
from bf16conv.report.numbers import counted, percent

_TAIL = "keep the last nodes before it in float32, or use --tune"
_PART_ADVICE = {
    "batch": "run --layers on that batch, or use --tune",
    "movement": "keep the nodes that carry the offset in float32, or use --tune",
    "ranking": _TAIL,
    "rare value": _TAIL,
}
_TOKENS = "{agreeing} of {tokens} next tokens agree, at a KL divergence of {kl:.3g}"


def _limit(metric: str, value: float) -> str:
    return numbers.limit(value, is_share=metric in IN_PERCENT)


def _hidden_loss(output: str, kind: str, where: str, error: float, **_: Any) -> str:
    loss = f"{where} is {percent(error)} off, far more than the output as a whole"
    advice = _PART_ADVICE.get(kind, "keep the nodes that make it in float32, or use --tune")
    return f"{output!r}: {where if kind in {'ranking', 'rare value'} else loss}; {advice}"


def _too_large(ending: str) -> Callable[..., str]:
    def words(output: str, metric: str, measure: str, value: float, limit: float, **_: Any) -> str:
        found = numbers.beyond(value, limit, is_share=metric in IN_PERCENT)
        return f"{output!r}: {measure} is {found}, {ending} {_limit(metric, limit)}"

    return words


def _score_fell(metric: str, original: float, converted: float, limit: float, is_share: bool, **_: Any) -> str:
    before, after = (f"{score:.2%}" if is_share else f"{score:.4g}" for score in (original, converted))
    allowed = numbers.limit(limit, is_share=is_share)
    return f"{metric} falls from {before} to {after}, by more than the tolerance of {allowed}"


def _generation_misses(metric: str, limit: float, **figures: Any) -> str:
    if metric == "wer":
        return f"the word error rate misses the tolerance of {_limit(metric, limit)}"
    return f"{_TOKENS.format(**figures)}, which misses the tolerance of {_limit(metric, limit)} on {metric}"


def _loose_tolerance(metric: str, limit: float, meant: float, **_: Any) -> str:
    allows = f"a drop of {limit * 100:g} points" if metric == "accuracy" else f"an error of {limit * 100:g}%"
    return (
        f"--tolerance {limit * 100:g}% on {metric} allows {allows}, which a ruined model meets; it is the most that "
        f"may be lost, so you may mean --tolerance {meant * 100:g}%"
    )


def _rows_changed(output: str, lost: int, new: int, reordered: int, changed: float, limit: float, **_: Any) -> str:
    return (
        f"{output!r}: its list has {lost:,} lost, {new:,} new and {reordered:,} misplaced rows. That counts as "
        f"{percent(changed)} of a list, where {percent(limit)} may change"
    )


def _state_not_stepped(carry: Mapping[str, str], steps: int, **_: Any) -> str:
    flags = " ".join(f"--carry {shlex.quote(f'{output}={into}')}" for output, into in carry.items())
    return f"One step was compared, and state that is fed back can drift. To see it: {flags} --steps {steps}"


SENTENCES: dict[str, str | Callable[..., str]] = {
    "unverified": "the result is unverified: {why}",
    "crash": "the converted model fails where the original runs: {error}",
    "checked_in_part": (
        "no kernel here computes the {op} {node!r}, so the check ends at its inputs. That leaves out {nodes}, "
        "{narrow} of them in 16 bits, and the outputs {names}. To check all, give a kernel with kernels= in Python"
    ),
    # The time limit ended the check.
    "out_of_time": lambda count, **_: (
        f"--max-seconds ended the check after {counted(count, 'batch')}, so it proves nothing"
    ),
    "next_tokens_differ": (
        "{output!r}: the next token's KL divergence is {value:.3g}, over the default limit of {limit:g}"
    ),
    "empty_outputs": "every output is empty, so nothing was compared",
    "never_ran": (
        "{nodes} in 16 bits never ran, first in {first}, so that branch is unverified: give --data that takes it too"
    ),
    "score_not_finite": "{metric} is not a finite number for the {side} model, so the tolerance is not met",
    # A task's score misses its tolerance.
    "score_fell": _score_fell,
    "nothing_found": "neither model finds any {metric} in this data, so the tolerance is not met; give data with some",
    "metric_suspect": (
        "{metric} scores float32 against itself at {original:.4g}, which is not its best, and the converted model at "
        "{converted:.4g}. So the metric is suspect, not the conversion: check that higher is better, and that "
        "it reads these outputs rightly"
    ),
    "module_left_out": (
        "recall is measured before the module {module!r}: only a Dense with a usual activation and a model.safetensors "
        "that fits can be applied. Export the whole model with its modules"
    ),
    # The generated tokens or words miss the tolerance.
    "generation_misses_tolerance": _generation_misses,
    # Too few nearest neighbours stay.
    "neighbours_lost": lambda recall, nearest, limit, **_: (
        f"{recall:.2%} of each sample's {counted(nearest, 'nearest neighbour')} stay, which misses the tolerance of "
        f"{_limit('recall', limit)}"
    ),
    "too_few_neighbours": "recall needs at least {least} samples to look for neighbours among, and there are {count}",
    "not_measured": "{metric} could not be measured, so the tolerance is not met",
    # A ruined model would meet this tolerance.
    "loose_tolerance": _loose_tolerance,
    "labels_by_chance": (
        "float32 is right on {original:.1%} of {count:,} labels, where chance gives {chance:.1%}, so accuracy shows "
        "nothing; check that the labels and their order are this model's"
    ),
    "transcripts_unrelated": (
        "float32 gets {original:.0%} of the transcripts' words wrong, so wer shows nothing; check that they belong to "
        "these samples"
    ),
    "no_words": "there is no word to compare with, so wer shows nothing",
    # A later tolerance replaced an earlier one.
    "tolerance_overridden": lambda metric, limits, **_: (
        f"Where two tolerances on {metric} are for the same outputs, the last wins. Not used: "
        f"{', '.join(_limit(metric, limit) for limit in limits)}."
    ),
    "narrow_reference": (
        "The original has {dtype} weights already. The error is measured against it computed in float32, and leaves "
        "out what it lost from the float32 model that it came from."
    ),
    # Some samples were longer than the model takes.
    "samples_cut_short": lambda count, **_: f"Cut short, as longer than the model takes: {counted(count, 'sample')}.",
    "built_in_sentences": (
        "The inputs were a few built-in sentences. They do not prove that the model is accurate on yours: give --data."
    ),
    "tokenizer_unused": (
        "The ids were random, as the model's tokenizer could not be used. It needs the extra `preprocess`; "
        "with text as --data, an error names any other cause."
    ),
    # Many generated tokens differ.
    "tokens_differ": _TOKENS + "; use --tune --metric kl",
    # A step alters a decoder's earlier cache entries.
    "cache_changed": lambda output, error, **_: (
        f"{output!r}: a step changes the earlier entries of the cache by {percent(error)}"
    ),
    # A step adds wrong cache entries.
    "cache_entries_wrong": lambda output, error, **_: (
        f"{output!r}: the entries that a step adds to the cache are {percent(error)} off"
    ),
    # An output has a new NaN or Inf, has lost one, or has another shape or type.
    "broken_output": "{output!r}: {faults}",
    "not_close": "{output!r}: {count:,} of {elements:,} values are beyond atol + rtol * |original|",
    # An output misses its tolerance.
    "misses_tolerance": _too_large("which misses the tolerance of"),
    "reference_not_finite": (
        "{output!r}: the original is NaN or Inf there, so only {count:,} of {elements:,} values were compared; "
        "give data that it can take, or leave that output out with --outputs"
    ),
    "partly_compared": "{output!r}: {count:,} of {elements:,} values are NaN or Inf in float32, so not compared.",
    "no_class_axis": "{output!r}: has no class axis, so top1 cannot be measured",
    # An output's error is over the limit that holds with no tolerance.
    "large_error": _too_large("over the default limit of"),
    # The whole error is small, but one part is far off.
    "hidden_loss": _hidden_loss,
    # Too many rows of a list are lost, new or out of order.
    "rows_changed": _rows_changed,
    "rows_reordered": "{output!r}: {reordered:,} of {matched:,} rows are far from their place in float32's list",
    # The error grows too large as state is fed back.
    "step_error": lambda output, step, error, **_: (
        f"{output!r}: at step {step} the relative error is {percent(error)}; keep the nodes that compute the state in "
        "float32, or use --tune"
    ),
    # A least similarity so low that it asks for nothing.
    "empty_tolerance": lambda metric, limit, **_: (
        f"--tolerance {limit * 100:g}% on {metric} is the least that it may be, which a ruined model meets; "
        f"to allow a loss of {limit * 100:g}%, type --tolerance {(1 - limit) * 100:g}%"
    ),
    "float16_overflow": (
        "float16 first makes a NaN or Inf at the node {node!r}: there or before it, a value passes 65,504 or rounds "
        "to 0. Converting with these inputs as --data avoids that, unless nodes are forced; so does bfloat16"
    ),
    "synthetic_inputs": "Synthetic inputs do not show that it is accurate, or free of overflow, on yours: give --data.",
    "branches_ruled_out": "{nodes} in 16 bits never ran, in branches for other shapes or settings than the data has.",
    "error_is_spread": (
        "No single node is to blame: the error is spread over {nodes}. If it is too large, --tune finds a set to keep "
        "in float32."
    ),
    "culprits_not_sought": "The model passed, so no nodes to blame were sought. --layers seeks them all the same.",
    "cache_not_stepped": "One step was compared, and a cache that is fed back can drift. To see it: --generate 32",
    # One step was compared of a model that may feed its state back.
    "state_not_stepped": _state_not_stepped,
}
