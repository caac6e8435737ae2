"""Brings a model into the form in which it is planned: expanded for the target, at the opset that pays."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass, replace

from bf16conv.config.options import Options
from bf16conv.config.rule_files import check_spelling
from bf16conv.config.rules import Globs
from bf16conv.conversion.plan.analysis import Analysis
from bf16conv.conversion.plan.classes import by_policy
from bf16conv.conversion.plan.legality import kernel_types
from bf16conv.conversion.plan.opsets import choose_opset
from bf16conv.conversion.plan.plan import PrecisionPlan
from bf16conv.conversion.plan.planner import Planner
from bf16conv.conversion.plan.policy import Policy
from bf16conv.ir.graph import FLOAT, Model, Node, present
from bf16conv.ir.ops import RECURRENT, SPARSE_SEGMENT
from bf16conv.numerics.formats import FORMATS, Format
from bf16conv.passes.declarations import correct_shapes
from bf16conv.passes.einsum import as_product, expand_einsum
from bf16conv.passes.expand import EXPANSIONS
from bf16conv.passes.fold import HARD_SIGMOID, HARD_SWISH, HARD_SWISH_OPSET, Spelling, foldable
from bf16conv.passes.fused import EXPANSION_OPSET, FUSED, Definition, sparse_segment_by_product
from bf16conv.passes.opset import obstacle, raise_opset
from bf16conv.passes.replay import PASSES, Choice
from bf16conv.passes.widen import widened
from bf16conv.support.diagnostics import Diagnostic, note, warning
from bf16conv.support.errors import Error, Unmatched, refuse, suggest

_log = logging.getLogger(__name__)
_SELECTING = ("keep_fp32", "force_narrow")


@dataclass(frozen=True)
class Prepared:
    analysis: Analysis  # of a model with the original's results
    plan: PrecisionPlan
    diagnostics: tuple[Diagnostic, ...]


class Preparer:
    """Remembers what each pass made, since a search prepares one model again and again with a few more rules."""

    def __init__(self, original: Model, options: Options) -> None:
        """`original` stays as it is. Later options may differ from these only in what a rule file adds."""
        check_spelling(options.user, {name for n in original.graph.walk() for name in (n.op, n.kind, *n.origin_ops)})
        self.original, model = original, _at_one_opset(replace(original, target=None))
        if (wide := widened(model, _replanned(model, options.format))) is not model:
            _log.info("widen: the model's own 16-bit tensors are float32 now")
        self._first = Analysis(wide, options)
        self._made: dict[object, tuple[Analysis, list[Diagnostic]]] = {}

    def prepare(self, options: Options) -> Prepared:
        refuse(self.unmatched(options))
        analysis, diagnostics = self._apply_passes(options)
        for option in _SELECTING:
            diagnostics += analysis.selection.ambiguous(option, getattr(options.choices, option))
        chosen = choose_opset(analysis, options)
        _log.info("opset: %d, from %d", chosen.opset, self.original.opset)
        final, said = self._at_opset(analysis, chosen.opset, options)
        planner = chosen.planner if final is analysis and chosen.planner else Planner(final, options)
        return Prepared(final, planner.plan(), (*diagnostics, *chosen.diagnostics, *said))

    def unmatched(self, options: Options) -> Iterator[Unmatched]:
        """Finds the names in the options that select nothing in this model."""
        names = [value.name for value in (*self.original.graph.inputs, *self.original.graph.outputs)]
        for pattern in (pattern for pattern in options.choices.narrow_io if not Globs(pattern).match(names)):
            text = f"--narrow-io {pattern!r} matches no input or output of {self.original.label}."
            yield Unmatched("narrow_io", pattern, text + suggest(pattern, names))
        for option in _SELECTING:
            if selectors := getattr(options.choices, option):
                yield from self._apply_passes(options)[0].selection.unmatched(option, selectors)

    def _apply_passes(self, options: Options) -> tuple[Analysis, list[Diagnostic]]:
        analysis, diagnostics = self._first, list(options.diagnostics)
        for step in PASSES:
            choice, said = _CHOOSERS[step.name](analysis, options)
            if (key := (analysis, step.name, choice)) not in self._made:
                self._made[key] = _analysed(step.apply(analysis.model, choice), analysis, options), said
                _log.info("%s: %d nodes are left", step.name, sum(1 for _ in self._made[key][0].model.graph.walk()))
            analysis = self._made[key][0]
            diagnostics += said
        return analysis, diagnostics

    def _at_opset(self, analysis: Analysis, opset: int, options: Options) -> tuple[Analysis, list[Diagnostic]]:
        if (analysis, opset) not in self._made:
            model, said = correct_shapes(
                analysis.model if opset == analysis.model.opset else raise_opset(analysis.model, opset)
            )
            self._made[analysis, opset] = _analysed(model, analysis, options), said
        return self._made[analysis, opset]


def _analysed(model: Model, before: Analysis, options: Options) -> Analysis:
    return before if model is before.model else Analysis(model, options)


def _replanned(model: Model, aim: Format) -> list[Format]:
    """The other format always is. So is another tool's float16, which may well have ignored its range."""
    is_sound = aim.has_full_range or model.made_with("dtype") == aim.name
    return [format for format in FORMATS.values() if format is not aim or not is_sound]


