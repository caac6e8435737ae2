"""Judges a comparison. It reads only what the two models gave, so it holds for any tool's conversion."""

import math
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any

from bf16conv.config.request import EVERY_OUTPUT
from bf16conv.metrics.difference import OutputError
from bf16conv.metrics.parts.level import MOVEMENT_KEPT
from bf16conv.metrics.parts.part import Kind, Part
from bf16conv.metrics.rows import ROW_SLACK
from bf16conv.support.diagnostics import Diagnostic, FrozenDict
from bf16conv.verify.comparison import Comparison
from bf16conv.verify.gate import LOSS_SHARES, Gate
from bf16conv.verify.neighbours import FEWEST_SAMPLES

WARN_ABOVE, FAIL_ABOVE = 0.02, 0.25  # with no tolerance
_RUINED, _WELL_HIDDEN = 0.5, 20  # a part fails above this error, and this many times the whole output's
_FEW_TOKENS = 0.1
_ROWS_WARN_ABOVE, _ROWS_FAIL_ABOVE = 0.05, 0.15  # the share of a list's rows that changed, with no tolerance
# Of a decoder's next tokens. A KL divergence is the share by which the perplexity of the original's own text grows, and
# below the first limit, tokens differ only where the original hardly prefers one.
KL_WARN_ABOVE, KL_FAIL_ABOVE = 0.01, 0.25
_ROOM = 0.5  # of the tolerance
_UNRELATED = 0.8  # a word error rate; saying nothing has 1


@dataclass(frozen=True)
class Finding(Diagnostic):
    excess: float = math.inf  # as a multiple of what is allowed; 0 if more float32 need not or cannot end it


@dataclass(frozen=True)
class Judgement:
    """What a gate makes of a comparison."""

    findings: tuple[Finding, ...] = ()  # what fails, then what warns
    excess: float = 0.0  # the largest loss, as a multiple of what is allowed
    has_room: bool = False  # the user's own gate passes so well that nothing better is to be sought

    @property
    def is_accurate(self) -> bool:
        """The one meaning of "accurate enough": for the verdict, the search, the choice of type and the advice."""
        return self.excess <= 1


def _finding(code: str, fails: bool, excess: float = math.inf, **figures: Any) -> Finding:
    return Finding(code, "fail" if fails else "warn", None, FrozenDict(figures), excess)


@dataclass(frozen=True)
class _Bound:
    """A part is a finding above `floor`, and above `slack` times both the tolerance and the whole output's error."""

    floor: float
    slack: float


_BOUNDS: dict[Kind, _Bound] = {
    "ordinary values": _Bound(0, 1),
    "small values": _Bound(0.05, 4),
    "batch": _Bound(0.05, 4),
    "column": _Bound(0.15, 4),
    "logit": _Bound(0.15, 4),
    "shifted column": _Bound(0.15, 4),
    "movement": _Bound(MOVEMENT_KEPT, 4),
    "faint movement": _Bound(MOVEMENT_KEPT, 4),
    "ranking": _Bound(0, 0),
    "rare value": _Bound(0.25, 4),
}


def judge(gates: Gate, found: Comparison, *, synthetic: bool = False) -> Judgement:
    """Holds a comparison to each of the user's gates."""
    listed: list[Finding] = []
    losses = [0.0]
    for gate in gates.each:
        for finding in (finding for check in CHECKS for finding in check(gate, found, synthetic)):
            said = ((each.code, each.severity, each.figures) for each in listed)
            if (finding.code, finding.severity, finding.figures) not in said:
                listed.append(finding if gates.is_set or not _is_default_warning(finding) else _counted(finding))
        gated = [(gate.value(output), gate.limit(output.name)) for output in found.outputs]
        if gate.judges_a_task:
            is_suspect = (task := found.task_of(gate)) and task.suspect  # then no conversion need do better
            gated = [] if is_suspect else [(found.gated_score(gate), gate.limits[EVERY_OUTPUT])]
        losses += (gate.excess(value, limit) for value, limit in gated if value is not None and limit is not None)
    listed.sort(key=lambda finding: finding.severity != "fail")
    is_task = any(gate.judges_a_task for gate in gates.each)  # the user is then the judge of what a warning means
    doubts = [finding for finding in listed if finding.severity == "fail" or not is_task]
    has_room = len(losses) > 1 and max(losses) <= _ROOM and not doubts
    return Judgement(tuple(listed), max([*losses, *(finding.excess for finding in listed)]), has_room)


