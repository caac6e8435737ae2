"""Brings a float32 model into the form in which it is planned: expanded for the target, at the opset that pays."""

from dataclasses import dataclass

from bf16conv.errors import Error
from bf16conv.model.graph import FLOAT, Model, Node
from bf16conv.model.ops import RECURRENT
from bf16conv.normalise.declarations import correct_shapes
from bf16conv.normalise.expand import expand
from bf16conv.normalise.fused import EXPANSION_OPSET, FUSED
from bf16conv.normalise.opset import obstacle, raise_opset
from bf16conv.plan.classes import Analysis
from bf16conv.plan.legality import kernel_types
from bf16conv.plan.opsets import choose_opset
from bf16conv.plan.options import Options
from bf16conv.plan.policy import Policy
from bf16conv.rulebook.files import check_spelling


@dataclass(frozen=True)
class Prepared:
    analysis: Analysis
    opset_before: int
    notes: list[str]


def prepare(model: Model, options: Options) -> Prepared:
    """Changes `model`, but none of its results."""
    before, notes = model.opset, []
    nodes = list(model.graph.walk())
    check_spelling(options.user, {name for node in nodes for name in (node.op, node.kind, *node.origins)})
    written = {model.opset, *(node.version for node in nodes if not node.domain)}
    if len(written) > 1:
        if problem := obstacle(model, max(written)):
            raise Error(f"{model.label}: its functions use other opsets than its graph, and {problem}")
        raise_opset(model, max(written))
    if expanded := {node for node in nodes if _needs_expanding(model, node, options)}:
        ops = ", ".join(sorted({node.op for node in expanded}))
        if problem := obstacle(model, EXPANSION_OPSET):
            notes.append(f"Warning: {ops} cannot be expanded, which needs opset {EXPANSION_OPSET}: {problem}.")
        else:
            expand(model, expanded)
            notes.append(f"Expanded into standard ops: {ops}.")
    analysis = Analysis(model)
    policy = Policy(model, analysis.idioms, options)
    policy.check_globs("--keep-fp32", options.keep_fp32)
    policy.check_globs("--force-bf16", options.force_bf16)
    choice = choose_opset(analysis, options)
    if choice.opset != model.opset:
        raise_opset(model, choice.opset)
        analysis = Analysis(model)
    return Prepared(analysis, before, notes + choice.notes + correct_shapes(model))


def _needs_expanding(model: Model, node: Node, options: Options) -> bool:
    if node.kind in RECURRENT:
        return options.expand_rnn and all(value and value.type == FLOAT for value in node.inputs[:1])
    signature = model.signature(node) if node.kind in FUSED else None
    return bool(signature and not options.target.runs(node.kind, signature.since, kernel_types(node, signature)))
