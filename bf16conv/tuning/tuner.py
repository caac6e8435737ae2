"""Converts to a tolerance: verifies the plain conversion, searches if it falls short, and reports what it did."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path

from bf16conv.compare.effects import Prober
from bf16conv.compare.local import survey
from bf16conv.compare.pairing import pair_nodes
from bf16conv.compare.rounding import find_roundings
from bf16conv.converted import Converted, Work
from bf16conv.errors import Error
from bf16conv.execute.batches import Batch
from bf16conv.execute.engine import Engine
from bf16conv.execute.runner import Runner
from bf16conv.files import write_text
from bf16conv.model.graph import Model
from bf16conv.options import Options
from bf16conv.plan.planner import Planner
from bf16conv.report.content import Content, CurvePoint, Sizes, TuningSummary, Verification
from bf16conv.rewrite.casts import rewrite
from bf16conv.rulebook.files import to_toml
from bf16conv.rulebook.rules import PlacedRule, Rule
from bf16conv.tuning import summary
from bf16conv.tuning.moves import Move, find_moves
from bf16conv.tuning.objective import Objective, Result
from bf16conv.tuning.saved_rules import as_rule_file, exact_ids
from bf16conv.tuning.search import Deadline, OutOfTime, Search
from bf16conv.verify import Check, judge

_PROBED_BATCHES = 4
_ENOUGH_BATCHES = 4


@dataclass(frozen=True)
class Tuned:
    converted: Converted
    verification: Verification
    summary: TuningSummary
    work: Work | None

    def content(self, *, written: Path | None = None, sizes: Sizes | None = None) -> Content:
        checked = replace(self.verification, converted=str(written)) if written else self.verification
        return Content(checked, self.converted.summary(measured=self.work, sizes=sizes), self.summary)

    def save_rules(self, path: Path) -> None:
        text = to_toml(as_rule_file(self.converted.planner, path.parent))
        write_text(path, text, [*self.verification.inputs, *self.converted.files()])


def tune(original: Model, options: Options, check: Check, seconds: float | None) -> Tuned:
    deadline = Deadline(seconds)
    check.validate(original)
    if check.engine == "openvino":
        raise Error("tuning runs by emulation; use the numpy or onnxruntime engine")
    engine = Engine(check.engine, check.kernels)
    reference = Runner(original, engine)
    objective = Objective(reference, check.measures(original))
    batches = list(check.batches(reference))  # the search reads them many times
    cut = len(batches) - (max(len(batches) // 4, 1) if len(batches) > 1 else 0)
    searched, unseen = batches[:cut], batches[cut:]

    def verified(chosen: Options) -> tuple[Converted, Verification, Result]:
        converted = Converted.of(original, chosen)
        checked = judge(
            reference, Runner(converted.model, engine), batches, replace(check, layers=False), objective.memo
        )
        return converted, checked, objective.of(checked.comparison)

    converted, checked, result = verified(options)
    warnings = []
    if check.data is None:
        warnings.append("it was tuned on synthetic inputs, which says little about real ones")
    elif len(batches) < _ENOUGH_BATCHES:
        warnings.append(f"it was tuned on only {len(batches)} batch(es), and may not hold on others")
    share, work = converted.share(), None
    found = TuningSummary(
        outcome="The rules alone meet the tolerance, so nothing was searched.",
        met=True,
        metric=objective.metric,
        tolerance=objective.tolerance,
        search_error=result.error,
        curve=(CurvePoint(share=1.0 if share is None else share, error=result.error),),
        warnings=tuple(warnings),
    )
    if not result.passes or checked.failures:
        search, work, stopped = _search(converted, objective, engine, deadline, searched, unseen)
        chosen = search.best() or min(search.trials.values(), key=lambda trial: trial.result.excess, default=None)
        if chosen and chosen.moves:
            converted, checked, result = verified(_keeping(options, chosen.moves, search.moves))
        if chosen:
            held_out = search.held_out.get(chosen.moves) if stopped or not unseen else search.on_unseen(chosen.moves)
            found = replace(
                found,
                trials=len(search.trials),
                search_error=chosen.result.error,
                held_out_error=held_out.error if held_out else None,
                held_out_batches=len(unseen) if held_out else 0,
                held_out_used=search.held_out_used,
                moved=summary.moved(search, chosen),
                curve=tuple(summary.curve(search)),
            )
        if result.passes:
            outcome = f"The search met the tolerance in {len(search.trials)} trials{stopped and f', then {stopped}'}."
        else:
            cause = (
                f"The search {stopped} with no plan that passes"
                if stopped
                else "No plan meets the tolerance while --force-bf16 holds nodes in bfloat16"
                if options.choices.force_bf16
                else "Only an all-float32 model meets the tolerance"
            )
            outcome = f"{cause}. The best {objective.metric} found is {result.error:.4g}."
        found = replace(found, outcome=outcome, met=result.passes)
    if check.layers:
        checked = judge(reference, Runner(converted.model, engine), batches, check)
    return Tuned(converted, checked, found, work)


def _search(
    base: Converted,
    objective: Objective,
    engine: Engine,
    deadline: Deadline,
    searched: list[Batch],
    unseen: list[Batch],
) -> tuple[Search, Work | None, str]:
    """The search, each node's multiply-adds, and what cut the search short."""
    analysis, options = base.prepared.analysis, base.options

    def build(moves: Collection[Move]) -> Runner:
        return Runner(
            rewrite(analysis.model, Planner(analysis, _keeping(options, moves, search.moves)).assignment), engine
        )

    search, work = Search([], objective, build, deadline), None
    try:
        deadline.check()
        exact = Runner(analysis.model, engine)
        roundings = find_roundings(pair_nodes(analysis.model, base.model), Runner(base.model, engine))
        feeds = [batch.feed for batch in searched[:: -(-len(searched) // _PROBED_BATCHES)]]
        found = survey(exact, roundings, feeds)
        search.moves = find_moves(base.planner, roundings, found)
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
        if ids := exact_ids(node for move in moves if move in chosen and move.is_light == light for node in move.nodes):
            options = options.with_rule(PlacedRule(Rule(class_="fp32", node=ids, reason=reason), "the search"))
    return options