def _is_default_warning(finding: Finding) -> bool:
    return finding.code in {"large_error", "next_tokens_differ"} and finding.severity == "warn"


def _counted(finding: Finding) -> Finding:
    """With no tolerance at all, the default limit is the aim. Beside one, the user has said what matters."""
    over = finding.figures["value"] / finding.figures["limit"]
    return replace(finding, excess=over if finding.code == "large_error" else math.sqrt(over))  # as an error grows


def has_hidden_loss(gate: Gate, found: Comparison) -> bool:
    """A part of an output is lost, so the whole output's error says too little."""
    parts = (_of_a_part(gate, output, part, False) for output in found.outputs for part in output.parts)
    return any(parts) or any(finding.excess for finding in _of_the_rows(gate, found, False))


def hidden_by(gate: Gate, output: OutputError) -> float:
    """How many times worse its worst finding on a part is than its whole error suggests; at least 1."""
    lost = filter(None, (_of_a_part(gate, output, part, False) for part in output.parts))
    worst = max((finding.excess for finding in lost), default=0.0) * _allowed(gate, output.name)
    return worst / _error(output) if 0 < _error(output) < worst < math.inf else 1.0


def _of_the_run(gate: Gate, found: Comparison, synthetic: bool) -> Iterator[Finding]:
    if found.crash:
        yield _finding("crash", True, error=found.crash)
    if found.cut_off:
        yield _finding("out_of_time", True, 0, count=found.batches)
    is_empty = not any(output.elements or output.faults for output in found.outputs)
    if found.outputs and is_empty and not any(rows.lost or rows.new for rows in found.lists):
        yield _finding("empty_outputs", gate.is_set or not synthetic, 0)
    for output in found.outputs:
        is_blank = output.elements and output.old_non_finite == output.elements
        if is_blank or output.uncompared > _RUINED * output.elements:
            figures = {
                "output": output.name,
                "count": output.elements - output.old_non_finite,
                "elements": output.elements,
            }
            yield _finding("reference_not_finite", gate.is_set or not synthetic, 0, **figures)


def _of_the_coverage(gate: Gate, found: Comparison, synthetic: bool) -> Iterator[Finding]:
    if (unrun := found.coverage) and (synthetic or not unrun.ruled_out):
        yield _finding("never_ran", False, 0, count=unrun.never_ran, first=unrun.first)


def _of_the_outputs(gate: Gate, found: Comparison, synthetic: bool) -> Iterator[Finding]:
    in_cache, of_the_cache = {error.output for error in found.cache}, list(_of_the_cache(gate, found))
    tokens = found.next_tokens
    for output in found.outputs:
        parts = () if output.faults else (_of_a_part(gate, output, part, synthetic) for part in output.parts)
        own = filter(None, [_of_the_whole(gate, output, found), *parts])
        if output.name in in_cache:  # the next tokens show whether a small error there matters
            of_the_cache += (each for each in own if each.severity == "fail" or not (tokens and tokens.reads_cache))
        else:
            has_next_tokens = tokens and output.name == tokens.output and gate.limit(output.name) is None
            yield from (each for each in own if not (has_next_tokens and _is_about_size(each)))
    yield from _the_worst(of_the_cache)


def _is_about_size(finding: Finding) -> bool:
    """Whether it only warns of an error over a size. Logits have no true zero, so a small one is no more at risk."""
    return finding.severity == "warn" and (finding.code == "large_error" or finding.figures.get("kind") == "logit")


def _of_the_rows(gate: Gate, found: Comparison, synthetic: bool) -> Iterator[Finding]:
    """Close calls exchange a few of a list's rows, and the more the larger the error is."""
    for rows in () if gate.judges_a_task else found.lists:
        figures = {"output": rows.outputs[0], **asdict(rows)}
        limits = [ROW_SLACK * _allowed(gate, name) for name in rows.outputs if gate.limit(name) is not None]
        limit = 0 if gate.closeness else min([*limits, FAIL_ABOVE]) if limits else _ROWS_FAIL_ABOVE
        if rows.changed > limit or (not limit and (rows.lost or rows.new)):
            yield _finding("rows_changed", True, rows.changed / limit if limit else math.inf, **figures, limit=limit)
        elif rows.changed > _ROWS_WARN_ABOVE and not limits:
            yield _finding("rows_changed", False, rows.changed / _ROWS_WARN_ABOVE, **figures, limit=_ROWS_WARN_ABOVE)
        elif rows.reordered > FAIL_ABOVE * rows.matched:
            yield _finding("rows_reordered", False, 0, **figures)


