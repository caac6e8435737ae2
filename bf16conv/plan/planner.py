"""Turns an analysed model and the user's options into a Plan."""

from types import MappingProxyType

from bf16conv.model.graph import BF16, FLOAT, Node, Value, present
from bf16conv.model.ports import Use
from bf16conv.plan.classes import Analysis, Classed, OpsetFor, classify
from bf16conv.plan.flow import Step
from bf16conv.plan.legality import FIRST_OPSET
from bf16conv.plan.options import Options
from bf16conv.plan.paint import Painting
from bf16conv.plan.plan import Decision, Layout, Plan, Precision
from bf16conv.plan.policy import Policy


class Planner:
    def __init__(self, analysis: Analysis, options: Options, opset_for: OpsetFor | None = None) -> None:
        """Plans at the model's own opset, unless `opset_for` asks what others would allow."""
        model = analysis.model
        self.analysis, self.options = analysis, options
        self.policy = Policy(model, analysis.idioms, options)
        self.classes = classify(analysis, self.policy, options, opset_for or (lambda step, classed: model.opset))
        self._can_cast = opset_for is not None or model.opset >= FIRST_OPSET
        self._inputs, self._outputs = self._interface()
        self.painting = Painting(analysis.flow, self.classes, self._inputs, self._outputs)

    def plan(self) -> Plan:
        layout, model = self.layout(), self.analysis.model
        steps: dict[Node, Step] = {}
        for step in self.classes:  # a node with ports counts as bfloat16 if any of them is
            if step.node not in steps or step in self.painting.bf16:
                steps[step.node] = step
        decisions = {}
        for node in model.graph.walk():
            precision, reason = self._decide(node, steps.get(node), layout)
            idioms = self.analysis.idioms.names[node]
            decisions[node.id] = Decision(id=node.id, op=node.op, precision=precision, reason=reason, idioms=idioms)
        return Plan(nodes=MappingProxyType(decisions), opset=model.opset, _layout=layout)

    def layout(self) -> Layout:
        model, hazards = self.analysis.model, self.analysis.hazards
        values = set(self._inputs)
        uses: set[Use] = {(model.graph, i) for i, value in enumerate(model.graph.outputs) if value in self._outputs}
        for step in self.painting.bf16:
            switch = self.classes[step].switch
            assert switch
            values.update(present(step.outputs[index] for index in switch.outputs))
            uses.update(step.use(index) for index in switch.inputs)
        exact = {*hazards.exact, *self.painting.exact_weights, *(v for g in model.graph.scopes() for v in g.outputs)}
        copied = set()
        for value in model.values():
            if not (weight := value.constant) or value.type != FLOAT:
                continue
            as_fp32, as_bf16 = self.painting.readers(value)
            wanted = as_bf16 or (self.options.stores_weights and self._can_cast)
            if (as_bf16 and not as_fp32) or (weight.is_large and wanted and value not in exact):
                values.add(value)
            elif as_bf16 and not weight.is_large:
                copied.add(value)
        return Layout(frozenset(values), frozenset(uses), frozenset(copied), frozenset(hazards.huge - values - copied))

    def notes(self) -> list[str]:
        graph, notes = self.analysis.model.graph, []
        hazards = self.analysis.hazards.steps
        overridden = [hazards[step] for step in self.classes if step in self.painting.bf16 and step in hazards]
        if overridden:
            first = "; ".join(list(dict.fromkeys(overridden))[:3])
            notes.append(f"Warning: --force-bf16 overrides a hazard at {len(overridden)} node(s): {first}.")
        forced = self.policy.forced - self.policy.kept
        refused = [
            c.reason for s, c in self.classes.items() if s.node in forced and not c.switch and s.kind != "Constant"
        ]
        if refused:
            notes.append(f"Warning: --force-bf16 cannot convert {len(refused)} node(s): {refused[0]}.")
        sides = ((graph.inputs, self._inputs), (graph.outputs, self._outputs)) if self.options.bf16_io else ()
        if left := [v.name for values, done in sides for v in values if v.type == FLOAT and v not in done]:
            notes.append(f"Despite --bf16-io, rounding would damage these, so they stay float32: {', '.join(left)}.")
        if defaults := sum(
            v.overridable and v.type == FLOAT and bool(v.weight and v.weight.is_large) for v in graph.inputs
        ):
            notes.append(
                f"{defaults} weight(s) are also graph inputs, which a caller may override, so they stay float32."
            )
        return notes

    def _interface(self) -> tuple[set[Value], set[Value]]:
        graph, hazards = self.analysis.model.graph, self.analysis.hazards
        if not self.options.bf16_io or not self._can_cast:
            return set(), set()

        def free(value: Value) -> bool:
            fixed = value.weight or value.sparse or value in hazards.exact or value in hazards.masks
            return value.type == FLOAT and not fixed

        return set(filter(free, graph.inputs)), set(filter(free, graph.outputs))

    def _decide(self, node: Node, step: Step | None, layout: Layout) -> tuple[Precision, str]:
        if step is None:
            already = any(value.type == BF16 for value in present((*node.inputs, *node.outputs)))
            return ("bfloat16", "already bfloat16") if already else ("other", "touches no float32")
        if node.kind == "Constant":
            stored = node.outputs[0] in layout.values
            return ("bfloat16", "a constant, stored rounded") if stored else ("float32", "a constant, kept exact")
        classed = self.classes[step]
        if step in self.painting.bf16:
            return "bfloat16", classed.reason
        return "float32", _left_over(classed)


def _left_over(classed: Classed) -> str:
    if classed.class_ == "safe":
        return "safe, but follows no bfloat16 node"
    return "moves float32 data" if classed.class_ == "transparent" else classed.reason