def _at_one_opset(model: Model) -> Model:
    written = {model.opset, *(node.version for node in model.graph.walk() if not node.domain)}
    if len(written) == 1:
        return model
    if problem := obstacle(model, max(written)):
        raise Error(f"{model.label}: its functions use other opsets than its graph, and {problem}")
    return raise_opset(model, max(written))


def _to_expand(analysis: Analysis, options: Options) -> tuple[Choice, list[Diagnostic]]:
    model = analysis.model
    nodes = {node: definition for node in model.graph.walk() if (definition := _expansion(model, node, options))}
    ops = tuple(sorted({node.op for node in nodes}))
    if nodes and (problem := obstacle(model, EXPANSION_OPSET)):
        return frozenset(), [warning("cannot_expand", ops=ops, opset=EXPANSION_OPSET, obstacle=problem)]
    return frozenset((node.id, definition) for node, definition in nodes.items()), [note("expanded", ops=ops)] * bool(
        ops
    )


def _to_fold(analysis: Analysis, options: Options) -> tuple[Choice, list[Diagnostic]]:
    """A node that is to stay float32 is not folded, since its host would take it along."""
    if options.choices.no_fold or options.stores_weights or not (nodes := foldable(analysis.model)):
        return frozenset(), []
    policy = Policy(analysis, options)

    def may_fold(node: Node) -> bool:
        vertex = analysis.flow.maker[present(node.outputs)[0]]
        kept = by_policy(analysis, policy, vertex).class_ == "fp32"
        return not kept or (vertex in analysis.hazards.solved_by_folding and not policy.keeps(node))

    ids = [node.id for node in nodes if any(node.outputs) and may_fold(node)]
    return frozenset((*ids, *_spellings(analysis.model, options))), []


def _spellings(model: Model, options: Options) -> list[Spelling]:
    """HardSigmoid unless it is slow on the target: it needs no newer opset, and more runtimes have it in 16 bits."""
    target = options.target

    def is_fast(spelling: Spelling, *versions: int) -> bool:
        """At any version: the opset is yet to be chosen."""
        kernels = (target.has_kernel(spelling.op, since, {"T": options.format.name}) for since in versions)
        return spelling.op not in target.slow and any(kernels)

    if HARD_SIGMOID.op not in target.slow:
        return [HARD_SIGMOID] * is_fast(HARD_SIGMOID, 6, 22)
    in_reach = target.max_opset >= HARD_SWISH_OPSET and not obstacle(model, HARD_SWISH_OPSET)
    return [HARD_SWISH] * (in_reach and is_fast(HARD_SWISH, HARD_SWISH_OPSET, 22))


def _to_rescale(analysis: Analysis, options: Options) -> tuple[Choice, list[Diagnostic]]:
    return frozenset(options.user.scales.items()), []


_CHOOSERS = {"expand": _to_expand, "fold": _to_fold, "rescale": _to_rescale}


def _expansion(model: Model, node: Node, options: Options) -> Definition | None:
    """What to write in the node's place, if anything."""
    target, format = options.target, options.format
    if node.kind not in EXPANSIONS and node.kind != "Einsum":
        return None
    signature, is_float = model.signature(node), all(value and value.type == FLOAT for value in node.inputs[:1])
    if node.kind in RECURRENT:
        return EXPANSIONS[node.kind] if options.choices.expand_rnn and is_float else None
    if not signature:
        return None
    if node.kind == "Einsum":
        converts = format.tensor_type in signature.allowed["T"] or options.stores_weights
        return (
            expand_einsum
            if is_float and not converts and target.max_opset >= EXPANSION_OPSET and as_product(node)
            else None
        )
    if target.runs(node.kind, signature.since, kernel_types(node, signature, format)):
        return None
    if node.kind in SPARSE_SEGMENT and any("ScatterElements" in r.op and "add" in r.values for r in target.refuses):
        return sparse_segment_by_product
    return FUSED[node.kind]