def _of_the_next_tokens(gate: Gate, found: Comparison, synthetic: bool) -> Iterator[Finding]:
    if not (tokens := found.next_tokens) or gate.judges_a_task or math.isinf(found.error):
        return
    figures: dict[str, Any] = {"output": tokens.output, "value": tokens.kl}
    if tokens.kl > KL_FAIL_ABOVE:
        yield _finding("next_tokens_differ", True, **figures, limit=KL_FAIL_ABOVE)
    elif tokens.kl > KL_WARN_ABOVE and gate.limit(tokens.output) is None and not gate.closeness:
        yield _finding("next_tokens_differ", False, 0, **figures, limit=KL_WARN_ABOVE)


def _of_the_task(gate: Gate, found: Comparison, synthetic: bool) -> Iterator[Finding]:
    if not gate.judges_a_task:
        return
    limit = gate.limits[EVERY_OUTPUT]
    if found.gated_score(gate) is None and not found.crash:
        yield _finding("not_measured", True, 0, metric=gate.metric)
    if gate.has("recall") and (near := found.neighbours):
        if near.left_out:
            yield _finding("module_left_out", False, 0, module=near.left_out)
        if near.samples < FEWEST_SAMPLES:
            yield _finding("too_few_neighbours", True, 0, count=near.samples, least=FEWEST_SAMPLES)
        elif (over := gate.excess(near.recall, limit)) > 1:
            yield _finding("neighbours_lost", True, over, recall=near.recall, nearest=near.nearest, limit=limit)
    if not (task := found.task_of(gate)):
        return
    scores = {"original": task.original, "converted": task.converted}
    if math.isnan(task.drop) or math.isinf(task.converted):
        side = "converted" if math.isfinite(task.original) else "original"
        yield _finding("score_not_finite", True, metric=task.name, side=side)
    elif task.samples == 0:
        yield _finding("nothing_found", True, 0, metric=task.name)
    elif task.suspect:
        yield _finding("metric_suspect", gate.excess(task.drop, limit) > 1, 0, metric=task.name, **scores)
    elif (over := gate.excess(task.drop, limit)) > 1:
        yield _finding("score_fell", True, over, metric=task.name, **scores, limit=limit, is_share=gate.is_share)


def _of_the_labels(gate: Gate, found: Comparison, synthetic: bool) -> Iterator[Finding]:
    for task in (task for task in found.tasks if task.is_by_chance):
        yield _finding("labels_by_chance", False, 0, original=task.original, chance=task.chance, count=task.samples)
    if words := found.generation and found.generation.words:
        if not words.count:
            yield _finding("no_words", False, 0)
        elif words.original >= _UNRELATED:
            yield _finding("transcripts_unrelated", False, 0, original=words.original)


def _of_the_generation(gate: Gate, found: Comparison, synthetic: bool) -> Iterator[Finding]:
    if not (generation := found.generation):
        return
    figures = {"agreeing": generation.agreeing, "tokens": generation.tokens, "kl": generation.kl}
    if gate.judges_generation:
        limit = gate.limits[EVERY_OUTPUT]
        if (over := gate.excess(getattr(generation, gate.metric), limit)) > 1:
            yield _finding("generation_misses_tolerance", True, over, metric=gate.metric, limit=limit, **figures)
    elif generation.disagreement > _FEW_TOKENS and generation.kl > KL_WARN_ABOVE:
        yield _finding("tokens_differ", generation.disagreement > _RUINED, 2.0, **figures)


def _of_the_cache(gate: Gate, found: Comparison) -> Iterator[Finding]:
    for error in found.cache:
        allowed = _allowed(gate, error.output)
        if error.kept > max(WARN_ABOVE, allowed):
            yield _finding("cache_changed", True, output=error.output, error=error.kept)
        elif error.appended > max(FAIL_ABOVE, 4 * allowed):
            yield _finding("cache_entries_wrong", True, output=error.output, error=error.appended)


def _the_worst(listed: list[Finding]) -> list[Finding]:
    """One finding for the dozens of tensors in a cache."""
    if len(listed) < 2:
        return listed
    worst = max(listed, key=lambda finding: (finding.severity == "fail", finding.excess))
    figures = FrozenDict(worst.figures, more_in_cache=len(listed) - 1)
    return [replace(worst, figures=figures, excess=max(finding.excess for finding in listed))]


