"""Converts to a tolerance: verifies the plain conversion, searches if it falls short, and reports what it did."""

import glob
from collections.abc import Callable, Collection
from dataclasses import replace
from pathlib import Path

from bf16conv.compare.effects import Prober
from bf16conv.compare.local import survey
from bf16conv.compare.pairing import pair_nodes
from bf16conv.compare.rounding import find_roundings
from bf16conv.conversion import Conversion
from bf16conv.errors import Error
from bf16conv.execute.batches import Batch
from bf16conv.execute.engine import Engine
from bf16conv.execute.runner import Runner
from bf16conv.files import StrPath, write_text
from bf16conv.model.graph import Model
from bf16conv.plan.options import Options
from bf16conv.plan.planner import Planner
from bf16conv.plan.prepare import prepare
from bf16conv.report.report import Report
from bf16conv.report.verify import Check, judge
from bf16conv.rewrite.casts import rewrite
from bf16conv.rulebook.files import to_toml
from bf16conv.rulebook.rules import PlacedRule, Rule
from bf16conv.tuning.findings import findings, unsearched
from bf16conv.tuning.moves import Move, find_moves
from bf16conv.tuning.objective import Objective, Result, Score
from bf16conv.tuning.saved_rules import as_rule_file
from bf16conv.tuning.search import Deadline, OutOfTime, Search

_PROBED_BATCHES = 4
_ENOUGH_BATCHES = 4


class Tuning(Conversion):
    """What `tune` returns: a Conversion that also has `report`, `passed` and `save_rules`."""

    report: Report

    @property
    def passed(self) -> bool:
        """The plan meets the tolerance."""
        return self.report.passed

    def save_rules(self, path: StrPath) -> None:
        """Write a rule file with which `convert` makes the same model, with no data and no other option."""
        text = to_toml(as_rule_file(self._prepared, self._options, Path(path).parent))
        write_text(path, text, [*self.report._inputs, *self._options.files()])


def tune(
    load: Callable[[], Model], options: Options, check: Check, score: Score | None, loss: float, seconds: float | None
) -> Tuning:
    """`load` gives the original afresh. With `score`, its mean may fall by `loss`."""
    deadline, original = Deadline(seconds), load()
    check.validate(original)
    if check.engine == "openvino":
        raise Error("tuning runs by emulation; use the numpy or onnxruntime engine")
    engine = Engine(check.engine, check.kernels)
    reference = Runner(original, engine)
    objective = Objective(reference, check.gate, score, loss)
    batches = list(check.batches(reference))  # the search reads them many times
    cut = len(batches) - (max(len(batches) // 4, 1) if len(batches) > 1 else 0)
    searched, unseen = batches[:cut], batches[cut:]

    def verified(chosen: Options) -> tuple[Tuning, Result]:
        tuning = Tuning(prepare(load(), chosen), chosen)
        runner = Runner(tuning._converted, engine)
        tuning.report = judge(objective.original, runner, batches, replace(check, layers=False))
        return tuning, objective.measure(runner, batches) if score else objective.of_outputs(tuning.report.outputs)

    tuning, result = verified(options)
    summary = unsearched(objective, result, tuning._share())
    if not result.passes or not tuning.passed:
        search, work, stopped = _search(tuning, objective, engine, deadline, searched, unseen)
        best = search.best()
        chosen = best or min(search.trials.values(), key=lambda trial: trial.result.excess, default=None)
        if chosen and chosen.moves:
            tuning, result = verified(_keeping(options, chosen.moves, search.moves))
        tuning._measured_work = work
        summary |= findings(search, chosen, unseen, interrupted=bool(stopped))
        if result.passes:
            summary["outcome"] = (
                f"The search met the tolerance in {len(search.trials)} trials{stopped and f', then {stopped}'}."
            )
        else:
            cause = (
                f"The search {stopped} with no plan that passes"
                if stopped
                else "No plan meets the tolerance while --force-bf16 holds nodes in bfloat16"
                if options.force_bf16
                else "Only an all-float32 model meets the tolerance"
            )
            summary["outcome"] = f"{cause}. The best {objective.metric} found is {result.error:.4g}."
    if check.layers:
        tuning.report = judge(reference, Runner(tuning._converted, engine), batches, check)
    report = tuning.report
    if not result.passes:
        report._failures.insert(0, summary["outcome"])
    if check.data is None:
        report._warnings.append("it was tuned on synthetic inputs, which says little about real ones")
    elif len(batches) < _ENOUGH_BATCHES:
        report._warnings.append(f"it was tuned on only {len(batches)} batch(es), and may not hold on others")
    report._tuning = summary
    report._conversion, report._reasons = tuning._summary(), tuning._reasons()
    return tuning


def _search(
    base: Tuning, objective: Objective, engine: Engine, deadline: Deadline, searched: list[Batch], unseen: list[Batch]
) -> tuple[Search, dict[str, int] | None, str]:
    """The search, each node's multiply-adds, and what cut the search short."""
    analysis, options = base._prepared.analysis, base._options

    def build(moves: Collection[Move]) -> Runner:
        layout = Planner(analysis, _keeping(options, moves, search.moves)).layout()
        return Runner(rewrite(analysis.model, layout), engine)

    search, work = Search([], objective, build, deadline), None
    try:
        deadline.check()
        exact = Runner(analysis.model, engine)
        roundings = find_roundings(pair_nodes(analysis.model, base._converted), Runner(base._converted, engine))
        feeds = [batch.feed for batch in searched[:: -(-len(searched) // _PROBED_BATCHES)]]
        found = survey(exact, roundings, feeds)
        search.moves = find_moves(Planner(analysis, options), roundings, found)
        work = {node.id: count for node, count in found.multiply_adds.items()}
        search.run(searched, unseen, lambda: Prober(exact, feeds, objective.scales(), deadline.check))
    except OutOfTime:
        return search, work, "ran out of time"
    except KeyboardInterrupt:
        return search, work, "was interrupted"
    return search, work, ""


def _keeping(options: Options, chosen: Collection[Move], moves: list[Move]) -> Options:
    for light, reason in (
        (True, "tuned: light nodes whose rounding adds up"),
        (False, "tuned: much error for its work"),
    ):
        if ids := [
            glob.escape(n.id) for move in moves if move in chosen and move.is_light == light for n in move.nodes
        ]:
            options = options.with_rule(PlacedRule(Rule(class_="fp32", node=ids, reason=reason), "the search"))
    return options