def _of_the_whole(gate: Gate, output: OutputError, found: Comparison) -> Finding | None:
    value, limit, finding = gate.value(output), gate.limit(output.name), partial(_finding, output=output.name)
    plain = "rel_l2" if output.mismatches is None else "mismatches"
    if output.faults:
        return finding("broken_output", True, faults=output.faults, new_nan=output.new_nan, new_inf=output.new_inf)
    if beyond := output.not_close or (gate.closeness and output.max_abs is None and output.mismatches):
        return finding("not_close", True, count=beyond, elements=output.elements)
    if limit is not None and value is not None:
        metric, over = plain if gate.metric == "rel_l2" else gate.metric, gate.excess(value, limit)
        return finding("misses_tolerance", True, over, metric=metric, value=value, limit=limit) if over > 1 else None
    if output.elements and output.old_non_finite == output.elements:
        return None
    if limit is not None and output.elements and (output.name in gate.limits or gate.worst(found.outputs) is None):
        return finding("no_class_axis", True, 0)
    error = 0.0 if gate.closeness or gate.judges_a_task else _error(output)
    if error > FAIL_ABOVE:
        return finding("large_error", True, metric=plain, value=error, limit=FAIL_ABOVE)
    return finding("large_error", False, 0, metric=plain, value=error, limit=WARN_ABOVE) if error > WARN_ABOVE else None


def _of_a_part(gate: Gate, output: OutputError, part: Part, synthetic: bool) -> Finding | None:
    bound = _BOUNDS[part.kind]
    whole = _allowed(gate, output.name)
    allowed = max(bound.floor, min(bound.slack * whole, max(whole, _RUINED)))
    if part.error <= max(allowed, bound.slack * _error(output)) or part.error < 1.5 * _error(output):
        return None
    if part.kind in {"faint movement", "shifted column"}:  # it may not matter, so it fails no check and no search
        return _finding("possible_loss", False, 0, output=output.name, **asdict(part))
    counted = part.kind in {"ranking", "rare value"}
    # Noise as input may well make an output that hardly moves. And at their own task, the user is the judge.
    excused = gate.judges_a_task or (synthetic and part.kind in {"movement", "ranking"})
    ruined = part.error > max(_RUINED, _WELL_HIDDEN * _error(output))
    over = 2.0 if counted or not allowed else part.error / allowed
    return _finding("hidden_loss", ruined and not excused, over, output=output.name, **asdict(part))


def _of_the_steps(gate: Gate, found: Comparison, synthetic: bool) -> Iterator[Finding]:
    """The outputs are those of the last step, and the error may have peaked before it."""
    if not found.steps or found.cache or gate.judges_a_task:  # every step of a decoder counts already
        return
    peak, last = max(found.steps, key=lambda step: step.rel_l2), found.steps[-1]
    allowed = _BOUNDS["batch"].slack * _allowed(gate, peak.output)
    if peak.rel_l2 > max(allowed, 2 * last.rel_l2, _BOUNDS["batch"].floor):
        yield _finding(
            "step_error", math.isinf(peak.rel_l2), 2.0, output=peak.output, step=peak.step, error=peak.rel_l2
        )


def _of_the_gate(gate: Gate, found: Comparison, synthetic: bool) -> Iterator[Finding]:
    """Warns of a tolerance that asks for nothing."""
    if gate.from_below and (least := min(gate.limits.values())) < _RUINED:
        yield _finding("empty_tolerance", False, 0, metric=gate.metric, limit=least)
    loosest = max(gate.limits.values(), default=0)
    # A task's gate looks at nothing else. Beside one on the outputs, other findings still stand guard.
    matters = gate.judges_a_task or FAIL_ABOVE < (gate.worst(found.outputs) or 0) <= loosest
    if gate.metric in LOSS_SHARES and not gate.score and loosest >= _RUINED and matters:
        share = loosest / 100 if loosest >= 1 else loosest  # the percent sign was left out
        yield _finding("loose_tolerance", False, 0, metric=gate.metric, limit=loosest, meant=min(share, abs(1 - share)))


def _allowed(gate: Gate, output: str) -> float:
    """The relative error that the user accepts of an output."""
    limit = gate.limit(output) if gate.metric == "rel_l2" else None
    return WARN_ABOVE if limit is None else limit


def _error(output: OutputError) -> float:
    return Gate().value(output) or 0.0


CHECKS = (
    _of_the_run,
    _of_the_task,
    _of_the_generation,
    _of_the_rows,
    _of_the_outputs,
    _of_the_next_tokens,
    _of_the_steps,
    _of_the_coverage,
    _of_the_gate,
    _of_the_labels,
)
